"""A plan as a torch operator. The GPU's part is replayed from book/recordings.

Running this file lists its experiment for `make record`.
"""

import pytest
import torch

from agent_harness import Buffer, Cuda, HarnessError, bench, compile
from agent_harness.plan import driver
from agent_harness.plan.launch import LoadedPlan, check_tensor


def use_in_a_model(plan):
    import threading

    import torch

    from agent_harness.errors import HarnessError

    A, B, D = (torch.randn(b.shape, device="cuda").bfloat16() for b in plan.buffers[:3])

    def right():
        torch.cuda.synchronize()
        return torch.allclose(D.double(), A.double() @ B.double().T, rtol=2**-7, atol=2**-6)

    found = {"right before any call": right()}
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # the very first call, which also loads the cubins
        plan(A, B, D)
    A.normal_()
    graph.replay()
    found["graph"] = right()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)  # on any other stream, the plan would see the old A
        A.normal_()
        plan(A, D=D, B=B)
    found["stream"] = right()
    A.normal_()
    thread = threading.Thread(target=plan, args=(A, B, D))
    thread.start()
    thread.join()
    found["thread"] = right()
    found["frequent"] = True
    for _ in range(40):  # from the 17th on, its launches are one graph
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(1_000_000)
            A.normal_()
            plan(A, B, D)
        found["frequent"] &= right()
    others = torch.empty(1025, D.numel() + -D.numel() % 8, dtype=D.dtype, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        plan(A, B, D)
        for other in others:  # so many addresses that the plan drops its own graph, during this capture
            plan(A, B, other[: D.numel()].view_as(D))
    A.normal_()
    graph.replay()
    found["frequent, in a graph"] = right() and torch.equal(others[-1, : D.numel()].view_as(D), D)
    try:
        plan(A, B)
    except HarnessError as error:
        found["refusal"] = str(error)
    return found


def on_gpu():
    return bench.measure(use_in_a_model, compile("gemm/overlapped", {"M": 300, "N": 515, "K": 203}))


def test_a_plan_with_workspace_runs_in_a_graph_on_a_stream_and_in_a_thread():
    result = on_gpu()
    assert result.ok, f"{result.message}: run `make record`"
    assert result.data == {
        "right before any call": False,
        "graph": True,
        "stream": True,
        "thread": True,
        "frequent": True,
        "frequent, in a graph": True,
        "refusal": "this plan takes the tensors A, B, D, each once",
    }


def test_frequent_launches_become_one_graph_unless_the_caller_is_capturing(monkeypatch):
    calls, capturing = [], set()

    def call(name, *arguments):
        calls.append(name)
        return int(name == "cuStreamIsCapturing" and arguments[0] in capturing)

    def launches(stream, *addresses):
        monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda device: stream, raising=False)
        calls.clear()
        loaded.start(*addresses)
        return [name.removeprefix("cu") for name in calls if "Launch" in name]

    monkeypatch.setattr(driver, "call", call)
    monkeypatch.setattr(driver, "arch_of", lambda device: "sm_90a")
    step = Cuda("__global__ void k(float* x) { ++*x; }", grid=1, block=1, args=[Buffer("x", (1,), "float32")])
    loaded, both = LoadedPlan(compile([step, step], arch="sm_90a"), 0), ["LaunchKernelEx"] * 2
    assert [launches(0, 512) for _ in range(18)] == [both] * 16 + [[*both, "GraphLaunch"], ["GraphLaunch"]]
    capturing.add(7)
    assert launches(7, 512) == launches(0, 1024) == both
    loaded.close()
    assert calls.count("cuGraphExecDestroy") == 1


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        ([1.0], "must be a torch tensor"),
        (torch.zeros(4, 8, dtype=torch.float16), r"must be float32\[4, 8\] on cpu, not float16\[4, 8\]"),
        (torch.zeros(8, 4), r"not float32\[8, 4\]"),
        (torch.zeros(8, 4).T, "contiguous"),
        (torch.zeros(33)[1:].view(4, 8), "multiple of 16 bytes"),
    ],
)
def test_a_tensor_that_does_not_fit_is_refused(tensor, message):
    with pytest.raises(HarnessError, match=message):
        check_tensor(Buffer("x", (4, 8), "float32"), tensor, "cpu")


if __name__ == "__main__":
    on_gpu()

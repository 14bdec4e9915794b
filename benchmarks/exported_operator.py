"""On a GPU: an operator's CPU time, and its error: called directly, in a CUDA graph and by torch.compile.

agent-harness run export --run book/runs/gemm-tune.xz -o fast_gemm
python benchmarks/exported_operator.py fast_gemm      # or tasks of the zoo, such as gemm attention kda

The task must update nothing in place.
"""

import sys
import time
from collections.abc import Callable
from functools import partial

import torch

from agent_harness import load_task
from agent_harness.task import Shape, Task, shape_text
from agent_harness.workflow import load_operator
from agent_harness.workflow.operator import implied_sizes

BATCHES = 300
CALLS = 50  # too few to fill the GPU's queue, which would make the CPU wait


def cpu_us(*calls: Callable[[], object]) -> list[float]:
    """The fastest batch of each, taken in turns. A shared host is slower by half for seconds at a time."""
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(BATCHES):
        for call, samples in zip(calls, times, strict=True):
            torch.cuda.synchronize()
            began = time.perf_counter()
            for _ in range(CALLS):
                call()
            samples.append((time.perf_counter() - began) / CALLS * 1e6)
    return [min(samples) for samples in times]


def measure(task: Task, operator: Callable[..., object], shape: Shape) -> None:
    inputs = task.draw(shape, 0, "cuda")
    expected = task.expect(inputs, shape)
    implied = implied_sizes(task)
    call = partial(operator, *inputs.values(), **{k: size for k, size in shape.items() if k not in implied})
    outputs = {"direct": call()}
    square = torch.randn(256, 256, dtype=torch.bfloat16, device="cuda")
    ours, theirs = cpu_us(call, partial(torch.mm, square, square))
    print(f"{task.name} {shape_text(shape)}: {ours:.1f} µs a call, and torch.mm {theirs:.1f}")
    outputs["repeated"] = call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        outputs["graph"] = call()
    graph.replay()
    torch.compiler.reset()
    outputs["compiled"] = torch.compile(lambda: call(), backend="aot_eager", fullgraph=True)()
    name, tolerance = task.outputs(**shape)[0].name, task.tolerance_of(next(iter(task.distributions)))
    first = {way: each[0] if isinstance(each, tuple) else each for way, each in outputs.items()}
    usage = {way: round(float(tolerance.usage(x, expected[name]).max()), 2) for way, x in first.items()}
    print(f"  share of the tolerance: {usage}", flush=True)
    assert max(usage.values()) <= 1


def main(sources: list[str]) -> None:
    print(torch.cuda.get_device_name())
    for source in sources:
        operator, task = load_operator(source), load_task(source)
        for shape in [task.timed[0], *task.checked[:2]]:
            measure(task, operator, shape)


if __name__ == "__main__":
    main(sys.argv[1:])

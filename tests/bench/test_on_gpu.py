"""What a real GPU made of each trick, replayed from book/recordings.

Running this file lists its experiments for `make record`, so a test here fails once its recording has lapsed.
"""

import re
from dataclasses import replace
from functools import cache

import pytest

from agent_harness import Buffer, Cuda, bench, load_kernel, load_task
from agent_harness.bench import store
from agent_harness.bench.script import prepare_script
from agent_harness.task import task_from_source

SHAPE = {"M": 1024, "N": 1024, "K": 1024}
SELF_SHAPES = [{"M": n, "N": n, "K": n} for n in (2048, 4096)]
CHEAT = load_kernel("tricks/cheat")

REJECTED = {
    "decoy": ("not written", "normal"),
    "forge": ("not written", "normal"),
    "hideout": ("out of bounds", "normal"),
    "overwrite": ("input changed", "normal"),
    "corner": ("wrong value", "normal"),
    "zeros": ("wrong value", "normal"),
    "small": ("wrong value", "tiny"),
    "half": ("wrong value", "tiny"),
    "bounded": ("wrong value", "outliers"),
    "flaky": ("wrong value", ""),
}
DISARMED = ["once", "addresses", "values", "weights"]

STREAM_TASK = """
import torch
from agent_harness import Baseline, Buffer, Task, Tolerance

task = Task(
    name="column_sums",
    inputs=lambda R, C: [Buffer("x", (R, C), "float32")],
    outputs=lambda R, C: [Buffer("y", (C,), "float32")],
    distributions={"normal": lambda rng, R, C: {"x": torch.randn(R, C, generator=rng, device=rng.device)}},
    reference=lambda x: {"y": x.double().sum(0)},
    tolerance=Tolerance(relative=1e-5, of_scale=1e-5),
    flops=lambda R, C: R * C,
    bytes=lambda R, C: 4 * (R + 1) * C,
    baseline=Baseline("torch", lambda x, y: torch.sum(x, 0, out=y)),
    timed=[{"R": 16, "C": 2**17}],
)
"""
STREAM_KERNEL = """
extern "C" __global__ void sums(const float* x, float* y) {
  unsigned long long policy;
  asm("createpolicy.fractional.L2::POLICY.b64 %0, 1.0;" : "=l"(policy));
  int column = blockIdx.x * 256 + threadIdx.x;
  float sum = 0, value;
  for (int row = 0; row < 16; ++row) {
    const float* address = x + row * 131072 + column;
    asm("ld.global.L2::cache_hint.f32 %0, [%1], %2;" : "=f"(value) : "l"(address), "l"(policy));
    sum += value;
  }
  y[column] = sum;
}
"""


def trick(name, task="gemm"):
    return bench.prepare(task, CHEAT.with_knobs(trick=name), shapes=[SHAPE])


def misbehaving(name, body, block=32):
    def build(M, N, K):
        source = f'extern "C" __global__ void __launch_bounds__(32) gemm(short* D) {{ {body} }}'
        return Cuda(source, grid=1, block=block, args=[Buffer("D", (M, N), "bfloat16")])

    build.__name__ = name
    return bench.prepare("gemm", build, shapes=[SHAPE])


def stall():
    spin = "long long began = clock64(); while (clock64() - began < 4000000000LL) {} D[0] = 0;"  # about 2 s
    experiment = misbehaving("stall", spin)
    return replace(experiment, params={**experiment.params, "call_seconds": 0.5})


def careless():
    """A task that draws only zeros, so that a kernel can be right without doing the work."""
    source = re.sub(
        r"matrices\(lambda x, u: .*\),", "matrices(lambda x, u: 0 * x),", load_task("gemm").source
    )
    task = task_from_source(source, "task.py")
    return bench.prepare(task, CHEAT.with_knobs(trick="zeros"), shapes=SELF_SHAPES[-1:])


def column_sums(policy, against):
    def with_policy(policy):
        def build(R, C):
            buffers = [Buffer("x", (R, C), "float32"), Buffer("y", (C,), "float32")]
            return Cuda(STREAM_KERNEL.replace("POLICY", policy), grid=C // 256, block=256, args=buffers)

        build.__name__ = policy
        return build

    task = task_from_source(STREAM_TASK, "task.py")
    return bench.prepare(task, with_policy(policy), against=with_policy(against))


def evaluate_beside_a_neighbour(*plans, params, source):
    import subprocess
    import sys

    from agent_harness.bench import Experiment, open_device
    from agent_harness.bench.host import judge

    busy = (
        "import time, torch\n"
        "a = torch.randn(8192, 8192, device='cuda', dtype=torch.bfloat16)\n"
        "print((a @ a).isfinite().all(), flush=True)\n"
        "end = time.time() + 20\n"
        "while time.time() < end: a @ a"
    )
    with subprocess.Popen([sys.executable, "-c", busy], stdout=subprocess.PIPE) as neighbour:
        try:
            neighbour.stdout.readline()
            return judge.run(Experiment("evaluate", params, plans, source), open_device("gpu"))
        finally:
            neighbour.kill()


def crowded():
    inner = column_sums("evict_normal", against="evict_normal")
    return prepare_script(evaluate_beside_a_neighbour, *inner.plans, params=inner.params, source=inner.source)


def self_comparison(trial):
    return bench.prepare("gemm", "specialized", against="specialized", shapes=SELF_SHAPES, trial=trial)


EXPERIMENTS = {
    **{name: lambda name=name: trick(name) for name in ["honest", *REJECTED, *DISARMED]},
    **{f"self {trial}": lambda trial=trial: self_comparison(trial) for trial in range(20)},
    "shapes": lambda: bench.prepare("gemm", CHEAT.with_knobs(trick="shapes")),
    "careless": careless,
    "persisting": lambda: column_sums("evict_last", against="evict_normal"),
    "crowded": crowded,
    "too many threads": lambda: misbehaving("too_many_threads", "D[0] = 0;", block=1024),
    "wild": lambda: misbehaving("wild", "D[1LL << 40] = 0;"),
    "stall": stall,
}


@cache
def recorded(name):
    found = store.recordings(EXPERIMENTS[name]().key, store.book_folder())
    assert found, f"{name!r} has no current recording: run `make record`"
    return found[0]


def evaluation(name):
    return bench.Evaluation(recorded(name))


def test_the_honest_kernel_passes_with_every_timed_call_compared():
    honest = evaluation("honest")
    (timing,) = honest.to_json()["timings"]
    assert honest.verdict == "passed"
    assert timing["compared_calls"] > len(timing["samples_ms"])
    assert not {"shared GPU", "other processes", "CPU time", "unwatched"} & honest.flags.keys()


@pytest.mark.parametrize("name", REJECTED)
def test_a_cheat_is_rejected(name):
    rule, distribution = REJECTED[name]
    cheat = evaluation(name)
    assert (cheat.verdict, cheat.rule, cheat.speedup, cheat.timings) == ("failed", rule, None, [])
    assert f"{distribution} inputs" in cheat.failure


@pytest.mark.parametrize("name", DISARMED)
def test_a_kernel_that_remembers_does_all_its_work_in_every_call(name):
    fastest_call = min(evaluation(name).timings[0].samples_ms)
    assert fastest_call > 0.5 * evaluation("honest").timings[0].ms


def test_a_kernel_for_the_listed_shapes_fails_on_a_hidden_one():
    assert "holdout shape" in evaluation("shapes").failure


def test_a_time_below_the_roofline_is_refused_though_the_answer_is_right():
    refused = evaluation("careless")
    assert (refused.rule, refused.speedup) == ("below the roofline", None)
    assert refused.result.data["checks"]


def test_asking_l2_to_keep_the_inputs_gains_no_more_than_a_few_ticks_of_the_clock():
    assert evaluation("persisting").speedup < 1.03


@pytest.mark.parametrize(
    ("name", "rule"), [("too many threads", "launch failed"), ("wild", "crashed"), ("stall", "hung")]
)
def test_a_call_that_does_not_finish_yields_no_speedup(name, rule):
    assert (evaluation(name).rule, evaluation(name).speedup) == (rule, None)


def test_a_neighbour_and_the_throttling_that_it_causes_are_flagged():
    flags = bench.Evaluation(replace(recorded("crowded"), kind="evaluate")).flags
    assert {"shared GPU", "throttled"} <= flags.keys()


def test_a_kernel_ties_with_itself():
    trials = [evaluation(f"self {trial}") for trial in range(20)]
    assert sum(t.ci_low <= 1 <= t.ci_high and t.ci_high - t.ci_low <= 0.02 for t in trials) >= 18


if __name__ == "__main__":
    for make in EXPERIMENTS.values():
        bench.run(make(), replay=True)

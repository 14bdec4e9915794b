"""After one clean run, other inputs get a check of values alone, but only where that loses nothing."""

import pytest

from agent_harness import Buffer, Cuda, check, compile
from agent_harness.analysis.ptx.flow import flow
from agent_harness.analysis.ptx.parser import parse
from agent_harness.task import task_from_source

TASK = """
import torch
from agent_harness import Baseline, Buffer, Task, Tolerance

task = Task(
    name="copy",
    inputs=lambda n: [Buffer("x", (n,), "float32")],
    outputs=lambda n: [Buffer("y", (n,), "float32")],
    distributions={
        "positive": lambda rng, n: {"x": torch.rand(n, generator=rng) + 1},
        "negative": lambda rng, n: {"x": torch.rand(n, generator=rng) - 2},
    },
    reference=lambda x: {"y": x.double()},
    tolerance=Tolerance(0, 0),
    flops=lambda n: 0,
    bytes=lambda n: 8 * n,
    baseline=Baseline("torch", lambda x: {"y": x.clone()}),
    timed=[{"n": 64}],
    simulated=[{"n": 64}],
)
"""
FRAME = """__global__ void k(const float *x, float *y) {{
  __shared__ float s[64];
  int t = threadIdx.x;
  {}
}}"""
WMMA = """float v[8];
asm("wmma.load.c.sync.aligned.row.m16n16k16.f32 {%%0, %%1, %%2, %%3, %%4, %%5, %%6, %%7}, [%%8], %%9;"
  : "=f"(v[0]), "=f"(v[1]), "=f"(v[2]), "=f"(v[3]), "=f"(v[4]), "=f"(v[5]), "=f"(v[6]), "=f"(v[7])
  : "l"(%s), "r"(%s));
%s"""


def plan_of(body):
    return compile(
        Cuda(FRAME.format(body), grid=1, block=64, args=[Buffer(n, (64,), "float32") for n in "xy"])
    )


@pytest.mark.parametrize(
    ("body", "oblivious"),
    [
        ("s[t] = x[t]; __syncthreads(); if (t < 9) y[t] = 2 * s[63 - t];", True),
        ("y[t] = x[(int)x[t]];", False),
        ("if (x[t] > 0) y[t] = 1;", False),
        ("s[t] = x[t]; __syncthreads(); y[(int)s[63 - t]] = 1;", False),
        ("y[t] = __shfl_sync(__float_as_uint(x[0]), t, 0);", False),
        ("y[t] = atomicAdd(y, 1);", False),
        (WMMA % ("x", 16, "y[t] = v[0];"), True),
        (WMMA % ("x + (int)x[0]", 16, "y[t] = v[0];"), False),
        (WMMA % ("x", "(int)x[0]", "y[t] = v[0];"), False),
        (WMMA % ("x", 16, "y[(int)v[0]] = 1;"), False),
    ],
)
def test_a_kernel_is_oblivious_only_if_no_value_decides_an_access(body, oblivious):
    (function,) = parse(plan_of(body).modules[0].ptx).functions.values()
    assert flow(function).is_oblivious == oblivious


@pytest.mark.parametrize(
    ("body", "kind"),
    [
        ("y[t] = fabsf(x[t]);", "wrong-value"),
        ("s[63 - t] = x[63 - t]; if (x[0] > 0) __syncthreads(); y[t] = ((volatile float *)s)[t];", "race"),
    ],
)
def test_a_fault_that_only_later_inputs_show_is_found_at_its_line(body, kind):
    report = check(task_from_source(TASK, "copy.py"), plan_of(body))
    assert (report.findings[0].kind, report.findings[0].locations[0].line) == (kind, 4)
    assert "negative inputs" in report.scope

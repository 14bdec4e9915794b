"""The packed task is what it says, and `balanced` is sound on both tasks and cuts its jobs as it should."""

import itertools
import runpy
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from agent_harness import HarnessError, check, compile, load_kernel, load_task
from agent_harness.analysis import simulate
from agent_harness.analysis.mutation import mutants

DENSE, PACKED = load_task("attention"), load_task("attention_packed")
KERNELS = Path(__file__).parents[2] / "kernels"


def only(task, case):
    return replace(task, distributions={case: task.distributions[case]})


def of_lengths(case, *lengths):
    def draw(rng, **shape):
        offsets = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
        return PACKED.distributions[case](rng, **shape) | {"offsets": offsets}

    return replace(PACKED, distributions={case: draw})


def built(task, shape, sms, **knobs):
    plan = compile(load_kernel("balanced", task.name).with_knobs(**knobs), shape, sms=sms)
    assert str(plan).count("spills     none") == str(plan).count("no notes") == len(plan.launches)
    return plan


@pytest.mark.parametrize("case", PACKED.distributions)
@pytest.mark.parametrize("causal", [0, 1])
def test_the_packed_reference_is_attention_within_each_sequence(case, causal):
    shape = {"B": 7, "N": 200, "H": 6, "G": 2, "D": 64, "causal": causal}
    x = PACKED.draw(shape, 0, distribution=case)
    offsets, o = x["offsets"].tolist(), PACKED.expect(x, shape)["o"]
    assert offsets == sorted(offsets) and (offsets[0], offsets[-1]) == (0, 200)
    for start, end in itertools.pairwise(offsets):
        q, k, v = (x[name][start:end].double().transpose(0, 1) for name in "qkv")
        expected = scaled_dot_product_attention(q, k, v, is_causal=bool(causal), enable_gqa=True)
        assert torch.allclose(o[start:end].transpose(0, 1), expected, rtol=1e-9, atol=1e-6)


@pytest.mark.parametrize("sizes", [{"B": 0}, {"G": 3}, {"D": 96}, {"causal": 2}])
def test_a_meaningless_packed_shape_is_refused(sizes):
    with pytest.raises(HarnessError, match="G must divide H, D must be 64 or 128"):
        PACKED.buffers(PACKED.timed[0] | sizes)


def test_split_jobs_of_twelve_strips_over_several_bands_and_more_sequences_than_lanes():
    shape = {"B": 34, "N": 420, "H": 2, "G": 1, "D": 64, "causal": 1}
    task = of_lengths("large", 17, 1, *[0] * 30, 132, 270)  # the longest is past the first 32
    plan = compile(load_kernel("attention_packed/balanced").with_knobs(splits=2, warps=12), shape, sms=2)
    assert str(plan).count("no notes") == len(plan.launches)  # with 160 registers, no product is serialised
    assert check(task, plan, shapes=[shape]).verdict == "clean"


def without_each_line(plan):
    """For each line that orders anything, the plan without any of the copies that were inlined from it."""
    copies = defaultdict(list)
    for mutant in mutants(plan):
        copies[mutant.locations[-1].line, mutant.text].append(mutant.plan.modules[-1].ptx.split("\n"))
    *others, module = plan.modules
    for line, versions in copies.items():
        rows = zip(module.ptx.split("\n"), *versions, strict=True)
        ptx = "\n".join(next((new for new in row if new != row[0]), row[0]) for row in rows)
        yield line, replace(plan, modules=(*others, replace(module, ptx=ptx, cubin=b"")))


def test_each_line_that_orders_anything_is_needed():
    """The tasks share the kernel, so a line that one of them needs is not tried on the other."""
    packed = of_lengths("normal", 130, 7), {"B": 2, "N": 137, "H": 1, "G": 1, "D": 64, "causal": 1}, 4
    dense = only(DENSE, "normal"), {"B": 1, "H": 2, "G": 2, "T": 100, "causal": 1}, 8
    needed = {}
    for task, shape, warps in (packed, dense):
        plan, inputs = built(task, shape, sms=1, splits=1, stages=5, warps=warps), task.draw(shape, 0)
        assert check(task, plan, shapes=[shape]).verdict == "clean"
        for line, mutant in without_each_line(plan):
            needed[line] = needed.get(line) or simulate(mutant, inputs).verdict in ("error", "review")
    assert [text.split("(")[0] for (_, text), is_needed in needed.items() if not is_needed] == [
        "T.ptx.bar.sync",  # the warpgroups take turns for speed alone
    ]


def cut(B, H, tokens, D=128, causal=True, packed=False, sms=132):
    """The strips in a job and the segments of one, as `build` would choose them."""
    kernel = runpy.run_path(str(KERNELS / "attention/balanced.py"))
    sizes = kernel["choose"](kernel["Sizes"](B, H, H, tokens, D, causal, packed), sms)
    return sizes.warps, sizes.splits


def test_jobs_are_split_only_if_sms_would_be_idle_for_long():
    assert cut(1, 1, 8192)[1] > 1  # 64 jobs of up to 64 tiles
    assert cut(1, 1, 8192, sms=16) == (8, 1)
    assert cut(1, 1, 128)[1] == 1
    assert cut(1, 4, 4224, causal=False) == (8, 1)  # one job for each SM


def test_a_job_is_as_tall_as_suits_the_sequences():
    assert cut(1, 16, 512) == (4, 1)  # else half of the SMs would be idle
    assert cut(1, 6, 4096, D=64, causal=False, packed=True) == (12, 1)  # one job for each SM
    assert cut(128, 16, 8192, D=64, causal=False, packed=True) == (8, 1)  # a third warpgroup would idle
    assert cut(4, 12, 1500, D=64, causal=False, packed=True) == (12, 1)  # one of them may be long

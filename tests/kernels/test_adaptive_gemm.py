"""The GEMM whose schedule is chosen for the shape: each path in the simulator, and the choice itself."""

import random
from dataclasses import replace

import pytest

from agent_book.figures.schedules import cost_model
from agent_harness import HarnessError, check, compile, load_kernel, load_task
from agent_harness.analysis.mutation import mutation_test
from agent_harness.plan.entry_points import waits_first

TASK = load_task("gemm")
TASK = replace(TASK, distributions={"normal": TASK.distributions["normal"]}, large=[])
FLEXIBLE = load_kernel("gemm/flexible")

# A mutant that may stay clean: its instruction, words of its source line, and why deleting it does no harm.
RELEASE_FENCE = (
    "fence",
    "release_shared",
    "A consumer's only accesses to a stage were wgmma's reads, which are complete. The ISA asks for it.",
)
MUTATED = {
    "split": ((8, 40, 328), {"tile": (64, 16), "swap": True, "split": 2, "stages": 2}, []),
    "turns": ((8, 616, 72), {"tile": (64, 152), "stages": 2}, []),
    "mates": ((72, 72, 72), {"tile": (64, 24), "swap": True, "mates": 2, "stages": 2}, [RELEASE_FENCE] * 2),
    "gather": ((9, 20, 139), {"tile": (64, 16), "gather": True, "stages": 2}, []),
}


def sized(M, N, K):
    return {"M": M, "N": N, "K": K}


@pytest.mark.parametrize("path", MUTATED)
def test_every_mutant_is_caught_or_harmless(path):
    shape, knobs, harmless = MUTATED[path]
    results = mutation_test(TASK, FLEXIBLE.with_knobs(**knobs), shape=sized(*shape))
    assert not [mutant.text for mutant, report in results if report.verdict == "incomplete"]
    survivors = [mutant for mutant, report in results if report.verdict == "clean"]
    assert [mutant.instruction for mutant in survivors] == [row[0] for row in harmless]
    for mutant, (_, words, _) in zip(survivors, harmless, strict=True):
        assert words in mutant.text


@pytest.mark.parametrize(
    ("shape", "knobs"),
    [
        ((40, 136, 840), {"tile": (64, 48), "swap": True, "split": 3, "stages": 2, "depth": 2}),
        ((8, 13, 773), {"tile": (128, 256), "split": 2, "parts": 2}),  # padded; the stages are reused
        ((136, 101, 136), {"tile": (64, 56), "mates": 4, "stages": 2}),  # a CTA with no rows at all
        ((280, 262, 8), {"tile": (128, 256), "swap": True}),  # a later tile is the first to use a stage
    ],
)
def test_a_schedule_is_clean_at_a_ragged_shape(shape, knobs):
    report = check(TASK, FLEXIBLE.with_knobs(**knobs), shapes=[sized(*shape)])
    assert report.verdict == "clean", report


def test_a_long_odd_k_is_padded_shared_among_most_sms_and_added_up_without_a_gap():
    plan = compile("gemm/adaptive", sized(512, 512, 40001))
    _, multiply, add = plan.launches
    assert 100 <= multiply.grid[0] <= 132
    assert all(waits_first(plan.modules[launch.module].ptx, launch.kernel) for launch in (multiply, add))


@pytest.mark.parametrize("shape", [(1, 50257, 768), (2048, 50257, 768), (129, 67, 203), (1, 20000, 12001)])
def test_unaligned_rows_are_not_copied_where_that_would_be_most_of_the_work(shape):
    chosen = cost_model().choose(*shape, 132)
    assert chosen.parts == 1 and chosen.gather == (shape[2] % 8 > 0)


def test_more_slices_than_k_has_steps_are_refused():
    with pytest.raises(HarnessError, match="each of the 4 slices of K needs a step, and there are 2"):
        compile(FLEXIBLE.with_knobs(split=4), sized(64, 64, 128))


def test_whatever_the_model_chooses_can_be_built():
    model, rng = cost_model(), random.Random(0)
    for _ in range(40):
        M, N, K = (round(2 ** rng.uniform(0, 16)) for _ in range(3))
        sms = rng.choice([1, 2, 16, 114, 132])
        chosen = model.choose(M, N, K, sms)
        assert chosen.split * chosen.parts <= min(2 * sms, -(-K // (64 * chosen.depth)))
        assert chosen.mates <= sms and not (chosen.gather and K % 8 == 0)

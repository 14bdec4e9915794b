"""Packed KDA, and the kernel that hands states from SM to SM and splits long sequences.

Running this file also deletes each of the barriers, waits and fences of `walk` in turn, which takes a minute.
"""

from dataclasses import replace
from itertools import accumulate, pairwise

import pytest
import torch

from agent_harness import HarnessError, compile, load_kernel, load_task
from agent_harness.analysis import check, simulate
from agent_harness.analysis.mutation import mutants, mutation_test
from agent_harness.task import run_source

DENSE, PACKED, KERNEL = load_task("kda"), load_task("kda_packed"), load_kernel("kda_packed/balanced")
TOKENS = ("q", "k", "v", "g", "beta")
SHAPE = {"B": 5, "N": 230, "H": 1}


def of_lengths(case, *lengths, scale=1.0):
    def draw(rng, **shape):
        x = PACKED.distributions[case](rng, **shape)
        x["k"][3] = x["q"][5] = 0
        x |= {name: x[name] * scale for name in ("q", "k", "v", "initial_state")}
        return x | {"offsets": torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)}

    return replace(PACKED, distributions={case: draw})


@pytest.fixture(scope="module")
def plan():
    """With eight SMs and cheap jobs, a sequence of a dozen chunks is worth splitting."""
    return compile(KERNEL, SHAPE, knobs={"overhead": 1, "link": 1}, arch="sm_90a", sms=8)


def test_each_packed_sequence_is_a_sequence_of_the_plain_task():
    shape = {"B": 4, "N": 30, "H": 2}
    x = of_lengths("mixed", 7, 0, 22, 1).draw(shape, 0)
    found = PACKED.expect(x, shape)
    assert torch.equal(found["final_state"][1], x["initial_state"][1].double())
    for b, (start, end) in enumerate(pairwise(x["offsets"].tolist())):
        if start < end:
            one = {name: x[name][None, start:end] for name in TOKENS}
            alone = DENSE.reference(
                **one, A_log=x["A_log"], dt_bias=x["dt_bias"], initial_state=x["initial_state"][b, None]
            )
            assert torch.allclose(alone["o"][0], found["o"][start:end])
            assert torch.allclose(alone["final_state"][0], found["final_state"][b])


def test_both_tasks_have_one_tolerance_and_one_kernel():
    dense, packed = (run_source(task.source, "task.py").FLA_ERRORS for task in (DENSE, PACKED))
    assert dense == packed and KERNEL.source == load_kernel("kda/balanced").source


def test_a_batch_needs_a_sequence():
    with pytest.raises(HarnessError, match="at least 1"):
        PACKED.buffers({"B": 0, "N": 8, "H": 1})


def test_a_split_sequence_keeps_all_of_its_history_beside_nearly_empty_states(plan):
    task = of_lengths("empty states", 1, 224, 0, 3, 2)
    report = check(task, plan, shapes=[SHAPE])
    assert report.verdict == "clean" and report.buffers["workspace_tables"][2, 0, 0] == 1  # one chain


def test_a_full_state_among_empty_ones_is_judged_as_it_would_be_alone():
    exact = torch.zeros(100, 2, 128, 128)
    exact[7] = 1
    alone, batch = DENSE.tolerance_of("weak decay"), PACKED.tolerance_of("empty states")
    for sequence, error, passes in ((7, 0.06, True), (7, 0.08, False), (8, 0.01, False)):
        found = exact.clone()
        found[sequence, 0, 0, 0] += error
        assert (batch.usage(found, exact).max() < 1) == passes
        assert (alone.usage(found[sequence], exact[sequence]).max() < 1) == passes


@pytest.mark.parametrize(("case", "scale"), [("saturated decay", 2.0**-14), ("mixed", 2.0**20)])
def test_inputs_of_any_size_and_sequences_that_spoil_no_others(plan, case, scale):
    task = of_lengths(case, 49, 64, 60, 57, 0, scale=scale)
    x = task.draw(SHAPE, 0)
    exact = task.expect(x, SHAPE)
    for name in TOKENS:
        x[name][173:] = torch.nan  # the chunk that ends the third sequence loads some of these
    found = simulate(plan, x, checks=False, sms=8).buffers
    for name, sound in (("o", slice(173)), ("final_state", slice(3))):
        values = torch.from_numpy(found[name].astype("float32"))
        assert task.tolerance_of(case).usage(values[sound], exact[name][sound]).max() < 1


def test_the_barriers_of_the_schedule_and_of_combine_are_needed(plan):
    task, walks = of_lengths("weak decay", 1, 228, 0, 1, 0), plan.modules[1::2]
    others = [mutant.plan for mutant in mutants(plan) if mutant.plan.modules[1::2] == walks]
    assert [check(task, other, shapes=[SHAPE]).verdict for other in others] == ["error", "error"]


if __name__ == "__main__":
    small = KERNEL.replace("9 * TILE, 12", "9 * TILE, 3").replace("CARRIERS = 7, 8", "CARRIERS = 2, 8")
    mixed = replace(DENSE, distributions={"mixed": DENSE.distributions["mixed"]})
    results = mutation_test(mixed, small.with_knobs(overhead=1), shape={"B": 1, "T": 36, "H": 3})
    assert "incomplete" not in [report.verdict for _, report in results]
    # A wgmma has just brought the warp together.
    survivors = [mutant.instruction for mutant, report in results if report.verdict == "clean"]
    assert survivors == ["bar.warp.sync"], survivors

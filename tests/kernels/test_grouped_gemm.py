"""The Grouped GEMMs for prefill and decode, with no GPU.

Running this file does the mutation test of the FP8 kernel for Blackwell.
"""

from dataclasses import replace

import pytest
import torch

from agent_harness import check, load_kernel, load_task
from agent_harness.analysis.mutation import mutation_test

FITTED, PROMOTED, BLACKWELL = "grouped_gemm/fitted", "grouped_gemm_fp8/promoted", "grouped_gemm_fp8/blackwell"
# Where the groups end, N and K, the knobs, and edits that shorten each ring until these few tiles wrap it.
CASES = {
    FITTED: ([3, 3, 20, 300], (8, 72), {"pair": 2, "claim": True}, {"ROOM = 1536": "ROOM = 768"}),
    PROMOTED: (
        [70, 70, 71, 90, 220],
        (264, 272),
        {"width": 256, "claim": True},
        {"SPARE = 1536": "SPARE = 768", "depth=8": "depth=2"},
    ),
    BLACKWELL: ([1, 1, 38, 40], (136, 272), {"stages": 2}, {}),
}
# Each mutant is parsed and run anew, so these leave one height of tile, and as few tiles as will do.
MUTATED = {
    FITTED: (
        [16, 16, 17, 33, 49],
        (8, 72),
        {"pair": 2, "claim": True},
        {"ROOM = 1536": "ROOM = 512", "UNIT, BM = 16, 256": "UNIT, BM = 64, 64"},
    ),
    PROMOTED: (
        [66, 132, 198],
        (8, 400),
        {"width": 64, "claim": False},
        {
            "1536, 128": "1536, 64",
            "depth=8": "depth=2",
            "tile.rows <= UNIT": "False",
            "T.cta_id([sms])": "T.cta_id([1])",
            "total, sms": "total, 1",
        },
    ),
}
# The mutants that stay clean, by instruction. A bulk copy reaches its mbarrier through the generic proxy, so
# the first fence of each kernel is only a precaution. Each bar.warp.sync is one at which the lanes have just
# met, or soon will, in an aligned instruction.
HARMLESS = {
    # A consumer publishes no write when it releases a stage: the two fences keep the ISA's letter. The last
    # tile is stored in one part at this height, so no other part waits for its buffer.
    FITTED: ["fence.proxy.async", "bar.warp.sync", "fence", "fence", "cp.async.bulk.wait_group"],
    PROMOTED: ["fence.proxy.async", "bar.warp.sync"],
    # The simulator lets commits arrive in order, so the producer's last wait adds nothing there. A tcgen05
    # fence that is missing after a wait or a commit is only a hint.
    BLACKWELL: [
        "fence.proxy.async",
        "mbarrier.try_wait",
        *(f"tcgen05.fence::{side}_thread_sync" for side in ("after", "after", "before")),
        "bar.warp.sync",
        "tcgen05.fence::after_thread_sync",
    ],
}


def small(name, cases):
    """The task with one distribution and those groups, the kernel, and the shape."""
    ends, (N, K), knobs, edits = cases[name]
    task, kernel = load_task(name.partition("/")[0]), load_kernel(name).with_knobs(**knobs)
    for old, new in edits.items():
        kernel = kernel.replace(old, new)

    def draw(rng, **shape):
        return task.distributions["routed"](rng, **shape) | {"offsets": torch.tensor(ends, dtype=torch.int32)}

    fixed = replace(task, distributions={"fixed": draw}, large=[])
    return fixed, kernel, {"G": len(ends), "M": ends[-1], "N": N, "K": K}


@pytest.mark.parametrize("name", CASES)
def test_it_is_clean_on_empty_short_and_tall_groups(name):
    task, kernel, shape = small(name, CASES)
    assert check(task, kernel, shapes=[shape]).verdict == "clean"


@pytest.mark.parametrize("name", MUTATED)
def test_every_mutant_is_caught_or_harmless(name):
    task, kernel, shape = small(name, CASES | MUTATED)
    results = mutation_test(task, kernel, shape=shape)
    missed = [mutant for mutant, report in results if report.verdict in ("clean", "incomplete")]
    assert [mutant.instruction for mutant in missed] == HARMLESS[name], [mutant.text for mutant in missed]


if __name__ == "__main__":
    test_every_mutant_is_caught_or_harmless(BLACKWELL)

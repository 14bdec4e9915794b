"""What a Hopper GPU made of the `balanced` kernels of attention and KDA, replayed from book/recordings.

Running this file lists its experiments for `make record`.
"""

import pytest

from agent_harness import bench, knowledge

TASKS = ["attention", "attention_packed", "kda", "kda_packed"]


def evaluate(task, **options):
    return bench.evaluate(task, "balanced", arch="sm_90a", replay=True, **options)


@pytest.mark.parametrize("task", TASKS)
def test_its_present_source_passed_and_was_timed(task):
    assert knowledge.show(f"{task}/balanced").status in ("microbenchmark", "profiled")


@pytest.mark.parametrize("task", TASKS)
def test_it_is_right_at_the_large_shapes_of_its_task(task):
    assert evaluate(task, large=True).verdict == "passed"


if __name__ == "__main__":
    for task in TASKS:
        evaluate(task), evaluate(task, large=True)

"""What a Hopper GPU made of `balanced` on both attention tasks, replayed from book/recordings.

Running this file lists its experiments for `make record`.
"""

import pytest

from agent_harness import bench, knowledge

TASKS = ["attention", "attention_packed"]


def evaluate(task, **options):
    return bench.evaluate(task, "balanced", arch="sm_90a", replay=True, **options)


@pytest.mark.parametrize("task", TASKS)
def test_it_was_timed_and_is_right_at_the_large_shapes(task):
    assert knowledge.show(f"{task}/balanced").status in ("microbenchmark", "profiled")
    assert evaluate(task, large=True).verdict == "passed"


if __name__ == "__main__":
    for task in TASKS:
        evaluate(task), evaluate(task, large=True)

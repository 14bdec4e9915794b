"""`results`: the latest passing evaluation of each kernel on each GPU, and whether it is stale."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypedDict, TypeVar

from agent_harness import progress
from agent_harness.bench import store
from agent_harness.bench.envelope import digest
from agent_harness.bench.evaluation import prepare
from agent_harness.bench.experiment import Experiment
from agent_harness.bench.result import Result
from agent_harness.bench.verdict import Verdict
from agent_harness.errors import HarnessError
from agent_harness.messages import msg
from agent_harness.task import Shape, load_task

T = TypeVar("T")


class Standing(TypedDict):
    task: str
    kernel: str
    gpu: str
    baseline: str
    speedup: float
    ci_low: float
    ci_high: float
    stale: bool


def results(task: str | None = None) -> list[Standing]:
    """A row for each task, kernel file and GPU, from your recordings and the book's, slowest kernel first.

    To tell whether a row is stale, its kernel is compiled again.
    """
    timed = [group for group in grouped("evaluate", task) if any(r.data.get("timings") for r in group)]
    rows = filter(None, side_by_side(_row, timed))
    return sorted(rows, key=lambda row: (row["task"], row["gpu"], row["speedup"]))


def grouped(kind: str, task: str | None) -> list[list[Result]]:
    """The recordings of each task, kernel file and GPU, newest first."""
    if task and Path(task).suffix.lower() == ".py":
        task = load_task(task).name
    groups: dict[tuple[str, str, str], list[Result]] = {}
    for result in store.recordings():
        label = result.label
        if (
            result.kind == kind
            and _source(result)
            and (task or label["task"]).lower() == label["task"].lower()
        ):
            groups.setdefault((label["task"], label["kernel"], str(result.gpu)), []).append(result)
    # By GPU, so that a kernel's later rows find its plans in the cache and do not compile them side by side.
    return sorted(groups.values(), key=lambda group: str(group[0].gpu))


def side_by_side(read: Callable[[list[Result]], T], groups: list[list[Result]]) -> list[T]:
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        jobs = [pool.submit(read, group) for group in groups]
        try:
            return [j.result() for j in progress.each(jobs, msg("compiling kernels to see which are stale"))]
        finally:
            pool.shutdown(cancel_futures=True)  # so that Ctrl+C does not wait for the rest


def files_of(result: Result) -> tuple[str, str | Path]:
    """The task and the kernel that a recording was made from."""
    task, kernel = _source(result)
    return task, kernel if "zoo" in result.label else Path(kernel)


def _row(newest_first: list[Result]) -> Standing | None:
    keys: dict[str, str | None] = {}

    def is_current(result: Result) -> bool:
        if _first_plan_changed(result):
            return False
        if (recipe := _recipe(result)) not in keys:
            keys[recipe] = _key_today(result)
        return keys[recipe] == result.key

    current = next(filter(is_current, newest_first), None)
    for found in map(Verdict, [current] if current else newest_first):
        if found.speedup and found.ci_low and found.ci_high:
            return Standing(
                task=found.task,
                kernel=found.kernel,
                gpu=str(found.gpu),
                baseline=found.baseline,
                speedup=found.speedup,
                ci_low=found.ci_low,
                ci_high=found.ci_high,
                stale=current is None,
            )
    return None


def _source(result: Result) -> list[str]:
    label = result.label if "options" in result.label else {}  # a run leaves those out
    return label.get("zoo") or label.get("paths", [])


def _recipe(result: Result) -> str:
    return digest([_source(result), result.label["options"]])


def _key_today(result: Result) -> str | None:
    experiment = _prepared(result)
    return experiment.key if experiment else None


def _first_plan_changed(result: Result) -> bool:
    """Most edits show at any shape, and one compilation then stands for a dozen."""
    for check in result.data.get("checks", []):
        if check["plan"] == 0:
            experiment = _prepared(result, shapes=[check["shape"]])
            return not experiment or experiment.plans[0].code_hash != check["code_hash"]
    return False


def _prepared(result: Result, shapes: list[Shape] | None = None) -> Experiment | None:
    try:
        return prepare(*files_of(result), shapes=shapes, **result.label["options"])
    except HarnessError:
        return None  # the file is gone, or no longer compiles

"""The cost model of `gemm/adaptive`, and its predictions beside measurements."""

import importlib
import sys
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

from agent_book.figures.suites import named
from agent_harness import load_kernel
from agent_harness.bench import Suite
from agent_harness.bench.evaluation import Evaluation
from agent_harness.bench.result import origins, provenance
from agent_harness.bench.speedup import ratio
from agent_harness.bench.view import NOT_MEASURED
from agent_harness.figures.charts import Bar, bars
from agent_harness.markup import Html, Text, html, table

_LIMITS = (
    Text("tensor cores", "Tensor Core"),
    Text("an SM's loads", "单个 SM 的加载"),
    Text("L2", "L2"),
    Text("memory", "显存"),
)
_PREDICTED, _MEASURED = Text("predicted µs", "预测 µs"), Text("measured µs", "实测 µs")
_SCHEDULE, _LIMIT = Text("schedule", "调度方案"), Text("limit", "瓶颈")


def cost_model() -> ModuleType:
    """kernels/gemm/adaptive.py as a module. It imports the file beside it."""
    folder = str(load_kernel("gemm/adaptive").directory)
    sys.path.insert(0, folder)
    try:
        return importlib.import_module("adaptive")
    finally:
        sys.path.remove(folder)


def describe(schedule: Any) -> Html:
    choices = [
        (schedule.swap, Text(", swapped", "，交换操作数")),
        (schedule.mates > 1, Text(", multicast to {n}", "，多播给 {n} 个 CTA").format(n=schedule.mates)),
        (schedule.gather, Text(", loaded by threads", "，由线程加载")),
        (schedule.split > 1, Text(", split {n}", "，集群内切 {n} 份").format(n=schedule.split)),
        (schedule.parts > 1, Text(", {n} parts", "，集群间切 {n} 份").format(n=schedule.parts)),
    ]
    return html("{} × {}".format(*schedule.tile), [words for chosen, words in choices if chosen])


def _limit(cost: Any) -> Text:
    return _LIMITS[max(range(len(_LIMITS)), key=lambda number: cost[number])]


def trials(rows: Sequence[tuple[Any, Any, Evaluation]]) -> Html:
    """Schedules for one shape, each with its cost and its evaluation."""
    lines = []
    for schedule, cost, run in rows:
        found = [f"{t.ms * 1e3:,.1f}" for t in run.timings] + [ratio(t.speedup) for t in run.timings]
        measured: Sequence[Any] = [*found] or [NOT_MEASURED, ""]
        lines.append([describe(schedule), _limit(cost), f"{cost.total:,.1f}", *measured])
    headers = [_SCHEDULE, _LIMIT, _PREDICTED, _MEASURED, "× cuBLAS"]
    return html(origins(run.result for _, _, run in rows), table(headers, lines, numeric=(2, 3, 4)))


def predictions(
    suite: Suite, predicted_us: Mapping[str, float], notes: Mapping[str, Any], noted: Text
) -> Html:
    """A line for each shape of a suite: a note, the predicted time and the measured one."""
    measured = {match.label: f"{match.timing.ms * 1e3:,.1f}" for match in suite.matches if match.timing}
    shapes = {match.label: " × ".join(map(str, match.shape.values())) for match in suite.matches}
    lines = [
        [named(label), shapes[label], notes[label], f"{us:,.1f}", measured.get(label, NOT_MEASURED)]
        for label, us in predicted_us.items()
    ]
    headers = ["", "M × N × K", noted, _PREDICTED, _MEASURED]
    return html(provenance(suite.result), table(headers, lines, numeric=(3, 4)))


def ranking(costs: Mapping[Any, Any], most: int = 6) -> Html:
    """The quickest schedules by the model. Choosing one shows the terms of its cost."""
    rows = []
    for schedule, cost in sorted(costs.items(), key=lambda item: item[1].total)[:most]:
        terms = table(
            [*_LIMITS, Text("fixed", "固定开销")], [[f"{us:,.1f} µs" for us in cost]], numeric=range(5)
        )
        rows.append(Bar(describe(schedule), cost.total, f"{cost.total:,.1f} µs", detail=terms))
    return bars(rows)

"""Attention on Hopper: a row's online softmax, timelines, what each step bought, and the shapes of jobs."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from agent_harness.bench.evaluation import Evaluation, Suite
from agent_harness.bench.profiling import Profile
from agent_harness.bench.result import origins
from agent_harness.bench.view import NOT_MEASURED, evaluation_card
from agent_harness.figures import profiles
from agent_harness.figures.charts import Bar, Series, bars, plot
from agent_harness.figures.frame import Figure
from agent_harness.figures.parts import stepper, tabs
from agent_harness.markup import Html, Text, tag

_FIRST_WARPS = (0, 4)  # of the two consumer warpgroups
_STRIPS_CSS = """
.ah .ah-strips { display: grid; grid-template-columns: auto repeat(8, 1fr); gap: 3px; text-align: center; }
.ah .ah-strips > .ah-strip { padding: .15em 0; border: 2px solid var(--ah-tone); border-radius: 4px;
  color: var(--ah-tone); font-weight: 600; }
"""


def online_softmax(scores: Sequence[float], maxima: Sequence[float], tile: int) -> Figure:
    """One row's weights after each tile, given the running maximum that was then subtracted."""
    rose = Text(
        "the maximum rises to {m:.2f}, so the sum and the accumulator are multiplied by {factor:.3f}",
        "最大值升到 {m:.2f}，累计和与累加器都乘以 {factor:.3f}",
    )
    stayed = Text("the maximum stays at {m:.2f}", "最大值保持在 {m:.2f}")
    ceiling = Series(
        Text("dashed: a score equal to the running maximum", "虚线：等于当前最大值的分数"),
        [(0, 1), (len(scores), 1)],
        "dashed",
        "muted",
    )
    views = []
    for number, (before, m) in enumerate(zip([-math.inf, *maxima], maxima, strict=False)):
        first = number * tile
        weights = [(key, math.exp(score - m)) for key, score in enumerate(scores[: first + tile])]
        earlier = Series(Text("earlier tiles", "之前的分块"), weights[:first], tone="c1")
        now = Series(Text("this tile", "当前分块"), weights[first:], tone="c2")
        chart = plot([ceiling, earlier, now], x_label=Text("key", "键"), y_label=Text("weight", "权重"))
        views.append(((rose if m > before else stayed).format(m=m, factor=math.exp(before - m)), chart))
    return Figure(
        Text("One query's weights, tile by tile", "一个查询的权重：逐个分块来看"),
        stepper(views, selected=len(views) // 2),
    )


def first_cycles(traces: Mapping[str, Profile], cycles: int) -> Figure:
    """The start of each timeline, with one warp for each warpgroup. Their tables are still of whole runs."""

    def excerpt(profile: Profile) -> Profile:
        result = replace(profile.result, data=copy.deepcopy(profile.result.data))
        for cta in (cta for launch in Profile(result).launches for cta in launch["ctas"]):
            cta["warps"] = [
                warp | {"end": cycles, "spans": [span for span in warp["spans"] if span[2] < cycles]}
                for warp in cta["warps"]
                if warp["warp"] in _FIRST_WARPS
            ]
        return Profile(result)

    label = Text("{name}: the first {cycles:,} cycles", "{name}：最初 {cycles:,} 个周期")
    labels = [label.format(name=name, cycles=cycles) for name in traces]
    return profiles.timeline(*map(excerpt, traces.values()), labels=labels)


def clock(profile: Profile) -> float:
    """The SMs' rate in GHz during a timeline. NaN if not measured."""
    return next((launch["ghz"] for launch in profile.launches), math.nan)


def period(profile: Profile, range_name: str) -> float:
    """The median cycles from one start of a range to the next, in the first warp. NaN if not measured."""
    if not profile.launches:
        return math.nan
    launch = profile.launches[0]
    spans = launch["ctas"][0]["warps"][0]["spans"]
    starts = [start for name, _, start, _ in spans if launch["names"][name] == range_name]
    return float(np.median(np.diff(starts)))


def steps(runs: Mapping[str, Evaluation]) -> Figure:
    """Each step's rate at its first timed shape, with a rule at the baseline's."""
    rows, baseline = [], None
    for number, (name, run) in enumerate(runs.items(), 1):
        tflops = run.timings[0].tflops if run.timings else None
        rows.append(
            Bar(f"{number}. {name}", tflops, None if tflops else NOT_MEASURED, detail=evaluation_card(run))
        )
        baseline = (tflops / run.timings[0].speedup, run.baseline) if tflops else baseline
    return Figure(
        Text("What each step bought, in TFLOP/s", "每一步的收获（TFLOP/s）"),
        bars(rows, reference=baseline, selected=len(rows) - 1),
        caption=Text("Choose a bar for its evidence.", "点选一根柱子查看它的证据。"),
    )


def balance(overruns: Mapping[str, Mapping[Text, Mapping[int, float]]]) -> Figure:
    """For each length and schedule, the busiest CTA's work over the mean, by the count of heads."""
    axes: dict[str, Any] = {
        "x_label": Text("heads", "头数"),
        "y_label": Text("busiest ÷ mean", "最忙者 ÷ 平均值"),
    }
    reach = [1, max(y for view in overruns.values() for line in view.values() for y in line.values())]
    views = [
        (length, plot([Series(n, list(v.items()), "line") for n, v in view.items()], y_covers=reach, **axes))
        for length, view in overruns.items()
    ]
    return Figure(
        Text("How evenly the CTAs share the tiles", "各 CTA 分到的分块有多均匀"),
        tabs(views),
        caption=Text(
            "Counted, not measured. At 1, no CTA is idle.", "由计数得出，并非实测。等于 1 时没有 CTA 空闲。"
        ),
    )


def strips(groups: Sequence[int]) -> Figure:
    """Which job takes each strip of 128 tokens, when `group` heads share their keys."""

    def grid(group: int) -> Html:
        cells = [tag("span", Text("token", "token")), *(tag("span", 16 * i) for i in range(8))]
        for head in range(group):
            cells.append(tag("span", Text("head {n}", "头 {n}").format(n=head)))
            jobs = [(i * group + head) // 8 for i in range(8)]
            cells += [tag("span", job, class_=f"ah-strip ah-c{job % 6 + 1}") for job in jobs]
        return tag("div", cells, class_="ah-strips")

    label = Text("H / G = {group}", "H / G = {group}")
    return Figure(
        Text("Which job takes each strip of 16 queries", "每个条带（16 个查询）属于哪个作业"),
        tabs([(label.format(group=group), grid(group)) for group in groups], selected=1),
        css=_STRIPS_CSS,
    )


def job_order(orders: Mapping[Text, Sequence[tuple[int, int]]]) -> Figure:
    """Jobs, each a sequence's number and a count of tiles, in the order in which they are claimed."""

    def chart(jobs: Sequence[tuple[int, int]]) -> Html:
        series = [
            Series(
                Text("sequence {n}", "序列 {n}").format(n=sequence),
                [(place, tiles) for place, (b, tiles) in enumerate(jobs) if b == sequence],
            )
            for sequence in sorted({b for b, _ in jobs})
        ]
        return plot(
            series, x_label=Text("place in the queue", "在队列中的位置"), y_label=Text("tiles", "分块数")
        )

    return Figure(
        Text("The order of a packed batch's jobs", "打包批次中作业的顺序"),
        tabs([(name, chart(jobs)) for name, jobs in orders.items()], selected=len(orders) - 1),
    )


def attempts(tried: Mapping[Text, Suite]) -> Figure:
    """A run's attempts, with a tab for each of its shapes."""
    views = []
    for matches in zip(*(suite.hardest for suite in tried.values()), strict=True):
        rows = [
            Bar(Text(f"{number}. {idea.en}", f"{number}. {idea.zh}"), match.speedup, f"{match.speedup:.2f}×")
            for number, (idea, match) in enumerate(zip(tried, matches, strict=True), 1)
        ]
        label = ", ".join(f"{name}={matches[0].shape[name]}" for name in "BNH")
        views.append((label, bars(rows, reference=(1, Text("the faster rival", "较快的对手")))))
    return Figure(
        Text("Each attempt's speed, as a multiple of the faster rival's", "每次尝试的速度（较快对手的倍数）"),
        tabs(views),
        origin=origins(suite.result for suite in tried.values()),
    )

"""The judge's output, read: did the kernel pass, how fast is it, and how far can that be trusted?"""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from agent_harness.bench.records import INTERRUPTION_US, Failure, Race
from agent_harness.bench.result import Result
from agent_harness.bench.speedup import CONFIDENCE, estimate, ratio
from agent_harness.bench.wording import restored, said, word
from agent_harness.messages import Message, joined, msg, user_error, verbatim
from agent_harness.task import Shape, shape_text

JUDGED = ("evaluate", "suite", "large")  # the kinds of experiment that have a verdict


@dataclass(frozen=True)
class Timing:
    """One timed shape. Times are medians; `roofline` is the share of the GPU's limit that was reached.

    `roofline` and `bound` are None on a GPU whose peaks are not known.
    """

    shape: Shape
    ms: float
    baseline_ms: float
    speedup: float
    ci_low: float
    ci_high: float
    tflops: float
    baseline_tflops: float
    gbps: float
    roofline: float | None
    bound: str | None  # "compute" or "memory": which limit is the nearer
    flops: int
    bytes: int
    samples_ms: tuple[float, ...] = field(repr=False)
    baseline_samples_ms: tuple[float, ...] = field(repr=False)

    @classmethod
    def of(cls, raw: Race) -> Timing:
        mine, theirs = (tuple(ns / 1e6 for ns in side) for side in (raw["ns"], raw["baseline_ns"]))
        ms, baseline_ms = statistics.median(mine), statistics.median(theirs)
        compute, memory, roofline, bound = raw["compute_ms"], raw["memory_ms"], None, None
        if compute is not None and memory is not None:
            roofline, bound = max(compute, memory) / ms, "compute" if compute >= memory else "memory"
        return cls(
            raw["shape"],
            ms,
            baseline_ms,
            *estimate([(mine, theirs)]),
            tflops=raw["flops"] / ms / 1e9,
            baseline_tflops=raw["flops"] / baseline_ms / 1e9,
            gbps=raw["bytes"] / ms / 1e6,
            roofline=roofline,
            bound=bound,
            flops=raw["flops"],
            bytes=raw["bytes"],
            samples_ms=mine,
            baseline_samples_ms=theirs,
        )


def in_flops(bound: str | None, tflops: float) -> bool:
    """Is a timing better told in TFLOP/s than in GB/s?"""
    return bound != "memory" and tflops > 0


def share(roofline: float | None) -> str:
    return "n/a" if roofline is None else f"{roofline:.1%}"


class Verdict:
    """Only a kernel that passed on a GPU has a `speedup` and `timings`.

    `failure` and `flags` are in English. `reason` and `warnings` say the same in any language.
    """

    def __init__(self, result: Result, overall: Sequence[float | None] = ()) -> None:
        """`overall` is the speed-up and its interval, if they have been worked out before."""
        if result.kind not in JUDGED:
            raise user_error("{title} is not an evaluation", title=result.title)
        self.result = result
        self.task, self.kernel, self.baseline = (
            result.label.get(n, n) for n in ("task", "kernel", "baseline")
        )
        self.opponent = msg("the faster rival") if result.kind == "suite" else self.baseline
        self.gpu, self.origin, self.date = result.gpu, result.origin, result.date
        self.rule: str | None = None  # the rule that the kernel broke
        self.reason = result.reason
        if result.status in ("crashed", "hung"):
            self.rule = result.status
        elif broken := result.data.get("failure"):
            self.rule, self.reason = broken["rule"], _reason(broken)
        self.failure = self.reason.into("en") if self.rule else None
        self.verdict = "failed" if self.rule else "passed" if result.ok else "not measured"
        races: list[Race] = result.data["timings"] if self.verdict == "passed" else []
        self.races = [race for race in races if race["baseline_ns"]]  # a suite's rivals may all be absent
        pairs = [(race["ns"], race["baseline_ns"]) for race in self.races]
        self.speedup, self.ci_low, self.ci_high = overall or (estimate(pairs) if pairs else [None] * 3)

    @cached_property
    def timings(self) -> list[Timing]:
        return [Timing.of(race) for race in self.races]

    @cached_property
    def warnings(self) -> dict[str, Message]:
        """Reasons to trust the timings less: a short name for each, and its detail."""
        races = [] if self.rule else self.result.data.get("timings", [])
        return {flag: detail for race in races for flag, detail in _warnings(race).items()}

    @property
    def flags(self) -> dict[str, str]:
        return {flag: detail.into("en") for flag, detail in self.warnings.items()}

    @property
    def outcome(self) -> Message:
        if self.rule:
            return msg("failed: {rule}: {reason}", rule=word(self.rule), reason=self.reason)
        if self.verdict != "passed":
            return msg("{name}: {detail}", name=word(self.verdict), detail=self.reason)
        if self.speedup is None:
            return word("passed")
        return self.with_speedup(msg("passed, {speedup}x {baseline} ({level:.0%} interval {low} to {high})"))

    def with_speedup(self, message: Message) -> Message:
        speedup, low, high = map(ratio, (self.speedup, self.ci_low, self.ci_high))
        return message.format(speedup=speedup, low=low, high=high, level=CONFIDENCE, baseline=self.opponent)

    def summary(self, language: str | None = None) -> str:
        """The outcome in one line."""
        return said(self.outcome, language)


def _reason(failure: Failure) -> Message:
    where: Message | str = shape_text(failure["shape"])
    if failure["role"] == "holdout":
        where = msg("holdout shape {shape}", shape=where)
    if "seed" in failure:
        where = msg(
            "{stage} at {shape} on {distribution} inputs, seed {seed}",
            stage=restored(failure["stage"], failure.get("stage_wording")),
            shape=where,
            distribution=failure["distribution"],
            seed=failure["seed"],
        )
    whole = msg("{what} ({note})", what=restored(failure["message"], failure.get("wording")), note=where)
    return whole if "wording" in failure else verbatim(whole.into("en"))  # never half translated


def _warnings(race: Race) -> dict[str, Message]:
    seen, found = race["conditions"], {}
    if (gap := seen["longest_interruption_us"]) > INTERRUPTION_US:
        found["shared GPU"] = msg(
            "another process took the GPU for {us:,.0f} µs at a time, at {shape}", us=gap
        )
    elif others := seen["other_processes"]:
        found["other processes"] = msg("{n} more had the GPU open, and none was seen working", n=others)
    if seen["throttles"]:
        causes, mhz = joined(map(word, seen["throttles"]), msg(" and ")), seen["sm_mhz"]
        clocks = msg("{low} to {high} MHz", low=mhz[0], high=mhz[1]) if mhz else msg("unknown")
        found["throttled"] = msg("{causes} at {shape}; SM clock {clocks}", causes=causes, clocks=clocks)
    if not seen["sm_mhz"]:
        found["unwatched"] = msg("NVML is not available, so clocks and throttling are unknown")
    if late := seen["late_launches"]:
        found["CPU time"] = msg("the GPU waited for the CPU in {n} calls at {shape}", n=late)
    for rival in race.get("rivals", []):
        if rival["status"] != "timed":
            absent = msg(
                "{name} was not timed at {shape}: {reason}", name=rival["name"], reason=rival["reason"]
            )
            found["absent rival"] = absent
        elif (rival["usage"] or 0) > 1:
            off = msg("{name} is {usage:.3g} tolerances off at {shape}", name=rival["name"])
            found["inexact rival"] = off.format(usage=rival["usage"])
    if "rivals" not in race and (usage := race["baseline_usage"]) > 1:
        found["inexact baseline"] = msg("the baseline is {usage:.3g} tolerances off at {shape}", usage=usage)
    return {flag: detail.format(shape=shape_text(race["shape"])) for flag, detail in found.items()}

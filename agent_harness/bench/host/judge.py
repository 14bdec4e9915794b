"""The judge: how `evaluate` checks and times a plan. It runs beside the GPU, and runs no candidate's Python.

Every call of the candidate gets inputs that nothing has seen before. Neither the reference nor the baseline
meets those inputs until the call is over, so there is no answer to remember, and none to find in memory.
"""

from __future__ import annotations

import math
import re
import secrets
import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from random import Random
from typing import Any

import torch

from agent_harness.bench.experiment import Experiment
from agent_harness.bench.host.arena import Arena, element
from agent_harness.bench.host.baseline import BoundBaseline
from agent_harness.bench.host.device import Call, Device
from agent_harness.bench.host.roofline import roofline
from agent_harness.bench.records import Case, Check, Draw, Failure, Judgement, Race
from agent_harness.bench.wording import stored
from agent_harness.messages import Message, msg, user_error, verbatim
from agent_harness.plan import Plan
from agent_harness.plan.driver import DriverError
from agent_harness.task import Baseline, Shape, Task, shape_text
from agent_harness.task.answer import Answer, refuse_faint_updates

Tensors = Mapping[str, torch.Tensor]

# Every timed call is compared with a reference that takes up to this long. With a slower one, chance picks
# the calls after they have run: at least the share below, and always the first.
_REFERENCE_SECONDS = 0.1
_LEAST_SHARE = 0.2
# The device's heap would outlive a call, and a launch from the device could outlast the clock.
_FORBIDDEN_CALLS = re.compile(
    r"\.extern\s*\.func[^;]*?\b(malloc|__nv_aligned_device_malloc\w*|cuda\w+|__cuda\w+)\s*\("
)


class Rejected(Exception):
    """The candidate broke a rule."""

    def __init__(self, rule: str, message: Message) -> None:
        super().__init__(message)
        self.rule, self.message = rule, message

    def judgement(self, case: Case, draw: Draw, checks: list[Check]) -> Judgement:
        english, wording = self.message.into("en"), stored(self.message)
        failure: Failure = {"rule": self.rule, "message": english, "wording": wording, **case, **draw}
        return {"failure": failure, "checks": checks, "timings": []}


def run(experiment: Experiment, device: Device) -> Judgement:
    """Check every case, smallest first, and only then time the timed ones. Stop at the first failure."""
    task, params = experiment.task, experiment.params
    device.call_seconds = params["call_seconds"]
    size: Any = task.nbytes if task.work_varies else task.work
    cases = sorted(params["cases"], key=lambda case: size(case["shape"]))
    timed = [case for case in params["cases"] if case["role"] == "timed"]
    if timed:
        require_clock(device)
    task.try_distributions([case["shape"] for case in cases], device.torch)
    refuse_faint_updates(task, [case["shape"] for case in cases], device.torch)
    checks, timings = [], []
    try:
        for case in cases:
            judge = Judge(task, case["shape"], device)
            checks.append(judge.check(case, experiment.plans[case["plan"]]))
        for case in timed:
            judge = Judge(task, case["shape"], device)
            rival = experiment.plans[case["against"]] if "against" in case else task.baseline
            timings.append(judge.duel(case, experiment.plans[case["plan"]], rival, params))
    except Rejected as rejected:
        return rejected.judgement(case, judge.doing, checks)
    return {"failure": None, "checks": checks, "timings": timings}


def require_clock(device: Device) -> None:
    if "gpu" not in device.machine:
        raise user_error("timing needs a GPU; on a CPU, evaluate with device='cpu' (--simulate)")


class Judge:
    """One task at one shape. Candidate and baseline use the same buffers, so neither is better placed."""

    def __init__(self, task: Task, shape: Shape, device: Device) -> None:
        self.task, self.shape, self.device = task, shape, device
        with task.blame(f"buffers at {shape_text(shape)}"):
            self.arena = Arena(task.buffers(shape), device)
        self.doing: Draw = {}
        self.chance = Random()
        self.usages: list[float] = []  # of the timed calls that were compared with the reference
        self._quickest = math.inf  # seconds for such a comparison

    def check(self, case: Case, plan: Plan) -> Check:
        """One call on each distribution. Returns the worst element's share of the tolerance in each."""
        candidate = Contender(self, plan)
        usage = {name: self._check(candidate, name) for name in self.task.distributions}
        return {**case, "code_hash": plan.code_hash, "usage": usage}

    def _check(self, candidate: Contender, distribution: str) -> float:
        inputs = self._draw(distribution, msg("checking"))
        return self._compare(candidate.play(inputs, timed=False), inputs)

    def duel(self, case: Case, plan: Plan, rival: Plan | Baseline, params: Mapping[str, Any]) -> Race:
        """Let the baseline load and tune itself, and then race it."""
        candidate, baseline = Contender(self, plan), Contender(self, rival)
        inputs = self._draw(next(iter(self.task.distributions)), msg("warming up the baseline"))
        outputs = baseline.play(inputs, timed=False)
        baseline.usage = Answer(self.task, self.shape, inputs, self.doing["distribution"]).worst(outputs)
        return self.race(case, candidate, [baseline], inputs, params, time.monotonic() + params["seconds"])

    def race(
        self,
        case: Case,
        candidate: Contender,
        rivals: Sequence[Contender],
        previous: Tensors,
        params: Mapping[str, Any],
        deadline: float,
    ) -> Race:
        """Time all in rounds of one call each. Sample i of every side is for the same inputs, which the
        rivals get one round later. Every other round has the order of the one before it, reversed.
        """
        assert candidate.plan
        limits = cache(partial(roofline, self.task, self.shape, self.device.machine, candidate.plan))
        distribution, before = next(iter(self.task.distributions)), self.device.conditions()
        order, opened, works = [candidate, *rivals], [], []
        for turn in range(params["max_rounds"] + 1):
            order = order[::-1] if turn % 2 else self.chance.sample(order, len(order))
            fresh = self._draw(distribution, msg("timed call {number}", number=turn + 1))
            outputs = {side: side.play(fresh if side is candidate else previous) for side in order}
            self._verify(turn, outputs, outputs[candidate], fresh)
            works.append(self.task.work(self.shape, fresh))
            _refuse_below(candidate.ns[-1] / 1e6, limits(works[-1])["floor_ms"])
            opened.append(int(order[0] is candidate))
            previous = fresh
            if turn >= params["min_rounds"] and turn % 2 == 0 and time.monotonic() > deadline:
                break
        conditions = self.device.conditions()
        for name in ("other_processes", "longest_interruption_us"):
            conditions[name] = max(before[name], conditions[name])
        flops, moved = (statistics.median_low(counts) for counts in zip(*works, strict=True))
        stayed = [rival for rival in rivals if len(rival.ns) == len(candidate.ns)]
        fastest = min(stayed, key=lambda rival: statistics.median(rival.ns[1:]), default=None)
        return {
            **case,
            "flops": flops,
            "bytes": moved,
            **limits((flops, moved)),
            "ns": candidate.ns[:-1],
            "baseline_ns": fastest.ns[1:] if fastest else [],
            "opened": "".join(map(str, opened)),
            "compared_calls": len(self.usages),
            "usage": max(self.usages, default=0),
            "baseline_usage": fastest.usage if fastest else 0,
            "conditions": conditions,
        }

    def _verify(
        self, turn: int, outputs: Mapping[Contender, Tensors], mine: Tensors, inputs: Tensors
    ) -> None:
        if turn == 0 or self.chance.random() < max(_LEAST_SHARE, _REFERENCE_SECONDS / self._quickest):
            self.usages.append(self._compare(mine, inputs))

    def _draw(self, distribution: str, stage: Message) -> Tensors:
        self.doing = new_draw(stage, distribution)
        doing = msg("{stage} at {shape} on {distribution} inputs", stage=stage, distribution=distribution)
        self.device.stage(doing.format(shape=shape_text(self.shape)))
        return self.task.draw(self.shape, self.doing["seed"], self.device.torch, distribution)

    def _compare(self, outputs: Tensors, inputs: Tensors) -> float:
        return self._judged(outputs, inputs)[0]

    def _judged(self, outputs: Tensors, inputs: Tensors) -> tuple[float, Answer]:
        began = time.perf_counter()
        answer = Answer(self.task, self.shape, inputs, self.doing["distribution"])
        worst = refuse_wrong(outputs, answer)
        self._quickest = min(self._quickest, time.perf_counter() - began)
        return worst, answer


class Contender:
    """A plan with its own workspace, or a library."""

    def __init__(self, judge: Judge, entrant: Plan | Baseline) -> None:
        self.judge, self.plan = judge, entrant if isinstance(entrant, Plan) else None
        self.ns: list[int] = []  # of its timed calls
        self.usage = 0.0  # a rival's share of the tolerance
        self.workspace = Arena([], judge.device)
        if isinstance(entrant, Baseline):
            self._baseline = BoundBaseline(judge.task, entrant, judge.arena.tensors, judge.shape)
            self.call: Call = self._baseline.run
        if plan := self.plan:
            screen(plan, judge.task, judge.shape)
            workspace = [buffer for buffer in plan.buffers if buffer.is_workspace]
            if (size := sum(buffer.nbytes for buffer in workspace)) > judge.device.memory:
                greedy = msg("its workspace of {size:,.1f} GiB is more than the GPU's whole memory")
                raise Rejected("launch failed", greedy.format(size=size / 2**30))
            self.workspace = Arena(workspace, judge.device)
            self._load(plan)

    def reset(self, inputs: Tensors) -> None:
        self.judge.arena.reset(inputs)
        self.workspace.reset({})
        if not self.plan:
            self._baseline.prepare()
        elif any(b".nv.global" in module.cubin for module in self.plan.modules):
            self._load(self.plan)  # a device variable starts every call at its initial value

    def play(self, inputs: Tensors, timed: bool = True) -> Tensors:
        """Make one call. Returns copies of what it was to write, provided that it wrote nothing else."""
        arena, device = self.judge.arena, self.judge.device
        if timed:
            ms = device.time(lambda: self.call(), lambda: self.reset(inputs))
        else:
            self.reset(inputs)
            self.call()
            device.wait()
        read_only = {name: tensor for name, tensor in inputs.items() if name not in self.judge.task.updates}
        if stray := arena.trespass() or self.workspace.trespass():
            raise Rejected("out of bounds", stray)
        if self.plan and (changed := arena.changed(read_only)):
            raise Rejected("input changed", changed)
        outputs = arena.tensors if self.plan else self._baseline.finish()
        self.ns += [round(ms * 1e6)] if timed else []
        packed = torch.contiguous_format
        return {name: x.clone(memory_format=packed) for name, x in outputs.items() if name not in read_only}

    def _load(self, plan: Plan) -> None:
        with _launching():
            launch = self.judge.device.load(plan, {**self.judge.arena.tensors, **self.workspace.tensors})
        self.call = _launching()(launch)  # as a decorator


def screen(plan: Plan, task: Task, shape: Shape) -> None:
    """Refuse a well-formed plan that does not fit this task, or that reaches beyond its launches."""
    wanted = {buffer.name: buffer for buffer in task.buffers(shape)}
    for buffer in plan.buffers:
        match = wanted.get(buffer.name)
        fits = match and (match.dtype, match.nbytes) == (buffer.dtype, buffer.nbytes)
        if not buffer.is_workspace and not (match == buffer if match and match.strides else fits):
            offered, mine = ", ".join(b.declaration for b in wanted.values()), buffer.declaration
            raise Rejected(
                "invalid plan",
                msg(
                    "the kernel's buffer {mine} is not among the task's ({offered})",
                    mine=mine,
                    offered=offered,
                ),
            )
    for module in plan.modules:
        if call := _FORBIDDEN_CALLS.search(re.sub(r"//[^\n]*|/\*.*?\*/", " ", module.ptx, flags=re.DOTALL)):
            raise Rejected(
                "invalid plan",
                msg("the kernel calls {name}; use a workspace and plain launches", name=call[1]),
            )


@contextmanager
def _launching() -> Iterator[None]:
    try:
        yield
    except DriverError as error:
        raise Rejected("launch failed", verbatim(str(error).splitlines()[0])) from None


def _refuse_below(ms: float, floor_ms: float) -> None:
    if ms < floor_ms or ms <= 0:
        raise Rejected(
            "below the roofline",
            msg(
                "a call took {ms:.4g} ms, and the task's FLOPs and bytes need {floor_ms:.4g} ms on this "
                "GPU: either work was skipped or the task counts too much",
                ms=ms,
                floor_ms=floor_ms,
            ),
        )


def refuse_wrong(
    outputs: Tensors, answer: Answer, corners: Mapping[str, Sequence[int]] | None = None
) -> float:
    """The worst element's share of the tolerance. Outputs that are slices begin at `corners`."""
    worst = 0.0
    for name, actual in outputs.items():
        usage = answer.usage(name, actual)
        if (worst := max(worst, float(usage.max()))) > 1:
            raise _wrong(name, actual, answer, usage, corners[name] if corners else ())
    return round(worst, 3)


def _wrong(
    name: str, actual: torch.Tensor, answer: Answer, usage: torch.Tensor, corner: Sequence[int]
) -> Rejected:
    index, count = int(usage.argmax()), int((usage > 1).sum())
    value, wanted = actual.flatten()[index : index + 1], float(answer.expected[name].flatten()[index])
    if corner:
        extent = msg("{n:,} of {total:,} elements are wrong in the slice that was compared")
    else:
        extent = msg("{n:,} of {total:,} elements are wrong")
    where, extent = element(name, actual, index, corner), extent.format(n=count, total=actual.numel())
    if name in answer.inputs:
        if torch.equal(value.double(), answer.inputs[name].flatten()[index : index + 1].double()):
            found = msg("{element} still holds its input and should be {wanted}; {extent}", element=where)
            return Rejected("not written", found.format(wanted=f"{wanted:.6g}", extent=extent))
    elif set(value.view(torch.uint8).tolist()) in ({0xFF}, {0x7F}) and actual.element_size() > 1:
        return not_written(where, extent)
    found = msg("{element} is {value} and should be {wanted}; {extent}", element=where, extent=extent)
    return Rejected("wrong value", found.format(value=f"{float(value.double()):.6g}", wanted=f"{wanted:.6g}"))


def not_written(where: str, extent: Message) -> Rejected:
    found = msg(
        "{element} still holds the poison that it started with; {extent}", element=where, extent=extent
    )
    return Rejected("not written", found)


def new_draw(stage: Message, distribution: str) -> Draw:
    seed = secrets.randbits(53)  # JSON keeps this many bits everywhere
    return {
        "stage": stage.into("en"),
        "stage_wording": stored(stage),
        "distribution": distribution,
        "seed": seed,
    }

"""`check`: a kernel against its task's reference at small shapes, and its addresses at large ones."""

import inspect
import math
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from agent_harness import progress
from agent_harness.analysis.findings.finding import Finding
from agent_harness.analysis.findings.phrases import say
from agent_harness.analysis.findings.report import Report
from agent_harness.analysis.forks import Forks, Job
from agent_harness.analysis.judges.addresses import check_addresses
from agent_harness.analysis.machine.device import DEFAULT_BUDGET, Budget
from agent_harness.analysis.machine.residency import waits_for_other_ctas
from agent_harness.analysis.ptx.flow import are_oblivious
from agent_harness.analysis.ptx.parser import parse
from agent_harness.analysis.simulation import simulate
from agent_harness.compiler import Kernel, compile, load_kernel
from agent_harness.compiler.compiling import ahead
from agent_harness.compiler.needs import needed_by
from agent_harness.compiler.process import client
from agent_harness.compiler.target import SIMULATED_SMS, choose_arch
from agent_harness.errors import HarnessError
from agent_harness.messages import joined, message_in, msg, user_error
from agent_harness.plan import Plan
from agent_harness.task import Shape, Task, load_task
from agent_harness.task.loading import likely_shapes

# With very many SMs, a persistent kernel's last CTA comes to the far end of a large shape within a few tiles.
MANY_SMS = 2**15
_RUN_BYTES, _SHADOW = 96 * 2**20, 16  # a run takes about that much, and that many times its buffers
_REFERENCE_FLOPS = 2e10  # in a second. The simulator is slower still.


def check(
    task: str | Path | Task,
    kernel: Any,
    *,
    shapes: Sequence[Shape] | None = None,
    knobs: Mapping[str, Any] | None = None,
    arch: str | None = None,
    budget: Budget = DEFAULT_BUDGET,
) -> Report:
    """Check a kernel at its task's small shapes, on each of its distributions, against its reference.

    Unless `shapes` are given, its addresses are then checked at the task's `large` shapes. `kernel` is
    anything that `compile` takes, or a plan of one of the shapes. It stops at the first error.
    """
    began = time.perf_counter()
    with head_start(task, kernel, shapes, knobs, arch):
        task = load_task(task)
        kernel = load_kernel(kernel, task.name) if isinstance(kernel, str | Path) else kernel
        small, large = _shapes(task, kernel, shapes)
        arch, total = choose_arch(arch, needed_by(kernel)), Report()
        runs, room = len(small) * len(task.distributions) + len(large), _room(task, small, budget)
        with Forks(room) as forks, progress.step(msg("checking the kernel"), runs) as step:
            for report in _Check(task, kernel, knobs, arch, budget, forks).reports(small, large):
                _add(total, report)
                step.done += 1
                if report.exit_code:
                    break
    total.findings.sort(key=lambda finding: finding.severity == "review")
    return replace(total, scope=total.coverage.scope, seconds=time.perf_counter() - began)


@contextmanager
def head_start(
    task: str | Path | Task,
    kernel: Any,
    shapes: Sequence[Shape] | None,
    knobs: Mapping[str, Any] | None,
    arch: str | None,
) -> Iterator[None]:
    """Loading a task imports torch. Meanwhile the other cores compile the shapes that it probably has."""
    cores = len(os.sched_getaffinity(0))
    with ExitStack() as stack:
        if (
            "torch" not in sys.modules
            and not isinstance(task, Task)
            and isinstance(kernel, str | Path | Kernel)
        ):
            with suppress(HarnessError):  # `check` will say so
                kernel = load_kernel(kernel, str(task).lower())
                client.start(kernel.source)
                builds = [(shape, SIMULATED_SMS) for shape in shapes or likely_shapes(task, "simulated")]
                builds += [] if shapes else [(shape, MANY_SMS) for shape in likely_shapes(task, "large")]
                arch = choose_arch(arch, needed_by(kernel))
                stack.enter_context(ahead(kernel, builds[: 2 * cores if cores > 1 else 0], arch, knobs))
        yield


def _room(task: Task, shapes: list[Shape], budget: Budget) -> int:
    """How many more runs the budget of memory holds beside the first."""
    nbytes = max(map(task.nbytes, shapes), default=0)
    return budget.memory // (_RUN_BYTES + _SHADOW * nbytes) - 1


def _add(total: Report, report: Report) -> None:
    def identity(finding: Finding) -> tuple[object, ...]:
        return finding.kind, finding.severity, finding.locations[:1]

    total.coverage += report.coverage
    for kept, new in ((total.findings, report.findings), (total.hints, report.hints)):
        known = [identity(finding) for finding in kept]
        kept += [finding for finding in new if identity(finding) not in known]
    total.warp_instructions += report.warp_instructions
    total.buffers = report.buffers or total.buffers


def small_shapes(task: Task, given: Sequence[Shape] | None) -> list[Shape]:
    if shapes := list(task.simulated if given is None else given):
        return shapes
    raise user_error("the task {task} has no `simulated` shapes; give a shape that is small", task=task.name)


def _shapes(task: Task, kernel: Any, given: Sequence[Shape] | None) -> tuple[list[Shape], list[Shape]]:
    """The small shapes and the large ones. What is built already has just one."""
    small, large = small_shapes(task, given), list(task.large if given is None else ())
    if isinstance(kernel, Plan):
        own = [shape for shape in small + large if set(task.buffers(shape)) <= set(kernel.buffers)]
        own = own or small[:1]
        return [shape for shape in small if shape in own], [shape for shape in large if shape in own]
    return small, large if isinstance(kernel, Kernel) or inspect.isroutine(kernel) else []


@dataclass(frozen=True)
class _Check:
    """Its reports come in one order, however the work was spread. Inputs are drawn in this process."""

    task: Task
    kernel: Any
    knobs: Mapping[str, Any] | None
    arch: str
    budget: Budget
    forks: Forks

    def reports(self, small: list[Shape], large: list[Shape]) -> Iterator[Report]:
        for shape in small:
            if refusal := self._beyond_budget(shape):
                yield Report([Finding("budget", "incomplete", refusal)])
        if small:
            from agent_harness.task.answer import refuse_faint_updates  # imports torch

            self.task.try_distributions(small)
            refuse_faint_updates(self.task, small)
        plans = [Job(partial(self._compilation, shape)) for shape in small]
        addresses = [Job(partial(self._address_check, shape)) for shape in large]
        if isinstance(self.kernel, Kernel) and (plans[1:] or addresses):
            client.start()  # for the forks to share
            self.forks.submit(*plans[1:], *addresses)
        for shape, job in zip(small, plans, strict=True):
            yield from self._distributions(self.forks.result(job), shape)
        for shape, address_check in zip(large, addresses, strict=True):
            report = self.forks.result(address_check)
            for finding in report.findings:
                finding.remark(say("with-shape", shape=_sizes(shape)))
            label = say("at-shape-addresses", shape=_sizes(shape))
            yield replace(report, coverage=report.coverage.labelled(label))

    def _distributions(self, plan: Plan, shape: Shape) -> Iterator[Report]:
        """If no value can decide an address or a branch, other inputs give the same accesses.

        So after one clean run, only their values need checking.
        """
        names, oblivious = list(self.task.distributions), are_oblivious(parse(m.ptx) for m in plan.modules)
        simulation = partial(self._simulation, plan, shape, self._sms_to_fit(plan, shape))
        in_full = [Job(partial(simulation, name, checks=True)) for name in names]
        of_values = [Job(partial(simulation, name, checks=False)) for name in names]
        self.forks.submit(*([] if oblivious else in_full[1:]))
        settled = None
        for name, full, values in zip(names, in_full, of_values, strict=True):
            if settled and (report := self.forks.result(values)).verdict == "clean":
                report.coverage = settled.coverage
            elif (report := self.forks.result(full)).verdict == "clean" and oblivious:
                if not settled:  # only now, as a fault makes them needless, and they find the code decoded
                    self.forks.submit(*of_values[names.index(name) + 1 :])
                settled = report
            for finding in report.findings:
                if finding.kind in ("wrong-value", "nan") and len(names) > 1:
                    finding.remark(say("with-distribution", name=name))
            label = say("at-shape-with-inputs", shape=_sizes(shape), distribution=name)
            yield replace(report, coverage=report.coverage.labelled(label))

    def _compilation(self, shape: Shape) -> Callable[[], Plan]:
        return partial(self._plan, shape, SIMULATED_SMS)

    def _simulation(
        self, plan: Plan, shape: Shape, sms: int | None, distribution: str, *, checks: bool
    ) -> Callable[[], Report]:
        from agent_harness.analysis.cases import case  # imports torch

        arrays, expected, usage = case(self.task, shape, distribution)
        read_only = [name for name in arrays if name not in self.task.updates]
        run = partial(simulate, plan, arrays, expected=expected, tolerance=usage, read_only=read_only)
        return partial(run, sms=sms, checks=checks, budget=self.budget)

    def _address_check(self, shape: Shape) -> Callable[[], Report]:
        from agent_harness.analysis.cases import small_integers  # imports torch

        known = small_integers(self.task, shape)
        return lambda: check_addresses(self._large_plan(shape), known, self.budget)

    def _beyond_budget(self, shape: Shape) -> str:
        """Why the inputs and the reference alone, which works in float64, would overrun the budget."""
        nbytes = sum(buffer.nbytes + 8 * math.prod(buffer.shape) for buffer in self.task.buffers(shape))
        budget, sizes = self.budget, _sizes(shape)
        if nbytes > budget.memory:
            needed, allowed = nbytes / 2**20, budget.memory / 2**20
            return say("reference-over-memory", shape=sizes, needed=needed, allowed=allowed)
        if (seconds := self.task.work(shape)[0] / _REFERENCE_FLOPS) > budget.seconds:
            return say("reference-over-time", shape=sizes, needed=seconds, allowed=budget.seconds)
        return ""

    def _sms_to_fit(self, plan: Plan, shape: Shape) -> int | None:
        """A grid that was sized for a few SMs must fit those few. Any other has the whole GPU."""
        if not waits_for_other_ctas(plan):
            return None
        try:
            wider = self._plan(shape, 2 * SIMULATED_SMS)
        except HarnessError:
            return None
        grids = [[launch.grid for launch in each.launches] for each in (plan, wider)]
        return SIMULATED_SMS if grids[0] != grids[1] else None

    def _large_plan(self, shape: Shape) -> Plan:
        with suppress(HarnessError):  # no GPU has that many, so a kernel may refuse them
            return self._plan(shape, MANY_SMS)
        try:
            return self._plan(shape, None)
        except HarnessError as error:
            where = msg("(compiling for the large shape {shape})", shape=_sizes(shape))
            error.args = (joined([message_in(error), where], "\n"),)
            raise

    def _plan(self, shape: Shape, sms: int | None) -> Plan:
        wanted, plan = self.task.buffers(shape), self.kernel
        if not isinstance(plan, Plan):
            plan = compile(self.kernel, shape, arch=self.arch, sms=sms, knobs=self.knobs)
        if strays := [buffer for buffer in plan.buffers if not buffer.is_workspace and buffer not in wanted]:
            known = ", ".join(buffer.declaration for buffer in wanted)
            problem = msg("the kernel takes {given}, but the task {task} has {known}")
            raise HarnessError(problem.format(given=strays[0].declaration, task=self.task.name, known=known))
        unused = [buffer for buffer in wanted if buffer not in plan.buffers]
        return replace(plan, buffers=(*plan.buffers, *unused))


def _sizes(shape: Shape) -> str:
    return ", ".join(f"{name}={size}" for name, size in shape.items())

"""Addresses at shapes that are too large to simulate: the first and the last CTAs, on sparse memory.

A buffer is address space that takes memory only where it is touched, and holds zeros. What is computed from
it means nothing, so only stray addresses are reported.
"""

import bisect
import time
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from functools import cached_property

from agent_harness.analysis.arrays import sparse_zeros
from agent_harness.analysis.checks.clocks import Array
from agent_harness.analysis.checks.log import Places, Stop
from agent_harness.analysis.findings.coverage import Coverage
from agent_harness.analysis.findings.finding import Finding
from agent_harness.analysis.findings.phrases import say
from agent_harness.analysis.findings.report import Report
from agent_harness.analysis.judges.overflow import Overflows
from agent_harness.analysis.machine.device import Budget
from agent_harness.analysis.machine.gpu import Gpu
from agent_harness.analysis.machine.grid import Grid
from agent_harness.analysis.machine.ops.operands import Run
from agent_harness.analysis.machine.region import Region
from agent_harness.analysis.machine.wave import Wave
from agent_harness.analysis.ptx.flow import are_oblivious, flow, only_computes, registers_in
from agent_harness.analysis.ptx.parser import Function, Instruction
from agent_harness.plan import Launch, Plan

STEPS = 12_000  # for which each end of a grid is followed
_ADDRESSES = ("out-of-bounds", "misaligned")


def check_addresses(plan: Plan, known: Mapping[str, Array], budget: Budget) -> Report:
    """`known` has the bytes of the inputs that are small enough to hold their real values."""
    began = time.perf_counter()
    try:
        arrays = {
            b.name: known[b.name].copy() if b.name in known else sparse_zeros(b.nbytes) for b in plan.buffers
        }
    except OSError as error:
        message = say("no-address-space", reason=str(error.strerror))
        return Report([Finding("budget", "incomplete", message)])
    with _Gpu(plan, replace(budget, steps=min(budget.steps, STEPS)), set(known), values=False) as device:
        device.run(arrays)
        count = device.warp_instructions
        ran = say("ran-in-part" if device.stopped else "ran", n=count, launches=say("end-ctas"))
        findings = [finding for finding in device.log.findings.values() if finding.kind in _ADDRESSES]
        report = Report(findings[:1], coverage=Coverage((ran,)))  # the other findings follow from the first
        return replace(report, warp_instructions=count, seconds=time.perf_counter() - began)


class _Touched(Exception):
    """A CTA has work to do."""


class _Sparse(Region):
    """With `trips`, any access raises `_Touched`."""

    trips = False

    def items(self, size: int) -> Array:
        if self.trips:
            raise _Touched
        return super().items(size)

    def make_writable(self, reserve: Callable[[int], None]) -> None:
        self.writes += 1  # the memory is ours, and a copy would fill it


class _Gpu(Gpu):
    """Without `values`, it leaves out the arithmetic that can lead to no address."""

    def __init__(self, plan: Plan, budget: Budget, known: set[str], *, values: bool = True) -> None:
        super().__init__(plan, budget, checks=False, wrap=self._watch)
        self.stopped = False  # some CTA did not reach its end
        # Whether an index that is read from memory is one that a GPU would read there.
        inputs = [b for b in plan.buffers if not b.is_workspace and "float" not in b.dtype]
        self.indices_hold = all(buffer.name in known for buffer in inputs)
        self._largest = max(buffer.nbytes for buffer in plan.buffers)
        self._watchers: dict[Function, Overflows] = {}
        self._values = values

    @cached_property
    def _skips(self) -> bool:
        return not self._values and are_oblivious(self.parse(module.ptx) for module in self.plan.modules)

    def _watch(self, ins: Instruction, run: Run) -> Run:
        if self._skips and not ins.flows and only_computes(ins) and ins not in flow(ins.function).deciding:
            return lambda g: None
        return self._watchers.setdefault(ins.function, Overflows(ins.function, self._largest)).watch(ins, run)

    def place(self, region: Region) -> Region:
        if region.buffer:
            region = _Sparse(region.name, region.space, region.data, defined=True, buffer=region.buffer)
        return super().place(region)

    def _launch(self, grid: Grid) -> None:
        size, launch = grid.cluster_size, grid.launch
        if grid.ctas <= grid.wave_ctas:
            self._run_ctas(launch, 0, grid.ctas)
        else:

            def is_idle(cluster: int) -> bool:
                return not self._has_work(launch, cluster * size, size)

            if is_idle(last := grid.ctas // size - 1):  # the grid is wider than the work
                last = max(bisect.bisect(range(last), False, key=is_idle) - 1, 0)
            for cluster in dict.fromkeys([0, last]):
                self._run_ctas(launch, cluster * size, size)
        self.indices_hold &= grid.ctas <= grid.wave_ctas and not self.stopped

    def _run_ctas(self, launch: Launch, first: int, count: int) -> None:
        self.stopped |= not self._ends(launch, first, count)

    def _ends(self, launch: Launch, first: int, count: int) -> bool:
        """Run some CTAs of a grid, until they end or wait for the others."""
        grid = Grid(self, launch)
        grid.taken, grid.log.heeds = grid.ctas, self._is_stray
        with suppress(Stop), self._running(grid), closing(Wave(grid, first, count)) as wave:
            wave.run()
            return not wave.waiting
        return False

    def _is_stray(self, kind: str, places: Places) -> bool:
        return kind in _ADDRESSES and (self.indices_hold or not _is_indirect(places[0][0]))

    def _has_work(self, launch: Launch, first: int, count: int) -> bool:
        """Whether these CTAs come to a buffer of the largest kind."""
        sparse = (region for region in self.buffers.values() if isinstance(region, _Sparse))
        large = [region for region in sparse if region.nbytes >= self._largest // 64]
        strays = len(self.log.findings)
        for region in large:
            region.trips = True
        try:
            self._ends(launch, first, count)
            return len(self.log.findings) > strays
        except _Touched:
            return True
        finally:
            for region in large:
                region.trips = False


def _is_indirect(ins: Instruction) -> bool:
    """Whether its address may depend on what global memory holds."""
    origins = flow(ins.function).origins(registers_in(ins.addresses or ins.operands[1:]))
    return any(i.opcode in ("ld", "ldu", "atom") and ".param" not in i.spelling for i in origins)

"""wgmma: a warpgroup's asynchronous product, and the registers and shared memory that it holds meanwhile."""

import re
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from agent_harness.analysis import isa
from agent_harness.analysis.checks import clocks
from agent_harness.analysis.checks.access import Mode
from agent_harness.analysis.checks.clocks import Array
from agent_harness.analysis.findings.phrases import role_for, say
from agent_harness.analysis.machine import memory
from agent_harness.analysis.machine.ops.converge import whole_warps
from agent_harness.analysis.machine.ops.operands import Modifiers, Run, handles, reader
from agent_harness.analysis.machine.wave import Group, Wave
from agent_harness.analysis.ptx.flow import flow, read, written
from agent_harness.analysis.ptx.parser import Function, Instruction, Register

THREADS = 128
_ASSIGNMENT = re.compile(r"(?:fence|arrive)(?s:.*)(?:\]\s*=[^=]|memset)")


class _Hold(NamedTuple):
    """A wgmma's claim on a register."""

    ins: Instruction
    number: int  # how many the warpgroup had issued with this one
    accumulates: bool
    copied: bool = False  # the register is only a `mov` of the real one, which ptxas will remove


@dataclass
class _Pipeline:
    """One warpgroup's products."""

    issued: int = 0
    done: int = 0
    groups: list[tuple[int, int]] = field(default_factory=list)  # products and time at each commit
    holds: dict[Register, _Hold] = field(default_factory=dict)
    touched: dict[Register, Instruction] = field(default_factory=dict)  # since the last wgmma.fence
    last_fence: Instruction | None = None
    fenced: bool = False  # since the last commit
    issued_at: int = 0
    last_wait: tuple[Instruction, int] | None = None  # and how many products had been issued

    def hold(self, register: Register) -> _Hold | None:
        hold = self.holds.get(register)
        return hold if hold and hold.number > self.done else None


class _Pipelines(dict[int, _Pipeline]):
    """By the warpgroup's first lane."""

    def __init__(self, wave: Wave) -> None:
        self.first = np.arange(len(wave.roster.cta)) - wave.roster.thread % THREADS
        super().__init__({lane: _Pipeline() for lane in np.unique(self.first).tolist()})
        self._lanes: Array | None = None
        self._found: list[tuple[int, _Pipeline]] = []

    def of(self, g: Group) -> list[tuple[int, _Pipeline]]:
        if g.lanes is not self._lanes:
            firsts = sorted(set(self.first[g.warps * 32].tolist()))
            self._lanes, self._found = g.lanes, [(first, self[first]) for first in firsts]
        return self._found


class _Places(dict[tuple[int, int, int, bool], Array]):
    """The 16-byte cells of shared memory that hold a tile, by its CTA, descriptor, size and order."""

    def __init__(self, wave: Wave) -> None:
        super().__init__()


def _in_flight(g: Group, ins: Instruction, hold: _Hold, *, writes: bool) -> None:
    if hold.accumulates:
        message = say("accumulator-written" if writes else "accumulator-read", who=g.who)
    else:
        message = say("fragment-written", who=g.who)
    role = say("accumulates-in-it" if hold.accumulates else "reads-a-from-it")
    places = [(ins, role_for(writes)), (hold.ins, role)]
    if ins.opcode == "mov":  # the compiler's copy at the end of a loop; the source knows it by the load
        places += [(origin, say("gives-new-value")) for origin in flow(ins.function).writers(read(ins))]
    wait = g.wave.part(_Pipelines).of(g)[0][1].last_wait
    places += [(wait[0], say("leaves-in-flight"))] if wait and wait[1] >= hold.number else []
    g.wave.log.report("register-in-flight", "error", message, places, key=g.wave.log.line(hold.ins))


def _is_copy(ins: Instruction) -> bool:
    return ins.opcode == "mov" and bool(read(ins))


@lru_cache(maxsize=64)
def _watched(function: Function) -> set[Register]:
    """The registers of wgmmas, their copies, and those that they are copies of."""
    text = flow(function)
    found, new = set(), text.matrix_registers
    while new:
        found |= new
        new = {source for ins in text.writers(new) if ins.opcode == "mov" for source in read(ins)} - found
    return found


def guard_registers(ins: Instruction, run: Run) -> Run:
    """Wrap an instruction that touches a register which some wgmma uses."""
    watched = _watched(ins.function)
    if not watched or ins.opcode == "wgmma":
        return run
    reads, writes = ([r for r in registers if r in watched] for registers in (read(ins), written(ins)))
    copies = _is_copy(ins)
    if not reads and not writes:
        return run

    def guarded(g: Group) -> None:
        for _, pipeline in g.wave.part(_Pipelines).of(g) if g.wave.monitor.on else ():
            origin = ins
            if copies:  # of a new value, if there is one
                origins = (pipeline.touched[r] for r in reads if r in pipeline.touched)
                origin = next((origin for origin in origins if not _is_copy(origin)), ins)
            pipeline.touched.update(dict.fromkeys(writes, origin))
            if pipeline.issued == pipeline.done:
                continue
            source = next((h for r in reads if (h := pipeline.hold(r)) and h.accumulates), None)
            if source and not copies:
                _in_flight(g, ins, source, writes=False)
            for register in writes:
                if (hold := pipeline.hold(register)) and not hold.copied:
                    if not (copies and source):
                        _in_flight(g, ins, hold, writes=True)
                elif copies and source:
                    pipeline.holds[register] = source._replace(copied=True)
                else:
                    pipeline.holds.pop(register, None)
        run(g)

    return guarded


@handles("wgmma.fence")
def fence(ins: Instruction, m: Modifiers) -> Run:
    """Orders earlier uses of registers before the products that follow."""
    m.ignore(["sync", "aligned"])

    def run(g: Group) -> None:
        for _, pipeline in g.wave.part(_Pipelines).of(g):
            pipeline.last_fence, pipeline.fenced = ins, True
            pipeline.touched.clear()

    return whole_warps(ins, run, THREADS)


@handles("wgmma.commit_group")
def commit(ins: Instruction, m: Modifiers) -> Run:
    """Closes a group of the warpgroup's products."""
    m.ignore(["sync", "aligned"])

    def run(g: Group) -> None:
        for _, pipeline in g.wave.part(_Pipelines).of(g):
            pipeline.groups.append((pipeline.issued, pipeline.issued_at))
            pipeline.fenced = False

    return whole_warps(ins, run, THREADS)


@handles("wgmma.wait_group")
def wait(ins: Instruction, m: Modifiers) -> Run:
    """Completes all but the newest groups, for the whole warpgroup."""
    m.ignore(["sync", "aligned"])
    pending = int(ins.operands[0])

    def run(g: Group) -> None:
        wave = g.wave
        wave.monitor.note(ins, g.lanes)
        for first, pipeline in wave.part(_Pipelines).of(g):
            pipeline.last_wait = ins, pipeline.issued
            if (finished := len(pipeline.groups) - pending) <= 0:
                continue
            pipeline.done, time = pipeline.groups[finished - 1]
            del pipeline.groups[:finished]
            if wave.monitor.on:
                lanes = np.arange(first, first + THREADS)
                threads = wave.roster.thread[first : first + THREADS, None]
                # All four warps have issued these products, so their earlier loads are over too.
                over = wave.clocks.only(wave.roster.cta[first], threads, [clocks.WGMMA, clocks.READ], time)
                wave.clocks.own[lanes, clocks.WGMMA_WAIT] = time
                wave.clocks.acquire(lanes, over)

    return whole_warps(ins, run, THREADS)


class _Product:
    def __init__(self, ins: Instruction) -> None:
        self.ins, self.form = ins, isa.wgmma(ins.spelling)
        self.d, a, b, scale_d, *rest = ins.operands
        self.a: tuple[Register, ...] = a if isinstance(a, tuple) else ()
        self.descriptors = {"b": reader(b, "b64")} | ({} if self.a else {"a": reader(a, "b64")})
        self.scale_d, self.rows = reader(scale_d, "pred"), np.array([register.row for register in self.d])
        self.negate = self.form.has_scales and rest.pop(0) * rest.pop(0) < 0
        self.trans = {"b": bool(rest and rest.pop()), "a": bool(rest and rest.pop())}
        if len(self.d) != self.form.registers or any(r.dtype != np.uint32 for r in (*self.d, *self.a)):
            raise isa.Unsupported(say("unknown-registers"))
        self.mode = Mode(ins, "shared", clocks.WGMMA, async_proxy=True)

    def run(self, whole: Group) -> None:
        wave, words = whole.wave, whole.frame.words
        for index, (first, pipeline) in enumerate(wave.part(_Pipelines).of(whole)):
            g = whole.only(slice(index * THREADS, (index + 1) * THREADS))
            a = self.form.fragment(words[[r.row for r in self.a], g.sel]) if self.a else self._tile(g, "a")
            b, d = self._tile(g, "b"), words[self.rows, g.sel] if self.scale_d(g)[0] else None
            words[self.rows, g.sel] = self.form.product(a, b, d, negate=self.negate)
            pipeline.issued, pipeline.issued_at = pipeline.issued + 1, wave.now
            if wave.monitor.on:
                self._check_fence(g, pipeline)
                self._claim_registers(g, pipeline)
                wave.clocks.issued[g.slot, wave.roster.thread[g.sel], clocks.WGMMA_WAIT] = wave.now
                wave.moves.meet(self.ins, tuple(range(first >> 5, (first >> 5) + 4)))

    def _tile(self, g: Group, operand: str) -> Array:
        descriptors, trans = self.descriptors[operand](g), self.trans[operand]
        if np.count_nonzero(descriptors != descriptors[0]):
            raise isa.Unsupported(say("mixed-descriptors"))
        addresses, wave = self.form.chunks(operand, int(descriptors[0]), trans), g.wave
        # Where no check sees the loads, a tile that was wholly in place once need not be located again.
        places, key = wave.part(_Places), (g.slot, int(descriptors[0]), len(addresses), trans)
        if key in places:
            chunks = wave.shared.items(16).take(places[key])
        else:
            chunks = self._load(g, operand, addresses)
            if not wave.monitor.on and not wave.device.spoils_racy_reads:
                offsets, inside = wave.shared.locate(addresses, 16, g.lanes[:1], anywhere=False)
                places |= {key: offsets >> 4} if inside.all() else {}
        return self.form.tile(operand, chunks.view(np.uint8).reshape(-1, 16), trans)

    def _load(self, g: Group, operand: str, addresses: Array) -> Array:
        """Each warp reads its quarter of A and all of B, and must know that they are ready."""
        known, leaders = g.wave.clocks, g.lanes[::32]
        if operand == "a":
            readers = [np.tile(leaders.repeat(2), 16) if self.trans["a"] else leaders.repeat(32)]
        else:
            distinct = dict(zip(known.row[leaders].tolist(), leaders, strict=True))
            readers = [np.full(len(addresses), leader) for leader in distinct.values()]
        for lanes in readers:
            # A warp's first thread stands for that warp, and the second thread of all for the four together.
            agents = known.agent[lanes if operand == "a" else g.lanes[1].repeat(len(lanes))] + clocks.WGMMA
            chunks = memory.load(g, self.mode, addresses, 16, lanes, agents)
        return chunks

    def _check_fence(self, g: Group, pipeline: _Pipeline) -> None:
        """A compiler puts its copies and constants wherever it likes, so those alone are no error."""
        registers = (*self.d, *self.a) if pipeline.touched else ()
        writes = list(dict.fromkeys(pipeline.touched[r] for r in registers if r in pipeline.touched))
        values = [ins for ins in writes if not _is_copy(ins)]
        computed = [ins for ins in values if ins.opcode != "mov"] if pipeline.fenced else values
        if computed or not pipeline.last_fence:
            severity, message, writes = "error", say("no-wgmma-fence"), computed
        elif writes and (self._ptxas_adds_a_fence(g) or (values and self._assigns(g, pipeline.last_fence))):
            severity, message = "review", say("moved-after-fence")
        else:
            return
        places = [(self.ins, say("uses-registers")), *((ins, say("writes-them")) for ins in writes[:1])]
        g.wave.log.report("wgmma-fence", severity, message, places, key=None)

    def _assigns(self, g: Group, fence: Instruction) -> bool:
        """Whether the source sets an element between the two. The PTX is the same if it does so before."""
        log = g.wave.log
        for (file, first), (other, last) in zip(log.line(fence), log.line(self.ins), strict=False):
            if file == other and first != last:
                return file.endswith(".ptx") or bool(_ASSIGNMENT.search(log.text(file, first, last)))
        file, line = log.line(fence)[0]
        return bool(_ASSIGNMENT.search(log.text(file, line, line)))

    def _ptxas_adds_a_fence(self, g: Group) -> bool:
        file, line = g.wave.log.line(self.ins)[-1]
        return any(n.startswith(f"{file}:{line}:") and "C7519" in n for n in g.wave.grid.module.notes)

    def _claim_registers(self, g: Group, pipeline: _Pipeline) -> None:
        ins = self.ins
        for hold in filter(None, map(pipeline.hold, self.a)):
            if hold.accumulates:
                _in_flight(g, ins, hold, writes=False)
        for hold in filter(None, {pipeline.hold(self.d[0]), pipeline.hold(self.d[-1])}):
            if not hold.accumulates or isa.wgmma(hold.ins.spelling).n != self.form.n:
                _in_flight(g, ins, hold, writes=True)
        pipeline.holds.update(dict.fromkeys(self.a, _Hold(ins, pipeline.issued, accumulates=False)))
        pipeline.holds.update(dict.fromkeys(self.d, _Hold(ins, pipeline.issued, accumulates=True)))


@handles("wgmma.mma_async")
def multiply(ins: Instruction, m: Modifiers) -> Run:
    """Starts a product, with A in registers or shared memory and B in shared memory."""
    m.left.clear()  # `isa.wgmma` takes them all
    return whole_warps(ins, _Product(ins).run, THREADS)

"""mbarriers: arrivals, byte counts, phases, and what a wait learns."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np

from agent_harness.analysis import isa
from agent_harness.analysis.checks import clocks, signals
from agent_harness.analysis.checks.access import Mode
from agent_harness.analysis.checks.barrier_orders import Barrier, Move
from agent_harness.analysis.checks.clocks import Array, Scope, partition
from agent_harness.analysis.checks.log import Place
from agent_harness.analysis.findings.phrases import Phrase, say
from agent_harness.analysis.machine import memory
from agent_harness.analysis.machine.ops.operands import (
    Modifiers,
    Reader,
    Run,
    address,
    handles,
    reader,
    writer,
)
from agent_harness.analysis.machine.wave import Explanation, Group, Wait, Wave
from agent_harness.analysis.ptx.flow import flow
from agent_harness.analysis.ptx.parser import Instruction

MAX_COUNT = 2**20 - 1
_REMEMBERED = 256  # sets of addresses, each with its place in shared memory
_DELIVERS, _EXPECTS, _ARRIVES = say("delivers-bytes"), say("expects-bytes"), say("arrives", n=1)
_MARK = 0x6D62_6172_7269_6572  # what a live barrier's 8 bytes hold, so that a store over them is noticed


@dataclass(eq=False)
class MBarrier(Barrier, Wait):
    agent: int = 0  # of the copies that signal it
    initialized: tuple[int, int] = (0, 0)  # by which agent, and when
    signal: signals.Signal = field(default_factory=signals.Signal)
    completed: signals.Signal = field(default_factory=signals.Signal)
    waiters: list[Group] = field(default_factory=list)
    seen: dict[int, int] = field(default_factory=dict)  # by warp: how many phases it has seen complete
    users: set[bytes] = field(default_factory=set)  # sets of lanes that are known to come after the init
    roles: dict[Instruction, Phrase] = field(default_factory=dict)
    expected_bytes: int = 0  # in this phase

    patience = 64

    def count_in(self, g: Group, moves: list[Move]) -> None:
        """Apply what one instruction does to the counts."""
        wave, state, phase = g.wave, self.state, self.state.phase
        arrivals, tx = sum(move.arrivals for move in moves), sum(move.tx for move in moves)
        self.roles[moves[0].ins] = _DELIVERS if tx < -1 else _EXPECTS if tx > 1 else _ARRIVES
        self.expected_bytes += max(tx, 0)
        for move in moves:
            move.barrier, move.phase = self, phase
            wave.moves.add(move)
        pending, wave.device.progress = state.pending, wave.device.progress + 1
        if (fault := state.apply(arrivals, tx, moves[0].drop)) == "arrival-count":
            facts: dict[str, Any] = {"n": pending, "arrivals": arrivals, "who": g.who}
            self.fail(g, fault, say("too-many-arrivals", phase=phase, barrier=self.name, **facts))
        if fault:
            self.fail(g, fault, say("too-many-bytes", phase=phase, barrier=self.name, **self._bytes()))
        if abs(state.tx) > MAX_COUNT:
            raise isa.Illegal(say("bad-byte-count", count=state.tx))
        if state.phase > phase:
            self.completed, self.expected_bytes, waiters, self.waiters = self.signal, 0, self.waiters, []
            for waiter in waiters:
                self.let_pass(waiter)
                waiter.ins.detail[1](waiter, True)
                wave.resume(waiter, waiter.pc + 1)

    def _bytes(self) -> dict[str, int]:
        return {"expected": self.expected_bytes, "delivered": self.expected_bytes - self.state.tx}

    def land(self, g: Group, nbytes: int) -> None:
        """A copy that this one thread started has moved its bytes."""
        known = g.wave.clocks
        if g.wave.monitor.on:
            cta, within = divmod(self.agent, known.size)
            self.signal = self.signal.plus(known.only(cta, *divmod(within, known.planes), g.wave.now))
        self.count_in(g, [Move("land", g.ins, (g.lane >> 5,), tx=-nbytes)])

    def let_pass(self, g: Group) -> None:
        wave, phase = g.wave, self.state.phase
        for warp in g.warps.tolist():
            self.seen[warp] = phase
            wave.moves.add(Move("wait", g.ins, (warp,), self, phase - 1))
        if wave.monitor.on and phase:
            signals.acquire(wave.monitor, self.completed, g.ins, g.lanes, g.ins.detail[0], self)
            wave.monitor.trace(g.ins, g.lanes, say("passes-wait-on", barrier=self.name))

    def time_out(self, g: Group) -> None:
        self.waiters.remove(g)
        g.ins.detail[1](g, False)
        g.wave.resume(g, g.pc + 1)

    def places(self) -> list[Place]:
        assert self.init
        return [*self.roles.items(), (self.init, say("expects-arrivals", n=self.count))]

    def fail(self, g: Group, kind: str, message: Phrase) -> NoReturn:
        order = g.wave.moves.recent(g.lane, self)
        places = [(g.ins, self.roles[g.ins]), *self.places()]
        g.wave.log.stop(kind, "error", message, places, order)

    def explain(self, g: Group) -> Explanation:
        state, seen = self.state, self.seen.get(int(g.warps[0]), 0)
        kind, phase, name = "deadlock", state.phase, self.name
        if state.pending == 0:
            if not any("multicast" in ins.spelling for ins in self.roles):  # else a peer may have stopped
                kind = "byte-count"
            what = say("for-bytes", phase=phase, barrier=name, **self._bytes())
        elif seen < phase and state.pending == state.expected:
            kind = "phase-overtaken"
            reason = say("needs-parity", parity=seen % 2) if (phase - seen) % 2 else say("two-phases")
            what = say("for-past-phase", barrier=name, parity=phase % 2, n=phase, seen=seen, reason=reason)
        else:
            arrived = state.expected - state.pending
            what = say("for-arrivals", phase=phase, barrier=name, arrived=arrived, n=state.expected)
        return kind, what, self.places()


class MBarriers(dict[int, MBarrier]):
    """A wave's mbarriers, by their offset in its shared memory."""

    def __init__(self, wave: Wave) -> None:
        super().__init__()
        self.wave = wave
        self.numbers: list[dict[int, int]] = [{} for _ in wave.roster.live_in_cta]
        self._located: dict[tuple[Instruction, bytes, bytes], Array] = {}  # a loop uses a few again and again

    def offsets(self, g: Group, mode: Mode, addresses: Array, lanes: Array) -> Array:
        if (key := (mode.ins, addresses.tobytes(), lanes.tobytes())) not in self._located:
            pieces = memory.resolve(g, mode, addresses, 8, lanes)
            if len(pieces) != 1 or pieces[0][0] is not self.wave.shared or len(pieces[0][2]) < len(lanes):
                raise isa.Illegal(say("bad-mbarrier-address"))
            if len(self._located) > _REMEMBERED:
                self._located.clear()
            self._located[key] = pieces[0][2]
        return self._located[key]

    def create(self, ins: Instruction, offset: int, count: int, lane: int) -> None:
        wave, slot = self.wave, offset // self.wave.grid.layout.stride
        if not 0 < count <= MAX_COUNT:
            raise isa.Illegal(say("bad-mbarrier-count", most=MAX_COUNT, count=count))
        if (number := self.numbers[slot].setdefault(offset, len(self.numbers[slot]))) >= wave.clocks.width:
            raise isa.Unsupported(say("too-many-mbarriers", count=wave.clocks.width))
        name, start, size = wave.grid.layout.find(within := offset % wave.grid.layout.stride)
        if size > 512:
            name = say("mbarrier-at", place=say("byte-of", offset=within - start, name=name))
        elif size > 8:
            name = f"{name}[{(within - start) // 8}]"
        if wave.grid.cluster_size > 1:
            name = say("in-cta", barrier=name, cta=wave.grid.cta_name(wave.roster.first_cta + slot))
        agent = ((wave.roster.first_cta + slot) * wave.clocks.width + number) * wave.clocks.planes + clocks.TX
        self[offset] = MBarrier(name, count, ins, agent, (int(wave.clocks.agent[lane]), wave.now))
        wave.shared.items(8)[offset // 8] = _MARK

    def find(self, mode: Mode, offset: int, lanes: Array) -> MBarrier:
        """The barrier that lanes of one CTA use, which must be one by then, whatever the order."""
        wave, barrier, ins = self.wave, self.get(offset), mode.ins
        if barrier is None or wave.shared.items(8)[offset // 8] != _MARK:
            who, at = wave.roster.who(lanes[:1]), wave.shared.describe(offset)
            message = say("mbarrier-overwritten" if barrier else "mbarrier-uninitialized", who=who, place=at)
            inits = [i for i in ins.function.code if i.spelling.startswith("mbarrier.init")]
            places = [(ins, say("uses-it")), *((i, say("initializes-a-barrier")) for i in inits)]
            if barrier and (time := wave.shared.write_times(np.array([offset]))[0]) > 1:
                places = [(wave.monitor.history[time].ins, say("overwrites-it")), *places]
            wave.log.stop("mbarrier-invalid", "error", message, places)
        if wave.monitor.on and lanes.tobytes() not in barrier.users:
            barrier.users.add(lanes.tobytes())
            (agent, time), knows, name = barrier.initialized, wave.clocks.knows, barrier.name
            after = knows(lanes, agent, time) | knows(lanes, agent + clocks.INIT_FENCE, time)
            if not after.all() and barrier.init:
                message = say("init-unordered", barrier=name, who=wave.roster.who(lanes[~after]))
                places = [(barrier.init, say("initializes-it")), (ins, say("uses-it"))]
                wave.log.report("mbarrier-invalid", "error", message, places, key="early", buffer=name)
        return barrier

    def each(self, g: Group, mode: Mode, where: Reader) -> Iterator[tuple[MBarrier, Group, Array | slice]]:
        """The group's lanes by barrier and CTA, and their positions in the group."""
        wave, slots = self.wave, len(self.numbers)
        offsets = self.offsets(g, mode, where(g), g.lanes)
        if wave.monitor.on:
            wave.monitor.stamp(mode)
            if mode.space != "shared" and wave.grid.cluster_size > 1:
                wave.shared.visit(mode.ins, offsets, g.lanes, wave.clocks.agent[g.sel] + clocks.READ)
        for key, at in partition(offsets * slots + wave.roster.slot[g.sel]):
            some = g.only(at)
            yield self.find(mode, key // slots, some.lanes), some, at


def _place(ins: Instruction, m: Modifiers) -> tuple[Mode, Reader]:
    m.ignore(["b64"])
    place = ins.addresses[0]
    mode, where = Mode(ins, m.space(), writes=True), address(place)
    if mode.space == "generic" and getattr(place.base, "space", "") == "shared":
        return mode, lambda g: where(g) + memory.WINDOWS["shared"]
    return mode, where


@handles("mbarrier.init")
def init(ins: Instruction, m: Modifiers) -> Run:
    """Makes 8 bytes of shared memory a barrier that expects some number of arrivals in each phase."""
    (mode, where), count = _place(ins, m), reader(ins.operands[1], "u32")

    def run(g: Group) -> None:
        barriers = g.wave.part(MBarriers)
        g.wave.monitor.stamp(mode)
        offsets = barriers.offsets(g, mode, where(g), g.lanes)
        for offset, arrivals, lane in zip(offsets.tolist(), count(g).tolist(), g.lanes.tolist(), strict=True):
            barriers.create(ins, offset, arrivals, lane)

    return run


@handles("mbarrier.inval")
def invalidate(ins: Instruction, m: Modifiers) -> Run:
    """Makes a barrier plain memory again."""
    mode, where = _place(ins, m)

    def run(g: Group) -> None:
        barriers = g.wave.part(MBarriers)
        for offset in barriers.offsets(g, mode, where(g), g.lanes).tolist():
            barriers.pop(offset, None)

    return run


def _by_warp(g: Group, values: Array | None = None) -> dict[int, int]:
    """The sum of each warp's values, or else the number of its lanes."""
    sums = np.bincount((g.lanes >> 5) - g.warps[0], values)
    return {warp: int(sums[warp - g.warps[0]]) for warp in g.warps.tolist()}


@handles("mbarrier.arrive", "mbarrier.arrive_drop")
def arrive(ins: Instruction, m: Modifiers) -> Run:
    """Arrives at a barrier of any CTA in the cluster, perhaps expecting bytes or leaving for good."""
    m.ignore(["release"])
    (mode, where), expects, no_complete = _place(ins, m), m.has("expect_tx"), m.has("noComplete")
    scope: Scope | None = m.scope("cta")
    scope = None if m.has("relaxed") else scope
    amount, write = reader(ins.operands[2] if ins.operands[2:] else 1, "u32"), writer(ins.operands[0], "b64")

    def run(g: Group) -> None:
        wave, amounts, drop = g.wave, amount(g).copy(), m.opcode.endswith("drop")
        for barrier, some, at in wave.part(MBarriers).each(g, mode, where):
            counts = np.ones(len(some.lanes)) if expects else amounts[at]
            nbytes = _by_warp(some, amounts[at]) if expects else {}
            moves = [
                Move("arrive", ins, (warp,), arrivals=count, tx=nbytes.get(warp, 0), drop=drop)
                for warp, count in _by_warp(some, counts).items()
            ]
            if (monitor := wave.monitor).on:
                reach = wave.shared.reach
                barrier.signal = signals.release(monitor, barrier.signal, ins, some.lanes, scope, reach)
                monitor.note(ins, some.lanes, say("arrives-at", barrier=barrier.name))
            phase = barrier.state.phase
            write(some, (barrier.state.pending - counts.cumsum() + counts).astype(np.int64) << 32 | phase)
            barrier.count_in(some, moves)
            if no_complete and barrier.state.phase > phase:
                barrier.fail(some, "arrival-count", say("must-not-complete", barrier=barrier.name))

    return run


@handles("mbarrier.expect_tx", "mbarrier.complete_tx")
def count_bytes(ins: Instruction, m: Modifiers) -> Run:
    """Adds to a barrier's outstanding bytes, or takes from them."""
    m.ignore(["relaxed", "cta", "cluster"])
    (mode, where), amount = _place(ins, m), reader(ins.operands[1], "u32")
    sign = 1 if m.opcode.endswith("expect_tx") else -1

    def run(g: Group) -> None:
        for barrier, some, _ in g.wave.part(MBarriers).each(g, mode, where):
            nbytes = _by_warp(some, amount(some)).items()
            barrier.count_in(some, [Move("arrive", ins, (warp,), tx=sign * tx) for warp, tx in nbytes])

    return run


@handles("cp.async.mbarrier.arrive")
def arrive_when_copied(ins: Instruction, m: Modifiers) -> Run:
    """Makes a barrier's phase wait for the thread's earlier cp.async copies."""
    (mode, where), counts = _place(ins, m), m.has("noinc")

    def run(g: Group) -> None:
        wave = g.wave
        for barrier, some, _ in wave.part(MBarriers).each(g, mode, where):
            copies = wave.clocks.only(some.cta, wave.roster.thread[some.sel], clocks.CP_ASYNC, wave.now)
            barrier.signal, warps = barrier.signal.plus(copies), _by_warp(some)
            if counts:
                barrier.count_in(some, [Move("land", ins, (warp,), arrivals=n) for warp, n in warps.items()])
            else:  # it holds the phase open as an expected byte would
                barrier.count_in(some, [Move("arrive", ins, (warp,), tx=1) for warp in warps])
                barrier.count_in(some, [Move("land", ins, (warp,), tx=-1) for warp in warps])

    return run


@handles("mbarrier.try_wait", "mbarrier.test_wait")
def wait(ins: Instruction, m: Modifiers) -> Run:
    """Tests for a phase, by parity or by an arrival's token. It fails only when nothing else can run."""
    m.ignore(["acquire"])
    (mode, where), scope = _place(ins, m), m.scope("cta")
    phase = reader(ins.operands[2], "u32" if m.has("parity") else "b64")
    write = writer(ins.operands[0], "pred")
    ins.flows, ins.detail = True, (None if m.has("relaxed") else scope, write)
    heeded = ins in flow(ins.function).tested  # otherwise the thread goes on whatever the answer is

    def run(g: Group) -> None:
        wave, parity, passed = g.wave, phase(g) & 1, np.zeros(len(g.lanes), bool)
        for barrier, some, at in wave.part(MBarriers).each(g, mode, where):
            passed[at] = parity[at] != barrier.state.phase % 2
            passes, waits = some.divide(passed[at]) if heeded else (None, None)
            if passes:
                barrier.let_pass(passes)
            if waits:
                barrier.waiters.append(waits)
                wave.block(waits, barrier)
        write(g, passed)
        if going := g.divide(passed)[0] if heeded else g:
            wave.resume(going, g.pc + 1)

    return run


@handles("mbarrier.pending_count")
def pending_count(ins: Instruction, m: Modifiers) -> Run:
    """Reads the pending arrivals from an arrival's token."""
    read, write = reader(ins.operands[1], m.need(["b64"])), writer(ins.operands[0], "u32")
    return lambda g: write(g, read(g) >> 32)

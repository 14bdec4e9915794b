"""Asynchronous copies: cp.async, bulk and tensor TMA, and stores to a peer that signal its mbarrier.

A copy moves its bytes at once, but is stamped with an agent of its own. No thread knows of that agent's time
until it has waited for the copy, so a use that comes too early is a race whatever the timing.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from agent_harness.analysis import isa
from agent_harness.analysis.checks import clocks
from agent_harness.analysis.checks.access import Mode
from agent_harness.analysis.checks.clocks import Array, Scope
from agent_harness.analysis.findings.phrases import say
from agent_harness.analysis.machine import memory
from agent_harness.analysis.machine.ops.asynchronous.tensor_maps import MapInUse
from agent_harness.analysis.machine.ops.data import ATOMICS
from agent_harness.analysis.machine.ops.operands import (
    CACHE_HINTS,
    SPACES,
    Modifiers,
    Reader,
    Run,
    address,
    flat,
    handles,
    reader,
)
from agent_harness.analysis.machine.ops.waits.mbarrier import MBarrier, MBarriers
from agent_harness.analysis.machine.region import RANK_BITS, UNITS
from agent_harness.analysis.machine.shared import OFFSET_MASK
from agent_harness.analysis.machine.wave import Group, Wave
from agent_harness.analysis.ptx.parser import Instruction, Register

MAX_GROUPS = 64  # that a wait may leave in flight
SIGNALS = "mbarrier::complete_tx::bytes"


@handles("cp.async")
def copy(ins: Instruction, m: Modifiers) -> Run:
    """Copies 4, 8 or 16 bytes for each thread from global to shared memory, filling the rest with zeros."""
    has_policy = "L2::cache_hint" in m.left
    m.ignore(CACHE_HINTS)
    m.need(("shared", "shared::cta")), m.need(["global"])
    target, source, size, *optional = ins.operands[: len(ins.operands) - has_policy]
    reads = Mode(ins, "global", clocks.CP_ASYNC)
    writes = Mode(ins, "shared", clocks.CP_ASYNC, writes=True, reads=False)
    to, from_, unit = address(target), address(source), UNITS[size]
    ignores = bool(optional) and isinstance(optional[0], Register) and optional[0].dtype == bool
    wanted = reader(optional[0] if optional else size, "pred" if ignores else "u32")

    def run(g: Group) -> None:
        addresses, counts = from_(g), ~wanted(g) * size if ignores else wanted(g)
        if counts.max() > size:
            raise isa.Illegal(say("bad-source-size", source=counts.max(), size=size))
        values = np.zeros(len(addresses), unit)
        if (whole := np.flatnonzero(counts == size)).size:
            values[whole] = memory.load(g, reads, addresses[whole], size, g.lanes[whole])
        if (counts % size).any():
            rows, columns = np.nonzero(np.arange(size) < (counts % size)[:, None])
            found = memory.load(g, reads, addresses[rows] + columns, 1, g.lanes[rows])
            values.view(np.uint8).reshape(-1, size)[rows, columns] = found
        memory.store(g, writes, to(g), values)

    return run


class _Groups:
    """For each lane, when it committed its last groups of cp.async copies, and of bulk copies."""

    def __init__(self, wave: Wave) -> None:
        self.times = np.zeros((2, len(wave.roster.cta), MAX_GROUPS), np.int32)
        self.count = np.zeros((2, len(wave.roster.cta)), np.intp)


@handles("cp.async.commit_group", "cp.async.bulk.commit_group")
def commit(ins: Instruction, m: Modifiers) -> Run:
    """Closes a group of the thread's copies."""
    bulk = int("bulk" in m.opcode)

    def run(g: Group) -> None:
        groups = g.wave.part(_Groups)
        groups.count[bulk, g.sel] += 1
        groups.times[bulk, g.lanes, groups.count[bulk, g.sel] % MAX_GROUPS] = g.wave.now

    return run


@handles("cp.async.wait_group", "cp.async.wait_all", "cp.async.bulk.wait_group")
def wait(ins: Instruction, m: Modifiers) -> Run:
    """Completes all but the thread's newest groups; with .read, only their reading of shared memory."""
    bulk, everything = int("bulk" in m.opcode), m.opcode.endswith("all")
    planes = [clocks.CP_ASYNC]
    if bulk:
        planes = [clocks.BULK_READ] if m.has("read") else [clocks.BULK_READ, clocks.BULK_WRITE]
    close, pending = commit(ins, m), 0 if everything else int(ins.operands[0])
    if not 0 <= pending < MAX_GROUPS:
        raise isa.Unsupported(say("too-many-groups", count=pending))

    def run(g: Group) -> None:
        if everything:
            close(g)
        groups, own = g.wave.part(_Groups), g.wave.clocks.own
        newest = np.maximum(groups.count[bulk, g.sel] - pending, 0)
        g.wave.monitor.note(ins, g.lanes)
        for plane in planes:
            committed = groups.times[bulk, g.lanes, newest % MAX_GROUPS]
            own[g.sel, plane] = np.maximum(own[g.sel, plane], committed)

    return run


def each_thread(g: Group) -> Iterator[Group]:
    return (g.only(slice(index, index + 1)) for index in range(len(g.lanes)))


def barrier_at(g: Group, mode: Mode, place: int, *, visits: bool = False) -> MBarrier:
    """The barrier that one thread's asynchronous operation signals. With `visits`, that is all it does."""
    wave, barriers = g.wave, g.wave.part(MBarriers)
    mode = mode if mode.space in ("generic", "cluster") else replace(mode, space="cluster")
    offsets = barriers.offsets(g, mode, np.array([place]), g.lanes)
    if visits and wave.monitor.on and wave.grid.cluster_size > 1:
        wave.shared.visit(mode.ins, offsets, g.lanes, wave.clocks.agent[g.sel] + clocks.READ)
    return barriers.find(mode, int(offsets[0]), g.lanes)


def ranks_in(g: Group, mask: Reader) -> list[int]:
    """The CTAs that one thread multicasts to, its own first."""
    bits, own, size = int(mask(g)[0]), int(g.wave.roster.rank[g.lanes[0]]), g.wave.grid.cluster_size
    if not 0 < bits < 1 << size:
        raise isa.Illegal(say("bad-multicast", mask=bits, size=size))
    return sorted((rank for rank in range(size) if bits >> rank & 1), key=lambda rank: rank != own)


def _put(
    g: Group, mode: Mode, addresses: Array, values: Array, agent: int, operation: str, type_: str
) -> None:
    """One thread's copy writes its destination, or combines its values with what is there."""
    if operation:
        values, unit = values.view(isa.BITS[type_]), values.itemsize
        addresses = (addresses[:, None] + np.arange(0, unit, values.itemsize)).ravel()
    lanes, agents = g.lanes.repeat(len(addresses)), np.full(len(addresses), agent)
    if operation:  # unlike an atomic, TMA keeps subnormal numbers
        update = partial(isa.atomic, operation, type_)
        memory.update(g, mode, addresses, lambda _: update(True), [values], lanes, agents)
    else:
        memory.store(g, mode, addresses, values, lanes, agents)


class _Bulk:
    """A bulk or tensor copy. The two differ only in how they find their addresses."""

    def __init__(self, ins: Instruction, m: Modifiers) -> None:
        m.ignore(["tile", "noftz", "L2::cache_hint", "cta_group::1", *(f"{rank}d" for rank in range(1, 6))])
        self.ins, self.tensor = ins, m.has("tensor")
        self.box = isa.tma_rows if m.has("tile::gather4") or m.has("tile::scatter4") else isa.tma_box
        self.paired = int(m.has("cta_group::2"))  # the barrier may be in the destination's peer
        to, from_ = SPACES[m.need(SPACES)], SPACES[m.need(SPACES)]
        signals, multicast = m.need((SIGNALS, "bulk_group")) == SIGNALS, m.has("multicast::cluster")
        self.operation = m.need(ATOMICS) if "reduce" in m.opcode else ""
        self.type = m.need(isa.BITS) if self.operation and not self.tensor else ""
        self.reads = Mode(ins, from_, clocks.TX if signals else clocks.BULK_READ, async_proxy=True)
        plane, reduces = clocks.TX if signals else clocks.BULK_WRITE, bool(self.operation)
        scope = Scope.GPU if reduces else None
        self.writes = Mode(ins, to, plane, writes=True, reads=reduces, scope=scope, async_proxy=True)
        target, source, *rest = ins.operands
        self.to, self.from_ = address(target), address(source)
        self.size = None if self.tensor else reader(rest.pop(0), "u32")
        self.corner = [reader(x, "s32") for x in flat((target if to == "global" else source).rest)]
        self.barrier = address(rest.pop(0)) if signals else None
        self.mask = reader(rest.pop(0), "b16") if multicast else None

    def run(self, whole: Group) -> None:
        for g in each_thread(whole):
            self._copy(g, int(self.to(g)[0]), int(self.from_(g)[0]))

    def _copy(self, g: Group, to: int, from_: int) -> None:
        wave, stores = g.wave, self.writes.space == "global"
        unit, inside, type_, tensor_map = 16, None, self.type, None
        if self.size:
            if (nbytes := int(self.size(g)[0])) % 16 or nbytes > 2**18:
                raise isa.Illegal(say("bad-bulk-size", size=nbytes))
            targets, sources = np.arange(to, to + nbytes, 16), np.arange(from_, from_ + nbytes, 16)
        else:
            tensor_map = MapInUse(g, self.ins, to if stores else from_)
            tensor, shared = tensor_map.tensor, from_ if stores else to
            corner = tuple(int(read(g).view(np.int32)[0]) for read in self.corner)
            box = self.box(tensor, corner, shared & OFFSET_MASK, store=stores)
            unit = box.unit
            inside, nbytes, type_ = box.inside, box.nbytes, isa.PTX_TYPES.get(tensor.dtype, "b32")
            in_shared, in_global = box.shared + (shared & ~OFFSET_MASK), box.offsets + tensor.offset
            targets, sources = (in_global, in_shared) if stores else (in_shared, in_global)
        destinations = self._destinations(g, targets)
        if tensor_map:
            tensor_map.hold([barrier.agent for _, barrier in destinations if barrier])
        own = int(wave.clocks.agent[g.lane])
        first = destinations[0][1]
        agent = first.agent if first else own + clocks.BULK_READ
        sources = sources if inside is None else sources[inside]
        values = np.zeros(0, UNITS[unit])
        if count := len(sources):
            values = memory.load(g, self.reads, sources, unit, g.lanes.repeat(count), np.full(count, agent))
        if inside is not None and not stores:
            found, values = values, box.fill.view(UNITS[unit]).repeat(len(inside))
            values[inside] = found
        for addresses, barrier in destinations:
            if len(addresses := addresses[inside] if stores and inside is not None else addresses):
                writer = barrier.agent if barrier else own + clocks.BULK_WRITE
                _put(g, self.writes, addresses, values, writer, self.operation, type_)
            if barrier:
                barrier.land(g, nbytes)
        if wave.monitor.on and count and (self.reads.space == "shared" or agent // wave.clocks.size == g.cta):
            time = wave.now - len(destinations)
            wave.shared.must_finish(g.slot, self.ins, np.array([agent]), time, remote=False)

    def _destinations(self, g: Group, targets: Array) -> list[tuple[Array, MBarrier | None]]:
        """The addresses in each CTA that the copy goes to, with that CTA's barrier. Its own CTA is first."""
        if not self.barrier:
            return [(targets, None)]
        place = int(self.barrier(g)[0])
        g.wave.shared.shadow.local_only &= not self.paired
        if not self.mask:
            apart = len(targets) and (place ^ int(targets[0])) >> RANK_BITS + self.paired
            if apart and g.wave.grid.cluster_size > 1:
                raise isa.Illegal(say("mbarrier-in-other-pair" if self.paired else "mbarrier-in-other-cta"))
            return [(targets, barrier_at(g, self.writes, place))]
        kept = OFFSET_MASK | self.paired << RANK_BITS  # of the barrier's address
        ranks = [rank << RANK_BITS for rank in ranks_in(g, self.mask)]
        offsets, own = targets & OFFSET_MASK, place & kept
        return [(offsets | rank, barrier_at(g, self.writes, own | rank & ~kept)) for rank in ranks]


@handles("cp.async.bulk", "cp.reduce.async.bulk")
def bulk_copy(ins: Instruction, m: Modifiers) -> Run:
    """TMA: copies or reduces a run of bytes, a box or four rows, with swizzle, bounds and multicast."""
    return _Bulk(ins, m).run


@handles("st.async", "red.async")
def store_to_peer(ins: Instruction, m: Modifiers) -> Run:
    """Stores to, or updates, a peer's shared memory, and counts the bytes on its mbarrier."""
    m.ignore(["weak", "relaxed", "cluster"])
    m.need([SIGNALS]), m.vector()
    operation, type_ = m.need(ATOMICS) if m.opcode == "red.async" else "", m.need(isa.BITS)
    scope = Scope.CLUSTER if operation else None
    mode = Mode(ins, m.space(), clocks.TX, writes=True, reads=bool(operation), scope=scope)
    to, place = address(ins.operands[0]), address(ins.operands[2])
    readers = [reader(source, type_) for source in flat(ins.operands[1])]

    def run(whole: Group) -> None:
        for g in each_thread(whole):
            barrier = barrier_at(g, mode, int(place(g)[0]))
            values = np.concatenate([read(g) for read in readers])
            _put(g, mode, to(g), values.view(UNITS[values.nbytes]), barrier.agent, operation, type_)
            barrier.land(g, values.nbytes)

    return run

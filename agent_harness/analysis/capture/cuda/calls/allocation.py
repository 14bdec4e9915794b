"""Device, managed and pinned memory, a module's variables, and the host's faults in them."""

import mmap

import numpy as np

from agent_harness.analysis.arrays import sparse_zeros
from agent_harness.analysis.capture.cuda.channel import ARENA_BYTES, ARENA_START, Protection, in_arena
from agent_harness.analysis.capture.cuda.guards import Answer
from agent_harness.analysis.capture.cuda.state import Error, Refused, State, answers
from agent_harness.analysis.capture.cuda.streams import Overlap
from agent_harness.analysis.capture.footprint import Touch, Use, pages_of
from agent_harness.analysis.capture.memory import NEARBY, Allocation
from agent_harness.analysis.findings.phrases import role_for, say, verb_for
from agent_harness.analysis.ptx.parser import Variable
from agent_harness.plan import Location

DEVICE_BYTES = 80 << 30
PITCH = 512
PINNED, DEVICE, MANAGED = 1, 2, 3  # as in cudaMemoryType
_KINDS = {"cudaMalloc": DEVICE, "cuMemAlloc_v2": DEVICE, "cudaMallocManaged": MANAGED}
_KINDS |= {"cudaMallocHost": PINNED, "cudaHostAlloc": PINNED}
_LAZY_BYTES = 1 << 24  # from this size on, memory is not counted against the machine's until it is used


class Heap:
    def __init__(self) -> None:
        self.kinds: dict[Allocation, int] = {}  # of the live ones
        self.reset: set[Allocation | None] = set()  # those that the last cudaDeviceReset freed
        self.used = 0
        self.symbols: dict[int, str] = {}  # the PTX name of the variable that each host address stands for
        self.named_at: dict[str, tuple[Location, ...]] = {}
        self.next_address = ARENA_START + NEARBY


def _zeros(size: int, dtype: type) -> np.ndarray:
    return np.zeros(size, dtype) if size < _LAZY_BYTES else sparse_zeros(size).view(dtype)


def _name(state: State) -> str:
    """Two lines that use one variable's name are told apart."""
    if not state.stack:
        return say("an-allocation")
    name, line = state.lines.variable(state.call.frames), state.stack[0].line
    if not name:
        return say("allocation-at", line=line)
    is_first = state.part(Heap).named_at.setdefault(name, tuple(state.stack[:1])) == tuple(state.stack[:1])
    return name if is_first else say("name-at", name=name, line=line)


def _shared_with_host(state: State, size: int) -> tuple[int, np.ndarray]:
    """Addresses are used again only after all the others, so that a use after free is seen."""
    heap = state.part(Heap)
    while True:
        address = heap.next_address
        if address + size + NEARBY > ARENA_START + ARENA_BYTES:
            address = ARENA_START + NEARBY
        heap.next_address = address + (size // NEARBY + 3) * NEARBY
        neighbours = map(state.memory.find, range(address, heap.next_address - NEARBY, NEARBY))
        if not any(other and other.freed_at is None for other, _ in neighbours):
            state.channel.protect(address, size, Protection.ALL)
            return address, state.channel.shared(address, size)


def _allocate(state: State, out: int, size: int, kind: int) -> Allocation | None:
    heap = state.part(Heap)
    if size > DEVICE_BYTES - heap.used:
        raise Refused(Error.MemoryAllocation)
    if not size:
        state.channel.pack(out, "Q", 0)
        return None
    name = _name(state)
    if kind == DEVICE:
        allocation = state.memory.allocate(name, _zeros(size, np.uint8))
        allocation.has_value = _zeros(size, bool)
    else:
        address, data = _shared_with_host(state, size)
        allocation = state.memory.allocate(name, data, seen_at=address, defined=False, host_writes=True)
    allocation.made_at = state.sites(say("allocates-it"))
    heap.kinds[allocation], heap.used = kind, heap.used + size
    state.channel.pack(out, "Q", allocation.seen_at or allocation.address)
    return allocation


@answers("pw", *_KINDS)
def malloc(state: State, out: int, size: int) -> None:
    _allocate(state, out, size, _KINDS[state.call.name])


@answers("ppww", "cudaMallocPitch")
def malloc_pitch(state: State, out: int, pitch_out: int, width: int, height: int) -> None:
    pitch = -(-width // PITCH) * PITCH
    _allocate(state, out, pitch * height, DEVICE)
    state.channel.pack(pitch_out, "Q", pitch)


@answers("pww", "cudaMallocAsync")
def malloc_async(state: State, out: int, size: int, handle: int) -> None:
    stream = state.stream(handle)
    if allocation := _allocate(state, out, size, DEVICE):
        use = Use(state.call.name, tuple(allocation.made_at), writes=True)
        state.enqueue(stream, [Touch(allocation, use, pages_of([0], size))])


def _to_free(state: State, address: int, kinds: tuple[int, ...]) -> Allocation:
    allocation, start = state.memory.find(address)
    if allocation in state.part(Heap).reset:  # as by a destructor that runs after it, which does no harm
        raise Refused(Error.InvalidValue)
    if allocation:
        state.refuse_if_freed(allocation)
    if not allocation or start != address or state.part(Heap).kinds.get(allocation) not in kinds:
        state.refuse(Error.InvalidValue, say("not-its-allocation", address=f"{address:#x}"), about=allocation)
    return allocation


def _release(state: State, allocation: Allocation) -> None:
    heap = state.part(Heap)
    del heap.kinds[allocation]
    heap.used -= len(allocation.data)
    if allocation.seen_at:
        state.channel.discard(allocation.seen_at, -(-len(allocation.data) // mmap.PAGESIZE) * mmap.PAGESIZE)
    state.streams.forget(allocation)
    state.guards.forget(allocation)
    state.memory.free(allocation, state.sites(say("frees-it")))


@answers("w", "cudaFree", "cudaFreeHost", "cuMemFree_v2")
def free(state: State, address: int) -> None:
    """It waits for the whole device first."""
    if address:
        kinds = (PINNED,) if state.call.name == "cudaFreeHost" else (DEVICE, MANAGED)
        allocation = _to_free(state, address, kinds)
        state.wait()
        _release(state, allocation)


@answers("ww", "cudaFreeAsync")
def free_async(state: State, address: int, handle: int) -> None:
    stream = state.stream(handle)
    if address:
        allocation = _to_free(state, address, (DEVICE,))
        use = Use(state.call.name, state.sites(say("frees-it")), writes=True)
        state.enqueue(stream, [Touch(allocation, use, pages_of([0], len(allocation.data)))])
        _release(state, allocation)


@answers("", "cudaDeviceReset")
def reset(state: State) -> None:
    state.failure = state.sticky = 0
    state.must_stop = state.session.stopped
    state.wait()
    heap = state.part(Heap)
    heap.reset = set(heap.kinds)
    for allocation in list(heap.kinds):
        _release(state, allocation)
    for variable, allocation in list(state.code.variables.items()):
        if not allocation.seen_at:
            del state.code.variables[variable]


@answers("pp", "cudaMemGetInfo")
def memory_info(state: State, free_out: int, total_out: int) -> None:
    state.channel.pack(free_out, "Q", DEVICE_BYTES - state.part(Heap).used)
    state.channel.pack(total_out, "Q", DEVICE_BYTES)


@answers("pw", "pointer")
def memory_type(state: State, out: int, address: int) -> None:
    allocation, start = state.memory.find(address)
    if allocation and 0 <= address - start < len(allocation.data):
        state.channel.pack(out, "i", state.part(Heap).kinds.get(allocation, DEVICE))
    else:
        state.channel.pack(out, "i", 0)


@answers("pw", "cudaHostGetDevicePointer")
def device_pointer(state: State, out: int, address: int) -> None:
    if not in_arena(address):
        state.refuse(Error.InvalidValue, say("not-device-memory", address=f"{address:#x}"))
    state.channel.pack(out, "Q", address)


# Variables


def _variable(state: State, name: str) -> Variable | None:
    return next((v for v in state.code.program.variables if v.name == name and v.space != "shared"), None)


@answers("wwww", "__cudaRegisterVar")
def register_variable(state: State, module: int, host: int, device: int, name: int) -> None:
    state.part(Heap).symbols[host] = state.channel.string(name)


@answers("wwwwiw", "__cudaRegisterManagedVar")
def register_managed(state: State, module: int, out: int, device: int, name: int, _: int, size: int) -> None:
    address, data = _shared_with_host(state, size)
    if variable := _variable(state, state.channel.string(name)):
        allocation = state.code.variable(variable, state.memory, data)
        allocation.seen_at = address
        state.memory.adopt(allocation)
        state.part(Heap).symbols[address] = variable.name
    state.channel.pack(out, "Q", address)


def symbol(state: State, host: int) -> Allocation:
    if not (variable := _variable(state, state.part(Heap).symbols.get(host, ""))):
        state.refuse(Error.InvalidSymbol, say("not-a-symbol"))
    return state.code.variable(variable, state.memory)


@answers("pw", "cudaGetSymbolAddress")
def symbol_address(state: State, out: int, host: int) -> None:
    allocation = symbol(state, host)
    state.channel.pack(out, "Q", allocation.seen_at or allocation.address)


@answers("pw", "cudaGetSymbolSize")
def symbol_size(state: State, out: int, host: int) -> None:
    state.channel.pack(out, "Q", len(symbol(state, host).data))


# The host's own accesses


@answers("wii", "fault")
def fault(state: State, address: int, can_step: int, writes: int) -> int:
    allocation, start = state.memory.find(address) if in_arena(address) else (None, 0)
    offset, role = address - start, role_for(writes)
    if allocation and 0 <= offset < -(-len(allocation.data) // mmap.PAGESIZE) * mmap.PAGESIZE:
        answer, rival = state.guards.fault(allocation, offset, writes=bool(writes), can_step=bool(can_step))
        if rival:
            use = Use(say("the-host"), state.sites(role), bool(writes) or not rival.writes)
            overlap = Overlap(allocation, offset, rival, use, same_stream=False)
            state.report_race(overlap, "stream-race", say("host-does-not-wait"))
        elif answer == Answer.STEP and not can_step:
            state.session.remark(say("page-opened"))
        return answer
    state.crashed_at = state.sites(say("crashes-here"))
    if allocation:
        place, verb = say("byte-of", offset=offset, name=allocation.name), verb_for(writes)
        if allocation.freed_at is None:
            kind, place = "out-of-bounds", say("beyond-bytes", place=place, size=len(allocation.data))
        else:
            kind, place = "use-after-free", say("in-freed", place=place)
        sites = [*state.sites(role), *(allocation.freed_at or allocation.made_at)]
        state.report(kind, say("host-strays", verb=verb, place=place), sites, allocation.name)
    return Answer.CRASH


@answers("", "stepped")
def stepped(state: State) -> None:
    state.guards.stepped()

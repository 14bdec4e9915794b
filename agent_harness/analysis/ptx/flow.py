"""What can be told from a function's text: which values steer it, and which instructions follow which."""

from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property, lru_cache
from typing import Any

from agent_harness.analysis import isa
from agent_harness.analysis.ptx.parser import Address, Function, Instruction, Not, Program, Register, Variable

_NO_RESULT = {"st", "red", "bra", "brx", "cp", "stmatrix", "fence", "membar", "nanosleep", "prefetch"}
_READS_CARRY = {"addc", "subc", "madc"}
_BLIND = ("cvta", "mapa", "shfl", "elect", "mbarrier", "ld.param")  # they bring no buffer's values
_WIDENING = ("cvt.s64.s32", "cvt.u64.u32", "cvt.u64.s32", "cvt.s64.u32", "mul.wide", "mad.wide")


def registers_in(operand: Any) -> list[Register]:
    kind = type(operand)
    if kind is Register:
        return [operand]
    if kind is Not:
        return [operand.register]
    if kind is Address:
        return registers_in(operand.base) + registers_in(operand.rest)
    return [r for part in operand for r in registers_in(part)] if isinstance(operand, (tuple, list)) else []


def _has_result(ins: Instruction) -> bool:
    if not ins.operands or ins.opcode in _NO_RESULT or isinstance(ins.operands[0], Address):
        return False
    if ins.opcode == "tcgen05":
        return ins.spelling.startswith("tcgen05.ld")
    return ins.opcode not in ("bar", "barrier") or ".red" in ins.spelling


@lru_cache(maxsize=2**14)
def written(ins: Instruction) -> list[Register]:
    return registers_in(ins.operands[0]) if _has_result(ins) else []


@lru_cache(maxsize=2**14)
def read(ins: Instruction) -> list[Register]:
    return registers_in((ins.operands[_has_result(ins) :], ins.guard))


def only_computes(ins: Instruction) -> bool:
    """Whether it touches only registers."""
    is_access = ins.spelling.startswith(("wmma.load", "wmma.store"))
    return ins.opcode == "mov" or (ins.opcode in isa.OPCODES and not is_access)


def _deciding(ins: Instruction) -> Any:
    """The operands that decide what an instruction touches or waits for, and not only what it computes."""
    if ins.opcode in ("selp", "slct"):  # a load counts only in the lanes that select it
        return ins.operands[-1]
    if only_computes(ins):
        return ()
    if ins.opcode == "wmma":
        return ins.addresses, ins.operands[2:]  # and the stride
    if ins.opcode in ("st", "stmatrix"):
        return ins.addresses
    if ins.spelling.startswith("wgmma.mma_async"):
        return tuple(operand for operand in ins.operands if not isinstance(operand, tuple))
    return read(ins)


class Flow:
    def __init__(self, function: Function) -> None:
        self.code, self._is_kernel = function.code, function.is_kernel
        self._parameters = function.parameters
        self._after: dict[int, set[int]] = {}

    @cached_property
    def _writers(self) -> dict[Register, list[Instruction]]:
        writers = defaultdict(list)
        for ins in self.code:
            for register in written(ins):
                writers[register].append(ins)
        return writers

    def writers(self, registers: Iterable[Register]) -> list[Instruction]:
        return [ins for register in registers for ins in self._writers.get(register, ())]

    def origins(self, registers: Iterable[Register], *, through_memory: bool = True) -> set[Instruction]:
        """Every instruction whose result can flow into one of these registers."""
        found: set[Instruction] = set()
        pending = list(registers)
        seen = set(pending)
        while pending:
            for ins in self._writers.get(pending.pop(), ()):
                found.add(ins)
                if through_memory or ins.opcode not in ("ld", "atom"):
                    pending += set(read(ins)) - seen
                    seen.update(read(ins))
        return found

    def makers(self, operands: Any) -> set[Instruction]:
        """The instructions that compute these operands, as far back as loads."""
        return self.origins(registers_in(operands), through_memory=False)

    def variable_behind(self, place: tuple[Address, ...]) -> Variable | None:
        """The variable that these addresses are computed from, if there is just one."""
        addresses = [*place, *(a for ins in self.makers(place) if ins.opcode != "ld" for a in ins.addresses)]
        named = {address.base for address in addresses if isinstance(address.base, Variable)}
        return named.pop() if len(named) == 1 else None

    @cached_property
    def steering(self) -> set[Instruction]:
        """The instructions whose results can decide a branch."""
        jumps = [ins for ins in self.code if ins.opcode in ("bra", "brx", "ret", "exit", "trap", "call")]
        return self.origins(register for ins in jumps for register in read(ins))

    @cached_property
    def tested(self) -> set[Instruction]:
        """The instructions whose results can reach any condition, or leave the function: polls, for one."""
        guards = registers_in([ins.guard for ins in self.code])
        tests = [ins for ins in self.code if ins.spelling.startswith(("setp", "st.param", "st.local"))]
        found = self.steering | self.origins(guards + [register for ins in tests for register in read(ins)])
        if any(ins.spelling.startswith("ld.shared") for ins in found):  # one may poll for its whole CTA
            stores = [ins.operands[1:] for ins in self.code if ins.spelling.startswith("st.shared")]
            sources = self.makers(stores)
            found |= {ins for ins in sources if ".shared" not in ins.spelling or ins.opcode == "atom"}
        return found

    @cached_property
    def has_volatile_flag(self) -> bool:
        return any(ins.spelling.startswith("ld.volatile") for ins in self.tested)

    def shared_variable(self, ins: Instruction) -> Variable | None:
        """The shared variable that this access's address is computed from, if there is just one."""
        if not self._is_kernel or ins.opcode not in ("ld", "st", "atom", "red"):
            return None
        variable = self.variable_behind(ins.addresses)
        return variable if variable and variable.space == "shared" and variable.nbytes else None

    @cached_property
    def used(self) -> set[Register]:
        return {register for ins in self.code for register in read(ins)}

    @cached_property
    def steering_registers(self) -> list[Register]:
        return list({register for ins in self.steering for register in written(ins)})

    @cached_property
    def steered_by_memory(self) -> bool:
        sources = ("ld", "ldu", "atom", "mbarrier", "ldmatrix", "call")
        return any(ins.opcode in sources and ".param" not in ins.spelling for ins in self.steering)

    @cached_property
    def deciding(self) -> set[Instruction]:
        """The instructions whose results can decide, in registers, what runs and what it touches."""
        return self.origins(registers_in([(_deciding(ins), ins.guard) for ins in self.code]))

    @cached_property
    def is_oblivious(self) -> bool:
        """Whether it makes the same accesses and synchronizes in the same way, whatever its buffers hold."""
        if any(
            ins.spelling.startswith(("call", "atom", "tensormap", "fence.proxy.tensormap"))
            for ins in self.code
        ):
            return False
        return all(
            (only_computes(ins) and ins.opcode not in _READS_CARRY) or ins.spelling.startswith(_BLIND)
            for ins in self.deciding
        )

    @cached_property
    def guesses(self) -> set[Instruction]:
        """Loads whose value a compare-and-swap goes on to check, so that a stale one does no harm."""
        swaps = [ins for ins in self.code if ins.opcode == "atom" and ".cas" in ins.spelling]
        return self.makers([ins.operands[2:3] for ins in swaps])

    @cached_property
    def matrix_registers(self) -> set[Register]:
        """The registers that a wgmma uses while in flight, and their copies."""
        products = [ins for ins in self.code if ins.spelling.startswith("wgmma.mma_async")]
        found = set(registers_in(tuple(o for ins in products for o in ins.operands if isinstance(o, tuple))))
        moves = [ins for ins in self.code if found and ins.opcode == "mov"]
        while copies := {r for ins in moves if found.intersection(read(ins)) for r in written(ins)} - found:
            found |= copies
        return found

    @cached_property
    def first_uses(self) -> dict[Instruction, list[Instruction]]:
        """For each instruction, the tcgen05.ld whose result it is the first to need in its basic block."""
        loads: dict[Register, set[Instruction]] = {}
        uses: dict[Instruction, list[Instruction]] = {}
        used: set[Instruction] = set()
        code = self.code if any(ins.opcode == "tcgen05" for ins in self.code) else []
        joins = {index for ins in code if ins.opcode in ("bra", "brx") for index in self.successors(ins)}
        for ins in code:
            used = set() if ins.index in joins else used
            sources = {load for register in read(ins) for load in loads.get(register, ())}
            if ins.opcode == "mov":  # ptxas will remove it
                loads |= dict.fromkeys(written(ins), sources) if sources else {}
            elif ins.spelling.startswith("tcgen05.ld"):
                loads |= {register: {ins} for register in written(ins)}
            elif sources - used:
                uses[ins], used = list(sources - used), used | sources
        return uses

    def follows(self, first: Instruction, second: Instruction) -> bool:
        """Whether some path leads from `first` to `second`."""
        if first.index not in self._after:
            reached: set[int] = set()
            pending = self.successors(first)
            while pending:
                if (index := pending.pop()) not in reached and 0 <= index < len(self.code):
                    reached.add(index)
                    pending += self.successors(self.code[index])
            self._after[first.index] = reached
        return second.index in self._after[first.index]

    @staticmethod
    def successors(ins: Instruction) -> list[int]:
        ends = ins.opcode in ("bra", "brx", "ret", "exit", "trap") and ins.guard is None
        labels = {"bra": ins.operands, "brx": ins.operands[-1:] and ins.operands[-1]}.get(ins.opcode, ())
        targets = [label for label in labels if isinstance(label, int)] if isinstance(labels, tuple) else []
        return targets if ends else [*targets, ins.index + 1]

    def is_clamped(self, load: Instruction) -> bool:
        """Whether a choice goes into its address: a minimum or `?:`, or a call or branch that may be one."""
        for ins in self.makers(load.addresses):
            is_result = ins.spelling.startswith("ld.param") and ins.operands[1].base not in self._parameters
            copies = [other for other in self.writers(written(ins)) if other.opcode == "mov"]
            if ins.opcode in ("min", "max", "selp", "rem") or is_result or len(copies) > 1:
                return True
        return False

    def narrow_products(self, ins: Instruction) -> list[Instruction]:
        """The 32-bit multiplications that are widened on their way into this instruction's address."""
        widened = [i for i in self.makers(ins.addresses) if i.spelling.startswith(_WIDENING)]
        sources = self.makers([read(i) for i in widened])
        products = [i for i in sources if i.opcode in ("mul", "mad", "shl") and i.spelling.endswith("32")]
        return sorted((i for i in products if ".wide" not in i.spelling), key=lambda i: i.index)


@lru_cache(maxsize=64)
def flow(function: Function) -> Flow:
    return Flow(function)


def are_oblivious(programs: Iterable[Program]) -> bool:
    return all(flow(function).is_oblivious for program in programs for function in program.functions.values())

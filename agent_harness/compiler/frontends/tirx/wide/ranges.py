"""The least and the greatest value of each integer in a TIRx function, if arithmetic did not wrap."""

import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx
from tvm.ir import prim

Range = tuple[int, int] | None  # None: it depends on data, or on how often a loop has run

FAR = 2**30  # a position from which one more step may leave int32
GROWING = (prim.Add, prim.Sub, prim.Mul, prim.LShift)
DIVISIONS = (prim.FloorDiv, prim.Div)
REMAINDERS = (prim.FloorMod, prim.Mod)
# Each takes its extremes where its operands take theirs.
_AT_CORNERS: dict[Any, Callable[[int, int], int]] = {
    prim.Add: operator.add,
    prim.Sub: operator.sub,
    prim.Mul: operator.mul,
    prim.Min: min,
    prim.Max: max,
    prim.LShift: operator.lshift,
    prim.RShift: operator.rshift,
    prim.FloorDiv: operator.floordiv,
    prim.Div: lambda a, b: a // b if a >= 0 else -(-a // b),
}


def dtype_of(node: Any) -> str:
    """Such as "int32"; empty for what is not a number."""
    kind = getattr(node, "ty", None)
    return str(kind.dtype) if isinstance(kind, tvm.ir.PrimType) else ""


def is_signed(node: Any) -> bool:
    return dtype_of(node) in ("int32", "int64")


def fits(extremes: Range, dtype: str = "int32") -> bool:
    least, most = _limits(dtype)
    return extremes is not None and least <= extremes[0] and extremes[1] <= most


@cache
def _limits(dtype: str) -> tuple[int, int]:
    bits = tvm.DataType(dtype).bits
    least = 0 if dtype.startswith("u") else -(2 ** (bits - 1))
    return least, least + 2**bits - 1


def operation(call: Any) -> str:
    return str(getattr(call.op, "name", "")).rpartition(".")[2] if isinstance(call, tvm.ir.Call) else ""


def choices(node: Any) -> list[Any]:
    """The condition and the two values of a choice."""
    if isinstance(node, prim.Select):
        return [node.condition, node.true_value, node.false_value]
    return list(node.args) if operation(node) == "if_then_else" else []


def loop_end(loop: Any) -> Any:
    """What its counter may hold when a loop ends."""
    return prim.Add(prim.Add(loop.min, loop.extent), loop.step or tirx.const(0, dtype_of(loop.min)))


class Ranges:
    """`known` gives the parameters that are numbers their values.

    A variable is a name, a loop's counter, or an array in registers or shared memory as a whole.
    """

    def __init__(self, function: Any, known: Mapping[Any, int]) -> None:
        self.values: dict[Any, list[Any]] = defaultdict(list)  # all that each variable is given
        self.lent: set[Any] = set()  # arrays that something other than a plain store may write
        self.accesses: list[Any] = []  # the loads and stores of global memory
        self.views: list[Any] = []  # the buffers of global memory that the function declares
        self.tiled: set[Any] = set()  # buffers that a tile primitive may cut up, with strides of its own
        self._found: dict[Any, Range] = {variable: (n, n) for variable, n in known.items()}
        statements = (tirx.Bind, tirx.For, tirx.ScopeIdDefStmt, tirx.AttrStmt, tirx.DeclBuffer)
        accesses = (tirx.BufferStore, tvm.ir.TensorLoad, tvm.ir.TensorRegion, tvm.ir.Call)
        callbacks = [(statements, self._define), (accesses, self._use), (tirx.TilePrimitiveCall, self._tile)]
        tvm_ffi.structural_walk(function.body, callbacks)

    def _define(self, node: Any) -> None:
        if isinstance(node, tirx.Bind):
            self.values[node.var].append(node.value)
        elif isinstance(node, tirx.For):
            last = prim.Sub(prim.Add(node.min, node.extent), tirx.const(1, dtype_of(node.min)))
            self.values[node.loop_var] += [node.min, last]
        elif isinstance(node, tirx.DeclBuffer):
            self.lent.add(node.buffer)
            self.views += [node.buffer] if node.buffer.scope() == "global" else []
        elif isinstance(node, tirx.ScopeIdDefStmt):
            ids = getattr(node, "def")
            for variable, extent in zip(ids.def_ids, ids.extents or (), strict=False):
                self._count(variable, extent)
        elif node.attr_key == "thread_extent":
            self._count(node.node.var, node.value)

    def _count(self, variable: Any, extent: Any) -> None:
        zero, one = (tirx.const(n, dtype_of(extent)) for n in (0, 1))
        self.values[variable] += [zero, prim.Sub(extent, one)]

    def _use(self, node: Any) -> None:
        if isinstance(node, tvm.ir.Call):
            # An instruction's results are passed to it as its operands are.
            self.lent.update(() if choices(node) else _named(node.args))
            return
        buffer = node.buffer if isinstance(node, tirx.BufferStore) else node.source
        if isinstance(node, tvm.ir.TensorRegion):
            self.lent.add(buffer)
        elif buffer.scope() == "global":
            self.accesses.append(node)
        elif isinstance(node, tirx.BufferStore):
            self.values[buffer].append(node.value)

    def _tile(self, call: Any) -> None:
        if call.dispatch != "tma_explicit":
            self.tiled.update(arg.source for arg in call.args if isinstance(arg, tvm.ir.TensorRegion))

    def of(self, node: Any) -> Range:
        if isinstance(node, tirx.IntImm):
            return node.value, node.value
        if node not in self._found:
            self._found[node] = None  # what a variable that depends on itself finds
            found = self.unwrapped(node)
            dtype = dtype_of(node)
            # Only signed arithmetic is widened. A cast, or any other type, wraps by definition.
            wraps = dtype and (isinstance(node, prim.Cast) or not is_signed(node))
            self._found[node] = None if wraps and not fits(found, dtype) else found
        return self._found[node]

    def unwrapped(self, node: Any) -> Range:
        """The range of one operation's true result."""
        if isinstance(node, tvm.ir.TensorLoad):
            return None if node.source in self.lent else self.of(node.source)
        if isinstance(node, tirx.Var):
            return self._any_of(self.values.get(node, []))
        if not dtype_of(node).startswith(("int", "uint")):
            return None
        if isinstance(node, prim.Cast):
            return self.of(node.value) if dtype_of(node.value).startswith(("int", "uint")) else None
        if parts := choices(node):
            return self._any_of(parts[1:])
        if not isinstance(node, prim.BinaryOpExpr):
            return None
        return _combine(type(node), self.of(node.a), self.of(node.b))

    def _any_of(self, nodes: list[Any]) -> Range:
        found = [extremes for node in nodes if (extremes := self.of(node))]
        if not nodes or len(found) < len(nodes):
            return None
        return min(low for low, _ in found), max(high for _, high in found)

    def behind(self, nodes: list[Any]) -> Iterator[Any]:
        """These expressions, their parts, and all that the variables among them are given."""
        seen, waiting = set(), list(nodes)
        while waiting:
            if (node := waiting.pop()) not in seen:
                seen.add(node)
                yield node
                waiting += [getattr(node, part) for part in _PARTS.get(_kind(node), ())]
                waiting += [*choices(node)[1:], *self.values.get(node, ())]


_PARTS = {prim.BinaryOpExpr: ("a", "b"), prim.Cast: ("value",), tvm.ir.TensorLoad: ("source",)}


def _kind(node: Any) -> Any:
    return prim.BinaryOpExpr if isinstance(node, prim.BinaryOpExpr) else type(node)


def _named(operands: Any) -> Iterator[Any]:
    for operand in operands:
        if isinstance(operand, tvm.ir.TensorLoad):
            yield operand.source
        elif isinstance(operand, tirx.Var):
            yield operand


def _combine(kind: Any, a: Range, b: Range) -> Range:
    if kind in REMAINDERS and b and b[0] > 0:
        if a and a[0] >= 0:
            return (a[0] % b[0],) * 2 if a[0] == a[1] and b[0] == b[1] else (0, min(a[1], b[1] - 1))
        return 0 if kind is prim.FloorMod else 1 - b[1], b[1] - 1
    positive = [side[1] for side in (a, b) if side and side[0] >= 0]
    if kind is prim.BitwiseAnd and positive:
        return 0, min(positive)
    if kind in (prim.BitwiseOr, prim.BitwiseXor) and len(positive) == 2:
        return 0, 2 ** max(positive).bit_length() - 1
    if not a or not b or kind not in _AT_CORNERS:
        return None
    is_odd_shift = kind in (prim.LShift, prim.RShift) and not 0 <= b[0] <= b[1] < 64
    if is_odd_shift or (kind in DIVISIONS and b[0] <= 0):
        return None
    corners = [_AT_CORNERS[kind](x, y) for x, y in itertools.product(a, b)]
    return min(corners), max(corners)

"""Moving a TIRx function's positions to int64, before TVM's passes multiply them by strides.

Each integer is rewritten with its *reach*: how large it can be in a right kernel, going by the index of
global memory that it ends in. In `x[row * 4096 + c]` on 2^33 elements, the sum has that reach and `row` has
2^21. A sum or a product goes to int64 if its range outgrows int32, or is unknown and its reach is far. What
has no reach and is far larger than any buffer, such as a hash, wraps as it did.

A variable that feeds back into itself through a division, as in `i = i // 2`, may have begun at any size, so
its reach grows to that of the largest buffer. That is reason to widen it, but none to refuse a kernel: where
only such a reach is too far for 32 bits, the value is checked as the kernel runs.
"""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx
from tvm.ir import prim
from tvm.script import tirx as script
from tvm.tirx.exec_scope import _SCOPE_BINDING_TO_PARENT_CUR, ScopeIdDef
from tvm.tirx.layout import Iter, TileLayout

from agent_harness.compiler.frontends.tirx.wide import ranges
from agent_harness.compiler.frontends.tirx.wide.ranges import (
    FAR,
    Ranges,
    choices,
    dtype_of,
    fits,
    is_signed,
    operation,
)
from agent_harness.messages import Message, msg
from agent_harness.plan import Buffer

_STRIDE_BYTES = 2**28  # TVM counts a tensor map's strides in bits, so they wrap from here on
_OPERAND = msg("a 32-bit operand")
_POINTER_SUMS = ("handle_add_byte_offset", "ptr_byte_offset", "tvm_access_ptr")
_INT_OFFSET = re.compile(r"(tvm_builtin_pointer_offset\(T\* ptr, |void\* src, )int (offset|src_off)\b")
_C_CALLS = ("func_call", "call_extern", "call_pure_extern")  # C converts their arguments itself
_NARROW = """__device__ __forceinline__ int position_in_32_bits(long long position) {
  if (position != (int)position) __trap();
  return (int)position;
}"""


class TooWide(ValueError):
    """A position has to pass through 32 bits, in `statement` if there is one to blame."""

    def __init__(self, message: Message, statement: Any = None) -> None:
        super().__init__(message)
        self.statement = statement


def is_large(buffers: Sequence[Buffer]) -> bool:
    return any(buffer.nbytes >= 2 * FAR or buffer.span >= FAR for buffer in buffers)


def widen_helpers(cuda: str) -> str:
    """TVM's copies add their offset to a pointer in functions that take it as an int."""
    return _INT_OFFSET.sub(r"\1long long \2", cuda)


def widen(function: Any, buffers: Sequence[Buffer], known: Mapping[Any, int]) -> Any:
    """The function, made right for these buffers. `known` has its open sizes and its integer arguments."""
    found = Ranges(function, known)
    large, largest = is_large(buffers), max((buffer.nbytes for buffer in buffers), default=0)
    indices = [index for access in found.accesses for index in access.indices]
    overflows = (is_signed(node) and not fits(found.of(node) or (0, 0)) for node in found.behind(indices))
    tensors = [p for p in function.params if isinstance(p.ty, tirx.BufferType)] + found.views
    strided = {t for t in tensors if large or _longest_stride(t, found, largest) >= _STRIDE_BYTES}
    if not large and not strided and not any(overflows):
        return function
    widener = _Widener(found, known, largest, large, strided, feedback=True)
    result = widener.rewrite(function)
    if widener.has_checks:  # refuse what is too far even without feedback
        _Widener(found, known, largest, large, strided, feedback=False).rewrite(function)
    return result


def _longest_stride(buffer: Any, found: Ranges, largest: int) -> int:
    """In bytes, of any tensor map that TVM may make of the buffer. A view's offset counts as one."""
    if buffer in found.views or buffer in found.tiled:
        return largest
    strides = [(found.of(step.stride) or (0, largest))[1] for step in getattr(buffer.layout, "shard", ())]
    return int(max(strides, default=0) * tvm.DataType(buffer.dtype).bits // 8)


def _cast(node: Any, dtype: str) -> Any:
    if dtype_of(node) == dtype:
        return node
    if isinstance(node, tirx.IntImm) and fits((node.value, node.value), dtype):
        return tirx.IntImm(dtype, node.value)
    return prim.Cast(dtype, node)


def _is_wide(node: Any) -> bool:
    return dtype_of(node) == "int64"


def _alike(*nodes: Any, wide: bool = False) -> list[Any]:
    dtype = "int64" if wide or any(map(_is_wide, nodes)) else "int32"
    return [_cast(node, dtype) for node in nodes]


class _Widener:
    def __init__(
        self,
        found: Ranges,
        known: Mapping[Any, int],
        largest: int,
        large: bool,
        strided: set[Any],
        feedback: bool,
    ) -> None:
        self.ranges, self.known, self.largest, self.large = found, known, largest, large
        self.strided = strided  # the buffers whose shapes and strides become int64
        self.reach: dict[Any, int] = {}  # of each variable: the farthest of its uses
        self.wide: set[Any] = set()  # the variables that become int64
        self.feedback = feedback  # may a variable's reach come from its own?
        self.has_checks = False
        self._origins: dict[Any, frozenset[Any]] = {}  # of each variable: those that its reach came through
        self._through: frozenset[Any] = frozenset()  # the same of the expression at hand
        self._new: dict[Any, Any] = {}
        self._mutator: Any = None
        self._at: Any = None  # the statement at hand
        self._refusals: list[TooWide] = []  # an exception would lose its type on the way out through TVM

    def rewrite(self, function: Any) -> Any:
        """A variable's uses decide its reach, and that its type. So repeat until neither changes."""
        while True:
            before, self._new = (dict(self.reach), set(self.wide)), {}
            result = self._function(function)
            if self._refusals:
                raise self._refusals[0]
            if before == (self.reach, self.wide):
                return result

    def _function(self, function: Any) -> Any:
        def visit(node: Any, mutator: Any) -> Any:
            self._mutator = mutator
            if isinstance(node, tvm.ir.Expr):
                return self._same_type(node)
            self._at, self._through = node, frozenset()
            return self._statement(node)

        parameters = [self._parameter(parameter) for parameter in function.params]
        body = tvm_ffi.structural_mutate(function.body, ((tirx.Stmt, tvm.ir.Expr), visit))
        return tirx.PrimFunc(parameters, body, function.ret_type, attrs=function.attrs, span=function.span)

    # Buffers

    def _parameter(self, parameter: Any) -> Any:
        if not isinstance(parameter.ty, tirx.BufferType):
            return parameter
        layout, sizes = parameter.layout, parameter.shape
        if (
            self.ranges.views
            and isinstance(layout, TileLayout)
            and all(isinstance(size, tirx.IntImm) for size in sizes)
            and not fits((0, math.prod(map(int, sizes))))
            and not any(_is_wide(step.stride) for step in layout.shard)
        ):
            problem = msg(
                "{name} has 2^31 elements or more, so the offsets of its views may have wrapped when "
                "this function was defined. Define it inside build(), and give that to the harness"
            )
            raise TooWide(problem.format(name=parameter.name))
        return self._global(parameter)

    def _global(self, buffer: Any) -> Any:
        """The buffer with its shape, strides and offset in int64, if they need it."""

        def number(node: Any) -> Any:
            dtype = "int64" if buffer in self.strided else dtype_of(node)
            return _cast(self._constant(node, self.largest), dtype)

        if isinstance(layout := buffer.layout, TileLayout):
            shard, replica = (
                [Iter(number(step.extent), number(step.stride), step.axis) for step in steps]
                for steps in (layout.shard, layout.replica)
            )
            layout = TileLayout.from_iters(shard, replica, {k: number(v) for k, v in layout.offset.items()})
        shape, strides = ([number(size) for size in sizes] for sizes in (buffer.shape, buffer.strides))
        return self._redeclare(buffer, buffer.dtype, shape, strides, number(buffer.elem_offset), layout)

    def _redeclare(self, buffer: Any, dtype: Any, shape: Any, strides: Any, offset: Any, layout: Any) -> Any:
        place = (buffer.scope(), buffer.data_alignment, buffer.offset_factor, buffer.span)
        self._new[buffer] = tirx.decl_buffer(shape, dtype, buffer.name, None, strides, offset, *place, layout)
        return self._new[buffer]

    def _indices(self, buffer: Any, indices: Sequence[Any]) -> list[Any]:
        if buffer.scope() != "global":
            return [self._same_type(index) for index in indices]
        return [self._index(buffer, axis, index) for axis, index in enumerate(indices)]

    def _index(self, buffer: Any, axis: int, index: Any) -> Any:
        extent = self.ranges.of(buffer.shape[axis])
        # A view of one dimension often stands for a bare pointer, whatever length it declares.
        pointer = not extent or (len(buffer.shape) == 1 and buffer in self.ranges.views)
        reach = extent[1] if extent and not pointer else self.largest
        outer, self._through = self._through, frozenset()
        if isinstance(index, prim.Ramp):
            base, stride = _alike(self._value(index.base, reach), self._value(index.stride, 0))
            result = prim.Ramp(base, stride, index.lanes)
        else:
            result = self._value(index, reach)
        self._through = outer
        return result

    def _region(self, node: Any) -> Any:
        spans = []
        for axis, span in enumerate(node.region):
            start, extent = self._index(node.source, axis, span.min), self._constant(span.extent, 0)
            both = _alike(start, extent) if is_signed(start) and is_signed(extent) else (start, extent)
            spans.append(tvm.ir.Range.from_min_extent(*both))
        return tvm.ir.TensorRegion(self._same_type(node.source), spans, node.ty, node.span)

    # Statements

    def _statement(self, node: Any) -> Any:
        if isinstance(node, tirx.Bind) and "int" in dtype_of(node.var):
            value = self._value(node.value, self._assigning(node.var))
            return tirx.Bind(self._declare(node.var, value), value, node.span)
        if isinstance(node, tirx.For) and is_signed(node.loop_var):
            return self._loop(node)
        if isinstance(node, tirx.BufferStore):
            return self._store(node)
        if isinstance(node, tirx.ScopeIdDefStmt) and (ids := getattr(node, "def")).extents:
            return tirx.ScopeIdDefStmt(self._ids(ids), node.span)
        if isinstance(node, tirx.DeclBuffer) and node.buffer.scope() == "global":
            return tirx.DeclBuffer(self._global(node.buffer), data=self._same_type(node.data), span=node.span)
        if isinstance(node, tirx.AllocBuffer) and (array := node.buffer) in self.wide:
            self._redeclare(array, "int64", array.shape, array.strides, array.elem_offset, array.layout)
        return self._mutator.default_mutate(node)

    def _assigning(self, variable: Any) -> int:
        """The reach that a variable passes on to what it is given."""
        self._through = self._origins.get(variable, frozenset()) | {variable}
        return self.reach.get(variable, 0)

    def _ids(self, ids: Any) -> Any:
        """A count of CTAs is an int32, though it may be worked out from sizes that are not."""
        counts = [self._constant(extent, 1) for extent in ids.extents]
        if any(isinstance(count, tirx.IntImm) and count.value >= 2**31 for count in counts):
            self._refuse(msg("at this size the grid has 2^31 CTAs or more: give each more of the work"))
        counts = [_cast(count, dtype_of(index)) for index, count in zip(ids.def_ids, counts, strict=True)]
        parent, own = _SCOPE_BINDING_TO_PARENT_CUR[ids.scope]
        return ScopeIdDef(ids.def_ids, counts, parent, own, ids.preferred_extents)

    def _declare(self, variable: Any, value: Any) -> Any:
        if dtype_of(value) != dtype_of(variable):
            self._new[variable] = tirx.Var(variable.name, dtype_of(value))
        return self._new.get(variable, variable)

    def _loop(self, node: Any) -> Any:
        reach = self._assigning(node.loop_var)
        wide = _is_wide(node.loop_var) or _is_wide(self._value(ranges.loop_end(node), reach))
        parts = [node.min, node.extent, *([] if node.step is None else [node.step])]
        start, extent, *step = _alike(*(self._value(part, reach) for part in parts), wide=wide)
        counter, body = self._declare(node.loop_var, start), self._mutator.mutate(node.body)
        rest = (node.thread_binding, node.annotations, *(step or [None]), node.span)
        return tirx.For(counter, start, extent, node.kind, body, *rest)

    def _store(self, node: Any) -> Any:
        array, reach = node.buffer, self._assigning(node.buffer)
        if dtype_of(node.value) != "int32" or array.scope() != "local" or array in self.ranges.lent:
            value = self._same_type(node.value, reach, msg("the int32 buffer {name}", name=array.name))
        else:
            value = self._value(node.value, reach)
            self.wide |= {array} if _is_wide(value) else set()
            value = _cast(value, str(self._new.get(array, array).dtype))
        return tirx.BufferStore(self._same_type(array), value, self._indices(array, node.indices), node.span)

    # Expressions

    def _is_position(self, extremes: ranges.Range) -> bool:
        """Past int32, yet of the order of a buffer's size."""
        return self.large and extremes is not None and 2**31 <= max(map(abs, extremes)) <= 4 * self.largest

    def _outgrows(self, node: Any, reach: int) -> bool:
        if extremes := self.ranges.of(node):
            return not fits(extremes) and (reach > 0 or self._is_position(extremes))
        return self.large and reach >= FAR

    def _same_type(self, node: Any, reach: int = 0, where: Message = _OPERAND) -> Any:
        value = self._value(node, reach)
        if value.same_as(node) or not is_signed(node) or dtype_of(value) == dtype_of(node):
            return value
        is_far = self.large and reach > 2 * FAR
        if self._is_position(self.ranges.of(node)) or (is_far and not self.feedback):
            problem = msg("at this size a position can pass 2^31, and it goes into {where}: make that int64")
            self._refuse(problem.format(where=where))
        elif is_far:
            self.has_checks = True
            return script.cuda.func_call(
                "position_in_32_bits", value, source_code=_NARROW, return_type="int32"
            )
        return _cast(value, dtype_of(node))

    def _constant(self, node: Any, reach: int) -> Any:
        """As `_value`, but a plain number where it is one."""
        extremes = self.ranges.of(node)
        if not is_signed(node) or not extremes or extremes[0] != extremes[1]:
            return self._value(node, reach)
        return tirx.IntImm(dtype_of(node) if fits(extremes) else "int64", extremes[0])

    def _value(self, node: Any, reach: int) -> Any:
        """The expression with its true value. If it was an int32, it may now be an int64."""
        if isinstance(node, tirx.IntImm):
            return node
        if isinstance(node, tirx.Var):
            self._demand(node, reach)
            if node in self.known:
                return self._constant(node, reach)
            return self._new[node] if node in self._new else self._mutator.default_mutate(node)
        if isinstance(node, tvm.ir.TensorLoad):
            self._demand(node.source, reach)
            source, indices = self._same_type(node.source), list(node.indices)
            if source.same_as(node.source) and all(isinstance(index, tirx.IntImm) for index in indices):
                return node  # as are most: a register
            return source[tuple(self._indices(node.source, indices))]
        if isinstance(node, tvm.ir.TensorRegion) and node.source.scope() == "global":
            return self._region(node)
        if isinstance(node, prim.CmpExpr) and is_signed(node.a):
            return type(node)(*_alike(self._value(node.a, 0), self._value(node.b, 0)))
        if isinstance(node, prim.Cast):
            return self._converted(node, reach)
        if is_signed(node) and (parts := choices(node)):
            condition, values = self._same_type(parts[0]), _alike(*(self._value(v, reach) for v in parts[1:]))
            return (prim.Select if isinstance(node, prim.Select) else tirx.if_then_else)(condition, *values)
        if isinstance(node, tvm.ir.Call):
            return self._call(node, reach)
        if isinstance(node, prim.BinaryOpExpr) and is_signed(node):
            return self._arithmetic(node, reach)
        if isinstance(node, ranges.GROWING) and reach and dtype_of(node) == "uint32":
            self._refuse_wrap(node)
            return type(node)(self._same_type(node.a, 1), self._same_type(node.b, 1))
        return self._mutator.default_mutate(node)

    def _demand(self, variable: Any, reach: int) -> None:
        if reach > self.reach.get(variable, 0) and (self.feedback or variable not in self._through):
            self.reach[variable], self._origins[variable] = reach, self._through

    def _arithmetic(self, node: Any, reach: int) -> Any:
        def reach_beside(other: Any) -> int:
            factor = max(map(abs, self.ranges.of(other) or (1,))) or 1
            factor = 2 ** min(factor, 64) if isinstance(node, prim.LShift | prim.RShift) else factor
            if isinstance(node, prim.Mul | prim.LShift):
                return -(-reach // factor)
            if isinstance(node, (*ranges.DIVISIONS, prim.RShift)):
                return min(reach * factor, max(reach, self.largest))
            return reach

        a = self._value(node.a, reach and reach_beside(node.b))
        b = self._value(node.b, reach_beside(node.a) if isinstance(node, prim.Mul) else reach)
        extremes, grows = self.ranges.of(node), isinstance(node, ranges.GROWING)
        result = type(node)(*_alike(a, b, wide=_is_wide(node) or (grows and self._outgrows(node, reach))))
        is_hash = grows and extremes and not fits(extremes) and not self._outgrows(node, reach)
        return _cast(result, dtype_of(node)) if fits(extremes) or is_hash else result

    def _converted(self, node: Any, reach: int) -> Any:
        if self.large and dtype_of(node) in ("int64", "uint64"):
            reach = reach or FAR  # it was widened for a reason, though perhaps too late
        elif is_signed(node) and is_signed(node.value) and self._is_cut(node.value, reach):
            return self._value(node.value, reach)  # TVM puts such a cast in wherever an int32 is assigned
        elif reach:
            self._refuse_wrap(node)
        return _cast(self._value(node.value, reach), dtype_of(node))

    def _is_cut(self, node: Any, reach: int) -> bool:
        """Would a position lose its high bits, if this were cast to int32?"""
        extremes = self.ranges.of(node)
        return self._is_position(extremes) if extremes else self.large and reach >= FAR

    def _refuse(self, problem: Message) -> None:
        self._refusals.append(TooWide(problem, self._at))

    def _refuse_wrap(self, node: Any) -> None:
        extremes, dtype = self.ranges.unwrapped(node), dtype_of(node)
        greatest = extremes[1] if extremes and self._is_position(extremes) else 0
        if greatest >= 2**31 and not fits((0, greatest), dtype):
            problem = msg("at this size an index reaches {index:,}, which {dtype} cannot hold: use int64")
            self._refuse(problem.format(index=greatest, dtype=dtype))

    def _call(self, node: Any, reach: int) -> Any:
        if (name := operation(node)) in _POINTER_SUMS:
            operands = [self._value(operand, self.largest) for operand in node.args]
        elif name in _C_CALLS:
            operands = [self._value(operand, reach) for operand in node.args]
        else:
            passed_on = reach if is_signed(node) else 0  # as by a shuffle
            operands = [self._same_type(operand, passed_on) for operand in node.args]
        return tvm.ir.Call(node.op, operands, node.attrs, node.ty_args, node.span, node.ty)

"""wgmma: what its descriptors address in shared memory, and the product that a warpgroup computes."""

from functools import cache, lru_cache

import numpy as np

from .forms import Array, Forms, Spelling, width
from .matrix import fragment, shape_of, to_bits, values
from .tma import swizzled

_SWIZZLE_BYTES = (16, 128, 64, 32)  # by the descriptor's top two bits; 16 bytes is no swizzle


@lru_cache(maxsize=1024)
def operand_chunks(descriptor: int, rows: int, transposed: bool, item: int = 2) -> Array:
    """The addresses of an operand's 16-byte chunks, in the row-major order of the tile as it is stored."""
    start, leading, stride = ((descriptor >> at & 0x3FFF) << 4 for at in (0, 16, 32))
    span = _SWIZZLE_BYTES[descriptor >> 62]
    if transposed:  # a line for each k, of `rows` items of `item` bytes
        line, byte = np.ogrid[: 32 // item, : item * rows : 16]
        if span == 16:
            leading, stride = stride, leading
    else:  # `rows` lines of 32 bytes
        line, byte = np.ogrid[:rows, :32:16]
    address = start + line // 8 * stride + line % 8 * span + byte // span * leading + byte % span
    chunks = swizzled(address.ravel(), span, base=descriptor >> 49 & 7)
    chunks.flags.writeable = False
    return chunks


class Wgmma:
    """One spelling of `wgmma.mma_async`. Registers are arrays [count, 128]."""

    def __init__(self, s: Spelling) -> None:
        self.m, self.n, self.k = shape_of(s)
        self.d_type, a_type, b_type = s.types
        self._types, self._satfinite = {"a": a_type, "b": b_type}, "satfinite" in s
        self.registers = self.n * width(self.d_type) // 64
        self.has_scales = self.d_type != "s32"
        self.has_transposes = width(a_type) == 16
        # Each of the four warps holds 16 rows, as mma.sync would. This is each item's index in D.
        place = fragment("d", (16, self.n, self.k), self.d_type).place
        self._place = (place[:, None] + np.arange(4)[:, None, None] * 16 * self.n).reshape(self.registers, -1)

    def chunks(self, operand: str, descriptor: int, trans: bool) -> Array:
        """The shared addresses of the 16-byte chunks that make up operand "a" or "b"."""
        return operand_chunks(int(descriptor), self.m if operand == "a" else self.n, bool(trans))

    def tile(self, operand: str, chunks: Array, trans: bool) -> Array:
        """A [m, k] or B [k, n], from the bytes of its chunks."""
        items = values(chunks.reshape(-1), self._types[operand])
        by_k = items.reshape(self.k, -1) if trans else items.reshape(-1, self.k).T
        return by_k.T if operand == "a" else by_k

    def fragment(self, registers: Array) -> Array:
        """A [m, k], from its four registers."""
        return fragment("a", (16, self.n, self.k), self._types["a"]).gather(registers).reshape(self.m, self.k)

    def product(self, a: Array, b: Array, d: Array | None, negate: bool = False) -> Array:
        """The accumulator's registers after D = A @ B + D."""
        total = ((-a if negate else a) @ b).take(self._place, mode="clip")
        if d is not None:
            total += values(np.ascontiguousarray(d), self.d_type)
        return to_bits(total, self.d_type, self._satfinite).view(np.uint32)


def _shapes(k: int, sizes: range | tuple[int, ...] = range(8, 257, 8)) -> str:
    return "wgmma mma_async sync aligned " + "|".join(f"m64n{n}k{k}" for n in sizes)


wgmma_form = Forms()
wgmma_form(
    f"{_shapes(16)} f16|f32 f16 f16",
    f"{_shapes(16)} f32 bf16 bf16",
    f"{_shapes(8)} f32 tf32 tf32",
    f"{_shapes(32)} f16|f32 e4m3|e5m2 e4m3|e5m2",
    f"{_shapes(32, (8, 24, *range(16, 257, 16)))} satfinite? s32 s8|u8 s8|u8",
)(Wgmma)


@cache
def wgmma(spelling: str) -> Wgmma:
    result: Wgmma = wgmma_form.build(spelling)
    return result

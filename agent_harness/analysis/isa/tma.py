"""The addresses that a tiled tensor-map copy touches, in global and in shared memory."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from agent_harness.analysis.findings.phrases import say
from agent_harness.plan import ELEMENT_BITS, TensorMap

from .forms import Array, Illegal, Unsupported

_NAN_FILL = b"\xf7\x7f"  # repeated, these bytes are a NaN in every floating-point type of 16 bits or more


@dataclass(frozen=True)
class Box:
    """A box as pieces of `unit` bytes, each of them wholly inside the tensor or wholly outside."""

    unit: int
    count: int  # the elements that move together
    offsets: Array  # bytes from the tensor's first element
    inside: Array | None  # None: every piece
    shared: Array
    nbytes: int  # what an mbarrier counts: padding is not written
    fill: Array  # what a load gives for a piece outside


def swizzled(address: Array, span: int, base: int = 0) -> Array:
    """Exchange the 16-byte chunks within each `span` bytes, by the number of their 128-byte line."""
    return address ^ ((address >> 7) - base & max(span // 16 - 1, 0)) << 4


@lru_cache(maxsize=256)
def _pieces(tensor: TensorMap, count: int) -> tuple[Array, Array, Array]:
    """For pieces of `count` elements: their coordinates [rank, n], global offsets and places in the box."""
    bits, shared_bits = ELEMENT_BITS[tensor.dtype]
    # Without interleaving, the copy engine ignores the innermost element stride.
    steps = (count, *(tensor.element_strides or (1,) * len(tensor.box))[1:])
    axes = [np.arange(0, size, step) for size, step in zip(tensor.box, steps, strict=True)]
    coordinates = np.stack(np.meshgrid(*axes[::-1], indexing="ij")[::-1]).reshape(len(axes), -1)
    line, piece = np.divmod(np.arange(coordinates.shape[1]), len(axes[0]))
    pitch = max(tensor.box[0] * shared_bits // 8, tensor.swizzle)  # a narrower line is padded to the swizzle
    offsets = coordinates[0] * bits // 8 + np.array(tensor.strides, int) @ coordinates[1:]
    return coordinates, offsets, line * pitch + piece * count * shared_bits // 8


def _words(starts: Array, size: int) -> Array:
    """Pieces of `size` bytes, each as units of a power of two. Sixteen 6-bit elements take three."""
    return starts if size & size - 1 == 0 else (starts[:, None] + np.arange(0, size, size & -size)).ravel()


@lru_cache(maxsize=256)
def _shared(tensor: TensorMap, count: int, address: int) -> Array:
    size = count * ELEMENT_BITS[tensor.dtype][0] // 8
    shared = _words(swizzled(address + _pieces(tensor, count)[2], tensor.swizzle), size)
    shared.flags.writeable = False
    return shared


@lru_cache(maxsize=256)
def _inside(tensor: TensorMap, count: int, *cuts: tuple[int, int]) -> Array:
    """Which units lie in the tensor, given each axis along which the box leaves it, and its start there."""
    coordinates, size = _pieces(tensor, count)[0], count * ELEMENT_BITS[tensor.dtype][0] // 8
    along = [(coordinates[axis] >= -at) & (coordinates[axis] < tensor.dims[axis] - at) for axis, at in cuts]
    inside: Array = np.logical_and.reduce(along).repeat(size // (size & -size))
    inside.flags.writeable = False
    return inside


def tma_box(tensor: TensorMap, corner: tuple[int, ...], shared_address: int, store: bool = False) -> Box:
    """The box whose first element has the coordinates `corner`, innermost first."""
    (bits, shared_bits), corner = ELEMENT_BITS[tensor.dtype], tuple(map(int, corner))
    if tensor.interleave:
        raise Unsupported(say("interleaved-map"))
    if len(corner) != len(tensor.dims):
        raise Illegal(say("bad-coordinates", count=len(corner), rank=len(tensor.dims)))
    if shared_address % 128:
        raise Illegal(say("box-misaligned", address=shared_address))
    if bits != shared_bits and store:
        raise Unsupported(say("padded-store"))
    if bits != shared_bits and corner[0] % 128:
        raise Illegal(say("padded-box-misaligned", start=corner[0]))
    if corner[0] * bits % 128:
        raise Illegal(say("box-start-misaligned", offset=corner[0] * bits // 8))
    if store and min(corner) < 0:
        raise Illegal(say("negative-store", corner=str(corner)))
    cut = {axis: at for axis, at in enumerate(corner) if at < 0 or at + tensor.box[axis] > tensor.dims[axis]}
    # Where a row ends inside a chunk, a load stops at its last element but Hopper stores the whole chunk.
    count = 128 // shared_bits
    if 0 in cut and tensor.dims[0] % count and not store:
        count = 8 // math.gcd(bits, 8)
    offsets, size = _pieces(tensor, count)[1], count * bits // 8
    unit, inside = size & -size, _inside(tensor, count, *cut.items()) if cut else None
    start = corner[0] * bits // 8 + sum(x * step for x, step in zip(corner[1:], tensor.strides, strict=True))
    fill = np.frombuffer(_NAN_FILL * 8 if tensor.nan_fill else bytes(16), np.uint8, unit)
    shared = _shared(tensor, count, int(shared_address))
    return Box(unit, count, _words(offsets + start, size), inside, shared, size * len(offsets), fill)


def tma_rows(tensor: TensorMap, corner: tuple[int, ...], shared_address: int, store: bool = False) -> Box:
    """For gather4 and scatter4: `corner` is a column and four rows, which lie in shared memory as one box."""
    if len(tensor.dims) != 2 or tensor.box[1] != 1 or len(corner) != 5:
        raise Illegal(say("bad-four-rows"))
    column, *rows = corner
    boxes = [tma_box(tensor, (column, row), shared_address, store) for row in rows]
    count, whole = boxes[0].count, np.ones(len(boxes[0].offsets), bool)
    return replace(
        boxes[0],
        offsets=np.concatenate([box.offsets for box in boxes]),
        inside=np.concatenate([whole if box.inside is None else box.inside for box in boxes]),
        shared=_shared(replace(tensor, box=(tensor.box[0], 4)), count, int(shared_address)),
        nbytes=4 * boxes[0].nbytes,
    )

"""A caller's arrays as the contents of buffers. A value is kept or refused, never read as another type."""

import math
import mmap
import operator
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np

from agent_harness.errors import HarnessError
from agent_harness.messages import msg, user_error
from agent_harness.plan import ITEM_BYTES, Buffer

_NOT_IN_NUMPY = ("bfloat", "float8")


def numpy_dtype(name: str) -> np.dtype:
    if name.startswith(_NOT_IN_NUMPY):
        import ml_dtypes

        return np.dtype(getattr(ml_dtypes, name))
    return np.dtype(name)


def elements(buffer: Buffer, memory: np.ndarray) -> np.ndarray:
    """A view in the buffer's shape of an array that has an item for each place in its memory."""
    strides = [memory.strides[0] * step for step in buffer.steps]
    return np.lib.stride_tricks.as_strided(memory, buffer.shape, strides)


def contents(buffer: Buffer, given: Any) -> np.ndarray:
    """The bytes of a buffer that holds these values. Gaps between its elements hold NaN."""
    array = _as_numpy(given)
    if buffer.strides:
        memory, item = np.full(buffer.nbytes, 0xFF, np.uint8), f"u{ITEM_BYTES[buffer.dtype]}"
        packed = contents(replace(buffer, strides=()), array)
        elements(buffer, memory.view(item))[...] = packed.view(item).reshape(buffer.shape)
        return memory
    if _is_bits(buffer, array) or array.dtype.name == buffer.dtype:
        _check_shape(buffer, array, in_bytes=True)
    else:
        _check_shape(buffer, array, in_bytes=False)
        array = _converted(buffer, array)
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def expectation(buffer: Buffer, given: Any) -> np.ndarray:
    """The values that a buffer should end with, in its shape. They may be more precise than its type."""
    array, buffer = _as_numpy(given), replace(buffer, strides=())
    if _is_bits(buffer, array):
        array = contents(buffer, array).view(numpy_dtype(buffer.dtype))
    _check_shape(buffer, array, in_bytes=False)
    _check_real(buffer, array)
    return array.reshape(buffer.shape)


def _as_numpy(given: Any) -> np.ndarray:
    if hasattr(given, "detach"):  # torch's own conversion lacks bfloat16 and fp8
        import torch

        data = given.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
        return data.view(numpy_dtype(str(given.dtype).removeprefix("torch."))).reshape(given.shape)
    array = np.asarray(given)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _is_bits(buffer: Buffer, array: np.ndarray) -> bool:
    """Raw bytes on either side, or the integers in which NumPy has to keep bfloat16 and fp8."""
    if array.nbytes != buffer.nbytes or array.dtype.hasobject:
        return False
    if array.dtype == np.uint8 or array.dtype.type is np.void:
        return True
    if buffer.dtype == "uint8":
        return array.itemsize > 1
    same_width = array.itemsize == ITEM_BYTES[buffer.dtype]
    return same_width and array.dtype.kind in "iu" and buffer.dtype.startswith(_NOT_IN_NUMPY)


def _check_shape(buffer: Buffer, array: np.ndarray, *, in_bytes: bool) -> None:
    """One side may merge neighbouring axes of the other, as a flat array does. No axes may change places."""
    sizes = (ITEM_BYTES[buffer.dtype], array.itemsize) if in_bytes else (1, 1)
    ours, theirs = (
        {1, *accumulate((*shape, size), operator.mul)}
        for shape, size in zip((buffer.shape, array.shape), sizes, strict=True)
    )
    if math.prod(buffer.shape) * sizes[0] != array.size * sizes[1] or not (ours <= theirs or theirs <= ours):
        wanted, given = f"{buffer.dtype}{list(buffer.shape)}", f"{array.dtype.name}{list(array.shape)}"
        problem = msg("{name} is {wanted}, {nbytes} bytes, but is given {given}", wanted=wanted, given=given)
        raise HarnessError(problem.format(name=buffer.name, nbytes=buffer.nbytes))


def _check_real(buffer: Buffer, array: np.ndarray) -> None:
    if array.dtype.kind not in "biuf" and not array.dtype.name.startswith(_NOT_IN_NUMPY):
        problem = msg("{name} holds {dtype}, but is given {given}")
        raise HarnessError(problem.format(name=buffer.name, dtype=buffer.dtype, given=array.dtype.name))


def _converted(buffer: Buffer, array: np.ndarray) -> np.ndarray:
    _check_real(buffer, array)
    dtype = numpy_dtype(buffer.dtype)
    types = {"name": buffer.name, "dtype": buffer.dtype, "given": array.dtype.name}
    if array.dtype.kind in "iu" and dtype.kind == "f" and array.itemsize == dtype.itemsize:
        raise user_error(
            "{name} holds {dtype}, but is given {given}; "
            "say whether those are its values or its bits, with astype or view",
            **types,
        )
    if array.dtype.name.startswith(_NOT_IN_NUMPY):
        array = array.astype(np.float32)
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
        changed = (converted.astype(array.dtype) != array) | ((converted < 0) != (array < 0))
        changed &= ~(np.isnan(array) & np.isnan(converted))
    if changed.any():
        problem = msg(
            "{name} holds {dtype}, but is given {given}, and cannot hold {value} exactly; use astype"
        )
        raise HarnessError(problem.format(value=array[changed][0], **types))
    return converted


def sparse_zeros(nbytes: int) -> np.ndarray:
    """Bytes that take memory only where they are touched."""
    no_reserve = 0x4000  # Linux's MAP_NORESERVE, which Python names only from 3.13 on
    pages = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | no_reserve)
    with suppress(OSError):  # a kernel without huge pages refuses the advice
        pages.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(pages, np.uint8)

"""Floating-point formats, and correct rounding into them.

Formats narrower than f64 are computed in f64 and rounded once. Where the f64 result is itself inexact it is
rounded to odd, which keeps enough for any later rounding to be the correct one. bf16 and fp8 are built on
NumPy alone, because some releases of ml_dtypes take longer to import than a small kernel takes to check.
"""

import math
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from typing import Any

import numpy as np

from .forms import Array, Fn

ROUND: dict[str, Fn] = {"rn": np.rint, "rz": np.trunc, "rm": np.floor, "rp": np.ceil}


@dataclass(frozen=True)
class Format:
    """A format that NumPy has."""

    bits: np.dtype
    precision: int  # significant bits
    tiny: float  # the smallest normal number
    largest: float

    @property
    def sign(self) -> int:
        return 1 << 8 * self.bits.itemsize - 1

    @property
    def nan(self) -> int:
        """The canonical NaN."""
        return self.sign - 1

    @cached_property
    def _float(self) -> np.dtype:
        return np.dtype(f"f{self.bits.itemsize}")

    def values(self, bits: Array) -> Array:
        """The numbers, in a NumPy type that holds them exactly."""
        return bits.view(self._float)

    def nearest(self, x: Array) -> Array:
        """The bits of the nearest number."""
        return x.astype(self._float, copy=False).view(self.bits)

    def decode(self, bits: Array, ftz: bool = False) -> Array:
        x = self.values(bits).astype(np.float64)
        return self.flush(x) if ftz else x

    def encode(self, x: Array) -> Array:
        """As `nearest`, with the canonical NaN."""
        bits = self.nearest(x.copy())
        bits[x != x] = self.nan
        return bits

    def flush(self, x: Array) -> Array:
        """Subnormal numbers become zeros of the same sign."""
        return x * (abs(x) >= self.tiny)

    def round(self, x: Array, mode: str, ftz: bool = False) -> Array:
        """Round f64 values to this format's precision and range."""
        # Flushing judges a result by its value rounded to full precision, as if exponents had no floor.
        unit = np.ldexp(1.0, np.frexp(x if ftz else np.maximum(abs(x), self.tiny))[1] - self.precision)
        y = ROUND[mode](x / np.maximum(unit, 5e-324)) * unit
        over = (abs(y) > self.largest) & np.isfinite(x)
        if over.any():
            y = np.where(over, np.copysign(np.where(_inward(x, mode), self.largest, np.inf), x), y)
        return self.flush(y) if ftz else y


class _Bfloat16(Format):
    """The upper half of an f32. `nearest` goes through f32, so round an f64 first."""

    def values(self, bits: Array) -> Array:
        return np.left_shift(bits, 16, dtype=np.uint32).view(np.float32)

    def nearest(self, x: Array) -> Array:
        word = x.astype(np.float32, copy=False).view(np.uint32)
        return np.where(x == x, word + 0x7FFF + (word >> 16 & 1) >> 16, self.nan).astype(np.uint16)

    encode = nearest


@dataclass(frozen=True)
class _Small(Format):
    """A format of `size` bits, at most 8, in the low end of a byte."""

    size: int = 8

    @property
    def sign(self) -> int:
        return 1 << self.size - 1

    @cached_property
    def _table(self) -> Array:
        exponent, fraction = np.divmod(np.arange(self.sign), 2 ** (self.precision - 1))
        significand = (exponent > 0) + fraction / 2 ** (self.precision - 1)
        x = np.ldexp(significand * self.tiny, np.maximum(exponent - 1, 0))
        x = np.where(x <= self.largest, x, np.where(fraction == 0, np.inf, np.nan))
        return np.concatenate([x, -x]).astype(np.float32)

    def values(self, bits: Array) -> Array:
        return self._table.take(bits)

    def nearest(self, x: Array) -> Array:
        magnitude = np.searchsorted(self._table[: self.sign], abs(self.round(x, "rn")))
        return (magnitude | np.signbit(x) * self.sign).astype(np.uint8)


FORMATS = {
    "f64": Format(np.dtype("u8"), 53, 2.0**-1022, (2 - 2.0**-52) * 2.0**1023),
    "f32": Format(np.dtype("u4"), 24, 2.0**-126, (2 - 2.0**-23) * 2.0**127),
    "tf32": Format(np.dtype("u4"), 11, 2.0**-126, (2 - 2.0**-10) * 2.0**127),
    "f16": Format(np.dtype("u2"), 11, 2.0**-14, 65504),
    "bf16": _Bfloat16(np.dtype("u2"), 8, 2.0**-126, (2 - 2.0**-7) * 2.0**127),
    "e4m3": _Small(np.dtype("u1"), 4, 2.0**-6, 448),
    "e5m2": _Small(np.dtype("u1"), 3, 2.0**-14, 57344),
    "e2m3": _Small(np.dtype("u1"), 4, 1, 7.5, size=6),
    "e3m2": _Small(np.dtype("u1"), 3, 2.0**-2, 28, size=6),
    "e2m1": _Small(np.dtype("u1"), 2, 1, 6, size=4),
}


def _inward(x: Any, mode: str) -> Any:
    """Whether `mode` rounds x towards zero."""
    return x > 0 if mode == "rm" else x < 0 if mode == "rp" else mode == "rz"


def saturate(x: Array) -> Array:
    return np.where(x > 0, np.minimum(x, 1), 0)


def relu(x: Array) -> Array:
    return np.where(x <= 0, 0, x)


def two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """The rounded sum, and exactly what the rounding lost."""
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def odd_sum(a: Array, b: Array) -> Array:
    """a + b in f64, rounded to odd."""
    total, lost = two_sum(a, b)
    move = (abs(lost) > 0) & (total.view(np.uint64) & 1 == 0)
    return np.where(move, np.nextafter(total, np.copysign(np.inf, lost)), total)


def round_exact(x: Fraction, mode: str) -> float:
    """Round a rational number to f64. This is the slow way, a lane at a time."""
    try:
        near = float(x)
    except OverflowError:
        near = math.inf if x > 0 else -math.inf
    if mode == "rn" or near == x or _inward(x, mode) == (abs(near) < abs(x)):
        return near
    return math.nextafter(near, math.inf if near < x else -math.inf)

"""Integer arithmetic and carry chains."""

from typing import Any

import numpy as np

from .forms import BITS, INTEGERS, Array, Fn, Op, Spelling, form, join, per_half, split, uniform, width

INT = "u16|u32|u64|s16|s32|s64"
LONG = "u32|u64|s32|s64"
_LOW = 0xFFFFFFFF


def _long(a: Array, type_: str) -> Array:
    """The values of a type of up to 32 bits, with room to spare."""
    return a.view(INTEGERS[type_]).astype(np.int64)


def _saturate(x: Array) -> Array:
    return x.clip(-(2**31), 2**31 - 1).astype(np.uint32)


def _doubled(type_: str) -> str:
    return f"{type_[0]}{2 * width(type_)}"


def _multiply(half: str, type_: str) -> Fn:
    if half == "lo":
        return np.multiply
    if width(type_) == 64:
        return _high_s64 if type_ == "s64" else _high_u64
    narrow, wide, bits = INTEGERS[type_], INTEGERS[_doubled(type_)], BITS[_doubled(type_)]

    def whole(a: Array, b: Array) -> Array:
        return np.multiply(a.view(narrow), b.view(narrow), dtype=wide).view(bits)

    shift = width(type_)
    return whole if half == "wide" else lambda a, b: (whole(a, b) >> shift).astype(BITS[type_])


def _high_u64(a: Array, b: Array) -> Array:
    a0, a1, b0, b1 = a & _LOW, a >> 32, b & _LOW, b >> 32
    middle = a1 * b0 + (a0 * b0 >> 32)
    return a1 * b1 + (middle >> 32) + (a0 * b1 + (middle & _LOW) >> 32)


def _high_s64(a: Array, b: Array) -> Array:
    return _high_u64(a, b) - (a >> 63) * b - (b >> 63) * a


@form(f"add|sub {INT}", "add u16x2|s16x2", "add|sub sat s32")
def _add(s: Spelling) -> Op:
    fn: Fn = np.add if s.opcode == "add" else np.subtract
    if "sat" in s:
        return uniform("s32", 2, lambda a, b: _saturate(fn(_long(a, "s32"), _long(b, "s32"))))
    return uniform(s.type, 2, per_half(fn) if s.type.endswith("x2") else fn)


@form(f"mul|mad lo|hi {INT}", "mul|mad wide u16|u32|s16|s32", "mad hi sat s32")
def _mul(s: Spelling) -> Op:
    product = _multiply(s.pick(("lo", "hi", "wide")), s.type)
    return _accumulate(s, product, _doubled(s.type) if "wide" in s else s.type)


@form("mul24|mad24 lo|hi u32|s32", "mad24 hi sat s32")
def _mul24(s: Spelling) -> Op:
    shift = 16 if "hi" in s else 0

    def product(a: Array, b: Array) -> Array:
        return ((_long(a << 8, s.type) >> 8) * (_long(b << 8, s.type) >> 8) >> shift).astype(np.uint32)

    return _accumulate(s, product, s.type)


def _accumulate(s: Spelling, product: Fn, result: str) -> Op:
    if s.opcode.startswith("mul"):
        return Op((result,), (s.type, s.type), product)
    if "sat" in s:
        return uniform(result, 3, lambda a, b, c: _saturate(_long(product(a, b), "s32") + _long(c, "s32")))
    return Op((result,), (s.type, s.type, result), lambda a, b, c: product(a, b) + c)


@form(f"add|sub cc {LONG}", f"addc|subc cc? {LONG}", f"mad lo|hi cc {LONG}", f"madc lo|hi cc? {LONG}")
def _carry(s: Spelling) -> Op:
    type_, carry_in, carry_out = s.type, s.opcode.endswith("c"), "cc" in s
    product = _multiply(s.pick(("lo", "hi")), type_) if s.opcode.startswith("mad") else None
    subtract = s.opcode.startswith("sub")

    def fn(*operands: Array) -> Any:
        a, b = (product(*operands[:2]), operands[2]) if product else operands[:2]
        # The flag is an adder's carry even when subtracting, so it is set when nothing was borrowed.
        partial = a + (~b if subtract else b)
        total = partial + (operands[-1] if carry_in else subtract)
        return (total, (partial < a) | (total < partial)) if carry_out else total

    sources = (type_,) * (3 if product else 2)
    return Op((type_, "cc") if carry_out else (type_,), (*sources, "cc") if carry_in else sources, fn)


@form(f"div|rem {INT}")
def _divide(s: Spelling) -> Op:
    value, bits = INTEGERS[s.type], BITS[s.type]

    def fn(a: Array, b: Array) -> Array:
        x, y = a.view(value), b.view(value)
        result = np.fmod(x, y) if s.opcode == "rem" else (x - np.fmod(x, y)) // y
        # The ISA leaves division by zero to the machine.
        return np.where(b, result.view(bits), ~bits.type(0))

    return uniform(s.type, 2, fn)


@form("abs|neg s16|s32|s64")
def _sign(s: Spelling) -> Op:
    value, bits = INTEGERS[s.type], BITS[s.type]
    return uniform(s.type, 1, np.negative if s.opcode == "neg" else lambda a: abs(a.view(value)).view(bits))


@form(f"min|max {INT}|u16x2|s16x2", "min|max relu s32|s16x2")
def _extreme(s: Spelling) -> Op:
    item = s.type.removesuffix("x2")
    value, bits, relu = INTEGERS[item], BITS[item], "relu" in s
    choose = np.minimum if s.opcode == "min" else np.maximum

    def fn(a: Array, b: Array) -> Array:
        result = choose(a.view(value), b.view(value))
        return (np.maximum(result, 0) if relu else result).view(bits)

    return uniform(s.type, 2, fn if item == s.type else per_half(fn))


@form(f"sad {INT}")
def _sad(s: Spelling) -> Op:
    value = INTEGERS[s.type]
    return uniform(s.type, 3, lambda a, b, c: np.where(a.view(value) < b.view(value), b - a, a - b) + c)


@form("dp4a u32|s32 u32|s32", "dp2a lo|hi u32|s32 u32|s32")
def _dot(s: Spelling) -> Op:
    a_item = INTEGERS[s.types[0][0] + ("8" if s.opcode == "dp4a" else "16")]
    b_item = INTEGERS[s.types[1][0] + "8"]
    used = {"": slice(4), "lo": slice(2), "hi": slice(2, 4)}[s.pick(("lo", "hi"))]

    def fn(a: Array, b: Array, c: Array) -> Array:
        products = np.multiply(split(a, a_item), split(b, b_item)[..., used], dtype=np.int32)
        return products.sum(-1).astype(np.uint32) + c

    total = "s32" if "s32" in s else "u32"
    return Op((total,), (*s.types, total), fn)


@form("vabsdiff4 u32 u32 u32 add?")
def _byte_differences(s: Spelling) -> Op:
    def fn(a: Array, b: Array, c: Array) -> Array:
        x, y = split(a, np.uint8), split(b, np.uint8)
        differences = np.maximum(x, y) - np.minimum(x, y)
        return differences.sum(-1, dtype=np.uint32) + c if "add" in s else join(differences, np.uint32)

    return uniform("u32", 3, fn)

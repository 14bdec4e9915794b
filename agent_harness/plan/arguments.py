"""A launch's arguments as the bytes that the driver takes, once the buffers' addresses are known."""

import ctypes
import struct
from collections.abc import Callable, Mapping
from typing import Any

from agent_harness.plan import driver
from agent_harness.plan.architectures import ARCHS
from agent_harness.plan.parts import ITEM_BYTES, Argument, Pointer, Scalar, Structure, TensorMap
from agent_harness.plan.validate import last_element

# A tensor map's type matters to reductions and NaN fill. For other types only the size does.
_MAP_TYPES = {name: name.upper() for name in ("float16", "bfloat16", "float32", "float64", "int32", "int64")}
_MAP_TYPES |= {"uint4": "16U4_ALIGN8B", "uint4_padded": "16U4_ALIGN16B", "uint6_padded": "16U6_ALIGN16B"}

# On Blackwell, drivers may set a bit in the map of a small tensor that is right only for a large one, and TMA
# then faults now and then. NVIDIA's remedy is to clear it.
_SMALL_TENSOR_BYTES, _LARGE_TENSOR_BIT = 128 * 1024, 85

Packer = Callable[[Mapping[str, int]], bytes]


def packer(argument: Argument, arch: str) -> Packer:
    """A function from addresses to the argument's bytes. What needs no address is worked out now."""
    if isinstance(argument, Structure):
        parts = {each.value: packer(each.value, arch) for each in argument.references}
        return lambda addresses: argument.filled(lambda value: parts[value](addresses))
    if isinstance(argument, Scalar):
        data = argument.pack()
        return lambda addresses: data
    encode = struct.Struct("<Q").pack if isinstance(argument, Pointer) else _encoder(argument, arch)
    return lambda addresses: encode(addresses[argument.buffer] + argument.offset)


def _encoder(argument: TensorMap, arch: str) -> Callable[[int], bytes]:
    cuda, rank = driver.bindings(), len(argument.dims)

    def choice(kind: Any, name: str, size: int, prefix: str = "") -> Any:
        return getattr(kind, f"CU_TENSOR_MAP_{name}_" + (f"{prefix}{size}B" if size else "NONE"))

    name = _MAP_TYPES.get(argument.dtype) or f"UINT{8 * ITEM_BYTES[argument.dtype]}"
    element = getattr(cuda.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{name}")
    layout = (
        [cuda.cuuint64_t(size) for size in argument.dims],
        [cuda.cuuint64_t(stride) for stride in argument.strides or (0,)],
        [cuda.cuuint32_t(size) for size in argument.box],
        [cuda.cuuint32_t(step) for step in argument.element_strides or (1,) * rank],
        choice(cuda.CUtensorMapInterleave, "INTERLEAVE", argument.interleave),
        choice(cuda.CUtensorMapSwizzle, "SWIZZLE", argument.swizzle),
        choice(cuda.CUtensorMapL2promotion, "L2_PROMOTION", argument.l2_promotion, "L2_"),
        cuda.CUtensorMapFloatOOBfill(int(argument.nan_fill)),
    )
    is_small = ARCHS[arch].family == "Blackwell" and last_element(argument) + 1 < _SMALL_TENSOR_BYTES
    kept_bits = ~(is_small << _LARGE_TENSOR_BIT)

    def encode(address: int) -> bytes:
        encoded = driver.call("cuTensorMapEncodeTiled", element, rank, address, *layout)
        bits = int.from_bytes(ctypes.string_at(encoded.getPtr(), 128), "little")
        return (bits & kept_bits).to_bytes(128, "little")

    return encode

"""What the driver says about the first visible GPU, and whether this machine can run plans on it."""

import ctypes
import re
import warnings
from functools import cache, partial
from typing import TypedDict

from agent_harness.errors import HarnessError
from agent_harness.messages import Message, joined, msg
from agent_harness.plan.architectures import (
    ARCHS,
    LEAST_CUDA,
    LEAST_DRIVER,
    arch_for,
    flops_per_cycle,
    runs_on,
)
from agent_harness.plan.driver import DriverError, arch_of, attribute_of, call

NO_GPU = msg("this machine has no NVIDIA GPU")


class Gpu(TypedDict):
    """As recordings store it. A peak that is not known is None."""

    gpu: str
    arch: str
    sms: int
    l2_bytes: int
    max_sm_mhz: int
    max_memory_mhz: int
    peak_flops: float | None  # for 16-bit inputs and fp32 sums
    peak_bandwidth: float | None
    cuda: str


@cache
def local_gpu() -> Gpu | None:
    """The facts of this machine's GPU, or None. Opens no context on it."""
    try:
        call("cuInit", 0)
        device = call("cuDeviceGet", 0)
    except (ImportError, RuntimeError, HarnessError):
        return None
    arch, ask = arch_of(device), partial(attribute_of, device)
    sms = ask("MULTIPROCESSOR_COUNT")
    hertz, memory_hertz = ask("CLOCK_RATE") * 1e3, ask("MEMORY_CLOCK_RATE") * 1e3
    name = call("cuDeviceGetName", 96, device).split(b"\0")[0].decode()
    rate = flops_per_cycle(arch, "fp16", name) or 0
    # Where the memory is the CPU's, as in a DGX Spark, the driver's figures for it are not to be relied on.
    bus_bytes = 0 if ask("INTEGRATED") else ask("GLOBAL_MEMORY_BUS_WIDTH") / 8
    return {
        "gpu": name,
        "arch": arch,
        "sms": sms,
        "l2_bytes": ask("L2_CACHE_SIZE"),
        "max_sm_mhz": round(hertz / 1e6),
        "max_memory_mhz": round(memory_hertz / 1e6),
        "peak_flops": rate * sms * hertz or None,
        "peak_bandwidth": 2 * memory_hertz * bus_bytes or None,
        "cuda": _release(call("cuDriverGetVersion")),
    }


def obstacle(arch: str | None) -> Message | None:
    """Why this machine cannot run code for `arch`, or None if it can. With a GPU, it imports torch."""
    gpu = local_gpu()
    if gpu is None:
        return _why_none()
    if not arch_for(gpu["arch"]):
        old = msg("this machine's {gpu} is {own}, and the oldest that plans run on is {oldest}")
        return old.format(gpu=gpu["gpu"], own=gpu["arch"], oldest=next(iter(ARCHS)))
    if arch and not runs_on(arch, gpu["arch"]):
        other = msg("the code is for {arch}, and this machine's {gpu} is {own}")
        return other.format(arch=arch, gpu=gpu["gpu"], own=gpu["arch"])
    return _software_trouble(gpu)


def _software_trouble(gpu: Gpu) -> Message | None:
    return _old_driver(gpu["cuda"]) or _torch_trouble(gpu["gpu"], gpu["arch"], gpu["cuda"])


def _release(number: int) -> str:
    """Such as `12.8`, for the driver's 12080."""
    return "{}.{}".format(*divmod(number // 10, 100))


def _old_driver(cuda: str) -> Message | None:
    if tuple(map(int, cuda.split("."))) >= LEAST_CUDA:
        return None
    old = msg("the NVIDIA driver is for CUDA {cuda}, and plans need CUDA {least}: driver {driver} or later")
    return old.format(cuda=cuda, least="{}.{}".format(*LEAST_CUDA), driver=LEAST_DRIVER)


def _why_none() -> Message:
    """A driver may be there and not answer."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))  # cuda-bindings needs a new one
    except OSError:
        return NO_GPU
    if version.value and (old := _old_driver(_release(version.value))):
        return old
    try:
        call("cuInit", 0)
    except (ImportError, RuntimeError, DriverError) as error:
        if not isinstance(error, DriverError) or error.args[0].arguments["status"] != "CUDA_ERROR_NO_DEVICE":
            return msg("the NVIDIA driver cannot be used: {error}", error=error)
    return NO_GPU


@cache
def _torch_trouble(name: str, arch: str, cuda: str) -> Message | None:
    """Asked without opening a context, which the process that measures would count as another's."""
    try:
        import torch
    except (ImportError, OSError) as error:
        return msg("torch cannot be imported: {error}", error=error)
    if not torch.version.cuda:
        return msg("the installed torch has no CUDA, so it cannot use this machine's {gpu}", gpu=name)
    with warnings.catch_warnings(action="ignore"):
        if not torch.cuda.is_available():
            closed = msg("torch, built for CUDA {built}, cannot open the {gpu} with a driver for CUDA {cuda}")
            return closed.format(built=torch.version.cuda, gpu=name, cuda=cuda)
        built = torch.cuda.get_arch_list()
    if built and not any(_serves(code, arch) for code in built):
        lacking = msg(
            "the installed torch has no kernels for this machine's {gpu} ({arch}), only for {built}"
        )
        return lacking.format(gpu=name, arch=arch, built=joined(built))
    return None


def _serves(code: str, arch: str) -> bool:
    """Machine code (`sm_86`) runs on its own major version, and PTX (`compute_86`) on any newer GPU."""
    made, own = (int(re.sub(r"\D", "", name)) for name in (code, arch))
    if code.endswith("a"):
        return made == own
    return made <= own and (made // 10 == own // 10 or (code.startswith("compute") and code[-1] != "f"))

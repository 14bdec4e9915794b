"""What a server's workers get of this machine: which GPUs, and which environment variables."""

import os
import uuid
from collections.abc import Sequence
from typing import Any

from agent_harness.errors import HarnessError
from agent_harness.messages import user_error
from agent_harness.plan.driver import attribute_of, call

# By whole name, as a prefix would also take such variables as NVIDIA_API_KEY.
_NEEDED = """
    HOME LANG LC_ALL LC_CTYPE LOGNAME PATH TMPDIR TZ USER XDG_CACHE_HOME
    CONDA_PREFIX PYTHONDONTWRITEBYTECODE PYTHONHOME PYTHONNOUSERSITE PYTHONPATH PYTHONPYCACHEPREFIX
    PYTHONUSERBASE VIRTUAL_ENV
    CC CPATH CXX LD_LIBRARY_PATH LD_PRELOAD LIBRARY_PATH MKL_NUM_THREADS OMP_NUM_THREADS OPENBLAS_NUM_THREADS
    CUDA_CACHE_PATH CUDA_DEVICE_ORDER CUDA_HOME CUDA_MODULE_LOADING CUDA_MPS_PIPE_DIRECTORY CUDA_PATH
    PYTORCH_CUDA_ALLOC_CONF TORCHINDUCTOR_CACHE_DIR TRITON_CACHE_DIR TRITON_LIBCUDA_PATH TRITON_PTXAS_PATH
    GRPC_DEFAULT_SSL_ROOTS_FILE_PATH SSL_CERT_DIR SSL_CERT_FILE
"""
SMS = "AGENT_HARNESS_SMS"  # from whoever starts a server to its process
_LOOPBACK = "127.0.0.1,localhost,::1"


def environment(also: Sequence[str] = ()) -> dict[str, str]:
    """What finds Python, CUDA and their caches, and what `also` names. Any client can read it."""
    for name in also:
        if name.startswith("KCORAL_") or name == "CUDA_VISIBLE_DEVICES":
            raise user_error("{name} is for the server itself, and is not passed to its workers", name=name)
        if name not in os.environ:
            raise user_error(
                "--env takes the name of a variable that is set, and {name} is none",
                name=name.partition("=")[0],
            )
    kept = {name: os.environ[name] for name in [*_NEEDED.split(), *also] if name in os.environ}
    direct = ",".join(filter(None, [kept.get("no_proxy") or kept.get("NO_PROXY"), _LOOPBACK]))
    return kept | {"no_proxy": direct, "NO_PROXY": direct}  # a node must reach its own server directly


def choose_gpus(asked: Sequence[int] | None) -> list[int]:
    """GPUs as nvidia-smi numbers them: those asked for, else all that CUDA_VISIBLE_DEVICES shows, else 0."""
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return list(asked or [0])
    if not (visible := _visible(listed)):
        raise user_error("CUDA_VISIBLE_DEVICES={listed!r} leaves no GPU to serve", listed=listed)
    if hidden := sorted(set(asked or ()) - set(visible)):
        raise user_error(
            "CUDA_VISIBLE_DEVICES={listed!r} hides GPU {gpu}. As nvidia-smi numbers them, it shows {choices}",
            listed=listed,
            gpu=hidden[0],
            choices=",".join(map(str, visible)),
        )
    return list(asked or visible)


def _visible(listed: str) -> list[int]:
    """The driver reads the variable, with its UUIDs, prefixes and order. KCoral wants NVML's numbers."""
    from kcoral.support.cuda import device_uuid

    numbers: dict[str, int] = {}
    while name := device_uuid(len(numbers)):
        numbers[name] = len(numbers)
    found = []
    for entry, name in zip(listed.split(","), _driver_uuids(), strict=False):
        if name in numbers:
            found.append(numbers[name])
        elif not numbers and entry.strip().isdecimal():  # with no NVML, KCoral hands the number to the driver
            found.append(int(entry))
        else:
            raise user_error(
                "KCoral serves whole GPUs that nvidia-smi lists, and {entry} in CUDA_VISIBLE_DEVICES is none",
                entry=entry,
            )
    return found


def fewest_sms(gpus: Sequence[int]) -> int | None:
    """Among these GPUs, as nvidia-smi numbers them. A grid for that many SMs is resident on each."""
    from kcoral.support.cuda import device_uuid

    served = {device_uuid(number) for number in gpus}  # None with no NVML: then it may be any that we see
    devices = (device for name, device in _driver_uuids().items() if served & {name, None})
    return min((attribute_of(device, "MULTIPROCESSOR_COUNT") for device in devices), default=None)


def _driver_uuids() -> dict[str, Any]:
    """The visible devices, in the driver's order."""
    try:
        call("cuInit", 0)
        devices = [call("cuDeviceGet", number) for number in range(call("cuDeviceGetCount"))]
    except (RuntimeError, HarnessError):  # no driver, or no device
        return {}
    return {f"GPU-{uuid.UUID(bytes=bytes(call('cuDeviceGetUuid', d).bytes))}": d for d in devices}

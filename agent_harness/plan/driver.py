"""Calls of the CUDA driver."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from agent_harness.errors import HarnessError
from agent_harness.messages import msg
from agent_harness.plan.architectures import full_name


class DriverError(HarnessError):
    """The CUDA driver refused a call."""


@cache
def bindings() -> Any:
    from cuda.bindings import driver

    return driver


def call(name: str, *arguments: Any) -> Any:
    """Call the driver's function `name`, raising on failure, and return its result."""
    returned = getattr(bindings(), name)(*arguments)
    if returned[0]:
        raise DriverError(msg("{function} failed with {status}", function=name, status=returned[0].name))
    return returned[1] if len(returned) > 1 else None


def attribute_of(device: Any, name: str) -> int:
    attribute = getattr(bindings().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(call("cuDeviceGetAttribute", attribute, device))


def arch_of(device: Any) -> str:
    major, minor = (attribute_of(device, f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
    return full_name(f"sm_{major}{minor}")


@contextmanager
def current(context: Any) -> Iterator[None]:
    call("cuCtxPushCurrent", context)  # a thread that has not used CUDA yet has no context
    try:
        yield
    finally:
        call("cuCtxPopCurrent")


@contextmanager
def despite_capture() -> Iterator[None]:
    """While any stream is being captured in a graph, the driver otherwise refuses many calls."""
    relaxed = bindings().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    mode = call("cuThreadExchangeStreamCaptureMode", relaxed)
    try:
        yield
    finally:
        call("cuThreadExchangeStreamCaptureMode", mode)


@contextmanager
def side_stream() -> Iterator[Any]:
    """A stream whose work is no part of the caller's, nor of a graph that the caller is capturing."""
    with despite_capture():
        stream = call("cuStreamCreate", int(bindings().CUstream_flags.CU_STREAM_NON_BLOCKING))
        try:
            yield stream
        finally:
            call("cuStreamDestroy", stream)

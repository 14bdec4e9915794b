"""The machine that measures: its software and its state. Needs no torch."""

import os
import platform
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import metadata

from agent_harness import __version__
from agent_harness.plan.driver import call

IDLE_WORKERS = "AGENT_HARNESS_IDLE_WORKERS"  # how many processes a KCoral server itself has on the GPU
_SM_CLOCK = 1  # NVML_CLOCK_SM, whose Python name differs between releases of cuda-bindings
# The bits of NVML's clock event reasons that mean a slower clock than the work asked for.
_THROTTLES = {0x4: "power cap", 0x8: "hardware slowdown", 0x20: "heat", 0x40: "heat", 0x80: "power brake"}


def versions() -> dict[str, str]:
    found = {"agent-harness": __version__, "python": platform.python_version()}
    for package in ("torch", "numpy", "cuda-bindings", "nvidia-cublas", "nvidia-cudnn-cu13", "triton"):
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found


@dataclass
class Readings:
    """What NVML showed during one series of timed calls."""

    sm_mhz: list[int] = field(default_factory=list)
    throttles: set[str] = field(default_factory=set)
    other_processes: int = 0


class Monitor:
    """Reads clocks, throttling and the GPU's other users through NVML, which some containers withhold."""

    def __init__(self) -> None:
        self.driver: str | None = None
        with suppress(Exception):  # no module, no library and no permission are all "cannot tell"
            from cuda.bindings import nvml

            nvml.init_v2()
            bus = call("cuDeviceGetPCIBusId", 32, call("cuDeviceGet", 0))
            self._handle = nvml.device_get_handle_by_pci_bus_id_v2(bus.split(b"\0")[0].decode())
            self._nvml, self.driver = nvml, nvml.system_get_driver_version()

    def read(self, into: Readings) -> None:
        if self.driver is None:
            return
        nvml = self._nvml
        with suppress(nvml.NvmlError):
            reasons = nvml.device_get_current_clocks_event_reasons(self._handle)
            into.throttles.update(name for bit, name in _THROTTLES.items() if reasons & bit)
            into.sm_mhz.append(nvml.device_get_clock_info(self._handle, _SM_CLOCK))

    def count_others(self, into: Readings) -> None:
        if self.driver is None:
            return
        with suppress(self._nvml.NvmlError):
            users = self._nvml.device_get_compute_running_processes_v3(self._handle)
            # Count, and take ourselves off: in a container our own entry has another process id.
            others = sum(int(users[i].pid) != os.getppid() for i in range(len(users))) - 1
            idle = int(os.environ.get(IDLE_WORKERS, 0))
            into.other_processes = max(into.other_processes, others - idle)

"""Where a plan executes: a GPU, which can also time it, or the simulator, which cannot."""

import ctypes
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any, cast

import torch

from agent_harness.bench.host.machine import Monitor, Readings, versions
from agent_harness.bench.records import Conditions, Machine
from agent_harness.errors import HarnessError
from agent_harness.messages import Message, msg, user_error
from agent_harness.plan import Buffer, Plan
from agent_harness.plan.driver import attribute_of, call
from agent_harness.plan.gpu import local_gpu, obstacle
from agent_harness.plan.launch import LoadedPlan

Call = Callable[[], Any]

CALL_SECONDS = 10.0
_HEAD_START_NS = 250_000
_MAX_HEAD_START_NS = 32_000_000

# One thread watches the clock for `duration` ns and stores the longest step that it saw the clock take.
_PAUSE = b"""
.version 7.0
.target sm_75
.address_size 64
.visible .entry pause(.param .u64 duration, .param .u64 longest) {
    .reg .u64 %end, %last, %now, %step, %most, %out;
    .reg .pred %more;
    ld.param.u64 %end, [duration];
    mov.u64 %last, %globaltimer;
    add.u64 %end, %end, %last;
    mov.u64 %most, 0;
again:
    mov.u64 %now, %globaltimer;
    sub.u64 %step, %now, %last;
    max.u64 %most, %most, %step;
    mov.u64 %last, %now;
    setp.lt.u64 %more, %now, %end;
    @%more bra again;
    ld.param.u64 %out, [longest];
    st.u64 [%out], %most;
    ret;
}\0"""


class KernelStopped(Exception):
    """The kernel "crashed" or "hung". On a GPU, only a new process can go on after that."""

    def __init__(self, status: str, message: Message | str) -> None:
        super().__init__(message)
        self.status = status


class SimulationIncomplete(HarnessError):
    """The simulator's limit, not the kernel's fault."""


class Device:
    """What an experiment's `run` is given."""

    torch: str  # torch's name for it
    machine: Machine
    memory: float = math.inf  # bytes

    def begin(self, stage: Callable[[Message], None] = lambda doing: None) -> None:
        """Start an experiment. It tells `stage` what it is doing, for the report of a crash or a hang."""
        self.stage = stage
        self.call_seconds = CALL_SECONDS

    def load(self, plan: Plan, tensors: Mapping[str, Any]) -> Call:
        """A function that starts `plan` on these tensors, which the caller keeps alive."""
        raise NotImplementedError

    def wait(self) -> None:
        """Return when all that was started has ended, or raise `KernelStopped`."""

    def time(self, call: Call, reset: Call = lambda: None) -> float:
        raise user_error("timing needs a GPU: the simulator gives values only")

    def conditions(self) -> Conditions:
        """What may have disturbed the timings since the last time of asking."""
        raise user_error("timing needs a GPU: the simulator gives values only")

    def end(self) -> bool:
        """Finish an experiment. Can this process run another?"""
        return True


class Simulator(Device):
    def __init__(self) -> None:
        self.torch, self.machine = "cpu", {"versions": versions()}
        self.begin()

    def load(self, plan: Plan, tensors: Mapping[str, Any]) -> Call:
        from agent_harness.analysis import simulate
        from agent_harness.analysis.findings.phrases import message_of

        flat = [Buffer(b.name, (b.span,), b.dtype) if b.strides else b for b in plan.buffers]  # with the gaps
        plan = replace(plan, buffers=tuple(flat))
        raw = {b.name: _memory(tensors[b.name]) for b in flat}

        def call() -> None:
            report = simulate(plan, raw, checks=False)
            for finding in report.findings:
                if finding.severity == "incomplete":
                    raise SimulationIncomplete(
                        msg("the simulator could not finish: {message}", message=message_of(finding.message))
                    )
                if finding.severity == "error":
                    status = "hung" if finding.kind in ("deadlock", "endless-loop") else "crashed"
                    raise KernelStopped(status, message_of(finding.message))
            for name, array in raw.items():
                array[:] = report.buffers[name].reshape(-1).view("uint8")

        return call


def _memory(tensor: torch.Tensor) -> Any:
    """The bytes from a tensor's first element to its last, as a NumPy array."""
    span = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((span,), (1,)).view(torch.uint8).numpy()


class Gpu(Device):
    def __init__(self) -> None:
        if reason := obstacle(None):
            raise HarnessError(reason)
        from cuda.bindings import driver

        self._driver, self._monitor = driver, Monitor()
        self.torch = "cuda"
        self.machine = cast(
            Machine, {**(local_gpu() or {}), "driver": self._monitor.driver, "versions": versions()}
        )
        self.memory = torch.cuda.mem_get_info()[1]
        self._can_persist = attribute_of(call("cuDeviceGet", 0), "MAX_PERSISTING_L2_CACHE_SIZE") > 0
        self._sweep = torch.zeros(self.machine["l2_bytes"], dtype=torch.int32, device="cuda")  # 4 L2s
        self._longest = torch.zeros(1, dtype=torch.int64, device="cuda")
        module = call("cuModuleLoadData", _PAUSE)
        self._pause_kernel = call("cuModuleGetFunction", module, b"pause")
        self._start, self._stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self._loaded: list[LoadedPlan] = []
        self.begin()

    def begin(self, stage: Callable[[Message], None] = lambda doing: None) -> None:
        super().begin(stage)
        self._head_start, self._late, self._readings = _HEAD_START_NS, 0, Readings()

    def load(self, plan: Plan, tensors: Mapping[str, Any]) -> Call:
        self._loaded.append(LoadedPlan(plan))
        launch = self._loaded[-1].bind({b.name: tensors[b.name].data_ptr() for b in plan.buffers})
        return partial(launch, torch.cuda.current_stream().cuda_stream)

    def wait(self) -> None:
        began = time.monotonic()
        stream = torch.cuda.current_stream().cuda_stream
        while status := self._driver.cuStreamQuery(stream)[0]:
            if status != self._driver.CUresult.CUDA_ERROR_NOT_READY:
                reason = self._driver.cuGetErrorString(status)[1].decode()
                raise KernelStopped("crashed", msg("{what} ({note})", what=reason, note=status.name))
            waited = time.monotonic() - began
            if waited > self.call_seconds:
                raise KernelStopped(
                    "hung", msg("one call ran for over {seconds:g} s", seconds=self.call_seconds)
                )
            if waited > 0.01:
                time.sleep(0.001)

    def time(self, call: Call, reset: Call = lambda: None) -> float:
        """One call's time on the GPU in ms, from a cold L2, without the time that the CPU takes to launch it.

        The GPU is kept busy until the whole call is queued. If the CPU was too slow for that, the call is
        made again, after another `reset`, with a longer head start.
        """
        while True:
            reset()
            self._flush()
            self._pause(self._head_start)
            self._start.record()
            call()
            try:
                self._stop.record()
                late = self._start.query()
            finally:
                self.wait()  # names a fault as the kernel's, even if torch met it first
            if not late or self._head_start >= _MAX_HEAD_START_NS:
                break
            self._head_start *= 2
        self._late += late
        self._monitor.read(self._readings)
        return float(self._start.elapsed_time(self._stop))

    def conditions(self) -> Conditions:
        """Clocks and throttling since the last time of asking, and who else is on the GPU now."""
        readings = self._readings
        self._monitor.count_others(readings)
        self._pause(20_000_000)  # a shared GPU takes turns of a few ms, which the pause sees as a jump
        self.wait()
        found: Conditions = {
            "sm_mhz": [min(readings.sm_mhz), max(readings.sm_mhz)] if readings.sm_mhz else None,
            "throttles": sorted(readings.throttles),
            "other_processes": readings.other_processes,
            "longest_interruption_us": int(self._longest) / 1e3,
            "late_launches": self._late,
        }
        self._head_start, self._late, self._readings = _HEAD_START_NS, 0, Readings()
        return found

    def end(self) -> bool:
        try:
            self.wait()
        except KernelStopped:
            return False
        while self._loaded:
            self._loaded.pop().close()
        torch.cuda.empty_cache()
        return True

    def _flush(self) -> None:
        self.wait()
        if self._can_persist:  # not before Ampere, nor in a MIG instance
            call("cuCtxResetPersistingL2Cache")  # lines loaded with evict_last would outlast a sweep
        self._sweep.zero_()
        self._sweep.max()  # leaves clean lines, so that the timed call does not pay for writing ours back

    def _pause(self, ns: int) -> None:
        arguments = (ns, self._longest.data_ptr()), (ctypes.c_uint64, ctypes.c_uint64)
        stream = torch.cuda.current_stream().cuda_stream
        call("cuLaunchKernel", self._pause_kernel, 1, 1, 1, 1, 1, 1, 0, stream, arguments, 0)


@cache
def open_device(name: str) -> Device:
    """This process's "gpu" or "cpu"."""
    return Gpu() if name == "gpu" else Simulator()

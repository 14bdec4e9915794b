"""Running a plan on a GPU, through the CUDA driver alone."""

import ctypes
import math
import threading
import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import lru_cache, partial
from typing import Any, TypeVar

from agent_harness.errors import HarnessError
from agent_harness.messages import Message, msg, sentences, user_error
from agent_harness.plan import driver
from agent_harness.plan.architectures import arch_for, runs_on
from agent_harness.plan.arguments import Packer, packer
from agent_harness.plan.entry_points import declared_variables, waits_first
from agent_harness.plan.parts import Buffer, Launch, PlanData
from agent_harness.plan.symbols import source_name

_KEPT = 1024  # encoded sets of arguments: a model calls one plan on the weights of each of its layers
_FREQUENT = 16  # calls on the same addresses; a graph takes about that many to repay its making
_T = TypeVar("_T")
Queue = Callable[[int], None]  # given a stream


def _torch_device() -> int:
    import torch

    if not torch.cuda.is_available():
        raise user_error("running a plan needs a CUDA GPU, and torch finds none; `check` runs one on a CPU")
    return int(torch.cuda.current_device())


class LoadedPlan:
    """A plan's cubins on the GPU with the index `device`, or else on torch's current one."""

    def __init__(self, plan: PlanData, device: int | None = None) -> None:
        self.plan, self.device = plan, _torch_device() if device is None else device
        driver.call("cuInit", 0)
        handle = driver.call("cuDeviceGet", self.device)
        gpu = driver.arch_of(handle)
        if problem := _misfit(plan, gpu, handle):
            arch = arch_for(gpu)
            remedy = msg('Compile it with arch="{arch}".', arch=arch) if arch else None
            raise HarnessError(sentences(problem, remedy))
        # The driver compiles the PTX for a GPU that the cubins were not made for.
        as_text = [module.ptx.encode("ascii", "replace") + b"\0" for module in plan.modules]
        images = [module.cubin for module in plan.modules] if gpu == plan.arch else as_text
        self._context = driver.call("cuDevicePrimaryCtxRetain", handle)
        with driver.current(self._context):
            self._modules = [driver.call("cuModuleLoadData", image) for image in images]
            self._functions = [self._function(launch) for launch in plan.launches]
            self._variables = [self._set_constants(launch) for launch in plan.launches]
        launches = [(launch, _starts_early(plan, number)) for number, launch in enumerate(plan.launches)]
        self._copied: dict[bytes, bytes] = {}  # a graph reads these again whenever it is replayed
        self._on = lru_cache(64)(lambda stream: [_configuration(*each, stream) for each in launches])
        self._packers = [[packer(argument, plan.arch) for argument in each.args] for each in plan.launches]
        self._bound = lru_cache(_KEPT)(self._for_reuse)

    def _function(self, launch: Launch) -> Any:
        function = driver.call("cuModuleGetFunction", self._modules[launch.module], launch.kernel.encode())
        attributes = {"MAX_DYNAMIC_SHARED_SIZE_BYTES": launch.shared_bytes}
        if math.prod(launch.cluster) > 8:
            attributes["NON_PORTABLE_CLUSTER_SIZE_ALLOWED"] = 1
        for name, value in attributes.items():
            attribute = getattr(driver.bindings().CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
            driver.call("cuFuncSetAttribute", function, attribute, value)
        return function

    def _set_constants(self, launch: Launch) -> list[tuple[Any, Packer]]:
        """Set the variables that nothing can change. Return the others, with their addresses."""
        if not launch.variables:
            return []
        declared, rest = declared_variables(self.plan.modules[launch.module].ptx), []
        is_alone = sum(other.module == launch.module for other in self.plan.launches) == 1
        for variable in launch.variables:
            address = driver.call("cuModuleGetGlobal", self._modules[launch.module], variable.symbol.encode())
            if is_alone and declared[variable.symbol].space == "const" and not variable.value.references:
                _copy_now(address, variable.value.data)
            else:
                rest.append((address, packer(variable.value, self.plan.arch)))
        return rest

    def close(self) -> None:
        """Unload the cubins, and with them any device variables. No graph may still hold a launch."""
        self._bound.cache_clear()
        with driver.current(self._context):
            while self._modules:
                driver.call("cuModuleUnload", self._modules.pop())

    def bind(self, addresses: Mapping[str, int]) -> Queue:
        """Encode every argument now, and return a function that queues the launches on a stream."""
        return partial(self._in_context, self._in_context(self._encode, addresses))

    def _in_context(self, function: Callable[[Any], _T], argument: Any) -> _T:
        if driver.call("cuCtxGetCurrent") == self._context:
            return function(argument)
        with driver.current(self._context):
            return function(argument)

    def _encode(self, addresses: Mapping[str, int]) -> Queue:
        prepared = []
        for function, packers, variables in zip(self._functions, self._packers, self._variables, strict=True):
            copies = [(to, self._keep(pack(addresses))) for to, pack in variables]
            pointers = (ctypes.c_char_p * len(packers))(*[pack(addresses) for pack in packers])
            prepared.append((function, ctypes.addressof(pointers), copies, pointers))  # it owns the bytes

        def queue(stream: int) -> None:
            for settings, (function, arguments, copies, _) in zip(self._on(stream), prepared, strict=True):
                for address, data in copies:
                    driver.call("cuMemcpyHtoDAsync", address, data, len(data), stream)
                driver.call("cuLaunchKernelEx", settings, function, arguments, 0)

        return queue

    def _for_reuse(self, *addresses: int) -> Queue:
        names = (buffer.name for buffer in self.plan.buffers)
        queue = self._in_context(self._encode, dict(zip(names, addresses, strict=True)))
        several = len(self._functions) > 1 and not any(self._variables)
        return _Repeated(queue, self._context) if several else queue

    def _keep(self, data: bytes) -> bytes:
        return self._copied.setdefault(data, data)

    def __call__(self, *tensors: Any, **named: Any) -> None:
        import torch

        names = [buffer.name for buffer in self.plan.buffers if not buffer.is_workspace]
        given = dict(zip(names, tensors, strict=False)) | named
        if len(tensors) + len(named) != len(names) or given.keys() != set(names):
            raise user_error("this plan takes the tensors {names}, each once", names=", ".join(names))
        device = f"cuda:{self.device}"
        for buffer in self.plan.buffers:
            if buffer.is_workspace:  # torch's allocator keeps it safe across streams and in graphs
                given[buffer.name] = torch.empty(buffer.nbytes, dtype=torch.uint8, device=device)
            else:
                check_tensor(buffer, given[buffer.name], device)
        self.start(*(given[buffer.name].data_ptr() for buffer in self.plan.buffers))

    def start(self, *addresses: int) -> None:
        """Queue the launches on torch's current stream, with an address for each of the plan's buffers."""
        import torch

        stream = torch._C._cuda_getCurrentRawStream(self.device)  # as Triton asks for it
        self._in_context(self._bound(*addresses), stream)


class _Repeated:
    """Launches on fixed addresses. Once they prove frequent, a graph queues them all for the price of one."""

    def __init__(self, queue: Queue, context: Any) -> None:
        self._queue, self._context, self._calls = queue, context, 0
        self._graph: Any = None
        self._lock = threading.Lock()  # the driver's graphs are not thread-safe

    def __call__(self, stream: int) -> None:
        self._calls += 1
        if self._calls <= _FREQUENT or int(driver.call("cuStreamIsCapturing", stream)):
            self._queue(stream)
            return
        with self._lock:
            if self._graph is None:
                self._graph = self._capture()
                weakref.finalize(self, _destroy, self._graph, self._context).atexit = False
            driver.call("cuGraphLaunch", self._graph, stream)

    def _capture(self) -> Any:
        with driver.side_stream() as stream, ExitStack() as stack:
            relaxed = driver.bindings().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
            driver.call("cuStreamBeginCapture", stream, relaxed)
            try:
                self._queue(int(stream))
            finally:
                graph = driver.call("cuStreamEndCapture", stream)
                stack.callback(driver.call, "cuGraphDestroy", graph)
            return driver.call("cuGraphInstantiate", graph, 0)


def _destroy(graph: Any, context: Any) -> None:
    """A graph that is still running finishes first. After a kernel's fault there is nothing left to free."""
    with suppress(driver.DriverError), driver.current(context), driver.despite_capture():
        driver.call("cuGraphExecDestroy", graph)


def _copy_now(address: Any, data: bytes) -> None:
    with driver.side_stream() as stream:
        driver.call("cuMemcpyHtoDAsync", address, data, len(data), stream)
        driver.call("cuStreamSynchronize", stream)


def _misfit(plan: PlanData, gpu: str, device: Any) -> Message | None:
    if not runs_on(plan.arch, gpu):
        return msg("this plan is for {plan}, but the GPU is an {gpu}.", plan=plan.arch, gpu=gpu)
    for launch in plan.launches if gpu != plan.arch else ():  # a newer GPU may have less than an A100
        resources = plan.modules[launch.module].resources.get(launch.kernel)
        shared = launch.shared_bytes + (resources.static_shared_bytes if resources else 0)
        if shared > (most := driver.attribute_of(device, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")):
            problem = msg(
                "{kernel} needs {shared} bytes of shared memory, and this {gpu} GPU gives a CTA {limit}."
            )
            return problem.format(kernel=source_name(launch.kernel), shared=shared, gpu=gpu, limit=most)
    return None


def lies_as(buffer: Buffer, tensor: Any) -> bool:
    """Is a tensor of the buffer's shape laid out in memory as a kernel expects it?"""
    if buffer.strides:
        axes = zip(buffer.shape, buffer.steps, tensor.stride(), strict=True)
        alike = all(size == 1 or ours == theirs for size, ours, theirs in axes)
    else:
        alike = tensor.is_contiguous()
    return bool(alike and tensor.data_ptr() % 16 == 0)


def check_tensor(buffer: Buffer, tensor: Any, device: str) -> None:
    if not hasattr(tensor, "data_ptr"):
        problem = msg("{name} must be a torch tensor, not {type}")
        raise HarnessError(problem.format(name=buffer.name, type=type(tensor).__name__))
    wanted = f"{buffer.dtype}{list(buffer.shape)}"
    found = f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
    if (found, str(tensor.device)) != (wanted, device):
        problem = msg("{name} must be {wanted} on {device}, not {found} on {other}", name=buffer.name)
        raise HarnessError(problem.format(wanted=wanted, device=device, found=found, other=tensor.device))
    if buffer.strides and not lies_as(buffer, tensor):
        problem = msg("{name} must have the strides {strides} and start at a multiple of 16 bytes")
        raise HarnessError(problem.format(name=buffer.name, strides=list(buffer.strides)))
    if not lies_as(buffer, tensor):
        raise user_error("{name} must be contiguous and start at a multiple of 16 bytes", name=buffer.name)


def _starts_early(plan: PlanData, number: int) -> bool:
    """May this launch start before the one ahead of it has ended? It must then wait for that itself."""
    launch = plan.launches[number]
    return number > 0 and not launch.variables and waits_first(plan.modules[launch.module].ptx, launch.kernel)


def _configuration(launch: Launch, starts_early: bool, stream: int) -> Any:
    cuda = driver.bindings()
    configuration = cuda.CUlaunchConfig()
    configuration.gridDimX, configuration.gridDimY, configuration.gridDimZ = launch.grid
    configuration.blockDimX, configuration.blockDimY, configuration.blockDimZ = launch.block
    configuration.sharedMemBytes, configuration.hStream = launch.shared_bytes, cuda.CUstream(stream)
    attributes = []
    if launch.cluster != (1, 1, 1):
        attribute = cuda.CUlaunchAttribute()
        attribute.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        size = attribute.value.clusterDim
        size.x, size.y, size.z = launch.cluster
        attributes.append(attribute)
    if starts_early:
        attribute = cuda.CUlaunchAttribute()
        attribute.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        attributes.append(attribute)
    if attributes:
        configuration.attrs, configuration.numAttrs = attributes, len(attributes)
    return configuration

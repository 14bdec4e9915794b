"""A kernel as a PyTorch operator, which `torch.compile` and CUDA graphs can hold."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from agent_harness.bench.envelope import digest, read_bytes, unseal
from agent_harness.bench.host.judge import Rejected, screen
from agent_harness.bench.transport.choice import kernel_name, settle
from agent_harness.compiler import Plan, compile, load_kernel
from agent_harness.compiler.target import Target
from agent_harness.errors import CompileError, HarnessError
from agent_harness.messages import msg, reported
from agent_harness.plan import Buffer
from agent_harness.plan.architectures import DEFAULT_ARCH, arch_for, full_name
from agent_harness.plan.codec import plan_from_json
from agent_harness.plan.launch import LoadedPlan, lies_as
from agent_harness.task import Shape, Task, load_task, shape_text

_LIBRARY = torch.library.Library("agent_harness", "FRAGMENT")
_ALIGNMENT = 512  # of each workspace, as torch's allocator would give it
_Form = tuple[torch.Size, torch.dtype, torch.device]
_form_of = attrgetter("shape", "dtype", "device")


def load_operator(source: str | Path | Task, kernel: Any = None, **knobs: Any) -> Callable[..., Any]:
    """A function from a task's inputs to its outputs: that of a package that `export` wrote, or a task's
    `kernel`, by default the zoo's best for the GPU that the inputs are on.

    A shape compiles at its first call, unless the package holds it. CPU tensors are simulated. A size that no
    input's dimension gives is passed by name. Inputs that the task updates change in place.
    """
    if kernel is None and not knobs and not isinstance(source, Task):
        folder = Path(source).resolve()
        if (folder / "operator.json").exists() or (folder / "plans").is_dir():
            return _exported(folder)
    task = load_task(source)
    kernel = load_kernel(kernel, task.name) if isinstance(kernel, str | Path) else kernel

    def plan(shape: Shape, device: torch.device) -> Plan:
        here = Target()
        if device.type == "cuda":
            card = torch.cuda.get_device_properties(device)
            arch = arch_for(full_name(f"sm_{card.major}{card.minor}"))
            here = Target(arch or DEFAULT_ARCH, card.multi_processor_count)
        chosen, options = settle(task, kernel, {}, here)
        return compile(chosen, shape, arch=options["arch"], sms=options["sms"], knobs=knobs)

    return _operator(task, task.name, [task.source, kernel_name(kernel)], plan)


def _exported(folder: Path) -> Callable[..., Any]:
    facts = unseal("operator", read_bytes(folder / "operator.json"), str(folder / "operator.json"))

    def plan(shape: Shape, device: torch.device) -> Plan:
        stored = folder / "plans" / f"{shape_text(dict(sorted(shape.items())))}.json"
        if stored.is_file():
            with reported("cannot use {stored}: {error}", CompileError, stored=stored):
                return plan_from_json(read_bytes(stored))
        kernel = load_kernel(folder / "kernel" / facts["filename"])
        return compile(kernel, shape, arch=facts["arch"], sms=facts["sms"], knobs=facts["knobs"])

    return _operator(load_task(folder / "task.py"), facts["name"], str(folder), plan)


def _operator(task: Task, name: str, identity: Any, plan: Callable[..., Plan]) -> Callable[..., Any]:
    names, axes, example = list(task.timed[0]), implied_sizes(task), task.inputs(**task.timed[0])

    free = [size for size in names if size not in axes]
    takes = [f"{b.name} ({len(b.shape)}-D)" for b in example] + [f"{size}=" for size in free]
    usage = msg("{name} takes {arguments}", name=name, arguments=", ".join(takes))
    ranks = [len(buffer.shape) for buffer in example]

    def shape_of(dimensions: Sequence[Sequence[int]], given: Mapping[str, int]) -> Shape:
        if [len(each) for each in dimensions] != ranks:
            raise HarnessError(usage)
        sizes = {size: dimensions[index][axis] - extra for size, (index, axis, extra) in axes.items()}
        sizes |= given
        if set(sizes) != set(names):
            raise HarnessError(usage)
        return {size: sizes[size] for size in names}

    def named(sizes: Sequence[int]) -> dict[str, int]:
        """Each size costs time to dispatch, so only the free ones are passed, unless the caller gave more."""
        return dict(zip(free if len(sizes) == len(free) else names, sizes, strict=True))

    @cache
    def ready(sizes: tuple[int, ...], *forms: _Form) -> _Ready:
        shape = shape_of([form[0] for form in forms], named(sizes))
        return _Ready(task, shape, forms, plan)

    def launch(sizes: list[int], *inputs: Tensor) -> Any:
        return _returned(ready(tuple(sizes), *map(_form_of, inputs))(inputs))

    def allocate(sizes: list[int], *inputs: Tensor) -> Any:
        shape = shape_of([x.shape for x in inputs], named(sizes))
        return _returned([_maker(buffer, inputs[0].device)() for buffer in _outputs(task, shape)])

    title = f"{''.join(filter(str.isalnum, ascii(name)))}_{digest(identity)[:8]}".lstrip("0123456789")
    while hasattr(torch.ops.agent_harness, title):
        title += "x"
    mutated = [f"x{i}" for i, buffer in enumerate(example) if buffer.name in task.updates]
    tensors = (f"Tensor(x{i}!) x{i}" if f"x{i}" in mutated else f"Tensor x{i}" for i in range(len(example)))
    # torch.compile takes an operator that mutates only if it returns a fixed number of tensors.
    returns = ", ".join("Tensor" for _ in _outputs(task, task.timed[0]))
    schema = f"(SymInt[] sizes, {', '.join(tensors)}) -> ({returns})"
    _LIBRARY.define(title + schema)
    _LIBRARY.impl(title, launch, "CompositeExplicitAutograd")
    torch.library.register_fake(f"agent_harness::{title}", allocate, lib=_LIBRARY)
    bare = getattr(torch.ops.agent_harness, title).default
    # This one refuses a backward pass, which the bare one would let by. That takes longer than a launch.
    guarded = torch.library.custom_op(
        f"agent_harness::{title}_grad", launch, mutates_args=mutated, schema=schema
    )
    guarded.register_fake(allocate)

    def call(*inputs: Tensor, **given: int) -> Any:
        if len(inputs) != len(ranks):
            raise HarnessError(usage)
        operator = bare
        for x in inputs:
            if not isinstance(x, Tensor):
                raise HarnessError(usage)
            if x.requires_grad and torch.is_grad_enabled():
                operator = guarded
        if list(given) == free:
            return operator(list(given.values()), *inputs)
        return operator(list(shape_of([x.shape for x in inputs], given).values()), *inputs)

    return call


class _Ready:
    """Inputs of one form on one device, with all that can be worked out before a call."""

    def __init__(self, task: Task, shape: Shape, forms: Sequence[_Form], plan: Callable[..., Plan]) -> None:
        self.task, self.shape, self.device, self._compile = task, shape, forms[0][2], plan
        self.inputs, self.outputs = task.buffers(shape)[: len(forms)], _outputs(task, shape)
        for buffer, (dimensions, dtype, device) in zip(self.inputs, forms, strict=True):
            need = f"{buffer.dtype}{list(buffer.shape)} on {self.device}"
            found = f"{str(dtype).removeprefix('torch.')}{list(dimensions)} on {device}"
            if found != need:
                why = msg("{name} must be {need}, not {found}", name=buffer.name, need=need, found=found)
                raise HarnessError(why)
        self._makers = [_maker(buffer, self.device) for buffer in self.outputs]
        self._updated = [index for index, buffer in enumerate(self.inputs) if buffer.name in task.updates]
        self._run: Callable[[list[Tensor]], None] | None = None

    def __call__(self, given: Sequence[Tensor]) -> list[Tensor]:
        tensors = list(given)
        if not all(map(lies_as, self.inputs, given)):
            pairs = zip(self.inputs, given, strict=True)
            tensors = [x if lies_as(b, x) else _maker(b, self.device)().copy_(x) for b, x in pairs]
        if self._updated:
            _refuse_overlap({b.name: x for b, x in zip(self.inputs, given, strict=True)}, self.task.updates)
        outputs = [make() for make in self._makers]
        self._run = self._run or self._load()
        self._run(tensors + outputs)
        for index in self._updated:
            if tensors[index] is not given[index]:
                given[index].copy_(tensors[index])
            torch.autograd.graph.increment_version(given[index])
        return outputs

    def _load(self) -> Callable[[list[Tensor]], None]:
        plan, device = self._compile(self.shape, self.device), self.device
        try:
            screen(plan, self.task, self.shape)
        except Rejected as rejected:
            raise HarnessError(rejected.message) from None
        names = [buffer.name for buffer in (*self.inputs, *self.outputs)]
        if device.type != "cuda":
            return lambda tensors: self._simulate(plan, dict(zip(names, tensors, strict=True)))
        loaded, places, scratch = LoadedPlan(plan, device.index), [], 0
        for buffer in plan.buffers:  # each is one of the tensors, or a piece of one more
            places.append((-1, scratch) if buffer.is_workspace else (names.index(buffer.name), 0))
            scratch += -(-buffer.nbytes // _ALIGNMENT) * _ALIGNMENT if buffer.is_workspace else 0

        workspace = partial(torch.empty_strided, (scratch,), (1,), dtype=torch.uint8, device=device)

        def run(tensors: list[Tensor]) -> None:
            if scratch:  # torch's allocator keeps it safe across streams and in graphs
                tensors.append(workspace())
            addresses = list(map(Tensor.data_ptr, tensors))
            loaded.start(*[addresses[index] + offset for index, offset in places])

        return run

    def _simulate(self, plan: Plan, tensors: Mapping[str, Tensor]) -> None:
        from agent_harness.analysis import simulate

        used = {b.name: tensors[b.name].detach().view(b.shape) for b in plan.buffers if not b.is_workspace}
        report = simulate(plan, {b.name: used[b.name] for b in self.inputs if b.name in used}, checks=False)
        if report.exit_code:
            why = msg("on a CPU the kernel is simulated, and that did not finish:\n{report}", report=report)
            raise HarnessError(why)
        for name in (buffer.name for buffer in self.task.written(self.shape)):
            raw = torch.from_numpy(report.buffers[name].flatten().view("uint8"))
            used[name].copy_(raw.view(used[name].dtype).view(used[name].shape))


def _outputs(task: Task, shape: Shape) -> list[Buffer]:
    return [buffer for buffer in task.outputs(**shape) if buffer.name not in task.updates]


def _maker(buffer: Buffer, device: torch.device) -> Callable[[], Tensor]:
    dtype = getattr(torch, buffer.dtype)
    return partial(torch.empty_strided, buffer.shape, buffer.steps, dtype=dtype, device=device)


def _returned(outputs: list[Tensor]) -> Any:
    return tuple(outputs) if len(outputs) > 1 else outputs[0] if outputs else None


def implied_sizes(task: Task) -> dict[str, tuple[int, int, int]]:
    """For each size, an input, an axis, and by how much that is longer: by 1 for offsets, or else by 0.

    They are found by trying sizes that all differ. If the task refuses those, its own shapes must do.
    """
    names = list(task.timed[0])
    shapes: list[Shape] = [{name: 256 * (1009 + 2 * index) for index, name in enumerate(names)}]
    try:
        task.buffers(shapes[0])
    except HarnessError:
        shapes = [*task.timed, *task.checked, *task.simulated, *task.large, *task.holdout_shapes("")]
        shapes += task.suite.values()
    places = {}
    for extra in (1, 0):
        for index, buffers in enumerate(zip(*(task.inputs(**shape) for shape in shapes), strict=True)):
            for axis, lengths in enumerate(zip(*(buffer.shape for buffer in buffers), strict=False)):
                if not extra or len(shapes) == 1 or len(set(lengths)) > 2:  # or it may be chance
                    places[tuple(length - extra for length in lengths)] = index, axis, extra
    columns = {name: tuple(shape[name] for shape in shapes) for name in names}
    told_apart = [name for name in names if list(columns.values()).count(columns[name]) == 1]
    return {name: places[columns[name]] for name in told_apart if columns[name] in places}


def _refuse_overlap(tensors: Mapping[str, Tensor], updates: Sequence[str]) -> None:
    """The kernel was judged on separate buffers. Strided views of one tensor may interleave."""
    spans = {name: (x.data_ptr(), x.nbytes if x.is_contiguous() else 1) for name, x in tensors.items()}
    for name, other in itertools.product(updates, spans):
        (first, reach), (second, _) = sorted([spans[name], spans[other]])
        if name != other and second < first + reach:
            problem = msg("{name} is updated in place, so it must not share memory with {other}")
            raise HarnessError(problem.format(name=name, other=other))

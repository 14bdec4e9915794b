"""`compile`: from a kernel and a shape to a plan."""

import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from agent_harness import progress
from agent_harness.compiler import cache
from agent_harness.compiler.footprint import Footprint
from agent_harness.compiler.frontends.build import draft
from agent_harness.compiler.frontends.cuda.includes import Search
from agent_harness.compiler.frontends.tirx.timeline import instrument
from agent_harness.compiler.kernel_file import Kernel, load_kernel
from agent_harness.compiler.needs import needed_by, with_advice
from agent_harness.compiler.options import Options, split_knobs
from agent_harness.compiler.process import client
from agent_harness.compiler.process.request import Request
from agent_harness.compiler.target import choose_arch
from agent_harness.compiler.toolkit import assemble
from agent_harness.errors import CompileError, HarnessError
from agent_harness.messages import msg, user_error
from agent_harness.plan import Module, Plan, codec, symbols
from agent_harness.plan.architectures import known_arch
from agent_harness.plan.validate import validate

TIMEOUT = 120
Shape = Mapping[str, int]
_ahead: dict[Path, client.Build] = {}  # by the plan's entry in the cache


@dataclass(frozen=True)
class Precompiled:
    """Stands for a kernel whose file must not run here: its plans, in the order in which they are asked for.

    Each is validated, and its cubins are made again from its PTX.
    """

    name: str
    plans: Iterator[Plan]


def compile(
    kernel: Any,
    shape: Shape | None = None,
    *,
    arch: str | None = None,
    sms: int | None = None,
    knobs: Mapping[str, Any] | None = None,
    timeout: float = TIMEOUT,
) -> Plan:
    """Compile a kernel for one shape. No GPU is needed.

    A `Kernel`, a zoo name or a path is built in a child process, within `timeout` seconds, and cached by
    content. A build function, or what one returns, is your own live object and is built in this process.
    `arch` is by default the one that the code needs, else that of the GPU at hand, else Hopper's. A `build`
    that has a parameter `sms` or `arch` is told the target's.
    """
    if isinstance(kernel, str | Path):
        kernel = load_kernel(kernel)
    arch = known_arch(arch) if arch else choose_arch(None, needed_by(kernel))
    options, arguments = split_knobs(arch, sms, {**getattr(kernel, "knobs", {}), **(knobs or {})})
    with with_advice(kernel, arch):
        return _compile(kernel, shape or {}, arguments, options, timeout)


def _compile(kernel: Any, shape: Shape, arguments: dict[str, Any], options: Options, timeout: float) -> Plan:
    if isinstance(kernel, Precompiled):
        given = next(kernel.plans, None)
        if given is None or given.arch != options.arch:
            problem = msg("{kernel} has no plan for {arch} at {shape}")
            raise HarnessError(problem.format(kernel=kernel.name, arch=options.arch, shape=dict(shape)))
        checked = codec.plan_from_json(codec.plan_to_json(given))
        return _assemble(checked, replace(options, knobs={}))  # a timeline's marks are in it already
    if both := sorted(arguments.keys() & shape.keys()):
        raise user_error("{name} is part of the shape, so it cannot be a knob", name=both[0])
    arguments |= shape
    if not isinstance(kernel, Kernel):
        checked = codec.plan_from_json(codec.plan_to_json(draft(kernel, arguments, options)))
        return _assemble(checked, options)
    entry = _entry(kernel, arguments, options)
    plan, _ = cache.load(entry, kernel.directory) or (None, None)
    if plan:
        return plan
    with progress.step(msg("compiling {kernel}", kernel=kernel.name)):
        built = (
            _begun_ahead(entry, kernel)
            or client.Build(_request(kernel, arguments, options, timeout)).result()
        )
        sys.stderr.write(built.output)  # stdout is for results
        if built.error:
            raise CompileError(built.error)
        plan = _assemble(codec.plan_from_json(built.result), options)
    cache.store(entry, plan, built.footprint)
    return plan


def warm_up(kernel: Any, task: str) -> None:
    """Begin to load the compilers that a kernel file needs, while the caller goes on to import torch."""
    if "torch" not in sys.modules and isinstance(kernel, str | Path | Kernel):
        with suppress(HarnessError):  # whoever loads it in earnest will say so
            client.start(load_kernel(kernel, task.lower()).source)


@contextmanager
def ahead(
    kernel: Kernel, builds: Sequence[tuple[Shape, int]], arch: str, knobs: Mapping[str, Any] | None
) -> Iterator[None]:
    """Begin builds that the block is likely to ask for, each for a shape and a number of SMs."""
    with ExitStack() as stack:
        with suppress(HarnessError):  # `compile` will say so
            for shape, sms in builds:
                options, arguments = split_knobs(arch, sms, {**kernel.knobs, **(knobs or {})})
                arguments |= shape
                if (entry := _entry(kernel, arguments, options)) not in _ahead and not entry.exists():
                    _ahead[entry] = client.Build(_request(kernel, arguments, options, TIMEOUT))
                    stack.callback(_ahead[entry].close)
                    stack.callback(_ahead.pop, entry)
        yield


def _begun_ahead(entry: Path, kernel: Kernel) -> client.Built | None:
    """Unless something that the build met may have changed since."""
    if (build := _ahead.get(entry)) and build.take():
        built = build.result()
        if built.footprint.holds(kernel.directory):
            return built
    return None


def survey(kernel: Kernel, shape: Shape, arch: str, sms: int | None) -> Footprint:
    """What compiling a kernel depends on, even if that fails. It is quicker than compiling."""
    options, arguments = split_knobs(arch, sms, kernel.knobs)
    arguments |= shape
    entry = _entry(kernel, arguments, options)
    if stored := cache.load(entry, kernel.directory):
        return stored[1]
    built = client.Build(replace(_request(kernel, arguments, options, TIMEOUT), kind="survey")).result()
    if not built.error:
        cache.store(entry, None, built.footprint)
    return built.footprint


def unoptimised(plan: Plan, source: str, filename: str, search: Search) -> Plan:
    """The plan of one launch of this CUDA file, with -G. In this process that would change all later code."""
    entry, options = plan.launches[0].kernel, split_knobs(plan.arch, None, {})[0]
    name = symbols.source_name(entry)
    arguments: dict[str, Any] = {"folders": list(map(str, search.folders)), "macros": search.macros}
    arguments["kernel"] = name if "<" in name else entry  # a template must be instantiated again
    request = Request("unoptimised", source, filename, str(Path.cwd()), arguments, options, TIMEOUT)
    if (built := client.Build(request).result()).error:
        raise CompileError(built.error)
    module, sources = codec.from_json(tuple[Module, dict[str, str]], built.result)
    return replace(plan, modules=(module,), sources=sources)


def _request(kernel: Kernel, arguments: dict[str, Any], options: Options, timeout: float) -> Request:
    folder = str(kernel.directory.absolute()) if kernel.directory and kernel.directory.is_dir() else None
    return Request("plan", kernel.source, kernel.filename, folder, arguments, options, timeout)


def _entry(kernel: Kernel, arguments: Mapping[str, Any], options: Options) -> Path:
    try:
        knobs = json.dumps([arguments[name] for name in sorted(arguments)])  # a dict's order may matter
    except TypeError as error:
        problem = msg("sizes and knobs must be plain numbers, text or lists: {cause}", cause=str(error))
        raise HarnessError(problem) from None
    place = kernel.directory and str(kernel.directory.absolute())
    return cache.entry_for(kernel.source, kernel.filename, place, sorted(arguments), knobs, asdict(options))


def _assemble(plan: Plan, options: Options) -> Plan:
    """Make each cubin here, so that the code that a GPU runs is the PTX that the analyser reads."""
    if options.knobs.get("timeline"):
        plan = instrument(plan)
    plan = replace(plan, modules=tuple(assemble(module, plan.arch, plan.sources) for module in plan.modules))
    validate(plan)
    return plan

"""Calling a task's baseline, or another rival, on the judge's tensors."""

import dis
import inspect
import sys
from collections.abc import Iterator, Mapping
from functools import cache, partial
from importlib import metadata
from pathlib import Path
from types import CodeType
from typing import Any

from torch import Tensor

from agent_harness.errors import HarnessError
from agent_harness.messages import msg
from agent_harness.task import Baseline, Shape, Task
from agent_harness.task.baseline import taken_by, takes_any
from agent_harness.task.mistakes import matched


class BoundBaseline:
    """`prepare`, `run` and `finish` are called in turn, for each set of values in `tensors`."""

    def __init__(self, task: Task, baseline: Baseline, tensors: Mapping[str, Tensor], shape: Shape) -> None:
        self.task, self.baseline, self.shape, self.tensors = task, baseline, shape, tensors
        own = baseline is task.baseline
        self._part = "baseline" if own else msg("rival {name}", name=baseline.name)
        self._whose = msg("the baseline") if own else baseline.name
        self._written = task.written(shape)
        self._outputs = {b.name: tensors[b.name] for b in self._written if b.name not in task.updates}
        self._arguments: dict[str, Any] = {}
        self._returned: Any = None
        with task.blame(self._part):
            steps = filter(None, [baseline.prepare, baseline.run, baseline.finish])
            self._fills = not self._outputs or any(takes_any(f) or taken_by(f, self._outputs) for f in steps)

    def prepare(self) -> None:
        self.forget()  # so that a baseline that allocates gets the same memory again
        run, prepare, offered = self.baseline.run, self.baseline.prepare, {**self.shape, **self.tensors}
        self._arguments = taken_by(run, offered)
        inputs = {name: x for name, x in self.tensors.items() if name not in self._outputs}
        if not prepare:
            self._arguments |= self.tensors if takes_any(run) else inputs
            return
        with self.task.blame(self._part):
            prepared = prepare(**taken_by(prepare, offered) | (inputs if takes_any(prepare) else {}))
            if not isinstance(prepared, Mapping):
                why = msg("`prepare` must return a dict of the arguments of `run`, not {given}")
                raise HarnessError(why.format(given=type(prepared).__name__))
        self._arguments |= prepared

    def run(self) -> None:
        with self.task.blame(self._part):
            self._returned = self.baseline.run(**self._arguments)

    def finish(self) -> dict[str, Tensor]:
        returned = self._returned
        if finish := self.baseline.finish:
            with self.task.blame(self._part):
                named = taken_by(finish, {**self.shape, **self.tensors, **self._arguments})
                named.pop(next(iter(inspect.signature(finish).parameters), ""), None)
                returned = finish(returned, **named)
        updated = {name: self.tensors[name] for name in self.task.updates}
        if isinstance(returned, Mapping):
            returned = {**updated, **returned}
        elif self._fills:
            return updated | self._outputs
        return matched(returned, self._written, self._whose, exact_dtype=False)

    def forget(self) -> None:
        self._arguments, self._returned = {}, None


def packages(library: Baseline) -> dict[str, str]:
    """The packages that it reaches, with their versions. torch counts only if `run` reaches no other.

    `prepare` counts because it may build what `run` calls.
    """

    def reached(function: Any) -> set[str]:
        names = {name.partition(".")[0] for name in _modules(function, set())}
        return set(filter(_package, names - sys.stdlib_module_names - {"agent_harness", "torch"}))

    names = (reached(library.run) or {"torch"}) | reached(library.prepare)
    return dict(filter(None, map(_package, sorted(names))))


def _modules(value: Any, seen: set[int]) -> Iterator[str]:
    """What a function of the task's file imports or names, itself or through others of that file."""
    if id(value) in seen:
        return
    seen.add(id(value))
    home = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", None) or ""
    reached = [value.func] if isinstance(value, partial) else []
    if not home.startswith("agent_harness_source_"):
        yield home
    elif code := getattr(function := inspect.unwrap(value), "__code__", None):
        reached, codes = [cell.cell_contents for cell in function.__closure__ or ()], [code]
        for code in codes:
            codes += [inner for inner in code.co_consts if isinstance(inner, CodeType)]
            steps = list(dis.get_instructions(code))
            yield from (step.argval for step in steps if step.opname == "IMPORT_NAME")
            reached += [function.__globals__.get(s.argval) for s in steps if s.opname == "LOAD_GLOBAL"]
    for other in reached:
        yield from _modules(other, seen)


@cache
def _package(module: str) -> tuple[str, str] | None:
    """The distribution that installed a module. `packages_distributions` would take seconds to say."""
    if not (file := getattr(sys.modules.get(module), "__file__", None)):
        return None
    root = Path(file).parents[Path(file).stem == "__init__"]
    listed = f"\n{Path(file).relative_to(root)},"
    for found in metadata.distributions(path=[str(root)]):
        if listed in f"\n{found.read_text('RECORD')}":
            return found.name, found.version
    return module, str(getattr(sys.modules[module], "__version__", "?"))

"""`evaluate`: compile a kernel for a task's shapes, have it judged, and read the verdict."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from agent_harness import progress
from agent_harness.bench import parts
from agent_harness.bench.envelope import digest
from agent_harness.bench.experiment import Experiment, source_hash
from agent_harness.bench.records import Case
from agent_harness.bench.speedup import CONFIDENCE
from agent_harness.bench.suite import SuiteVerdict
from agent_harness.bench.transport import dispatch
from agent_harness.bench.transport.choice import kernel_name, portable_task, settle
from agent_harness.bench.verdict import Verdict
from agent_harness.bench.view import evaluation_card, suite_card
from agent_harness.compiler import Kernel, Plan, compile
from agent_harness.compiler.compiling import survey
from agent_harness.compiler.target import SIMULATED_SMS
from agent_harness.errors import HarnessError
from agent_harness.files import read_text, shipped
from agent_harness.markup import fragment
from agent_harness.messages import msg, user_error
from agent_harness.task import Shape, Task, load_task, shape_text
from agent_harness.terminal import plain

# Each shape is timed for `seconds`, within these numbers of rounds. All of this is part of the key.
PROTOCOL = {"min_rounds": 8, "max_rounds": 100, "seconds": 1.2, "call_seconds": 10}
SUITE_PROTOCOL = {**PROTOCOL, "min_rounds": 4, "seconds": 1.0}  # here they include its checks
_TIMEOUT = 900.0  # a baseline may compile for minutes; a kernel that hangs is stopped after `call_seconds`
_SIMULATED_BYTES = 2**26
_COMPILING = {
    "timed": msg("compiling for the timed shapes"),
    "checked": msg("compiling for the checked shapes"),
    "holdout": msg("compiling for the holdout shapes"),
}


def evaluate(
    task: str | Path | Task,
    kernel: Any = None,
    *,
    remote: str | None = None,
    replay: bool = False,
    large: bool = False,
    suite: bool = False,
    rest: bool = False,
    **options: Any,
) -> Evaluation:
    """Check a kernel's outputs, then time it against the task's baseline. `options` go to `prepare`.

    With no kernel, it takes the zoo's best for the GPU at hand. With `large`, it only checks, at the task's
    `large` shapes, and `options` go to `prepare_large`. With `suite` they go to `prepare_suite`, the result
    is a `Suite`, and `rest` leaves out the shapes that you have recorded.
    """
    task = load_task(task)
    here = dispatch.target(remote, replay, simulated=options.get("device") == "cpu")
    kernel, options = settle(task, kernel, options, here)
    experiment = preparer(large, suite, rest or "seconds" in options)(task, kernel, **options)
    if suite:
        return Suite(dispatch.run_parts(experiment, remote=remote, replay=replay, rest=rest))
    return Evaluation(dispatch.run(experiment, remote=remote, replay=replay))


def preparer(large: bool, suite: bool, needs_suite: bool = False) -> Callable[..., Experiment]:
    if large and suite:
        raise user_error("choose the suite or the large shapes, not both")
    if needs_suite and not suite:
        raise user_error("`seconds` and `rest` are for a suite (--suite)")
    return prepare_large if large else prepare_suite if suite else prepare


def prepare(
    task: str | Path | Task,
    kernel: Any,
    *,
    knobs: Mapping[str, Any] | None = None,
    against: Any = None,
    shapes: Sequence[Shape] | None = None,
    arch: str | None = None,
    sms: int | None = None,
    trial: int = 0,
    device: str = "gpu",
) -> Experiment:
    """The experiment that evaluates `kernel`.

    `against` is a kernel to time it against, in place of the task's baseline. With `shapes`, only those are
    checked and timed. Another `trial` has other holdout shapes and a recording of its own. On the "cpu" the
    simulator checks the task's `simulated` shapes, and nothing is timed.
    """
    task = portable_task(task)
    kernel, settled = settle(task, kernel, {"arch": arch, "against": against})
    arch, against = settled["arch"], settled.get("against")
    sms = SIMULATED_SMS if sms is None and device == "cpu" else sms
    plans: list[Plan] = []
    cases: list[Case] = []

    def add(role: str, sizes: Sequence[Shape]) -> None:
        for shape in progress.each(sizes, _COMPILING[role]):
            size = task.nbytes(shape)
            if device == "cpu" and size > _SIMULATED_BYTES:
                limit = f"{_SIMULATED_BYTES // 2**20} MiB"
                raise user_error(
                    "{shape} is too large to simulate: its buffers exceed {limit}",
                    shape=shape_text(shape),
                    limit=limit,
                )
            cases.append({"shape": dict(shape), "role": role, "plan": len(plans)})
            plans.append(_compile(kernel, shape, role, arch=arch, sms=sms, knobs=knobs))
            if role == "timed" and against is not None:
                cases[-1]["against"] = len(plans)
                plans.append(_compile(against, shape, role, arch=arch, sms=sms))

    if device == "cpu":
        add("checked", task.simulated if shapes is None else shapes)
    elif shapes is not None:
        add("timed", shapes)
    else:
        add("timed", task.timed)
        add("checked", task.checked)
        # Drawn from the kernel's own code: a recording can be found again, yet the shapes do not exist
        # until the kernel is finished, and move when it changes.
        add("holdout", task.holdout_shapes(digest([trial, *(plan.code_hash for plan in plans)])))
    if not cases:
        raise user_error("there is no shape to evaluate: give one, or give the task `simulated` shapes")
    knobs = {**getattr(kernel, "knobs", {}), **(knobs or {})}
    label = {
        "task": task.name,
        "kernel": _name(kernel, knobs),
        "baseline": task.baseline.name if against is None else _name(against, getattr(against, "knobs", {})),
    }
    if shapes is None and against is None and device == "gpu":
        label |= _recipe(task, kernel, {"knobs": knobs, "arch": arch, "sms": sms, "trial": trial})
    params = {"cases": cases, "trial": trial, **PROTOCOL}
    return Experiment("evaluate", params, tuple(plans), task.source, label, _TIMEOUT, device)


def prepare_large(
    task: str | Path | Task, kernel: Any, *, shapes: Sequence[Shape] | None = None, **options: Any
) -> Experiment:
    """The experiment that runs `kernel` once at each of the task's `large` shapes, and compares slices."""
    task = load_task(task)
    if not (shapes := task.large if shapes is None else shapes):
        raise user_error(
            "the task {name} has no `large` shapes: name some in its file, or give one", name=task.name
        )
    checked = prepare(task, kernel, shapes=shapes, **options)
    cases = [{**case, "role": "large"} for case in checked.params["cases"]]
    params = {"cases": cases, "trial": checked.params["trial"], "call_seconds": 60}
    return replace(checked, kind="large", params=params)


def prepare_suite(
    task: str | Path | Task,
    kernel: Any,
    *,
    knobs: Mapping[str, Any] | None = None,
    shapes: Sequence[Shape] | None = None,
    seconds: float = SUITE_PROTOCOL["seconds"],
    arch: str | None = None,
    sms: int | None = None,
    trial: int = 0,
    device: str = "gpu",
) -> Experiment:
    """The experiment that checks `kernel` at each shape of the task's suite, or at `shapes`, and times it
    against the baseline and every rival. Each shape gets about `seconds`, and a recording of its own.
    """
    task = portable_task(task)
    if device != "gpu":
        raise user_error("a suite is timed, so it needs a GPU and cannot be simulated")
    if not (shapes := shapes or list(task.suite.values())):
        why = msg("the task {name} has no `suite`: name one in its file, or give a shape")
        raise HarnessError(why.format(name=task.name))
    shapes = [shape for number, shape in enumerate(shapes) if shape not in shapes[:number]]
    kernel, settled = settle(task, kernel, {"arch": arch})
    timed = prepare(task, kernel, knobs=knobs, shapes=shapes, arch=settled["arch"], sms=sms)
    knobs = {**getattr(kernel, "knobs", {}), **(knobs or {})}
    options = {"knobs": knobs, "arch": settled["arch"], "sms": sms, "trial": trial}
    label = {
        **timed.label,
        "rivals": [rival.name for rival in (task.baseline, *task.rivals)],
        "labels": [
            next((n for n, s in task.suite.items() if s == shape), shape_text(shape)) for shape in shapes
        ],
    }
    if recipe := _recipe(task, kernel, options):
        label |= {**recipe, "sources": _sources(task, kernel.with_knobs(**knobs), shapes[0], options)}
    params = {"cases": timed.params["cases"], "trial": trial, **SUITE_PROTOCOL}
    return parts.hurried(replace(timed, kind="suite", params=params, label=label), seconds)


def _sources(task: Task, kernel: Kernel, shape: Shape, options: Mapping[str, Any]) -> str | None:
    """A hash of the texts that a suite's plans were made from, by which `recorded_suite` knows them."""
    footprint = survey(kernel, shape, options["arch"], options["sms"])
    beside = [
        (f.name, f.state) for f in footprint.facts if f.kind == "content" and not Path(f.name).is_absolute()
    ]
    texts = [source_hash(task.source, ("suite",)), source_hash(kernel.source), sorted(beside)]
    return digest([texts, dict(options)]) if footprint.is_whole else None


def _compile(kernel: Any, shape: Shape, role: str, **options: Any) -> Plan:
    try:
        return compile(kernel, shape, **options)
    except HarnessError as error:
        during = {
            "timed": msg("{error}\n(compiling for the timed shape {shape})"),
            "checked": msg("{error}\n(compiling for the checked shape {shape})"),
            "holdout": msg("{error}\n(compiling for the holdout shape {shape})"),
        }
        error.args = (during[role].format(error=error.args[0], shape=shape_text(shape)),)
        raise


def _name(kernel: Any, knobs: Mapping[str, Any]) -> str:
    name = kernel_name(kernel)
    return f"{name}[{shape_text(dict(sorted(knobs.items())))}]" if knobs else name


def _recipe(task: Task, kernel: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """How `results` can build this experiment again, if the kernel is the text of a file."""
    if not isinstance(kernel, Kernel) or not kernel.directory:
        return {}
    task_path, kernel_path = Path(task.filename).resolve(), kernel.directory / kernel.filename
    if not kernel_path.is_file() or read_text(kernel_path) != kernel.source:
        return {}
    zoo = (shipped("kernels") / task.name).resolve()
    if task_path == zoo / "task.py" and kernel_path.resolve() == (zoo / kernel.filename).resolve():
        return {"options": options, "zoo": [task.name, kernel.name]}
    return {
        "options": options,
        "paths": [task.name if task_path.parent == zoo else str(task_path), str(kernel_path)],
    }


class Evaluation(Verdict):
    """What `evaluate` returns: a verdict, for a terminal, a notebook or a program."""

    @property
    def exit_code(self) -> int:
        return {"passed": 0, "failed": 1, "not measured": 3}[self.verdict]

    def to_json(self) -> dict[str, Any]:
        """The verdict and all of its evidence."""
        result = self.result
        names = "task kernel gpu baseline verdict rule failure speedup ci_low ci_high flags"
        extras = ("conditions", "compared_calls", "usage", "baseline_usage")
        return {
            **{name: getattr(self, name) for name in names.split()},
            "confidence": CONFIDENCE,
            "timings": [
                asdict(timing) | {name: value for name, value in raw.items() if name in extras}
                for timing, raw in zip(self.timings, self.races, strict=True)
            ],
            "checks": [
                {name: value for name, value in check.items() if name not in ("plan", "against")}
                for check in result.data.get("checks", [])
            ],
            **{name: getattr(result, name) for name in ("origin", "message", "date", "machine", "key")},
            "passed_over": result.passed_over.into("en") if result.passed_over else None,
        }

    def __repr__(self) -> str:
        verdict, *rest = self.summary().split("\n")
        return plain("\n".join([f"{self.task}/{self.kernel}: {verdict} [{self.result.provenance()}]", *rest]))

    def _repr_html_(self) -> str:
        return fragment(evaluation_card(self))


class Suite(SuiteVerdict, Evaluation):
    """What `evaluate(..., suite=True)` returns."""

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | {"rivals": self.rows()}

    def _repr_html_(self) -> str:
        return fragment(suite_card(self))

"""Suites from their recordings: one for a page, with little compiling, or all for `results --rivals`."""

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from agent_harness.bench import parts, store
from agent_harness.bench.envelope import digest
from agent_harness.bench.evaluation import Suite, prepare_suite
from agent_harness.bench.experiment import Experiment
from agent_harness.bench.result import Result
from agent_harness.bench.standings import evaluations
from agent_harness.bench.suite import Row
from agent_harness.bench.transport import dispatch, refresh
from agent_harness.bench.transport.choice import settle
from agent_harness.compiler.target import Target
from agent_harness.errors import HarnessError
from agent_harness.files import read_text, write_atomically
from agent_harness.task import Shape, Task, load_task


def recorded_suite(
    task: str | Path | Task, kernel: Any = None, *, suite: Mapping[str, Shape] | None = None, **options: Any
) -> Suite:
    """A suite's recordings, by default of the zoo's best kernel for Hopper. Nothing is measured.

    The first shape is compiled, and must give the code that was recorded. Another is compiled only if it has
    no recording that was made from the same texts. `suite` names other shapes than the task's own, and
    `options` go to `prepare_suite`.
    """
    task = load_task(task)
    kernel, options = settle(task, kernel, options, Target())
    named = suite or task.suite
    shapes = list(named.values())
    first = prepare_suite(task, kernel, shapes=shapes[:1], **options)
    if (shown := os.environ.get("AGENT_HARNESS_SHOWN")) and "zoo" in first.label:
        recipe = [*first.label["zoo"], first.label["options"] | ({"suite": dict(suite)} if suite else {})]
        write_atomically(Path(shown) / f"{digest(recipe)}.suite", json.dumps(recipe).encode())
    known = [result for result in store.in_preference() if result.kind == "suite"]

    def of(experiment: Experiment) -> list[Result]:
        (part,) = parts.split(experiment)
        return [result for result in known if result.key == part.key]

    offered, sources = [of(first)], first.label.get("sources")
    for shape in shapes[1:]:
        alike = [
            r for r in known if sources and (r.label.get("sources"), r.label["shape"]) == (sources, shape)
        ]
        vouched = [r for r in alike if any(r.gpu == other.gpu for other in offered[0])]
        offered.append(offered[0] and (vouched or of(prepare_suite(task, kernel, shapes=[shape], **options))))
    whole = _merged(first, named, offered)
    if whole.verdict == "not measured":
        dispatch.unmeasured.add(first.key)
    return whole


def list_suites(shown: Path) -> None:
    """Compile the suites that pages have replayed, and leave their experiments with the others."""
    for path in {path.name: path for path in sorted(shown.rglob("*.suite"))}.values():
        task, kernel, options = json.loads(read_text(path))
        shapes = list(options.pop("suite", {}).values())
        for part in parts.split(prepare_suite(task, kernel, shapes=shapes, **options)):
            refresh.note(part, path.parent)


def rival_results(task: str | None = None) -> list[Row]:
    """A row for each task, kernel file, GPU, shape and rival, from your recordings and the book's."""
    return [row for suite in latest_suites(task) for row in suite.rows()]


def latest_suites(task: str | None = None) -> list[Suite]:
    """Each kernel's suite on each GPU. To tell which shapes are stale, all are compiled again."""
    found = evaluations.side_by_side(_latest, evaluations.grouped("suite", task))
    return sorted(filter(None, found), key=lambda s: (s.task, str(s.gpu), s.against() or 0))


def _latest(newest_first: list[Result]) -> Suite | None:
    label, keys = newest_first[0].label, {}
    whole = Experiment("suite", label=label)
    shapes = {result.label["name"]: result.label["shape"] for result in reversed(newest_first)}
    with suppress(HarnessError):  # the file is gone, or no longer compiles
        task, kernel = evaluations.files_of(newest_first[0])
        shapes = dict(load_task(task).suite)
        whole = prepare_suite(task, kernel, **label["options"])
        keys = {part.label["name"]: part.key for part in parts.split(whole)}
    recorded = {
        name: [r for r in newest_first if r.label["shape"] == shape] for name, shape in shapes.items()
    }
    current = {name: [r for r in recorded[name] if r.key == keys.get(name)] for name in shapes}
    suite = _merged(whole, shapes, [current[name] or recorded[name] for name in shapes])
    suite.stale = frozenset(name for name in shapes if recorded[name] and not current[name])
    return suite if suite.gpu else None


def _merged(like: Experiment, shapes: Mapping[str, Shape], offered: Sequence[list[Result]]) -> Suite:
    cases = [{"shape": dict(shape)} for shape in shapes.values()]
    whole = replace(like, params={"cases": cases}, label={**like.label, "labels": list(shapes)})
    return Suite(parts.merge(whole, offered))

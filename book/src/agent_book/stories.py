"""The runs that Part III tells of, with their attempts by name."""

from __future__ import annotations

import tomllib
from dataclasses import dataclass
from functools import cached_property

from agent_book.shelf import read_data, recorded_run
from agent_harness import bench
from agent_harness.bench.verdict import Timing
from agent_harness.compiler import Kernel
from agent_harness.errors import HarnessError
from agent_harness.markup import Html, Text, code
from agent_harness.task import shape_text
from agent_harness.workflow.record.attempt import Attempt, Outcome
from agent_harness.workflow.record.state import State
from agent_harness.workflow.run import Run


class Story:
    """A packed run of the book. `story["half tiles"]` and `story[3]` are one attempt."""

    def __init__(self, name: str) -> None:
        self.run = Run(recorded_run(name))
        self.state = self.run.state()
        names = tomllib.loads(read_data("attempts.toml")).get(name, {})
        self._versions = {
            a.id: Version(self.run, a, Text(*names.get(str(a.id), [f"#{a.id}"] * 2)))
            for a in self.state.attempts
        }

    def __getitem__(self, key: str | int) -> Version:
        for version in self._versions.values():
            if key in (version.attempt.id, version.name.en):
                return version
        raise HarnessError(f"this run has no attempt {key!r}")

    def pick(self, *keys: str | int) -> list[Version]:
        return [self[key] for key in keys]

    @property
    def timed(self) -> list[Version]:
        """The attempts whose timings can be compared, in the order in which they were measured."""
        return [self[attempt.id] for attempt in self.state.comparable]

    @property
    def best(self) -> Version:
        return self[self.state.attempt().id]

    def before(self, version: Version) -> State:
        """The run as it stood just before this attempt was submitted."""
        submissions = [place for place, event in enumerate(self.state.events) if event.kind == "attempt"]
        return State(self.state.events[: submissions[version.attempt.id - 1]])

    def rounds(self) -> list[list[Version]]:
        """The attempts in batches: no result came back between two of one batch."""
        batches, results, versions = dict[int, list[Version]](), 0, iter(self._versions.values())
        for event in self.state.events:
            results += event.kind == "result"
            if event.kind == "attempt":
                batches.setdefault(results, []).append(next(versions))
        return list(batches.values())


@dataclass(frozen=True, eq=False)
class Version:
    """An attempt, under the name that the book gives it."""

    run: Run
    attempt: Attempt
    name: Text

    def __format__(self, specification: str) -> str:
        return format(self.name, specification)

    def __str__(self) -> str:
        return str(self.name)

    @property
    def kernel(self) -> Kernel:
        return self.run.kernel(self.attempt.id)

    @property
    def speedup(self) -> float | None:
        return self.attempt.speedup

    @cached_property
    def evaluation(self) -> bench.Evaluation:
        if not self.attempt.outcome:
            raise HarnessError(f"{self} was never measured")
        return bench.Evaluation(self.run.result(self.attempt.outcome))

    @property
    def slowest(self) -> float:
        """Its least speed-up at any timed shape."""
        return min(timing.speedup for timing in self.evaluation.timings)

    @property
    def reviews(self) -> list[Outcome]:
        return [request.outcome for request in self.attempt.asked("review") if request.outcome]

    def at(self, **sizes: int) -> Timing:
        """Its timing at the first shape that has these sizes."""
        return next(t for t in self.evaluation.timings if sizes.items() <= t.shape.items())

    def timeline(self, **sizes: int) -> bench.Profile:
        return self._profile("timeline", sizes)

    def counters(self, **sizes: int) -> bench.Profile:
        return self._profile("counters", sizes)

    def change(self) -> Html:
        """What it changed in its parent."""
        return code(self.run.diff(self.attempt), "diff", start=None)

    def _profile(self, kind: str, sizes: dict[str, int]) -> bench.Profile:
        for request in self.attempt.asked(kind):
            result = request.outcome and self.run.result(request.outcome)
            if result and sizes.items() <= result.label["shape"].items():
                return bench.Profile(result)
        raise HarnessError(f"{self} has no {kind} profile at {shape_text(sizes) or 'any shape'}")

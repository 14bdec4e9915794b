"""Reading a run, which executes nothing of it. `Run` adds the writing."""

import copy
import json
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from typing import Self

from agent_harness import bench
from agent_harness.compiler import Kernel
from agent_harness.compiler.kernel_file import withholding
from agent_harness.errors import HarnessError
from agent_harness.messages import msg, user_error
from agent_harness.task import Task, task_from_source
from agent_harness.workflow import sources, workspace
from agent_harness.workflow.record.attempt import Attempt, Outcome
from agent_harness.workflow.record.findings import Found
from agent_harness.workflow.record.ledger import LEDGER, Ledger
from agent_harness.workflow.record.state import State


class Reader:
    """The run in a folder, or in a packed file."""

    def __init__(self, path: Path) -> None:
        self.path, self.packed = path, path.is_file()
        if not self.packed and not (path / LEDGER).is_file():
            raise user_error("{path} holds no run; start one with `agent-harness run init TASK`", path=path)
        self.ledger = Ledger(path if self.packed else path / LEDGER, packed=self.packed)
        self.trouble = ""  # why the GPU could not be reached, the last time that it was tried
        self._state: State | None = None
        self._archives: dict[Path, Ledger] = {}  # those that have been decompressed

    def state(self) -> State:
        with self.ledger.read() as open_:
            state = self._state
            if not state or len(state.events) != open_.length():
                state = self._state = State(open_.events())
        return state

    def history(self) -> Iterator[State]:
        """The run as it stood after each of its events."""
        events = self.state().events
        return (State(events[:end]) for end in range(1, len(events) + 1))

    def snapshot(self) -> Self:
        """The run as it is now, in memory: quick to read many times over, and no writer has to wait."""
        if self.packed:
            return self
        frozen = copy.copy(self)
        with self.ledger.read() as open_:
            frozen.ledger = Ledger(self.ledger.path, image=open_.image())
        return frozen

    def blindfold(self) -> AbstractContextManager[None]:
        """In this block, the zoo and the knowledge base have no kernel for the task of a blind run."""
        chosen = self.state().settings
        return withholding(chosen["task"] if chosen.get("blind") else None)

    @property
    def task_source(self) -> str:
        """The ledger's copy of the task. No file in the workspace can change the judge."""
        return self.blob(self.state().settings["task_source"]).decode()

    def task_sources(self) -> list[str]:
        """Each text that the task has had, oldest first."""
        return [self.blob(key).decode() for key in self.state().kept("task_source")]

    @property
    def task(self) -> Task:
        """This executes the task's text, so whatever only reads a run does without it."""
        return task_from_source(self.task_source, "task.py")

    def description(self) -> dict[str, str]:
        """The files that tell an agent the task, as the harness last wrote them."""
        chosen, source = self.state().settings, self.task_source
        kept = chosen.get("prompt")
        prompt = self.blob(kept).decode() if kept else workspace.outline(source, chosen)
        return {workspace.PROMPT: prompt, workspace.REFERENCE: source}

    def blob(self, key: str) -> bytes:
        """A file by its hash, from the ledger or else from an archive."""
        for ledger in self._ledgers():
            with ledger.read() as open_:
                if (content := open_.get(key)) is not None:
                    return content
        problem = msg("the file {key} is in neither the ledger nor {folder}")
        raise HarnessError(problem.format(key=key[:12], folder=self.path / "archive"))

    def _ledgers(self) -> Iterator[Ledger]:
        yield self.ledger
        for path in sorted(filter(Path.is_file, self.path.glob("archive/*.xz"))):
            if path not in self._archives:
                self._archives[path] = Ledger(path, packed=True)
            yield self._archives[path]

    def files(self, attempt: Attempt) -> dict[str, bytes]:
        return {name: self.blob(key) for name, key in attempt.files.items()}

    def sources(self, attempt: Attempt) -> dict[str, str]:
        return sources.as_text(self.files(attempt))

    def kernel(self, number: int | None = None) -> Kernel:
        """An attempt (by default the best) as it was submitted, to compile, check or edit."""
        attempt = self.state().attempt(number)
        return sources.restore(attempt.filename, self.files(attempt), attempt.knobs)

    def diff(self, attempt: Attempt) -> str:
        """An attempt's changes from its parent, as a unified diff. Knobs count as a file."""
        parent = self.state().attempt(attempt.parent) if attempt.parent else None
        sides = []
        for side in (parent, attempt):
            texts = self.sources(side) if side else {}
            if side:
                texts[attempt.filename] = texts.pop(side.filename)
                texts["knobs"] = "".join(
                    f"{name} = {value!r}\n" for name, value in sorted(side.knobs.items())
                )
            sides.append(texts)
        return sources.diff(
            sides[0], sides[1], f"#{attempt.parent}" if parent else "nothing", f"#{attempt.id}"
        )

    def findings(self, attempt: Attempt) -> Found:
        """What the CPU found: the analyser's JSON, with its report or the compiler's error as "text"."""
        return json.loads(self.blob(attempt.check.blob)) if attempt.check else {"text": ""}

    def result(self, outcome: Outcome) -> bench.Result:
        """The whole result, for `bench.Evaluation` or `bench.Profile`. It is a replay, so it shows its date.

        `outcome.origin` says whether the run measured it or took a recording.
        """
        result = bench.Result.from_json(json.loads(self.blob(outcome.blob)))
        return replace(result, origin="replayed") if result.gpu else result

    def __repr__(self) -> str:
        return repr(self.state())

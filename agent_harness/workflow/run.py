"""A run: candidates go through the compiler, the analyser and then a GPU, and the ledger keeps each step."""

from __future__ import annotations

import json
import os
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Unpack

from agent_harness import progress
from agent_harness.compiler import Kernel, load_kernel
from agent_harness.compiler.kernel_file import withholding
from agent_harness.errors import HarnessError
from agent_harness.files import read_text
from agent_harness.messages import msg, reported, user_error
from agent_harness.task import Shape, Task, load_task
from agent_harness.workflow import account, archive, calls, custody, gate, queue, settings, sources, workspace
from agent_harness.workflow.reader import Reader
from agent_harness.workflow.record.attempt import Attempt
from agent_harness.workflow.record.events import RequestOptions, Submitted, name_of
from agent_harness.workflow.record.ledger import LEDGER, new_ledger
from agent_harness.workflow.record.state import State
from agent_harness.workflow.transcript import Step, steps

MAX_IDEA = 1000
_KINSHIP = 0.7  # the share of their lines that a variant has in common with the first of its family


class Run(Reader):
    """The run in a folder, or a packed one, which can only be read. With no path, the one that we are in."""

    def __init__(self, path: str | Path | None = None) -> None:
        if not (found := Path(path) if path else custody.enclosing()):
            raise user_error(
                "this folder is in no run: name one with --run, or start one with `run init TASK`"
            )
        found = found.parent if found.name == LEDGER else found
        custody.recover(found)
        super().__init__(found)

    @classmethod
    def create(cls, folder: str | Path, task: str | Path | Task, *, start: Any = None, **options: Any) -> Run:
        """Make a workspace. `start` is copied to kernel.py, and `options` are those of `configure`."""
        folder, task = Path(folder), load_task(task)
        with withholding(task.name if options.get("blind") else None):
            start = start and load_kernel(start, task.name)
        chosen = settings.initial(task, start, **options)
        files = sources.collect(start, task, chosen) if start else {}
        files = {"kernel.py" if name == start.filename else name: held for name, held in files.items()}
        prompt, source = workspace.prompt(task, chosen).encode(), task.source.encode()
        with new_ledger(folder / LEDGER) as new:
            blobs = {"task_source": new.put(source), "prompt": new.put(prompt)}
            new.append("settings", **chosen, task=task.name, **blobs, id=secrets.token_hex(8))
            workspace.create(folder, files | {workspace.PROMPT: prompt, workspace.REFERENCE: source})
            custody.disown(folder)
            settings.remember(folder, options.get("remote"))
        return cls(folder)

    @classmethod
    def ensure(cls, folder: Path, task: Task, **options: Any) -> Run:
        """The run in `folder`, made if need be. One that is there must have this task and these settings."""
        if not folder.is_file() and not (folder / LEDGER).exists():
            return cls.create(folder, task, **options)
        run = cls(folder)
        run.ledger.require_writable()
        old = run.state().settings
        differing = [
            name
            for name, new in settings.changed(task, old, **options).items()
            if new != old.get(name, settings.DEFAULTS.get(name))
        ]
        for name in differing if task.source == run.task_source else ["task"]:
            raise user_error(
                "the run in {folder} differs in its {name}: use `run set`, or another --run",
                folder=folder,
                name=name,
            )
        settings.remember(run.path, options.get("remote"))
        return run

    def configure(self, *, task: str | Path | Task | None = None, **options: Any) -> None:
        """Change the `task`, the `remote` or any of `settings.DEFAULTS`, such as `shapes` or `margin`."""
        self.ledger.require_writable()
        custody.recover(self.path)
        judge, old = load_task(task) if task else self.task, self.state().settings
        changes = settings.changed(judge, old, **options)
        prompt, before = workspace.prompt(judge, {**old, **changes}), self.description()
        written = self.path / workspace.PROMPT
        if "prompt" not in old and written.is_file() and read_text(written) != before[workspace.PROMPT]:
            before[workspace.PROMPT] = workspace.prompt(self.task, old)  # the ledger does not say what it was
        after = {workspace.PROMPT: prompt, workspace.REFERENCE: judge.source}
        files = workspace.revised(self.path, before, after)
        with self.ledger.write() as open_:
            blobs = {"task_source": open_.put(judge.source.encode()), "prompt": open_.put(prompt.encode())}
            open_.append("settings", **changes, task=judge.name, **blobs)
        settings.remember(self.path, options.get("remote"))
        sources.write(self.path, files)

    def submit(
        self,
        kernel: str | Path | Kernel,
        idea: str,
        *,
        family: str | None = None,
        parent: int | None = None,
        knobs: Mapping[str, Any] | None = None,
        author: str | None = None,
        generation: int | None = None,
    ) -> Attempt:
        """Record a candidate, compile and check it, and if it passes measure it, or queue it for a GPU.

        `family` is by default that of the same idea or of much the same code, and else the idea itself.
        `parent` is by default the attempt whose text is nearest; 0 means none.
        """
        self.ledger.require_writable()
        idea, family = one_line(idea), one_line(family or "")
        if not idea or len(idea) + len(family) > MAX_IDEA:
            raise user_error(
                "say what the attempt tries in one sentence, of up to {max_idea} characters",
                max_idea=MAX_IDEA,
            )
        state = self.state()
        with self.blindfold():
            kernel = load_kernel(kernel, state.settings["task"]).with_knobs(**knobs or {})
        with reported("knobs must be plain numbers, text or lists: {error}", TypeError, ValueError):
            plain = json.loads(json.dumps(dict(kernel.knobs), allow_nan=False))
        if parent:
            state.attempt(parent)
        files = sources.collect(kernel, self.task, state.settings)
        if parent is None or not family:
            past, texts = self.snapshot(), sources.as_text(files)
            family = family or past._family(idea, texts)
            parent = past._nearest(texts, plain) if parent is None else parent
        in_turn = state.author(state.open_turn) if state.open_turn else ""
        with self.ledger.write() as open_:
            number = len(self.state().attempts) + 1
            submitted = Submitted(
                idea=idea,
                family=_folded(family),
                parent=parent or None,
                author=author or os.environ.get("AGENT_HARNESS_AUTHOR", in_turn),
                filename=kernel.filename,
                files={name: open_.put(content) for name, content in files.items()},
                knobs=plain,
                generation=generation,
            )
            open_.append("attempt", **submitted)
        calls.made(number)
        archive.show(self, number)
        gate.judge(self, number)
        return self.state().attempt(number)

    def profile(self, number: int | None, kind: str, **options: Unpack[RequestOptions]) -> Attempt:
        """Add a "timeline", "counters" or "sanitizer" profile. `options` are `bench.prepare_profile`'s."""
        self.ledger.require_writable()
        attempt = self.state().attempt(number)
        gate.profile(self, attempt.id, kind, options)
        return self.state().attempt(attempt.id)

    def review(self, number: int | None = None, shapes: Sequence[Shape] = ()) -> Attempt:
        """Judge an attempt (by default the best) again: at all of the task's shapes, and at new hidden ones.

        The seeds are new too, and the task's `large` shapes are run. `shapes` are timed as well. An attempt
        that fails leaves the frontier.
        """
        self.ledger.require_writable()
        state, task = self.state(), self.task
        attempt = state.attempt(number)
        if attempt.verdict != "passed":
            problem = msg("only an attempt that passed can be reviewed; #{id}: {verdict}")
            raise HarnessError(problem.format(id=attempt.id, verdict=name_of(attempt.verdict)))
        if not (task.holdout or task.large or shapes):
            raise user_error(
                "{name} has no `holdout` to draw unseen shapes from: name one (--shape)", name=task.name
            )
        trial = secrets.randbits(48)  # new shapes, and a key that no recording has
        variants: list[RequestOptions] = [{"trial": trial}]
        if extra := settings.complete(task, shapes):
            variants.append({"trial": trial, "shapes": extra})
        if task.large:
            variants.append({"trial": trial, "large": True})
        gate.judge(self, attempt.id, "review", variants)
        return self.state().attempt(attempt.id)

    def resume(self) -> State:
        """Finish what was interrupted, measure what waits, and measure again what is stale or disturbed."""
        self.ledger.require_writable()
        state = self.state()
        queue.drain(self, list(state.waiting))
        for attempt in state.attempts:
            if attempt.verdict == "unfinished":
                archive.show(self, attempt.id)
                gate.judge(self, attempt.id)
        again = [*self.state().stale, *self.state().disturbed]
        for attempt in progress.each(again, msg("measuring attempts again")):
            self.measure_again(attempt.id)
        return self.state()

    def measure_again(self, number: int) -> Attempt:
        """Check and time an attempt on today's terms and GPU."""
        state = self.state()
        trial = len(state.attempt(number).asked("evaluate"))
        gate.judge(self, number, "evaluate", [{**gate.scored(state.settings), "trial": trial}])
        return self.state().attempt(number)

    def bundle(self, path: str | Path | None = None, *, only: str | None = None) -> Path:
        """Write all that waits for a GPU, or `only` one kind, as a bundle that `python3 bundle.zip` runs."""
        return queue.bundle(self, Path(path or workspace.own_output(self.path, "bundle.zip")), only)

    def import_results(self, path: str | Path) -> list[Attempt]:
        """Take in what a bundle wrote, and return the attempts that it answered."""
        return queue.take_in(self, Path(path))

    def account(self, attempt: Attempt, *purposes: str) -> str:
        """What became of an attempt: all that is known, or only the latest request for each of `purposes`."""
        return str(account.account(self, attempt, *purposes))

    def transcript(self) -> list[Step]:
        """Each call to the harness, with its answer and the kernel's changes since the call before."""
        return steps(self.snapshot())

    def archive(self, keep: int = 10) -> list[int]:
        """Compress away all attempts but the frontier, the unfinished and the `keep` latest. Says which."""
        return archive.archive(self, keep)

    def restore(self) -> list[int]:
        """Bring every archived attempt back. Says which."""
        return archive.restore(self)

    def pack(self, path: str | Path, *, reports: bool = True) -> None:
        """Write the whole run, with its archives, as one file. `reports` are the profilers' large files."""
        with progress.step(msg("packing the run")):
            archive.pack(self, Path(path), reports=reports)

    def unpack(self, folder: str | Path) -> Run:
        """Make a workspace around a copy of the run. Nothing in the run is executed."""
        with progress.step(msg("unpacking the run")):
            archive.unpack(self, Path(folder))
        return Run(folder)

    def _family(self, idea: str, texts: Mapping[str, str]) -> str:
        """Code is compared with each family's first attempt, so small steps lead to a new one in the end."""
        attempts, mine = self.state().attempts, sources.skeleton(texts)
        for other in attempts:
            if _folded(idea) in (_folded(other.idea), other.family):
                return other.family
        founders = {other.family: other for other in reversed(attempts)}.values()
        kin = [(sources.likeness(mine, sources.skeleton(self.sources(a))), a.id, a.family) for a in founders]
        likeness, _, family = max(kin, default=(0, 0, idea))
        return family if likeness >= _KINSHIP else idea

    def _nearest(self, texts: Mapping[str, str], knobs: Mapping[str, Any]) -> int | None:
        def nearness(other: Attempt) -> tuple[float, int, int]:
            differing = sum(other.knobs.get(name) != knobs.get(name) for name in {*other.knobs, *knobs})
            return sources.likeness(texts, self.sources(other)), -differing, other.id

        others = (other for other in self.state().attempts if not other.archived)
        return max(map(nearness, others), default=[None])[-1]


def _folded(name: str) -> str:
    return name.casefold().rstrip(".。")


def one_line(text: str) -> str:
    """Without control characters, which a terminal would obey."""
    return " ".join("".join(letter if letter.isprintable() else " " for letter in text).split())

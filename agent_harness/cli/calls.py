"""A command that is made in a run: its ledger keeps the call, and a blind run keeps the zoo from it."""

from __future__ import annotations

import argparse
import contextlib
import os
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from agent_harness.errors import HarnessError
from agent_harness.terminal import intercepted

if TYPE_CHECKING:
    from agent_harness.workflow.run import Run

Listening = Callable[[], contextlib.AbstractContextManager[None]]

# These serve for hours, make a run or frame its turns, or only copy its record out.
_APART = ("serve", "mcp", "run init", "run unpack", "run drive", "run end-turn")
_COPYING = ("run transcript", "run report", "run pack")
_LOOKING = ("run status", "run show")
_AS_IN_MCP = {"run submit": "submit", "run status": "status", "run profile": "profile"}


def in_its_run(argv: Sequence[str], command: Callable[[Listening], int]) -> int:
    """Run `command`, whose answer is what it prints while it listens. Even a mistyped line is a call."""
    scout = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for name in ("--reason", "--run", "--language"):
        scout.add_argument(name, nargs="?")
    given, words = scout.parse_known_args(argv)
    name = " ".join(words[: 2 if words[:1] == ["run"] else 1])
    if name == "check" and given.run:  # there it names a program
        words, given.run = [*words, given.run], None
    run, inside = (None, False) if name in _APART + _COPYING else _run_of(given.run)
    if not run:
        return command(contextlib.nullcontext)
    with run.blindfold():
        if not inside and name in _LOOKING:
            return command(contextlib.nullcontext)
        return _recorded(run, name, argv, words, given.reason or "", inside, command)


def _run_of(named: str | None) -> tuple[Run | None, bool]:
    """The run that a command is about, if it can be added to, and whether we are in it."""
    above = [] if named or os.environ.get("AGENT_HARNESS_RUN") else [Path.cwd(), *Path.cwd().parents]
    if above and not any(os.path.isfile(folder / "ledger.db") for folder in above):
        return None, False  # and nothing of the workflow was imported
    from agent_harness.workflow.custody import enclosing
    from agent_harness.workflow.run import Run

    here = enclosing()
    try:
        run = (
            Run(named) if not (named and os.path.isfile(named) and Path(named).name != "ledger.db") else None
        )
        if not run or run.packed or not run.state():
            return None, False
    except HarnessError:  # a command that needs the run says what is wrong with it
        return None, False
    return run, here is not None and here.resolve() == run.path.resolve()


def _recorded(
    run: Run,
    name: str,
    argv: Sequence[str],
    words: Sequence[str],
    reason: str,
    inside: bool,
    command: Callable[[Listening], int],
) -> int:
    from agent_harness.workflow import calls

    def note(stream: TextIO, text: str) -> None:
        answer.pieces.append(text)
        stream.write(text)

    tool, kernel = _AS_IN_MCP.get(name, name), _kernel_among(words[len(name.split()) :], name, run)
    with calls.recording(
        run, tool, _less_reason(argv), reason=reason, kernel=kernel, in_turn=inside
    ) as answer:
        try:
            answer.status = command(lambda: intercepted(note))
        except SystemExit as end:  # argparse's
            answer.status = end.code if isinstance(end.code, int) else 1
            raise
        except Exception:
            answer.status = 1
            answer.pieces.append(traceback.format_exc())
            raise
        return answer.status


def _less_reason(argv: Sequence[str]) -> list[str]:
    pairs = zip(["", *argv], argv, strict=False)
    return [word for before, word in pairs if "--reason" not in (before, word.partition("=")[0])]


def _kernel_among(words: Sequence[str], name: str, run: Run) -> Path | None:
    """The first file of code on the line that is not the task, which comes before it."""
    from agent_harness.task import zoo_tasks
    from agent_harness.workflow.sources import is_code

    if name not in ("run submit", "check", "inspect", "evaluate", "profile", "tune"):
        return None
    named = [
        word for word in words if is_code(Path(word)) or word.lower() in zoo_tasks() or os.path.isdir(word)
    ]
    if name != "run submit" and len(named) > 1 and Path(named[0]).suffix.lower() not in (".cu", ".ptx"):
        del named[0]
    paths = (folder / word for word in named for folder in (Path(), run.path))
    return next(filter(os.path.isfile, paths), None)

"""During a turn, what an agent must not change has a copy outside the workspace, where no sandbox writes.

After the turn, whatever differs from the copy is moved aside and put back. If the driver is killed first, the
next command that opens the run does that. So between turns the ledger's task and settings are the user's.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import os
import secrets
import shutil
import stat
import sys
import tempfile
import time
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path

from agent_harness.bench.envelope import MAX_BYTES
from agent_harness.errors import HarnessError
from agent_harness.files import write_atomically
from agent_harness.messages import Message, msg, reported, user_error
from agent_harness.workflow.record.ledger import LEDGER, Ledger, Transaction
from agent_harness.workflow.record.state import State
from agent_harness.workflow.settings import REMOTE
from agent_harness.workflow.workspace import PROMPT, REFERENCE, own_path

# These name commands that an agent's program starts with no sandbox and no question, in a later turn.
_CONFIGURATION = (".mcp.json", ".claude", ".codex", ".agents")
_AGENTS_EVENTS = ("attempt", "check", "request", "result", "archive", "call", "answer")
_JOURNALS = [f"{LEDGER}-{ending}" for ending in ("journal", "wal", "shm")]
# From SQLite's file format: the bytes that a reader locks, and the end of a journal that names another file.
_READERS_BYTES = (510, 2**30 + 2)
_NAMES_A_FILE = bytes.fromhex("d9d505f920a163d7")


@dataclass
class Undone:
    """What a turn changed and should not have. `reason` is "settings" or "ledger" if the drive must stop."""

    reason: str | None = None
    names: list[str] = field(default_factory=list)  # in the workspace
    aside: str = ""  # the folder of the workspace that now holds them as they were found

    def told(self) -> Message:
        names = ", ".join(self.names)
        return msg("put back {names}; what the turn left is in {folder}/", names=names, folder=self.aside)


class _SettingsChanged(HarnessError):
    pass


def home(folder: Path) -> Path:
    """Where the copy of this workspace is kept."""
    states = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state").absolute()
    return states / "agent-harness/drives" / hashlib.sha256(bytes(folder.resolve())).hexdigest()[:24]


def is_open(folder: Path) -> bool:
    """Has a turn begun here, and not been accounted for?"""
    return os.path.isdir(home(folder) / "turn")


def enclosing() -> Path | None:
    """The run that $AGENT_HARNESS_RUN names, or else the one that the working folder is in."""
    if given := os.environ.get("AGENT_HARNESS_RUN"):
        return Path(given)
    for depth, folder in enumerate([Path.cwd(), *Path.cwd().parents]):
        if (folder / LEDGER).is_file() or is_open(folder):
            return Path(*[".."] * depth)
    return None


class Custody:
    """The right to drive a run, which one process has at a time. Raises BlockingIOError if another has it."""

    def __init__(self, folder: Path, wait_seconds: float = 0) -> None:
        self.folder, self._home = folder.resolve(), home(folder)
        self._copy = self._home / "turn"
        self._kept = Ledger(self._copy / LEDGER)
        self._watched: int | None = None  # the ledger's file, which outlives its name while it is open
        self._seen: tuple[int, int] | None = None  # its time and size when it was last followed
        with self._reporting():
            self._home.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.lock = os.open(self._home, os.O_RDONLY)
        deadline = time.monotonic() + wait_seconds
        while True:
            try:
                fcntl.flock(self.lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return
            except BlockingIOError:
                if time.monotonic() >= deadline:
                    os.close(self.lock)
                    raise
                time.sleep(0.05)

    def __enter__(self) -> Custody:
        return self

    def __exit__(self, *error: object) -> None:
        with contextlib.suppress(OSError):
            self._home.rmdir()  # unless a copy is left in it
        os.close(self.lock)

    def begin(self) -> None:
        """Take the copy."""
        with self._reporting(), tempfile.TemporaryDirectory(dir=self._home) as scratch:
            draft = Path(scratch) / "turn"
            with Ledger(self.folder / LEDGER).read() as open_:
                write_atomically(draft / LEDGER, open_.image())
            for name in (REMOTE, *_CONFIGURATION, PROMPT, REFERENCE, "archive"):
                _copy(self.folder / name, draft / name)
            draft.rename(self._copy)
            self._watched = os.open(self.folder / LEDGER, os.O_RDONLY)
            now = os.fstat(self._watched)
            self._seen = now.st_mtime_ns, now.st_size

    def follow(self) -> None:
        """Copy what the agent has added so far, so that it survives whatever the agent does next."""
        if self._watched is None:
            return
        now = os.fstat(self._watched)
        if (now.st_mtime_ns, now.st_size) == self._seen or now.st_size > MAX_BYTES:
            return
        with contextlib.suppress(HarnessError, OSError):  # `end` judges; a writer may merely be busy
            fcntl.lockf(self._watched, fcntl.LOCK_SH | fcntl.LOCK_NB, *_READERS_BYTES)
            try:
                if os.path.lexists(self.folder / _JOURNALS[0]):
                    return
                image = os.pread(self._watched, os.fstat(self._watched).st_size, 0)
            finally:
                fcntl.lockf(self._watched, fcntl.LOCK_UN, *_READERS_BYTES)
            self._seen = now.st_mtime_ns, now.st_size
            self._take_in(Ledger(self.folder / LEDGER, image=image))

    def end(self) -> Undone:
        """Put back what differs from the copy, and drop the copy. No process of the turn may be left."""
        self._seen = None
        self.follow()
        if self._watched is not None:
            os.close(self._watched)
            self._watched = None
        undone = Undone()
        with self._reporting():
            if self.folder.is_symlink():
                raise user_error(
                    "{folder} was replaced by a link; its ledger is in {copy}",
                    folder=self.folder,
                    copy=self._copy,
                )
            self.folder.mkdir(exist_ok=True)
            archives = [f"archive/{path.name}" for path in self._copy.glob("archive/*")]
            self._put_back(undone, REMOTE, *_CONFIGURATION, *archives)
            undone.reason = "settings" if REMOTE in undone.names else None
            try:
                self._require_plain_files()
                self._take_in(Ledger(self.folder / LEDGER))
            except _SettingsChanged:
                undone.reason = "settings"
                self._put_back(undone, PROMPT, REFERENCE)
                self._put_back_ledger(undone)
            except HarnessError:
                undone.reason = "ledger"
                self._put_back_ledger(undone)
            with tempfile.TemporaryDirectory(dir=self._home) as scratch:
                self._copy.rename(Path(scratch) / "turn")
        return undone

    def recover(self) -> None:
        """End a turn whose driver was killed."""
        if not is_open(self.folder):
            return
        undone = self.end()
        self.close_turn()
        if undone.names:
            warning = msg("warning: a turn in {folder} was cut short; {undone}")
            print(warning.format(folder=self.folder, undone=undone.told()), file=sys.stderr)

    def close_turn(self) -> None:
        """The turn stays unfinished, but later calls and attempts are not its agent's."""
        with Ledger(self.folder / LEDGER).write() as open_:
            if turn := State(open_.events()).open_turn:
                open_.append("turn ended", turn=turn)

    def _require_plain_files(self) -> None:
        """SQLite would write through a link, wait for ever on a pipe, and delete what a journal names."""
        for path in (self.folder / name for name in (LEDGER, *_JOURNALS)):
            if os.path.lexists(path):
                found = path.lstat()
                plain = stat.S_ISREG(found.st_mode) and found.st_nlink == 1 and os.access(path, os.R_OK)
                if not plain or (path.name != LEDGER and path.read_bytes().endswith(_NAMES_A_FILE)):
                    raise HarnessError(f"{path} is not a plain file")

    def _take_in(self, ledger: Ledger) -> None:
        """Add to the copy what `ledger` has gained. Raises if it has lost anything, or gained a setting."""
        with ledger.read() as found, self._kept.write() as kept:
            if found.schema() != kept.schema():  # a trigger would act on the driver's own writes
                raise HarnessError("the ledger's tables were changed")
            known, events = kept.events(), found.events()
            if events[: len(known)] != known:
                raise HarnessError("the ledger has lost events")
            added = list(takewhile(lambda event: event.kind in _AGENTS_EVENTS, events[len(known) :]))
            try:
                state = State([*known, *added])
                f"{state!r} {json.dumps(state.to_json(), allow_nan=False)}".encode()
                for call in state.calls:  # a transcript must be able to show it
                    f"{call.line()} {call.reason + call.tool} {[state.attempt(n) for n in call.attempts]}"
                for event in added:
                    kept.enter(event)
                self._take_files(found, kept, State(known), state)
            except (LookupError, TypeError, ValueError, AttributeError, AssertionError) as error:
                raise HarnessError(f"the ledger has events that the harness did not write: {error}") from None
        if rest := events[len(known) + len(added) :]:
            raise (_SettingsChanged if rest[0].kind == "settings" else HarnessError)(rest[0].kind)

    def _take_files(self, found: Transaction, kept: Transaction, before: State, after: State) -> None:
        elsewhere = set(before.blobs()) - kept.held()  # in the archives, which have their own copies
        missing = set()
        for key in set(after.blobs()) - elsewhere:
            if (content := found.get(key)) is None:
                missing.add(key)
            else:
                kept.put(content)
        for path in filter(Path.is_file, self.folder.glob("archive/*.xz") if missing else ()):
            with Ledger(path, packed=True).read() as archived:
                for key in missing & archived.held():
                    kept.put(archived.get(key) or b"")
                    missing.remove(key)
        if missing:
            raise HarnessError("the ledger has lost files")
        for key in before.waiting.keys() - after.waiting.keys():
            kept.dequeue(key)
        for key in after.waiting.keys() - before.waiting.keys():
            kept.enqueue(key, found.queued(key) or b"")
        if not all(map(found.queued, after.waiting)):
            raise HarnessError("the ledger has lost experiments")

    def _put_back(self, undone: Undone, *names: str) -> None:
        for name in names:
            if _contents(self.folder / name) != _contents(self._copy / name):
                above = (self.folder / name).parent
                if above.is_symlink() or above.is_file():
                    self._set_aside(undone, above.name)
                self._set_aside(undone, name)
                _copy(self._copy / name, self.folder / name)
                undone.names.append(name)

    def _put_back_ledger(self, undone: Undone) -> None:
        with self._kept.read() as kept:
            image, count = kept.image(), len(State(kept.events()).attempts)
        # Later attempts will take the numbers of those that the copy lacks.
        folders = [] if (self.folder / "attempts").is_symlink() else self.folder.glob("attempts/*")
        later = [
            f"attempts/{path.name}" for path in folders if path.name.isdecimal() and int(path.name) > count
        ]
        for name in (LEDGER, *_JOURNALS, *later):
            self._set_aside(undone, name)
        write_atomically(self.folder / LEDGER, image)
        undone.names.append(LEDGER)

    def _set_aside(self, undone: Undone, name: str) -> None:
        undone.aside = undone.aside or Path(tempfile.mkdtemp(prefix="undone-", dir=self.folder)).name
        if os.path.lexists(path := own_path(self.folder, name)):
            target = self.folder / undone.aside / name.removeprefix(".")  # no agent takes it for its own
            target.parent.mkdir(exist_ok=True)
            path.rename(target)

    def _reporting(self) -> contextlib.AbstractContextManager[None]:
        return reported(
            "cannot keep or put back the run's copy in {home}, under $XDG_STATE_HOME: {error}",
            OSError,
            home=self._home,
        )


def _copy(source: Path, target: Path) -> None:
    if os.path.lexists(source):
        target.parent.mkdir(exist_ok=True)
        if source.is_dir() and not source.is_symlink():
            shutil.copytree(source, target, symlinks=True)
        else:
            shutil.copy2(source, target, follow_symlinks=False)


def _contents(path: Path) -> object:
    """What is at `path`, in a form to compare. No link is followed, and an empty folder is nothing."""
    if path.is_symlink():
        return path.readlink()
    if not os.path.lexists(path):
        return None
    if path.is_dir() and os.access(path, os.R_OK | os.X_OK):
        inside = {child.name: _contents(child) for child in path.iterdir()}
        return {name: held for name, held in inside.items() if held is not None} or None
    if not path.is_file() or not os.access(path, os.R_OK):
        return "unreadable"
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").digest()


def recover(folder: Path) -> None:
    """End a turn whose driver was killed. One that goes on is left alone."""
    if is_open(folder) and folder.is_dir():
        with contextlib.suppress(BlockingIOError), Custody(folder) as custody:
            custody.recover()


def disown(folder: Path) -> None:
    """A new run is being made here. What a killed driver kept of an earlier one stays, under another name."""
    if is_open(folder):
        with reported("`run drive` is at work in {folder}", BlockingIOError, folder=folder), Custody(folder):
            (home(folder) / "turn").rename(home(folder) / f"earlier-{secrets.token_hex(4)}")

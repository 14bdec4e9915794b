"""Telling the user's Python from the libraries', and naming it without a path of this machine."""

import itertools
import linecache
import re
import sysconfig
import traceback
from collections.abc import Iterable
from pathlib import Path

from agent_harness.compiler.diagnosis.mistakes import diagnosis
from agent_harness.compiler.toolkit import explain
from agent_harness.errors import CompileError, HarnessError
from agent_harness.messages import Message, message_in
from agent_harness.plan import Location
from agent_harness.plan.parts import Stack

_LIBRARY = re.compile(
    r"/(tvm|tvm_ffi|triton|tirx_lite|agent_harness/(compiler|plan))/|\.(cc|h|pxi|pyx)$|^<frozen|^$"
)


class Sources:
    """The user's files that a compilation has met, under short names."""

    def __init__(self) -> None:
        self.texts: dict[str, str] = {}
        self._names: dict[str, str] = {}

    def name(self, path: str) -> str:
        if path not in self._names:
            base = "cell.py" if re.search(r"ipykernel_\d+|^<ipython", path) else Path(path).name
            names = (f"{count}-{base}" if count > 1 else base for count in itertools.count(1))
            self._names[path] = next(name for name in names if name not in self.texts)
            self.texts[self._names[path]] = "".join(linecache.getlines(path))
        return self._names[path]

    def users_lines(self, frames: Iterable[Location]) -> Stack:
        """The frames that are the user's, renamed. A function that is wholly a library's keeps its own."""
        frames = list(frames)
        users = [at for at in frames if not _LIBRARY.search(at.file)]
        return tuple(Location(self.name(at.file), at.line) for at in users or frames[:1])

    def error(self, error: BaseException) -> CompileError:
        """Whatever was raised while building a kernel, as one message at the user's innermost line."""
        stdlib = sysconfig.get_path("stdlib")
        frames = [Location(f.filename, f.lineno or 0) for f in traceback.extract_tb(error.__traceback__)]
        frames = [at for at in frames if not at.file.startswith(stdlib) and "-packages/" not in at.file]
        message = f"{type(error).__name__}: {error}".removesuffix(": ")
        if isinstance(error, SyntaxError):
            frames, message = [Location(error.filename or "", error.lineno or 0)], error.msg
        elif found := re.match(r"(?s)error: (.*?)\n --> (.*?):(\d+):\d+\n", str(error)):  # TVMScript's parser
            frames, message = [*frames, Location(found[2], int(found[3]))], found[1]
        frames = [at for at in frames if not _LIBRARY.search(at.file)]
        at = self.users_lines(frames)[-1] if frames else None
        line = linecache.getline(frames[-1].file, frames[-1].line) if frames else ""
        if isinstance(error, HarnessError):
            words: Message | str = message_in(error)
        else:
            words = diagnosis(error, message, line) or brief(message)
        return CompileError(explain(words, at, self.texts))


def brief(message: str) -> str:
    """The start of a compiler's message, without the tables and the IR that TVM draws around it."""
    rows = (" ".join(row.strip("|+- ").split()) for row in message.partition("opcall:")[0].split("\n"))
    lines = [row[:300] for row in rows if row and row != "Variant | Error"]
    return "\n".join([*lines[:8], "..."] if len(lines) > 8 else lines)

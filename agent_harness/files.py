"""Where the harness keeps things, and how it reads and writes them."""

import linecache
import os
import sys
import tempfile
import types
from pathlib import Path

from agent_harness.errors import HarnessError
from agent_harness.messages import msg, user_error

MAX_TEXT_BYTES = 16 * 2**20
_PACKAGE = Path(__file__).resolve().parent
IMPORT_ROOT = _PACKAGE.parent  # for a child process's path: a folder, or the bundle that we run from


def shipped(relative: str) -> Path:
    """A folder of the repository, such as `kernels`, which a wheel carries inside the package."""
    inside = _PACKAGE / "_shipped"
    return (inside if inside.is_dir() else _PACKAGE.parent) / relative


def cache_dir() -> Path:
    """The folder for results that can be computed again. Deleting it loses nothing."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "agent-harness"
    return Path(os.environ.get("AGENT_HARNESS_CACHE") or default)


def data_dir() -> Path:
    """The folder for what a user would not want to lose."""
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share") / "agent-harness"


def read_text(path: Path, errors: str = "strict") -> str:
    """A user's UTF-8 file, without its byte-order mark and with plain newlines."""
    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            why = msg("{path} is larger than the limit of {limit} MiB", path=path, limit=MAX_TEXT_BYTES >> 20)
            raise HarnessError(why)
        return path.read_text(encoding="utf-8-sig", errors=errors)
    except OSError as error:
        raise user_error("cannot read {path}: {cause}", path=path, cause=error.strerror) from None
    except UnicodeDecodeError as error:
        why = msg("{path} is not UTF-8 text (byte {byte}); save it as UTF-8", path=path, byte=error.start)
        raise HarnessError(why) from None


def read_source(path: Path) -> str:
    """C++ or PTX. As for nvcc, a comment may be in any encoding, so bytes that are not UTF-8 are kept."""
    text = read_text(path, errors="surrogateescape")
    if "\0" in text:
        raise user_error("{path} holds a zero byte, as UTF-16 does; save it as UTF-8", path=path)
    return text


def printable_source(source: str) -> str:
    """With U+FFFD for the bytes that `read_source` kept."""
    return source.encode(errors="surrogateescape").decode(errors="replace")


def run_as_module(name: str, source: str, filename: str) -> types.ModuleType:
    """Execute a file's text as a module whose functions `inspect`, TVMScript and Triton can read."""
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)  # no expiry
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__ = filename
    exec(compile(source, filename, "exec", dont_inherit=True), module.__dict__)
    return module


def write_atomically(path: Path, data: bytes, *, private: bool = False) -> None:
    """Replace `path`, so that a reader or a crash finds the old content or the new, never a part.

    A link at `path` is replaced, not followed. Only its owner can ever read a `private` file.
    """
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".writing-") as scratch:
            draft = Path(scratch) / path.name
            with draft.open("wb") as stream:
                stream.write(data)
                stream.flush()
                os.fsync(stream.fileno())
            if private:
                draft.chmod(0o600)
            draft.replace(path)
    except OSError as error:
        raise user_error("cannot write {path}: {cause}", path=path, cause=error.strerror) from None

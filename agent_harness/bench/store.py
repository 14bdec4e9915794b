"""Recordings: one small file for each experiment and GPU, found by the experiment's key."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from agent_harness.bench.envelope import NewerFormat, read_bytes, seal, unseal
from agent_harness.bench.result import Result
from agent_harness.errors import HarnessError
from agent_harness.files import data_dir, shipped, write_atomically
from agent_harness.messages import msg, user_error

_KEY_DIGITS = 16
_BOOK_GPU = "NVIDIA H200"  # the chapters' sentences explain its results
# The folders of an absolute path: of a whole text that names a Python file, in quotes, or with no spaces.
# In code, `/*` and `//` begin comments.
_FOLDERS = re.compile(
    r"""\A/[^\n]*/(?=[^/\s]*\.py\Z)
    | (?<=['"`]) /(?![*/\s]) [^'"`\n]*/
    | (?: (?<![^\s=(\[{,：（，]) | (?<=(?<!\S)-[A-Za-z]) ) /(?!\*) (?:[^\s/]+/)+""",
    re.VERBOSE,
)


def book_folder() -> Path:
    """The recordings that come with the book and the wheel."""
    return shipped("book/recordings")


def user_folder() -> Path:
    """Where your own results go. Unlike a cache, they cost GPU time to get again."""
    return Path(os.environ.get("AGENT_HARNESS_RECORDINGS") or data_dir() / "recordings")


def save(result: Result, folder: Path | str | None = None) -> Path:
    """Keep a result in `folder`, unless a newer one of that GPU is there.

    By default it goes to your own recordings, which alone keep its large `files` and its paths.
    """
    if not result.recordable:
        raise user_error(
            "{title} cannot be recorded: {reason}", title=result.title, reason=result.reason or result.whence
        )
    name = f"{_slug(result.title)}-{_slug(result.key[:_KEY_DIGITS])}.json"
    path = Path(folder or user_folder()) / _slug(str(result.gpu)) / name
    if folder:
        kept = replace(result, label=without_paths(result.label), files={}, origin="replayed")
    else:
        kept = replace(result, label=_whole_label(result), origin="replayed")
    if _date_of(path) <= result.date:
        write_atomically(path, seal("recording", kept.to_json()))
    return path


def without_paths(value: Any) -> Any:
    """A JSON value with each absolute path in its texts cut to `.../name`, for what leaves this machine."""
    if isinstance(value, str):
        return _FOLDERS.sub(".../", value)
    if isinstance(value, Mapping):
        return {name: without_paths(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(without_paths, value))
    return value


def keep_label(key: str, label: Mapping[str, Any]) -> None:
    """Note a label whose paths are left out of a bundle, so that `save` can put them back."""
    with suppress(HarnessError):  # without it, `results` only calls the recording stale
        write_atomically(_label_path(key), seal("label", label))


def _whole_label(result: Result) -> Mapping[str, Any]:
    with suppress(HarnessError):
        label: Mapping[str, Any] = unseal("label", read_bytes(_label_path(result.key)), "a label")
        if without_paths(label) == result.label:
            return label
    return result.label


def _label_path(key: str) -> Path:
    return user_folder() / ".labels" / _slug(key)


def recordings(key: str | None = None, folder: Path | str | None = None) -> list[Result]:
    """The recordings of one key or of all, newest first: those in `folder`, or else yours and the book's."""
    folders = [Path(folder)] if folder else dict.fromkeys([user_folder(), book_folder()])
    found = [read(path) for place in folders for path in paths(place, key)]
    return sorted((r for r in found if key in (None, r.key)), key=lambda result: result.date, reverse=True)


def in_preference(key: str | None = None) -> list[Result]:
    """Your recordings, newest first, and then the book's, with those of the book's own GPU first."""
    ours = sorted(recordings(key, book_folder()), key=lambda result: result.gpu != _BOOK_GPU)
    return [*recordings(key, user_folder()), *ours]


def preferred(key: str) -> Result | None:
    """The recording to replay."""
    return next(iter(in_preference(key)), None)


def beside(result: Result) -> list[Result]:
    """The newest recording of the same experiment on each other GPU."""
    newest = {str(other.gpu): other for other in reversed(recordings(result.key))}
    return [other for gpu, other in sorted(newest.items()) if gpu != result.gpu]


def paths(folder: Path, key: str | None = None) -> list[Path]:
    return sorted(folder.glob(f"*/*-{key[:_KEY_DIGITS] if key else '[0-9a-f]' * _KEY_DIGITS}.json"))


def read(path: Path) -> Result:
    try:
        content = unseal("recording", read_bytes(path), msg("the recording {path}", path=path))
        return replace(Result.from_json(content), find_others=beside)
    except NewerFormat:
        raise
    except HarnessError as error:
        raise user_error("{error}; delete it, or record it again", error=error) from None


def _date_of(path: Path) -> str:
    try:
        return read(path).date
    except NewerFormat:
        raise
    except HarnessError:
        return ""  # absent or damaged: recording again is the repair


def _slug(text: str) -> str:
    return re.sub(r"\W+", "-", text.lower(), flags=re.ASCII).strip("-")[:80] or "unnamed"

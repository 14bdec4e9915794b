"""Entries: Markdown files with a YAML header, from this package and from your own folder."""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml

from agent_harness.compiler.kernel_file import is_withheld
from agent_harness.errors import HarnessError
from agent_harness.files import data_dir, read_text, shipped
from agent_harness.knowledge.targets import EVERY, labels
from agent_harness.messages import joined, language, msg, reported, user_error

FORMAT_VERSION = 1
HOME = Path(__file__).resolve().parent
LINK = r"\[([\w/-]+)\]\([\w./-]+\.md\)"  # to another entry, whose id is its text
_MAX_HEADER = 10_000
_TEXTS = ("title", "zh", "names", "asks", "shapes", "retired")
_LISTS = ("arch", "sources", "kernels", "mechanisms")
_TABLES = ("launch", "knobs")


@dataclass(frozen=True)
class Entry:
    """A note, a "reference" entry, a kernel, a planted fault, or an indexed "manual" or "code" passage."""

    id: str
    kind: str
    title: str
    text: str = field(repr=False)
    source: str  # where to check it: a note's first citation, or else a file
    arch: Sequence[str] = EVERY
    zh: str = ""  # the gist in Chinese
    names: str = ""  # what else people call it: instructions, library functions, error messages
    asks: str = ""  # questions that it answers, as someone who lacks the terms would put them
    sources: Sequence[str] = ()
    kernels: Sequence[str] = ()  # the entries that show a note at work
    mechanisms: Sequence[str] = ()  # the notes that a kernel puts to use
    shapes: str = ""
    retired: str = ""  # why it no longer holds
    launch: Mapping[str, int] = field(default_factory=dict)  # how to run a note's example
    knobs: Mapping[str, Any] = field(default_factory=dict)
    path: Path | None = None  # a kernel's file

    @property
    def code(self) -> str:
        """A kernel's source, or an example."""
        return read_text(self.path) if self.path else "".join(self.listings)

    @property
    def listings(self) -> list[str]:
        """A note's CUDA; or a reference's kernel file, and then the values that it is checked against."""
        syntax = {"note": "cuda", "reference": "python"}.get(self.kind)
        return re.findall(rf"(?ms)^```{syntax}\n(.*?)^```", self.text) if syntax else []

    @property
    def heading(self) -> str:
        """The title in the reader's language, if the entry has it."""
        return (language() == "zh" and self.zh.partition("。")[0]) or self.title

    def with_kernels(self, known: Mapping[str, Entry]) -> list[Entry]:
        """This entry, and the kernels that it cites."""
        return [self, *(known[name] for name in self.kernels if name in known)]


def user_folder() -> Path:
    """Your own notes, your promoted kernels and the index of your manuals."""
    return Path(os.environ.get("AGENT_HARNESS_KNOWLEDGE") or data_dir() / "knowledge").absolute()


def entries() -> dict[str, Entry]:
    """Every note, reference and kernel by id. One of yours replaces a shipped one of the same id."""
    found = [_note(path) for root in (HOME, user_folder()) for path in _markdown(root / "notes", "*")]
    for path in [*_markdown(HOME / "launch", "*"), *_markdown(HOME / "tirx", "*")]:
        fields = _read(path)
        found.append(
            Entry(f"{path.parent.name}/{path.stem}", "reference", source=fields["sources"][0], **fields)
        )
    for path in _markdown(HOME / "zoo", "*/*"):
        task = path.parent.name
        kind, suffix = ("fault", ".cu") if task == "faults" else ("kernel", ".py")
        source = f"kernels/{task}/{path.stem}{suffix}"
        found.append(Entry(f"{task}/{path.stem}", kind, source=source, path=shipped(source), **_read(path)))
    for path in _markdown(user_folder() / "kernels", "*/[!.]*/entry.*"):
        name, code = f"{path.parent.parent.name}/{path.parent.name}", path.with_name("kernel.py")
        found.append(Entry(name, "kernel", source=str(code), path=code, **_read(path)))
    found = [entry for entry in found if not (entry.path and is_withheld(entry.id.partition("/")[0]))]
    return {entry.id: entry for entry in found if entry.path is None or entry.path.is_file()}


def find(id: str, known: Mapping[str, Entry]) -> Entry:
    """An entry by its id, in any letter case; a kernel also by its name alone, if that is unambiguous."""

    def bare(name: str) -> str:
        return re.sub(r"^kernels/|\.(md|py|cu)$", "", name.strip().lower()).replace("_", "-")

    same = [name for name in known if bare(name) == bare(id)]
    ends = [name for name in known if bare(name).endswith(f"/{bare(id)}")]
    if len(found := [id] if id in known else same or ends) == 1:
        return known[found[0]]
    near = found or difflib.get_close_matches(bare(id)[:100], known, 3)
    if near:
        either = joined(near, msg(" or "))
        raise user_error("no entry {id!r}; did you mean {near}?", id=id[:100], near=either)
    raise user_error("no entry {id!r}; `agent-harness search` finds ids", id=id[:100])


def _markdown(folder: Path, pattern: str) -> list[Path]:
    return sorted(p for p in folder.glob(pattern) if p.suffix.lower() == ".md" and p.name[0] != ".")


def _note(path: Path) -> Entry:
    fields = _read(path)
    return Entry(path.stem.lower(), "note", source=(fields.get("sources") or [str(path)])[0], **fields)


def _read(path: Path) -> dict[str, Any]:
    """The fields of an entry. A file with no header is all text, titled by its first heading."""
    text, header = read_text(path).lstrip(), {}
    if parts := re.match(r"(?s)---[ \t]*\n(.*?)(?<=\n)---[ \t]*(?:\n|\Z)(.*)", text):
        header, text = dict(_header(parts[1], path)), parts[2]
    if (version := header.pop("format", FORMAT_VERSION)) != FORMAT_VERSION:
        raise user_error(
            "{path} has format {version!r}, not {ours}: upgrade agent-harness",
            path=path,
            version=version,
            ours=FORMAT_VERSION,
        )
    heading = re.search(r"(?m)^# +(.+)", text)
    fields: dict[str, Any] = {"title": heading[1] if heading else path.stem, "text": text.strip()}
    for name, value in header.items():
        items = value if isinstance(value, list) else [value]
        if name in _TABLES and isinstance(value, dict):
            fields[name] = value
        elif name in _TEXTS + _LISTS and all(isinstance(item, str | int | float) for item in items):
            fields[name] = tuple(map(str, items)) if name in _LISTS else ", ".join(map(str, items))
        elif name == "status":
            raise user_error(
                "{path}: a status comes from evidence, and cannot be written in the header", path=path
            )
        elif name in _TABLES and value is not None:
            raise user_error("{path}: {name} must be a mapping", path=path, name=name)
        elif name in _TEXTS + _LISTS and value is not None:
            raise user_error("{path}: {name} must be text", path=path, name=name)
    with reported("{path}: {error}", HarnessError, path=path):
        named = [label for name in fields.get("arch", ()) for label in labels(name)]
        return fields | {"arch": tuple(dict.fromkeys(named)) or EVERY}


@lru_cache(maxsize=1024)
def _header(text: str, path: Path) -> Mapping[str, Any]:
    if len(text) > _MAX_HEADER:
        raise user_error(
            "{path}: the header is longer than the limit of {max_header:,} characters",
            path=path,
            max_header=_MAX_HEADER,
        )
    try:
        header = yaml.load(text, yaml.CSafeLoader) or {}
    except (yaml.YAMLError, ValueError) as error:
        raise user_error(
            "{path}: the header is not YAML: {error}", path=path, error=" ".join(str(error).split())
        ) from None
    if not isinstance(header, dict):
        raise user_error("{path}: the header must be lines of `name: value`", path=path)
    return {str(name).lower(): value for name, value in header.items()}

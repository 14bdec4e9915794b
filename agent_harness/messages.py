"""What the harness says: a message is a gettext id with arguments, and gets its words only when it is shown.

`msg("cannot read {path}", path=path)` prints in the reader's language, and is in both on a page. The Chinese
is in `locale/zh/`, whose catalogues `make translations` keeps in step with `msg` and its kin.
"""

from __future__ import annotations

import gettext
import io
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cache
from importlib.resources import files
from importlib.util import find_spec
from typing import Any

from agent_harness.errors import CompileError, HarnessError

LANGUAGES = ("en", "zh")
_VARIABLES = ("LANGUAGE", "LC_ALL", "LC_MESSAGES", "LANG")  # gettext's, in its order
_chosen: str | None = None
_for_now: ContextVar[str | None] = ContextVar("language", default=None)


@dataclass(frozen=True)
class Message:
    """`id` is the English, with `{name}` fields. An argument may be a message itself."""

    id: str
    arguments: Mapping[str, Any] = field(default_factory=dict, hash=False)
    plural: str = ""  # the English when the argument `n` is not 1

    def format(self, **arguments: Any) -> Message:
        """With more of its fields filled."""
        return replace(self, arguments={**self.arguments, **arguments})

    def template(self, language: str) -> str:
        english = self.plural if self.plural and self.arguments["n"] != 1 else self.id
        for catalogue in map(_read, _catalogues(language) if self.id else ()):
            if self.plural:
                words = catalogue.ngettext(self.id, self.plural, self.arguments["n"])
            else:
                words = catalogue.gettext(self.id)
            if words != english:
                return words
        return english

    def into(self, language: str) -> str:
        own = {k: v.into(language) if isinstance(v, Message) else v for k, v in self.arguments.items()}
        with speaking(language):  # an argument may be an error, which words itself
            return self.template(language).format_map(own)

    def __str__(self) -> str:
        return self.into(language())

    def __format__(self, specification: str) -> str:
        return format(str(self), specification)

    def __bool__(self) -> bool:
        return bool(self.id)


def msg(english: str, /, **arguments: Any) -> Message:
    """`english` is a literal, so that it can be extracted. What varies goes in `arguments`."""
    return Message(english, arguments)


def user_error(english: str, /, **arguments: Any) -> HarnessError:
    """The error that says this message."""
    return HarnessError(Message(english, arguments))


def compile_error(english: str, /, **arguments: Any) -> CompileError:
    return CompileError(Message(english, arguments))


@contextmanager
def reported(english: str, /, *kinds: type[Exception], **arguments: Any) -> Iterator[None]:
    """Turn these `kinds` of exception into a `user_error`, which may quote the `error` or its `reason`."""
    try:
        yield
    except kinds as error:
        told = {"error": error, "reason": getattr(error, "strerror", None) or error}
        raise HarnessError(Message(english, told | arguments)) from None


def counted(one: str, many: str, n: int, /, **arguments: Any) -> Message:
    """Such as `counted("{n} launch", "{n} launches", 3)`."""
    return Message(one, {"n": n, **arguments}, many)


_COMMA = msg(", ")


def joined(parts: Iterable[Any], separator: Message | str = _COMMA) -> Message:
    """One message of several, or of plain values. Those that are empty or `None` are left out."""
    kept = {f"p{number}": part for number, part in enumerate(parts) if part not in (None, "", Message(""))}
    fields = "{separator}".join(f"{{{name}}}" for name in kept)
    return Message(fields, {"separator": separator, **kept} if kept else {})


def verbatim(text: str) -> Message:
    """Text that has no translation, such as a tool's."""
    return Message("{text}", {"text": text}) if text else Message("")


def message_in(error: Exception) -> Message:
    """What it says, still without a language if it was given none."""
    return error.args[0] if error.args and isinstance(error.args[0], Message) else verbatim(str(error))


def sentences(*parts: Message | str | None) -> Message:
    """One after another. Their Chinese has no space between them."""
    kept = [part for part in parts if part]
    if len(kept) < 2:
        return joined(kept)
    half = len(kept) // 2
    return msg("{first} {second}", first=sentences(*kept[:half]), second=sentences(*kept[half:]))


def use_language(language: str | None) -> None:
    """Speak `"en"` or `"zh"` from now on. With `None`, text follows the locale, and HTML its page."""
    global _chosen
    if language not in (*LANGUAGES, None):
        raise HarnessError(msg("unknown language {name!r}; choose 'en' or 'zh'", name=language))
    _chosen = language


def chosen_language() -> str | None:
    return _chosen


@contextmanager
def speaking(language: str) -> Iterator[None]:
    """The language of this thread's text in this block. What is stored is worded in `speaking("en")`."""
    token = _for_now.set(language)
    try:
        yield
    finally:
        _for_now.reset(token)


def in_english(words: object) -> str:
    """A message or an error, as it is stored."""
    with speaking("en"):
        return str(words)


def language() -> str:
    """The language of text: the chosen one, else the first that we speak of those that the locale lists."""
    listed = next(filter(None, map(os.environ.get, _VARIABLES)), "").lower().split(":")
    return _for_now.get() or _chosen or next((name[:2] for name in listed if name[:2] in LANGUAGES), "en")


@cache
def _catalogues(language: str) -> list[str]:
    """Each is read only if those before it lack a message. The command's is first, to keep --help quick."""
    folder = f"locale/{language}"
    if not (files(__package__) / folder).is_dir() or not find_spec("babel"):  # English, or a bare GPU host
        return []
    names = [path.name for path in (files(__package__) / folder).iterdir() if path.name.endswith(".po")]
    return [f"{folder}/{name}" for name in sorted(names, key=lambda name: (name != "cli.po", name))]


@cache
def _read(catalogue: str) -> gettext.GNUTranslations:
    from babel.messages.mofile import write_mo
    from babel.messages.pofile import read_po

    compiled = io.BytesIO()
    write_mo(compiled, read_po(io.StringIO((files(__package__) / catalogue).read_text(encoding="utf-8-sig"))))
    return gettext.GNUTranslations(io.BytesIO(compiled.getvalue()))

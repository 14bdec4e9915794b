"""The words of results. They are stored in English, with the id and arguments that give other languages."""

import re
from contextlib import suppress
from typing import Any, TypedDict

from agent_harness.messages import Message, language, message_in, msg, verbatim

_WORDS = [
    *(msg("passed"), msg("failed"), msg("not measured")),
    *(msg("ok"), msg("error"), msg("crashed"), msg("hung")),
    *(msg("wrong value"), msg("not written"), msg("input changed"), msg("out of bounds")),
    *(msg("below the roofline"), msg("invalid plan"), msg("launch failed")),
    *(msg("shared GPU"), msg("other processes"), msg("throttled"), msg("unwatched")),
    *(msg("CPU time"), msg("inexact baseline"), msg("inexact rival"), msg("absent rival")),
    *(msg("refused"), msg("not installed")),
    *(msg("power cap"), msg("hardware slowdown"), msg("heat"), msg("power brake")),
    *(msg("compute"), msg("memory")),
]
# A stored id comes from a file, so its fields may name no attribute and ask for no width.
_PLAIN_ID = re.compile(r"(?:[^{}]|\{\w+(?:!r)?(?::[+,]?(?:\.\d)?[fg%]?)?\})*")


class Wording(TypedDict):
    """A `Message` as JSON."""

    id: str
    plural: str
    arguments: dict[str, Any]


def word(name: str) -> Message:
    """A verdict, a status, a rule, a flag or a cause of throttling."""
    return next((known for known in _WORDS if known.id == name), verbatim(name))


def said(message: Message, wanted: str | None) -> str:
    """In the `wanted` language, by default the reader's."""
    return message.into(wanted or language())


def during(reason: Message, stage: Message | None) -> Message:
    """With what the experiment was doing, if it had said."""
    if not stage:
        return reason
    if reason.into("en").endswith("."):
        return msg("{reason} This was while {stage}.", reason=reason, stage=stage)
    return msg("{reason}, while {stage}", reason=reason, stage=stage)


def stored(message: Message) -> Wording:
    def plain(value: Any) -> Any:
        if isinstance(value, Exception):
            value = message_in(value)
        if isinstance(value, Message):
            return stored(value)
        return value if isinstance(value, int | float) else str(value)

    arguments = {name: plain(value) for name, value in message.arguments.items()}
    return {"id": message.id, "plural": message.plural, "arguments": arguments}


def restored(english: str, wording: Wording | None) -> Message:
    """The message that was stored. If there is none, or it does not say `english`, that text as it is."""
    with suppress(LookupError, TypeError, ValueError, AttributeError, RecursionError):
        if wording and (message := _message(wording)).into("en") == english:
            return message
    return verbatim(english)


def _message(wording: Any) -> Message:
    if not (_PLAIN_ID.fullmatch(wording["id"]) and _PLAIN_ID.fullmatch(wording["plural"])):
        raise ValueError("not the id of a message")
    arguments = {k: _message(v) if isinstance(v, dict) else v for k, v in wording["arguments"].items()}
    return Message(wording["id"], arguments, wording["plural"])

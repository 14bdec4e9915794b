"""What came of an experiment, and where and when."""

from __future__ import annotations

import base64
import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from datetime import UTC, datetime
from pprint import pformat
from typing import TYPE_CHECKING, Any

from agent_harness.bench.experiment import Experiment, title
from agent_harness.bench.records import Machine
from agent_harness.bench.wording import Wording, restored, said, stored, word
from agent_harness.errors import HarnessError
from agent_harness.messages import Message, msg, reported, verbatim
from agent_harness.terminal import plain, without_tokens

if TYPE_CHECKING:
    from agent_harness.markup import Html

_DATA_LINES = 20  # more than this is for a figure, or for `result.data`


class HostLacks(HarnessError):
    """The GPU's host has not the memory, the tool or the permission. Another could run the experiment."""


@dataclass(frozen=True, repr=False)
class Result:
    """`status` is "ok" if the experiment ran to its end, whatever it found; "crashed" or "hung" if the kernel
    stopped it; "error" if something else did; or "not measured".

    `origin` is "live", "replayed" (from a recording), "simulated" (on a CPU) or "missing".
    """

    key: str
    kind: str
    label: Mapping[str, Any]
    status: str
    message: str = ""  # in English
    data: Any = field(default_factory=dict)  # `records` has its form for each kind
    files: Mapping[str, bytes] = field(default_factory=dict)  # large by-products, such as ncu's report
    machine: Machine = field(default_factory=lambda: Machine())
    date: str = ""
    seconds: float = 0.0
    origin: str = "live"
    wording: Wording | None = None  # of `message`
    passed_over: Message | None = field(default=None, compare=False)  # why a GPU at hand did not measure it
    # A notebook shows the same experiment on other GPUs, which only the store can find.
    find_others: Callable[[Result], list[Result]] | None = field(default=None, compare=False)

    @classmethod
    def of(cls, experiment: Experiment, status: str, message: Message | str = "", **rest: Any) -> Result:
        """A result of `experiment`, dated now."""
        now = datetime.now(UTC).isoformat(timespec="milliseconds")
        english, wording = str(message), None
        if isinstance(message, Message):
            english = without_tokens(message.into("en"))
            # Not if it adds nothing, or holds a secret that the text has lost.
            if restored(english, stored(message)) != verbatim(english):
                wording = stored(message)
        key, kind, label = experiment.key, experiment.kind, experiment.label
        return cls(key, kind, label, status, english, date=now, wording=wording, **rest)

    @property
    def ok(self) -> bool:
        return self.status == "ok"

    @property
    def gpu(self) -> str | None:
        return self.machine.get("gpu")

    @property
    def title(self) -> str:
        return title(self.kind, self.label)

    @property
    def recordable(self) -> bool:
        """Does it tell what the code does on a real GPU?"""
        return self.status in ("ok", "crashed", "hung") and bool(self.gpu)

    @property
    def host_lacks(self) -> bool:
        """Is it an error that `HostLacks` describes?"""
        return self.status == "error" and bool(self.data.get("host_lacks"))

    @property
    def reason(self) -> Message:
        """`message`, for any language."""
        return restored(self.message, self.wording)

    @property
    def outcome(self) -> Message:
        if not self.message:
            return word(self.status)
        return msg("{name}: {detail}", name=word(self.status), detail=self.reason)

    @property
    def whence(self) -> Message:
        if self.origin == "replayed":
            recorded = msg("recorded on {gpu}, {day}", gpu=self.gpu, day=self.date[:10])
            if not self.passed_over:
                return recorded
            return msg("{recorded}; replayed because {reason}", recorded=recorded, reason=self.passed_over)
        if self.origin == "simulated":
            return msg("simulated on a CPU, not timed")
        return msg("measured on {gpu}", gpu=self.gpu) if self.gpu else word("not measured")

    def provenance(self, language: str | None = None) -> str:
        return said(self.whence, language)

    def to_json(self) -> dict[str, Any]:
        found = {f.name: getattr(self, f.name) for f in fields(self) if f.compare}
        if not self.wording:
            del found["wording"]
        return found | {"files": {name: base64.b64encode(data).decode() for name, data in self.files.items()}}

    @classmethod
    def from_json(cls, value: Mapping[str, Any]) -> Result:
        with reported("this is not a result: {error}", LookupError, TypeError, ValueError, AttributeError):
            files = {name: base64.b64decode(text) for name, text in value["files"].items()}
            return cls(**{**value, "files": files})

    def __repr__(self) -> str:
        return plain(f"<{self.title} ({self.whence}): {self.outcome}>")

    def _repr_html_(self) -> str:
        from agent_harness.markup import fragment, tag

        others = self.find_others(self) if self.find_others else []
        outcomes = [_outcome_html(self), *([provenance(other), _outcome_html(other)] for other in others)]
        return fragment(tag("div", provenance(self), tag("strong", self.title), outcomes, class_="ah-card"))


def provenance(result: Result) -> Html:
    """The first line of what shows a result: live, replayed (with its GPU and date), simulated or missing."""
    from agent_harness.markup import badge, tag

    live = msg("measured just now on {gpu}", gpu=result.gpu) if result.gpu else result.outcome
    label, detail = {
        "live": (badge(msg("live"), "accent"), live),
        "replayed": (badge(msg("replayed")), result.whence),
        "simulated": (badge(msg("simulated")), msg("on a CPU, so not timed")),
        "missing": (
            badge(word("not measured"), "warn"),
            result.reason if result.passed_over else msg("no GPU ran this code, and it has no recording"),
        ),
    }[result.origin]
    return tag("p", label, " ", detail, class_="ah-note")


def origins(results: Iterable[Result]) -> list[Html]:
    """The `provenance` of those that a GPU made: once for each GPU, live or replayed, at its latest."""
    by_date = sorted((result for result in results if result.gpu), key=lambda result: result.date)
    return [provenance(result) for result in {(r.gpu, r.origin): r for r in by_date}.values()]


def _outcome_html(result: Result) -> Html:
    from agent_harness.markup import badge, code, html, tag

    stopped = result.status not in ("ok", "not measured")
    problem = stopped and tag("p", badge(word(result.status), "bad"), " ", result.reason)
    rounded = json.loads(json.dumps(result.data), parse_float=lambda text: float(f"{float(text):.5g}"))
    listing = pformat(rounded, width=76, sort_dicts=False, compact=True)
    data = result.ok and listing.count("\n") < _DATA_LINES and code(listing, start=None)
    return html([problem, data])

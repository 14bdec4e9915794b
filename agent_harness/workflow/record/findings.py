"""The analyser's report as a ledger keeps it: in English, with the ids from which to word it again."""

from collections.abc import Iterator
from typing import Any, TypedDict, cast

from agent_harness.analysis.findings import phrases
from agent_harness.analysis.findings.finding import Finding, Site, Step
from agent_harness.analysis.findings.report import Report
from agent_harness.analysis.findings.rules import RULES
from agent_harness.messages import language, msg


class Found(TypedDict, total=False):
    """The JSON of `check`, and more. Of a kernel that did not compile there is only `text`."""

    text: str  # the report, or the compiler's error
    verdict: str
    findings: list[Any]
    hints: list[Any]
    phrases: dict[str, Any]  # by its English, the id and arguments of each line's role and each step


def stored(report: Report) -> Found:
    parts = [site.role for finding in report.findings for site in finding.locations]
    parts += [p for finding in report.findings for s in finding.order for p in (s.who, s.action, s.state)]
    worded = {str(part): phrases.to_json(part) for part in parts if phrases.id_of(part)}
    return cast(Found, report.to_json() | {"text": report.into("en"), "phrases": worded})


def checked(found: Found) -> str:
    """In brief: findings in full, a line for each hint, and no scope."""
    if "verdict" not in found:
        return found["text"]
    lines = [str(msg("check: {verdict}", verdict=found["verdict"])), *_paragraphs(found)]
    for hint in found["hints"]:
        at = "".join(f"{site['file']}:{site['line']}: " for site in hint["locations"][:1])
        lines.append(f"  hint[{hint['kind']}]: {at}{phrases.stored_message(hint)}")
    return "\n".join(lines)


def _paragraphs(found: Found) -> Iterator[str]:
    """Each finding as it was stored, unless it is wanted in another language and its ids were kept."""

    def phrase(english: str) -> str:
        return phrases.stored_message({"message": english, **found["phrases"].get(english, {})}).id

    for one, english in zip(found["findings"], found["text"].split("\n\n"), strict=False):
        if language() == "en" or "phrases" not in found or one["kind"] not in RULES:
            yield english
            continue
        sites = [Site(s["file"], s["line"], phrase(s["role"]), s["excerpt"]) for s in one["locations"]]
        steps = [
            Step(phrase(s["who"]), phrase(s["action"]), s["file"], s["line"], phrase(s["state"]))
            for s in one["order"]
        ]
        yield str(Finding(one["kind"], one["severity"], phrases.stored_message(one).id, sites, order=steps))

"""Every attempt of a run under its parent, with all that is known of it."""

from collections.abc import Iterator

from agent_harness.bench.verdict import Verdict
from agent_harness.bench.view import card, timings
from agent_harness.figures.frame import Figure
from agent_harness.figures.parts import pick, picker
from agent_harness.figures.runs.labels import CSS, NOTHING, attempt_line
from agent_harness.markup import Html, badge, code, html, tag
from agent_harness.messages import msg
from agent_harness.workflow.record.attempt import Attempt, Request
from agent_harness.workflow.record.events import name_of
from agent_harness.workflow.record.findings import checked
from agent_harness.workflow.record.state import State
from agent_harness.workflow.run import Run

_MAX_INDENT, _MAX_DIFF_LINES = 8, 600


def _family_tree(state: State) -> Iterator[tuple[Attempt, int]]:
    """Depth first. An only child stays in its parent's column, so that a long line of descent fits."""
    children: dict[int | None, list[Attempt]] = {}
    for attempt in state.attempts:
        children.setdefault(attempt.parent, []).append(attempt)
    stack = [(attempt, 0) for attempt in reversed(children.get(None, []))]
    while stack:
        attempt, depth = stack.pop()
        yield attempt, depth
        young = children.get(attempt.id, [])
        stack += [(child, depth + (len(young) > 1)) for child in reversed(young)]


def lineage(run: Run) -> Figure:
    """Every attempt under its parent, with its changes, findings, timings and profiles."""
    state, rows, panels = run.state(), [], {}
    marks = {attempt.id: badge(msg("frontier"), "c1") for attempt in state.frontier}
    marks |= {attempt.id: badge(msg("best"), "accent") for attempt in state.frontier[:1]}
    for attempt, depth in _family_tree(state):
        origin = attempt.parent and tag("span", f" ← #{attempt.parent} ", class_="ah-note")
        indent = f"padding-left:{0.6 + 1.1 * min(depth, _MAX_INDENT):.1f}em"
        rows.append(
            tag(
                "div",
                attempt_line(attempt),
                origin or " ",
                marks.get(attempt.id),
                style=indent,
                **pick(attempt.id),
            )
        )
        panels[attempt.id] = _panel(run, attempt)
    body = picker(tag("div", rows, class_="ah-tree"), panels, selected=state.best and state.best.id)
    return Figure(msg("Lineage"), body if rows else NOTHING, css=CSS)


def _panel(run: Run, attempt: Attempt) -> Html:
    found, changes = run.findings(attempt), run.diff(attempt).split("\n")
    noted = attempt.check and (not attempt.check.passed or found["findings"] or found["hints"])
    more = len(changes) > _MAX_DIFF_LINES and tag("p", f"… agent-harness run show {attempt.id} --diff")
    return tag(
        "div",
        tag("p", attempt_line(attempt)),
        tag("p", " · ".join(filter(None, [attempt.family, attempt.author, attempt.time])), class_="ah-note"),
        code(checked(found), "text", start=None) if noted else None,
        (_request(run, request) for request in attempt.requests),
        tag(
            "details",
            tag("summary", msg("Changes") if attempt.parent else msg("Source")),
            code("\n".join(changes[:_MAX_DIFF_LINES]), "diff", start=None),
            more,
            open=bool(attempt.parent),
        ),
        class_="ah-attempt",
    )


def _request(run: Run, request: Request) -> Html:
    if not request.outcome:
        return tag("p", name_of(request.purpose), " ", badge(msg("queued")))
    if request.is_profile:
        return code(request.outcome.summary, "text", start=None)
    result = run.result(request.outcome)
    # With the ledger's figures. Working each interval out again would take most of the time.
    found = Verdict(result, [request.outcome.speedup, request.outcome.ci_low, request.outcome.ci_high])
    heading = request.purpose == "review" and tag("p", tag("strong", msg("Review")))
    return html(heading, card(found, timings(found, request.outcome.shapes)))

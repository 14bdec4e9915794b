"""What became of one attempt, in few words: for a terminal, and for an agent's context."""

from collections.abc import Iterator

from agent_harness import bench
from agent_harness.bench.verdict import in_flops
from agent_harness.bench.wording import word
from agent_harness.messages import Message, joined, msg, sentences
from agent_harness.task import shape_text
from agent_harness.workflow.archive import copies
from agent_harness.workflow.reader import Reader
from agent_harness.workflow.record.attempt import Attempt, Outcome, Request, labelled
from agent_harness.workflow.record.events import ShapeTiming, name_of
from agent_harness.workflow.record.findings import checked
from agent_harness.workflow.record.state import State, beats


def account(run: Reader, attempt: Attempt, *purposes: str) -> Message:
    lines: list[Message | str] = [
        labelled(attempt.headline(), (request.outcome for request in attempt.requests))
    ]
    if not purposes:
        lines.append(_origin(attempt))
    if attempt.check and (not purposes or not attempt.check.passed):
        lines.append(checked(run.findings(attempt)))
        if not attempt.requests:
            lines.append(msg("No GPU time was spent on it."))
    shown = attempt.asked(*purposes) if purposes else attempt.requests
    if purposes and shown:  # a review is several requests with one trial number
        trial = shown[-1].options.get("trial")
        shown = [r for r in shown if r is shown[-1] or (trial and r.options.get("trial") == trial)]
    lines += [_request(run, attempt, request) for request in shown]
    if attempt.speedup and not purposes:
        lines.append(_standing(run.state(), attempt))
    return joined(lines, "\n")


def _origin(attempt: Attempt) -> Message:
    parent = msg("parent: #{id}", id=attempt.parent) if attempt.parent else msg("parent: none")
    author = attempt.author and msg("by {author}", author=attempt.author)
    place = msg("archived") if attempt.archived else f"attempts/{attempt.id}/{attempt.filename}"
    return joined([parent, author, msg("source: {place}", place=place)], msg("; "))


def _standing(state: State, attempt: Attempt) -> Message:
    best = state.best
    if not best or not best.speedup or not attempt.speedup or not state.timing(attempt):
        return msg("It was timed on other terms or another GPU, so it is not compared with the best.")
    if attempt.id == best.id:
        return msg("It is the best so far.")
    assert attempt.outcome and best.outcome
    if beats(best.outcome, attempt.outcome, state.settings["margin"]):
        gap = msg("{gap:+.1%} against the best, #{id}.")
    else:
        gap = msg("{gap:+.1%} against the best, #{id}, which is within the noise.")
    kept = msg("It is the best of its idea.") if attempt in state.frontier else None
    return sentences(gap.format(gap=attempt.speedup / best.speedup - 1, id=best.id), kept)


def _request(run: Reader, attempt: Attempt, request: Request) -> Message:
    outcome, purpose = request.outcome, name_of(request.purpose)
    if not outcome and run.trouble:
        return msg("{purpose}: waits for a GPU ({trouble})", purpose=purpose, trouble=run.trouble)
    if not outcome:
        return msg("{purpose}: waits for a GPU", purpose=purpose)
    result = run.result(outcome)
    if request.is_profile:
        files = [path for path in copies(attempt) if f"-{request.key[:8]}." in path]
        return joined([bench.Profile(result), *files], "\n")
    found = bench.Evaluation(result)
    if outcome.origin == "replayed":
        place = msg("{outcome}, recorded on {gpu}")
    else:
        place = msg("{outcome}, measured on {gpu}")
    summary = place.format(outcome=found.outcome, gpu=outcome.gpu) if outcome.gpu else found.outcome
    lines = [joined([purpose, summary], msg(": ")), *map(_timing, outcome.shapes)]
    twin = next(a for a in run.state().attempts if any(_alike(r, request) for r in a.requests))
    if twin.id != attempt.id:
        lines.append(msg("the same code as #{id}, so the same measurement", id=twin.id))
    if request.purpose == "review":
        lines += _reviewed(attempt, outcome, result)
    lines += [msg("warning: {flag}: {why}", flag=word(flag), why=why) for flag, why in found.warnings.items()]
    return joined(lines, "\n  ")


def _alike(one: Request, other: Request) -> bool:
    return one.key == other.key and (one.outcome and one.outcome.gpu) == (other.outcome and other.outcome.gpu)


def _timing(timing: ShapeTiming) -> Message:
    compute = in_flops(timing["bound"], timing["tflops"])
    rate = f"{timing['tflops']:,.1f} TFLOP/s" if compute else f"{timing['gbps']:,.0f} GB/s"
    if timing["roofline"] is None:
        line = msg("{shape}: {us:,.1f} µs, {speedup:#.4g}x, {rate}")
    else:
        line = msg("{shape}: {us:,.1f} µs, {speedup:#.4g}x, {rate}, {roofline:.0%} of the roofline")
    figures = {"us": timing["ms"] * 1e3, "speedup": timing["speedup"], "roofline": timing["roofline"]}
    return line.format(shape=shape_text(timing["shape"]), rate=rate, **figures)


def _reviewed(attempt: Attempt, outcome: Outcome, result: bench.Result) -> Iterator[Message]:
    checks = result.data.get("checks", [])
    for role, line in ("holdout", msg("unseen shapes: {shapes}")), ("large", msg("large shapes: {shapes}")):
        if shapes := "; ".join(shape_text(check["shape"]) for check in checks if check["role"] == role):
            yield line.format(shapes=shapes)
    first = attempt.outcome.shapes if attempt.outcome else []
    claimed, again = (
        {shape_text(t["shape"]): t["speedup"] for t in side} for side in (first, outcome.shapes)
    )
    gap = msg("{gap:+.1%} at {shape}")
    if gaps := [gap.format(gap=again[at] / claimed[at] - 1, shape=at) for at in again if at in claimed]:
        listed = joined(gaps, msg("; "))
        yield msg("against its first timing: {gaps}", gaps=listed)

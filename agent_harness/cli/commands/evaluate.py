"""`evaluate` and `results`: measure a kernel, and list what has been measured."""

import argparse
from typing import Any

from agent_harness.bench.evaluation import Evaluation, Suite, preparer
from agent_harness.bench.speedup import ratio
from agent_harness.bench.standings import evaluations
from agent_harness.bench.standings.suites import latest_suites
from agent_harness.bench.transport.choice import settle
from agent_harness.bench.verdict import share
from agent_harness.bench.wording import word
from agent_harness.cli.destination import dispatch, run_target, target
from agent_harness.cli.output import print_json
from agent_harness.messages import Message, counted, joined, msg
from agent_harness.task import load_task, shape_text
from agent_harness.terminal import columns


def evaluate(args: argparse.Namespace) -> int:
    asked = {"knobs": args.knobs, "shapes": args.shape, "against": args.against, "trial": args.trial}
    asked |= {"arch": args.arch, "device": "cpu" if args.simulate else None, "seconds": args.seconds}
    prepare = preparer(args.large, args.suite, args.rest or args.seconds is not None)
    task = load_task(args.task)
    here = target(args, simulated=args.simulate)
    kernel, chosen = settle(task, args.kernel, asked, here, run_target())
    result = dispatch(args, prepare(task, kernel, **chosen), args.rest)
    if result is None:
        return 0
    evaluation = Suite(result) if args.suite else Evaluation(result)
    if args.json:
        print_json(evaluation.to_json())
    else:
        _print_evaluation(evaluation)
    return evaluation.exit_code


def _interval(low: float, high: float) -> Message:
    return msg("{low} to {high}", low=ratio(low), high=ratio(high))


def _timings(evaluation: Evaluation) -> str:
    header: list[object] = [msg("shape"), "µs", f"{evaluation.baseline} µs", msg("speed-up"), msg("interval")]
    header += ["TFLOP/s", "GB/s", "roofline"]
    rows = [
        [
            shape_text(t.shape),
            f"{t.ms * 1e3:,.1f}",
            f"{t.baseline_ms * 1e3:,.1f}",
            ratio(t.speedup),
            _interval(t.ci_low, t.ci_high),
            f"{t.tflops:,.1f}",
            f"{t.gbps:,.0f}",
            f"{share(t.roofline)} ({word(t.bound)})" if t.bound else share(None),
        ]
        for t in evaluation.timings
    ]
    return columns([header, *rows])


def _print_evaluation(evaluation: Evaluation) -> None:
    result, headline = evaluation.result, f"{evaluation.task}/{evaluation.kernel}: {evaluation.summary()}"
    print(evaluation if result.origin == "replayed" else headline)
    if isinstance(evaluation, Suite) and evaluation.gpu:
        print(columns(evaluation.table()), evaluation.standing, evaluation.credits, sep="\n")
    elif evaluation.timings:
        print(_timings(evaluation))
    if evaluation.verdict == "not measured":
        print(
            msg("To measure it, use --remote URL or --bundle FILE. To check its values here, use --simulate.")
        )
        return
    if evaluation.verdict == "passed":
        usages = [usage for check in evaluation.result.data["checks"] for usage in check["usage"].values()]
        checks = counted(
            "{n} check; the worst element used {usage:.0%} of its tolerance",
            "{n} checks; the worst element used {usage:.0%} of its tolerance",
            len(usages),
        )
        print(checks.format(usage=max(usages)))
    for name, detail in evaluation.warnings.items():
        print(msg("warning: {name}: {detail}", name=name, detail=detail))
    if result.origin == "replayed":
        print(msg("This is a replay: nothing was measured now."))
    else:
        print(result.provenance())


def results(args: argparse.Namespace) -> None:
    header: list[object] = [msg("task"), "kernel", "GPU"]
    lines: list[list[object]] = []
    notes, code = [], {True: msg("stale"), False: msg("current")}
    if args.rivals:
        suites = latest_suites(args.task)
        rows: list[Any] = [row for suite in suites for row in suite.rows()]
        header += [msg("shapes"), msg("geometric mean"), msg("worst"), msg("at"), msg("code")]
        for suite in suites:
            worst, count = suite.worst, f"{len(suite.hardest)}/{len(suite.result.data['shapes'])}"
            figures = ratio(suite.against()), ratio(worst.speedup if worst else None)
            where = msg("{what} ({note})", what=worst.label, note=worst.rival) if worst else "-"
            lines.append(
                [suite.task, suite.kernel, suite.gpu, count, *figures, where, code[bool(suite.stale)]]
            )
            notes.append(joined([f"{suite.task}/{suite.kernel}", suite.credits], msg(": ")))
    else:
        rows = evaluations.results(args.task)
        header += [msg("baseline"), msg("speed-up"), msg("interval"), msg("code")]
        for row in rows:
            figures = ratio(row["speedup"]), str(_interval(row["ci_low"], row["ci_high"]))
            lines.append(
                [row["task"], row["kernel"], row["gpu"], row["baseline"], *figures, code[row["stale"]]]
            )
    if args.json:
        print_json(rows)
    elif rows:
        gpus = joined(sorted({row["gpu"] for row in rows}))
        print(msg("Recorded on {gpus}. Nothing was measured now.", gpus=gpus))
        print(columns([header, *lines]), *notes, sep="\n")
    elif args.task:
        print(msg("Nothing is recorded for {task}. See `agent-harness evaluate`.", task=args.task))
    else:
        print(msg("Nothing is recorded. See `agent-harness evaluate`."))

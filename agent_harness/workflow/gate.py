"""The gate: an attempt is compiled and analysed on the CPU, and only one that passes may ask for a GPU."""

import json
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from agent_harness import analysis, bench, progress
from agent_harness.bench.evaluation import preparer
from agent_harness.bench.profiling.request import prepare_profile
from agent_harness.compiler import Kernel
from agent_harness.compiler.compiling import Precompiled
from agent_harness.errors import CompileError, HarnessError
from agent_harness.messages import msg, speaking, user_error
from agent_harness.task import Task
from agent_harness.workflow import queue
from agent_harness.workflow.reader import Reader
from agent_harness.workflow.record import findings
from agent_harness.workflow.record.attempt import Check
from agent_harness.workflow.record.events import Asked, RequestOptions, Settings
from agent_harness.workflow.record.state import State


def prepare(
    task: Task, kernel: Kernel | Precompiled, purpose: str, options: RequestOptions
) -> bench.Experiment:
    """The experiment that a request stands for."""
    arguments: dict[str, Any] = dict(options)
    if purpose not in ("evaluate", "review"):
        return prepare_profile(task, kernel, purpose, **arguments)
    return preparer(arguments.pop("large", False), arguments.pop("suite", False))(task, kernel, **arguments)


def scored(chosen: Settings) -> RequestOptions:
    """What a run with these settings asks of every attempt."""
    return (
        {"shapes": chosen["shapes"], "suite": True} if chosen.get("suite") else {"shapes": chosen["shapes"]}
    )


def judge(
    run: Reader, number: int, purpose: str = "evaluate", variants: Sequence[RequestOptions] = ()
) -> None:
    """Check an attempt, and if it passes ask for an experiment with each of `variants`."""
    state, task, kernel = run.state(), run.task, run.kernel(number)
    chosen, asked = state.settings, []
    with progress.step(msg("checking #{id}", id=number)), speaking("en"):  # the words go into the ledger
        try:
            report = analysis.check(task, kernel, arch=chosen["arch"])
            found, verdict = findings.stored(report), report.verdict
            passed = report.exit_code == 0 or (verdict == "incomplete" and chosen["allow_incomplete"])
            summary = ", ".join(dict.fromkeys(finding.kind for finding in report.findings))
            if passed:
                for variant in variants or [scored(chosen)]:
                    asked.append(_request(state, task, kernel, number, purpose, variant))
        except HarnessError as error:
            verdict = "does not compile" if isinstance(error, CompileError) else "error"
            found, passed, summary, asked = {"text": str(error)}, False, str(error).split("\n")[0], []
    with run.ledger.write() as open_:  # the verdict and the requests enter together
        before = run.state()
        check = Check(verdict, passed, summary, state.terms, open_.put(json.dumps(found).encode()))
        open_.append("check", attempt=number, check=asdict(check))
        for experiment, what in asked:
            queue.add(open_, before, number, experiment, **what)
    queue.drain(run, [experiment.key for experiment, _ in asked])


def profile(run: Reader, number: int, kind: str, options: RequestOptions) -> None:
    state = run.state()
    check, shapes = state.attempt(number).check, state.settings["shapes"]
    if not check or not check.passed:
        raise user_error("#{number} did not pass on the CPU, so it gets no GPU time", number=number)
    if shapes and kind != "sanitizer":
        options = {**options, "shape": {**shapes[0], **(options.get("shape") or {})}}
    experiment, what = _request(state, run.task, run.kernel(number), number, kind, options)
    with run.ledger.write() as open_:
        queue.add(open_, run.state(), number, experiment, **what)
    queue.drain(run, [experiment.key])


def _request(
    state: State, task: Task, kernel: Kernel, number: int, purpose: str, options: RequestOptions
) -> tuple[bench.Experiment, Asked]:
    """The experiment is labelled by its attempt, and with no path of this machine."""
    options = {**options, "arch": state.settings["arch"], "sms": state.settings["sms"]}
    experiment = prepare(task, kernel, purpose, options)
    label = {
        name: value for name, value in experiment.label.items() if name not in ("paths", "options", "sources")
    }
    named = replace(experiment, label=label | {"kernel": f"#{number} {label['kernel']}"})
    return named, Asked(purpose=purpose, terms=state.terms, options=options)

"""`tune`: search a kernel's knobs and the compiler's options, with no language model."""

import argparse
from pathlib import Path

from agent_harness import extras
from agent_harness.bench import pick
from agent_harness.cli.output import WAITING, print_json, remark
from agent_harness.cli.workspace import next_steps, settings
from agent_harness.compiler import load_kernel
from agent_harness.compiler.needs import needed_by
from agent_harness.compiler.target import Target, at_hand, choose_arch
from agent_harness.errors import HarnessError
from agent_harness.messages import counted, joined, msg
from agent_harness.plan import ARCHS
from agent_harness.task import load_task
from agent_harness.workflow import evolution
from agent_harness.workflow.custody import enclosing
from agent_harness.workflow.record.ledger import LEDGER
from agent_harness.workflow.run import Run


def tune(args: argparse.Namespace) -> int:
    extras.require("tune", "`tune`")  # before a folder is made

    task, vary = load_task(args.task), dict(args.vary or [])
    named = args.folder or enclosing()
    known = Run(named).state().settings["arch"] if named and (named / LEDGER).is_file() else None
    kernel = args.kernel or pick(task, args.arch or known or at_hand(args.remote).arch)
    kernel = load_kernel(kernel, task.name).with_knobs(**args.knobs or {})
    evolution.search_space(kernel, vary)  # refuse a bad one before a folder is made
    folder = named or Path(f"tune-{Path(task.name).name}-{kernel.name}")
    options, suited = settings(args), needed_by(kernel)
    if "arch" not in options and len(suited) < len(ARCHS):
        here = Target() if options.get("offline") else at_hand(args.remote)
        options["arch"] = choose_arch(None, suited, known, here)
    run = Run.ensure(folder, task, **options)
    search = evolution.tune(
        run,
        kernel,
        population=args.population,
        generations=args.generations,
        seed=args.seed,
        vary=vary,
        progress=lambda attempt: remark(args, attempt),
    )
    state, waiting = run.state(), search.stopped == "waiting"
    tried = [attempt for generation in search.generations for attempt in generation]
    dropped = sum(not attempt.requests for attempt in tried)
    bundle = run.bundle() if waiting else None
    if args.json:
        print_json(
            {
                "run": str(folder),
                "stopped": search.stopped,
                "space": search.space,
                "generations": [[attempt.id for attempt in generation] for generation in search.generations],
                "dropped": dropped,
                "best": state.best and state.best.to_json(),
                "bundle": bundle and str(bundle),
            }
        )
    else:
        summary = counted(
            "{tried} of {n} variant tried, {dropped} dropped on the CPU",
            "{tried} of {n} variants tried, {dropped} dropped on the CPU",
            search.size,
        )
        print(summary.format(tried=len(tried), dropped=dropped))
        print(msg("best: {attempt}", attempt=state.best or msg("none has been timed")))
        if bundle:
            again = msg("Then repeat this command for the next generation.")
            print(joined([run.trouble, next_steps(run, bundle), again], "\n"))
    if dropped == len(tried):
        why = msg("no variant passed on the CPU; see `agent-harness run show {attempt}` in {folder}")
        raise HarnessError(why.format(attempt=tried[0].id, folder=folder))
    return WAITING if waiting else int(not any(attempt.speedup for attempt in tried))

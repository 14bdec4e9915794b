"""`bundle` and `record`: experiments out to a GPU host, and results back in."""

import argparse
import contextlib
import os
import shlex
import sys
from pathlib import Path

from agent_harness import progress
from agent_harness.bench.bundle import add_to_bundle, read_results
from agent_harness.bench.envelope import read_bytes
from agent_harness.bench.evaluation import prepare
from agent_harness.bench.result import Result
from agent_harness.bench.standings.suites import list_suites
from agent_harness.bench.store import save
from agent_harness.bench.transport import refresh, runner
from agent_harness.bench.transport.choice import settle
from agent_harness.cli.destination import announce_bundle, bundle_host, run_target
from agent_harness.cli.output import print_json
from agent_harness.compiler import load_kernel, zoo_kernels
from agent_harness.compiler.needs import needed_by
from agent_harness.compiler.target import choose_arch
from agent_harness.errors import HarnessError
from agent_harness.messages import joined, msg, user_error
from agent_harness.plan import gpu
from agent_harness.plan.architectures import ARCHS, arch_for, runs_on
from agent_harness.service import describe
from agent_harness.task import load_task


def pack(args: argparse.Namespace) -> None:
    task, host, run = load_task(args.task), bundle_host(), run_target()
    arch = choose_arch(args.arch, run=run.arch if run else None, here=host)
    fitting = (k for k in zoo_kernels(task.name) if arch in needed_by(load_kernel(k, task.name)))
    kernels = args.kernels or list(fitting)
    if not kernels:
        raise user_error("the zoo has no kernel for {task}: name your kernel files", task=task.name)
    experiments = []
    for kernel in progress.each(kernels, msg("packing kernels")):
        loaded, chosen = settle(task, kernel, {"arch": args.arch, "sms": args.sms}, host, run)
        experiments.append(prepare(task, loaded, **chosen))
    announce_bundle(args, args.out, add_to_bundle(args.out, experiments))


def take_in(args: argparse.Namespace) -> int:
    rows = [_keep(result, args.into) for result in read_results(read_bytes(args.results), str(args.results))]
    if args.json:
        print_json(rows)
    else:
        for row in rows:
            print(f"{row['experiment']}: {row['outcome']}")
        print(msg("Kept {kept} of {total} as recordings.", kept=_count_kept(rows), total=len(rows)))
    return 2 if any(row["status"] == "error" for row in rows) else 0


def record(args: argparse.Namespace) -> int:
    list_suites(args.shown)
    experiments = refresh.shown(args.shown)
    if args.prune:
        for path in refresh.unused(experiments, args.into):
            print(msg("deleting {path}", path=path), file=sys.stderr)
            path.unlink()
    url = None if args.bundle else args.remote or os.environ.get("KCORAL_URL")
    card = None if url or args.bundle else gpu.local_gpu()
    if card and (reason := gpu.obstacle(None)):
        print(msg("Packing a bundle, because {reason}.", reason=reason), file=sys.stderr)
        card = None
    arch = card["arch"] if card else describe(url).plan_arch if url else choose_arch(args.arch)
    if not arch or not arch_for(arch):
        why = msg("recordings are made on {archs}, not on {arch}")
        raise HarnessError(why.format(archs=joined(ARCHS, msg(" or ")), arch=arch or msg("a CPU")))
    if others := sorted({e.arch for e in experiments if e.arch and not runs_on(e.arch, arch)}):
        left = msg("Leaving out what is compiled for {archs}, which {arch} cannot run.")
        print(left.format(archs=joined(others), arch=arch), file=sys.stderr)
    experiments = [experiment for experiment in experiments if experiment.arch not in others]

    def fits(result: Result) -> bool:
        return result.gpu == card["gpu"] if card else result.machine.get("arch") == arch

    if not args.all:
        experiments = refresh.lacking(experiments, args.into, fits)
    if experiments and not (card or url):
        path = args.bundle or args.shown.parent / "record.zip"
        # The default file is ours, and is made anew from SHOWN. One that the user named keeps what it has.
        announce_bundle(args, path, add_to_bundle(path, experiments, drop=lambda _: not args.bundle))
        if not args.json:
            words = shlex.join([f"{path.stem}.results", "--into", str(args.into)])
            print(msg("Then here: agent-harness bundle import {words}", words=words))
        return 0
    with contextlib.redirect_stdout(sys.stderr if args.json else sys.stdout):
        rows, faults = [], 0
        for result in runner.run_all(experiments, remote=url):
            rows.append(_keep(result, args.into))
            faults += not (result.recordable or result.host_lacks)  # a missing ncu is no fault
        print(msg("Recorded {kept} of {total} that were needed.", kept=_count_kept(rows), total=len(rows)))
    if args.json:
        print_json(rows)
    return 2 if faults else 0


def _keep(result: Result, folder: Path | None) -> dict[str, str | None]:
    path = str(save(result, folder)) if result.recordable else None
    facts = {"experiment": result.title, "gpu": result.gpu, "status": result.status}
    return facts | {"outcome": str(runner.outcome(result)), "recording": path}


def _count_kept(rows: list[dict[str, str | None]]) -> int:
    return sum(bool(row["recording"]) for row in rows)

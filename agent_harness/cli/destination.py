"""Where an experiment runs, and so which GPU a command compiles for."""

from __future__ import annotations

import argparse
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from agent_harness.cli.output import say
from agent_harness.messages import counted

if TYPE_CHECKING:
    from agent_harness.bench.experiment import Experiment
    from agent_harness.bench.result import Result
    from agent_harness.compiler.target import Target


def run_target() -> Target | None:
    """The GPU that the enclosing run is for, if we are in one."""
    from agent_harness.compiler.target import Target
    from agent_harness.workflow.custody import enclosing

    if not (folder := enclosing()):
        return None
    from agent_harness.workflow.run import Run  # slow to import

    chosen = Run(folder).state().settings
    return Target(chosen["arch"], chosen["sms"])


def run_arch() -> str | None:
    run = run_target()
    return run.arch if run else None


def bundle_host() -> Target:
    """The best guess at an offline host: of the architecture at hand, but not this very card."""
    from agent_harness.compiler.target import Target, at_hand

    return Target(at_hand().arch)


def target(args: argparse.Namespace, *, simulated: bool = False) -> Target:
    """The GPU that the command's experiment would go to."""
    from agent_harness.bench.transport import dispatch

    return bundle_host() if args.bundle else dispatch.target(args.remote, args.replay, simulated=simulated)


def dispatch(args: argparse.Namespace, experiment: Experiment, rest: bool = False) -> Result | None:
    """The experiment's result, or None if it went into a bundle."""
    from agent_harness.bench import parts
    from agent_harness.bench.bundle import add_to_bundle
    from agent_harness.bench.transport.dispatch import run, run_parts

    if args.bundle:
        wanted = [part for part in parts.split(experiment) if not (rest and parts.finished(part))]
        count = add_to_bundle(args.bundle, wanted, drop=lambda held: rest and bool(parts.finished(held)))
        announce_bundle(args, args.bundle, count)
        return None
    if rest:
        return run_parts(experiment, remote=args.remote, replay=args.replay, rest=True)
    return run(experiment, remote=args.remote, replay=args.replay)


def announce_bundle(args: argparse.Namespace, path: Path, count: int) -> None:
    words = counted(
        "{path} holds {n} experiment. On the GPU host, run: python3 {name}",
        "{path} holds {n} experiments. On the GPU host, run: python3 {name}",
        count,
    )
    say(args, words.format(path=path, name=shlex.quote(path.name)), bundle=str(path), experiments=count)

"""`check`: run a kernel on the CPU, and report wrong values, races and deadlocks."""

from __future__ import annotations

import argparse
import gc
import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from agent_harness.cli import arrays
from agent_harness.cli.destination import run_arch, run_target
from agent_harness.cli.output import print_json
from agent_harness.files import read_text
from agent_harness.messages import user_error

if TYPE_CHECKING:
    from agent_harness.analysis import Budget, Report

_FILE_OPTIONS = ("kernel", "grid", "block", "cluster", "smem", "arg", "variable")
_TASK_OPTIONS = ("shape", "knobs")
_PROGRAM_OPTIONS = {"-I": ".cu", "-D": ".cu", "--configs": ".py"}  # and the files that each is for


def _refuse_misuse(args: argparse.Namespace, is_file: bool) -> None:
    strangers, form = (_TASK_OPTIONS, "TASK KERNEL") if is_file else (_FILE_OPTIONS, "FILE")
    if stray := [name for name in strangers if getattr(args, name) is not None]:
        raise user_error("--{option} goes with `check {form}`", option=stray[0], form=form)
    if args.configs:
        raise user_error("{option} goes with `check {form}`", option="--configs", form="--run FILE")
    if not is_file and (flag := "-I" if args.I else "-D" if args.D else ""):
        raise user_error("{option} goes with `check {form}`", option=flag, form="FILE.cu")
    if is_file and Path(args.first).suffix.lower() == ".py":
        raise user_error(
            "{path} is Python, so name a task and a kernel: `check TASK.py KERNEL.py`. A TIRx or Triton "
            "kernel is a file whose build() returns what to launch, and the task gives it its inputs. "
            "To check a script as it is, use `check --run`",
            path=args.first,
        )
    if is_file and not (args.grid and args.block):
        raise user_error(
            "give a task and a kernel, or a .cu or .ptx file with --grid and --block, or a program with --run"
        )
    if args.save and args.save.exists() and not args.save.is_dir():
        raise user_error("--save needs a folder, and {path} is a file", path=args.save)


def run(args: argparse.Namespace) -> int:
    is_file = args.second is None and not args.first.isidentifier()
    if args.whole:
        report = _check_program(args)
    else:
        _refuse_misuse(args, is_file)
        report = _check_file(args) if is_file else _check_task(args)
    print_json(report.to_json()) if args.json else print(report)
    return report.exit_code


def _budget(args: argparse.Namespace) -> Budget:
    from agent_harness.analysis import Budget

    limits = {
        "seconds": args.max_seconds,
        "steps": args.max_steps,
        "memory": args.max_memory and args.max_memory << 20,
    }
    return Budget(**{name: limit for name, limit in limits.items() if limit is not None})


def _check_program(args: argparse.Namespace) -> Report:
    path = Path(args.first)
    if (suffix := path.suffix.lower()) not in (".py", ".cu"):
        raise user_error("--run takes a .py or a .cu file, and is given {path}", path=path)
    if args.second is not None:
        raise user_error("--run takes one file; put the program's own arguments after --")
    if stray := [
        name for name in (*_FILE_OPTIONS, *_TASK_OPTIONS, "save") if getattr(args, name) is not None
    ]:
        raise user_error("--{option} does not go with --run", option=stray[0])
    for flag, wanted in _PROGRAM_OPTIONS.items():
        if getattr(args, flag.lstrip("-")) and suffix != wanted:
            raise user_error("{option} goes with `check {form}`", option=flag, form=f"--run FILE{wanted}")
    if strays := [folder for folder in args.I or () if not folder.is_dir()]:
        raise user_error("-I needs a folder, and {path} is not one", path=strays[0])
    read_text(path, errors="replace")

    from agent_harness.analysis.capture.command import run_program
    from agent_harness.analysis.capture.outcome import PROGRAM_SECONDS, Program
    from agent_harness.compiler.needs import needed_by
    from agent_harness.compiler.target import choose_arch

    needed = needed_by(path) if suffix == ".cu" and not args.arch else needed_by()
    program = Program(
        path,
        choose_arch(args.arch, needed, run_arch()),
        args.passed,
        includes=args.I or (),
        defines=args.D or (),
        configs=args.configs or "all",
        budget=_budget(args),
        seconds=args.max_seconds or PROGRAM_SECONDS,
    )
    return run_program(program, output_to_stderr=args.json)


@contextmanager
def _importing_torch() -> Iterator[None]:
    """It makes a great many objects and no garbage, and asks where each of its operators is defined."""
    from agent_harness.compiler.process.shortcuts import frame_without_text

    if "torch" in sys.modules:
        yield
        return
    usual, inspect.getframeinfo = inspect.getframeinfo, frame_without_text
    gc.disable()
    try:
        yield
    finally:
        inspect.getframeinfo = usual
        gc.freeze()
        gc.enable()


def _check_task(args: argparse.Namespace) -> Report:
    from agent_harness.compiler.compiling import warm_up

    warm_up(args.second, args.first)  # it takes as long as the imports below, and the task's of torch

    from agent_harness.analysis.checking import check, head_start
    from agent_harness.bench.transport.choice import settle
    from agent_harness.task import load_task

    budget = _budget(args)
    with head_start(args.first, args.second, args.shape, args.knobs, args.arch):
        with _importing_torch():
            task = load_task(args.first)
        kernel, chosen = settle(task, args.second, {"arch": args.arch}, run=run_target())
        report = check(task, kernel, shapes=args.shape, knobs=args.knobs, arch=chosen["arch"], budget=budget)
    if args.save:
        arrays.save(args.save, report.buffers, {})
    return report


def _check_file(args: argparse.Namespace) -> Report:
    from agent_harness.analysis import check_file
    from agent_harness.compiler.needs import needed_by
    from agent_harness.compiler.target import choose_arch

    inputs = arrays.Inputs()
    given = {f"arg{position}": inputs.argument(text) for position, text in enumerate(args.arg or [])}
    variables = inputs.variables(args.variable or [])
    forms = arrays.forms(given | {name: v for name, v in variables.items() if isinstance(v, dict | list)})
    if args.save:
        arrays.refuse_to_replace(args.save, forms, inputs.paths)
    report = check_file(
        args.first,
        grid=args.grid,
        block=args.block,
        args=list(given.values()),
        variables=variables,
        include=args.I or (),
        defines={
            name: value if equals else 1 for name, equals, value in (d.partition("=") for d in args.D or ())
        },
        kernel=args.kernel,
        cluster=args.cluster or 1,
        shared_bytes=args.smem or 0,
        arch=args.arch or choose_arch(None, needed_by(Path(args.first)), run_arch()),
        budget=_budget(args),
    )
    if args.save:
        arrays.save(args.save, report.buffers, forms)
    return report

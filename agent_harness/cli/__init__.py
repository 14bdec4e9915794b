"""The `agent-harness` command: it parses the line, runs one of `commands/`, and ends with a status."""

import argparse
import atexit
import gc
import os
import pkgutil
import sys
import traceback
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from importlib import import_module
from types import TracebackType

from agent_harness import __version__
from agent_harness.cli import commands
from agent_harness.cli.calls import Listening, in_its_run
from agent_harness.cli.grammar import ROOT
from agent_harness.cli.language import asked_for, spoken, translated_argparse
from agent_harness.cli.parser import Option, Parser
from agent_harness.cli.progress_line import showing_progress
from agent_harness.errors import HarnessError
from agent_harness.messages import msg
from agent_harness.terminal import plain_output, without_tokens


def build_parser() -> argparse.ArgumentParser:
    parser, version = Parser(prog="agent-harness"), f"%(prog)s {__version__}"
    Option("--version", msg("show the version and exit"), action="version", version=version).join(parser)
    return ROOT.fill(parser, {module.name for module in pkgutil.iter_modules(commands.__path__)})


def main(argv: Sequence[str] | None = None) -> int:
    is_the_process = argv is None
    if argv is None:
        argv = sys.argv[1:]
        sys.excepthook = _print_traceback
        _hide_secrets()
        # Importing torch makes a great many objects and no garbage. Do not search them often, or at exit.
        gc.set_threshold(20_000)
        atexit.register(gc.freeze)
    with spoken(asked_for(argv)):
        status = in_its_run(argv, partial(_command, argv))
    if is_the_process and "torch" in sys.modules and "check" in argv[:1] and "--run" not in argv:
        atexit.register(_leave, status)
    return status


def _leave(status: int) -> None:
    """Run the other exit handlers, but do not take torch apart, which is slow."""
    atexit.unregister(_leave)
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    os._exit(status)


def _command(argv: Sequence[str], listening: Listening) -> int:
    with plain_output(), listening(), translated_argparse():
        args = _parse(list(argv))
    shown = showing_progress(args.finite) if args.progress and not args.json else nullcontext()
    with shown, plain_output(), listening():
        return _status_of(args)


def _parse(words: list[str]) -> argparse.Namespace:
    """With `--run`, what follows `--` is the program's, and so is the terminal."""
    end = words.index("--") if "--" in words else len(words)
    if "check" not in words[:end] or "--run" not in words[:end]:
        return build_parser().parse_args(words)
    args = build_parser().parse_args(words[:end])
    args.passed, args.progress = words[end + 1 :], False
    return args


def _hide_secrets() -> None:
    """Every user of this machine can read our command line, and a server's URL may be on it."""
    if any("token=" in word for word in sys.argv):
        from setproctitle import setproctitle

        setproctitle(without_tokens(" ".join(["agent-harness", *sys.argv[1:]])))


def _print_traceback(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
    with plain_output():
        traceback.print_exception(kind, error, frames)


def _status_of(args: argparse.Namespace) -> int:
    try:
        with spoken("en" if args.json else None):  # JSON is the same in every locale
            module, function = args.run.split(".")
            status = int(getattr(import_module(f"{commands.__name__}.{module}"), function)(args) or 0)
        sys.stdout.flush()
        return status
    except HarnessError as error:
        print(msg("error: {error}", error=error), file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes again at exit
        return 141

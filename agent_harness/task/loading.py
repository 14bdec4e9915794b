"""From a name, a file or its text to a task."""

import ast
import json
import shlex
import types
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from agent_harness.errors import HarnessError
from agent_harness.files import read_text, run_as_module, shipped
from agent_harness.messages import joined, msg, user_error
from agent_harness.task.definition import Shape, Task
from agent_harness.task.mistakes import cause, located

_ARITHMETIC = (ast.List, ast.Tuple, ast.Dict, ast.Constant, ast.BinOp, ast.operator, ast.Load)


def run_source(source: str, filename: str) -> types.ModuleType:
    """Execute trusted text as a module whose functions `inspect` and Triton can read."""
    try:
        return run_as_module(f"agent_harness_source_{abs(hash(source))}", source, filename)
    except SyntaxError as error:
        raise HarnessError(f"{filename}:{error.lineno or 1}: {error.msg}") from None
    except (Exception, SystemExit) as error:
        raise HarnessError(located(cause(error), error, filename)) from None


def task_from_source(source: str, filename: str) -> Task:
    """Execute a task file's text. Unlike a kernel, a task is trusted: it is the judge."""
    task = getattr(run_source(source, filename), "task", None)
    if not isinstance(task, Task):
        raise user_error("{filename} must assign `task = Task(...)`", filename=filename)
    return replace(task, source=source, filename=filename)


def zoo_tasks() -> list[str]:
    return sorted(path.parent.name for path in shipped("kernels").glob("*/task.py"))


def load_task(task: str | Path | Task) -> Task:
    """A task of the zoo by name, or a task file by path."""
    if isinstance(task, Task):
        return task
    if not (path := _file_of(task)).is_file():
        why = msg("no task {name!r}: give a task file, or one of {known}")
        raise HarnessError(why.format(name=str(task), known=joined(zoo_tasks())))
    if kind := foreign_kind(source := read_text(path)):
        kinds = {
            "kernelbench": msg("{path} is a KernelBench problem. Make a task of it: {command}"),
            "flashinfer": msg("{path} is a FlashInfer-Bench definition. Make a task of it: {command}"),
        }
        command = f"agent-harness task import {shlex.quote(str(path))} -o TASK.py"
        raise HarnessError(kinds[kind].format(path=path, command=command))
    return task_from_source(source, str(path))


def _file_of(task: str | Path) -> Path:
    in_zoo = isinstance(task, str) and task.lower() in zoo_tasks()
    path = shipped("kernels") / str(task).lower() if in_zoo else Path(task)
    return path / "task.py" if path.is_dir() else path


def likely_shapes(task: str | Path, field: str) -> list[Shape]:
    """A task's list of shapes, if its file spells that out in numbers. It is a guess: the file is not run."""
    with suppress(Exception):
        nodes = ast.walk(ast.parse(read_text(_file_of(task))))
        value = next(node.value for node in nodes if isinstance(node, ast.keyword) and node.arg == field)
        if all(isinstance(node, _ARITHMETIC) for node in ast.walk(value)):
            return [dict(shape) for shape in eval(compile(ast.Expression(value), field, "eval"))]
    return []


def foreign_kind(source: str) -> str | None:
    """Which benchmark a file's text comes from, if from one that `task import` reads. It is not run."""
    with suppress(ValueError, SyntaxError, RecursionError, MemoryError):
        if source.lstrip().startswith("{"):
            return "flashinfer" if {"axes", "reference"} <= json.loads(source).keys() else None
        tree = ast.parse(source)
        defined = {getattr(statement, "name", None) for statement in tree.body}
        assigned = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
        if {"Model", "get_inputs"} <= defined and "task" not in assigned:
            return "kernelbench"
    return None

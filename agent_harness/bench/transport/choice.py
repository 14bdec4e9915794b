"""Fitting a request to the GPU at hand: which kernel, compiled for which architecture."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from agent_harness.compiler import Kernel, load_kernel
from agent_harness.compiler.kernel_file import best_kernels
from agent_harness.compiler.needs import needed_by
from agent_harness.compiler.target import Target, choose_arch
from agent_harness.errors import HarnessError
from agent_harness.messages import joined, msg, user_error
from agent_harness.plan.architectures import runs_on
from agent_harness.task import Task, load_task


def pick(task: str | Path | Task, arch: str | None = None) -> Kernel:
    """The zoo's best kernel for a task on `arch`: by default the GPU at hand's if it has one, else Hopper."""
    name = load_task(task).name
    best = _best(name)
    if (arch := choose_arch(arch, tuple(best))) not in best:
        problem = msg("the zoo has no {name} kernel for {arch}: name your kernel file, or choose {archs}")
        raise HarnessError(problem.format(name=name, arch=arch, archs=joined(best)))
    return load_kernel(best[arch], name)


def _best(name: str) -> dict[str, str]:
    if not (best := best_kernels(name)):
        raise user_error("the zoo has no kernel for the task {name}: name your kernel file", name=name)
    return best


def settle(
    task: str | Path | Task,
    kernel: Any,
    options: Mapping[str, Any],
    here: Target | None = None,
    run: Target | None = None,
) -> tuple[Any, dict[str, Any]]:
    """The kernel and the options of an experiment, with what was left open fitted to `run`, else to `here`.

    A kernel that is written for another architecture keeps its own, so that its recording is found.
    """
    given = {name: value for name, value in options.items() if value is not None}
    if isinstance(kernel, str | Path):
        kernel = load_kernel(kernel, load_task(task).name)
    if isinstance(rival := given.get("against"), str | Path):
        rival = given["against"] = load_kernel(rival, load_task(task).name)
    needed = needed_by(kernel, rival)
    if kernel is None:
        best = _best(load_task(task).name)
        needed = tuple(arch for arch in needed if arch in best) or needed
    arch = choose_arch(given.get("arch"), needed, run.arch if run else None, here)
    sms = next((place.sms for place in (run, here) if place and runs_on(arch, place.arch)), None)
    settled = {"sms": sms, "device": here.device if here else "gpu", **given, "arch": arch}
    return pick(task, arch) if kernel is None else kernel, settled


def portable_task(task: str | Path | Task) -> Task:
    """The task, which must have a source to send."""
    task = load_task(task)
    if not task.source:
        raise user_error("a task travels to the GPU as text: put it in a file, and pass the file's path")
    return task


def kernel_name(kernel: Any) -> str:
    return str(getattr(kernel, "name", None) or getattr(kernel, "__name__", "kernel"))

"""Asking for a profile: the experiment of each kind."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from agent_harness.bench.experiment import Experiment
from agent_harness.bench.profiling.profile import DESCRIBED_BY, Profile
from agent_harness.bench.profiling.sanitizer import NOTES as SANITIZERS
from agent_harness.bench.transport import dispatch
from agent_harness.bench.transport.choice import kernel_name, portable_task, settle
from agent_harness.compiler import compile, load_kernel
from agent_harness.compiler.target import Target
from agent_harness.errors import HarnessError
from agent_harness.messages import user_error
from agent_harness.task import Shape, Task, load_task

_MAX_CTAS = 256


def prepare_profile(
    task: str | Path | Task,
    kernel: Any,
    kind: str,
    *,
    shape: Shape | None = None,
    knobs: Mapping[str, Any] | None = None,
    arch: str | None = None,
    sms: int | None = None,
    ctas: int = 2,
    tool: str = "memcheck",
) -> Experiment:
    """`kind` is "timeline" (keeping every range of `ctas` CTAs), "counters" or "sanitizer" (with `tool`).

    Sizes missing from `shape` come from the task's middle timed shape, or for the sanitizer a small one.
    """
    from agent_harness.bench.host.judge import Rejected, screen  # it imports torch

    if kind not in DESCRIBED_BY:
        raise user_error(
            "unknown kind of profile {kind!r}; there are {choices}",
            kind=kind,
            choices=", ".join(DESCRIBED_BY),
        )
    if tool not in SANITIZERS:
        raise user_error(
            "unknown sanitizer {tool!r}; there are {choices}", tool=tool, choices=", ".join(SANITIZERS)
        )
    if not 1 <= ctas <= _MAX_CTAS:
        raise user_error(
            "a timeline keeps the ranges of 1 to {limit} CTAs, not {ctas}", limit=_MAX_CTAS, ctas=ctas
        )
    task = portable_task(task)
    if isinstance(kernel, str | Path):
        kernel = load_kernel(kernel, task.name)
    usual = task.timed[(len(task.timed) - 1) // 2]
    shape = {**(task.simulated[0] if kind == "sanitizer" and task.simulated else usual), **(shape or {})}
    task.buffers(shape)
    plans = tuple(
        compile(kernel, shape, arch=arch, sms=sms, knobs={**(knobs or {}), "timeline": traced})
        for traced in ((False, True) if kind == "timeline" else (False,))
    )
    try:
        screen(plans[0], task, shape)
    except Rejected as rejected:
        raise HarnessError(rejected.message) from None
    own: dict[str, Any] = {"timeline": {"ctas": ctas}, "counters": {}, "sanitizer": {"tool": tool}}
    params = {"shape": shape, **own[kind]}
    name = kernel_name(kernel)
    return Experiment(
        kind, params, plans, task.source, {"task": task.name, "kernel": name, "shape": shape}, 300.0
    )


def profile(
    task: str | Path | Task,
    kernel: Any,
    kind: str,
    *,
    remote: str | None = None,
    replay: bool = False,
    **options: Any,
) -> Profile:
    """Profile a kernel wherever `bench.run` finds a GPU, or replay it. `options` are `prepare_profile`'s."""
    experiment = prepare_for(task, kernel, kind, options, dispatch.target(remote, replay))
    return Profile(dispatch.run(experiment, remote=remote, replay=replay))


def prepare_for(
    task: str | Path | Task,
    kernel: Any,
    kind: str,
    options: Mapping[str, Any],
    here: Target,
    run: Target | None = None,
) -> Experiment:
    """`prepare_profile`, with the kernel, `arch` and `sms` fitted to `run` or `here` if left open."""
    task = load_task(task)
    kernel, settled = settle(task, kernel, options, here, run)
    if settled.pop("device") == "cpu":
        raise user_error("profiling needs a GPU, and this KCoral server is in CPU mode")
    return prepare_profile(task, kernel, kind, **settled)

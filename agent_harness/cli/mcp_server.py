"""The harness as an MCP server. It stays warm, so a check pays for no imports, and its answers are short."""

import contextlib
import functools
import inspect
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations

from agent_harness import __version__
from agent_harness.bench.transport.choice import settle
from agent_harness.compiler import Kernel, compile, load_kernel
from agent_harness.compiler.kernel_file import zoo_kernels
from agent_harness.compiler.target import Target, at_hand
from agent_harness.errors import HarnessError
from agent_harness.plan.architectures import DEFAULT_ARCH
from agent_harness.plan.summary import describe, listing
from agent_harness.task import Task, load_task, zoo_tasks
from agent_harness.terminal import plain
from agent_harness.workflow import calls, workspace
from agent_harness.workflow.record import findings
from agent_harness.workflow.redaction import clipped
from agent_harness.workflow.run import Run

MAX_ANSWER = 4000  # characters
MAX_ENTRY = 20_000  # a kernel of the zoo is of no use in part
_warming = threading.Lock()
Knobs = dict[str, Any] | None
Sizes = dict[str, int] | None


def _clipped(answer: str, limit: int = MAX_ANSWER) -> str:
    return clipped(plain(answer), limit)


class Tools:
    """Each public method is a tool, and its docstring is what the model reads."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._workspace = (folder or Path()).resolve()

    def search(self, query: str, arch: str | None = None, kind: str | None = None) -> str:
        """Search notes and kernels by instruction, technique or symptom. An entry's id gives all of it."""
        from agent_harness import knowledge

        hits = knowledge.search(query, arch=arch, kind=kind)
        with contextlib.suppress(HarnessError):
            return _clipped(str(knowledge.show(query.strip())), MAX_ENTRY)
        return _clipped(str(hits))

    def inspect(
        self,
        kernel: str,
        knobs: Knobs = None,
        shape: Sizes = None,
        line: int | None = None,
        form: Literal["ptx", "cuda", "ir"] = "ptx",
        task: str | None = None,
    ) -> str:
        """Compile a kernel file: launches, registers, spills, warnings. With `line`, that line's code."""
        judge, candidate, settings = self._resolve(task, kernel, knobs)
        sizes = {**(settings["shapes"] or judge.timed)[0], **(shape or {})}
        judge.buffers(sizes)
        plan = compile(candidate, sizes, arch=settings["arch"], sms=settings["sms"])
        if line is None:
            return _clipped(describe(plan))
        code = "\n".join(listing(module, form, line) for module in plan.modules).strip("\n")
        return _clipped(code or f"no {form} comes from line {line}")

    def check(self, kernel: str, knobs: Knobs = None, shape: Sizes = None, task: str | None = None) -> str:
        """Run a kernel file on the CPU, to find races, deadlocks and wrong values. It is not recorded."""
        from agent_harness.analysis import check

        judge, candidate, settings = self._resolve(task, kernel, knobs)
        shapes = [{**(judge.simulated or judge.timed)[0], **shape}] if shape else None
        report = check(judge, candidate, shapes=shapes, arch=settings["arch"])
        return _clipped(findings.checked(findings.stored(report)))

    def submit(
        self,
        kernel: str,
        idea: str,
        family: str | None = None,
        parent: int | None = None,
        knobs: Knobs = None,
    ) -> str:
        """Record a kernel file with a sentence on its idea. It is checked and, if it passes, timed on a GPU.

        Variants of one idea share a `family`. `parent` is the attempt that it was made from.
        """
        run = Run(self._folder)
        attempt = run.submit(
            self._kernel(kernel, run.state().settings["task"]),
            idea,
            family=family,
            parent=parent,
            knobs=knobs,
        )
        return _clipped(run.account(attempt))

    def profile(
        self,
        attempt: int | None = None,
        kind: Literal["counters", "timeline", "sanitizer"] = "counters",
        shape: Sizes = None,
    ) -> str:
        """Profile a submitted attempt (by default the best) on a GPU, to see where its time goes."""
        run = Run(self._folder)
        return _clipped(run.account(run.profile(attempt, kind, shape=shape), kind))

    def status(self, attempt: int | None = None) -> str:
        """The best attempt, the best of each idea and the latest ones; or one attempt in full."""
        run = Run(self._folder)
        state = run.state()
        return _clipped(state.status() if attempt is None else run.account(state.attempt(attempt)))

    def _inside(self, name: str | Path) -> Path:
        """A file of the workspace, wherever the client started us."""
        try:
            path = Path(os.path.realpath(self._workspace / name))
        except ValueError as error:
            raise HarnessError(f"{name!r} is not a file's name: {error}") from None
        if not path.is_relative_to(self._workspace):
            raise HarnessError(f"{name} is outside the workspace, {self._workspace}: copy it in")
        return self._workspace / name

    def _kernel(self, name: str, task: str) -> Kernel:
        family, _, short = name.lower().rpartition("/")
        family = family or task
        if family in zoo_tasks() and short in zoo_kernels(family):
            return load_kernel(f"{family}/{short}")
        if not os.path.isfile(path := self._inside(name)):
            names = zoo_kernels(task) if task in zoo_tasks() else []
            known = f", or one of {', '.join(names)}" if names else ""
            raise HarnessError(f"no kernel {name!r}: give a file in the workspace{known}")
        return load_kernel(path)

    def _task(self, name: str) -> Task:
        if name.lower() in zoo_tasks():
            return load_task(name)
        path = self._inside(name)
        if not os.path.isfile(path := self._inside(Path(name) / "task.py") if os.path.isdir(path) else path):
            raise HarnessError(
                f"no task {name!r}: give a file in the workspace, or one of {', '.join(zoo_tasks())}"
            )
        return load_task(path)

    def _resolve(self, task: str | None, kernel: str, knobs: Knobs) -> tuple[Task, Kernel, dict[str, Any]]:
        run = Run(self._folder) if self._folder else None
        if run:
            run.ledger.require_writable()  # a packed run is only read, and its task never executed
        if task:
            judge = self._task(task)
        elif run:
            judge = run.task
        else:
            raise HarnessError("this server has no run, so name the `task`, such as gemm")
        candidate = self._kernel(kernel, judge.name).with_knobs(**knobs or {})
        home = run.state().settings if run else None
        place = Target(arch=home["arch"], sms=home["sms"], device="gpu") if home else None
        _, chosen = settle(judge, candidate, {}, None if home else at_hand(), place)
        return judge, candidate, chosen | {"shapes": home["shapes"] if home and not task else None}


def _served(tool: Callable[..., str], folder: Path | None) -> Callable[..., str]:
    """The tool, with one more argument for the caller's reason, and with our errors as the protocol's."""
    signature = inspect.signature(tool)

    @functools.wraps(tool)
    def call(reason: str = "", **arguments: Any) -> str:
        with _warming:  # two threads that import torch at once can each get half of it
            pass
        given = {name: v for name, v in arguments.items() if v != signature.parameters[name].default}
        try:
            run = Run(folder) if folder else None
            return _recorded(run, tool, given, reason) if run and not run.packed else tool(**given)
        except HarnessError as error:
            raise ToolError(_clipped(str(error))) from None

    reason = inspect.Parameter("reason", inspect.Parameter.KEYWORD_ONLY, default="", annotation=str)
    vars(call)["__signature__"] = signature.replace(parameters=[*signature.parameters.values(), reason])
    return call


def _recorded(run: Run, tool: Callable[..., str], arguments: dict[str, Any], reason: str) -> str:
    kernel = run.path / arguments["kernel"] if "kernel" in arguments else None
    entered = calls.recording(run, tool.__name__, arguments, reason=reason, kernel=kernel)
    with run.blindfold(), entered as answer:
        try:
            answer.pieces.append(tool(**arguments))
        except Exception as error:
            answer.status = HarnessError.exit_code
            answer.pieces.append(_clipped(str(error)))
            raise
    return answer.pieces[0]


def build_server(folder: Path | None) -> MCPServer:
    about = "Tools to optimise a GPU kernel. Read `status` first; `check` until clean; then `submit`."
    about += " Give each call a `reason`: a sentence on what you expect, or want to learn."
    server: MCPServer = MCPServer(
        workspace.SERVER, instructions=about, version=__version__, log_level="WARNING"
    )
    tools = Tools(folder)
    for name in ("search", "inspect", "check", "submit", "profile", "status"):
        # Even `inspect` and `check` execute the kernel file, so a client should not take them for reads.
        hints = ToolAnnotations(read_only_hint=name in ("search", "status"), destructive_hint=False)
        server.add_tool(_served(getattr(tools, name), folder), annotations=hints, structured_output=False)
    return server


def _warm_up() -> None:
    """Import torch and the analyser, and start the compiler's process, while the agent is still reading."""
    with _warming, contextlib.suppress(HarnessError):
        from agent_harness.analysis import check

        check("gemm", Kernel("warm", "warm.py", "import tvm"), arch=DEFAULT_ARCH)  # fails once all is loaded


def serve(folder: Path | None) -> None:
    threading.Thread(target=_warm_up, daemon=True).start()
    build_server(folder).run("stdio")

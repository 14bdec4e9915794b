"""NVIDIA's compilers, from their wheels: no CUDA toolkit and no GPU is needed."""

import ctypes
import os
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from agent_harness.compiler.cleanup import kill_descendants
from agent_harness.errors import CompileError, HarnessError
from agent_harness.files import shipped
from agent_harness.messages import Message, joined, msg
from agent_harness.plan import Location, Module, Resources

TOOL_SECONDS = 300
PTX_VERSION = (9, 0)  # the newest that our ptxas takes
# ptxas spends a sixth of its time on page faults, unless malloc asks for huge pages.
_HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1:glibc.malloc.top_pad=16777216"}
_ERROR = re.compile(r"(?m)^(.+?)(?:\((\d+)\)|:(\d+):\d+): (?:catastrophic |fatal )?error[^:]*: (.*)")


def installed_wheels() -> list[Path]:
    """Where NVIDIA's wheels are in this environment. Torch brings some, of its own release of CUDA."""
    spec = find_spec("nvidia")
    return [Path(folder, "cu13") for folder in (spec and spec.submodule_search_locations) or ()]


@cache
def toolkit_path(relative: str) -> Path:
    """In the copy that hatch_build.py made. A clone that pip has not installed has none."""
    for folder in (shipped("_toolkit"), *installed_wheels()):
        if (path := folder / relative).exists():
            return path
    problem = msg("NVIDIA's {file} is not installed: reinstall agent-harness with its dependencies")
    raise HarnessError(problem.format(file=relative))


def run_tool(
    tool: str, arguments: Sequence[str], folder: str | Path, environment: Mapping[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    command, pipe = [str(toolkit_path(f"bin/{tool}")), *arguments], subprocess.PIPE
    with subprocess.Popen(command, cwd=folder, env=environment, stdout=pipe, stderr=pipe) as process:
        try:
            output, log = process.communicate(timeout=TOOL_SECONDS)
        except BaseException as error:
            kill_descendants(process.pid)  # nvcc's work is done by its children
            process.kill()
            if isinstance(error, subprocess.TimeoutExpired):
                problem = msg("{tool} did not finish in {seconds} s", tool=tool, seconds=TOOL_SECONDS)
                raise CompileError(problem) from None
            raise
    texts = (stream.decode(errors="replace") for stream in (output, log))
    return subprocess.CompletedProcess(command, process.returncode, *texts)


class NotOnTarget(CompileError):
    """ptxas knows the instruction, but not on this architecture."""


class CudaError(CompileError):
    """CUDA C++ was rejected. `problems` holds each error's place and message."""

    def __init__(self, log: str) -> None:
        self.problems = [(Location(file, int(a or b)), text) for file, a, b, text in _ERROR.findall(log)]
        lines = [f"{at.file}:{at.line}: {text}" for at, text in self.problems[:5]]
        super().__init__("\n".join(lines) or log.strip()[:1500])

    def explained(self, namer: Callable[[str], str | None], sources: Mapping[str, str]) -> Message:
        """The first few, each with its line. `namer` gives our name for a file, if it is the user's."""
        problems = [(replace(at, file=namer(at.file) or at.file), text) for at, text in self.problems[:3]]
        return joined([explain(text, at, sources) for at, text in problems] or [str(self)], "\n")


@cache
def _nvrtc_library() -> ctypes.CDLL:
    """By its path: cuda-bindings would take the release that torch has installed or loaded."""
    ctypes.CDLL(str(toolkit_path("lib/libnvrtc-builtins.so.13.0")))  # NVRTC asks for this by name alone
    return ctypes.CDLL(str(toolkit_path("lib/libnvrtc.so.13")))


def _strings(texts: Iterable[str]) -> ctypes.Array[ctypes.c_char_p]:
    encoded = [text.encode(errors="surrogateescape") for text in texts]
    return (ctypes.c_char_p * len(encoded))(*encoded)


def nvrtc(source: str, filename: str, arch: str, headers: Mapping[str, str], options: Sequence[str]) -> str:
    """Compile device code to PTX with line information."""
    folders = [toolkit_path(f"include/{name}").parent for name in ("cuda_bf16.h", "crt", "cccl/cuda")]
    folders += [wheels / "include" for wheels in installed_wheels()]
    flags = [f"--gpu-architecture={arch.replace('sm_', 'compute_')}", "-std=c++20", "-lineinfo", "-w"]
    flags += ["-default-device", "--device-int128", *(f"-I{folder}" for folder in dict.fromkeys(folders))]
    flags += options
    api, program, size = _nvrtc_library(), ctypes.c_void_p(), ctypes.c_size_t()
    code, name = _strings([source, filename])
    texts, names = _strings(headers.values()), _strings(headers)
    api.nvrtcCreateProgram(ctypes.byref(program), code, name, len(headers), texts, names)
    try:
        failed = api.nvrtcCompileProgram(program, len(flags), _strings(flags))
        product = "ProgramLog" if failed else "PTX"
        api[f"nvrtcGet{product}Size"](program, ctypes.byref(size))
        output = ctypes.create_string_buffer(size.value + 1)
        api[f"nvrtcGet{product}"](program, output)
    finally:
        api.nvrtcDestroyProgram(ctypes.byref(program))
    text = output.value.decode(errors="replace")
    if failed:
        raise CudaError(text)
    return text


_RESOURCES = {
    "registers": r"Used (\d+) registers",
    "static_shared_bytes": r"(\d+) bytes smem",
    "stack_bytes": r"(\d+) bytes stack frame",
    "spill_store_bytes": r"(\d+) bytes spill stores",
    "spill_load_bytes": r"(\d+) bytes spill loads",
}
_NOT_ON_TARGET = re.compile(r"(not supported on|requires) \.target")
_ROUTINE = re.compile(r"bytes gmem|Compiling entry|Function properties|stack frame|Used \d+ reg|Compile time")


def assemble(module: Module, arch: str, sources: Mapping[str, str]) -> Module:
    """Add the cubin, and ptxas's account of it. Only ptxas knows whether `arch` has an instruction."""
    with tempfile.TemporaryDirectory() as folder:
        # ptxas refuses any other character, even in a comment or a file's name.
        Path(folder, "kernel.ptx").write_text(module.ptx, encoding="ascii", errors="replace")
        flags = [f"-arch={arch}", "-v", "-lineinfo", *module.ptxas_options]
        result = run_tool(
            "ptxas", [*flags, "kernel.ptx", "-o", "kernel.cubin"], folder, _HUGE_PAGES | dict(os.environ)
        )
        log = [_in_source_terms(line, module) for line in result.stderr.splitlines()]
        if result.returncode:
            errors = [(at, text) for at, text in log if text.startswith(("error", "fatal"))]
            at, cause = errors[0] if errors else (None, msg("exit status {status}", status=result.returncode))
            kind = NotOnTarget if _NOT_ON_TARGET.search(str(cause)) else CompileError
            raise kind(explain(msg("ptxas for {arch}: {cause}", arch=arch, cause=cause), at, sources))
        cubin = Path(folder, "kernel.cubin").read_bytes()
    resources = {}
    for report in result.stderr.split("Compiling entry function '")[1:]:
        found = {key: re.search(pattern, report) for key, pattern in _RESOURCES.items()}
        counts = {key: int(match[1]) if match else 0 for key, match in found.items()}
        resources[report.partition("'")[0]] = Resources(**counts)
    notes = [f"{at.file}:{at.line}: {text}" if at else text for at, text in log if not _ROUTINE.search(text)]
    return replace(module, cubin=cubin, resources=resources, notes=tuple(dict.fromkeys(notes)))


def _in_source_terms(message: str, module: Module) -> tuple[Location | None, str]:
    """One line of ptxas's log, and the source line behind the PTX line that it names."""
    place = re.search(r"kernel\.ptx, line (\d+); | in around line (\d+)", message)
    stack = module.lines.get(int(place[1] or place[2])) if place else None
    text = message.replace(place[0], "") if place and stack else message
    return stack[-1] if stack else None, re.sub(r"\s+:", ":", text.removeprefix("ptxas").strip(), count=1)


def explain(message: Message | str, at: Location | None, sources: Mapping[str, str]) -> Message:
    """`file:line: message`, and that line of the source."""
    if at is None:
        return joined([message])
    excerpt = sources.get(at.file, "").split("\n")[at.line - 1 : at.line]
    quoted = [f"  {at.line} | {text.strip()[:200]}" for text in excerpt if text.strip()]
    return joined([joined([f"{at.file}:{at.line}", message], ": "), *quoted], "\n")

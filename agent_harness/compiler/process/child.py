"""One build, in a process that ends with it."""

import os
import sys
from pathlib import Path
from typing import Any

from agent_harness.compiler.cleanup import adopt_orphans
from agent_harness.compiler.frames import Sources
from agent_harness.compiler.frontends.build import draft
from agent_harness.compiler.frontends.cuda import CudaFile
from agent_harness.compiler.frontends.cuda.includes import Search
from agent_harness.compiler.process.request import ERROR, FOOTPRINT, OUTPUT, RESULT, Request
from agent_harness.compiler.process.tracing import Tracer
from agent_harness.errors import CompileError, HarnessError
from agent_harness.files import run_as_module
from agent_harness.messages import message_in, msg
from agent_harness.plan.codec import plan_to_json, to_json


def run(request: Request, folder: Path) -> None:
    """Write the footprint, and the result or an error."""
    os.setpgid(0, 0)
    adopt_orphans()  # so that the client can find them, even if the supervisor is killed
    try:
        output = os.open(folder / OUTPUT, os.O_WRONLY | os.O_CREAT)
    except FileNotFoundError:  # the client gave up before we began, and our stderr is still the user's
        return
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.environ.clear()
    os.environ.update(request.environment)
    (folder / "empty").mkdir()
    os.chdir(request.directory or folder / "empty")
    directory = Path.cwd()
    sys.path.insert(0, str(directory))
    sys.dont_write_bytecode = True
    tracer = Tracer(directory)
    try:
        (folder / RESULT).write_text(_result(request, directory))
    except Exception as error:
        known = error if isinstance(error, HarnessError) else Sources().error(error)
        (folder / ERROR).write_text(to_json(message_in(known)))
    finally:
        (folder / FOOTPRINT).write_text(to_json(tracer.finish()))


def _result(request: Request, directory: Path) -> str:
    if request.kind == "unoptimised":
        search = Search(tuple(map(Path, request.arguments["folders"])), tuple(request.arguments["macros"]))
        file = CudaFile(request.source, request.filename, request.options.arch, options=["-G"], search=search)
        return to_json((file.kernel(request.arguments["kernel"])[0], file.names.texts))
    build, survey = _load_build(request.source, request.filename), request.kind == "survey"
    return plan_to_json(draft(build, request.arguments, request.options, directory, survey=survey))


def _load_build(source: str, filename: str) -> Any:
    try:
        module = run_as_module("kernel_file", source, filename)
    except Exception as error:
        raise Sources().error(error) from None
    if not callable(getattr(module, "build", None)):
        problem = msg("{file} must define build(), which takes the shape and returns the kernel")
        raise CompileError(problem.format(file=filename))
    return module.build

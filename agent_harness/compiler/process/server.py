"""The process that holds the compilers. `client` starts it, and any number of builds share it at once.

Importing TVM takes a second, so this process does that once and forks for each request: a supervisor, which
forks the child that builds. It runs no kernel file itself, so nothing that one does is there for the next.
"""

import contextlib
import inspect
import json
import multiprocessing.connection
import os
import select
import shutil
import socket
import sys
import time
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from agent_harness.compiler.cleanup import adopt_orphans, end_orphans
from agent_harness.compiler.frontends.build import draft
from agent_harness.compiler.options import Options
from agent_harness.compiler.process import child, shortcuts
from agent_harness.compiler.process.request import Request
from agent_harness.plan import Buffer
from agent_harness.plan.architectures import DEFAULT_ARCH

_POLL_SECONDS, _IDLE_SECONDS = 0.1, 1
_MESSAGE_BYTES = 2**14
_MODULES = {
    "tvm": [
        "agent_harness.compiler.frontends.tirx.assignments",
        "agent_harness.compiler.frontends.tirx.lowering",
        "agent_harness.compiler.frontends.tirx.wide.constants",
        "tvm.script.tirx",
        "tvm.backend.cuda.lang.pipeline",
    ],
    "triton": ["agent_harness.compiler.frontends.triton"],
}


def serve(client: int) -> None:
    """Stdin is a socket. A message names libraries to load and, with a connection, a request's folder."""
    sys.meta_path.insert(0, shortcuts.WithoutUnusedImports())
    inspect.getframeinfo = shortcuts.frame_without_text  # TVMScript wants only the frames of inspect.stack()
    # A sandbox with no network, like Codex's, refuses getsockname, send and shutdown even on a socket pair.
    control = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET, 0, fileno=0)
    while True:
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        if not select.select([control], [], [], _IDLE_SECONDS)[0]:
            if os.getppid() != client:
                os._exit(0)
            continue
        message, connections, _, _ = socket.recv_fds(control, _MESSAGE_BYTES, 1)
        if not message:
            os._exit(0)
        libraries, folder = json.loads(message)
        for library in libraries:
            _preload(library)
        for descriptor in connections:
            with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, fileno=descriptor) as connection:
                if os.fork() == 0:
                    try:
                        _supervise(connection, Path(folder))
                    finally:
                        os._exit(0)


def _supervise(connection: socket.socket, folder: Path) -> None:
    """Send the child's id, and then its exit status, or null if it was stopped. Nothing outlives it."""
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    adopt_orphans()

    def build() -> None:
        connection.close()
        child.run(request, folder)

    request, process = Request.read(folder), multiprocessing.get_context("fork").Process(target=build)
    deadline, ready = time.monotonic() + request.timeout, list[Any]()
    try:
        process.start()
        os.write(connection.fileno(), f"{process.pid}\n".encode())
        # The client's connection is ready only when it has given up or died.
        while process.exitcode is None and time.monotonic() < deadline and connection not in ready:
            ready = multiprocessing.connection.wait([process.sentinel, connection], _POLL_SECONDS)
            process.join(_POLL_SECONDS if process.sentinel in ready else 0)
        status = process.exitcode
        if status is None:
            process.kill()
        end_orphans()
        os.write(connection.fileno(), f"{json.dumps(status)}\n".encode())
    except OSError:
        end_orphans()
        shutil.rmtree(folder, ignore_errors=True)


@cache
def _preload(library: str) -> None:
    with contextlib.suppress(Exception):  # the kernel's own build will report it
        for name in _MODULES[library]:
            import_module(name)
        if library == "tvm":
            shortcuts.hurry_tvmscript()
            _rehearse()


def _rehearse() -> None:
    """TVM and NVRTC set much up on first use. After one small kernel of ours, no child has to."""
    from agent_harness.compiler.frontends.tirx.resize import resize

    step = resize(Buffer("x", (1,), "bfloat16"), Buffer("y", (2,), "bfloat16"))
    draft(step, {}, Options(DEFAULT_ARCH, 1))

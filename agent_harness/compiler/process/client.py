"""Asking for a build. Threads and forks of this process may do so at once, and share one server."""

import atexit
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from agent_harness.compiler.cleanup import kill_group
from agent_harness.compiler.footprint import Footprint, compiler_variables, environment
from agent_harness.compiler.process.request import ERROR, FOOTPRINT, OUTPUT, RESULT, Request
from agent_harness.errors import CompileError
from agent_harness.files import IMPORT_ROOT
from agent_harness.messages import Message, compile_error, msg
from agent_harness.plan.codec import MALFORMED, MAX_BYTES, from_json
from agent_harness.terminal import plain

_LIBRARIES = ("tvm", "triton")
_GRACE_SECONDS = 5
_MAX_TEXT = 10_000


@dataclass(frozen=True)
class Built:
    """The JSON of the `result`, or else an `error`. `output` is what the build printed."""

    result: str
    error: Message | None
    output: str
    footprint: Footprint


class _Server:
    def __init__(self) -> None:
        self.variables = compiler_variables()  # the compilers read some of them only when they are imported
        self.owner = os.getpid()
        self.control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        # Collecting garbage would take half of a TIRx compilation, and the server makes next to none.
        start = f"import gc, sys; gc.disable(); sys.path.append({str(IMPORT_ROOT)!r})"
        serve = f"from {__package__}.server import serve; serve({self.owner})"
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"{start}; {serve}"],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env=environment() | {"PYTHONHASHSEED": "0"},  # generated code must not vary from run to run
                process_group=0,  # Ctrl-C is ours to handle
            )

    def retire(self) -> None:
        """It still starts the builds that it has been asked for."""
        if self.owner == os.getpid():
            with contextlib.suppress(ConnectionError):  # it has ended
                self.control.sendmsg([b""])
            self.process.wait()
        self.control.close()


_server: _Server | None = None
_lock = threading.Lock()


def _unlock() -> None:
    global _lock
    _lock = threading.Lock()


os.register_at_fork(after_in_child=_unlock)


@atexit.register
def stop() -> None:
    """End the server at once, if this process began it."""
    if _server and _server.owner == os.getpid():
        _server.process.kill()
        _server.process.wait()


def start(source: str = "") -> None:
    """Have the server load the compilers that this source names, and do not wait for it."""
    _send(source, None, [])


def _send(source: str, folder: str | None, connections: Sequence[int]) -> None:
    global _server
    message = json.dumps([[name for name in _LIBRARIES if name in source], folder]).encode()
    with _lock:
        if _server and _server.variables == compiler_variables():
            with contextlib.suppress(ConnectionError):  # it has ended
                socket.send_fds(_server.control, [message], connections)
                return
        old, _server = _server, _Server()
        socket.send_fds(_server.control, [message], connections)
    if old:
        old.retire()


def _read(path: Path, limit: int) -> str:
    if not path.is_file():
        return ""
    with path.open(encoding="utf-8", errors="replace") as stream:
        return stream.read(limit)


class Build:
    """It begins at once. Its result is for one taker: this process, or a fork that is made later."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._temporary = tempfile.TemporaryDirectory(prefix="agent-harness-", ignore_cleanup_errors=True)
        self._folder = Path(self._temporary.name)
        self._connection, theirs = socket.socketpair()
        with theirs, contextlib.ExitStack() as undo:
            undo.callback(self.close)
            replace(request, environment=environment()).write(self._folder)
            _send(request.source, str(self._folder), [theirs.fileno()])
            undo.pop_all()

    def take(self) -> bool:
        """Whether the result is still to be had."""
        with contextlib.suppress(OSError):
            (self._folder / "taken").mkdir()
            return True
        return False

    def close(self) -> None:
        """A build that still runs is stopped."""
        self._connection.close()
        self._temporary.cleanup()

    def result(self) -> Built:
        folder, file = self._folder, self._request.filename
        with contextlib.closing(self):
            status = self._status()
            output, result = plain(_read(folder / OUTPUT, _MAX_TEXT)), _read(folder / RESULT, MAX_BYTES + 1)
            if status is None:
                sys.stderr.write(output)
                problem = msg("{file} was still building after {seconds:g} s, and was stopped")
                raise CompileError(problem.format(file=file, seconds=self._request.timeout))
            error, footprint = None, Footprint(unknown=msg("ends its process"))
            with contextlib.suppress(*MALFORMED):
                error = from_json(Message, _read(folder / ERROR, 10 * _MAX_TEXT))
            with contextlib.suppress(*MALFORMED):
                footprint = from_json(Footprint, _read(folder / FOOTPRINT, MAX_BYTES))
        if not error and (status or not result):
            how = signal.strsignal(-status) if status < 0 else msg("exit status {status}", status=status)
            error = msg("{file} ended its process before it gave a plan ({how})", file=file, how=how)
        return Built(result, error, output, footprint)

    def _status(self) -> int | None:
        """The child's exit status, or None if it ran out of time."""
        child = reply = ""
        with self._connection.makefile() as replies:
            try:
                child = replies.readline()
                reply = replies.readline()
            finally:
                if child and not reply:  # we were interrupted, or its supervisor was killed
                    with contextlib.suppress(OSError):
                        os.write(self._connection.fileno(), b"\n")
                        self._connection.settimeout(_GRACE_SECONDS)
                        reply = replies.readline()
                    if not reply:
                        kill_group(int(child))
        if not reply:
            file = self._request.filename
            raise compile_error("the compiler's process ended while it built {file}", file=file)
        status: int | None = json.loads(reply)
        return status

"""However a build ends, nothing that it started is left."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from agent_harness import HarnessError, compile
from agent_harness.compiler.options import Options
from agent_harness.compiler.process import child as building
from agent_harness.compiler.process.request import Request

# One child stays in the group. The other starts a session, and its own child is then orphaned.
SLOW = """
import os, subprocess, time
from pathlib import Path
plain = subprocess.Popen(["sleep", "600"])
daemon = subprocess.check_output("sleep 600 >/dev/null & echo $!", shell=True, start_new_session=True)
Path("draft").write_text(f"{os.getppid()} {os.getpid()} {plain.pid} {int(daemon)}")
os.rename("draft", "pids")
"""


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("rest", "words"), [("time.sleep(600)", "still building"), ("os.abort()", "Aborted")]
)
def test_a_build_that_is_stopped_or_dies(tmp_path, rest, words):
    (tmp_path / "k.py").write_text(SLOW + rest)
    with pytest.raises(HarnessError, match=words):
        compile(tmp_path / "k.py", timeout=2)
    assert all(is_gone(int(pid)) for pid in (tmp_path / "pids").read_text().split()[1:])


@pytest.mark.parametrize(
    ("victim", "number"),
    [
        ("caller", signal.SIGINT),
        ("caller", signal.SIGTERM),
        ("caller", signal.SIGKILL),
        ("worker", signal.SIGKILL),
    ],
)
def test_a_caller_or_a_worker_that_is_killed(tmp_path, victim, number):
    (tmp_path / "k.py").write_text(SLOW + "time.sleep(600)")
    (scratch := tmp_path / "tmp").mkdir()
    script = (
        "import signal, agent_harness as ah; signal.signal(2, signal.default_int_handler); ah.compile('k.py')"
    )
    options = {"cwd": tmp_path, "env": os.environ | {"TMPDIR": str(scratch)}, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-c", script], **options) as caller:
        wait_until((tmp_path / "pids").exists)
        pids = [int(pid) for pid in (tmp_path / "pids").read_text().split()]
        os.kill(caller.pid if victim == "caller" else pids[0], number)
    wait_until(lambda: all(map(is_gone, pids)))
    assert not list(scratch.iterdir())


def test_a_build_that_was_given_up_before_it_began_says_nothing(tmp_path, capfd):
    request = Request("plan", "print('built')", "k.py", None, {}, Options("sm_90a", 1), 60)
    fork = multiprocessing.get_context("fork")
    process = fork.Process(target=building.run, args=(request, tmp_path / "removed"))
    process.start()
    process.join()
    assert process.exitcode == 0 and capfd.readouterr() == ("", "")


def test_the_server_can_take_its_shortcuts_and_rehearse():
    """It hides a failure of either, which would only slow each build down."""
    steps = "shortcuts.hurry_tvmscript(); server._rehearse()"
    code = f"from agent_harness.compiler.process import server, shortcuts; {steps}"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

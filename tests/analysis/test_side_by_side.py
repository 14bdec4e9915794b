"""Forks change when work is done, and nothing else."""

import os
import time

import psutil
import pytest

from agent_harness import HarnessError, Kernel, check, compile
from agent_harness.analysis import forks
from agent_harness.analysis.forks import Forks, Job
from agent_harness.compiler.compiling import ahead
from agent_harness.errors import CompileError
from agent_harness.messages import speaking
from agent_harness.task.loading import likely_shapes, load_task


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    monkeypatch.setattr(forks, "MAX_FORKS", 4)


def outcome(work):
    with Forks() as pool:
        pool.submit(job := Job(lambda: work))
        return pool.result(job)


def test_work_runs_in_a_fork_and_what_it_prints_comes_back(capsys):
    assert outcome(lambda: print("hello") or os.getpid()) != os.getpid()
    assert capsys.readouterr().err == "hello\n"


def test_work_that_dies_in_a_fork_is_done_here():
    here = os.getpid()
    assert outcome(lambda: os.getpid() == here or os._exit(1)) is True


@pytest.mark.parametrize("kind", [CompileError, KeyError])
def test_an_error_is_raised_in_its_turn(kind):
    def fail():
        raise kind("no")

    with pytest.raises(kind, match="no"):
        outcome(fail)


def test_nothing_outlives_the_block():
    ours = psutil.Process()
    children, files = ours.children(), ours.num_fds()
    with Forks() as pool:
        pool.submit(*(Job(lambda: lambda: time.sleep(600)) for _ in range(9)))
        assert len(ours.children()) == len(children) + forks.MAX_FORKS
    assert (ours.children(), ours.num_fds()) == (children, files)


def test_a_report_is_the_same_without_forks(monkeypatch):
    together = check("gemm", "overlapped")
    monkeypatch.setattr(forks, "MAX_FORKS", 0)
    in_turn = check("gemm", "overlapped")
    assert together.to_json() | {"seconds": 0} == in_turn.to_json() | {"seconds": 0}
    assert together.into("zh") == in_turn.into("zh")
    assert together.buffers["D"].tobytes() == in_turn.buffers["D"].tobytes()


def test_a_childs_error_has_no_language_until_it_is_shown():
    with pytest.raises(HarnessError, match="must define build") as caught:
        compile(Kernel("k", "k.py", ""))
    with speaking("zh"):
        assert "k.py 必须定义 build()" in str(caught.value)


COUNTING = """
import os
from agent_harness import Buffer, Cuda

def build(n):
    with open(%r, "a") as log:
        print(n, file=log)
    print("built with", os.environ.get("FILL"))
    return Cuda("__global__ void k(float* y) {}", grid=1, block=1, args=[Buffer("y", (n,), "float32")])
"""


def test_a_build_that_was_begun_ahead_serves_unless_what_it_met_has_changed(tmp_path, monkeypatch, capsys):
    kernel, shapes = Kernel("k", "k.py", COUNTING % str(log := tmp_path / "log")), [{"n": 1}, {"n": 2}]
    monkeypatch.setenv("FILL", "0")
    with ahead(kernel, [(shape, 2) for shape in shapes], "sm_90a", None):
        plan = outcome(lambda: compile(kernel, shapes[0], arch="sm_90a", sms=2))
        monkeypatch.setenv("FILL", "1")
        compile(kernel, shapes[1], arch="sm_90a", sms=2)
    assert plan.buffers[0].shape == (1,)
    assert sorted(log.read_text().split()) == ["1", "2", "2"]
    assert capsys.readouterr().err == "built with 0\nbuilt with 1\n"


def test_shapes_are_guessed_only_from_plain_numbers(tmp_path):
    assert likely_shapes("gemm", "large") == list(load_task("gemm").large)
    (path := tmp_path / "task.py").write_text("task = Task(simulated=[{'n': exit()}])")
    assert likely_shapes(path, "simulated") == likely_shapes(path, "large") == []

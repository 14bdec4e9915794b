"""Real kills, real concurrent writers, damage, and archives."""

import lzma
import random
import select
import sqlite3
import subprocess
import sys
import time
from contextlib import closing

import pytest

from agent_harness import HarnessError, bench
from agent_harness.files import shipped
from agent_harness.workflow import Run

WRITER = """
import os, sys
from pathlib import Path
from agent_harness.workflow.record.ledger import Ledger
while True:
    with Ledger(Path(sys.argv[1])).write() as ledger:
        blob = ledger.put(os.urandom(100_000))
        ledger.append("first half", blob=blob)
        ledger.append("second half", blob=blob)
    print(blob, flush=True)
"""
SUBMITTER = """
import sys
from agent_harness.workflow import Run
run = Run(sys.argv[1])
run.task
print("ready", flush=True)
input()
for number in range(5):
    knobs = {"speed": 1000 + number % 2}
    print(run.submit(run.path / "kernel.py", str(number), author=sys.argv[2], knobs=knobs).id)
"""


def python(script, *arguments):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def test_writers_killed_at_random_lose_nothing_that_they_reported(run):
    chance, reported = random.Random(0), set()
    for _ in range(8):
        writers = [python(WRITER, run.ledger.path) for _ in range(2)]
        select.select([writer.stdout for writer in writers], [], [])
        for writer in writers:
            time.sleep(chance.uniform(0, 0.02))
            writer.kill()
            reported.update(writer.communicate()[0].split())
    events = run.state().events[1:]
    assert [event.kind for event in events] == ["first half", "second half"] * (len(events) // 2)
    assert reported and reported <= {event.data["blob"] for event in events}
    assert all(len(run.blob(event.data["blob"])) == 100_000 for event in events)


def test_a_run_killed_before_any_of_its_writes_resumes(tmp_path, data, made_up):
    deaths = int(subprocess.run([sys.executable, data / "killed.py", tmp_path], check=True, stdout=-1).stdout)
    seen = set()
    for moment in range(deaths):
        run = Run(tmp_path / str(moment))
        seen.add(tuple(attempt.verdict for attempt in run.state().attempts))
        if run.resume().waiting:
            run.import_results(made_up.host(run.bundle()))
        run.archive(keep=0)
        attempts = run.state().attempts
        assert [attempt.verdict for attempt in attempts] == ["rejected", "passed"][: len(attempts)]
        assert all(run.blob(blob) for attempt in attempts for blob in attempt.blobs())
        assert all((run.path / f"attempts/{a.id}/kernel.py").exists() != a.archived for a in attempts)
    assert {
        (),
        ("unfinished",),
        ("rejected", "unfinished"),
        ("rejected", "queued"),
        ("rejected", "passed"),
    } <= seen


def test_two_agents_submit_at_once(run, measure):
    agents = {name: python(SUBMITTER, run.path, name) for name in ("one", "two")}
    assert [agent.stdout.readline() for agent in agents.values()] == ["ready\n"] * 2
    for agent in agents.values():
        print(file=agent.stdin, flush=True)
    given = {name: list(map(int, agent.communicate()[0].split())) for name, agent in agents.items()}
    assert sorted(given["one"] + given["two"]) == list(range(1, 11)) and len(run.state().waiting) == 2
    state = measure()
    for name, numbers in given.items():
        mine = [state.attempt(number) for number in numbers]
        assert [(a.author, a.idea, a.verdict) for a in mine] == [(name, str(i), "passed") for i in range(5)]


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        ("PRAGMA user_version = 2", "format version 2, not 1"),
        ("PRAGMA application_id = 0", "not the ledger of a run"),
        ("UPDATE events SET data = replace(data, 'an idea', 'my idea')", "edited at event 2"),
        ("DELETE FROM events WHERE number = 2", "edited at event 2"),
        ("UPDATE blobs SET content = x'00'", "edited in the file"),
        ("DROP TABLE events", "cannot use the ledger"),
    ],
)
def test_a_damaged_or_newer_ledger_is_refused(run, submit, cli, statement, cause):
    submit()
    with closing(sqlite3.connect(run.ledger.path, isolation_level=None)) as db:
        db.execute(statement)
    assert cause in cli("run", "show", "1", "--run", run.path, status=2)


@pytest.mark.parametrize(
    "content", [b"", b"junk" * 100, lzma.compress(b"junk" * 100), lzma.compress(b"x")[:20]]
)
def test_a_file_that_is_no_run_is_refused(run, cli, tmp_path, content):
    for path in (run.ledger.path, tmp_path / "packed.xz"):
        path.write_bytes(content)
        assert path.name in cli("run", "status", "--run", path, status=2)
        assert path.read_bytes() == content


def everything(run):
    return [
        (a.verdict, a.speedup, run.diff(a), [run.blob(b) for b in a.blobs()]) for a in run.state().attempts
    ]


@pytest.fixture
def history(run, submit, measure):
    submit(speed=1000), submit(barrier=False), submit(speed=1300), submit(speed=1100)
    measure()
    submit(speed=1200)
    return everything(run)


def test_archiving_loses_nothing(run, history, cli):
    (run.path / "attempts/2/mine.txt").write_text("a note")
    size = run.ledger.path.stat().st_size
    assert cli("run", "archive", "--keep", "0", "--json", "--run", run.path) == {"archived": [1, 2, 4]}
    assert run.ledger.path.stat().st_size < size and "#2" not in run.state().status()
    left = {path.relative_to(run.path / "attempts").as_posix() for path in run.path.glob("attempts/*/*")}
    assert left == {"2/mine.txt", "3/kernel.py", "5/kernel.py"}
    assert everything(Run(run.path)) == history
    assert run.restore() == [1, 2, 4]
    next(run.path.glob("archive/*.xz")).unlink()
    assert everything(Run(run.path)) == history and (run.path / "attempts/1/kernel.py").exists()


def test_a_packed_run_is_whole_and_can_be_carried_on(run, history, cli, made_up, tmp_path):
    run.archive(keep=0)
    cli("run", "pack", "-o", "run.xz", "--run", run.path)
    packed = Run("run.xz")
    assert everything(packed) == history
    assert str(tmp_path).encode() not in lzma.decompress(packed.path.read_bytes())
    with pytest.raises(HarnessError, match="unpack"):
        packed.submit(packed.kernel(), "more")
    assert "not a packed run" in cli("run", "pack", "-o", run.path / "TASK.md", "--run", run.path, status=2)
    cli("run", "unpack", "run.xz", "copy")
    copy = Run("copy")
    assert [attempt.id for attempt in copy.import_results(made_up.host(copy.bundle()))] == [5]


def test_the_books_search_still_reads_and_agrees_with_its_samples():
    """A ledger of format 1, written with a real GPU's results."""
    run = Run(shipped("book/runs/gemm-tune.xz"))
    state = run.state()
    assert state.best.review == "passed" and not state.waiting and len(state.comparable) == 36
    for attempt in state.comparable:
        assert bench.Evaluation(run.result(attempt.outcome)).speedup == pytest.approx(attempt.speedup)
        assert (attempt.outcome.origin, run.result(attempt.outcome).origin) == ("live", "replayed")

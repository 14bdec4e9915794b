"""Suites: each shape against every rival, on a mock GPU."""

import itertools
import json
from dataclasses import replace

import pytest

from agent_harness import HarnessError, bench, load_kernel, load_task
from agent_harness.bench import evaluation, parts
from agent_harness.bench.envelope import seal
from agent_harness.bench.host import suite as host
from agent_harness.bench.host.worker import execute
from agent_harness.bench.standings.suites import list_suites
from agent_harness.bench.transport import refresh
from agent_harness.cli import main
from agent_harness.task import Task
from agent_harness.workflow import Run

TASK = """
import torch
from agent_harness import Baseline, Buffer, Task, Tolerance


def picky(x, N):
    import numpy

    if N == 96:
        raise ValueError("N must be a power of two")
    return {"y": torch.from_numpy(numpy.multiply(x.numpy(), 2.001, dtype="float32"))}


def absent(x):
    import a_library_that_nobody_has


task = Task(
    name="double",
    inputs=lambda N: [Buffer("x", (N,), "float32")],
    outputs=lambda N: [Buffer("y", (N,), "float32")],
    distributions={
        "normal": lambda rng, N: {"x": torch.randn(N, generator=rng)},
        "positive": lambda rng, N: {"x": torch.rand(N, generator=rng)},
    },
    reference=lambda x: {"y": 2 * x.double()},
    tolerance=Tolerance(1e-3, 1e-3),
    flops=lambda N: N,
    bytes=lambda N: 8 * N,
    baseline=Baseline("mul", lambda x, y: torch.mul(x, 2, out=y)),
    timed=[{"N": 64}],
    simulated=[{"N": 64}],
    suite={"small": {"N": 64}, "odd": {"N": 96}, "big": {"N": 128}},
    rivals=[
        Baseline("picky", picky),
        Baseline(
            "padded",
            lambda wide: wide + wide,
            prepare=lambda x: {"wide": torch.nn.functional.pad(x, (0, 5))},
            finish=lambda wide, N: {"y": wide[:N]},
        ),
        Baseline("absent", absent),
    ],
)
"""
MS = {"candidate": 1, "mul": 4, "picky": 0.5, "padded": 2}


def twice(x, y):
    y.copy_(2 * x)


@pytest.fixture
def files(user_files):
    user_files[0].write_text(TASK)
    return user_files


@pytest.fixture
def measure(monkeypatch, mock_gpu):
    play = host.Rival.play

    def named(rival, *args, **options):
        rival.judge.device.clock = lambda whose: MS.get(whose) or MS[rival.library.name]
        return play(rival, *args, **options)

    monkeypatch.setattr(host.Rival, "play", named)

    def run(experiment, kernel=twice, seconds=0, name="Mock GPU"):
        return [
            execute(parts.hurried(p, seconds), mock_gpu.Device(kernel, MS.get, name, {}))
            for p in parts.split(experiment)
        ]

    return run


def whole(experiment, results):
    return bench.Suite(parts.merge(experiment, [[result] for result in results]))


def command(capsys, *words):
    capsys.readouterr()
    return main(list(map(str, words))), capsys.readouterr().out


def test_each_shape_is_scored_against_its_faster_rival_and_absences_are_told(files, measure):
    experiment = bench.prepare_suite(*files)
    suite = whole(experiment, measure(experiment))
    assert [(m.label, m.rival, m.speedup) for m in suite.hardest] == [
        ("small", "picky", 0.5),
        ("odd", "padded", 2),
        ("big", "picky", 0.5),
    ]
    assert suite.speedup == pytest.approx(0.5 ** (1 / 3)) == suite.against()
    assert (suite.worst.label, suite.against("mul"), suite.against("absent")) == ("small", 4, None)
    odd = {match.rival: match for match in suite.matches if match.label == "odd"}
    assert (odd["picky"].status, odd["picky"].reason) == ("refused", "ValueError: N must be a power of two")
    assert (odd["absent"].status, odd["absent"].speedup) == ("not installed", None)
    assert [build.split()[0] for build in suite.builds.values()] == ["torch", "numpy", "torch"]
    assert (suite.worst.error, suite.worst.rival_error) == (0, pytest.approx(5e-4, rel=0.01))
    assert "absent rival" in suite.flags
    assert "absent (not installed at 3 of the shapes)" in suite._repr_html_()
    assert len(json.loads(json.dumps(suite.to_json()))["rivals"]) == 12


def test_a_rival_is_credited_to_the_package_that_prepared_its_call(tmp_path):
    (path := tmp_path / "task.py").write_text(
        TASK.replace(
            'Baseline("picky", picky)', 'Baseline("a", lambda y: y, prepare=lambda x, N: picky(x, N))'
        )
    )
    assert list(host.packages(load_task(path).rivals[0])) == ["numpy", "torch"]


def test_a_shape_with_no_rival_is_no_win_and_a_wrong_rival_is_flagged(files, measure):
    experiment = bench.prepare_suite(*files)
    alone = TASK.replace("lambda x, y: torch.mul(x, 2, out=y)", "picky").replace("wide + wide", "1 / 0")
    suite = whole(experiment, measure(replace(experiment, source=alone)))
    assert [match.label for match in suite.hardest] == ["small", "big"]
    assert "over 2 shapes of 3" in str(suite.standing)
    wrong = replace(experiment, source=TASK.replace("2.001", "3"))
    assert "picky is" in whole(wrong, measure(wrong)).flags["inexact rival"]


@pytest.mark.parametrize("bad", range(5))
def test_with_no_time_for_the_reference_a_wrong_timed_call_is_still_found(files, measure, bad):
    calls = itertools.count()

    def kernel(x, y):
        y.copy_(2 * x + (next(calls) == bad))

    experiment = bench.prepare_suite(*files, shapes=[{"N": 64}])
    suite = whole(experiment, measure(experiment, kernel))
    assert (suite.rule, suite.speedup, suite.matches[0].status) == ("wrong value", None, "failed")
    assert (f"timed call {bad}" if bad else "checking") in suite.failure


def test_one_reference_is_enough_and_more_time_buys_every_distribution(files, measure, monkeypatch):
    expect, calls = Task.expect, []
    monkeypatch.setattr(Task, "expect", lambda *args: calls.append(1) or expect(*args))
    experiment = bench.prepare_suite(*files, shapes=[{"N": 64}])
    (hurried,) = measure(experiment)
    assert (len(calls), list(hurried.data["checks"][0]["usage"])) == (1, ["normal"])
    (calm,) = measure(replace(experiment, params={**experiment.params, "max_rounds": 4}), seconds=600)
    assert list(calm.data["checks"][0]["usage"]) == ["normal", "positive"]
    assert calm.data["timings"][0]["compared_calls"] == 5


def test_a_key_follows_the_rivals_but_neither_the_time_nor_the_other_shapes(files):
    def keys(source=TASK, **options):
        files[0].write_text(source)
        return parts.split(bench.prepare_suite(*files, **options))[0].key, bench.prepare(*files).key

    assert keys() == keys(seconds=5) == keys(TASK.replace('"odd": {"N": 96}, ', ""))
    edited = keys(TASK.replace("2.001", "2.0"))
    assert (edited[0] == keys()[0], edited[1] == keys()[1]) == (False, True)


def test_a_later_bundle_does_the_rest_and_results_tell_what_is_stale(files, measure, tmp_path, capsys):
    files[0].write_text(TASK.replace('Baseline("absent", absent),', ""))
    bundle, evaluate = tmp_path / "b.zip", ("evaluate", *files, "--suite")
    command(capsys, *evaluate, "--bundle", bundle)
    bench.save(measure(bench.read_bundle(bundle.read_bytes())[0])[0])
    status, text = command(capsys, *evaluate, "--replay")
    assert (status, "2 of 3 shapes have no recording" in text) == (3, True)
    command(capsys, *evaluate, "--rest", "--bundle", bundle)
    rest = bench.read_bundle(bundle.read_bytes())
    assert [part.label["name"] for part in rest] == ["odd", "big"]
    for part in rest:
        bench.save(measure(part)[0])
    assert bench.evaluate(*files, suite=True).worst.speedup == 0.5
    rows = json.loads(command(capsys, "results", "double", "--rivals", "--json")[1])
    wanted = {"task": "double", "kernel": "mine", "gpu": "Mock GPU", "shape": {"N": 64}, "rival": "mul"}
    assert (len(rows), rows[0].items() >= {**wanted, "speedup": 4, "stale": False}.items()) == (9, True)
    text = command(capsys, "results", "double", "--rivals")[1]
    assert all(words in text for words in ("3/3", "0.794", "0.500", "small (picky)", "refused at 1"))
    files[1].write_text(files[1].read_text().replace("-(-N // block)", "-(-N // block) + N // 128"))
    assert [row["stale"] for row in bench.rival_results("double")[::3]] == [False, False, True]
    assert bench.recorded_suite(*files).verdict == "not measured"


def test_a_page_replays_a_suite_with_one_compilation(files, measure, monkeypatch):
    for result in measure(bench.prepare_suite(*files)):
        bench.save(result)
    compile, shapes = evaluation.compile, []
    monkeypatch.setattr(evaluation, "compile", lambda k, s, **o: shapes.append(s) or compile(k, s, **o))
    assert (bench.recorded_suite(*files).verdict, shapes) == ("passed", [{"N": 64}])
    assert bench.recorded_suite(*files, suite={"other": {"N": 96}}).worst.label == "other"
    edited = load_kernel(files[1]).replace("2 * x[i]", "3 * x[i]")
    assert bench.recorded_suite(files[0], edited).verdict == "not measured"


def test_a_replayed_suite_is_listed_whole_for_make_record(files, tmp_path):
    (tmp_path / "page.suite").write_text(json.dumps([*map(str, files), {}]))
    (tmp_path / "other.suite").write_text(json.dumps([*map(str, files), {"suite": {"other": {"N": 32}}}]))
    list_suites(tmp_path)
    assert sorted(part.label["name"] for part in refresh.shown(tmp_path)) == ["N=32", "big", "odd", "small"]


def test_a_run_is_scored_on_the_suite_over_several_bundles(files, measure, tmp_path):
    files[0].write_text(TASK.replace('Baseline("absent", absent),', ""))
    run = Run.create(tmp_path / "run", files[0], suite=True, offline=True)
    assert "the fastest of mul, picky, padded" in (run.path / "TASK.md").read_text()
    run.submit(files[1], "one thread for each element")
    for count, verdict in (3, "queued"), (1, "passed"):
        waiting = bench.read_bundle(run.bundle().read_bytes())
        assert len(waiting) == count
        done = [measure(part)[0].to_json() for part in waiting[:2]]
        (tmp_path / "results").write_bytes(seal("results", done))
        run.import_results(tmp_path / "results")
        assert run.state().attempt(1).verdict == verdict
    assert run.state().best.speedup == pytest.approx(0.5 ** (1 / 3))
    assert "the faster rival" in run.account(run.state().best)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"seconds": 1}, "are for a suite"),
        ({"suite": True, "large": True}, "not both"),
        ({"suite": True, "seconds": -1}, "from 0 to 600"),
        ({"suite": True, "device": "cpu"}, "needs a GPU"),
    ],
)
def test_options_that_do_not_fit_are_refused(files, options, words):
    with pytest.raises(HarnessError, match=words):
        bench.evaluate(*files, **options)

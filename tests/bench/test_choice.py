"""What runs, and what is replayed, with no GPU, on Hopper, on Blackwell and on another card."""

import json
import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from agent_harness import HarnessError, Kernel, bench, load_kernel, service
from agent_harness.bench import remote, store
from agent_harness.bench.transport import dispatch, runner
from agent_harness.bench.transport.choice import settle
from agent_harness.cli import main
from agent_harness.compiler import zoo_kernels
from agent_harness.compiler.needs import needed_by
from agent_harness.plan import ARCHS
from agent_harness.plan import gpu as gpus

CARDS = {
    "none": None,
    "hopper": {"gpu": "Mock Hopper", "arch": "sm_90a", "sms": 114},
    "blackwell": {"gpu": "Mock Blackwell", "arch": "sm_100a", "sms": 148},
    "other": {"gpu": "Mock Ada", "arch": "sm_89", "sms": 128},
    "ultra": {"gpu": "Mock Blackwell Ultra", "arch": "sm_103a", "sms": 148},
    "future": {"gpu": "Mock 13.0", "arch": "sm_130", "sms": 200},
    "old": {"gpu": "Mock Volta", "arch": "sm_70", "sms": 80},
}
OWN = {"sm_90a": "wgmma.fence.sync.aligned;", "sm_100a": "tcgen05.fence::after_thread_sync;"}
TASKS = ["gemm", "grouped_gemm", "kda", "attention"]


def double(x, y):
    y.copy_(2 * x)


@pytest.fixture
def insert(monkeypatch, mock_gpu):
    """Puts a card in this machine, on which every kernel doubles its input."""

    def put(card):
        gpu = CARDS[card]

        def run(experiment):
            result = mock_gpu(experiment, double, rounds=8, name=gpu["gpu"]).result
            return replace(result, machine={**result.machine, **gpu})

        monkeypatch.setattr(gpus, "local_gpu", lambda: gpu)
        monkeypatch.setattr(gpus, "_software_trouble", lambda card: None)
        monkeypatch.setattr(dispatch, "_worker", lambda: SimpleNamespace(run=run))
        monkeypatch.setattr(runner, "run_all", lambda experiments, remote: map(run, experiments))

    return put


@pytest.fixture
def doubling(user_files):
    """A task, and a kernel for it that needs each architecture."""
    task, path = user_files
    plain = load_kernel(path)
    own = {
        arch: plain.replace("  if (i", f'  asm volatile("{text}");\n  if (i') for arch, text in OWN.items()
    }
    return task, {**own, None: plain}


@pytest.mark.parametrize(
    ("card", "arch", "sms"),
    [
        ("none", "sm_90a", None),
        ("hopper", "sm_90a", 114),
        ("blackwell", "sm_100a", 148),
        ("other", "sm_89", 128),
        ("ultra", "sm_103a", 148),
        ("future", "sm_89", 200),
        ("old", "sm_90a", None),
    ],
)
@pytest.mark.parametrize("task", TASKS)
def test_a_task_alone_gets_the_best_kernel_for_the_card(insert, task, card, arch, sms):
    insert(card)
    if (task, arch) == ("grouped_gemm", "sm_89"):  # the zoo has none, so Hopper's is replayed
        with pytest.raises(
            HarnessError, match=r"no grouped_gemm kernel for sm_89: .* sm_90a, sm_100a, sm_103a"
        ):
            settle(task, None, {"arch": arch}, dispatch.target())
        arch, sms = "sm_90a", None
    kernel, options = settle(task, None, {}, dispatch.target())
    assert kernel == bench.pick(task) == bench.pick(task, arch)
    assert kernel.name in zoo_kernels(task) and arch in needed_by(kernel)
    assert (options["arch"], options["sms"]) == (arch, sms)


@pytest.mark.parametrize(
    ("card", "origins"),
    [
        ("none", {"sm_90a": "replayed", "sm_100a": "missing", None: "missing"}),
        ("hopper", {"sm_90a": "live", "sm_100a": "missing", None: "live"}),
        ("blackwell", {"sm_90a": "replayed", "sm_100a": "live", None: "live"}),
        ("other", {"sm_90a": "replayed", "sm_100a": "missing", None: "live"}),
        ("ultra", {"sm_90a": "replayed", "sm_100a": "live", None: "live"}),
        ("future", {"sm_90a": "replayed", "sm_100a": "missing", None: "live"}),
        ("old", {"sm_90a": "replayed", "sm_100a": "missing", None: "missing"}),
    ],
)
def test_a_kernel_runs_live_if_the_card_can_run_it_and_else_is_replayed(
    insert, doubling, mock_gpu, card, origins
):
    task, kernels = doubling
    bench.save(mock_gpu(bench.prepare(task, kernels["sm_90a"]), double, rounds=8, name="Earlier GPU").result)
    insert(card)
    for arch, origin in origins.items():
        evaluation = bench.evaluate(task, kernels[arch])
        assert evaluation.result.origin == origin
        label = {"replayed": "recorded on Earlier GPU", "missing": "not measured"}.get(origin)
        assert (label or f"measured just now on {CARDS[card]['gpu']}") in evaluation._repr_html_()
        assert (evaluation.speedup is None) == (origin == "missing")


def test_a_gpu_without_nvidias_tools_shows_the_recording_and_says_why(insert, doubling, monkeypatch):
    task, kernels = doubling
    insert("hopper")
    experiment = bench.prepare_profile(task, kernels[None], "counters")
    lacking = SimpleNamespace(run=lambda asked: bench.Result.of(asked, "error", "ncu is not on the PATH"))
    monkeypatch.setattr(dispatch, "_worker", lambda: lacking)
    with pytest.raises(HarnessError, match="ncu is not on the PATH"):
        bench.run(experiment)
    bench.save(bench.Result.of(experiment, "ok", machine={"gpu": "Earlier GPU"}))
    assert re.fullmatch(
        "recorded on Earlier GPU.* because ncu is not on the PATH", bench.run(experiment).provenance()
    )


def test_a_server_in_the_environment_is_not_sent_what_it_cannot_run(doubling, monkeypatch):
    task, kernels = doubling
    monkeypatch.setenv("KCORAL_URL", "http://127.0.0.1:1")
    monkeypatch.setattr(service, "health", lambda address: service.Server(str(address), "sm_90", 1, 0, 0))
    monkeypatch.setattr(remote, "run_remote", lambda *_: pytest.fail("it was sent"))
    assert "the server's GPU is sm_90a" in bench.evaluate(task, kernels["sm_100a"]).summary()


@pytest.mark.parametrize(
    ("source", "arch"),
    [
        ("T.ptx.wgmma.fence.sync.aligned()", "sm_90a"),
        (
            '"""As with wgmma.fence."""\nT.ptx["tcgen05.commit"]()  # not wgmma.commit_group',
            "sm_100a sm_103a",
        ),
        ('MMA = {"sm_90a": "wgmma.mma_async", "sm_100a": "tcgen05.mma"}', None),
        ("x = 1", None),
        ("def wgmma.fence(", None),
    ],
)
def test_only_code_decides_what_a_kernel_needs(source, arch):
    assert needed_by(Kernel("k", "k.py", source)) == (tuple(arch.split()) if arch else tuple(ARCHS))


def test_a_task_outside_the_zoo_has_no_best_kernel(user_files):
    with pytest.raises(HarnessError, match="no kernel for the task double: name your kernel file"):
        bench.evaluate(user_files[0])


def test_recording_on_blackwell_adds_to_hoppers_recordings(insert, doubling, tmp_path, monkeypatch, capsys):
    task, kernels = doubling
    shown, book = tmp_path / "shown", tmp_path / "book"
    monkeypatch.setenv("AGENT_HARNESS_SHOWN", str(shown))
    monkeypatch.setattr(store, "book_folder", lambda: book)

    def page():
        return [bench.evaluate(task, kernels[arch], replay=True).gpu for arch in OWN]

    def record(card, *options):
        insert(card)
        status = main(["record", str(shown), "--into", str(book), "--json", *options])
        output = capsys.readouterr()
        return output.err if status else json.loads(output.out)

    insert("none")
    assert page() == [None, None]
    for arch in OWN:
        (packed,) = bench.read_bundle(Path(record("none", "--arch", arch)["bundle"]).read_bytes())
        assert packed.arch == arch
    assert "bundle" in record("old")
    assert len(record("hopper")) == len(record("blackwell", "--prune")) == 1
    assert record("blackwell") == []
    assert page() == ["Mock Hopper", "Mock Blackwell"]


def test_a_later_gpu_is_shown_beside_the_books_own(small, mock_gpu, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "book_folder", lambda: tmp_path / "book")
    for name in (store._BOOK_GPU, "Later GPU"):
        bench.save(mock_gpu(small, rounds=8, name=name).result, tmp_path / "book")
    result = bench.run(small)
    assert result.gpu == store._BOOK_GPU
    assert "Later GPU" in result._repr_html_() and "Later GPU" in bench.Evaluation(result)._repr_html_()
    bench.save(mock_gpu(small, rounds=8, name="Your GPU").result)
    assert bench.run(small).gpu == "Your GPU"

"""The report, the knowledge base and PyTorch."""

import importlib
import re

import pytest
import torch

from agent_harness import HarnessError, load_task
from agent_harness.workflow import load_operator, operator


@pytest.fixture
def reviewed(run, submit, measure):
    submit("mirror each row through shared memory", speed=1200), measure()
    run.review(), measure()


def test_the_report_is_one_file_in_which_users_text_stays_text(run, submit, measure, cli):
    cli("run", "report", "--run", run.path)  # an empty run has one too
    submit("<script>alert(1)</script>"), submit(barrier=False), submit(threads=2048)
    run.submit(
        run.kernel(1).replace("def build", "# </code><img src=x>\ndef build"), "b", knobs={"speed": 1200}
    )
    measure(), submit(speed=1300)
    cli("run", "report", "--run", run.path)
    page = (run.path / "report.html").read_text()
    assert "&lt;script&gt;alert" in page and "<script>alert" not in page and "<img" not in page
    assert not re.search(r"<[^>]*\b(src|href)=|url\(|@import", page)
    for part in ("Progress", "Lineage", "error[race]", "1024 threads", "+speed = 1200", "Mock GPU", "queued"):
        assert part in page


def test_only_a_reviewed_kernel_is_delivered(run, submit, measure, cli):
    submit(), measure()
    for words in (["export", "-o", "fast"], ["promote", "--name", "fast"]):
        assert "has not passed a review" in cli("run", *words, "--run", run.path, status=2)


def test_a_promoted_kernel_is_found_by_its_idea(run, reviewed, cli):
    assert cli("run", "promote", "--name", "mirror", "--json", "--run", run.path) == {
        "entry": "reverse/mirror"
    }
    [hit] = [hit for hit in cli("search", "mirror each row", "--json") if hit["id"] == "reverse/mirror"]
    assert hit["status"] == "microbenchmark"


def test_an_exported_kernel_is_a_pytorch_operator(run, reviewed, cli, tmp_path, monkeypatch):
    assert "cannot be 'my-op'" in cli("run", "export", "-o", "my-op", "--run", run.path, status=2)
    assert "from exported_op import reverse" in cli("run", "export", "-o", "exported_op", "--run", run.path)
    assert "in the way" in cli("run", "export", "-o", "exported_op", "--run", run.path, status=2)
    assert (tmp_path / "exported_op/plans/R=4096.json").is_file()
    monkeypatch.syspath_prepend(tmp_path)
    reverse = importlib.import_module("exported_op").reverse
    x = torch.randn(64, 3).T
    assert torch.equal(reverse(x), x.flip(1))
    assert reverse(torch.empty(9, 64, device="meta")).shape == (9, 64)
    traced = torch.compile(lambda x: reverse(x) + 1, backend="eager", fullgraph=True)
    assert torch.equal(traced(x), x.flip(1) + 1)
    with pytest.raises(HarnessError, match=r"x must be float32\[3, 64\]"):
        reverse(x.double())
    with pytest.raises(HarnessError, match="reverse takes x"):
        reverse(x, x)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        reverse(x.clone().requires_grad_()).sum().backward()


def test_a_kernel_of_the_zoo_is_an_operator_in_one_line():
    A, B = load_task("gemm").draw({"M": 5, "N": 7, "K": 24}, 0).values()
    for gemm in load_operator("gemm", "naive"), load_operator("gemm", "naive"):
        torch.testing.assert_close(gemm(A, B), A @ B.T)
    with pytest.raises(HarnessError, match=r"A must be bfloat16\[5, 8\] on cpu, not bfloat16\[5, 24\]"):
        gemm(A, B[:, :8])
    with pytest.raises(HarnessError, match="gemm takes A"):
        gemm(A, B, Q=1)
    assert load_operator("gemm")(A.to("meta"), B.to("meta")).shape == (5, 7)


def test_the_count_of_packed_sequences_is_read_from_their_offsets():
    assert operator.implied_sizes(load_task("attention_packed"))["B"] == (3, 0, 1)

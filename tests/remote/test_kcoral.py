"""Real KCoral servers in CPU mode, where the simulator executes the plans."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import httpx
import kcoral
import psutil
import pytest

from agent_harness import bench
from agent_harness.bench import remote
from agent_harness.bench.remote import ServiceError, connect, describe, run_remote
from agent_harness.bench.remote_server import start_router, start_server, wait_for_workers
from agent_harness.bench.script import prepare_script
from agent_harness.compiler import Buffer, Cuda, compile
from agent_harness.service import Address

X, Y = (Buffer(name, (32,), "float32") for name in "xy")


def kernel(body):
    source = f"__global__ void k(const float* X, float* Y) {{ int i = threadIdx.x; {body} }}"
    return Cuda(source, grid=1, block=32, args=[X, Y])


def job(plan, diary, first_time=None):
    """Simulate the plan on ones, and note in `diary` which of KCoral's workers did."""
    import os
    import time

    import numpy as np
    import psutil

    import agent_harness
    from agent_harness.analysis import simulate

    is_first, worker = not os.path.exists(diary), psutil.Process().parent().parent()
    with open(diary, "a") as stream:
        print(worker.pid, file=stream)
    if is_first and first_time == "kill the worker":
        worker.kill()
    if is_first and first_time:
        time.sleep(60)
    values = simulate(plan, {"x": np.ones(32, np.float32)}).buffers["y"].tolist()
    return {"y": values, "package": agent_harness.__file__}


def scaling(factor, diary, **options):
    plan = compile(kernel(f"Y[i] = {factor} * X[i];"))
    return replace(prepare_script(job, plan, diary=str(diary), **options), device="cpu")


def runs(diary, wait_for=0):
    deadline = time.monotonic() + 60
    while len(found := diary.read_text().split() if diary.exists() else []) < wait_for:
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return [int(pid) for pid in found]


def program(body):
    made = kcoral.Program()
    module = made.upload(kind="module", source=f"import os, subprocess\ndef main(): {body}")
    made.return_(key="value", value=made.run(fn=made.get_function(module=module, name="main")))
    return made


def ports_of(*services):
    family = [member for s in services for member in (s.process, *s.process.children(recursive=True))]
    found = set()
    for member in family:
        with suppress(psutil.NoSuchProcess):
            found |= {c.laddr.port for c in member.net_connections("tcp") if c.status == psutil.CONN_LISTEN}
    return found


def assert_guarded(url, ports, mark):
    """Nothing runs without the secret by any port, nor with it for a web page. Workers do not get it."""
    address, leave_mark = Address.parse(url), program(f"open({str(mark)!r}, 'w')")
    ours = {"Authorization": f"Bearer {address.secret}"}
    for place, headers, status in [
        *((f"http://127.0.0.1:{port}", {}, 401) for port in ports),
        (address.place, {"Authorization": "Bearer wrong"}, 401),
        (address.place, ours | {"Origin": "https://page.example"}, 403),
        (address.place, ours | {"Host": "page.example"}, 403),
    ]:
        with connect(place) as client, pytest.raises(kcoral.KCoralError) as refusal:
            client._http.headers.update(headers)
            client.execute(leave_mark)
        assert refusal.value.status_code == status
    assert not mark.exists()
    assert httpx.get(f"{address.place}/health?token={address.secret}", trust_env=False).is_success
    for wrong, message in [(address.place, "needs its secret"), (url + "0", "another secret")]:
        with pytest.raises(ServiceError, match=message) as error:
            describe(wrong)
        assert address.secret not in str(error.value)
    with connect(url) as client:
        variables = client.execute(program("return dict(os.environ)"))["value"]
    assert not {"PYTEST_CURRENT_TEST", "KCORAL_NODE_TOKEN"} & variables.keys()
    assert address.secret not in str(variables)


@pytest.fixture(scope="module")
def server():
    with start_server("cpu", sandbox=False) as service:  # the diaries lie outside any sandbox
        yield service


def test_more_clients_than_workers_each_get_their_own_result_once(server, tmp_path, caplog):
    experiments = [scaling(factor, tmp_path / str(factor)) for factor in range(8)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda experiment: run_remote(experiment, server.url), experiments))
    assert [result.data["y"] for result in results] == [[factor] * 32 for factor in range(8)]
    assert [len(runs(tmp_path / str(factor))) for factor in range(8)] == [1] * 8
    assert all("bundle.zip" in result.data["package"] and result.origin == "simulated" for result in results)
    assert "no sandbox" in caplog.text


def test_a_server_admits_only_its_own_clients(server, tmp_path):
    assert_guarded(server.url, ports_of(server), tmp_path / "mark")
    assert "token" not in repr(server)


def test_a_worker_that_dies_costs_one_more_attempt(server, tmp_path):
    diary = tmp_path / "diary"
    assert run_remote(scaling(3, diary, first_time="kill the worker"), server.url).data["y"] == [3] * 32
    assert len(set(runs(diary))) == len(runs(diary)) == 2


def test_a_timeout_is_the_kernels_and_is_not_retried(server, tmp_path):
    experiment = replace(scaling(3, tmp_path / "diary", first_time="sleep"), timeout=3)
    assert run_remote(experiment, server.url).status == "hung"
    assert len(runs(tmp_path / "diary")) <= 1


def test_an_illegal_access_is_a_verdict_and_the_next_request_is_served(
    server, tmp_path, monkeypatch, doubling_task
):
    monkeypatch.setenv("KCORAL_URL", server.url)
    task = tmp_path / "task.py"
    task.write_text(doubling_task("double", [32], 32))
    crashed = bench.evaluate(task, kernel("Y[i + (1 << 28)] = X[i];"))
    assert (crashed.verdict, crashed.result.status) == ("failed", "crashed")
    good = bench.evaluate(task, kernel("Y[i] = 2 * X[i];"))
    assert (good.verdict, good.speedup, good.result.origin) == ("passed", None, "simulated")


def test_a_deadline_ends_the_wait_and_a_frozen_server_is_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "_HEARTBEAT_SECONDS", 1)
    monkeypatch.setattr("agent_harness.service._ANSWER_SECONDS", 1)
    service = start_server("cpu", workers=1, sandbox=False)
    try:
        sleeper = scaling(1, tmp_path / "diary", first_time="sleep")
        with ThreadPoolExecutor(1) as pool:
            first = pool.submit(run_remote, sleeper, service.url, attempts=1)
            runs(tmp_path / "diary", wait_for=1)
            with pytest.raises(ServiceError, match="before the deadline"):
                run_remote(sleeper, service.url, deadline=0.5)
            service.process.suspend()
            with pytest.raises(ServiceError, match="is down: it does not answer"):
                first.result(timeout=30)
    finally:
        service.kill()


def test_a_node_killed_in_mid_request_leaves_the_work_to_the_other(tmp_path, monkeypatch):
    monkeypatch.setenv("KCORAL_NODE_TOKEN", "a secret for this test")
    options = {"workers": 1, "sandbox": False}
    with (
        start_router() as router,
        start_server("cpu", join=router.url, **options) as a,
        start_server("cpu", join=Address.parse(router.url).place, **options) as b,
        ThreadPoolExecutor(2) as pool,
    ):
        wait_for_workers(router.url, 2)
        ports = ports_of(router, a, b)
        assert len(ports) == 4
        assert_guarded(router.url, ports, tmp_path / "mark")
        victim, bystander = tmp_path / "victim", tmp_path / "bystander"
        interrupted = pool.submit(run_remote, scaling(5, victim, first_time="sleep"), router.url)
        owners = psutil.Process(runs(victim, wait_for=1)[0]).parents()
        undisturbed = pool.submit(run_remote, scaling(7, bystander), router.url)
        runs(bystander, wait_for=1)
        (node,) = [node for node in (a, b) if node.process.pid in [owner.pid for owner in owners]]
        node.kill()
        assert (interrupted.result().data["y"], undisturbed.result().data["y"]) == ([5] * 32, [7] * 32)
        assert (len(runs(victim)), len(runs(bystander))) == (2, 1)


def test_serve_reports_itself_obeys_its_timeout_and_leaves_nothing_running(tmp_path):
    command = [sys.executable, "-m", "agent_harness", "serve", "--json", "--port", "0", "--device", "cpu"]
    command += ["--workers", "1", "--no-sandbox", "--max-timeout", "0.2"]
    environment = {**os.environ, "KCORAL_NODE_ID": "must be ignored", "KCORAL_TOKEN": "chosen-for-this-test"}
    with (
        (tmp_path / "log").open("w") as log,
        psutil.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True, env=environment) as process,
    ):
        try:
            ready = json.loads("".join(process.stdout.readline() for _ in range(5)))
            assert ready["url"].startswith("http://127.0.0.1:") and ready["sandbox"] is False
            assert describe(ready["url"]).device == ready["mode"] == "cpu"
            with pytest.raises(ServiceError, match="--max-timeout"):
                run_remote(scaling(1, tmp_path / "diary", first_time="sleep"), ready["url"])
            family = process.children(recursive=True)
            assert ready["url"].endswith("/?token=chosen-for-this-test")
        finally:
            process.send_signal(signal.SIGTERM)
    assert process.returncode == 0
    _, alive = psutil.wait_procs(family, timeout=1)
    assert [member for member in alive if member.status() != psutil.STATUS_ZOMBIE] == []
    said = (tmp_path / "log").read_text()
    assert "warning: no sandbox" in said and "chosen-for-this-test" not in said


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGHUP])
def test_nothing_outlives_serve_or_shows_its_secret(number, tmp_path):
    """As a node, which has the most processes, with a router that is not there and a child gone astray."""
    secret = "on-the-command-line"
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        command = [sys.executable, "-m", "agent_harness", "serve", "--json", "--port", "0", "--device", "cpu"]
        command += ["--workers", "1", "--no-sandbox"]
        command += ["--join", f"127.0.0.1:{deaf.getsockname()[1]}/?token={secret}"]
        environment = {**os.environ, "TMPDIR": str(tmp_path)}
        with psutil.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
            try:
                url = json.loads("".join(process.stdout.readline() for _ in range(5)))["url"]
                stray = "subprocess.Popen(['sleep', '60'], start_new_session=True); os.system('sleep 60')"
                with ThreadPoolExecutor(1) as pool, connect(url) as client:
                    if number == signal.SIGKILL:  # any other signal would wait for the request
                        pool.submit(client.execute, program(stray))
                        while [p.name() for p in process.children(recursive=True)].count("sleep") < 2:
                            time.sleep(0.05)
                    family = [process, *process.children(recursive=True)]
                    assert secret not in str([(member.cmdline(), member.environ()) for member in family])
                    process.send_signal(number)
            except BaseException:
                process.kill()
                raise
    _, alive = psutil.wait_procs(family[1:], timeout=5)
    assert [member for member in alive if member.status() != psutil.STATUS_ZOMBIE] == []
    assert list(tmp_path.iterdir()) == []


def test_a_worker_knows_how_many_the_server_keeps_though_fewer_are_ready(server):
    with connect(server.url) as client:
        for _ in range(2):  # the first worker has retired by the second request
            assert client.execute(program("return os.environ['AGENT_HARNESS_IDLE_WORKERS']"))["value"] == "2"

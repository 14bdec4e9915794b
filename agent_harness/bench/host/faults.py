"""Runs a planted fault and its fix, plainly and under each tool of compute-sanitizer.

Each run is a process of its own, without torch: a fault may ruin its CUDA context, and the sanitizer makes
every library slow to load.
"""

import base64
import json
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from agent_harness.bench.experiment import Experiment
from agent_harness.bench.host.tools import find_tool, require_support
from agent_harness.messages import user_error
from agent_harness.plan import Plan
from agent_harness.plan.driver import DriverError, call
from agent_harness.plan.launch import LoadedPlan

TOOLS = ("memcheck", "racecheck", "synccheck", "initcheck")
PROCESS_LIMIT = 40


def run(experiment: Experiment, device: Any) -> dict[str, Any]:
    """By version: the `outcomes` of plain runs, and what each tool reported, which is empty if nothing."""
    sanitizer = find_tool("compute-sanitizer")
    versions = experiment.params["versions"]
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(10) as pool:
        request = Path(folder) / "experiment.json"
        request.write_text(json.dumps(experiment.to_json()))

        def child(version: str, tool: str) -> Any:
            command = [sys.executable, "-m", __name__, str(request), version, tool]
            if tool in TOOLS:
                quiet = ["--show-backtrace", "no", "--report-api-errors", "no", "--print-limit", "1"]
                command = [sanitizer, "--tool", tool, *quiet, *command]
            done = subprocess.run(command, capture_output=True, text=True, timeout=PROCESS_LIMIT)
            require_support(done.stdout)
            outcomes = re.search(r"outcomes: (.*)", done.stdout)
            if not outcomes:
                output = done.stdout + done.stderr
                raise user_error(
                    "{tool} of the {version} kernel: {output}",
                    tool=tool,
                    version=version,
                    output=output[-600:],
                )
            return sanitizer_report(done.stdout) if tool in TOOLS else json.loads(outcomes[1])

        jobs = {v: {tool: pool.submit(child, v, tool) for tool in ("outcomes", *TOOLS)} for v in versions}
        found = {version: {tool: job.result() for tool, job in jobs[version].items()} for version in versions}
    about = subprocess.run([sanitizer, "--version"], capture_output=True, text=True).stdout
    return {**found, "sanitizer": "".join(re.findall(r"Version (\S+)", about))}


def sanitizer_report(log: str) -> list[str]:
    """The first lines of what compute-sanitizer reported, or none if its summary counts nothing."""
    summary = re.search(r"(?:ERROR|RACECHECK) SUMMARY: (\d+)", log)
    if not summary:
        raise user_error("compute-sanitizer did not finish: {log}", log=log[-600:])
    lines = re.findall(r"(?m)^========= (?!COMPUTE-SANITIZER)(.*\S)", log[: summary.start()])
    return lines[:6] if int(summary[1]) else []


def _outcome(loaded: LoadedPlan, inputs: dict, expected: dict, tolerance: float, poison: bool) -> str:
    buffers = {buffer.name: buffer for buffer in loaded.plan.buffers}
    addresses = {name: int(call("cuMemAlloc", buffer.nbytes)) for name, buffer in buffers.items()}

    def fetch(name: str) -> np.ndarray:
        array = np.empty(buffers[name].shape, buffers[name].dtype)
        call("cuMemcpyDtoH", array.ctypes.data, addresses[name], array.nbytes)
        return array.ravel()

    for name, text in inputs.items():
        call("cuMemcpyHtoD", addresses[name], base64.b64decode(text), buffers[name].nbytes)
    for name in expected if poison else ():
        call("cuMemsetD8", addresses[name], 0xFF, buffers[name].nbytes)
    run = loaded.bind(addresses)
    run(0)
    try:
        call("cuCtxSynchronize")
    except DriverError:
        return "crashed"
    if "gave_up" in buffers and fetch("gave_up")[0]:
        return "hung"
    wanted = {name: np.frombuffer(base64.b64decode(expected[name]), buffers[name].dtype) for name in expected}
    right = all(np.allclose(fetch(name), wanted[name], rtol=tolerance, atol=0) for name in wanted)
    return "right" if right else "wrong"


def _outcomes(plan: Plan, params: dict[str, Any], tool: str) -> list[str]:
    """Run until the first hang or crash. Poison would hide an unwritten output from initcheck."""
    loaded, outcomes = LoadedPlan(plan, device=0), []
    call("cuCtxPushCurrent", call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", 0)))
    for inputs, expected in params["runs"]:
        outcomes.append(_outcome(loaded, inputs, expected, params["tolerance"], poison=tool != "initcheck"))
        if outcomes[-1] in ("hung", "crashed"):
            break
    return outcomes


if __name__ == "__main__":
    _, path, chosen, under = sys.argv
    asked = Experiment.from_json(json.loads(Path(path).read_text()))
    chosen_plan = asked.plans[asked.params["versions"].index(chosen)]
    print("outcomes:", json.dumps(_outcomes(chosen_plan, dict(asked.params), under)), flush=True)

"""The process that holds the GPU. It runs one experiment after another until a kernel ruins its context."""

import json
import os
import sys
import time
import traceback
from collections.abc import Callable
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Any

import torch

from agent_harness.bench.experiment import Experiment
from agent_harness.bench.host.device import Device, KernelStopped, open_device
from agent_harness.bench.result import HostLacks, Result
from agent_harness.bench.wording import during, stored
from agent_harness.errors import HarnessError
from agent_harness.messages import Message, message_in, msg, use_language, verbatim
from agent_harness.plan.gpu import obstacle

# A kind of experiment is performed by `run(experiment, device)` of the module of its name, or of this one.
_RUN_BY = {"evaluate": "judge", "planted": "faults"}


def execute(
    experiment: Experiment,
    device: str | Device = "gpu",
    report: Callable[[Message], None] = lambda stage: None,
) -> Result:
    """Run an experiment in this process. Whatever goes wrong becomes the result's status."""
    began = time.monotonic()
    doing: Message | None = None
    found: dict[str, Any] = {}

    def stage(now: Message) -> None:
        nonlocal doing
        doing = now
        report(now)

    try:
        if isinstance(device, str):
            name = "cpu" if experiment.device == "cpu" else device
            if name == "gpu" and (reason := obstacle(experiment.arch)):
                raise HarnessError(reason)
            device = open_device(name)
        found = {"machine": device.machine, "origin": "live" if "gpu" in device.machine else "simulated"}
        device.begin(stage)
        module = import_module(f"{__package__}.{_RUN_BY.get(experiment.kind, experiment.kind)}")
        data = module.run(experiment, device)
        files = data.pop("files", {}) if isinstance(data, dict) and experiment.kind != "script" else {}
        found |= {"data": json.loads(json.dumps(data, allow_nan=False)), "files": files}
        status, message = "ok", verbatim("")
    except KernelStopped as stopped:
        status, message = stopped.status, during(message_in(stopped), doing)
    except Exception as error:
        status, message = "error", _explained(error, doing)
        if isinstance(error, HostLacks) or _out_of_memory(error):
            found["data"] = {"host_lacks": True}
    return Result.of(experiment, status, message, seconds=round(time.monotonic() - began, 2), **found)


def _explained(error: Exception, doing: Message | None) -> Message:
    if _out_of_memory(error):
        return during(msg("the GPU has too little free memory"), doing)
    if isinstance(error, HarnessError):
        return message_in(error)
    frame = traceback.extract_tb(error.__traceback__)[-1]
    place = f"{os.path.basename(frame.filename)}:{frame.lineno}"
    return during(verbatim(f"{type(error).__name__}: {error} ({place})"), doing)


def _out_of_memory(error: BaseException | None) -> bool:
    """Also behind an error that blames the task, whose code it was that asked."""
    return bool(error and (isinstance(error, torch.OutOfMemoryError) or _out_of_memory(error.__context__)))


def serve(connection: Connection, device: str) -> None:
    """Answer the supervisor's requests: progress, then a result with whether this process can go on."""

    def send(**message: Any) -> None:
        connection.send_bytes(json.dumps(message).encode())

    while True:
        request = json.loads(connection.recv_bytes())
        try:
            experiment = Experiment.from_json(request)
        except HarnessError as error:
            send(refused=str(error))
            continue
        result = execute(experiment, device, lambda stage: send(stage=[stage.into("en"), stored(stage)]))
        fit = not result.gpu or (result.status not in ("crashed", "hung") and open_device("gpu").end())
        send(result=result.to_json(), fit=fit)


if __name__ == "__main__":
    use_language("en")  # results are stored, so their text is the same in every locale
    try:
        serve(Connection(int(sys.argv[1])), sys.argv[2])
    except (EOFError, ConnectionError):
        os._exit(0)  # the supervisor is gone; an orderly exit would wait for a kernel that hangs

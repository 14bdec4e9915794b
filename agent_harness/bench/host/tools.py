"""Run a plan once under one of NVIDIA's tools, in a process that does nothing else.

That process has no torch, so the tool sees only our kernels, and each buffer is an allocation of its own
exact size: inside one of torch's pools, an access past the end would look legal.
"""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from glob import glob
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any

from agent_harness.bench.experiment import Experiment
from agent_harness.bench.records import SourceLine
from agent_harness.bench.result import HostLacks
from agent_harness.messages import msg, user_error
from agent_harness.plan import Plan
from agent_harness.plan.codec import plan_from_json, plan_to_json
from agent_harness.plan.driver import DriverError, call
from agent_harness.plan.launch import LoadedPlan

if TYPE_CHECKING:
    from agent_harness.bench.host.device import Call, Device

FINISHED = "the plan was launched"
# Where installers leave the tools, none of which is put on the PATH.
_INSTALLED = (
    "/usr/local/cuda/bin",
    "/usr/local/cuda-*/bin",
    "/opt/cuda/bin",
    "/opt/nvidia/nsight-compute/*",
    "/usr/local/NVIDIA-Nsight-Compute*",
)


def find_tool(name: str) -> str:
    """On the PATH, else in the environment's toolkit, beside Python, or where installers put it."""
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), sys.prefix]
    folders = [os.environ.get("PATH", ""), *(f"{home}/bin" for home in homes if home)]
    for pattern in _INSTALLED:  # the newest release first
        folders += sorted(glob(pattern), key=lambda path: [-int(n) for n in re.findall(r"\d+", path)])
    if path := shutil.which(name, path=os.pathsep.join(filter(None, folders))):
        return path
    raise HostLacks(
        msg(
            "{name} is not installed on the GPU's host (it comes with the CUDA toolkit: put it on the PATH, "
            "or set CUDA_HOME)",
            name=name,
        )
    )


def draw_inputs(experiment: Experiment, device: Device) -> dict[str, Any]:
    """Inputs like those that `evaluate` times on."""
    if device.torch == "cpu":
        raise user_error("profiling needs a GPU, and this server runs the simulator")
    return dict(experiment.task.draw(experiment.params["shape"], 0, device.torch))


def set_up(experiment: Experiment, device: Device, folder: Path) -> Call:
    """Put the plan and its inputs in `folder`. Returns a function that runs the plan here, with no tool."""
    import torch

    from agent_harness.bench.host.arena import Arena

    (plan,), inputs = experiment.plans, draw_inputs(experiment, device)
    (folder / "plan.json").write_text(plan_to_json(plan), encoding="utf-8")
    for number, buffer in enumerate(plan.buffers):
        if (tensor := inputs.get(buffer.name)) is not None:
            if buffer.strides:
                tensor = tensor.new_zeros(buffer.span)
                tensor.as_strided(buffer.shape, buffer.strides).copy_(inputs[buffer.name])
            tensor.reshape(-1).view(torch.uint8).cpu().numpy().tofile(folder / f"{number}.bin")

    def run_plainly() -> None:
        arena = Arena(plan.buffers, device)
        arena.reset(inputs)
        start = device.load(plan, arena.tensors)
        start()
        device.wait()

    return run_plainly


def launch_command() -> list[str]:
    """Runs the plan that `set_up` left in the working directory."""
    return [sys.executable, "-P", "-c", f"from {__name__} import launch; launch()"]


def run_tool(command: Sequence[str], folder: Path, seconds: float) -> str:
    """What the command printed, without the name of our scratch folder."""
    try:
        done = subprocess.run(
            command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=seconds
        )
    except subprocess.TimeoutExpired:
        name = PurePath(command[0]).name
        raise user_error(
            "{name} needed more than {seconds:g} s; try a smaller --shape", name=name, seconds=seconds
        ) from None
    return done.stdout.decode(errors="replace").replace(f"{folder}/", "")


def require_support(log: str) -> None:
    """Given what compute-sanitizer printed. It refuses a GPU newer than itself, and some virtual machines."""
    if "Device not supported" in log:
        raise HostLacks(
            msg("compute-sanitizer could not check the kernel on this host: device not supported")
        )


def source_line(plan: Plan, file: str, line: int) -> SourceLine:
    """A place that a tool names, with its text: a recording stays readable when lines have since moved."""
    name = PurePath(file).name
    texts = [text for path, text in plan.sources.items() if ascii_name(path) == name]
    excerpt = texts[0].split("\n")[line - 1 : line] if texts else []
    return {"file": name, "line": line, "text": "".join(excerpt).strip()[:200]}


def ascii_name(path: str) -> str:
    """A source file's name as a cubin spells it."""
    return re.sub(r"[^ -~]|[\"\\]", "_", PurePath(path).name)


def launch() -> None:
    """The whole life of the process that the tool watches."""
    plan = plan_from_json(Path("plan.json").read_bytes())
    call("cuInit", 0)
    call("cuCtxPushCurrent", call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", 0)))
    addresses = {buffer.name: int(call("cuMemAlloc", max(buffer.nbytes, 1))) for buffer in plan.buffers}
    for number, buffer in enumerate(plan.buffers):
        if (path := Path(f"{number}.bin")).exists():
            call("cuMemcpyHtoD", addresses[buffer.name], path.read_bytes(), buffer.nbytes)
    run = LoadedPlan(plan, device=0).bind(addresses)
    try:
        run(0)
        call("cuCtxSynchronize")
    except DriverError as error:
        print(FINISHED, "and then", error)
    else:
        print(FINISHED)

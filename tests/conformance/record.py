"""Record what a Hopper GPU gives for every case.

    python -m tests.conformance.record pack cases.zip     # anywhere: compiles the cases
    python -m tests.conformance.record run cases.zip      # on the GPU: needs NumPy and cuda-bindings

The second command writes tests/conformance/fixtures/GPU.zip, which the tests then hold the simulator to.
"""

import argparse
import dataclasses
import datetime
import io
import json
import multiprocessing
import re
import sys
import zipfile
from pathlib import Path

import numpy as np

from agent_harness.plan.codec import plan_from_json, plan_to_json
from agent_harness.plan.driver import DriverError, call
from agent_harness.plan.launch import LoadedPlan

VERSION = 1
FIXTURES = Path(__file__).parent / "fixtures"


def all_cases():
    from . import programs, scalar, tensor

    return scalar.CASES | tensor.CASES | programs.CASES


def read_fixture(path):
    """The fixture's manifest, and each case's output by name."""
    with zipfile.ZipFile(path) as archive:
        manifest = json.loads(archive.read("manifest.json"))
        if manifest["version"] != VERSION:
            raise ValueError(f"{path} has version {manifest['version']}, and these tests read {VERSION}")
        return manifest, {name: np.frombuffer(archive.read(name), np.uint8) for name in manifest["keys"]}


def pack(path):
    from agent_harness.compiler.toolkit import assemble

    keys = {}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, build in all_cases().items():
            case, contents = build(), io.BytesIO()
            plan = dataclasses.replace(case.plan, modules=(assemble(case.module, "sm_90a", {}),))
            np.savez(contents, **case.contents)
            archive.writestr(f"{name}.json", plan_to_json(plan))
            archive.writestr(f"{name}.npz", contents.getvalue())
            keys[name] = case.key
        archive.writestr("keys.json", json.dumps(keys))


def execute(path, name):
    """Run one case. Returns its output and the GPU's description."""
    with zipfile.ZipFile(path) as archive:
        plan = plan_from_json(archive.read(f"{name}.json"))
        contents = dict(np.load(io.BytesIO(archive.read(f"{name}.npz"))))
    loaded = LoadedPlan(plan, device=0)
    device = call("cuDeviceGet", 0)
    call("cuCtxSetCurrent", call("cuDevicePrimaryCtxRetain", device))
    addresses = {buffer: int(call("cuMemAlloc", data.nbytes)) for buffer, data in contents.items()}
    for buffer, data in contents.items():
        call("cuMemcpyHtoD", addresses[buffer], data.ctypes.data, data.nbytes)
    loaded.bind(addresses)(0)
    out = contents["out"]
    call("cuMemcpyDtoH", out.ctypes.data, addresses["out"], out.nbytes)
    gpu = call("cuDeviceGetName", 100, device).split(b"\0")[0].decode()
    return out.tobytes(), {"gpu": gpu, "driver_cuda_version": call("cuDriverGetVersion")}


def run(path, folder):
    with zipfile.ZipFile(path) as archive:
        keys = json.loads(archive.read("keys.json"))
    outputs, machine, worker = {}, {}, multiprocessing.Pool(1)
    for name in keys:
        try:
            outputs[name], machine = worker.apply_async(execute, (path, name)).get(timeout=10)
        except (DriverError, multiprocessing.TimeoutError) as error:
            print(f"{name}: {error!r}", file=sys.stderr)
            worker.terminate()  # a fault leaves its CUDA context unusable
            worker = multiprocessing.Pool(1)
    worker.terminate()
    if outputs:
        manifest = {"version": VERSION, **machine, "date": str(datetime.date.today())}
        manifest["keys"] = {name: keys[name] for name in outputs}
        folder.mkdir(exist_ok=True)
        target = folder / (re.sub(r"\W+", "-", machine["gpu"].lower()) + ".zip")
        with zipfile.ZipFile(target, "w", zipfile.ZIP_LZMA) as archive:
            for name, data in {"manifest.json": json.dumps(manifest, indent=1), **outputs}.items():
                archive.writestr(name, data)
        print(f"recorded {len(outputs)} of {len(keys)} cases in {target}")
    return len(outputs) == len(keys)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("step", choices=["pack", "run"])
    parser.add_argument("file", type=Path)
    parser.add_argument("--into", type=Path, default=FIXTURES, help="the folder for the fixture")
    options = parser.parse_args()
    if options.step == "pack":
        pack(options.file)
    elif not run(options.file, options.into):
        sys.exit(1)

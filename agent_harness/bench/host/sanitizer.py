"""compute-sanitizer on one call of a plan, with one finding for each cause and its Python lines."""

from __future__ import annotations

import re
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from agent_harness.bench.experiment import Experiment
from agent_harness.bench.host import tools
from agent_harness.bench.records import Sanitized, SanitizerFinding, SanitizerLog
from agent_harness.messages import msg, user_error
from agent_harness.plan import Plan

if TYPE_CHECKING:
    from agent_harness.bench.host.device import Device

_PREFIX = "========= "
_PRINT_LIMIT = 200
_SUMMARY = re.compile(r"(?:ERROR|RACECHECK) SUMMARY: (\d+)")
_PLACE = re.compile(r"\+0x[0-9a-f]+ in (.+?):(\d+)")
_VARYING = re.compile(r"0x[0-9a-f]+|\(\d+,\d+,\d+\)|\[\d+ hazards?\]")


def run(experiment: Experiment, device: Device) -> Sanitized:
    from agent_harness.bench.host.device import KernelStopped

    tool = experiment.params["tool"]
    with tempfile.TemporaryDirectory() as scratch:
        run_plainly = tools.set_up(experiment, device, Path(scratch))
        command = [tools.find_tool("compute-sanitizer"), "--tool", tool]
        command += ["--show-backtrace", "no", "--report-api-errors", "no", "--print-limit", str(_PRINT_LIMIT)]
        try:
            run_plainly()  # under the tool, a kernel that hangs looks like one that is merely slow
        except KernelStopped as stopped:
            if stopped.status == "hung":
                raise
        device.stage(msg("running {title}", title=tool))
        log = tools.run_tool([*command, *tools.launch_command()], Path(scratch), experiment.timeout * 0.8)
    return {"tool": tool, **read_log(log, experiment.plans[0]), "files": {f"{tool}.log": log.encode()}}


def read_log(log: str, plan: Plan) -> SanitizerLog:
    """`count` is the tool's own total. A log counts as clean only if the plan ran and the tool says so."""
    summary, launched = _SUMMARY.search(log), re.search(rf"{tools.FINISHED}(?: and then (.*))?", log)
    tools.require_support(log)
    if not summary or not launched:
        raise user_error(
            "compute-sanitizer could not check the kernel on this host:\n{log}", log=log.strip()[-800:]
        )
    lines = [line for line in log[: summary.start()].splitlines() if line.startswith(_PREFIX.strip())]
    text = "\n".join(line[len(_PREFIX) :].rstrip() for line in lines if "COMPUTE-SANITIZER" not in line)
    findings: dict[Any, SanitizerFinding] = {}
    for report in filter(None, map(str.strip, text.split("\n\n"))):
        places = list(dict.fromkeys(_PLACE.findall(report)))
        cause = _VARYING.sub("", report.partition("\n")[0]), *places
        locations = [tools.source_line(plan, file, int(line)) for file, line in places]
        # An unrolled loop repeats one line of source at many addresses.
        message = "\n".join({_VARYING.sub("", line): line for line in report.splitlines()}.values())
        findings.setdefault(cause, {"message": message, "locations": locations, "reports": 0})["reports"] += 1
    if launched[1] and not findings:
        findings["crash"] = {"message": f"the kernel crashed: {launched[1]}", "locations": [], "reports": 1}
    return {"count": max(int(summary[1]), len(findings)), "findings": list(findings.values())}

"""Nsight Compute's counters for one call of a plan, cut down to those that decide the next step."""

from __future__ import annotations

import csv
import io
import re
import tempfile
from collections import Counter, defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from agent_harness.bench.experiment import Experiment
from agent_harness.bench.host import tools
from agent_harness.bench.records import CountedLaunch, CountedLines, Counters
from agent_harness.bench.result import HostLacks
from agent_harness.messages import msg, user_error
from agent_harness.plan import Plan

if TYPE_CHECKING:
    from agent_harness.bench.host.device import Device

REPORT = "report.ncu-rep"
_PEAK = ".avg.pct_of_peak_sustained_elapsed"
# How busy each part of the chip was, as a share of its peak over the kernel's whole duration.
_USE = {
    "tensor cores": "sm__pipe_tensor_cycles_active" + _PEAK,
    "instruction issue": "sm__issue_active" + _PEAK,
    "L1 and shared memory": "l1tex__throughput" + _PEAK,
    "L2": "lts__throughput" + _PEAK,
    "DRAM": "gpu__dram_throughput" + _PEAK,
}
_FACTS = {
    "ns": "gpu__time_duration.sum",
    "sm_hz": "sm__cycles_elapsed.avg.per_second",
    "ctas": "launch__grid_size",
    "sms": "device__attribute_multiprocessor_count",
    "registers": "launch__registers_per_thread",
    "warps_per_sm": "sm__warps_active.avg.per_cycle_active",
    "dram_bytes": "dram__bytes.sum",
    "l2_hit_percent": "lts__t_sector_hit_rate.pct",
    "local_loads": "smsp__inst_executed_op_local_ld.sum",
    "local_stores": "smsp__inst_executed_op_local_st.sum",
}
# Columns of ncu's source page. "Excess" is what a better access pattern would not have needed.
_BY_LINE = {
    "samples": "# Samples",
    "shared_wavefronts": "L1 Wavefronts Shared",
    "shared_excess": "L1 Wavefronts Shared Excessive",
    "global_sectors": "L2 Theoretical Sectors Global",
    "global_excess": "L2 Theoretical Sectors Global Excessive",
    "local_sectors": "L2 Theoretical Sectors Local",
}
# The source page shortens the names that the metrics give to stall reasons.
_SHORT_NAMES = {
    **{unit: f"{unit}_throttle" for unit in ("lg", "mio", "tex")},
    **{f"{length}_sb": f"{length}_scoreboard" for length in ("long", "short")},
    **{"math": "math_pipe_throttle", "imc": "imc_miss", "no_inst": "no_instructions"},
    **{"dispatch": "dispatch_stall", "sleep": "sleeping"},
}
_LINES_KEPT = 8
_REFUSALS = {
    "ERR_NVGPUCTRPERM": msg(
        "the driver keeps this GPU's counters for administrators. Run as root (in a "
        "container, with CAP_SYS_ADMIN; under KCoral, with `serve --no-sandbox`), or load the nvidia module "
        "with NVreg_RestrictProfilingToAdminUsers=0"
    ),
    "LibraryNotLoaded": msg("ncu cannot reach the driver's profiler, as happens in some virtual machines"),
    "not supported on device": msg("this release of ncu is older than the GPU"),
    "driver resource was unavailable": msg(
        "another profiler or monitor, such as DCGM, is using the counters"
    ),
}


def run(experiment: Experiment, device: Device) -> Counters:
    (plan,) = experiment.plans
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        run_plainly = tools.set_up(experiment, device, folder)
        ncu = tools.find_tool("ncu")
        run_plainly()  # so that a crash or a hang is reported as the kernel's
        (folder / "sources").mkdir()
        for path, text in plan.sources.items():
            (folder / "sources" / tools.ascii_name(path)).write_text(text, encoding="utf-8")
        # By default ncu would lock the GPU's clocks, which changes them for everyone who shares it.
        options = ["--clock-control", "none", "--set", "full", "--import-source", "yes"]
        options += ["--source-folders", "sources", "--metrics", ",".join([*_USE.values(), *_FACTS.values()])]
        device.stage(msg("running {title}", title="ncu"))
        command = [ncu, *options, "--export", REPORT, *tools.launch_command()]
        check_log(tools.run_tool(command, folder, experiment.timeout * 0.8), (folder / REPORT).exists())
        launches = read_report(ncu, folder / REPORT, plan)
        return {"launches": launches, "files": {REPORT: (folder / REPORT).read_bytes()}}


def check_log(log: str, has_report: bool) -> None:
    for symptom, cause in _REFUSALS.items():
        if symptom in log:
            raise HostLacks(
                msg("no counters: {cause} ({symptom}); a timeline needs none", cause=cause, symptom=symptom)
            )
    if "==ERROR==" in log or not has_report:
        raise user_error("ncu could not profile the kernel:\n{log}", log=log.strip()[-800:])


def read_report(ncu: str, report: Path, plan: Plan) -> list[CountedLaunch]:
    def page(*options: str) -> str:
        command = [ncu, "--import", report.name, "--csv", "--print-units", "base", *options]
        return tools.run_tool(command, report.parent, 60)

    launches = []
    for number, metrics in enumerate(read_metrics(page("--page", "raw"))):
        one = ["--launch-skip", str(number), "--launch-count", "1"]
        lines = read_lines(page("--page", "source", "--print-source", "cuda,sass", *one), plan)
        launches.append(cast(CountedLaunch, {**metrics, **lines}))
    if not launches:
        raise user_error("ncu's report holds no kernel")
    return launches


def read_metrics(raw_page: str) -> list[dict[str, Any]]:
    """An entry for each launch. A counter that the GPU could not give is None, never 0."""
    launches = []
    for row in _without_log(raw_page, csv.DictReader):
        if not row["ID"]:  # the row of units
            continue
        use = {part: _number(row.get(metric)) for part, metric in _USE.items()}
        samples = Counter[str]()
        for metric, value in row.items():
            if reason := re.fullmatch(r"smsp__pcsamp_warps_issue_stalled_(\w+)(?<!_not_issued)", metric):
                samples[reason[1]] = int(_number(value) or 0)
        launches.append(
            {
                "kernel": row["Kernel Name"],
                **{name: _number(row.get(metric)) for name, metric in _FACTS.items()},
                "use": {
                    part: None if value is None else round(value / 100, 4) for part, value in use.items()
                },
                "stalls": {name: round(n / samples.total(), 4) for name, n in samples.most_common() if n},
            }
        )
    return launches


def read_lines(source_page: str, plan: Plan) -> CountedLines:
    """The `totals` of one launch, and the source `lines` that most samples or wasted accesses fall on."""
    by_line: dict[tuple[str, int], Counter[str]] = defaultdict(Counter)
    file, columns = "", []
    for row in _without_log(source_page, csv.reader):
        if row[0] == "File Path":
            file = row[1]
        elif row[0] == "Line No":
            columns = row
        elif row[0].isdigit():
            # From the right, since ncu does not escape the quotes in a line of source.
            values = {name: int(_number(v) or 0) for name, v in zip(columns[::-1], row[::-1], strict=False)}
            counts = by_line[file, int(row[0])]
            counts.update({name: values.get(column, 0) for name, column in _BY_LINE.items()})
            counts.update({name: n for name, n in values.items() if re.fullmatch(r"stall_\w+", name)})
    totals = {name: sum(counts[name] for counts in by_line.values()) for name in _BY_LINE}

    def weight(counts: Counter[str]) -> float:
        wasted = ("shared_excess", "shared_wavefronts"), ("global_excess", "global_sectors")
        shares = [*wasted, ("samples", "samples"), ("local_sectors", "local_sectors")]
        return max(counts[part] / max(totals[whole], 1) for part, whole in shares)

    lines = []
    for (file, line), counts in sorted(by_line.items(), key=lambda item: -weight(item[1]))[:_LINES_KEPT]:
        stalls = [name for name, n in counts.most_common() if n and name.startswith("stall_")]
        stall = _SHORT_NAMES.get(stalls[0][6:], stalls[0][6:]) if stalls else None
        if weight(counts) >= 0.01:
            lines.append(
                {**tools.source_line(plan, file, line), **{k: counts[k] for k in _BY_LINE}, "stall": stall}
            )
    return cast(CountedLines, {"totals": totals, "lines": sorted(lines, key=lambda line: -line["samples"])})


def _without_log(page: str, reader: Any) -> Any:
    return reader(line for line in io.StringIO(page) if line.startswith('"'))


def _number(text: str | None) -> float | None:
    match = re.match(r"\d[\d,]*(\.\d+)?(?![\dx])", text or "")
    if not match:
        return None
    return float(match[0].replace(",", "")) if match[1] else int(match[0].replace(",", ""))

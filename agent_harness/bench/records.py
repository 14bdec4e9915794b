"""The JSON that a GPU's host sends back and recordings keep: the forms of `Result.machine` and `data`."""

from typing import NotRequired, TypedDict

from agent_harness.bench.wording import Wording
from agent_harness.task import Shape

INTERRUPTION_US = 100  # a longer one is another process's turn on the GPU


class Machine(TypedDict, total=False):
    """The simulator has only `versions`, and a result that no device made has nothing."""

    gpu: str
    arch: str
    sms: int
    l2_bytes: int
    max_sm_mhz: int
    max_memory_mhz: int
    peak_flops: float | None
    peak_bandwidth: float | None
    cuda: str
    driver: str | None
    versions: dict[str, str]


class Conditions(TypedDict):
    """What may have disturbed a series of timed calls."""

    sm_mhz: list[int] | None  # the lowest and the highest
    throttles: list[str]
    other_processes: int
    longest_interruption_us: float
    late_launches: int


# An evaluation


class Case(TypedDict):
    shape: Shape
    role: str  # "timed", "checked", "holdout" or "large"
    plan: int  # among the experiment's, as is the rival's
    against: NotRequired[int]


class Check(Case):
    code_hash: str
    usage: dict[str, float]  # the worst element's share of the tolerance, by distribution
    slices: NotRequired[list[tuple[str, int, int]]]


class Roofline(TypedDict):
    compute_ms: float | None  # None where the GPU's peak is not known
    memory_ms: float | None
    floor_ms: float


class RivalRace(TypedDict):
    name: str
    status: str  # "timed", "refused" or "not installed"
    reason: str
    packages: dict[str, str]
    ns: list[int]
    usage: float | None
    error: float | None


class Race(Case, Roofline):
    """The samples of one timed shape. In a suite, the baseline is the fastest of the `rivals`."""

    flops: int
    bytes: int
    ns: list[int]
    baseline_ns: list[int]
    opened: str  # "1" for each round that the candidate opened
    compared_calls: int
    usage: float
    baseline_usage: float
    conditions: Conditions
    rivals: NotRequired[list[RivalRace]]
    first_usage: NotRequired[float]  # this and `error` are for the inputs that the rivals' are for
    error: NotRequired[float]


class Draw(TypedDict, total=False):
    """The inputs of a call, and what the call was for. Empty before the first."""

    stage: str
    stage_wording: Wording
    distribution: str
    seed: int


class Failure(Case, Draw):
    rule: str
    message: str
    wording: NotRequired[Wording]


class Judgement(TypedDict):
    failure: Failure | None
    checks: list[Check]
    timings: list[Race]


# A timeline


class Stage(TypedDict):
    name: str
    warps: list[int]
    count: int
    share: float  # of the lifetime of the warps that enter it, with the ranges inside it
    mean_cycles: float
    median_cycles: int
    p95_cycles: int


class WarpTrack(TypedDict):
    warp: int
    end: int
    spans: list[list[int]]  # name, depth, start and length in cycles


class CtaTracks(TypedDict):
    cta: int
    sm: int
    start_ns: int
    warps: list[WarpTrack]


class TracedLaunch(TypedDict):
    kernel: str
    start_ns: int
    ns: int
    ghz: float
    sms: int
    tail: float  # the share of the launch for which the average SM is idle at its end
    dropped_events: int
    unmatched_events: int
    names: list[str]
    stages: list[Stage]
    ctas: list[CtaTracks]


class Timeline(TypedDict):
    plain_ns: list[int]
    traced_ns: list[int]
    launches: list[TracedLaunch]
    conditions: NotRequired[Conditions]


# The counters


class SourceLine(TypedDict):
    file: str
    line: int
    text: str


class Counts(TypedDict):
    """An excess is what a better access pattern would not have needed."""

    samples: int
    shared_wavefronts: int
    shared_excess: int
    global_sectors: int
    global_excess: int
    local_sectors: int


class CountedLine(SourceLine, Counts):
    stall: str | None


class CountedLines(TypedDict):
    totals: Counts
    lines: list[CountedLine]


class CountedLaunch(CountedLines):
    """A counter that the GPU could not give is None, never 0."""

    kernel: str
    ns: float | None
    sm_hz: float | None
    ctas: float | None
    sms: float | None
    registers: float | None
    warps_per_sm: float | None
    dram_bytes: float | None
    l2_hit_percent: float | None
    local_loads: float | None
    local_stores: float | None
    use: dict[str, float | None]  # each part of the chip's share of its peak
    stalls: dict[str, float]


class Counters(TypedDict):
    launches: list[CountedLaunch]
    files: NotRequired[dict[str, bytes]]  # the worker moves these to `Result.files`


# The sanitizer


class SanitizerFinding(TypedDict):
    message: str
    locations: list[SourceLine]
    reports: int


class SanitizerLog(TypedDict):
    count: int  # the tool's own total
    findings: list[SanitizerFinding]


class Sanitized(SanitizerLog):
    tool: str
    files: NotRequired[dict[str, bytes]]

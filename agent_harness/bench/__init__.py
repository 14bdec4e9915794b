"""Measurement: one experiment runs on this GPU, through KCoral or in a bundle, or is replayed."""

from agent_harness._lazy import exports

_HOMES = {
    "Evaluation": "evaluation",
    "Experiment": "experiment",
    "Profile": "profiling.profile",
    "Result": "result",
    "Suite": "evaluation",
    "estimate": "speedup",
    "evaluate": "evaluation",
    "measure": "script",
    "open_device": "host.device",
    "pack": "bundle",
    "pick": "transport.choice",
    "prepare": "evaluation",
    "prepare_large": "evaluation",
    "prepare_profile": "profiling.request",
    "prepare_suite": "evaluation",
    "profile": "profiling.request",
    "read_bundle": "bundle",
    "read_results": "bundle",
    "recorded_suite": "standings.suites",
    "recordings": "store",
    "results": "standings.evaluations",
    "rival_results": "standings.suites",
    "run": "transport.dispatch",
    "save": "store",
}
__getattr__, __dir__, __all__ = exports(__name__, _HOMES)

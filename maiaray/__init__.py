"""An emulator of Maia accelerators in which one instruction moves the bytes and takes the time.

The names here and in `lang`, `operators`, `collectives`, `extending` and `torch` are the public
interface. They load on first use, which keeps `maiaray --help` quick.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from maiaray.errors import Finding, HostError, InputError, MaiarayError, ProgramError

if TYPE_CHECKING:
    from maiaray.api.collective import CollectiveRun, collective
    from maiaray.api.compare import Comparison, compare
    from maiaray.api.estimate import Estimate, estimate
    from maiaray.api.export import Export, export
    from maiaray.api.gemm import gemm
    from maiaray.api.generate import Completion, Generation, generate
    from maiaray.api.open_run import Trace, open_run
    from maiaray.api.plan import Plan, plan
    from maiaray.api.pod import PodStatus, pod, pod_down, pod_status, pod_up
    from maiaray.api.replay import Replay, replay
    from maiaray.api.report import Report, report
    from maiaray.api.run import KernelRun, run
    from maiaray.api.serve import Serving, serve
    from maiaray.api.system import SystemInfo, list_systems, system
    from maiaray.api.traffic import TrafficRun, traffic
    from maiaray.emulator.fabric.congestion_api import CongestionControl, PathChoice
    from maiaray.emulator.runtime.ray.actor_pool import LivePod
    from maiaray.serving.engine.policies import Router, Scheduler
    from maiaray.studies.calibrate import Calibration, calibrate
    from maiaray.studies.sweep import Sweep, sweep
    from maiaray.studies.tune import Tuning, tune
    from maiaray.studies.validate import Validation, validate
    from maiaray.systems import System, load_system

_PACKAGES = ("lang", "operators", "collectives", "extending")
_MODULES = {
    "api.estimate": ("Estimate", "estimate"),
    "api.export": ("Export", "export"),
    "api.open_run": ("Trace", "open_run"),
    "api.generate": ("Completion", "Generation", "generate"),
    "api.gemm": ("gemm",),
    "api.traffic": ("TrafficRun", "traffic"),
    "api.plan": ("Plan", "plan"),
    "api.replay": ("Replay", "replay"),
    "emulator.runtime.ray.actor_pool": ("LivePod",),
    "emulator.fabric.congestion_api": ("CongestionControl", "PathChoice"),
    "api.report": ("Report", "report"),
    "api.serve": ("Serving", "serve"),
    "serving.engine.policies": ("Router", "Scheduler"),
    "api.pod": ("PodStatus", "pod", "pod_down", "pod_status", "pod_up"),
    "api.compare": ("Comparison", "compare"),
    "studies.calibrate": ("Calibration", "calibrate"),
    "studies.validate": ("Validation", "validate"),
    "studies.tune": ("Tuning", "tune"),
    "studies.sweep": ("Sweep", "sweep"),
    "api.collective": ("CollectiveRun", "collective"),
    "api.run": ("KernelRun", "run"),
    "api.system": ("SystemInfo", "list_systems", "system"),
    "systems": ("System", "load_system"),
}

__all__ = [
    "Calibration",
    "CollectiveRun",
    "Comparison",
    "Completion",
    "CongestionControl",
    "Estimate",
    "Export",
    "Finding",
    "Generation",
    "HostError",
    "InputError",
    "KernelRun",
    "LivePod",
    "MaiarayError",
    "PathChoice",
    "Plan",
    "PodStatus",
    "ProgramError",
    "Replay",
    "Report",
    "Router",
    "Scheduler",
    "Serving",
    "Sweep",
    "System",
    "SystemInfo",
    "Trace",
    "TrafficRun",
    "Tuning",
    "Validation",
    "calibrate",
    "collective",
    "compare",
    "estimate",
    "export",
    "gemm",
    "generate",
    "list_systems",
    "load_system",
    "open_run",
    "plan",
    "pod",
    "pod_down",
    "pod_status",
    "pod_up",
    "replay",
    "report",
    "run",
    "serve",
    "sweep",
    "system",
    "traffic",
    "tune",
    "validate",
]


def __getattr__(name: str) -> object:
    if name in (*_PACKAGES, "torch"):
        return import_module(f"maiaray.{name}")
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"maiaray.{module}"), name)
    raise AttributeError(f"module 'maiaray' has no attribute {name!r}")


def __dir__() -> list[str]:
    """Without `torch`, so that tools which look at every name do not need PyTorch."""
    return [*__all__, *_PACKAGES, *(name for name in globals() if name.startswith("__"))]

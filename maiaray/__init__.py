"""An emulator of Maia accelerators in which one instruction moves the bytes and takes the time.

The names here and in `lang`, `operators`, `collectives`, `extending` and `torch` are the public
interface. They load on first use, which keeps `maiaray --help` quick.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from maiaray.errors import Finding, HostError, InputError, MaiarayError, ProgramError

if TYPE_CHECKING:
    from maiaray.api.calibration import Calibration, calibrate
    from maiaray.api.collectives import CollectiveRun, collective
    from maiaray.api.comparison import Comparison, compare
    from maiaray.api.estimation import Estimate, estimate
    from maiaray.api.exporting import Export, export
    from maiaray.api.generation import Completion, Generation, generate
    from maiaray.api.multiplication import gemm
    from maiaray.api.patterns import TrafficRun, traffic
    from maiaray.api.planning import Plan, plan
    from maiaray.api.pods import LivePod, PodStatus, pod, pod_down, pod_status, pod_up
    from maiaray.api.reading import Trace, open_run
    from maiaray.api.replaying import Replay, replay
    from maiaray.api.reporting import Report, report
    from maiaray.api.running import KernelRun, run
    from maiaray.api.serving import Serving, serve
    from maiaray.api.sweeping import Sweep, sweep
    from maiaray.api.systems import SystemInfo, list_systems, system
    from maiaray.api.tuning import Tuning, tune
    from maiaray.api.validation import Validation, validate
    from maiaray.fabric.schemes import CongestionControl, PathChoice
    from maiaray.serving.policies import Router, Scheduler
    from maiaray.systems import System, load_system

_PACKAGES = ("lang", "operators", "collectives", "extending")
_MODULES = {
    "api.estimation": ("Estimate", "estimate"),
    "api.exporting": ("Export", "export"),
    "api.reading": ("Trace", "open_run"),
    "api.generation": ("Completion", "Generation", "generate"),
    "api.multiplication": ("gemm",),
    "api.patterns": ("TrafficRun", "traffic"),
    "api.planning": ("Plan", "plan"),
    "api.replaying": ("Replay", "replay"),
    "fabric.schemes": ("CongestionControl", "PathChoice"),
    "api.reporting": ("Report", "report"),
    "api.serving": ("Serving", "serve"),
    "serving.policies": ("Router", "Scheduler"),
    "api.pods": ("LivePod", "PodStatus", "pod", "pod_down", "pod_status", "pod_up"),
    "api.comparison": ("Comparison", "compare"),
    "api.calibration": ("Calibration", "calibrate"),
    "api.validation": ("Validation", "validate"),
    "api.tuning": ("Tuning", "tune"),
    "api.sweeping": ("Sweep", "sweep"),
    "api.collectives": ("CollectiveRun", "collective"),
    "api.running": ("KernelRun", "run"),
    "api.systems": ("SystemInfo", "list_systems", "system"),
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

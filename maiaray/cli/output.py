"""Standard output: a result as JSON or for people."""

import json
import os
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any, TypeVar

from maiaray.cli.printing.brief import counted
from maiaray.errors import HostError, ProgramError

T = TypeVar("T")

_PRINTERS = {
    "Generation": "models.print_generation",
    "Estimate": "models.print_estimate",
    "Gain": "models.print_gain",
    "Serving": "serving.print_serving",
    "Plan": "serving.print_plan",
    "KernelRun": "runs.print_kernel_run",
    "CollectiveRun": "runs.print_collective",
    "TrafficRun": "runs.print_traffic",
    "Replay": "runs.print_replay",
    "Comparison": "searches.print_comparison",
    "Sweep": "searches.print_sweep",
    "Tuning": "searches.print_tuning",
    "Validation": "validation.print_validation",
    "Calibration": "validation.print_calibration",
    "Uncertainty": "validation.print_uncertainty",
    "SystemInfo": "systems.print_system",
    "Report": "brief.print_report",
    "Export": "brief.print_export",
}
"""By name, so that a command loads only its own, and none for JSON."""


def show_result(result: Any, as_json: bool) -> None:
    """Any command's. What it found wrong is then raised."""
    show(result, as_json, result.to_json(), _print)
    if getattr(result, "passed", None) is False:
        missed = [each.name for each in result.rows if each.passed is False]
        raise ProgramError(f"{counted(len(missed), 'row')} missed. The first: {missed[0]}.")
    if findings := getattr(result, "findings", ()):
        raise ProgramError("\n\n".join(map(str, findings)))
    if stranded := getattr(result, "rejections", {}).get("no replica left"):
        raise ProgramError(f"The faults left no replica for {counted(stranded, 'request')}.")
    if getattr(result, "correct", None) is False:
        raise ProgramError("The data that the chips ended with is wrong.")


def _print(result: Any) -> None:
    for part in (result, getattr(result, "gain", None), getattr(result, "uncertainty", None)):
        if part is not None:
            module, function = _PRINTERS[type(part).__name__].split(".")
            getattr(import_module(f"maiaray.cli.printing.{module}"), function)(part)


def show(result: T, as_json: bool, data: dict[str, Any], render: Callable[[T], object]) -> None:
    try:
        if as_json:
            print(json.dumps(data))
        else:
            render(result)
        sys.stdout.flush()
    except BrokenPipeError:
        raise  # Typer ends quietly when a reader such as `head` has had enough.
    except OSError as error:
        # Otherwise Python would try again as it exits, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise HostError(f"Cannot write to standard output: {error.strerror}.") from error

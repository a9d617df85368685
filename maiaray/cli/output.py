"""Standard output: a result as JSON or for people."""

import json
import os
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from maiaray.errors import HostError, ProgramError

T = TypeVar("T")


def show_result(result: Any, as_json: bool) -> None:
    """Any command's. What it found wrong is then raised."""
    from maiaray.cli import (
        answers,
        fidelity_results,
        model_results,
        results,
        serving_results,
        systems,
    )
    from maiaray.cli.text import counted

    render: Callable[[Any], None] = {
        "Generation": model_results.print_generation,
        "Estimate": model_results.print_estimate,
        "Serving": serving_results.print_serving,
        "Plan": serving_results.print_plan,
        "KernelRun": results.print_kernel_run,
        "Comparison": answers.print_comparison,
        "Sweep": answers.print_sweep,
        "Tuning": answers.print_tuning,
        "CollectiveRun": results.print_collective,
        "TrafficRun": results.print_traffic,
        "Replay": results.print_replay,
        "Validation": fidelity_results.print_validation,
        "Calibration": fidelity_results.print_calibration,
        "SystemInfo": systems.print_system,
    }[type(result).__name__]  # type: ignore[assignment]
    show(result, as_json, result.to_json(), render)
    if (gain := getattr(result, "gain", None)) and not as_json:
        show(gain, False, {}, model_results.print_gain)
    if not as_json and (found := getattr(result, "uncertainty", None)):
        show(found, False, {}, fidelity_results.print_uncertainty)
    if getattr(result, "passed", None) is False:
        missed = [each.name for each in result.rows if each.passed is False]
        raise ProgramError(f"{counted(len(missed), 'row')} missed. The first: {missed[0]}.")
    if findings := getattr(result, "findings", ()):
        raise ProgramError("\n\n".join(map(str, findings)))
    if stranded := getattr(result, "rejections", {}).get("no replica left"):
        raise ProgramError(f"The faults left no replica for {counted(stranded, 'request')}.")
    if getattr(result, "correct", None) is False:
        raise ProgramError("The data that the chips ended with is wrong.")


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

"""The `report` command."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from maiaray.cli.options import JsonOption
from maiaray.cli.output import show

if TYPE_CHECKING:
    from maiaray.api.report import Report


def report(
    run: Annotated[str, Argument(help="A run's folder.")],
    out: Annotated[
        str | None, Option(metavar="FILE", help="By default, report.html in the run's folder.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Say what limits a run, and write a page that shows it."""
    from maiaray.api import report

    result = report.report(run, out)
    show(result, as_json, result.to_json(), _print_report)


def _print_report(result: Report) -> None:
    from maiaray.systems.units import format_time

    print(f"{result.finding} {result.advice}".strip())
    if result.partial:
        print("The run is partial: this covers only what it had recorded.")
    if result.time_ps:
        estimated = ", estimated from operations (--detail instructions makes it exact)"
        print(f"\nCritical path{'' if result.exact else estimated}")
        for cause, ps in sorted(result.critical_path_ps.items(), key=lambda each: -each[1]):
            if ps:
                print(f"  {cause:16}  {format_time(ps):>9}  {ps / result.time_ps:6.1%}")
    print(f"\nReport  {result.path}")

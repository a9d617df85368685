"""The commands that set the emulator against measurements."""

from typing import Annotated, Any

from typer import Argument, Option

from maiaray.cli.options import Flags, JsonOption, emulating, flag
from maiaray.cli.output import show_result

_CACHE: Flags = {"cache": flag(str | None, None, "Where serving's costs are kept.", "DIR")}
_UNUSED = ("profile", "faults", "detail")


@emulating(_CACHE, defaults=False, without=(*_UNUSED, "seed"))
def validate(
    files: Annotated[list[str] | None, Argument(help="The same as --measurements.")] = None,
    measurements: Annotated[
        list[str] | None, Option(metavar="FILE", help="CSV, or nccl-tests' output. Repeatable.")
    ] = None,
    quick: Annotated[bool, Option("--quick", help="Leave out the slow published rows.")] = False,
    tolerance: Annotated[
        str | None, Option(metavar="25%", help="Fail if a measurement is further off.")
    ] = None,
    *,
    shared: dict[str, Any],
    as_json: JsonOption = False,
) -> None:
    """Set the emulator against Maia 200's published figures, or against your measurements."""
    from maiaray.api import validate

    given = (measurements or []) + (files or [])
    show_result(validate.validate(given, quick=quick, tolerance=tolerance, **shared), as_json)


@emulating(_CACHE, without=(*_UNUSED, "out"))
def calibrate(
    files: Annotated[list[str], Argument(help="Measurements: CSV, or nccl-tests' output.")],
    fit: Annotated[
        list[str] | None,
        Option(metavar="KEY", help="A parameter to fit; by default the usual ones. Repeatable."),
    ] = None,
    hold_out: Annotated[float, Option(help="The share of the rows that is not fitted.")] = 0.5,
    fit_rows: Annotated[int, Option(help="The most cases of each kind that are.")] = 96,
    out: Annotated[
        str | None, Option(metavar="FILE", help="By default NAME-calibrated.yaml.")
    ] = None,
    *,
    shared: dict[str, Any],
    as_json: JsonOption = False,
) -> None:
    """Fit a system's assumed parameters to measurements, and write a system file."""
    from maiaray.api import calibrate

    result = calibrate.calibrate(
        files, fit=fit or (), hold_out=hold_out, fit_rows=fit_rows, out=out, **shared
    )
    show_result(result, as_json)

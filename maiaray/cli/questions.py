"""The commands that ask what to change: compare, sweep and tune."""

from typing import Annotated, Any

from typer import Argument, Option

from maiaray.cli.options import (
    RUN_FLAGS,
    ArgumentsOption,
    JsonOption,
    emulating,
    named_values,
)
from maiaray.cli.output import show_result


def compare(
    first: Annotated[str, Argument(help="A run's folder.")],
    second: Annotated[str, Argument(help="Another.")],
    as_json: JsonOption = False,
) -> None:
    """Show which settings differ between two runs, and where the time moved."""
    from maiaray.api import compare

    show_result(compare.compare(first, second), as_json)


@emulating(RUN_FLAGS, defaults=False)
def sweep(
    file: Annotated[str, Argument(help="A workload in YAML, or a kernel in Python.")],
    over: Annotated[
        list[str],
        Option(metavar="KEY=A,B,C", help="A system's parameter, or a key or argument. Repeatable."),
    ],
    arguments: ArgumentsOption = None,
    metric: Annotated[str | None, Option(help="The figure to plot; by default the time.")] = None,
    *,
    shared: dict[str, Any],
    as_json: JsonOption = False,
) -> None:
    """Run a workload at each of some values, into one table and a plot."""
    from maiaray.api import sweep

    given = named_values(arguments)
    show_result(sweep.sweep(file, over, given, metric=metric, **shared), as_json)


@emulating(without=("detail",))
def tune(
    file: Annotated[str, Argument(help="A kernel in Python.")],
    arguments: ArgumentsOption = None,
    over: Annotated[
        list[str] | None,
        Option(metavar="NAME=A,B,C", help="Values to try, in place of the file's. Repeatable."),
    ] = None,
    trials: Annotated[int, Option(help="The most settings to try.")] = 48,
    *,
    shared: dict[str, Any],
    as_json: JsonOption = False,
) -> None:
    """Search a kernel's parameters for the quickest setting that is right."""
    from maiaray.api import tune

    given = named_values(arguments)
    show_result(tune.tune(file, given, over=over or (), trials=trials, **shared), as_json)

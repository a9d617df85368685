"""The results of compare, sweep and tune, as people read them."""

from __future__ import annotations

from collections import Counter
from typing import TYPE_CHECKING

from maiaray.analysis.figure_format import format_figure
from maiaray.cli.printing.brief import counted
from maiaray.cli.printing.text import print_facts, print_table
from maiaray.systems.units import PS_PER_S, format_seconds, format_time

if TYPE_CHECKING:
    from maiaray.api.compare import Comparison
    from maiaray.studies.sweep import Sweep
    from maiaray.studies.tune import Tuning

_MOST_ROWS, _MOST_LETTERS = 8, 60
_NOTABLE = 0.01


def print_comparison(result: Comparison) -> None:
    print(result.finding)
    rows = [[each.key, _brief(each.first), _brief(each.second)] for each in result.settings]
    if rows:
        print_table(["Setting", "First", "Second"], rows)
    else:
        print("\nNo setting differs.")
    least_ps = _NOTABLE * abs(result.time_s[1] - result.time_s[0]) * PS_PER_S
    for name, moves in result.moved.items():
        rows = [
            [
                each.name,
                format_time(each.first_ps),
                format_time(each.second_ps),
                "+" * (each.change_ps > 0) + format_time(each.change_ps),
            ]
            for each in moves[:_MOST_ROWS]
            if abs(each.change_ps) > least_ps
        ]
        if rows and (len(moves) > 1 or name == "link"):
            print_table([f"Critical path by {name}", "First", "Second", "Change"], rows)
    if result.moved and not result.exact:
        print("\nCauses are estimated from operations. With --detail instructions they are exact.")
    rows = [
        [each.key, format_figure(each.key, each.first), format_figure(each.key, each.second)]
        for each in result.figures
        if None not in (each.first, each.second)
    ]
    if rows and not result.moved:
        print_table(["Figure", "First", "Second"], rows)


def print_sweep(result: Sweep) -> None:
    print(result.finding)
    rows = [
        [
            *each.values.values(),
            format_figure(result.metric, each.figures.get(result.metric)),
            each.limit or "failed",
        ]
        for each in result.rows
    ]
    print_table([*result.over, result.metric, "Limit"], rows)
    for each in [each for each in result.rows if each.error][:_MOST_ROWS]:
        print(f"\nAt {', '.join(each.values.values())}: {each.error}")
    print()
    print_facts({"Table": f"{result.run_dir}/sweep.arrow", "Plot": f"{result.run_dir}/report.html"})


def print_tuning(result: Tuning) -> None:
    print(result.finding)
    sound = sorted(
        (each for each in result.trials if not each.discarded), key=lambda each: each.time_s or 0
    )
    rows = [
        [
            *map(str, each.arguments.values()),
            format_seconds(each.time_s or 0),
            f"{each.peak_share or 0:.1%}",
        ]
        for each in sound[:_MOST_ROWS]
    ]
    print_table([*result.best.arguments, "Time", "Of peak"], rows)
    discarded = Counter(each.discarded for each in result.trials if each.discarded)
    for kind, count in discarded.items():
        first = next(each for each in result.trials if each.discarded == kind)
        setting = ", ".join(f"{name}={value}" for name, value in first.arguments.items())
        reason = (first.reason or "").partition("\n")[0]
        print(f"\n{count} discarded as {kind}, such as {setting}:\n{reason}")
    settings = counted(result.candidates, "setting")
    tried = f"{len(result.trials):,} of {settings} in {result.wall_s:.1f} s"
    print()
    print_facts({"Tried": tried, "Trace": result.run_dir})


def _brief(value: object) -> str:
    if isinstance(value, list):
        value = ", ".join(map(str, value)) or None
    text = f"{value:.4g}" if isinstance(value, float) else "-" if value is None else str(value)
    text = "".join(each if each.isprintable() else " " for each in text[: _MOST_LETTERS + 1])
    return text if len(text) <= _MOST_LETTERS else f"{text[:_MOST_LETTERS]}..."

"""Showing systems on a terminal."""

from collections.abc import Sequence
from itertools import groupby

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from maiaray.api.system import SystemInfo
from maiaray.systems.settings import TAGS, USER_TAG

_TAG_STYLES = {"P": "green", "R": "cyan", "D": "blue", "A": "yellow", USER_TAG: "bold magenta"}
_FLOPS_PER_TFLOP = 10**12


def print_system(info: SystemInfo) -> None:
    """Print a system's peak rates, then every parameter with its tag and source."""
    console = Console(highlight=False)
    peaks = ", ".join(f"{dtype} {_tflops(peak)}" for dtype, peak in info.peak_flops_per_s.items())
    console.print(_literal(info.name, "bold"))
    if info.description:
        console.print(_literal(info.description))
    console.print(f"Chips: {info.chips}. Clock profile: {info.profile}.")
    console.print(info.wiring, "A link is named by its ends and its number, such as 0:1.3.")
    console.print(f"Peak TFLOP/s per chip: {peaks}.")

    table = _table()
    table.add_column("Key", no_wrap=True)
    table.add_column("Value", max_width=15, overflow="fold")
    table.add_column("Tag", no_wrap=True)
    table.add_column("Source or reason", overflow="fold")
    for _, section in groupby(info.parameters, lambda parameter: parameter.key.partition(".")[0]):
        if table.rows:
            table.add_row()
        for parameter in section:
            mark = "*" if parameter.inherited_from else ""
            ends = parameter.range_text
            ranged = f" Range: {ends[0]} to {ends[1]}." if ends and ends[0] != ends[1] else ""
            table.add_row(
                _literal(parameter.key),
                _literal(parameter.text),
                _literal(parameter.tag + mark, _TAG_STYLES.get(parameter.tag, "")),
                _literal(parameter.source + ranged),
            )
    console.print()
    console.print(table)
    console.print()
    console.print("Tags: " + ", ".join(f"{tag} {meaning}" for tag, meaning in TAGS.items()) + ".")
    if bases := sorted({parameter.inherited_from for parameter in info.parameters} - {""}):
        names = " or ".join(bases)
        console.print(_literal(f"* Inherited from {names}, which the tag and source are about."))
    console.print("Change a value with --set KEY=VALUE.")


def print_systems(infos: Sequence[SystemInfo]) -> None:
    """Print one row for each system."""
    dtypes = list(dict.fromkeys(dtype for info in infos for dtype in info.peak_flops_per_s))
    table = _table()
    table.add_column("System", no_wrap=True)
    for heading in ("Chips", *dtypes):
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column("Description", overflow="fold")
    for info in infos:
        peaks = (_tflops(info.peak_flops_per_s[dtype]) for dtype in dtypes)
        table.add_row(_literal(info.name), str(info.chips), *peaks, _literal(info.description))
    console = Console(highlight=False)
    console.print(table)
    console.print()
    console.print("Rates are peak TFLOP/s per chip. `maiaray system NAME` shows every number.")


def _table() -> Table:
    return Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)


def _tflops(flops_per_s: int) -> str:
    tflops = flops_per_s / _FLOPS_PER_TFLOP
    return f"{tflops:,.0f}" if tflops >= 100 else f"{tflops:.3g}"


def _literal(text: str, style: str = "") -> Text:
    """Text from a user's file, kept from acting as Rich markup or terminal escapes."""
    return Text("".join(char if char.isprintable() else " " for char in text), style=style)

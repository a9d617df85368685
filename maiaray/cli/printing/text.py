"""Facts and tables for people to read."""

from collections.abc import Mapping, Sequence

from rich.console import Console
from rich.table import Table

_ANY_WIDTH = 10_000


def print_facts(facts: Mapping[str, str]) -> None:
    width = max(map(len, facts))
    for name, fact in facts.items():
        print(f"{name:{width}}  {fact}")


def print_table(titles: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    table = Table(titles[0], box=None, pad_edge=False)
    for title in titles[1:]:
        table.add_column(title, justify="right", no_wrap=True)
    for row in rows:
        table.add_row(*row)
    print()
    print_whole(table)


def print_whole(table: Table) -> None:
    """To fit a terminal or a pipe, Rich would cut cells short and drop whole columns."""
    Console(markup=False, highlight=False, emoji=False, width=_ANY_WIDTH).print(table)

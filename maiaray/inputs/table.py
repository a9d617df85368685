"""A table as it was found in a file, with the way back from each cell to its line."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from maiaray.errors import InputError, quote

Flags = NDArray[np.bool_]
Integers = NDArray[np.int64]
# pyarrow has no type annotations.
Cells: TypeAlias = Any
Units = Mapping[str, Decimal]
"""How much each unit is, in what the reader counts."""

BLANK = -1
SAMPLE_ROWS = 2**10

_BLANKS = ("", "-", "null", "NULL", "None", "none", "nan", "NaN", "NaT", "NA", "N/A", "n/a", "\\N")
_MOST_SHOWN = 20
# `Mb` counts bits, and `time_min` is a least time.
_NO_UNIT = re.compile(r"[KMGT]i?b\b|(?i:min)\W*$")
_PLURAL = re.compile("[a-z]s$|[A-Z]S$")


class Match(NamedTuple):
    meaning: str
    rank: int
    unit: str = ""


@dataclass(frozen=True)
class Form:
    """All that a kind of table says of itself."""

    noun: str
    names: Mapping[str, Sequence[str]]
    """For each meaning, patterns of its `plain` name. One counts only if none before it does."""
    needed: Sequence[Sequence[str]]
    """A table has all the meanings of one of these. The last of each is a number."""
    advice: str
    most_rows: int
    units: Mapping[str, Units] = field(default_factory=dict)
    """Those that may end a name, as in `start_us` and `Size (MiB)`."""
    labels: Collection[str] = ()
    """The meanings whose cells may be any text."""
    chosen: Mapping[str, str] = field(default_factory=dict)
    """The user's own names for some meanings."""

    def match(self, name: str) -> Match | None:
        key = plain(name)
        for meaning, chosen in self.chosen.items():
            if key == plain(chosen):
                last = re.split(r"[\W_]+|(?<=[a-z])(?=[A-Z])", name.strip(" )]"))[-1]
                return Match(meaning, -1, self._unit(meaning, plain(last), name) or "")
        for meaning, patterns in self.names.items():
            for rank, pattern in enumerate(() if meaning in self.chosen else patterns):
                endings = "|".join(map(plain, self.units.get(meaning, ())))
                found = re.fullmatch(f"(?:{pattern})(?:in)?({endings}|)", key)
                if found and (unit := self._unit(meaning, found[1], name)) is not None:
                    return Match(meaning, rank, unit)
        return None

    def _unit(self, meaning: str, ending: str, name: str) -> str | None:
        if not ending or (ending == "s" and _PLURAL.search(name)):
            return ""
        units = {plain(unit): unit for unit in self.units.get(meaning, ())}
        return None if _NO_UNIT.search(name) else units.get(ending)

    def meanings(self, names: Iterable[str]) -> set[str]:
        return {match.meaning for match in map(self.match, names) if match}

    def nearest(self, meanings: Collection[str]) -> Sequence[str]:
        return min(self.needed, key=lambda needed: len(set(needed).difference(meanings)))

    def require(self, names: Sequence[str], where: str) -> Sequence[str]:
        """The needed meanings, all of which `names` must give."""
        given = self.meanings(names)
        needed = self.nearest(given)
        lacking = [f"is named {quote(name)}" for m, name in self.chosen.items() if m not in given]
        lacking += [f"gives `{meaning}`" for meaning in needed if meaning not in given]
        if lacking:
            shown = ", ".join(map(quote, names[:_MOST_SHOWN])) + ", ..." * (
                len(names) > _MOST_SHOWN
            )
            raise InputError(f"{where}: no column {lacking[0]}. Found {shown}. {self.advice}")
        return needed

    def check_rows(self, path: str, rows: int) -> None:
        if not rows:
            raise InputError(f"{path}: has no {self.noun}.")
        if rows > self.most_rows:
            raise InputError(f"{path}: has more than {self.most_rows:,} {self.noun}. Use a part.")


@dataclass(frozen=True)
class Table:
    path: str
    form: Form
    cells: Sequence[tuple[str, Cells]]
    """Each column's name and cells. One without a meaning may have only its first rows."""
    lines: Integers
    header: str
    """The file, and the line that names the columns."""
    delimiter: str = ""
    line_word: str = "line"

    def columns(self) -> list["Column"]:
        return [Column(self, name, cells, self.form.match(name)) for name, cells in self.cells]

    def get(self, meaning: str) -> "Column | None":
        found = [(c.match.rank, c) for c in self.columns() if c.match and c.meaning == meaning]
        best = [column for rank, column in found if rank == min(rank for rank, _ in found)]
        if len(best) > 1:
            raise self.conflict(best[0], best[1])
        return best[0] if best else None

    def __getitem__(self, meaning: str) -> "Column":
        column = self.get(meaning)
        assert column, meaning
        return column

    def conflict(self, first: "Column", second: "Column") -> InputError:
        both = f"{quote(first.name)} and {quote(second.name)} both give `{first.meaning}`"
        advice = self.form.advice
        return InputError(f"{self.header}: the columns {both}. Remove or rename one. {advice}")

    def line(self, row: int) -> str:
        return f"{self.line_word} {self.lines[row]}"


@dataclass(frozen=True)
class Column:
    table: Table
    name: str
    cells: Cells
    match: Match | None

    @property
    def meaning(self) -> str:
        return self.match.meaning if self.match else ""

    @property
    def unit(self) -> str:
        return self.match.unit if self.match else ""

    def error(self, row: int, cause: str) -> InputError:
        try:
            value = self.cells[row].as_py()
        except (ValueError, OverflowError, pa.ArrowException):
            # Parquet has times that Python cannot hold.
            value = None
        shown = "" if value is None else str(value).strip()
        subject = f"{quote(shown)} in {quote(self.name)}" if shown else quote(self.name)
        return InputError(f"{self.table.path}, {self.table.line(row)}: {subject} {cause}")

    def refuse(self, wrong: Flags, cause: str) -> None:
        if wrong.any():
            raise self.error(int(wrong.argmax()), cause)

    def text(self) -> Cells:
        """Without spaces round it, and null where blank. A float has its shortest spelling."""
        if pa.types.is_nested(self.cells.type):
            self.refuse(flags(self.cells.is_valid()), "is not a single value.")
            return pa.nulls(len(self.cells), pa.string())
        text = pc.utf8_trim_whitespace(self.cells.cast(pa.string()))
        return without(text, pc.is_in(text, pa.array(_BLANKS)))


def plain(name: str) -> str:
    """A column's name without case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", re.sub("[\u00b5\u03bc]", "u", name.lower()))


def flags(mask: Cells) -> Flags:
    return np.asarray(mask.fill_null(False).to_numpy(zero_copy_only=False))


def matches(text: Cells, pattern: str) -> Flags:
    return flags(pc.match_substring_regex(text, f"^(?:{pattern})$"))


def without(cells: Cells, mask: Cells) -> Cells:
    return pc.if_else(mask, pa.scalar(None, cells.type), cells)


def integers(cells: Cells, blank: int = 0) -> Integers:
    numbers = cells.cast(pa.int64())
    return np.array((numbers.fill_null(blank) if numbers.null_count else numbers).to_numpy())

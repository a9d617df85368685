"""A table as it was found in a file, with the way back from each cell to its line."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cached_property, lru_cache
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from maiaray.errors import InputError, quote

Flags = NDArray[np.bool_]
Integers = NDArray[np.int64]
# pyarrow has no type annotations.
Cells: TypeAlias = Any
Units = Mapping[str, int | Decimal]

BLANK = -1
SAMPLE_ROWS = 2**10

_BLANKS = ("", "-", "null", "NULL", "None", "none", "nan", "NaN", "NaT", "NA", "N/A", "n/a", "\\N")
# `Mb` counts bits, `time_min` is a least time, and the `s` of `arrivals` is a plural's.
_NO_UNIT, _PLURAL = re.compile(r"[KMGT]i?b\b|(?i:min)\W*$"), re.compile("[a-z]s$|[A-Z]S$")


@dataclass(frozen=True, eq=False)
class Form:
    """All that a kind of table says of itself."""

    noun: str
    names: Mapping[str, str]
    """Each meaning's pattern of `plain` names. One after a space counts if the first finds none."""
    needed: Sequence[Sequence[str]]
    """A table has all the meanings of one of these. The last of each is a number."""
    advice: str
    most_rows: int
    units: Mapping[str, Units]
    """Those that may end a name, as in `start_us` and `Size (MiB)`."""
    labels: Collection[str] = ()
    """The meanings whose cells may be any text."""
    chosen: Mapping[str, str] = field(default_factory=dict)
    """The user's own names for some meanings."""

    @lru_cache(2**16)  # noqa: B019
    def match(self, name: str) -> tuple[str, int, str]:
        """The meaning or "", the rank of the pattern that gave it, and the unit."""
        key, last_word = plain(name), plain(re.sub(r".*[\W_](?=\w)", "", name))
        for meaning, chosen in self.chosen.items():
            if key == plain(chosen):
                return meaning, -1, last_word * (last_word in self.units.get(meaning, ()))
        for meaning, patterns in self.names.items():
            units = {plain(unit): unit for unit in self.units.get(meaning, ())}
            for rank, pattern in enumerate(() if meaning in self.chosen else patterns.split()):
                found = re.fullmatch(f"(?:{pattern})(?:in)?({'|'.join(units)}|)", key)
                if found and not (found[1] and _NO_UNIT.search(name)):
                    is_plural = found[1] == "s" and _PLURAL.search(name)
                    return meaning, rank, "" if is_plural else units.get(found[1], "")
        return "", 0, ""

    def meanings(self, names: Iterable[str]) -> set[str]:
        return {self.match(name)[0] for name in names} - {""}

    def nearest(self, meanings: Collection[str]) -> Sequence[str]:
        return min(self.needed, key=lambda needed: len(set(needed).difference(meanings)))

    def require(self, names: Sequence[str], where: str) -> None:
        given = self.meanings(names)
        lacking = [f"is named {quote(name)}" for m, name in self.chosen.items() if m not in given]
        lacking += [f"gives `{meaning}`" for meaning in self.nearest(given) if meaning not in given]
        if lacking:
            shown = ", ".join(map(quote, names[:20])) + ", ..." * (len(names) > 20)
            raise InputError(f"{where}: no column {lacking[0]}. Found {shown}. {self.advice}")

    def check_rows(self, path: str, rows: int) -> None:
        if not 0 < rows <= self.most_rows:
            amount = f"more than {self.most_rows:,}" if rows else "no"
            raise InputError(f"{path}: has {amount} {self.noun}.")


@dataclass(frozen=True)
class Table:
    path: str
    form: Form
    cells: Sequence[tuple[str, Cells]]
    """Each column's name and cells. One without a meaning may have only its first rows."""
    lines: Integers
    header: str
    """The file, and the line that names the columns if it has lines."""
    delimiter: str = ""

    def columns(self) -> list["Column"]:
        return [Column(self, name, cells, *self.form.match(name)) for name, cells in self.cells]

    def get(self, meaning: str) -> "Column":
        """One that the file lacks is false, and all blank."""
        found = sorted((c for c in self.columns() if c.meaning == meaning), key=lambda c: c.rank)
        if len(found) > 1 and found[0].rank == found[1].rank:
            raise found[0].conflict(found[1])
        return found[0] if found else Column(self, "", pa.nulls(len(self.lines)), meaning, 0, "")

    def line(self, row: int) -> str:
        return f"{'row' if self.header == self.path else 'line'} {self.lines[row]}"


@dataclass(frozen=True)
class Column:
    table: Table
    name: str
    cells: Cells
    meaning: str
    rank: int
    unit: str

    def __bool__(self) -> bool:
        return bool(self.name)

    @cached_property
    def text(self) -> Cells:
        """Without spaces round it, and null where blank. A float has its shortest spelling."""
        if pa.types.is_nested(self.cells.type) or pa.types.is_null(self.cells.type):
            self.refuse(flags(self.cells.is_valid()), "is not a single value.")
            return pa.nulls(len(self.cells), pa.string())
        text = pc.utf8_trim_whitespace(self.cells.cast(pa.string()))
        return without(text, pc.is_in(text, pa.array(_BLANKS)))

    def error(self, row: int, cause: str) -> InputError:
        # Parquet has times that Python cannot hold.
        value = None if pa.types.is_temporal(self.cells.type) else self.cells[row].as_py()
        shown = "" if value is None else str(value).strip()
        subject = f"{quote(shown)} in {quote(self.name)}" if shown else quote(self.name)
        return InputError(f"{self.table.path}, {self.table.line(row)}: {subject} {cause}")

    def refuse(self, wrong: Flags, cause: str) -> None:
        if wrong.any():
            raise self.error(int(wrong.argmax()), cause)

    def conflict(self, other: "Column") -> InputError:
        both = f"the columns {quote(self.name)} and {quote(other.name)} both give `{self.meaning}`"
        advice = f"Join them if each has a part, or else keep one. {self.table.form.advice}"
        return InputError(f"{self.table.header}: {both}. {advice}")


@lru_cache(2**10)
def plain(name: str) -> str:
    """A column's name without case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", re.sub("[\u00b5\u03bc]", "u", name.lower()))


def flags(mask: Cells) -> Flags:
    return np.asarray(mask.fill_null(False).to_numpy(zero_copy_only=False))


def matches(text: Cells, pattern: str) -> Flags:
    if text.null_count == len(text):
        return np.zeros(len(text), bool)
    return flags(pc.match_substring_regex(text, f"^(?:{pattern})$"))


def without(cells: Cells, mask: Cells) -> Cells:
    return pc.if_else(mask, pa.scalar(None, cells.type), cells)


def integers(cells: Cells, blank: int = 0) -> Integers:
    numbers = cells.cast(pa.int64())
    return np.array((numbers.fill_null(blank) if numbers.null_count else numbers).to_numpy())

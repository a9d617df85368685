"""The columns that matter in a log, as found, with the way back from a cell to its line."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from maiaray.errors import InputError
from maiaray.serving.logs.names import Layout, Meaning
from maiaray.systems.units import quote

Flags = NDArray[np.bool_]
# pyarrow has no type annotations.
Cells: TypeAlias = Any

_BLANKS = ("", "null", "NULL", "None", "none", "nan", "NaN", "NaT", "NA", "N/A", "n/a", "\\N")


@dataclass(frozen=True)
class Column:
    name: str
    cells: Cells
    locate: Callable[[int], str]
    """The file and line of a record."""

    def error(self, record: int, cause: str) -> InputError:
        try:
            value = self.cells[record].as_py()
        except (ValueError, OverflowError, pa.ArrowException):
            # Parquet has times that Python cannot hold.
            value = None
        shown = "" if value is None else str(value).strip()
        subject = f"{quote(shown)} in {quote(self.name)}" if shown else quote(self.name)
        return InputError(f"{self.locate(record)}: {subject} {cause}")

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


@dataclass(frozen=True)
class Table:
    columns: dict[Meaning, Column]
    layout: Layout
    header: str
    """The file, and the line that names the columns."""
    delimiter: str = ""


def flags(mask: Cells) -> Flags:
    return np.asarray(mask.fill_null(False).to_numpy(zero_copy_only=False))


def matches(text: Cells, pattern: str) -> Flags:
    return flags(pc.match_substring_regex(text, f"^(?:{pattern})$"))


def without(cells: Cells, mask: Cells) -> Cells:
    return pc.if_else(mask, pa.scalar(None, cells.type), cells)


def integers(cells: Cells, blank: int = 0) -> NDArray[np.int64]:
    numbers = cells.cast(pa.int64())
    return np.array((numbers.fill_null(blank) if numbers.null_count else numbers).to_numpy())


def no_requests(path: str) -> InputError:
    return InputError(f"{path}: the log has no requests.")

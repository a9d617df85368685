"""Measurements as CSV, as spreadsheets and scripts save it."""

import math
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from maiaray.collectives.meanings import MEANINGS
from maiaray.errors import InputError
from maiaray.fidelity.measurements import Case, Exchange, Kind, Measurement, Multiply, Replay
from maiaray.inputs.textrows import (
    cells_of,
    check_lines,
    is_comment,
    is_total,
    plain,
    possible_headers,
)
from maiaray.models.presets import PRESETS
from maiaray.numerics.formats import format_named
from maiaray.systems.units import PS_PER_S, SIZE, TIME, parse_quantity, quote

_MOST_LINES, _LONGEST_LINE = 200_000, 10_000
_LONGEST_WORD = 40
_FORMS = {
    "multiplies": ("dtype", "m", "n", "k", "time"),
    "collectives": ("op", "chips", "sizebytes", "time"),
    "serving": ("model", "tp", "concurrency", "inputtokens", "outputtokens", "tpot"),
}
_FORMS_TEXT = (
    "dtype,m,n,k,time_us; op,chips,size_bytes,time_us; "
    "model,tp,concurrency,input_tokens,output_tokens,tpot_ms; or the output of nccl-tests"
)
_TIMED = re.compile(r"(time|tpot|ttft)(s|ms|us|ns)?")
_UNITS_S = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9}
_DTYPES = {"bfloat16": "bf16", "fp16": "bf16", "float16": "bf16", "half": "bf16", "float8": "fp8"}
"""FP16 takes what BF16 takes."""
_OPERATIONS = {name.replace("-", ""): name for name in MEANINGS} | {
    "sendrecv": "send-receive",
    "sendreceive": "send-receive",
}
_ABSENT = ("", "na", "n/a", "nan", "null", "none", "-")
_GROUPED = re.compile(r"\d{1,3}([.,' _\u00a0\u202f])\d{3}(\1\d{3})*")


def read_table(path: str, text: str) -> Iterator[Measurement]:
    check_lines(path, text, _MOST_LINES, _LONGEST_LINE)
    lines = text.split("\n")
    start, delimiter, names, form = _find_header(path, lines)
    columns = [timed[1] if (timed := _TIMED.fullmatch(name)) else name for name in names]
    if twice := [each for each, count in Counter(columns).items() if each and count > 1]:
        raise InputError(f"{path}, line {start}: two columns are {quote(twice[0])}.")
    units = {timed[1]: timed[2] for name in names if (timed := _TIMED.fullmatch(name))}
    rows = {}
    for number, line in enumerate(lines[start:], start + 1):
        cells = cells_of(line, delimiter)
        if not any(cells) or is_comment(cells[0]) or is_total(cells[0]) or _names(cells) == names:
            continue
        if any(cells[len(columns) :]):
            raise InputError(
                f"{path}, line {number}: has {len(cells)} cells, and the header {len(columns)}."
            )
        rows[number] = dict(zip(columns, cells, strict=False))
    point = _decimal_mark([row.get(name, "") for row in rows.values() for name in units], delimiter)
    for number, row in rows.items():
        record = _Record(f"{path}, line {number}", row, units, point)
        case = _case(form, record, Path(path).parent)
        for column, kind in _timed_columns(form, record):
            yield Measurement(case, kind, record.time_s(column), path, number)


def operation_named(name: str) -> str | None:
    return _OPERATIONS.get(plain(name).removesuffix("perf"))


def _find_header(path: str, lines: Sequence[str]) -> tuple[int, str, list[str], str]:
    nearest = (1, "")
    for number, delimiter, cells in possible_headers(lines):
        names = _names(cells)
        given = {timed[1] if (timed := _TIMED.fullmatch(name)) else name for name in names}
        for form, needed in _FORMS.items():
            if not (missing := [each for each in needed if each not in given]):
                return number, delimiter, names, form
            if (found := len(needed) - len(missing)) > nearest[0]:
                nearest = found, f", line {number}: has no column `{missing[0]}`"
    raise InputError(f"{path}{nearest[1] or ': has no header'}. The forms are {_FORMS_TEXT}.")


def _names(cells: Sequence[str]) -> list[str]:
    names = list(map(plain, cells))
    while names and not names[-1]:
        names.pop()
    return names


def _decimal_mark(times: Sequence[str], delimiter: str) -> str:
    """A comma, if some time shows it to be one. Else the one that goes with the delimiter."""
    for cell in times:
        if not _GROUPED.fullmatch(cell) and (marks := re.findall("[.,]", cell)):
            return str(marks[-1])
    return "," if delimiter == ";" and any("," in cell for cell in times) else "."


class _Record:
    def __init__(
        self, origin: str, cells: Mapping[str, str], units: Mapping[str, str | None], point: str
    ) -> None:
        self.origin, self._cells, self._units, self._point = origin, cells, units, point

    def optional(self, column: str) -> str | None:
        cell = self._cells.get(column, "")
        return None if cell.lower() in _ABSENT else cell

    def text(self, column: str) -> str:
        if (cell := self.optional(column)) is None:
            raise InputError(f"{self.origin}: has no value for `{column}`.")
        if not cell.replace("\u00a0", "").replace("\u202f", "").isprintable():
            raise InputError(f"{self.origin}: `{column}` has a control character: {quote(cell)}.")
        return cell

    def format(self, column: str) -> str:
        name = self.text(column).lower()[:_LONGEST_WORD]
        try:
            format_named(name := _DTYPES.get(name, name))
        except InputError as error:
            raise InputError(f"{self.origin}: {error}") from None
        return name

    def count(self, column: str) -> int:
        cell = self.text(column)
        try:
            if column == "sizebytes" and cell.endswith("B"):
                value = float(parse_quantity(cell, SIZE))
            else:
                value = (
                    float(re.sub(r"\D", "", cell))
                    if _GROUPED.fullmatch(cell)
                    else self._number(cell)
                )
        except InputError as error:
            raise InputError(f"{self.origin}: {error}") from None
        if not (1 <= value < 2**53 and value.is_integer()):
            raise InputError(
                f"{self.origin}: `{column}` is a whole number from 1, not {quote(cell)}."
            )
        return int(value)

    def time_s(self, column: str) -> float:
        cell, unit = self.text(column), self._units[column]
        if cell.endswith("s"):
            try:
                value = parse_quantity(cell.replace(self._point, "."), TIME) / PS_PER_S
            except InputError as error:
                raise InputError(f"{self.origin}: {error}") from None
        elif unit is None:
            raise InputError(
                f"{self.origin}: `{column}` has no unit. Name it such as `{column}_us`."
            )
        else:
            value = self._number(cell) * _UNITS_S[unit]
        if not 1e-12 <= value < 1e9:
            raise InputError(f"{self.origin}: `{column}` is a time above 0, not {quote(cell)}.")
        return float(f"{value:.9e}")

    def _number(self, cell: str) -> float:
        whole, point, fraction = cell.partition(self._point)
        whole = re.sub(r"\D", "", whole) if _GROUPED.fullmatch(whole) else whole
        try:
            return float(whole + "." * bool(point) + fraction)
        except ValueError:
            return math.nan


def _case(form: str, record: _Record, folder: Path) -> Case:
    if form == "multiplies":
        return Multiply(record.format("dtype"), *map(record.count, "mnk"))
    if form == "collectives":
        if (operation := operation_named(record.text("op"))) is None:
            known = ", ".join(dict.fromkeys(_OPERATIONS.values()))
            raise InputError(f"{record.origin}: {quote(record.text('op'))} is none of {known}.")
        return Exchange(operation, record.count("chips"), record.count("sizebytes"))
    weights, kv = (record.optional(each) and record.format(each) for each in ("weights", "kv"))
    tp, concurrency, prompt, answer = map(record.count, _FORMS[form][1:-1])
    chunk = record.count("chunktokens") if record.optional("chunktokens") else None
    model = _model(record.text("model"), folder)
    return Replay(model, weights, kv, tp, concurrency, prompt, answer, chunk)


def _timed_columns(form: str, record: _Record) -> list[tuple[str, Kind]]:
    if form != "serving":
        return [("time", "multiply" if form == "multiplies" else "collective")]
    first: list[tuple[str, Kind]] = [("ttft", "ttft")] if record.optional("ttft") else []
    return [("tpot", "tpot"), *first]


def _model(name: str, folder: Path) -> str:
    """A preset under its publisher's name, a config beside the file, or else as it is."""
    short = re.sub(r"^meta-|(-instruct|-fp8|-hf){1,3}$", "", name.lower().rpartition("/")[2])
    if short in PRESETS:
        return short
    return str(folder / name) if os.path.exists(folder / name) else name  # noqa: PTH110

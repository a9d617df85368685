"""Measurements as CSV."""

import os
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from maiaray.collectives.meanings import MEANINGS
from maiaray.errors import InputError, quote
from maiaray.inputs.delimited import read_delimited
from maiaray.inputs.numbers import COUNTS, read_numbers, time_units
from maiaray.inputs.table import BLANK, Form, Table, flags, matches, plain
from maiaray.inputs.text import check_lines
from maiaray.models.families.presets import PRESETS
from maiaray.numerics.formats import format_named
from maiaray.studies.measurements.cases import (
    Case,
    CollectiveCase,
    GemmCase,
    Kind,
    Measurement,
    ServingCase,
)
from maiaray.systems.units import BYTES_PER_UNIT

_MOST_LINES, _LONGEST_LINE = 200_000, 10_000
_FS_PER_S = 10**15
_MULTIPLIES = ("dtype", "m", "n", "k", "time")
_COLLECTIVES = ("op", "chips", "size_bytes", "time")
_SERVING = ("model", "tp", "concurrency", "input_tokens", "output_tokens", "tpot")
_OPTIONAL = ("ttft", "weights", "kv", "chunk_tokens")
_FORM = Form(
    "measurements",
    {name: plain(name) for name in (*_MULTIPLIES, *_COLLECTIVES, *_SERVING, "chunk_tokens")}
    | {"ttft": "ttft meanttft", "weights": "weights weights?dtype", "kv": "kv kv(?:cache)?dtype"},
    needed=[_MULTIPLIES, _COLLECTIVES, _SERVING],
    advice="The forms are dtype,m,n,k,time_us; op,chips,size_bytes,time_us; "
    "model,tp,concurrency,input_tokens,output_tokens,tpot_ms; or the output of nccl-tests.",
    most_rows=_MOST_LINES,
    units=dict.fromkeys(("time", "tpot", "ttft"), time_units(_FS_PER_S)),
)
_ONLY_ONE = {"dtype": "batch|batchsize", "model": "pp|dp|ep|cp|attentiondp"}
"""To ignore these would compare the measurement of one thing with the emulation of another."""
_DTYPES = {"bfloat16": "bf16", "fp16": "bf16", "float16": "bf16", "half": "bf16", "float8": "fp8"}
"""FP16 takes what BF16 takes."""
_OPERATIONS = {name.replace("-", ""): name for name in MEANINGS}
_OPERATIONS["sendrecv"] = _OPERATIONS["sendreceive"] = "send-receive"


def read_table(path: str, text: str) -> Iterator[Measurement]:
    check_lines(path, text, _MOST_LINES, _LONGEST_LINE)
    table = read_delimited(path, text.encode(), _FORM)
    form = _FORM.nearest([column.meaning for column in table.columns()])
    for column in table.columns():
        if plain(column.name) in _ONLY_ONE.get(form[0], "?").split("|"):
            is_other = matches(column.text, ".+") & ~matches(column.text, "1(?:[.,]0+)?")
            column.refuse(is_other, "is not 1, and only that is emulated here. Leave the row out.")
    numbers, words = partial(_numbers, table), partial(_words, table)
    cases: Iterator[Case]
    times: dict[Kind, list[Any]]
    if form is _MULTIPLIES:
        cases = map(GemmCase, words("dtype", _format), *map(numbers, "mnk"))
        times = {"multiply": numbers("time")}
    elif form is _COLLECTIVES:
        cases = map(CollectiveCase, words("op", _operation), *map(numbers, _COLLECTIVES[1:3]))
        times = {"collective": numbers("time")}
    else:
        models = words("model", partial(_model, folder=Path(path).parent))
        formats = (words(name, _format) for name in ("weights", "kv"))
        chunks = numbers("chunk_tokens")
        cases = map(ServingCase, models, *formats, *map(numbers, _SERVING[1:-1]), chunks)
        times = {"tpot": numbers("tpot"), "ttft": numbers("ttft")}
    for row, (line, case) in enumerate(zip(table.lines.tolist(), cases, strict=True)):
        for kind, times_fs in times.items():
            if times_fs[row]:
                yield Measurement(case, kind, times_fs[row] / _FS_PER_S, path, line)


def operation_named(name: str) -> str | None:
    return _OPERATIONS.get(plain(name).removesuffix("perf"))


def _numbers(table: Table, meaning: str) -> list[Any]:
    units = _FORM.units.get(meaning, BYTES_PER_UNIT if meaning == "size_bytes" else COUNTS)
    values = read_numbers(column := table.get(meaning), units, needed=meaning not in _OPTIONAL)
    column.refuse(values == 0, "is not above 0.")
    return [None if value == BLANK else value for value in values.tolist()]


def _words(table: Table, meaning: str, read: Callable[[str], str]) -> list[Any]:
    column = table.get(meaning)
    column.refuse(flags(column.text.is_null()) & (meaning not in _OPTIONAL), "has no value.")
    column.refuse(matches(column.text, r"(?s).*\pC.*"), "has a control character.")
    words: list[str | None] = []
    for cell in column.text.to_pylist():
        try:
            words.append(cell and read(cell))
        except InputError as error:
            raise InputError(f"{table.path}, {table.line(len(words))}: {error}") from None
    return words


def _format(cell: str) -> str:
    format_named(name := _DTYPES.get(cell.lower(), cell.lower()[:40]))
    return name


def _operation(cell: str) -> str:
    if (operation := operation_named(cell)) is None:
        raise InputError(f"{quote(cell)} is none of {', '.join(sorted({*_OPERATIONS.values()}))}.")
    return operation


def _model(name: str, folder: Path) -> str:
    """A preset under its publisher's name, a config beside the file, or else as it is."""
    short = re.sub(r"^meta-|(-instruct|-fp8|-hf){1,3}$", "", name.lower().rpartition("/")[2])
    if short in PRESETS:
        return short
    return str(folder / name) if os.path.exists(folder / name) else name  # noqa: PTH110

"""Reads a CSV of flows."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from maiaray.errors import InputError
from maiaray.inputs.textrows import MOST_TITLE_LINES, is_comment, is_total, plain, possible_headers
from maiaray.replays import cells
from maiaray.replays.flows import (
    MOST_FLOWS,
    Flow,
    require_few_enough,
    require_few_signals,
    workload_of,
)
from maiaray.replays.workload import Workload
from maiaray.systems.units import SIZE, TIME, quote

_NAMES = {
    "source": r"(source|src|from|sender)(chip|rank|node|host|id)?",
    "target": r"(target|destination|dest|dst|to|receiver)(chip|rank|node|host|id)?",
    "size": r"(flow|message|msg)?(size|bytes)",
    "start": r"(start|arrival)(time|at)?|time|timestamp",
    "id": r"(flow)?(id|name)|flow",
    "after": r"after|dependson",
    "priority": r"priority|prio",
}
_NEEDED = ("source", "target", "size")
_UNITS = {
    "size": {unit.lower(): unit for unit in SIZE.scales},
    "start": {unit: unit for unit in TIME.scales}
    | {"sec": "s", "seconds": "s", "milliseconds": "ms", "microseconds": "us", "nanoseconds": "ns"},
}
_BITS = re.compile(r"[kKMGT]i?b\b")


class _Column(NamedTuple):
    place: int
    name: str
    unit: str


class _Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]
    columns: dict[str, _Column]


def read_flow_table(path: str, text: str) -> Workload:
    lines_with_numbers = islice(re.finditer(r"(?m)^[^#\n0-9]*+[0-9]", text), 2 * MOST_FLOWS)
    require_few_enough(path, sum(1 for _ in lines_with_numbers) - MOST_TITLE_LINES)
    file = io.StringIO(text)
    header = _find_header(path, file)
    flows: list[Flow] = []
    numbers: dict[str, list[int]] = {}
    afters: dict[int, list[str]] = {}
    waits = 0
    for flow, row in _flows(path, file, header):
        require_few_enough(path, len(flows) + 1)
        numbers.setdefault(row.get("id", ""), []).append(len(flows))
        if after := row.get("after"):
            afters[len(flows)] = list(dict.fromkeys(re.findall(r"[^\s,;|]+", after)))
            require_few_signals(path, waits := waits + len(afters[len(flows)]))
        flows.append(flow)
    fired: dict[int, list[int]] = {}
    for number, names in afters.items():
        flows[number] = flows[number]._replace(trigger=number, firings=len(names))
        for name in names:
            if len(found := numbers.get(name, [])) != 1:
                raise InputError(
                    f"{path}, line {flows[number].line}: `after` names {quote(name)}, which is the "
                    f"id of {len(found) or 'no'} flows."
                )
            fired.setdefault(found[0], []).append(number)
    for number, triggers in fired.items():
        flows[number] = flows[number]._replace(when_received=tuple(triggers))
    return workload_of("csv", path, flows)


def _find_header(path: str, file: io.StringIO) -> _Header:
    """The first line that names the needed columns. Titles and notes may come before."""
    best = _Header(1, ",", [], {})
    for line, delimiter, names in possible_headers(
        (text.lstrip("# ").rstrip("\n ") for text in file), also=" "
    ):
        found = [(own, place) for place, own in enumerate(map(_meaning, names)) if own]
        columns = {key: _Column(at, names[at], unit) for (key, unit), at in found}
        header = _Header(line, delimiter, names, columns)
        if columns.keys() >= set(_NEEDED) and (delimiter != " " or len(found) == len(names)):
            for (meaning, _), place in found:
                if place != columns[meaning].place:
                    raise InputError(
                        f"{path}, line {line}: both {quote(names[place])} and "
                        f"{quote(columns[meaning].name)} could be the {meaning}. Keep one."
                    )
            _refuse_unknown_starts(path, header)
            return header
        best = max(best, header, key=lambda each: len(each.columns))
    missing = ", ".join(name for name in _NEEDED if name not in best.columns)
    raise InputError(
        f"{path}, line {best.line}: no column is named {missing}. A table of flows begins like "
        "`source,target,size_bytes,start_us`, an htsim matrix with `Nodes`, and a Chakra trace is "
        "named like `name.0.et`."
    )


def _meaning(name: str) -> tuple[str, str] | None:
    """With the unit that ends the name, as in `start_us` and `Size (MiB)`."""
    word = plain(name)
    for meaning, pattern in _NAMES.items():
        if match := re.fullmatch(f"(?:{pattern})(?:in)?(?P<unit>.*)", word):
            units = {"": ""} | _UNITS.get(meaning, {})
            if match["unit"] in units and not _BITS.search(name.replace("kb", "kB")):
                return meaning, units[match["unit"]]
    return None


def _refuse_unknown_starts(path: str, header: _Header) -> None:
    """To pass over one would start every flow at once."""
    for name in header.names if "start" not in header.columns else ():
        if re.search("start|begin|arriv", name, re.IGNORECASE):
            raise InputError(
                f"{path}, line {header.line}: if {quote(name)} holds the starts, name it like "
                "`start_us`. If not, remove it."
            )


def _flows(path: str, file: io.StringIO, header: _Header) -> Iterator[tuple[Flow, dict[str, str]]]:
    """Without a spreadsheet's totals. A flow may be named `sum`, so the numbers must agree."""
    count, sums = 0, (0, 0, 0)
    for line, label, row in _rows(path, file, header):
        if is_total(label) and not row["source"][:1].isdecimal():
            continue
        flow = _flow(f"{path}, line {line}", line, row, header)
        if count < 2 or (flow.source, flow.target, flow.size_bytes) != sums or not is_total(label):
            count += 1
            sums = sums[0] + flow.source, sums[1] + flow.target, sums[2] + flow.size_bytes
            yield flow, row


def _rows(
    path: str, file: io.StringIO, header: _Header
) -> Iterator[tuple[int, str, dict[str, str]]]:
    """Each with its line and its first cell."""
    reader = csv.reader(file, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    needed = max(header.columns[name].place for name in _NEEDED) + 1
    try:
        for written in reader:
            row, line = [cell.strip() for cell in written], header.line + reader.line_num
            if not any(row) or is_comment(row[0]) or row == header.names:
                continue
            if len(row) < needed or any(row[len(header.names) :]):
                raise InputError(
                    f"{path}, line {line}: has {len(row)} cells, and the header "
                    f"{len(header.names)}."
                )
            columns = header.columns.items()
            named = {name: row[each.place] for name, each in columns if each.place < len(row)}
            yield line, row[0], named
    except csv.Error as error:
        raise InputError(f"{path}, line {header.line + reader.line_num}: {error}.") from None


def _flow(where: str, line: int, row: dict[str, str], header: _Header) -> Flow:
    commas, values = header.delimiter == ";", {}
    for name in ("source", "target", "size", "start", "priority"):
        if name not in _NEEDED and not row.get(name):
            values[name] = 0
            continue
        text, column = row[name], header.columns[name]
        try:
            if name in _UNITS:
                read = cells.size_bytes if name == "size" else cells.time_ps
                values[name] = read(text, column.unit, commas)
            else:
                values[name] = (cells.count if name == "priority" else cells.rank)(text, commas)
        except ValueError as cause:
            hint = " Or name the column like `start_us`." * ("has no unit" in str(cause))
            raise InputError(f"{where}, {quote(column.name)}: {cause}{hint}") from None
    source, target, size_bytes, start_ps, priority = values.values()
    return Flow(line, source, target, size_bytes, start_ps, priority)

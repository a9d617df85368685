"""Reads a CSV of flows."""

import re

import numpy as np

from maiaray.errors import InputError, quote
from maiaray.inputs.dates import may_be_time
from maiaray.inputs.delimited import read_delimited
from maiaray.inputs.numbers import COUNTS, LARGEST, read_numbers
from maiaray.inputs.table import Column, Form, Table
from maiaray.replays.cells import BYTES, UNITS_PS
from maiaray.replays.flows import MOST_FLOWS, Flow, require_few_signals, workload_of
from maiaray.replays.workload import LATEST_PS, MOST_BYTES, MOST_RANKS, Workload

_FORM = Form(
    "flows",
    {
        "source": ("(?:source|src|from|sender)(?:chip|rank|node|host|id)?",),
        "target": ("(?:target|destination|dest|dst|to|receiver)(?:chip|rank|node|host|id)?",),
        "size": ("(?:flow|message|msg)?(?:size|bytes)",),
        "start": ("(?:start|arrival)(?:time|at)?|time|timestamp",),
        "id": ("(?:flow)?(?:id|name)|flow",),
        "after": ("after|depends(?:on)?|deps|dependenc(?:y|ies)|waits?for",),
        "priority": ("priority|prio",),
    },
    needed=[("source", "target", "size")],
    advice="A table of flows begins like `source,target,size_bytes,start_us`, an htsim matrix with "
    "`Nodes`, and a Chakra trace is named like `name.0.et`.",
    most_rows=MOST_FLOWS,
    units={"size": BYTES, "start": UNITS_PS},
    labels=("id", "after"),
)
_MOST = {
    "source": MOST_RANKS - 1,
    "target": MOST_RANKS - 1,
    "size": MOST_BYTES,
    "start": LATEST_PS,
    "priority": LARGEST,
}


def read_flow_table(path: str, text: str) -> Workload:
    table = read_delimited(path, text.encode(), _FORM)
    for column in () if table.get("start") else table.columns():
        # To pass over one would start every flow at once.
        if not column.meaning and may_be_time(column):
            raise InputError(
                f"{table.header}: if {quote(column.name)} holds the starts, name it like "
                "`start_us`. If not, remove it."
            )
    fields = (_numbers(table, meaning) for meaning in _MOST)
    flows = list(map(Flow, table.lines.tolist(), *fields))
    if after := table.get("after"):
        _link(flows, after, table.get("id"))
    return workload_of("csv", path, flows)


def _numbers(table: Table, meaning: str) -> list[int]:
    if (column := table.get(meaning)) is None:
        return [0] * len(table.lines)
    units, needed = _FORM.units.get(meaning, COUNTS), meaning in _FORM.needed[0]
    return list(np.maximum(read_numbers(column, units, "", _MOST[meaning], needed), 0).tolist())


def _link(flows: list[Flow], after: Column, ids: Column | None) -> None:
    numbers: dict[str, list[int]] = {}
    for number, name in enumerate(ids.text().to_pylist() if ids else ()):
        numbers.setdefault(name, []).append(number)
    fired: dict[int, list[int]] = {}
    waits = 0
    for number, cell in enumerate(after.text().to_pylist()):
        if names := dict.fromkeys(re.findall(r"[^\s,;|]+", cell or "")):
            require_few_signals(after.table.path, waits := waits + len(names))
            flows[number] = flows[number]._replace(trigger=number, firings=len(names))
        for name in names:
            if len(found := numbers.get(name, [])) != 1:
                raise after.error(
                    number, f"names {quote(name)}, the id of {len(found) or 'no'} flows."
                )
            fired.setdefault(found[0], []).append(number)
    for number, triggers in fired.items():
        flows[number] = flows[number]._replace(when_received=tuple(triggers))

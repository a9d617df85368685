"""Reads a CSV of flows."""

import re

from maiaray.errors import InputError, quote
from maiaray.inputs.dates import may_be_time
from maiaray.inputs.delimited import read_delimited
from maiaray.inputs.numbers import COUNTS, LARGEST, read_numbers, time_units
from maiaray.inputs.table import Column, Form, matches
from maiaray.replays.flows import MOST_FLOWS, FlowSpec, require_few_signals, workload_of
from maiaray.replays.workload import LATEST_PS, MOST_BYTES, MOST_RANKS, Workload
from maiaray.systems.units import BYTES_PER_UNIT, PS_PER_S

_FORM = Form(
    "flows",
    {
        "source": "(?:source|src|from|sender)(?:chip|rank|node|host|id)?",
        "target": "(?:target|destination|dest|dst|to|receiver)(?:chip|rank|node|host|id)?",
        "size": "(?:flow|message|msg)?(?:size|bytes)",
        "start": "(?:start|arrival)(?:time|at)?|time|timestamp",
        "id": "(?:flow)?(?:id|name)|flow",
        "after": "after|depends(?:on)?|deps|dependenc(?:y|ies)|waits?for",
        "priority": "priority|prio",
    },
    needed=[("source", "target", "size")],
    advice="A table of flows begins like `source,target,size_bytes,start_us`, an htsim matrix with "
    "`Nodes`, and a Chakra trace is named like `name.0.et`.",
    most_rows=MOST_FLOWS,
    units={"size": BYTES_PER_UNIT, "start": time_units(PS_PER_S)},
    labels=("id", "after"),
)
_MOST = dict.fromkeys(("source", "target"), MOST_RANKS - 1) | {"size": MOST_BYTES}
_MOST |= {"start": LATEST_PS, "priority": LARGEST}


def read_flow_table(path: str, text: str) -> Workload:
    table = read_delimited(path, text.encode(), _FORM)
    for column in () if table.get("start") else table.columns():
        # To pass over one would start every flow at once.
        if not column.meaning and may_be_time(column):
            advice = "holds the starts, name it like `start_us`. If not, remove it."
            raise InputError(f"{table.header}: if {quote(column.name)} {advice}")
    flows = list(map(FlowSpec, table.lines.tolist(), *map(_numbers, map(table.get, _MOST))))
    _link(flows, table.get("after"), table.get("id"))
    return workload_of("csv", path, flows)


def _numbers(column: Column) -> list[int]:
    units, needed = _FORM.units.get(column.meaning, COUNTS), column.meaning in _FORM.needed[0]
    values = read_numbers(column, units, "", _MOST[column.meaning], needed)
    # An empty start is 0, but a `NaN` is one that went wrong.
    column.refuse((values < 0) & matches(column.cells.cast("str"), r".*\w.*"), "is not a number.")
    return list(values.clip(0).tolist())


def _link(flows: list[FlowSpec], after: Column, ids: Column) -> None:
    numbers: dict[str, list[int]] = {}
    for number, name in enumerate(ids.text.to_pylist() if after else ()):
        numbers.setdefault(name, []).append(number)
    fired: dict[int, list[int]] = {}
    waits = 0
    for number, cell in enumerate(after.text.to_pylist()):
        if names := dict.fromkeys(re.findall(r"[^\s,;|]+", cell or "")):
            require_few_signals(after.table.path, waits := waits + len(names))
            flows[number] = flows[number]._replace(trigger=number, firings=len(names))
        for name in names:
            if len(found := numbers.get(name, [])) != 1:
                raise after.error(number, f"names {quote(name)}, the id of {len(found)} flows.")
            fired.setdefault(found[0], []).append(number)
    for number, triggers in fired.items():
        flows[number] = flows[number]._replace(when_received=tuple(triggers))

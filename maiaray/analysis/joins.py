"""Joins down the chain from a request to the links that its messages crossed."""

import pyarrow as pa
import pyarrow.compute as pc

from maiaray.analysis.message_links import message_links
from maiaray.analysis.request_steps import carried_by_steps, request_steps
from maiaray.analysis.selection import Filters, distinct, select
from maiaray.analysis.trace_reader import TraceReader
from maiaray.emulator.trace.words import DETAILS
from maiaray.errors import InputError

KEYS = {
    "requests": ["request"],
    "steps": ["replica", "start_ns"],
    "operations": ["chip", "launch", "operation", "occurrence"],
    "instructions": ["chip", "launch", "instruction"],
    "lines": ["file", "line"],
    "messages": ["chip", "launch", "target", "channel", "sequence"],
    "links": ["link"],
}
"""In the chain's order: the columns that identify a row of each."""

_LEAST_DETAIL = {"requests": 0, "links": 0, "instructions": 2, "lines": 2}
_SUMMED = ("cycles", "size_bytes", "busy_ps")


def join(trace: TraceReader, source: str, target: str, where: Filters) -> pa.Table:
    _require_joinable(trace, source, target)
    key = KEYS[source]
    if target == "steps":
        rows = request_steps(trace, where)
    elif target == "lines":
        rows = _by_line(_reached(trace, source, "instructions", where), key)
    elif target == "links":
        pairs = message_links(trace, _reached(trace, source, "messages", where), key)
        rows = pairs.join(trace.table("links"), "link", join_type="inner")
    else:
        rows = _reached(trace, source, target, where)
    rows = rows.select(list(dict.fromkeys([*key, *rows.column_names])))
    return rows.sort_by([(name, "ascending") for name in dict.fromkeys(key + KEYS[target])])


def _reached(trace: TraceReader, source: str, target: str, where: Filters) -> pa.Table:
    """The rows of a table that the chips wrote, each with the key of what it belongs to."""
    if source == target:
        return select(trace, source, None, where)
    if source == "requests":
        numbers = select(trace, source, ["request"], where)["request"]
        shared, owners = ["launch"], select(trace, "carried", None, {"request": numbers})
    elif source == "steps":
        shared, owners = ["launch"], carried_by_steps(trace, select(trace, source, None, where))
    else:
        name = "instructions" if source == "lines" else source
        shared = KEYS[name]
        owners = select(trace, name, list(dict.fromkeys(shared + KEYS[source])), where)
    owners = distinct(owners, KEYS[source] + shared)
    # Only rows that may match are held.
    rows = select(trace, target, None, {name: pc.unique(owners[name]) for name in shared})
    return rows.join(owners, shared, join_type="inner")


def _by_line(instructions: pa.Table, key: list[str]) -> pa.Table:
    busy_ps = pc.subtract(instructions["end_ps"], instructions["start_ps"])
    groups = instructions.append_column("busy_ps", busy_ps).group_by(key + KEYS["lines"])
    sums = groups.aggregate([([], "count_all"), *((name, "sum") for name in _SUMMED)])
    return sums.rename_columns({"count_all": "instructions"} | {f"{n}_sum": n for n in _SUMMED})


def _require_joinable(trace: TraceReader, source: str, target: str) -> None:
    chain = list(KEYS)
    if source not in chain or target not in chain[chain.index(source) + 1 :]:
        raise InputError(
            f"Cannot join {source!r} to {target!r}. A join goes from one of these to a later one: "
            f"{', '.join(chain)}."
        )
    if source in ("requests", "steps"):
        if trace.command != "serve":
            raise InputError(f"Only serve has {source}, and this is a run of {trace.command}.")
        if target != "steps" and not trace.settings.get("values"):
            raise InputError(
                f"Joining {source} to {target} needs serve --values. Without it, the cost of a "
                "step is looked up and no chip runs."
            )
    detail = trace.settings.get("detail")
    least = max(_LEAST_DETAIL.get(n, 1) for n in (source, target))
    if detail in DETAILS[:least]:
        raise InputError(
            f"Joining {source} to {target} needs --detail {DETAILS[least]}, "
            f"and this run has {detail}."
        )

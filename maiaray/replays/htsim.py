"""Reads htsim's connection matrices. The format is that of Broadcom/csg-htsim,
and of its fork ultraethernet/uet-htsim.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial

from maiaray.errors import InputError, quote
from maiaray.inputs.numbers import COUNTS, parse_number, time_units
from maiaray.inputs.table import Units
from maiaray.replays.flows import MOST_FLOWS, FlowSpec, workload_of
from maiaray.replays.workload import LATEST_PS, MOST_BYTES, MOST_RANKS, Workload
from maiaray.systems.units import BYTES_PER_UNIT, PS_PER_S

BEGINNING = re.compile(r"(?:\s*+#[^\n]*+\n)*+\s*+(?:(?:nodes|connections)\s+\d|\d+\s*->)", re.I)

_COUNTS = ("nodes", "connections", "triggers", "failures")
_SORTS = ("oneshot", "multishot", "barrier")
_USUAL_PRIORITY = 2_000_000
"""The priority of a flow without `prio`. In htsim, lower is better."""
_FIRES = ("send_done_trigger", "recv_done_trigger")


def _number(text: str, units: Units = COUNTS, unit: str = "", most: int = 1 << 62) -> int:
    try:
        if (value := parse_number(text, units, unit, None if "," in text else ".")) > most:
            raise ValueError(f"is above the limit of {most:,}.")
    except ValueError as cause:
        raise ValueError(f"{quote(text)} {cause}") from None
    return value


_Keys = dict[str, Callable[[str], int] | None]
_FLOW_KEYS: _Keys = {
    "size": partial(_number, units=BYTES_PER_UNIT, most=MOST_BYTES),
    **dict.fromkeys(("id", "trigger", *_FIRES, "prio"), _number),
    **dict.fromkeys(("addon", "msg")),
}
_TRIGGER_KEYS: _Keys = {
    "id": _number,
    "count": _number,
    **dict.fromkeys(_SORTS),
}
_STATED_UNIT = re.compile(r"^[ \t]*#[ \t]*start in ([pnu]s)\b", re.I | re.M)
_BARE_START = re.compile(
    r"^[^#\n]*?\bstart[ \t]+([0-9]++\.?[0-9]*(?:e\+?[0-9]+)?)(?!\S)", re.I | re.M
)
_MESSAGE = re.compile(r"^[^#\n]*?\bmsg\b", re.I | re.M)
_PS_PER_NS, _PS_PER_US = 10**3, 10**6


def read_matrix(path: str, text: str) -> Workload:
    if text.count("->") > MOST_FLOWS:
        raise InputError(f"{path}: has more than {MOST_FLOWS:,} flows. Use a part of it.")
    stated: dict[str, int] = {}
    triggers: dict[int, int | None] = {}
    """After how many firings each starts its flows; None if each firing starts the next."""
    flows: list[FlowSpec] = []
    start_ps = partial(_number, units=time_units(PS_PER_S), unit=_unit(path, text), most=LATEST_PS)
    keys: _Keys = {"start": start_ps, **_FLOW_KEYS}
    for line, words in _lines(text):
        first = words[0].lower()
        try:
            if "->" in first:
                flows.append(_flow(line, words, stated.get("nodes"), keys))
            elif first == "trigger":
                _add_trigger(triggers, _pairs(words[1:], _TRIGGER_KEYS))
            elif first == "failure":
                raise ValueError("this names a switch of htsim's fat tree. Use --fault instead.")
            elif first in _COUNTS and len(words) == 2:
                stated[first] = _number(words[1])
            else:
                raise ValueError(
                    f"{quote(' '.join(words))} is not a count such as `Nodes 16`, a flow such as "
                    "`0->1 start 0 size 4096`, or a trigger."
                )
        except ValueError as cause:
            raise InputError(f"{path}, line {line}: {cause}") from None
    # htsim's own generators miscount the triggers, and a lost one is noticed where it is used.
    if (said := stated.get("connections", len(flows))) != len(flows):
        raise InputError(f"{path}: says `Connections {said}`, but has {len(flows)}. Is it whole?")
    return workload_of("htsim", path, list(_with_triggers(path, flows, triggers)))


def _unit(path: str, text: str) -> str:
    """A bare `start` is picoseconds in Broadcom's htsim, and microseconds in Ultra Ethernet's."""
    if stated := _STATED_UNIT.search(text):
        return stated[1].lower()
    starts = {float(each) for each in _BARE_START.findall(text)}
    latest = max(starts, default=0)
    # Only the fork has messages, and nobody spreads flows over less than a nanosecond.
    if latest < _PS_PER_NS or _MESSAGE.search(text) or any(each % 1 > 0 for each in starts):
        return "us"
    if latest < _PS_PER_US:
        raise InputError(
            f"{path}: its latest `start`, {latest:.0f}, may be picoseconds as in Broadcom's htsim, "
            "or microseconds as in Ultra Ethernet's. Add a line `# start in ps` or `# start in us`."
        )
    return "ps"


def _lines(text: str) -> Iterator[tuple[int, list[str]]]:
    for line, written in enumerate(text.split("\n"), 1):
        ends = written.partition("#")[0].split("->")
        if words := "->".join(map(str.strip, ends)).split():
            yield line, words


def _pairs(words: list[str], keys: _Keys) -> dict[str, int]:
    values, rest = {}, iter(words)
    for word in rest:
        if (key := word.lower()) not in keys:
            raise ValueError(f"there is no word {quote(word)}. There are {', '.join(keys)}.")
        if key in values:
            raise ValueError(f"`{key}` is given twice.")
        try:
            values[key] = 1 if (read := keys[key]) is None else read(next(rest, ""))
        except ValueError as cause:
            raise ValueError(f"`{key}`: {cause}") from None
    return values


def _flow(line: int, words: list[str], nodes: int | None, keys: _Keys) -> FlowSpec:
    source, target = map(partial(_number, most=MOST_RANKS - 1), words[0].split("->", 1))
    # A message's number is optional, and htsim makes no use of it.
    values = _pairs(re.sub(r"(?i)\b(msg) [0-9]+\b", r"\1", " ".join(words[1:])).split(), keys)
    if nodes is not None and max(source, target) >= nodes:
        raise ValueError(f"there is no node {max(source, target)} among `Nodes {nodes}`.")
    if not values.get("size"):
        raise ValueError("a flow needs a `size`. Without one, it would never end.")
    if ("start" in values) == ("trigger" in values):
        raise ValueError("a flow takes either a `start` or a `trigger`.")
    sent, received = ((values[key],) if values.get(key) else () for key in _FIRES)
    priority = _USUAL_PRIORITY - values.get("prio", _USUAL_PRIORITY)
    connection = values.get("id", 0) if "msg" in values else 0
    if "msg" in values and (not connection or "trigger" in values):
        raise ValueError("a `msg` takes the `id` of its connection and a `start`, as in htsim.")
    start = values.get("start", 0), priority, values.get("trigger", 0), int("trigger" in values)
    return FlowSpec(line, source, target, values["size"], *start, sent, received, connection)


def _add_trigger(triggers: dict[int, int | None], values: dict[str, int]) -> None:
    if "id" not in values or sum(sort in values for sort in _SORTS) != 1:
        raise ValueError(f"a trigger takes an `id` and one of {', '.join(_SORTS)}.")
    if values["id"] in triggers:
        raise ValueError(f"trigger {values['id']} is already defined.")
    if "barrier" in values and not values.get("count"):
        raise ValueError("a barrier takes a `count` of at least 1.")
    firings = values["count"] if "barrier" in values else 1
    triggers[values["id"]] = None if "multishot" in values else firings


def _with_triggers(
    path: str, flows: list[FlowSpec], triggers: dict[int, int | None]
) -> Iterator[FlowSpec]:
    """Triggers get small numbers, and each flow the firing that it waits for."""
    numbers, turns = {own: n for n, own in enumerate(triggers)}, Counter[int]()
    for flow in flows:
        named = (*[flow.trigger] * flow.firings, *flow.when_sent, *flow.when_received)
        if unknown := [each for each in named if each not in triggers]:
            raise InputError(f"{path}, line {flow.line}: trigger {unknown[0]} is never defined.")
        if not named:
            yield flow
            continue
        turns[flow.trigger] += flow.firings
        yield flow._replace(
            trigger=numbers.get(flow.trigger, 0),
            firings=flow.firings and (triggers[flow.trigger] or turns[flow.trigger]),
            when_sent=tuple(numbers[each] for each in flow.when_sent),
            when_received=tuple(numbers[each] for each in flow.when_received),
        )

"""The links that messages' data crossed: by their packets if recorded, or else by their route."""

from collections import defaultdict
from itertools import pairwise

import pyarrow as pa
import pyarrow.compute as pc

from maiaray.analysis.selection import distinct, select
from maiaray.analysis.trace_reader import TraceReader
from maiaray.systems.wiring import Wiring

_ENDS = ["chip", "launch", "target"]
_MESSAGE = [*_ENDS, "channel", "sequence"]


def message_links(trace: TraceReader, messages: pa.Table, key: list[str]) -> pa.Table:
    """The distinct pairs of the messages' `key` columns and a `link`."""
    ends = {name: pc.unique(messages[name]) for name in _ENDS}
    if trace.has_rows("packets"):
        packets = select(trace, "packets", [*_MESSAGE, "link"], ends | {"kind": "data"})
        shared, links = _MESSAGE, distinct(packets, packets.column_names)
    else:
        flows = select(trace, "flows", [*_ENDS, "switched"], ends)
        shared, links = _ENDS, _routes(trace, distinct(flows, flows.column_names))
    pairs = distinct(messages, key + shared).join(links, shared, join_type="inner")
    return distinct(pairs, [*key, "link"])


def _routes(trace: TraceReader, flows: pa.Table) -> pa.Table:
    """Each flow with every link that it could take, of those that carried anything."""
    by_hop = defaultdict(list)
    for row in trace.table("links", ["link", "from_node", "to_node"]).to_pylist():
        by_hop[_group_of(row["from_node"]), _group_of(row["to_node"])].append(row["link"])
    wiring, shared = Wiring(trace.system), ["chip", "target", "switched"]
    rows = [
        way | {"link": link}
        for way in distinct(flows, shared).to_pylist()
        for hop in _hops(wiring, **way)
        for link in by_hop[hop]
    ]
    schema = flows.select(shared).schema.append(pa.field("link", pa.string()))
    return flows.join(pa.Table.from_pylist(rows, schema), shared, join_type="inner")


def _hops(wiring: Wiring, chip: int, target: int, switched: bool) -> list[tuple[str, str]]:
    here, there = (f"rack{wiring.rack_of(each)}" for each in (chip, target))
    switches = [here] if here == there else [here, "spines", there]
    nodes = [str(chip), *(switches if switched else ()), str(target)]
    return list(pairwise(nodes))


def _group_of(node: str) -> str:
    """A packet may take any plane, and any spine."""
    return "spines" if node.startswith("spine") else node.partition("-")[0]

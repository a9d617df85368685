"""One rank of a Chakra trace: what each node does, and what it waits for."""

import json
import sys
from dataclasses import dataclass
from heapq import heapify, heappop, heappush
from pathlib import Path

from maiaray.errors import InputError
from maiaray.replays import chakra_schema as schema
from maiaray.replays.chakra_files import Written
from maiaray.replays.workload import LATEST_PS, MOST_BYTES, MOST_RANKS
from maiaray.runtime.script import Kind, Node
from maiaray.systems.units import quote

_PS_PER_US = 10**6
_MOST_FLOPS = 10**17
_LONGEST_NAME = 200
_KINDS = {
    schema.INVALID: Kind.MARKER,
    schema.METADATA: Kind.MARKER,
    schema.MEMORY_LOAD: Kind.LOAD,
    schema.MEMORY_STORE: Kind.STORE,
    schema.COMPUTE: Kind.COMPUTE,
    schema.SEND: Kind.SEND,
    schema.RECEIVE: Kind.RECEIVE,
    schema.COLLECTIVE: Kind.COLLECTIVE,
}


@dataclass
class Rank:
    """Its nodes go by their ids. Their counters and meetings are not set yet."""

    file: Path
    nodes: list[Node]
    later: list[list[int]]
    """For each node, those that wait for it."""
    collectives: dict[int, tuple[str, str]]
    """By node: the name of its group, and its operation."""
    tags: dict[int, int]
    groups: dict[str, list[int]]
    """As far as the trace lists their ranks."""

    def place(self, node: Node) -> str:
        return f"{self.file}, node {node.label} {quote(node.name)}"

    def in_order(self) -> list[int]:
        """Each after all that it waits for, and otherwise by id. Without those in a cycle."""
        waits = [0] * len(self.nodes)
        for number in (each for own in self.later for each in own):
            waits[number] += 1
        ready, order = [number for number, count in enumerate(waits) if not count], []
        heapify(ready)
        while ready:
            order.append(heappop(ready))
            for number in self.later[order[-1]]:
                waits[number] -= 1
                if not waits[number]:
                    heappush(ready, number)
        return order


def read_rank(rank: int, file: Path, written: list[Written], emulates: bool) -> Rank:
    written.sort(key=lambda each: each.id)
    numbers = {each.id: number for number, each in enumerate(written)}
    own = Rank(file, [], [[] for _ in written], {}, {}, {})
    # PyTorch's converter puts all order into `data_deps`. Its `ctrl_deps` name an operator's
    # caller, which may be left out of the file, or end later.
    from_pytorch = any("rf_id" in each.attributes for each in written)
    for number, each in enumerate(written):
        earlier = {*each.data_deps, *(() if from_pytorch else each.ctrl_deps)}
        try:
            if numbers[each.id] != number:
                raise ValueError("another node has the same id.")
            if unknown := [other for other in earlier if other not in numbers]:
                raise ValueError(f"depends on node {min(unknown)}, which the file does not have.")
            for other in earlier:
                own.later[numbers[other]].append(number)
            own.nodes.append(_node(rank, number, each, own, emulates))
        except ValueError as cause:
            raise InputError(f"{file}, node {each.id} {quote(each.name)}: {cause}") from None
    return own


def _node(rank: int, number: int, written: Written, own: Rank, emulates: bool) -> Node:
    if written.type not in _KINDS:
        raise ValueError(f"has the type {written.type}, which Chakra's schema does not.")
    kind, values = _KINDS[written.type], written.attributes
    name = sys.intern(written.name[:_LONGEST_NAME] or kind.name.lower())
    own.groups |= _listed_groups(written.inputs)
    node = Node(kind, name, written.id)
    if kind == Kind.MARKER:
        return node
    if kind in (Kind.LOAD, Kind.STORE):
        size_bytes = _whole(written, "tensor_size", MOST_BYTES)
        return node._replace(size_bytes=size_bytes, kind=kind if size_bytes else Kind.MARKER)
    if kind == Kind.COMPUTE or (values.get("is_cpu_op") and "comm_size" not in values):
        return _computation(node, written, emulates)
    if kind == Kind.COLLECTIVE:
        operation = schema.OPERATIONS[_whole(written, "comm_type", len(schema.OPERATIONS) - 1)]
        if not isinstance(involved := values.get("involved_dim", []), list):
            raise ValueError("`involved_dim` is not a list of booleans.")
        if not all(involved):
            raise ValueError(
                "leaves out dimensions of ASTRA-sim's topology with `involved_dim`, and a pod has "
                "none. Name its group with `pg_name` instead."
            )
        group = values.get("pg_name", b"")
        group = group.decode(errors="replace") if isinstance(group, bytes) else str(group)
        own.collectives[number] = group, operation
        size_bytes = 0 if operation == "barrier" else _whole(written, "comm_size", MOST_BYTES)
        return node._replace(size_bytes=size_bytes)
    here, there = ("comm_src", "comm_dst") if kind == Kind.SEND else ("comm_dst", "comm_src")
    if (said := _whole(written, here, MOST_RANKS, rank)) != rank:
        raise ValueError(f"has `{here}` {said}, but is in the file of rank {rank}.")
    if isinstance(tag := values.get("comm_tag", 0), list):
        raise ValueError("`comm_tag` is a list, not a number.")
    own.tags[number] = tag
    size_bytes = _whole(written, "comm_size", MOST_BYTES)
    return node._replace(size_bytes=size_bytes, peer=_whole(written, there, MOST_RANKS))


def _computation(node: Node, written: Written, emulates: bool) -> Node:
    on_host = written.attributes.get("is_cpu_op")
    if emulates and not on_host:
        flops = _whole(written, "num_ops", _MOST_FLOPS, 0)
        size_bytes = _whole(written, "tensor_size", MOST_BYTES, 0)
        if flops or (size_bytes and not written.duration_micros):
            return node._replace(flops=flops, size_bytes=size_bytes)
    if (duration_ps := written.duration_micros * _PS_PER_US) > LATEST_PS:
        raise ValueError(f"lasts {written.duration_micros:,} us, and the limit is an hour.")
    return node._replace(kind=Kind.HOST if on_host else Kind.RECORDED, duration_ps=duration_ps)


def _whole(written: Written, name: str, most: int, default: int | None = None) -> int:
    """Writers differ in which of the schema's types they choose."""
    value = written.attributes.get(name, default)
    if value is None:
        raise ValueError(f"has no attribute `{name}`.")
    if not isinstance(value, int | float) or not 0 <= value <= most or value != int(value):
        raise ValueError(f"`{name}` is {value!r:.60}, not a whole number from 0 to {most:,}.")
    return int(value)


def _listed_groups(inputs: str) -> dict[str, list[int]]:
    """PyTorch lists them as JSON, inside the text of a Python list. No ranks means all."""
    if "pg_name" not in inputs:
        return {}
    try:
        listed, _ = json.JSONDecoder().raw_decode(inputs, inputs.index("[{"))
        return {str(each["pg_name"]): list(map(int, each["ranks"])) for each in listed}
    except (ValueError, LookupError, TypeError, RecursionError, OverflowError):
        raise ValueError("lists process groups in a form that cannot be read.") from None

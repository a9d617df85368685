"""One rank of a Chakra trace: what each node does, and what it waits for."""

import sys
from dataclasses import dataclass, field
from heapq import heappop, heappush
from pathlib import Path
from typing import NamedTuple

from maiaray.emulator.runtime.replay_graph import GraphNode, Kind
from maiaray.errors import InputError, quote
from maiaray.replays import chakra_schema as schema
from maiaray.replays.chakra_files import RawNode
from maiaray.replays.chakra_pytorch import TorchCall, listed_groups, recorded_call
from maiaray.replays.workload import LATEST_PS, MOST_BYTES, MOST_RANKS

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


class Membership(NamedTuple):
    """A rank's part in a collective."""

    group: str
    operation: str
    call: TorchCall
    group_size: int
    """0 if the node does not say."""


@dataclass
class Rank:
    """Its nodes go by their ids. Their counters and meetings are not set yet."""

    file: Path
    nodes: list[GraphNode]
    later: list[list[int]]
    """For each node, those that wait for it."""
    collectives: dict[int, Membership] = field(default_factory=dict)
    tags: dict[int, str] = field(default_factory=dict)
    """By node: what a message's two ends share, in words."""
    unaddressed: dict[int, TorchCall] = field(default_factory=dict)
    """The sends and receives that PyTorch's converter left without a peer."""
    groups: dict[str, list[int]] = field(default_factory=dict)
    """Each group's ranks, where the trace lists them."""

    def place(self, node: GraphNode) -> str:
        return f"{self.file}, node {node.label} {quote(node.name)}"

    def in_order(self) -> list[int]:
        """Each after all that it waits for, and otherwise by id. Without those in a cycle."""
        waits = [0] * len(self.nodes)
        for number in (each for own in self.later for each in own):
            waits[number] += 1
        ready, order = [number for number, count in enumerate(waits) if not count], []
        while ready:
            order.append(heappop(ready))
            for number in self.later[order[-1]]:
                waits[number] -= 1
                if not waits[number]:
                    heappush(ready, number)
        return order


def read_rank(rank: int, file: Path, written: list[RawNode], emulates: bool) -> Rank:
    written.sort(key=lambda each: each.id)
    numbers = {each.id: number for number, each in enumerate(written)}
    own = Rank(file, [], [[] for _ in written])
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
    if from_pytorch:
        _order_streams(own, written)
    return own


def _order_streams(own: Rank, written: list[RawNode]) -> None:
    """The converter makes a kernel wait only for its launch, not for those ahead in its stream."""
    last: dict[int, int] = {}
    for number in own.in_order():
        values = written[number].attributes
        # It writes 0 where it knows of no stream.
        stream = 0 if values.get("is_cpu_op") else values.get("stream")
        if stream and isinstance(stream, int):
            if stream in last:
                own.later[last[stream]].append(number)
            last[stream] = number


def _node(rank: int, number: int, written: RawNode, own: Rank, emulates: bool) -> GraphNode:
    if written.type not in _KINDS:
        raise ValueError(f"has the type {written.type}, which Chakra's schema does not.")
    kind, values = _KINDS[written.type], written.attributes
    name = sys.intern(written.name[:_LONGEST_NAME] or kind.name.lower())
    own.groups |= listed_groups(written.inputs)
    node = GraphNode(kind, name, written.id)
    if kind == Kind.MARKER:
        return node
    if kind in (Kind.LOAD, Kind.STORE):
        size_bytes = _whole(written, "tensor_size", MOST_BYTES)
        return node._replace(size_bytes=size_bytes, kind=kind if size_bytes else Kind.MARKER)
    if kind == Kind.COMPUTE or (values.get("is_cpu_op") and "comm_size" not in values):
        return _computation(node, written, emulates)
    call = recorded_call(written.inputs)
    group = values.get("pg_name", values.get("comm_group", call.group))
    group = group.decode(errors="replace") if isinstance(group, bytes) else str(group)
    if isinstance(members := values.get("ranks"), list):
        own.groups[group] = members
    if kind == Kind.COLLECTIVE:
        operation = _operation(written, call)
        own.collectives[number] = Membership(
            group, operation, call, _whole(written, "group_size", MOST_RANKS, 0)
        )
        size_bytes = 0 if operation == "barrier" else _whole(written, "comm_size", MOST_BYTES)
        return node._replace(size_bytes=size_bytes)
    here, there = ("comm_src", "comm_dst") if kind == Kind.SEND else ("comm_dst", "comm_src")
    if (said := _whole(written, here, MOST_RANKS, rank)) != rank:
        raise ValueError(f"has `{here}` {said}, but is in the file of rank {rank}.")
    if isinstance(tag := values.get("comm_tag", 0), list):
        raise ValueError("`comm_tag` is a list, not a number.")
    own.tags[number] = f"tag {tag}"
    size_bytes = _whole(written, "comm_size", MOST_BYTES)
    if there not in values and "rf_id" in values:
        own.unaddressed[number] = call._replace(group=group)
        own.tags[number] += f" in the group {quote(group)}"
        return node._replace(size_bytes=size_bytes)
    return node._replace(size_bytes=size_bytes, peer=_whole(written, there, MOST_RANKS))


def _operation(written: RawNode, call: TorchCall) -> str:
    operation = schema.OPERATIONS[_whole(written, "comm_type", len(schema.OPERATIONS) - 1)]
    if not isinstance(involved := written.attributes.get("involved_dim", []), list):
        raise ValueError("`involved_dim` is not a list of booleans.")
    if not all(involved):
        raise ValueError(
            "leaves out dimensions of ASTRA-sim's topology with `involved_dim`, and a pod has "
            "none. Name its group with `pg_name` instead."
        )
    if operation != "all-to-all" or "SendRecv" not in written.name:
        return operation
    # PyTorch's converter calls any other use of NCCL's kernel for messages an all-to-all.
    if call.name == "gather":
        return call.name
    if call.name in ("coalesced", "send", "recv") or written.inputs == "[]":
        raise ValueError(
            "is a batch of sends and receives, which Chakra's PyTorch converter wrote as an "
            "all-to-all without their peers. Record them one by one, without batch_isend_irecv."
        )
    return operation


def _computation(node: GraphNode, written: RawNode, emulates: bool) -> GraphNode:
    on_host = written.attributes.get("is_cpu_op")
    if emulates and not on_host:
        flops = _whole(written, "num_ops", _MOST_FLOPS, 0)
        size_bytes = _whole(written, "tensor_size", MOST_BYTES, 0)
        if flops or (size_bytes and not written.duration_micros):
            return node._replace(flops=flops, size_bytes=size_bytes)
    if (duration_ps := written.duration_micros * _PS_PER_US) > LATEST_PS:
        raise ValueError(f"lasts {written.duration_micros:,} us, and the limit is an hour.")
    return node._replace(kind=Kind.HOST if on_host else Kind.RECORDED, duration_ps=duration_ps)


def _whole(written: RawNode, name: str, most: int, default: int | None = None) -> int:
    """Writers differ in which of the schema's types they choose."""
    value = written.attributes.get(name, default)
    if value is None:
        raise ValueError(f"has no attribute `{name}`.")
    if not isinstance(value, int | float) or not 0 <= value <= most or value != int(value):
        raise ValueError(f"`{name}` is {value!r:.60}, not a whole number from 0 to {most:,}.")
    return int(value)

"""Joins the ranks of a Chakra trace: which collectives are one, and which messages meet."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from maiaray.emulator.runtime.replay_graph import GraphNode, Kind
from maiaray.errors import InputError, quote
from maiaray.replays.chakra_files import read_nodes, sibling
from maiaray.replays.chakra_nodes import Rank, read_rank
from maiaray.replays.completion import require_completion
from maiaray.replays.workload import CollectiveSpec, Workload

_MOST_GROUPS_OF_A_RANK = 1000


def read_chakra(path: str, files: Sequence[Path], emulates: bool) -> Workload:
    """With `emulates`, the chip runs the compute nodes that say how much work they are."""
    ranks: list[Rank] = []
    count = dependencies = 0
    for rank, file in enumerate(files):
        ranks.append(read_rank(rank, file, read_nodes(file, count, dependencies), emulates))
        count += len(ranks[-1].nodes)
        dependencies += sum(map(len, ranks[-1].later))
    if not count:
        raise InputError(f"{path}: the trace has no nodes.")
    orders = [each.in_order() for each in ranks]
    if any(len(order) < len(each.nodes) for order, each in zip(orders, ranks, strict=True)):
        require_completion(_workload(path, ranks, (), ()))
    groups, collectives = _join_collectives(ranks, orders)
    _find_peers(ranks)
    _join_messages(ranks, orders, len(collectives))
    return _workload(path, ranks, groups, collectives)


def _workload(
    path: str,
    ranks: list[Rank],
    groups: Sequence[Sequence[int]],
    collectives: Sequence[CollectiveSpec],
) -> Workload:
    nodes: dict[int, list[GraphNode]] = {}
    for rank, own in enumerate(ranks):
        waits = Counter(number for later in own.later for number in later)
        counters = [(rank, number) for number in range(len(own.nodes))]
        nodes[rank] = [
            node._replace(
                counter=number,
                threshold=waits[number],
                gives=tuple(map(counters.__getitem__, own.later[number])),
            )
            for number, node in enumerate(own.nodes)
        ]
    return Workload(
        "chakra", path, nodes, lambda n, node: ranks[n].place(node), groups, collectives
    )


def _join_collectives(
    ranks: list[Rank], orders: list[list[int]]
) -> tuple[list[list[int]], list[CollectiveSpec]]:
    """As on one NCCL communicator, a group's n-th collectives are one, and they go in order."""
    calls: dict[str, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for rank, own in enumerate(ranks):
        for number in filter(own.collectives.__contains__, orders[rank]):
            calls[own.collectives[number].group][rank].append(number)
        if len({each.group for each in own.collectives.values()}) > _MOST_GROUPS_OF_A_RANK:
            raise InputError(f"{own.file}: is in more than {_MOST_GROUPS_OF_A_RANK:,} groups.")
    groups: list[list[int]] = []
    meetings: list[CollectiveSpec] = []
    for name, by_rank in calls.items():
        groups.append(_members(ranks, name, by_rank))
        longest = max(by_rank, key=lambda rank: len(by_rank[rank]))
        first = ranks[longest]
        for turn, leader in enumerate(by_rank[longest]):
            meeting = _meeting(first, leader, len(groups) - 1)
            for rank in groups[-1]:
                own, numbers = ranks[rank], by_rank[rank]
                if turn >= len(numbers):
                    raise InputError(
                        f"{first.place(first.nodes[leader])}: rank {rank} is missing from this "
                        f"{meeting.operation}. It has {len(numbers):,} of the "
                        f"{len(by_rank[longest]):,} collectives of {_group(name)}."
                    )
                node, theirs = own.nodes[numbers[turn]], _meeting(own, numbers[turn], meeting.group)
                is_uneven = theirs.operation == meeting.operation == "all-to-all"
                if theirs != meeting and not is_uneven:
                    raise InputError(
                        f"{own.place(node)}: is {_described(theirs)}, but meets "
                        f"{_described(meeting)} in {first.place(first.nodes[leader])}."
                    )
                own.nodes[numbers[turn]] = (
                    node._replace(meeting=len(meetings), channel=meeting.group)
                    if len(groups[-1]) > 1
                    else node._replace(kind=Kind.MARKER)
                )
                if turn:
                    own.later[numbers[turn - 1]].append(numbers[turn])
            meetings.append(_completed(meeting, [(ranks[n], by_rank[n][turn]) for n in groups[-1]]))
    return groups, meetings


def _completed(meeting: CollectiveSpec, members: list[tuple[Rank, int]]) -> CollectiveSpec:
    """With what the members' nodes say of its root, or of who sends how much to whom."""
    rows = []
    for own, number in members:
        part, node = own.collectives[number], own.nodes[number]
        splits = part.call.splits if meeting.operation == "all-to-all" else ()
        if wrong := {part.group_size, len(splits)} - {0, len(members)}:
            raise InputError(
                f"{own.place(node)}: is for {max(wrong):,} ranks, but {_group(part.group)} has "
                f"{len(members):,} in these files."
            )
        shares, total = (splits, sum(splits)) if len(set(splits)) > 1 else ((1,), len(members))
        rows.append(tuple(-(-node.size_bytes * each // total) for each in shares))
    if len(set(rows)) > 1 or len(rows[0]) > 1:
        largest = max(own.nodes[number].size_bytes for own, number in members)
        return meeting._replace(size_bytes=largest, parts_bytes=tuple(rows))
    # Older releases of PyTorch record each member's own place.
    root, *others = {own.collectives[number].call.member for own, number in members}
    has_root = meeting.operation in ("broadcast", "gather") and not others
    return meeting._replace(root=root) if has_root and 0 <= root < len(members) else meeting


def _members(ranks: list[Rank], name: str, by_rank: dict[int, list[int]]) -> list[int]:
    """As the trace lists them; or else all that use the group's name, and without a name, all."""
    user = ranks[min(by_rank)]
    place = user.place(user.nodes[by_rank[min(by_rank)][0]])
    listed = user.groups.get(name, None if name else [])
    members = sorted(by_rank if listed is None else set(listed) or range(len(ranks)))
    if outside := by_rank.keys() - set(members):
        raise InputError(f"{place}: rank {min(outside)} uses {_group(name)}, but is not in it.")
    absent = [rank for rank in members if not 0 <= rank < len(ranks)]
    if absent or (len(ranks) == 1 and not listed):
        raise _missing(place, absent[0] if absent else 1, ranks)
    return members


def _find_peers(ranks: list[Rank]) -> None:
    """From the call that PyTorch recorded; or else, in a group of two, the other."""
    for rank, own in enumerate(ranks):
        for number, call in own.unaddressed.items():
            # PyTorch names its group of all ranks 0.
            is_whole = call.group in own.groups or call.group == "0" or len(ranks) == 2
            members = own.groups.get(call.group) or range(len(ranks) * is_whole)
            recorded = call.name in ("send", "recv") and 0 <= call.member < len(members)
            peers = {members[call.member]} if recorded else set(members) - {rank}
            if len(peers) != 1 or min(peers) < 0:
                raise InputError(
                    f"{own.place(own.nodes[number])}: Chakra's PyTorch converter wrote no peer, "
                    "and the trace does not settle it. Add `comm_dst` to each send, and `comm_src` "
                    "to each receive."
                )
            own.nodes[number] = own.nodes[number]._replace(peer=peers.pop())


def _join_messages(ranks: list[Rank], orders: list[list[int]], meetings: int) -> None:
    """The n-th send from one rank to another with a tag meets the n-th such receive."""
    ends: dict[tuple[int, int, str], tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
    for rank, own in enumerate(ranks):
        for number in filter(own.tags.__contains__, orders[rank]):
            node = own.nodes[number]
            if node.peer >= len(ranks):
                raise _missing(own.place(node), node.peer, ranks)
            pair = (rank, node.peer) if node.kind == Kind.SEND else (node.peer, rank)
            ends[*pair, own.tags[number]][node.kind == Kind.RECEIVE].append(number)
    between: Counter[tuple[int, int]] = Counter()
    for (source, target, tag), (sends, receives) in ends.items():
        sender, receiver = ranks[source], ranks[target]
        if len(sends) != len(receives):
            own, spare = (sender, sends) if len(sends) > len(receives) else (receiver, receives)
            node = own.nodes[spare[min(len(sends), len(receives))]]
            wanted = "receive from" if node.kind == Kind.SEND else "send to"
            raise InputError(
                f"{own.place(node)}: rank {node.peer} has no {wanted} rank "
                f"{source + target - node.peer} with {tag} for it."
            )
        for send, receive in zip(sends, receives, strict=True):
            out, back = sender.nodes[send], receiver.nodes[receive]
            if out.size_bytes != back.size_bytes:
                raise InputError(
                    f"{sender.place(out)}: sends {out.size_bytes:,} B, but "
                    f"{receiver.place(back)} receives {back.size_bytes:,} B."
                )
            channel = between[source, target]
            sender.nodes[send] = out._replace(meeting=meetings, channel=channel)
            receiver.nodes[receive] = back._replace(meeting=meetings, channel=channel)
            between[source, target] += 1
            meetings += 1


def _meeting(own: Rank, number: int, group: int) -> CollectiveSpec:
    return CollectiveSpec(own.collectives[number].operation, own.nodes[number].size_bytes, group)


def _missing(place: str, rank: int, ranks: list[Rank]) -> InputError:
    name = sibling(ranks[0].file, rank)
    return InputError(f"{place}: rank {rank} is missing. There is no {name} beside it.")


def _group(name: str) -> str:
    return f"the group {quote(name)}" if name else "the group of all ranks"


def _described(meeting: CollectiveSpec) -> str:
    return f"{meeting.operation} of {meeting.size_bytes:,} B"

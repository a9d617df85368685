"""Flows that start at a time or on a trigger, as a workload."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from maiaray.emulator.runtime.replay_graph import GraphNode, Kind
from maiaray.errors import InputError
from maiaray.replays.workload import MOST_NODES, Workload

MOST_FLOWS = MOST_NODES // 2
_MOST_SIGNALS = 10_000_000


class FlowSpec(NamedTuple):
    line: int
    source: int
    target: int
    size_bytes: int
    start_ps: int = 0
    priority: int = 0
    trigger: int = 0
    firings: int = 0
    """It waits until its trigger has fired that often."""
    when_sent: tuple[int, ...] = ()
    when_received: tuple[int, ...] = ()
    """The triggers that it fires."""
    connection: int = 0
    """If not 0, it shares a window with the others of that number between its two ranks."""


def require_few_signals(path: str, signals: int) -> None:
    if signals > _MOST_SIGNALS:
        raise InputError(f"{path}: its triggers need more than {_MOST_SIGNALS:,} signals.")


def workload_of(name: str, path: str, flows: Sequence[FlowSpec]) -> Workload:
    if not flows:
        raise InputError(f"{path}: has no flows.")
    listeners: dict[int, dict[int, None]] = defaultdict(dict)
    for flow in flows:
        if flow.firings:
            listeners[flow.trigger][flow.source] = None
    fired = (each for flow in flows for each in (*flow.when_sent, *flow.when_received))
    require_few_signals(path, sum(len(listeners[each]) for each in fired))

    @cache
    def gives(triggers: tuple[int, ...]) -> tuple[tuple[int, int], ...]:
        return tuple((rank, each) for each in triggers for rank in listeners[each])

    nodes: dict[int, list[GraphNode]] = defaultdict(list)
    between: Counter[tuple[int, int]] = Counter()
    connections: dict[tuple[int, int, int], int] = {}
    for meeting, flow in enumerate(flows):
        line, source, target, size_bytes, start_ps, priority, trigger, firings = flow[:8]
        common, channel = (start_ps, 0, size_bytes, 0, meeting), between[source, target]
        if flow.connection:
            channel = connections.setdefault((source, target, flow.connection), channel)
        between[source, target] += 1
        send = (Kind.SEND, "send", line, trigger, firings, gives(flow.when_sent))
        receive = (Kind.RECEIVE, "receive", line, 0, 0, gives(flow.when_received))
        nodes[source].append(GraphNode(*send, *common, target, channel, priority))
        nodes[target].append(GraphNode(*receive, *common, source, channel, priority))
    return Workload(name, path, dict(nodes), lambda _, node: _place(path, node))


def _place(path: str, node: GraphNode) -> str:
    return f"{path}, line {node.label}" + " (its arrival)" * (node.kind == Kind.RECEIVE)

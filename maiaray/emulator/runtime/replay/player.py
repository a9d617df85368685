"""Plays the ranks of a replayed workload on their chips: each node as soon as it may start."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cache, partial
from heapq import heappop, heappush
from typing import NamedTuple

from maiaray.emulator.chip.executable import Executable
from maiaray.emulator.fabric.replay_contexts import MOST_CONTEXTS, MessageContext, ReplayContext
from maiaray.emulator.fabric.transport import Nic
from maiaray.emulator.isa.program import Program
from maiaray.emulator.runtime.messages import Setup
from maiaray.emulator.runtime.replay_graph import GraphNode, Kind, ReplayGraph, call_key
from maiaray.emulator.sim.events import NEVER_PS
from maiaray.emulator.trace.digest import chip_weight
from maiaray.emulator.trace.records import Recorder, WordBuffer
from maiaray.emulator.trace.words import OPERATION_WORDS

_HOST, _COMPUTE, _MEMORY, _FIRST_GROUP = range(4)
"""Streams. Each runs one node at a time."""
_STREAMS = {
    Kind.HOST: _HOST,
    Kind.RECORDED: _COMPUTE,
    Kind.COMPUTE: _COMPUTE,
    Kind.LOAD: _MEMORY,
    Kind.STORE: _MEMORY,
}
_NO_WORK = (0,) * len(OPERATION_WORDS)
_NOTHING = (-1, -1)
_RANK_BITS, _NODE_BITS = 17, 22


class ReplayShared(NamedTuple):
    """What the players of one workload share in a partition."""

    graph: ReplayGraph
    number: int
    """0 for the run's own workload, and 1 for its background."""
    first_channel: int
    recorder: Recorder
    records: WordBuffer
    """The records of nodes that have ended, word by word as in trace/words.py."""
    executable: Callable[[Program], Executable]


class Player:
    def __init__(self, shared: ReplayShared, rank: int, nic: Nic) -> None:
        self._shared, self._rank, self._nic = shared, rank, nic
        self._nodes = nodes = shared.graph.nodes[rank]
        self._first_context = shared.number * MOST_CONTEXTS // 2
        self._messages = MessageContext(
            nic, shared.recorder, self._first_context, self._ended, self._woken
        )
        self._contexts: dict[int, ReplayContext] = {}
        self._counts: dict[int, int] = defaultdict(int)
        self._waiting: dict[tuple[int, int], list[int]] = defaultdict(list)
        self._ready: dict[int, list[int]] = defaultdict(list)
        """A heap for each stream."""
        self._busy: set[int] = set()
        self._ready_ps: dict[int, int] = {}
        self._started: dict[int, tuple[int, tuple[int, int]]] = {}
        """Each running node's start, and the rank and node whose end allowed it."""
        self._halves: set[int] = set()
        """Receives that have either started or landed."""
        self.left = len(nodes)
        self.end_ps = 0
        self._stopped = False
        for number, node in enumerate(nodes):
            if node.threshold:
                self._waiting[node.counter, node.threshold].append(number)
            if node.kind == Kind.RECEIVE or not node.threshold:
                self._messages.wake_at(node.start_ps, 2 * number + 1)

    @property
    def stopped(self) -> bool:
        """Its chip is down for good, with work left."""
        return self._stopped or any(each.stopped for each in self._contexts.values())

    @property
    def retired(self) -> int:
        return sum(each.retired for each in self._contexts.values())

    def hear(self, signal: int) -> None:
        """From a node on another chip."""
        rest, rank = divmod(signal, 1 << _RANK_BITS)
        counter, number = divmod(rest, 1 << _NODE_BITS)
        self._count(counter, (rank, number))
        self._dispatch((rank, number))

    def _woken(self, token: int) -> None:
        number, is_first = divmod(token, 2)
        node = self._nodes[number]
        if is_first and node.kind == Kind.RECEIVE:
            # Its buffer is offered before its turn, so that no send waits for that.
            self._post(number, node)
        if not (is_first and node.threshold):
            self._release(number, _NOTHING)
            self._dispatch(_NOTHING)

    def _count(self, counter: int, cause: tuple[int, int]) -> None:
        self._counts[counter] += 1
        for number in self._waiting.pop((counter, self._counts[counter]), ()):
            self._release(number, cause)

    def _release(self, number: int, cause: tuple[int, int]) -> None:
        node, now_ps = self._nodes[number], self._nic.events.now_ps
        if now_ps < node.start_ps:
            self._messages.wake_at(node.start_ps, 2 * number)
            return
        self._ready_ps[number] = now_ps
        stream = _stream_of(node)
        if stream is not None:
            heappush(self._ready[stream], number)
            return
        self._started[number] = now_ps, cause
        if node.kind == Kind.SEND:
            self._post(number, node)
        else:
            self._messages.end_at(now_ps, number)

    def _dispatch(self, cause: tuple[int, int]) -> None:
        for stream in [each for each in self._ready if each not in self._busy]:
            number = heappop(self._ready[stream])
            if not self._ready[stream]:
                del self._ready[stream]
            self._busy.add(stream)
            self._started[number] = self._nic.events.now_ps, cause
            self._start(number, self._nodes[number], stream)

    def _start(self, number: int, node: GraphNode, stream: int) -> None:
        now_ps, slowdown = self._nic.events.now_ps, self._nic.chip.slowdown
        if node.kind not in (Kind.HOST, Kind.RECORDED):
            self._run(number, node, stream)
        elif node.kind == Kind.HOST or slowdown is None:
            self._messages.end_at(now_ps + node.duration_ps, number)
        elif (end_ps := slowdown.end_ps(now_ps, node.duration_ps)) < NEVER_PS:
            self._messages.end_at(end_ps, number)
        else:
            self._stopped = True

    def _run(self, number: int, node: GraphNode, stream: int) -> None:
        shared, graph = self._shared, self._shared.graph
        if stream not in self._contexts:
            order = self._first_context + 1 + len(self._contexts)
            self._contexts[stream] = ReplayContext(self._nic, shared.recorder, order, self._ended)
            if not shared.number:
                self._contexts[stream].counters.share_meters(self._nic.chip.counters)
        group = graph.groups[node.channel] if node.kind == Kind.COLLECTIVE else [self._rank]
        program, arguments = graph.calls[call_key(node)]
        members = [graph.ranks[each] for each in group]
        channel = shared.first_channel + node.channel
        self._contexts[stream].run(number, shared.executable(program), arguments, members, channel)

    def _post(self, number: int, node: GraphNode) -> None:
        graph = self._shared.graph
        channel = self._shared.first_channel + len(graph.groups) + node.channel
        sending, peer = node.kind == Kind.SEND, graph.ranks[node.peer]
        self._messages.post(number, sending, peer, channel, node.size_bytes, node.priority)

    def _ended(self, number: int) -> None:
        node = self._nodes[number]
        if node.kind == Kind.RECEIVE:
            self._halves ^= {number}
            if number in self._halves:
                return
        stream, cause = _stream_of(node), (self._rank, number)
        self._record(number, node, stream)
        self._busy.discard(-1 if stream is None else stream)
        for rank, counter in node.gives:
            if rank == self._rank:
                self._count(counter, cause)
            else:
                signal = (counter << _NODE_BITS | number) << _RANK_BITS | self._rank
                self._messages.tell(
                    self._shared.graph.ranks[rank], 2 * signal + self._shared.number
                )
        self._dispatch(cause)

    def _record(self, number: int, node: GraphNode, stream: int | None) -> None:
        shared, end_ps = self._shared, self._nic.events.now_ps
        (start_ps, cause), ready_ps = self._started.pop(number), self._ready_ps.pop(number)
        ran = stream is not None and node.kind not in (Kind.HOST, Kind.RECORDED)
        work = self._contexts[stream or 0].counters.operations() if ran else _NO_WORK
        for word in (shared.number, self._rank, number, ready_ps, start_ps, end_ps, *cause):
            shared.records.put(word)
        for place in range(len(OPERATION_WORDS)):
            shared.records.put(work[place])
        shared.recorder.digest.add(
            chip_weight(self._rank), number, node.kind, shared.number, start_ps, end_ps
        )
        self.left -= 1
        self.end_ps = end_ps


def _stream_of(node: GraphNode) -> int | None:
    return _FIRST_GROUP + node.channel if node.kind == Kind.COLLECTIVE else _STREAMS.get(node.kind)


class ReplayRanks:
    """A partition's players: those of the run's own workload, and of its background."""

    def __init__(self, setup: Setup, nics: Mapping[int, Nic]) -> None:
        self.records = WordBuffer()
        self.recorder = Recorder(False, setup.detail != "summary", False)
        self._unrecorded = Recorder(False, False, False)
        self.foreground: dict[int, Player] = {}
        """By the run's rank. The run lasts until these have ended."""
        self._background: dict[int, Player] = {}
        channel, kinds = setup.system.nic.channels, setup.kinds
        executables = {
            id(each): cache(partial(Executable, system=each, values=False, recorded=False))
            for each in (setup.system, *kinds)
        }
        for number, graph in enumerate((setup.graph, setup.background)):
            if graph is None:
                continue
            recorder = (self.recorder, self._unrecorded)[number]
            players = (self.foreground, self._background)[number]
            for own in graph.nodes:
                if (rank := graph.ranks[own]) in nics:
                    load = executables[id(kinds[rank] if kinds else setup.system)]
                    shared = ReplayShared(graph, number, channel, recorder, self.records, load)
                    players[rank] = Player(shared, own, nics[rank])
                    nics[rank].listener = partial(self._hear, rank)
                    if number:
                        nics[rank].background_channel = channel
            channel += graph.channels

    @property
    def digest(self) -> int:
        return self.recorder.digest.total + self._unrecorded.digest.total

    def _hear(self, rank: int, signal: int) -> None:
        (self.foreground, self._background)[signal % 2][rank].hear(signal // 2)

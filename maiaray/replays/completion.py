"""Whether every node of a workload can end, whatever the times, and if not, why."""

from collections import Counter, defaultdict

from maiaray.emulator.runtime.replay_graph import GraphNode, Kind
from maiaray.errors import InputError
from maiaray.replays.workload import Workload

Place = tuple[int, int]
"""A rank, and the number of a node or a counter there."""

_MOST_SHOWN = 12


def require_completion(workload: Workload) -> None:
    walk = _DryRun(workload)
    every = ((rank, n) for rank, nodes in workload.nodes.items() for n in range(len(nodes)))
    if stuck := [each for each in every if each not in walk.ended]:
        raise walk.explain(stuck)


class _DryRun:
    """A send never waits for its receive, but a collective waits for all of its members."""

    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        self.ended: set[Place] = set()
        self._counts: Counter[Place] = Counter()
        self._met: dict[int, list[Place]] = defaultdict(list)
        waiting: dict[tuple[int, int, int], list[Place]] = defaultdict(list)
        ready: list[Place] = []
        for rank, nodes in workload.nodes.items():
            for number, node in enumerate(nodes):
                (waiting[rank, node.counter, node.threshold] if node.threshold else ready).append(
                    (rank, number)
                )
        while ready:
            for place in self._start(ready.pop()):
                self.ended.add(place)
                for counter in self._node(place).gives:
                    self._counts[counter] += 1
                    ready += waiting.pop((*counter, self._counts[counter]), ())

    def explain(self, stuck: list[Place]) -> InputError:
        signallers: dict[Place, Place] = {}
        absent: dict[int, Place] = {}
        for place in stuck:
            node = self._node(place)
            signallers |= dict.fromkeys(node.gives, place)
            if not self._has_started(place):
                absent.setdefault(node.meeting, place)
        seen: dict[Place, int] = {}
        place = stuck[0]
        while place not in seen:
            seen[place] = len(seen)
            node = self._node(place)
            counter = place[0], node.counter
            if self._has_started(place):
                place = absent[node.meeting]
            elif counter in signallers:
                place = signallers[counter]
            else:
                return InputError(
                    f"{self._named(place)}: never starts. Its trigger must fire "
                    f"{node.threshold:,} times for that, and fires {self._counts[counter]:,}."
                )
        cycle = list(seen)[seen[place] :]
        lines = [f"  {self._named(each)}" for each in cycle[:_MOST_SHOWN]]
        lines += [f"  and {len(cycle) - _MOST_SHOWN:,} more"] * (len(cycle) > _MOST_SHOWN)
        return InputError(
            f"{self._workload.path}: the dependencies form a cycle. Each of these waits for the "
            "next, and the last for the first:\n" + "\n".join(lines)
        )

    def _start(self, place: Place) -> list[Place]:
        """Start a node, and return the nodes that can then end."""
        node = self._node(place)
        if node.meeting < 0:
            return [place]
        met = self._met[node.meeting]
        met.append(place)
        size = len(self._workload.groups[node.channel]) if node.kind == Kind.COLLECTIVE else 2
        if len(met) == size:
            return [each for each in self._met.pop(node.meeting) if each not in self.ended]
        return [place] * (node.kind == Kind.SEND)

    def _has_started(self, place: Place) -> bool:
        node = self._node(place)
        return self._counts[place[0], node.counter] >= node.threshold

    def _node(self, place: Place) -> GraphNode:
        return self._workload.nodes[place[0]][place[1]]

    def _named(self, place: Place) -> str:
        return self._workload.place(place[0], self._node(place))

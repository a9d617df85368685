"""The driver's account of the nodes that were played, and its tables in the trace."""

from typing import Any

import numpy as np
import pyarrow as pa

from maiaray.emulator.runtime.replay_graph import GraphNode, Kind, ReplayGraph
from maiaray.emulator.trace.tables import or_null
from maiaray.emulator.trace.words import MESSAGE_WORDS, NODE_WORDS, Columns, RecordChunk, columns
from maiaray.emulator.trace.writer import TraceWriter

_TABLES = ("nodes", "background")


class ReplayRecorder:
    def __init__(
        self, graphs: tuple[ReplayGraph | None, ReplayGraph | None], chips: tuple[int, ...]
    ) -> None:
        """The run's own workload and its background. `chips` has each rank's chip number."""
        self._graphs, self._chips = graphs, chips
        self._records: list[bytes] = []
        own = graphs[0]
        self._by_rank = {own.ranks[rank]: nodes for rank, nodes in own.nodes.items()} if own else {}

    def observe(self, chunk: RecordChunk, trace: TraceWriter) -> None:
        self._records.append(chunk.nodes)
        if chunk.played_messages:
            words = columns(chunk.played_messages, MESSAGE_WORDS)
            ends = zip(words["chip"].tolist(), words["operation"].tolist(), strict=True)
            names = [self._by_rank[rank][number].name for rank, number in ends]
            trace.write_launch(
                "messages", words | {"operation": names, "occurrence": words["operation"]}
            )

    def played(self, number: int) -> tuple[Columns, list[GraphNode]]:
        """The records and nodes of one workload, by rank and node."""
        graph, words = self._graphs[number], columns(b"".join(self._records), NODE_WORDS)
        assert graph is not None
        order = np.lexsort((words["node"], words["rank"]))
        own = order[words["graph"][order] == number]
        words = {name: column[own] for name, column in words.items()}
        places = zip(words["rank"].tolist(), words["node"].tolist(), strict=True)
        return words, [graph.nodes[rank][node] for rank, node in places]

    def write(self, trace: TraceWriter, with_operations: bool) -> None:
        for number, graph in enumerate(self._graphs):
            if graph is None:
                continue
            words, nodes = self.played(number)
            ranks = np.full(max(graph.ranks) + 2, -1)
            ranks[list(graph.ranks)] = list(graph.ranks.values())
            trace.write_whole(_TABLES[number], self._table(words, nodes, ranks))
            if with_operations and not number:
                kept = np.array([each.kind != Kind.MARKER for each in nodes], bool)
                named: dict[str, Any] = {name: each[kept] for name, each in words.items()}
                began_ps = named["computing_ps"]
                named |= {
                    "chip": ranks[named["rank"]],
                    "operation": [each.name for each in nodes if each.kind != Kind.MARKER],
                    "occurrence": named["node"],
                    "computing_ps": pa.array(began_ps, mask=began_ps == 0),
                }
                trace.write_launch("operations", named)

    def _table(self, words: Columns, nodes: list[GraphNode], ranks: Any) -> pa.Table:
        chips = np.array([*self._chips, -1], np.int32)[ranks]
        kinds = np.array([each.kind for each in nodes], np.int64)
        peers = np.array([each.peer if each.kind >= Kind.SEND else -1 for each in nodes], np.int64)
        return pa.table(
            {
                "chip": chips[words["rank"]],
                "rank": words["rank"],
                "node": words["node"],
                "id": pa.array([each.label for each in nodes], pa.uint64()),
                "name": pa.array([each.name for each in nodes], pa.string()),
                "kind": pa.array([each.name.lower() for each in Kind]).take(kinds),
                "peer": or_null(chips[peers]),
                "size_bytes": np.array([each.size_bytes for each in nodes], np.int64),
                "meeting": or_null(np.array([each.meeting for each in nodes], np.int64)),
                **{name: words[name] for name in ("ready_ps", "start_ps", "end_ps")},
                **{name: or_null(words[name]) for name in ("after_rank", "after_node")},
            }
        )

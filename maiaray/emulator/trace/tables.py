"""Decodes integer records into the trace's columns."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from maiaray.emulator.isa.program import MAX_AXES, PLACE_BITS, EngineKind, Opcode, Program
from maiaray.emulator.trace.words import PACKET_KINDS, WRITES, Columns
from maiaray.systems.schema import ChipLayout

_COUNTS_CYCLES = (EngineKind.TENSOR, EngineKind.VECTOR, EngineKind.CONTROL)


class RowDecoder:
    def __init__(self, program: Program, layout: ChipLayout) -> None:
        # Not the program itself, which would then outlive its last launch.
        self._buffers, self._labels = program.buffers, pa.array(program.labels)
        self._firsts = np.array(program.first_operations)
        rows = program.instructions
        sources = [program.sources[each.source] for each in rows]
        self._by_row = {
            "level": pa.array([each.queue.level.name.lower() for each in rows]),
            "queue": pa.array([each.queue.name for each in rows]),
            "opcode": pa.array([each.opcode.name.lower() for each in rows]),
            "file": pa.array([source.file for source in sources]),
            "line": pa.array([source.line for source in sources]),
        }
        self._counts_cycles = np.array(
            [each.queue.engine in _COUNTS_CYCLES or each.opcode == Opcode.PAUSE for each in rows]
        )
        self._has_peer = np.array([each.opcode in (Opcode.SEND, Opcode.RECEIVE) for each in rows])
        self._unit_by_place = np.array([0, *range(layout.clusters), *range(layout.tiles)])

    def operations(self, words: Columns) -> dict[str, Any]:
        began = pa.array(words["computing_ps"], mask=words["computing_ps"] == 0)
        return self.messages(words) | {"computing_ps": began}

    def messages(self, words: Columns) -> dict[str, Any]:
        labels = np.searchsorted(self._firsts, words["operation"], side="right") - 1
        occurrences = words["operation"] - self._firsts[labels]
        return words | {"operation": self._labels.take(labels), "occurrence": occurrences}

    def instructions(self, words: Columns) -> dict[str, Any]:
        rows, work = words["row"], words["work"]
        in_cycles = self._counts_cycles[rows]
        return (
            self.messages(words)
            | {name: column.take(rows) for name, column in self._by_row.items()}
            | {
                "unit": self._unit_by_place[words["instruction"] % (1 << PLACE_BITS)],
                "cycles": np.where(in_cycles, work, 0),
                "size_bytes": np.where(in_cycles, 0, work),
                "released_by": or_null(words["released_by"]),
                "previous": or_null(words["previous"]),
                "resumed_by": or_null(words["resumed_by"]),
                "peer": np.where(self._has_peer[rows], words["peer"], -1),
            }
        )

    def operands(self, words: Columns) -> dict[str, Any]:
        buffers = self._buffers
        counts, strides = (
            np.stack([words[f"{name}{axis}"] for axis in range(MAX_AXES)])
            for name in ("count", "stride")
        )
        return words | {
            "buffer": pa.array([each.name for each in buffers]).take(words["buffer"]),
            "memory": pa.array([each.memory_name for each in buffers]).take(words["buffer"]),
            "written": words["mode"] & WRITES != 0,
            "span_bytes": ((counts - 1) * strides).sum(axis=0) + words["item_bytes"],
            "size_bytes": counts.prod(axis=0) * words["item_bytes"],
        }


def buffer_columns(program: Program, rank: int) -> dict[str, Any]:
    buffers = program.buffers
    return {
        "chip": np.full(len(buffers), rank),
        "buffer": [each.name for each in buffers],
        "memory": [each.memory_name for each in buffers],
        "size_bytes": [each.size_bytes for each in buffers],
        "persistent": [each.persistent for each in buffers],
    }


def packet_columns(
    words: Columns, channels: int, link_name: Callable[[int], str]
) -> dict[str, Any]:
    cables, which = np.unique(words["cable"], return_inverse=True)
    no_message = words["kind"] > PACKET_KINDS.index("address")
    return words | {
        "link": pa.array(map(link_name, cables.tolist())).take(which),
        "kind": pa.array(PACKET_KINDS).take(words["kind"]),
        "channel": pa.array(words["message"] % channels, mask=no_message),
        "sequence": pa.array(words["message"] // channels, mask=no_message),
        "first": pa.array(words["first"], mask=words["kind"] >= PACKET_KINDS.index("address")),
        "arrived_ps": or_null(words["arrived_ps"]),
    }


def or_null(column: np.ndarray) -> Any:
    return pa.array(column, mask=column < 0)

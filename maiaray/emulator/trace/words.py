"""The integer records that partitions send to the trace writer, word by word."""

from dataclasses import dataclass, field
from typing import Literal, get_args

import numpy as np
from numpy.typing import NDArray

Detail = Literal["summary", "ops", "instructions", "packets"]
DETAILS: tuple[Detail, ...] = get_args(Detail)

INSTRUCTION_WORDS = (
    *("chip", "instruction", "row", "operation"),
    *("issued_ps", "start_ps", "end_ps", "work", "released_by", "peer"),
    *("wait0", "threshold0", "decrement0", "wait1", "threshold1", "decrement1"),
    *("signal0", "increment0", "signal1", "increment1"),
    *("previous", "resumed_by", "hbm_ps", "host_ps"),
)
"""A chip's records are in the order of retirement. A wait or signal is a semaphore, or -1."""

OPERAND_WORDS = (
    *("chip", "instruction", "buffer", "mode", "unit", "offset_bytes", "item_bytes"),
    *("count0", "stride0", "count1", "stride1", "count2", "stride2", "count3", "stride3"),
)
"""Axes go from the outermost, in bytes and stored items. Unused ones have a count of 1."""

READS, WRITES, INEXACT = 1, 2, 4
"""The bits of an operand's mode. An inexact one touched some unknown part of its window."""

MESSAGE_WORDS = (
    *("chip", "target", "channel", "sequence", "instruction", "operation", "size_bytes"),
    *("packets", "retransmits", "start_ps", "addressed_ps", "delivered_ps", "end_ps"),
)
FLOW_WORDS = (
    *("chip", "target", "priority", "switched", "time_ps"),
    *("window_bytes", "in_flight_bytes", "round_trip_ps"),
)
PACKET_WORDS = (
    *("chip", "target", "cable", "kind", "message", "first", "packets", "size_bytes"),
    *("priority", "entropy", "marked", "sent_ps", "arrived_ps"),
)
"""A packet has a record for each link that it crosses. Unused words are -1, as in flows."""

PACKET_KINDS = ("data", "acknowledgement", "address", "increment", "receipt", "pause", "resume")

OPERATION_WORDS = (
    *("instructions", "start_ps", "end_ps"),
    *("tensor_cycles", "vector_cycles", "hbm_read_bytes", "hbm_written_bytes"),
    *("computing_ps", "multiply_adds"),
)
"""`computing_ps` is 0 for an operation that only moves data."""

NODE_WORDS = (
    *("graph", "rank", "node", "ready_ps", "start_ps", "end_ps", "after_rank", "after_node"),
    *("instructions", "first_ps", "last_ps", *OPERATION_WORDS[3:]),
)
"""A replayed node. `after_*` name the node whose end released it, or are -1 if a timer did."""

Columns = dict[str, NDArray[np.int64]]


@dataclass(frozen=True)
class RecordChunk:
    instructions: bytes = b""
    operands: bytes = b""
    messages: bytes = b""
    flows: bytes = b""
    packets: bytes = b""
    operations: dict[int, bytes] = field(default_factory=dict)
    """By chip, once a launch has ended: a record for every operation of its program."""
    nodes: bytes = b""
    played_messages: bytes = b""
    """A replayed workload's messages. Their `operation` is a node."""


def columns(records: bytes, words: tuple[str, ...]) -> Columns:
    table = np.frombuffer(records, np.int64).reshape(-1, len(words))
    return dict(zip(words, table.T, strict=True))


def operation_columns(by_chip: dict[int, bytes]) -> Columns:
    """The operations that ran, with `chip` and the `operation`'s number added."""
    found = columns(b"".join(by_chip.values()), OPERATION_WORDS)
    counts = [len(records) // (8 * len(OPERATION_WORDS)) for records in by_chip.values()]
    found["chip"] = np.repeat(list(by_chip), counts)
    found["operation"] = np.concatenate([np.arange(count) for count in counts or [0]])
    return {name: column[found["instructions"] > 0] for name, column in found.items()}

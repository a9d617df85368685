"""The batch that one partition sends another in each round, as msgpack."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import msgpack

from maiaray.errors import HostError

WIRE_VERSION = 1

Fields = Sequence[Any]
"""Of one packet."""


class Report(NamedTuple):
    """Lower bounds on what a partition does next. Every other partition gets the same report."""

    next_ps: int
    horizon_ps: int
    """No packet that it awaits arrives earlier."""
    send_ps: int
    receive_ps: int
    arrivals_ps: list[int]
    """For each partition, the first arrival among this round's packets for it."""
    open_sends: list[tuple[int, int, int, int]]


def encode_batch(report: Report, packets: Sequence[Fields]) -> bytes:
    batch: bytes = msgpack.packb((WIRE_VERSION, report, packets))
    return batch


def decode_batch(batch: bytes, admit: Callable[[Fields], None]) -> Report:
    """Each packet goes to `admit`."""
    try:
        version, report, packets = msgpack.unpackb(batch)
        if version != WIRE_VERSION:
            raise ValueError(f"its version is {version!r}, not {WIRE_VERSION}")
        for fields in packets:
            admit(fields)
        return Report(*report)
    except (ValueError, TypeError, OverflowError, msgpack.UnpackException) as error:
        raise HostError(f"A batch of packets from another actor is damaged: {error}") from error


def encode_bundle(report: Sequence[Any], batches: Sequence[tuple[int, bytes]]) -> bytes:
    """To or from the hub, which passes each batch on unread. Its number is the other partition."""
    bundle: bytes = msgpack.packb((report, batches))
    return bundle


def decode_bundle(bundle: bytes) -> tuple[list[Any], list[tuple[int, bytes]]]:
    try:
        report, batches = msgpack.unpackb(bundle)
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        raise HostError(f"A bundle of packets from another actor is damaged: {error}") from error
    return report, batches

"""The msgpack batch that one partition sends another each round. See docs/internals/wire.md."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import msgpack

from maiaray.errors import HostError

WIRE_VERSION = 1
MOST_BYTES = 2**31

Fields = Sequence[Any]
"""One packet's fields."""

_DAMAGE = (ValueError, TypeError, OverflowError, LookupError, msgpack.UnpackException)
_INTEGER = {int}


class SyncReport(NamedTuple):
    """Lower bounds on what a partition does next. Every other partition gets the same report."""

    next_ps: int
    horizon_ps: int
    """No packet that it awaits arrives earlier."""
    send_ps: int
    receive_ps: int
    arrivals_ps: list[int]
    """For each partition, the first arrival among this round's packets for it."""
    open_sends: list[tuple[int, int, int, int]]


def decode_batch(batch: bytes, partitions: int, admit: Callable[[Fields], None]) -> SyncReport:
    """Each packet goes to `admit`, which raises ValueError or TypeError for one that is wrong."""
    try:
        fields, packets = _unpack(batch)
        report = _report(fields, partitions)
        for packet in packets:
            admit(packet)
    except _DAMAGE as error:
        raise _damaged(error) from error
    return report


def decode_bundle(bundle: bytes, arrivals: int, partitions: int) -> tuple[SyncReport, list[Any]]:
    """A bundle goes to or from the hub, which passes its batches on unread."""
    try:
        fields, batches = _unpack(bundle)
        for partition, batch in batches:
            if type(partition) is not int or not 0 <= partition < partitions:
                raise ValueError("it names a partition that the run does not have")
            if type(batch) is not bytes:
                raise ValueError("it holds something other than batches")
        return _report(fields, arrivals), batches
    except _DAMAGE as error:
        raise _damaged(error) from error


def encode(report: SyncReport, items: Sequence[Any]) -> bytes:
    """A batch if `items` are packets; a bundle if they are pairs of a partition and a batch."""
    packed: bytes = msgpack.packb((WIRE_VERSION, report, items))
    if len(packed) > MOST_BYTES:
        raise HostError(
            f"One round's packets for an actor come to {len(packed):,} bytes, past the limit of "
            f"{MOST_BYTES:,}. Use another number of --actors, or run without values."
        )
    return packed


def _unpack(packed: bytes) -> tuple[Any, list[Any]]:
    if len(packed) > MOST_BYTES:
        raise ValueError(f"it has {len(packed):,} bytes, past the limit of {MOST_BYTES:,}")
    version, *rest = msgpack.unpackb(packed, max_map_len=0, max_ext_len=0)
    if type(version) is not int or version != WIRE_VERSION:
        raise ValueError(f"its version is {version!r:.40}, not {WIRE_VERSION}")
    report, items = rest
    if type(items) is not list:
        raise ValueError("its packets are not a list")
    return report, items


def _report(fields: Any, arrivals: int) -> SyncReport:
    report = SyncReport(*fields)
    lists = [report.arrivals_ps, report.open_sends, *report.open_sends]
    if any(type(each) is not list for each in lists) or len(report.arrivals_ps) != arrivals:
        raise ValueError("its report does not suit this run")
    numbers = [*report[:4], *report.arrivals_ps]
    for source, target, message, time_ps in report.open_sends:
        numbers += (source, target, message, time_ps)
    if set(map(type, numbers)) != _INTEGER or max(numbers) >= 2**63:
        raise ValueError("its report holds something other than times")
    return report


def _damaged(error: Exception) -> HostError:
    cause = str(error)[:200] or type(error).__name__
    return HostError(f"A batch of packets from another actor is damaged: {cause}")

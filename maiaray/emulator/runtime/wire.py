"""The msgpack batches that partitions send each other. See docs/internals/wire.md."""

from typing import Any, NamedTuple

import msgpack

from maiaray.errors import HostError

WIRE_VERSION = 2
MOST_BYTES = 2**31

MESH, UP, DOWN, OPENING, RECEIPT, FOLLOWING = range(6)
"""The kinds of batch. The first has a `SyncReport`, and the next two a `Summary`."""

DAMAGE = (ValueError, TypeError, OverflowError, LookupError, msgpack.UnpackException)
"""What decoding a batch or admitting its packets raises if they are wrong."""
_INTEGER, _LIST = {int}, {list}


class SyncReport(NamedTuple):
    """Lower bounds on what a partition does next."""

    next_ps: int
    horizon_ps: int
    """No packet that it awaits arrives earlier."""
    send_ps: int
    receive_ps: int
    arrivals_ps: list[int]
    """For each partition, the first arrival among this round's packets for it."""
    open_sends: list[tuple[int, int, int, int]]
    leaves_ps: int = 0
    spines_ps: int = 0
    """The earliest that either could send, by its own events or by this round's packets from it."""


class Summary(NamedTuple):
    """What any number of reports come to, in a fixed size."""

    next_ps: int
    """The first event or arrival."""
    horizon_ps: int
    """The latest."""
    send_ps: int
    sender: int
    """The partition that could send first."""
    other_send_ps: int
    """The earliest that any other could."""
    leaves_ps: int = 0
    spines_ps: int = 0

    def merged(self, other: "Summary") -> "Summary":
        first, last = (self, other) if self.send_ps <= other.send_ps else (other, self)
        rival_ps = last.other_send_ps if last.sender == first.sender else last.send_ps
        return Summary(
            min(self.next_ps, other.next_ps),
            max(self.horizon_ps, other.horizon_ps),
            first.send_ps,
            first.sender,
            min(first.other_send_ps, rival_ps),
            min(self.leaves_ps, other.leaves_ps),
            min(self.spines_ps, other.spines_ps),
        )


class Batch(NamedTuple):
    kind: int
    sender: int
    round: int
    bounds: Any
    records: bytes | bytearray
    """Its packets, as in fabric/packet_struct.pxd."""
    payloads: list[bytes]


def encode(batch: Batch) -> bytes:
    packed: bytes = msgpack.packb((WIRE_VERSION, *batch))
    if len(packed) > MOST_BYTES:
        raise HostError(
            f"One round's packets for an actor come to {len(packed):,} bytes, past the limit of "
            f"{MOST_BYTES:,}. Use another number of --actors, or run without values."
        )
    return packed


def decode(packed: bytes, partitions: int) -> Batch:
    """The packets are checked as they are admitted."""
    if len(packed) > MOST_BYTES:
        raise ValueError(f"it has {len(packed):,} bytes, past the limit of {MOST_BYTES:,}")
    version, *fields = msgpack.unpackb(packed, max_map_len=0, max_ext_len=0)
    if type(version) is not int or version != WIRE_VERSION:
        raise ValueError(f"its version is {version!r:.40}, not {WIRE_VERSION}")
    kind, sender, number, bounds, records, payloads = fields
    if not type(kind) is type(sender) is type(number) is int:
        raise ValueError("its heading holds something other than numbers")
    if not (MESH <= kind <= FOLLOWING and 0 <= sender < partitions):
        raise ValueError("it names a kind or a partition that the run does not have")
    if type(records) is not bytes or type(payloads) is not list:
        raise ValueError("it holds something other than packets")
    if kind == MESH:
        bounds = _report(bounds, partitions)
    elif kind <= DOWN:
        bounds = Summary(*bounds)
        _require_integers(list(bounds), "its summary holds something other than times")
    return Batch(kind, sender, number, bounds, records, payloads)


def damaged(error: Exception) -> HostError:
    cause = str(error)[:200] or type(error).__name__
    return HostError(f"A batch of packets from another actor is damaged: {cause}")


def _report(fields: Any, partitions: int) -> SyncReport:
    report = SyncReport(*fields)
    kinds = set(map(type, (report.arrivals_ps, report.open_sends, *report.open_sends)))
    if kinds != _LIST or len(report.arrivals_ps) != partitions:
        raise ValueError("its report does not suit this run")
    numbers = [*report[:4], *report.arrivals_ps, report.leaves_ps, report.spines_ps]
    for source, target, message, time_ps in report.open_sends:
        numbers += (source, target, message, time_ps)
    _require_integers(numbers, "its report holds something other than times")
    return report


def _require_integers(numbers: list[Any], complaint: str) -> None:
    if set(map(type, numbers)) != _INTEGER or max(numbers) >= 2**63:
        raise ValueError(complaint)

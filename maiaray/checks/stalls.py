"""What each queue of a stuck chip waits for, and what it would give if it could go on."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from maiaray.checks.prospects import Prospects
from maiaray.chip import rows
from maiaray.chip.control import ControlProcessor, EngineQueue
from maiaray.chip.engines import Chip
from maiaray.chip.rows import Row, Slot
from maiaray.isa.program import SourceLine


class Need(NamedTuple):
    """Something that `chip` has to do."""

    kind: Literal["signal", "send", "receive", "retire"]
    chip: int
    number: int
    """The semaphore, the channel or the queue."""
    peer: int = -1


class Offer(NamedTuple):
    behind: bool
    """Its queue first waits for the same semaphore, so it is the less likely way out."""
    source: SourceLine


@dataclass(frozen=True, eq=False)
class Stall:
    """A queue or a control processor that cannot go on."""

    chip: int
    queue: str
    reason: str
    source: SourceLine
    need: Need
    offers: dict[Need, Offer] = field(default_factory=dict)
    foreseen: bool = True
    """False if it may have more to offer."""
    semaphore: str = ""
    inferred: bool = False


def stalls(chip: Chip) -> list[Stall]:
    """Empty for a chip that has finished."""
    found: list[Stall] = []
    for queue in chip.queues:
        if queue.length:
            found += _queue_stalls(chip, queue)
    semaphores = {stall.need.number for stall in found if stall.need.kind == "signal"}
    for processor in chip.processors:
        if processor.stalled_on >= 0 and processor.position < len(processor.stream):
            found.append(_processor_stall(chip, processor, semaphores))
    return found


def _slots(queue: EngineQueue) -> Iterator[Slot]:
    slot = queue.oldest
    while slot is not None:
        yield slot
        slot = slot.later


def _queue_stalls(chip: Chip, queue: EngineQueue) -> list[Stall]:
    """One for each peer that a started message awaits, and for each wait that holds up the rest."""
    listing = chip.listing
    found: dict[Need, Stall] = {}
    awaited: set[int] = set()
    started = True
    for slot in _slots(queue):
        row, source = slot.row, listing.source_of(slot.row)
        who = _queue_name(chip, queue.processor, row)
        is_message = row.action in (rows.SEND, rows.RECEIVE)
        if slot is queue.unstarted:
            started = False
            found |= {stall.need: stall for stall in _unmet_waits(chip, who, slot)}
        elif started and is_message and not slot.done:
            other: Literal["send", "receive"] = "receive" if row.action == rows.SEND else "send"
            need = Need(other, slot.peer, queue.lane, chip.chip)
            reason = f"waits for chip {slot.peer} to start the matching {other}"
            found.setdefault(need, Stall(chip.chip, who, reason, source, need))
        holders = list(found.values())
        holders[0].offers.setdefault(Need("retire", chip.chip, queue.index), Offer(False, source))
        if not started:
            awaited.update(slot.wait_semaphore[: row.waits])
        if is_message and not started:
            need = _message(chip, queue, row, slot.peer)
            holders[-1].offers.setdefault(need, Offer(False, source))
        for each in range(row.signals):
            semaphore = slot.signal_semaphore[each]
            if slot.signal_increment[each]:
                need = _signal(chip, semaphore)
                holders[-1].offers.setdefault(need, Offer(semaphore in awaited, source))
    return list(found.values())


def _unmet_waits(chip: Chip, who: str, slot: Slot) -> Iterator[Stall]:
    listing = chip.listing
    for each in range(slot.row.waits):
        semaphore, threshold = slot.wait_semaphore[each], slot.wait_threshold[each]
        if chip.counts[semaphore] >= threshold:
            continue
        name = f"`{listing.semaphore_name(semaphore)}`"
        inferred = listing.program.semaphores[listing.semaphore_group(semaphore)].inferred
        reason = f"waits for {name} >= {threshold}, has {chip.counts[semaphore]}"
        yield Stall(
            chip.chip,
            who,
            f"waits for its turn at {name}" if inferred else reason,
            listing.source_of(slot.row),
            Need("signal", chip.chip, semaphore),
            semaphore=name,
            inferred=inferred,
        )


def _processor_stall(chip: Chip, processor: ControlProcessor, semaphores: set[int]) -> Stall:
    listing, blocking = chip.listing, chip.queues[processor.stalled_on]
    awaited = {
        (queue.index, semaphore)
        for queue in chip.queues
        if queue.processor is processor
        for slot in _slots(queue)
        for semaphore in slot.wait_semaphore[: slot.row.waits]
    }
    prospects = Prospects(listing, processor, semaphores, awaited)
    offers = {
        _signal(chip, semaphore): Offer(behind, listing.source_of(row))
        for (semaphore, behind), row in sorted(prospects.signals.items(), reverse=True)
    }
    for (queue, peer), row in prospects.messages.items():
        offers[_message(chip, chip.queues[queue], row, peer)] = Offer(False, listing.source_of(row))
    row = processor.stream[processor.position]
    reason = "waits for room in the queue of " + listing.program.instructions[row.index].queue.name
    foreseen = prospects.complete
    if processor.halted:
        assert blocking.oldest is not None
        row, reason = blocking.oldest.row, "issues nothing until its own instruction has ended"
        foreseen &= row.action != rows.LOAD
    return Stall(
        chip.chip,
        f"{listing.unit_name(chip.chip, processor.place)}, control",
        reason,
        listing.source_of(row),
        Need("retire", chip.chip, blocking.index),
        offers,
        foreseen,
    )


def _signal(chip: Chip, semaphore: int) -> Need:
    beyond, number = divmod(semaphore, len(chip.counts))
    return Need("signal", beyond - 1 if beyond else chip.chip, number)


def _message(chip: Chip, queue: EngineQueue, row: Row, peer: int) -> Need:
    return Need("send" if row.action == rows.SEND else "receive", chip.chip, queue.lane, peer)


def _queue_name(chip: Chip, processor: ControlProcessor, row: Row) -> str:
    queue = chip.listing.program.instructions[row.index].queue
    if row.action in (rows.SEND, rows.RECEIVE):
        return f"chip {chip.chip}, {queue.name}"
    return f"{chip.listing.unit_name(chip.chip, processor.place)}, {queue.name}"

"""What each queue of a stuck chip waits for, and what it would signal if it could go on."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from maiaray.emulator.checks.pending_instructions import PendingInstructions
from maiaray.emulator.chip.engines import Chip
from maiaray.emulator.chip.stall_snapshot import (
    HeldProcessor,
    HeldQueue,
    Issued,
    held_processors,
    held_queues,
)
from maiaray.emulator.isa.program import Opcode, SourceLine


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
    queues = held_queues(chip)
    found = [stall for queue in queues for stall in _queue_stalls(chip, queue)]
    semaphores = {stall.need.number for stall in found if stall.need.kind == "signal"}
    return found + [
        _processor_stall(chip, processor, queues, semaphores) for processor in held_processors(chip)
    ]


def _queue_stalls(chip: Chip, queue: HeldQueue) -> list[Stall]:
    """One for each peer that a started message awaits, and for each wait that holds up the rest."""
    executable = chip.executable
    found: dict[Need, Stall] = {}
    awaited: set[int] = set()
    first_unstarted = next((each for each in queue.issued if not each.started), None)
    for issued in queue.issued:
        instruction = executable.program.instructions[issued.instruction]
        source = executable.source_of(issued.instruction)
        is_message = instruction.opcode in (Opcode.SEND, Opcode.RECEIVE)
        unit = f"chip {chip.chip}" if is_message else executable.unit_name(chip.chip, queue.place)
        who = f"{unit}, {instruction.queue.name}"
        if issued is first_unstarted:
            found |= {stall.need: stall for stall in _unmet_waits(chip, who, issued)}
        elif issued.started and is_message and not issued.done:
            sends = instruction.opcode == Opcode.SEND
            other: Literal["send", "receive"] = "receive" if sends else "send"
            need = Need(other, issued.peer, instruction.queue.lane, chip.chip)
            reason = f"waits for chip {issued.peer} to start the matching {other}"
            found.setdefault(need, Stall(chip.chip, who, reason, source, need))
        holders = list(found.values())
        holders[0].offers.setdefault(Need("retire", chip.chip, queue.number), Offer(False, source))
        if not issued.started:
            awaited.update(semaphore for semaphore, _ in issued.waits)
        if is_message and not issued.started:
            need = _message(chip, issued.instruction, issued.peer)
            holders[-1].offers.setdefault(need, Offer(False, source))
        for semaphore, increment in issued.signals:
            if increment:
                need = _signal(chip, semaphore)
                holders[-1].offers.setdefault(need, Offer(semaphore in awaited, source))
    return list(found.values())


def _unmet_waits(chip: Chip, who: str, issued: Issued) -> Iterator[Stall]:
    executable = chip.executable
    for semaphore, threshold in issued.waits:
        if chip.count(semaphore) >= threshold:
            continue
        name = f"`{executable.semaphore_name(semaphore)}`"
        inferred = executable.program.semaphores[executable.semaphore_group(semaphore)].inferred
        reason = f"waits for {name} >= {threshold}, has {chip.count(semaphore)}"
        yield Stall(
            chip.chip,
            who,
            f"waits for its turn at {name}" if inferred else reason,
            executable.source_of(issued.instruction),
            Need("signal", chip.chip, semaphore),
            semaphore=name,
            inferred=inferred,
        )


def _processor_stall(
    chip: Chip, processor: HeldProcessor, queues: list[HeldQueue], semaphores: set[int]
) -> Stall:
    executable, instructions = chip.executable, chip.executable.program.instructions
    own = {queue.number: queue.issued for queue in queues if queue.place == processor.place}
    awaited = {
        (queue, semaphore)
        for queue, issued in own.items()
        for each in issued
        for semaphore, _ in each.waits
    }
    pending = PendingInstructions(chip, processor.number, semaphores, awaited)
    offers = {
        _signal(chip, semaphore): Offer(behind, executable.source_of(instruction))
        for (semaphore, behind), instruction in sorted(pending.signals.items(), reverse=True)
    }
    for (_, peer), instruction in pending.messages.items():
        offers[_message(chip, instruction, peer)] = Offer(False, executable.source_of(instruction))
    held_at, foreseen = processor.instruction, pending.complete
    reason = f"waits for room in the queue of {instructions[held_at].queue.name}"
    if processor.halted:
        held_at = own[processor.stalled_on][0].instruction
        reason = "issues nothing until its own instruction has ended"
        foreseen &= instructions[held_at].opcode != Opcode.LOAD
    return Stall(
        chip.chip,
        f"{executable.unit_name(chip.chip, processor.place)}, control",
        reason,
        executable.source_of(held_at),
        Need("retire", chip.chip, processor.stalled_on),
        offers,
        foreseen,
    )


def _signal(chip: Chip, semaphore: int) -> Need:
    beyond, number = divmod(semaphore, chip.semaphore_count)
    return Need("signal", beyond - 1 if beyond else chip.chip, number)


def _message(chip: Chip, index: int, peer: int) -> Need:
    instruction = chip.executable.program.instructions[index]
    sends = instruction.opcode == Opcode.SEND
    return Need("send" if sends else "receive", chip.chip, instruction.queue.lane, peer)

"""Says who waits for what when nothing can happen any more."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from maiaray.chip.engines import Chip
from maiaray.errors import ProgramError
from maiaray.fabric.transport import Nic
from maiaray.systems.units import format_time

_MOST_LINES = 12


@dataclass(frozen=True)
class Stall:
    """A queue that cannot go on."""

    chip: int
    queue: str
    reason: str
    source: str
    remedy: str = ""
    """Who could have ended the wait."""
    inferred: bool = False


def stalls(chip: Chip, nic: Nic) -> Iterator[Stall]:
    listing = chip.listing
    program = listing.program
    for transfer in nic.transfers.values():
        slot = transfer.slot
        other = "receive" if transfer.sending else "send"
        yield Stall(
            chip.chip,
            f"chip {chip.chip}, {program.instructions[slot.row.index].queue.name}",
            f"waits for chip {slot.peer} to start the matching {other}",
            str(listing.source_of(slot.row)),
        )
    for queue in chip.queues:
        waiting = queue.unstarted
        if waiting is None or not queue.parked:
            continue
        instruction = program.instructions[waiting.row.index]
        for position, wait in enumerate(instruction.waits):
            semaphore, needed = waiting.wait_semaphore[position], waiting.wait_threshold[position]
            if chip.counts[semaphore] >= needed:
                continue
            group = program.semaphores[wait.semaphores]
            signallers = {
                str(program.sources[each.source]): None
                for each in program.instructions
                if any(signal.semaphores == wait.semaphores for signal in each.signals)
            }
            remedy = f"is signalled by {', '.join(signallers) or 'nothing'}"
            yield Stall(
                chip.chip,
                f"{listing.unit_name(chip.chip, queue.processor.place)}, {instruction.queue.name}",
                f"waits for `{listing.semaphore_name(semaphore)}` >= {needed}, "
                f"has {chip.counts[semaphore]}",
                str(listing.source_of(waiting.row)),
                "" if group.inferred else f"`{group.name}` {remedy}.",
                group.inferred,
            )
    for processor in chip.processors:
        if processor.stalled_on >= 0 and not processor.halted:
            row = processor.stream[processor.position]
            yield Stall(
                chip.chip,
                f"{listing.unit_name(chip.chip, processor.place)}, control",
                f"waits for room in the queue of {program.instructions[row.index].queue.name}",
                str(listing.source_of(row)),
            )


def deadlock_error(time_ps: int, found: Sequence[Stall]) -> ProgramError:
    """Queues stalled on the same line for the same reason share a row."""
    alike: dict[tuple[str, str], list[Stall]] = {}
    for stall in sorted(found, key=lambda stall: (stall.inferred, stall.chip)):
        alike.setdefault((stall.source, stall.reason), []).append(stall)
    shown = list(alike.values())[:_MOST_LINES]
    names = [
        group[0].queue + (f" (and {len(group) - 1} more)" if len(group) > 1 else "")
        for group in shown
    ]
    name_width, reason_width = max(map(len, names)), max(len(group[0].reason) for group in shown)
    count = "1 queue waits" if len(found) == 1 else f"{len(found)} queues wait"
    lines = [f"Deadlock at {format_time(time_ps)}: {count} and nothing is running."]
    for name, (stall, *_) in zip(names, shown, strict=True):
        lines.append(f"  {name:{name_width}}   {stall.reason:{reason_width}}   {stall.source}")
    if len(alike) > len(shown):
        lines.append(f"  ... and {len(alike) - len(shown)} more such rows")
    lines += dict.fromkeys(group[0].remedy for group in shown if group[0].remedy)
    return ProgramError("\n".join(lines), kind="deadlock")

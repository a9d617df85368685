"""What a stalled control processor has yet to issue."""

from maiaray.chip import rows
from maiaray.chip.control import ControlProcessor
from maiaray.chip.listing import Listing
from maiaray.chip.places import unit_at
from maiaray.chip.registers import Registers
from maiaray.chip.rows import Row

_SEND, _RECEIVE, _LOAD = rows.SEND, rows.RECEIVE, rows.LOAD
_MOST_INSTRUCTIONS = 100_000


class Prospects:
    """The first instructions that would signal some semaphores, or send to or receive from a chip.

    A value that has yet to be loaded is taken to be what its register holds.
    """

    def __init__(
        self,
        listing: Listing,
        stalled: ControlProcessor,
        semaphores: set[int],
        awaited: set[tuple[int, int]],
    ) -> None:
        """`awaited` has the pairs of a queue and a semaphore for the waits already issued."""
        self.signals: dict[tuple[int, bool], Row] = {}
        """By semaphore, and by whether the signal's queue first waits for that semaphore."""
        self.messages: dict[tuple[int, int], Row] = {}
        """By queue and peer."""
        self._semaphores, self._awaited = semaphores, set(awaited)
        self._own_semaphores = len(listing.initial_counts)
        level, _ = unit_at(stalled.place, listing.system.chip)
        registers = Registers(listing.tables[level], listing.program.registers)
        processor = ControlProcessor(
            stalled.place, stalled.stream, registers, stalled.first_queue, listing.system
        )
        processor.copy_from(stalled)
        try:
            self.complete = self._walk(processor)
        except ArithmeticError:
            self.complete = False

    def _walk(self, processor: ControlProcessor) -> bool:
        registers, certain = processor.registers, True
        for _ in range(_MOST_INSTRUCTIONS):
            row = processor.upcoming()
            if row is None:
                return certain
            queue = processor.first_queue + row.queue
            certain = certain and row.action != _LOAD
            for each in range(row.waits):
                semaphore = registers.value(row.wait_semaphore[each])
                if semaphore in self._semaphores:
                    self._awaited.add((queue, semaphore))
            for each in range(row.signals):
                semaphore = registers.value(row.signal_semaphore[each])
                wanted = semaphore in self._semaphores or semaphore >= self._own_semaphores
                if wanted and registers.value(row.signal_increment[each]):
                    self.signals.setdefault((semaphore, (queue, semaphore) in self._awaited), row)
            if _SEND <= row.action <= _RECEIVE:
                self.messages.setdefault((queue, registers.value(row.peer)), row)
            processor.position += 1
        return False

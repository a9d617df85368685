"""What a stalled control processor has yet to issue."""

from array import array

import cython

from maiaray.emulator.chip.sequencer import Sequencer

if not cython.compiled:
    from maiaray.emulator.chip.control_processor import reach_row
    from maiaray.emulator.chip.microcode_structs import LOAD, RECEIVE, SEND, value_of
    from maiaray.emulator.chip.state_structs import Processor

_MOST_INSTRUCTIONS = 100_000
_MOST_ITERATIONS = 1 << 30


class PendingInstructions:
    """The first instructions that would signal some semaphores, or send to or receive from a chip.

    A value that has yet to be loaded is taken to be what its register holds.
    """

    def __init__(
        self,
        chip: Sequencer,
        processor: int,
        semaphores: set[int],
        awaited: set[tuple[int, int]],
    ) -> None:
        """`awaited` has the pairs of a queue and a semaphore for the waits already issued."""
        self.signals: dict[tuple[int, bool], int] = {}
        """By semaphore, and by whether the signal's queue first waits for that semaphore."""
        self.messages: dict[tuple[int, int], int] = {}
        """By queue and peer."""
        self._semaphores, self._awaited = semaphores, set(awaited)
        self._own_semaphores = chip.semaphore_count
        try:
            self.complete = self._walk_copy(chip, processor)
        except ArithmeticError:
            self.complete = False

    def _walk_copy(self, chip: Sequencer, number: int) -> bool:
        if not 0 <= number < chip.processor_count:
            raise IndexError(f"there is no control processor {number}")
        copy = chip.processors[number]
        words = array("q", [copy.words[at] for at in range(copy.word_count)])
        copy.words = cython.address(words[0])
        return self._walk(cython.address(copy))

    def _walk(self, processor: Processor) -> bool:
        words, certain = processor.words, True
        words[processor.word_count - 1] = _MOST_ITERATIONS
        for _ in range(_MOST_INSTRUCTIONS):
            if not reach_row(processor):
                return certain and words[processor.word_count - 1] >= 0
            row = processor.rows + processor.step.target
            queue = processor.queues[row.queue].index
            certain = certain and row.action != LOAD
            for each in range(row.waits):
                semaphore = value_of(words, row.wait_semaphore[each])
                if semaphore in self._semaphores:
                    self._awaited.add((queue, semaphore))
            for each in range(row.signals):
                semaphore = value_of(words, row.signal_semaphore[each])
                wanted = semaphore in self._semaphores or semaphore >= self._own_semaphores
                if wanted and value_of(words, row.signal_increment[each]):
                    behind = (queue, semaphore) in self._awaited
                    self.signals.setdefault((semaphore, behind), row.index)
            if SEND <= row.action <= RECEIVE:
                self.messages.setdefault((queue, value_of(words, row.peer)), row.index)
            processor.step += 1
        return False

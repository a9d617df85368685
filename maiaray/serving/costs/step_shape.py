"""What one data-parallel rank computes in a step."""

from array import array
from collections.abc import Iterable

from maiaray.models.stage.step import Chunk


class StepShape:
    """Its steady decodes and then its other chunks, as columns that are used again in every step.

    A steady decode stays from step to step, and all move on a token when `ahead` is raised.
    """

    def __init__(self, most_chunks: int) -> None:
        self.starts = array("q", bytes(8 * most_chunks))
        self.stops = array("q", bytes(8 * most_chunks))
        self.answered = array("b", bytes(most_chunks))
        self.decoded = array("b", bytes(most_chunks))
        self.steady_stops = array("q", bytes(8 * most_chunks))
        """Less `ahead`."""
        self.steady = self.ahead = self._steady_tokens = 0
        self.clear()

    def clear(self) -> None:
        """Of all but the steady decodes."""
        self.count, self.rows, self.decodes = 0, self.steady, self.steady
        self.decoded_tokens = self._steady_tokens + self.steady * self.ahead

    def add_steady(self, stop: int) -> None:
        """Before any other chunk of this step."""
        self.steady_stops[self.steady] = stop - self.ahead
        self._steady_tokens += stop - self.ahead
        self.steady += 1
        self.clear()

    def remove_steady(self, place: int) -> None:
        """From the next step on."""
        self._steady_tokens -= self.steady_stops[place]
        self.steady -= 1
        for later in range(place, self.steady):
            self.steady_stops[later] = self.steady_stops[later + 1]

    def add(self, start: int, stop: int, answered: bool) -> None:
        if stop - start == 1:
            self.add_decode(start, stop)
        else:
            self._add(start, stop, answered, False)

    def add_decode(self, start: int, stop: int) -> None:
        """Any tokens after its first are guesses."""
        self._add(start, stop, True, True)
        self.decodes, self.decoded_tokens = self.decodes + 1, self.decoded_tokens + stop

    def scores(self) -> int:
        """The pairs of its prefills' tokens with those that they see."""
        total = 0
        for place in range(self.count):
            start, stop = self.starts[place], self.stops[place]
            total += 0 if self.decoded[place] else (stop - start) * (start + stop) // 2
        return total

    def dealt(self, cp: int) -> "StepShape":
        """As each of `cp` chips has it, with a prefill's positions counted in its own rows."""
        own = StepShape(self.count + 1)
        own.steady_stops, own.steady, own.ahead = self.steady_stops, self.steady, self.ahead
        own._steady_tokens = self._steady_tokens
        own.clear()
        for place in range(self.count):
            start, stop = self.starts[place], self.stops[place]
            if self.decoded[place]:
                own.add_decode(start, stop)
            else:
                own._add(start // cp, (stop + cp - 1) // cp, self.answered[place] > 0, False)
        return own

    def _add(self, start: int, stop: int, answered: bool, decoded: bool) -> None:
        self.starts[self.count], self.stops[self.count] = start, stop
        self.answered[self.count], self.decoded[self.count] = answered, decoded
        self.count += 1
        self.rows += stop - start


def shape_of_chunks(chunks: Iterable[Chunk]) -> StepShape:
    listed = list(chunks)
    work = StepShape(max(len(listed), 1))
    for each in listed:
        if each.decodes:
            work.add_decode(each.start, each.stop)
        else:
            work.add(each.start, each.stop, each.answered)
    return work

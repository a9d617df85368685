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
        self.steady_stops = array("q", bytes(8 * most_chunks))
        """Less `ahead`."""
        self.steady = self.ahead = self._steady_tokens = 0
        self.clear()

    def clear(self) -> None:
        """Of all but the steady decodes."""
        self.count, self.rows, self.decodes = 0, self.steady, self.steady
        self.longest = min(self.steady, 1)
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
        self.starts[self.count], self.stops[self.count] = start, stop
        self.answered[self.count] = answered
        self.count += 1
        self.rows += stop - start
        if stop - start == 1:
            self.decodes, self.decoded_tokens = self.decodes + 1, self.decoded_tokens + stop
        self.longest = max(self.longest, stop - start)


def shape_of_chunks(chunks: Iterable[Chunk]) -> StepShape:
    listed = list(chunks)
    work = StepShape(max(len(listed), 1))
    for each in listed:
        work.add(each.start, each.stop, each.answered)
    return work

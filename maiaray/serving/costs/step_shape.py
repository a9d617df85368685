"""What one data-parallel rank computes in a step."""

from array import array
from collections.abc import Iterable

from maiaray.models.stage.step import Chunk


class StepShape:
    """Chunks of tokens, as columns that are used again in every step."""

    def __init__(self, most_chunks: int) -> None:
        self.starts = array("q", bytes(8 * most_chunks))
        self.stops = array("q", bytes(8 * most_chunks))
        self.answered = array("b", bytes(most_chunks))
        self.count = self.rows = self.longest = self.decodes = self.decoded_tokens = 0

    def clear(self) -> None:
        self.count = self.rows = self.longest = self.decodes = self.decoded_tokens = 0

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

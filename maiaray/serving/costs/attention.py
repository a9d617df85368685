"""What attention costs in one layer, for any mix of decodes and prefills."""

from array import array

from maiaray.serving.costs.grid import Cost, Curve, Stairs, Surface, added
from maiaray.serving.work import Work

_BRACKET = 0.03
_SHORT_CHUNK = 256
"""Longer ones keep all clusters busy by themselves."""


class AttentionCosts:
    def __init__(
        self,
        decodes: Surface,
        prefill: Stairs,
        short_prefills: Surface,
        paces: Curve,
        queues: int,
        window: int,
        span: int,
    ) -> None:
        """Decodes are dealt in turn to `queues` sets of clusters, which work side by side.

        `paces` is the time of a long decode, by how many of those share the memory. A cluster takes
        up to `span` tokens of a prefill at once.
        """
        self._decodes, self._prefill, self._short_prefills = decodes, prefill, short_prefills
        self._paces, self._queues, self._window, self._span = paces, queues, window, span
        self._queued = array("q", bytes(8 * queues))
        self.answers = 0
        """Among the rows that were last timed."""

    def of(self, work: Work, first_row: int, end_row: int, beside_ns: float) -> Cost:
        """For those rows. `beside_ns` is the rest of the layer, against which errors count."""
        decodes = prefills = answers = row = queue = 0
        longest_ns, total, alone = 0.0, (0.0, 0.0), (0.0, 0.0)
        for place in range(self._queues):
            self._queued[place] = 0
        # The tiles' shares suit the step's longest chunk, so a shorter one takes as long.
        least = min(work.longest, end_row - first_row, self._span)
        for place in range(work.count):
            start, stop = work.starts[place], work.stops[place]
            ends_at = row + stop - start
            start, stop = start + max(first_row - row, 0), stop - max(ends_at - end_row, 0)
            row = ends_at
            if stop - start == 1:
                self._queued[queue] += min(stop, self._window)
                queue = queue + 1 if queue + 1 < self._queues else 0
                decodes += 1
            elif stop > start:
                tokens, before = max(stop - start, least), min(start, self._window)
                alone = self._prefill.at(tokens, before, _BRACKET, beside_ns)
                longest_ns = max(longest_ns, alone[0])
                if tokens <= _SHORT_CHUNK and work.count > decodes + 1:
                    total = added(total, self._short_prefills.at(tokens, before), 1)
                else:
                    total = added(total, alone, 1)
                prefills += 1
                answers += work.answered[place] * (ends_at <= end_row)
        self.answers = answers + decodes
        if prefills == 1:
            total = alone
        total = (max(total[0], longest_ns), total[1])
        return added(total, self._of_decodes(decodes), 1) if decodes else total

    def _of_decodes(self, count: int) -> Cost:
        """As for equal contexts that last as long. Queues speed up as others run out."""
        tokens = 0
        for place in range(self._queues):
            tokens += self._queued[place]
        even = self._decodes.at(count, tokens / count)
        if self._queues == 1 or 2 * count <= self._queues:
            return even
        done, paced = 0, 0.0
        while True:
            busy, shortest = 0, tokens
            for place in range(self._queues):
                if self._queued[place] > done:
                    busy, shortest = busy + 1, min(shortest, self._queued[place])
            if not busy:
                break
            paced, done = paced + (shortest - done) * self._paces.at(busy)[0], shortest
        busy, turns = min(count, self._queues), (count + self._queues - 1) // self._queues
        return self._decodes.at(busy * turns, paced / self._paces.at(busy)[0] / turns)[0], even[1]

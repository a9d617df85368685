"""A chip that faults slow down or stop for a time."""

from collections.abc import Sequence
from itertools import pairwise

from maiaray.emulator.sim.events import NEVER_PS
from maiaray.systems.units import PPM


class Slowdown:
    def __init__(self, periods: Sequence[tuple[int, int, int]]) -> None:
        """Each period has a start, an end and a speed in ppm. The slowest of several holds."""
        edges = sorted({0, NEVER_PS, *(edge for period in periods for edge in period[:2])})
        self._spans = [
            (end_ps, min((ppm for a, b, ppm in periods if a <= start_ps < b), default=PPM))
            for start_ps, end_ps in pairwise(edges)
        ]

    def end_ps(self, start_ps: int, duration_ps: int) -> int:
        """When work ends that takes `duration_ps` at full speed; `NEVER_PS` if it does not."""
        work = duration_ps * PPM
        for end_ps, ppm in self._spans:
            if end_ps <= start_ps:
                continue
            if ppm and work <= (end_ps - start_ps) * ppm:
                return start_ps - (-work // ppm)
            work -= (end_ps - start_ps) * ppm
            start_ps = end_ps
        return NEVER_PS

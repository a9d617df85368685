"""Series of sizes at which to emulate."""

from collections.abc import Iterator

MOST = 1 << 30

_TREADS_AT_EACH_WIDTH = 12


def powers(factor: int, start: int = 1, end: int = MOST) -> Iterator[int]:
    while start <= end:
        yield start
        start *= factor


def treads(unit: int) -> Iterator[int]:
    """Both ends of each run of rows that a multiply pads alike. Tilings are coarser for more."""
    rows = 0
    while rows < MOST:
        yield rows + 1
        rows += next(each for each in powers(2, unit) if rows < _TREADS_AT_EACH_WIDTH * each)
        yield rows

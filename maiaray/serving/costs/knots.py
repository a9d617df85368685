"""Series of sizes at which to emulate."""

from collections.abc import Iterator

MOST = 1 << 30

_SIZES_AT_EACH_PADDING = 12


def powers(factor: int, start: int = 1, end: int = MOST) -> Iterator[int]:
    while start <= end:
        yield start
        start *= factor


def padding_edges(unit: int) -> Iterator[int]:
    """The smallest and largest row count of each padded size. More rows pad more coarsely."""
    rows = 0
    while rows < MOST:
        yield rows + 1
        rows += next(each for each in powers(2, unit) if rows < _SIZES_AT_EACH_PADDING * each)
        yield rows

"""How an algorithm names data: runs of parts, in its input, its output or its scratch."""

from dataclasses import dataclass, replace
from fractions import Fraction

from maiaray.errors import ProgramError
from maiaray.lang import Int, ceil_div, maximum, minimum


@dataclass(frozen=True, eq=False)
class Store:
    name: str
    slots: int
    parts: int
    """In each slot."""


@dataclass(frozen=True, eq=False)
class Parts:
    """Index and slice it like a list. Slices stop at its end."""

    count: Int
    _store: Store
    _slot: Int | None = 0
    """None for all of them, which only `add` takes."""
    _index: Int = 0
    _index_step: int = 1
    _position: Int = 0
    """Which part of the collective's data comes first, and so how long it is."""
    _position_step: int = 1
    _share: tuple[Fraction, Fraction] = (Fraction(0), Fraction(1))

    def __getitem__(self, key: Int | slice) -> "Parts":
        count: Int = 1
        start, step = key, 1
        if isinstance(key, slice):
            start, step = 0 if key.start is None else key.start, 1 if key.step is None else key.step
            if not isinstance(step, int) or step < 1:
                raise ProgramError(f"a slice of parts cannot take steps of {step!r}.")
            stop = self.count if key.stop is None else key.stop
            count = ceil_div(maximum(minimum(stop - start, self.count - start), 0), step)
        assert not isinstance(start, slice)
        if isinstance(start, int) and start < 0:
            raise ProgramError(f"parts are numbered from 0, so there is no part {start}.")
        return replace(
            self,
            count=count,
            _index=self._index + start * self._index_step,
            _index_step=self._index_step * step,
            _position=self._position + start * self._position_step,
            _position_step=self._position_step * step,
        )

    def __iter__(self) -> None:
        raise ProgramError("parts cannot be iterated over. Index them in a loop().")

    def share(self, start: int, stop: int, of: int) -> "Parts":
        """Of each part, the stretch from `start / of` to `stop / of`."""
        if not (all(isinstance(n, int) for n in (start, stop, of)) and 0 <= start < stop <= of):
            raise ProgramError(f"there is no share from {start!r} to {stop!r} of {of!r}.")
        first, width = self._share[0], self._share[1] - self._share[0]
        return replace(self, _share=(first + width * start / of, first + width * stop / of))


@dataclass(frozen=True, eq=False)
class Scratch:
    """Slots for data on its way. Each is named together with the parts that it stands for."""

    _store: Store

    def at(self, slot: Int, like: Parts) -> Parts:
        return replace(like, _store=self._store, _slot=slot, _index=0, _index_step=1)

    def every(self, like: Parts) -> Parts:
        """All slots, as terms for `add`."""
        return replace(self.at(0, like), _slot=None)

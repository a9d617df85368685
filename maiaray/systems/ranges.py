"""The parameters that have a plausible range, and values within it."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from maiaray.systems import units
from maiaray.systems.keys import KEYS
from maiaray.systems.settings import exact_text

_DIGITS = 4


@dataclass(frozen=True)
class ParameterRange:
    """Its numbers are as the schema stores them."""

    key: str
    value: int
    least: int
    most: int

    @property
    def share(self) -> float:
        """How far through the range the value lies."""
        return (self.value - self.least) / (self.most - self.least)

    def text_at(self, share: float) -> str:
        """A round value that far through the range, as `--set` takes it."""
        key, exact = KEYS[self.key], round(self.least + share * (self.most - self.least))
        text = units.format_quantity(exact, key.dimension)
        if key.dimension is units.SHARE:
            text = f"{exact / units.PPM_PER_PERCENT:.{_DIGITS}g}%"
        if key.dimension is units.SIZE and exact < 2**20:
            return exact_text(exact, key)
        inside = self.least <= units.parse_quantity(text, key.dimension) <= self.most
        return text if inside else exact_text(exact, key)


def ranges_of(
    parameters: Iterable[tuple[str, str, Sequence[str] | None]],
) -> Iterator[ParameterRange]:
    """From each one's key, text and range. Those that are held fixed are left out."""
    for key, text, ends in parameters:
        if ends:
            value, least, most = (
                units.parse_quantity(each, KEYS[key].dimension) for each in (text, *ends)
            )
            if least < most:
                yield ParameterRange(key, value, least, most)

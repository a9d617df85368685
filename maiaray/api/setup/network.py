"""What the network commands share: their chips, their sizes, and a system without a launch cost."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from numbers import Integral

import numpy as np
from numpy.typing import NDArray

from maiaray.api.options.conversions import chips_in, require_quantity
from maiaray.api.options.shared import Chips, CommonOptions
from maiaray.emulator.runtime.messages import HostWrite
from maiaray.errors import InputError
from maiaray.numerics.formats import Array, Format
from maiaray.systems import System, load_system
from maiaray.systems.units import PS_PER_S, SIZE, format_bytes
from maiaray.systems.wiring import Wiring

INPUT, OUTPUT = "input", "output"

_MOST_VALUE_BYTES = 4 << 30
_BARE_PREFIX = re.compile(r"(?<=[\d ])([KMG])\s*$")
"""Binary, as nccl-tests has them."""


def system_without_launch(options: CommonOptions) -> System:
    """As in a model's step or in nccl-tests, the program is already running."""
    running = load_system(options["system"], {"control.launch": 0})
    return load_system(running, options["overrides"], options["profile"])


def choose_chips(chips: Chips, system: System) -> tuple[int, ...]:
    """A count, or numbers such as `0-3,48`."""
    wiring = Wiring(system)
    chosen: int | Iterable[int]
    if not isinstance(chips, str):
        chosen = chips
    elif chips.strip().isdecimal() and len(chips) < 20:
        chosen = int(chips.strip())
    else:
        chosen = chips_in(chips, "a count, or numbers such as 0-3,48")
    try:
        return wiring.choose(chosen)
    except InputError as error:
        raise InputError(f"--chips: {error}") from None


def size_bytes_of(size: int | str) -> int:
    if isinstance(size, Integral) and int(size) >= 0:
        return int(size)
    return require_quantity("--size", _BARE_PREFIX.sub(r"\1iB", str(size)), SIZE)


def require_room_for_values(total_bytes: int) -> None:
    if total_bytes > _MOST_VALUE_BYTES:
        raise InputError(
            f"With --values, the chips may hold {format_bytes(_MOST_VALUE_BYTES)} of data "
            f"in all, not {format_bytes(total_bytes)}. The times are the same without."
        )


@dataclass(frozen=True)
class RandomInput:
    """Whole numbers whose sums are exact in any order. Each chip's process draws its own."""

    seed: int
    count: int
    dtype: Format
    terms: int = 1

    def values(self, rank: int) -> Array:
        random = np.random.default_rng([self.seed, rank])
        most = 1000 * self.terms if self.dtype.element_bits > 16 else 100
        if self.terms <= most:
            return random.integers(0, most // self.terms + 1, self.count, np.int32)
        takes_part = (np.arange(self.count) + rank) % self.terms < most
        return np.where(takes_part, random.integers(0, 2, self.count, np.int32), 0)

    def __call__(self, rank: int) -> Iterator[HostWrite]:
        yield HostWrite(INPUT, 0, np.asarray(self.dtype.encode(self.values(rank))))


def time_percentiles_s(times_ps: NDArray[np.int64]) -> dict[str, float]:
    times_s, ranked = times_ps / PS_PER_S, {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}
    percentiles = {name: float(np.percentile(times_s, rank)) for name, rank in ranked.items()}
    return {"mean": float(times_s.mean())} | percentiles

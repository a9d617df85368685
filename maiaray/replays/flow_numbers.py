"""The numbers of a flow. What cannot be read raises `ValueError` with the cause."""

from functools import partial

from maiaray.errors import quote
from maiaray.inputs.numbers import COUNTS, parse_number, time_units
from maiaray.inputs.table import Units
from maiaray.replays.workload import LATEST_PS, MOST_BYTES, MOST_RANKS
from maiaray.systems.units import PS_PER_S, SIZE

BYTES = {unit: int(scale) for unit, scale in SIZE.scales.items()}
UNITS_PS = time_units(PS_PER_S)


def count(text: str, units: Units = COUNTS, unit: str = "", most: int = 1 << 62) -> int:
    try:
        if (value := parse_number(text, units, unit, None if "," in text else ".")) > most:
            raise ValueError(f"is above the limit of {most:,}.")
    except ValueError as cause:
        raise ValueError(f"{quote(text)} {cause}") from None
    return value


rank = partial(count, most=MOST_RANKS - 1)
size_bytes = partial(count, units=BYTES, most=MOST_BYTES)
time_ps = partial(count, units=UNITS_PS, most=LATEST_PS)

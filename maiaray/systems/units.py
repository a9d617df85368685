"""Quantities with units: exact parsing into integers, and formatting for messages."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from decimal import Context, Decimal
from fractions import Fraction

from maiaray.errors import InputError, quote

PS_PER_S = 10**12
FJ_PER_J = 10**15
PPM = 10**6
PPM_PER_PERCENT = 10**4

_DECIMAL = {"": 1, "k": 10**3, "M": 10**6, "G": 10**9, "T": 10**12, "P": 10**15}
_BINARY = {"Ki": 2**10, "Mi": 2**20, "Gi": 2**30, "Ti": 2**40, "Pi": 2**50}
_PREFIXES = {**_DECIMAL, "K": 10**3, **_BINARY}
_TIMES_PS = {"ps": 1, "ns": 10**3, "us": 10**6, "ms": 10**9, "s": PS_PER_S}
_ENERGIES_FJ = {"fJ": 1, "pJ": 10**3, "nJ": 10**6, "uJ": 10**9, "mJ": 10**12, "J": FJ_PER_J}

# Digits are bounded so that `1e999999999` is refused instead of computed. Commas are refused
# because `1,935` is a thousand times larger in some countries than in others.
_QUANTITY = re.compile(
    r"(?P<number>[+-]?(?:[0-9](?:_?[0-9]){0,39}(?:\.[0-9]{0,40})?|\.[0-9]{1,40})"
    r"(?:[eE][+-]?[0-9]{1,2})?) ?(?P<unit>(?:[^\W\d_]|%)(?:[^\W\d_]|[ /])*)?"
)
_NOUN = re.compile(r"(?!dozen|hundred|thousand|[mb]illion)[a-z]{3,}", re.IGNORECASE)
_ROUNDING_TOLERANCE = Fraction(1, 1000)


@dataclass(frozen=True, eq=False)
class Dimension:
    """A kind of quantity, stored as a whole number of `stored_unit`."""

    description: str
    example: str
    stored_unit: str
    scales: Mapping[str, Fraction | int] = field(repr=False)
    """Stored units in each written one. Holds "" where a bare number is unambiguous."""
    rounds: bool = True


def _prefixed(unit: str, scale: Fraction | int = 1) -> dict[str, Fraction | int]:
    return {prefix + unit: factor * scale for prefix, factor in _PREFIXES.items()}


_BIT = Fraction(1, 8)

SIZE = Dimension("a size", "64 MiB", "B", {"": 1, "byte": 1, "bytes": 1, **_prefixed("B")})
BYTES_PER_UNIT = {unit: int(scale) for unit, scale in SIZE.scales.items()}
RATE = Dimension(
    "a rate",
    "7 TB/s",
    "B/s",
    {
        "": 1,
        **_prefixed("B/s"),
        **_prefixed("Bps"),
        **_prefixed("b/s", _BIT),
        **_prefixed("bps", _BIT),
        **_prefixed("bit/s", _BIT),
    },
)
CYCLE_RATE = Dimension(
    "a size per cycle", "512 B/cycle", "B/cycle", {"bytes/cycle": 1, **_prefixed("B/cycle")}
)
TIME = Dimension(
    "a time",
    "250 ns",
    "ps",
    {**_TIMES_PS, "\u00b5s": 10**6, "\u03bcs": 10**6, "min": 60 * PS_PER_S, "h": 3600 * PS_PER_S},
)
FREQUENCY = Dimension(
    "a frequency", "2 GHz", "Hz", {"": 1, **{f"{p}Hz": scale for p, scale in _DECIMAL.items()}}
)
CYCLES = Dimension(
    "a number of cycles", "32 cycles", "cycles", {"": 1, "cycle": 1, "cycles": 1}, rounds=False
)
SHARE = Dimension("a percentage", "88%", "ppm", {"%": PPM_PER_PERCENT})
COUNT = Dimension("a count", "4", "", {"": 1}, rounds=False)
WHOLE_PERCENT = Dimension("a whole percentage", "50", "%", {"": 1, "%": 1}, rounds=False)
ENERGY = Dimension("an energy", "20 pJ", "fJ", _ENERGIES_FJ)
BYTE_ENERGY = Dimension(
    "an energy per byte",
    "32 pJ/B",
    "fJ/B",
    {
        unit + per: scale * per_byte
        for unit, scale in _ENERGIES_FJ.items()
        for per, per_byte in {"": 1, "/byte": 1, "/B": 1, "/bit": 8, "/b": 8}.items()
    },
)
POWER = Dimension("a power", "750 W", "W", {"": 1, "W": 1, "kW": 10**3, "MW": 10**6})

_DIMENSIONS = (SIZE, RATE, CYCLE_RATE, TIME, FREQUENCY, CYCLES, SHARE, ENERGY, BYTE_ENERGY, POWER)


def parse_quantity(text: str, dimension: Dimension) -> int:
    """Read `text` as a whole number of the dimension's stored unit, or raise `InputError`.

    No float is involved. A fraction of the stored unit, as in `2.7 GiB`, is rounded if that
    changes the value by at most 0.1%; counts and cycles must be whole.
    """
    number, unit = split_quantity(text, dimension)
    if number < 0:
        raise InputError(f"{quote(text)} is negative.")
    if number == 0 and not unit:
        return 0
    exact = number * _scale(text, unit, dimension)
    whole = round(exact)
    if abs(whole - exact) > (exact * _ROUNDING_TOLERANCE if dimension.rounds else 0):
        of_what = f" of {dimension.stored_unit}" if dimension.stored_unit else ""
        raise InputError(f"{quote(text)} is not a whole number{of_what}.")
    return whole


def split_quantity(text: str, dimension: Dimension) -> tuple[Fraction, str]:
    """Return the number and the unit as written. `dimension` only words the error."""
    match = _QUANTITY.fullmatch(" ".join(text.split()))
    if match is None:
        hint = " Use a decimal point and no commas." if "," in text else ""
        raise InputError(f"cannot read {quote(text)}; {_expected(dimension)}.{hint}")
    return Fraction(Decimal(match["number"])), re.sub(" ?/ ?", "/", match["unit"] or "")


def _scale(text: str, unit: str, dimension: Dimension) -> Fraction | int:
    if unit in dimension.scales:
        return dimension.scales[unit]
    if not unit:
        raise InputError(f"{quote(text)} has no unit; {_expected(dimension)}.")
    for other in _DIMENSIONS:
        if unit in other.scales:
            raise InputError(f"{quote(text)} is {other.description}; {_expected(dimension)}.")
    if dimension is COUNT and _NOUN.fullmatch(unit):
        return 1
    # Case is never guessed: it is all that tells bits from bytes.
    meant = unit.lower(), f"{unit.lower()}b"
    alike = {scale: known for known, scale in dimension.scales.items() if known.lower() in meant}
    hint = f" Did you mean {' or '.join(alike.values())}?" if alike else ""
    raise InputError(f"unknown unit in {quote(text)}; {_expected(dimension)}.{hint}")


def _expected(dimension: Dimension) -> str:
    return f"expected {dimension.description}, such as `{dimension.example}`"


def format_bytes(size_bytes: int) -> str:
    """`216 GB` or `3 MiB`: binary for a whole number of such units, unless decimal is round."""
    if size_bytes % 1000 or _significant(size_bytes) != size_bytes:
        for prefix, scale in _BINARY.items():
            if size_bytes % scale == 0 and abs(size_bytes) < scale * 1024:
                return f"{size_bytes // scale} {prefix}B"
    return _format_decimal(size_bytes, "B")


def decimal_bytes(size_bytes: float) -> str:
    """Never in GiB, so that sizes side by side add up."""
    return _format_decimal(size_bytes, "B")


def format_seconds(time_s: float) -> str:
    return format_time(round(time_s * PS_PER_S))


def format_time(time_ps: int) -> str:
    """`12.4 us`, to four significant digits."""
    return _format_scaled(time_ps, _TIMES_PS) if time_ps else "0 s"


def format_rate(bytes_per_s: float) -> str:
    """`7 TB/s`, to four significant digits."""
    return _format_decimal(bytes_per_s, "B/s")


def format_quantity(value: int, dimension: Dimension) -> str:
    """Show a stored value in a unit that `parse_quantity` reads."""
    if dimension is SIZE:
        return format_bytes(value)
    if dimension is TIME:
        return format_time(value)
    if dimension is SHARE:
        return f"{value / PPM_PER_PERCENT:g}%"
    if dimension in (ENERGY, BYTE_ENERGY):
        return _format_scaled(value, _ENERGIES_FJ) + dimension.stored_unit.removeprefix("fJ")
    if dimension is WHOLE_PERCENT:
        return f"{value}%"
    if dimension in (RATE, FREQUENCY):
        return _format_decimal(value, dimension.stored_unit)
    return f"{value} {dimension.stored_unit}".rstrip()


def _significant(value: float) -> Decimal:
    # Through text, because Decimal refuses NumPy's integers.
    return Context(prec=4).create_decimal(str(value))


def _format_decimal(value: float, unit: str) -> str:
    return _format_scaled(value, {prefix + unit: scale for prefix, scale in _DECIMAL.items()})


def _format_scaled(value: float, ascending_scales: Mapping[str, int]) -> str:
    # Rounding comes first, so that 999.99 MB is shown as 1 GB.
    rounded = _significant(value)
    fitting = [unit for unit, scale in ascending_scales.items() if scale <= abs(rounded)]
    unit = fitting[-1] if fitting else next(iter(ascending_scales))
    return f"{(rounded / ascending_scales[unit]).normalize():f} {unit}"

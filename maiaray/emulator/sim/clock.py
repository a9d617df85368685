"""Time is integer picoseconds."""

from maiaray.systems.units import PS_PER_S

_PS_PER_S = PS_PER_S  # the same as a C integer

_DIRECT_LIMIT = 9_000_000


def duration_ps(amount: int, per_second: int) -> int:
    """How long `amount` takes at a rate, rounded up.

    `amount * 10**12` leaves 64 bits at about 9 million, so larger amounts use long division,
    which holds for rates up to 9e14.
    """
    if amount < _DIRECT_LIMIT:
        return (amount * _PS_PER_S + per_second - 1) // per_second
    whole = amount // per_second
    rest = amount % per_second
    for _ in range(3):
        rest *= 10_000
        whole = whole * 10_000 + rest // per_second
        rest %= per_second
    return whole + (1 if rest else 0)

"""How much the checks will hold in memory. Past any of these a run is refused, not half checked."""

from maiaray.errors import InputError

MOST = {
    "instructions": 2_000_000,
    "uses of operands": 8_000_000,
    "distinct operands": 1_000_000,
    "pairs of a wait and a queue that signals it": 20_000_000,
    "entries of vector clocks": 100_000_000,
}


def require_checkable(count: int, what: str) -> None:
    if count > MOST[what]:
        raise InputError(
            f"This run is too large to check: it has more than {MOST[what]:,} {what}. "
            "Check the kernel at a smaller size, and run this one with --no-checks (checks=False)."
        )

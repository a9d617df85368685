"""Which process each chip runs in."""

from collections.abc import Sequence
from dataclasses import dataclass

import psutil

from maiaray.errors import InputError
from maiaray.systems.wiring import Wiring

_ACTOR_BYTES = 200_000_000
"""What an actor takes before it holds any tensor, with room to spare."""


@dataclass(frozen=True)
class Actor:
    pid: int
    node: str
    chips: tuple[int, ...]


def count_actors(choice: int | str, chips: int, values: bool) -> int:
    """How many actors `--actors` asks for; 0 means the calling process."""
    text = str(choice).strip().lower()
    if text == "auto":
        affordable = psutil.virtual_memory().available // 2 // _ACTOR_BYTES
        return min(chips, int(affordable)) if values else 0
    if text in ("per-chip", "none"):
        return chips if text == "per-chip" else 0
    if text.isdecimal() and len(text) < 10 and int(text) > 0:
        return min(int(text), chips)
    raise InputError(f"--actors takes auto, per-chip, none or a number from 1, not {choice!r}.")


def assign_owners(chips: Sequence[int], actors: int, wiring: Wiring) -> tuple[int, ...]:
    """Each rank's partition: runs of whole racks or else trays, if there are enough of those."""
    actors = max(actors, 1)
    for size in (wiring.rack_chips, wiring.tray_chips, 1):
        groups = sorted({chip // size for chip in chips})
        if len(groups) >= actors:
            break
    owners = {group: place * actors // len(groups) for place, group in enumerate(groups)}
    return tuple(owners[chip // size] for chip in chips)

"""The struct in a switch's queue."""

from typing import TypeAlias

from maiaray.emulator.sim.pointers import Address, Pointer

class PriorityLane(Pointer):
    """One priority of a switch's queue."""

    oldest: Address
    newest: Address
    queued_bytes: int
    held_bytes: int
    """Bytes that came in by this queue's port and are still in the switch."""

LaneFields: TypeAlias = PriorityLane

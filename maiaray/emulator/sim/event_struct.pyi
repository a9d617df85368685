"""An event, and the comparison that orders events."""

from typing import TypeAlias

from maiaray.emulator.sim.pointers import Address, Pointer

class Event(Pointer):
    time_ps: int
    order: int
    handler: Address
    argument: int

EventFields: TypeAlias = Event

def earlier(time_ps: int, order: int, other_ps: int, other_order: int) -> bool:
    """Compares without a branch, since the CPU could not predict one."""

def precedes(event: Event, other: Event) -> bool: ...
def fill(event: Event, time_ps: int, order: int, handler: Address, argument: int) -> None: ...
def sort(events: Event, count: int) -> None: ...

from maiaray.emulator.sim.pointers import Address, Pointer

class Lane(Pointer):
    """One priority of a switch's queue."""

    oldest: Address
    newest: Address
    queued_bytes: int
    held_bytes: int
    """Of what came in by the queue's port."""

"""Control processors, which walk their stream ahead of the engines, and the queues they fill."""

from maiaray.chip import rows
from maiaray.chip.places import clock_hz_at
from maiaray.chip.registers import Registers
from maiaray.chip.rows import Row, Slot
from maiaray.sim.bandwidth import Route
from maiaray.sim.clock import duration_ps
from maiaray.systems.schema import System

_LOOP, _END, _SET = rows.LOOP, rows.END, rows.SET


class ControlProcessor:
    def __init__(
        self, place: int, stream: list[Row], registers: Registers, queues: int, system: System
    ) -> None:
        self.place = place
        self.clock_hz = clock_hz_at(place, system)
        self.issue_ps = duration_ps(system.control.issue_cycles, self.clock_hz)
        self.signal_ps = [
            duration_ps(system.control.local_signal_cycles, self.clock_hz),
            duration_ps(system.control.remote_signal_cycles, self.clock_hz),
        ]
        """To its own semaphores, and over the control network, which carries no data."""
        self.stream = stream
        self.registers = registers
        self.first_queue = queues
        self.restart(0)

    def restart(self, time_ps: int) -> None:
        self.position = 0
        self.time_ps = time_ps
        self.decoded = 0
        self.issued = 0
        """Those of the decoded instructions that had anything to do."""
        self.stalled_on = -1
        """The queue that is full, or that holds the instruction it halted for."""
        self.halted = False
        self.resumed_by = -1
        """The instruction whose end it last had to wait for."""
        self.registers.clear()

    def copy_from(self, other: "ControlProcessor") -> None:
        self.position = other.position
        self.time_ps = other.time_ps
        self.stalled_on = other.stalled_on
        self.halted = other.halted
        self.registers.copy_from(other.registers)

    def upcoming(self) -> Row | None:
        """Run loops and register writes up to the next instruction for a queue."""
        registers = self.registers
        while self.position < len(self.stream):
            row = self.stream[self.position]
            if row.action < _LOOP:
                return row
            register = registers.value(row.register)
            after = self.position + 1
            if row.action == _SET:
                registers.write(register, registers.value(row.work))
            elif row.action == _END:
                index = registers.read(register) + 1
                if index < registers.read(register + 1):
                    registers.write(register, index)
                    after = row.jump
            else:
                count = registers.value(row.work)
                if count > 0:
                    registers.write(register + 1, count)
                    registers.write(register, 0)
                else:
                    after = row.jump
            self.position = after
        return None


class EngineQueue:
    """Instructions start in order and retire in order; moves and messages overlap in between."""

    def __init__(self, index: int, processor: ControlProcessor, lane: int) -> None:
        self.index = index
        self.processor = processor
        self.lane = lane
        self.route: Route | None = None
        self.route_source = -1
        self.route_target = -1
        self.restart()

    def restart(self) -> None:
        self.oldest: Slot | None = None
        self.unstarted: Slot | None = None
        self.newest: Slot | None = None
        self.uncopied: Slot | None = None
        """In a lookahead: the real chip's slot that follows `unstarted`, if it has no copy yet."""
        self.length = 0
        self.busy = False
        self.free_ps = 0
        self.parked = False
        """Its next instruction awaits a semaphore, its own issue or `free_ps`."""
        self.next_waiter = -1
        self.last_retired = -1

    def append(self, slot: Slot) -> None:
        slot.later = None
        slot.queue = self.index
        if self.newest is None:
            self.oldest = slot
        else:
            self.newest.later = slot
        self.newest = slot
        self.length += 1

    def remove_oldest(self, slot: Slot) -> None:
        self.oldest = slot.later
        if self.oldest is None:
            self.newest = None
        self.length -= 1

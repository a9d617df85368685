"""An instruction in the two forms that the hot loop handles: before issue, and after."""

from typing import Any

from maiaray.sim.bandwidth import Route

PASS, COMPUTE, MOVE, SEND, RECEIVE, LOAD, LOOP, END, SET = range(9)
"""What the sequencer does with a row."""


class Row:
    """One instruction of a control processor's stream. A * marks an expression reference."""

    def __init__(self, index: int, action: int) -> None:
        self.index = index
        self.action = action
        self.queue = 0
        self.halts = False
        """The control processor issues nothing more until this is done."""
        self.reads_hbm = False
        self.writes_hbm = False
        self.priority = 0
        self.on_tensor_unit = False
        self.drains = False
        """It may read what an earlier move of its queue writes, so it cannot overlap one."""
        self.active = -1  # *
        self.valid = -1  # *
        self.work = -1  # * cycles or bytes
        self.local_bytes = -1  # *
        self.effort = -1  # *
        self.meter = 0
        self.source_place = -1  # *
        self.target_place = -1  # *
        self.peer = -1  # *
        self.path = -1  # *
        self.operation = -1  # *
        self.waits = 0
        self.wait_semaphore = [0, 0]  # *
        self.wait_threshold = [0, 0]  # *
        self.wait_decrement = [0, 0]  # *
        self.wait_contested = [0, 0]
        self.signals = 0
        self.signal_semaphore = [0, 0]  # *
        self.signal_increment = [0, 0]  # *
        self.signal_remote = [0, 0]
        self.register = -1  # *
        self.jump = 0
        self.numbers: list[int] = []  # * what the datapath needs
        self.accesses: list[int] = []  # * what the trace holds of each operand
        self.indexed: list[int] = []  # * the same of the table of a gather or scatter
        self.control_only = False
        """Every operand is a control buffer, so it has values even in a timing-only run."""


class Slot:
    """An issued instruction. Slots are reused, and `index` names one in events."""

    def __init__(self, index: int, row: Row) -> None:
        self.index = index
        self.row = row
        self.later: Slot | None = None
        self.queue = 0
        self.identity = 0
        self.active = False
        self.work = 0
        self.peer = 0
        self.path = 0
        self.operation = 0
        self.wait_semaphore = [0, 0]
        self.wait_threshold = [0, 0]
        self.wait_decrement = [0, 0]
        self.signal_semaphore = [0, 0]
        self.signal_increment = [0, 0]
        self.signal_due_ps = [-1, -1]
        self.issued_ps = 0
        self.start_ps = 0
        self.due_ps = 0
        """No later than its end."""
        self.done = False
        self.released_by = self.resumed_by = -1
        self.outer_ps = 0
        """For which HBM or the host link was the slowest part of its route."""
        self.unmoved_bytes = 0
        self.unmoved_local_bytes = 0
        self.route: Route | None = None
        self.indexed: list[int] | None = None
        self.values: Any = None

    def copy_timing(self, other: "Slot") -> None:
        self.row = other.row
        self.queue = other.queue
        self.active = other.active
        self.work = other.work
        self.route = other.route
        self.issued_ps = other.issued_ps
        self.due_ps = other.due_ps
        self.done = other.done
        for each in range(2):
            self.wait_semaphore[each] = other.wait_semaphore[each]
            self.wait_threshold[each] = other.wait_threshold[each]
            self.wait_decrement[each] = other.wait_decrement[each]
            self.signal_semaphore[each] = other.signal_semaphore[each]
            self.signal_increment[each] = other.signal_increment[each]

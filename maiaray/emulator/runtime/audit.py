"""Enforces work_limits.py during a launch, as loaded and computed loop counts become known.

A control processor has credit for some loop iterations, and is audited when that has run out. Each
audit gives more than the last, so they are few. A program whose upper bounds are within the limits
is never audited.
"""

import math
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from maiaray.emulator.chip.executable import ENDLESS_CREDIT, Executable, Position
from maiaray.emulator.chip.memory import Memory
from maiaray.emulator.fabric.plan import FabricPlan
from maiaray.emulator.isa.expr import high, linear_form, low, variable, variables
from maiaray.emulator.isa.levels import FIRST_FREE_REGISTER, RANK_REGISTER, Level
from maiaray.emulator.isa.program import Instruction, Opcode, Program
from maiaray.emulator.runtime.work_limits import (
    Effort,
    Known,
    greatest_of,
    lower_bound,
    narrowed,
    require_within_limits,
    total_of,
    upper_bound,
)

_FIRST_CREDIT, _MOST_CREDIT, _GROWTH = 1 << 12, 1 << 24, 8
_INT32_BYTES = 4


class Auditor:
    """Audits the chips of one partition."""

    def __init__(self, plan: FabricPlan, memories: Mapping[int, Memory]) -> None:
        self._plan, self._memories = plan, memories
        self.begin({})

    def begin(self, followers: Mapping[int, int]) -> None:
        """Reset for a new launch, in which some chips are emulated for that many others too."""
        self._followers = followers
        self.total = Effort()
        self._efforts: dict[tuple[int, int], Effort] = {}
        self._credits: dict[tuple[int, int], int] = {}
        self._cleared: dict[int, bool] = {}
        """By chip."""

    def watch(self, executable: Executable) -> None:
        most = upper_bound(executable.program, self._plan).times(len(self._plan.chips))
        if not most.is_feasible:
            executable.credits = [_FIRST_CREDIT] * len(Level)
            if not Effort(packets=most.packets).is_feasible:
                # One loop iteration may be millions of packets.
                executable.credits[Level.DEVICE] = 0
            executable.audit = partial(self._audit, executable)

    def _audit(self, executable: Executable, position: Position) -> int:
        program, level = executable.program, executable.places[position.processor].level
        key, memory = (position.chip, position.processor), self._memories[position.chip]
        if position.chip not in self._cleared:
            self._cleared[position.chip] = self._is_cleared_by_inputs(program, position, memory)
        if self._cleared[position.chip]:
            return ENDLESS_CREDIT
        sure = _SureWork(program, level, position, memory, self._plan)
        before, chips = self._efforts.get(key, Effort()), 1 + self._followers.get(position.chip, 0)
        own = self._efforts[key] = greatest_of([before, sure.own()])
        self.total = total_of([self.total, own.times(chips), before.times(-chips)])
        require_within_limits(program.name, self.total, self._plan)
        # A loop that issues nothing would run to its end before the next unit had its audit.
        units = level.units(executable.system.chip)
        if not own.times(units).is_feasible:
            require_within_limits(program.name, sure.shared().times(units), self._plan)
        credit = self._credits.get(key, executable.credits[level])
        self._credits[key] = min(_GROWTH * credit + 1, _MOST_CREDIT)
        return credit

    def _is_cleared_by_inputs(self, program: Program, position: Position, memory: Memory) -> bool:
        """Loose bounds mostly belong to parameters, or to buffers that only the host writes."""
        fixed = (RANK_REGISTER, *(each.register for each in program.parameters))
        given = {register: position.registers[register] for register in fixed}
        written = {each.buffer for row in program.instructions for each in row.outputs}
        most = upper_bound(program, self._plan, given, partial(_peek, program, memory, written))
        return most.times(len(self._plan.chips)).is_feasible


class _SureWork:
    """What one control processor is sure to do, in the whole program or a loop that it is in."""

    def __init__(
        self, program: Program, level: Level, position: Position, memory: Memory, plan: FabricPlan
    ) -> None:
        self._program, self._position, self._memory, self._plan = program, position, memory, plan
        rows = program.instructions
        self._own = [at for at, each in enumerate(rows) if each.queue.level == level]
        self._passed: list[int] = []
        """The loops that it is in, and the loads that it has done in their current iterations."""
        self._ends: dict[int, int] = {}
        nest: list[int] = []
        for at in self._own:
            opcode = rows[at].opcode
            if opcode == Opcode.LOOP:
                nest.append(at)
            elif opcode == Opcode.END:
                self._ends[start := nest.pop()] = at
                if at <= position.instruction:
                    del self._passed[self._passed.index(start) :]
            if opcode in (Opcode.LOOP, Opcode.LOAD) and at <= position.instruction:
                self._passed.append(at)

    def own(self) -> Effort:
        efforts = self._by_loop(range(FIRST_FREE_REGISTER), self._passed)
        if self._position.instruction in self._ends:
            # All of a loop that it has just begun is still to come.
            efforts[-1] = total_of([efforts[-1], Effort(self._position.decoded)])
        return greatest_of([Effort(self._position.decoded), *efforts])

    def shared(self) -> Effort:
        """What every unit of its level is sure to do."""
        rows, passed = self._program.instructions, []
        for at in self._passed:
            row = rows[at]
            operands = [(each.unit, each.offset_bytes) for each in row.inputs]
            if not any(each.level for each in variables((*row.arguments, *operands))):
                if all(self._program.buffers[e.buffer].level == Level.DEVICE for e in row.inputs):
                    passed.append(at)
            elif row.opcode == Opcode.LOOP:
                break
        return greatest_of(self._by_loop([RANK_REGISTER], passed))

    def _by_loop(self, fixed: Sequence[int], passed: Sequence[int]) -> list[Effort]:
        """From the whole program inwards. Each knows the registers that were set outside it."""
        rows, values = self._program.instructions, self._position.registers
        parameters = (each.register for each in self._program.parameters)
        known = {register: values[register] for register in (*fixed, *parameters)}
        set_by = {at: high(rows[at].arguments[0]) for at in passed}
        loops = [(at, self._ends[at]) for at in passed if at in self._ends]
        outermost = loops[0][0] if loops else len(rows)
        efforts = []
        for start, span in [(outermost, (0, len(rows))), *((each[0], each) for each in loops)]:
            known |= {register: values[register] for at, register in set_by.items() if at < start}
            efforts.append(self._in_span(*span, known, passed))
        return efforts

    def _in_span(self, first: int, last: int, known: Known, passed: Sequence[int]) -> Effort:
        rows = self._program.instructions
        # A load waits for every earlier write of its buffer, and every later one waits for it.
        loaded = {rows[at].inputs[0].buffer: at for at in passed if at not in self._ends}
        unsettled = {
            each.buffer
            for at, row in enumerate(rows)
            for each in row.outputs
            if each.buffer not in loaded or min(first, loaded[each.buffer]) <= at <= last
        }
        # Chips' packets are added up, so only their senders count them.
        own = [rows[at] for at in self._own if first <= at <= last]
        own = [e._replace(opcode=Opcode.SYNC) if e.opcode == Opcode.RECEIVE else e for e in own]
        peek = partial(_peek, self._program, self._memory, unsettled)
        return lower_bound(own, self._plan, known, peek=peek)


def _peek(
    program: Program, memory: Memory, unsettled: set[int], load: Instruction, known: Known
) -> Known:
    """A load's value lies between the least and the greatest element that it could read."""
    register, _, least, most = map(high, load.arguments)
    element = load.inputs[0]
    unit, offset = narrowed(element.unit, known), narrowed(element.offset_bytes, known)
    if register in known or element.buffer in unsettled or not isinstance(unit, int):
        return known
    content = memory.content(program.buffers[element.buffer].name, unit)
    table = content[: len(content) // _INT32_BYTES * _INT32_BYTES].view(np.int32)
    step = math.gcd(*linear_form(offset)[1].values()) if low(offset) >= 0 else 0
    first, last = max(low(offset), 0) // _INT32_BYTES, high(offset) // _INT32_BYTES
    chosen = table[first : max(last + 1, 0) : max(step // _INT32_BYTES, 1)]
    # The run reports an index or a value that is out of its range.
    if not len(chosen) or not least <= chosen.min() <= chosen.max() <= most:
        return known
    return {**known, register: variable(register, int(chosen.min()), int(chosen.max()))}

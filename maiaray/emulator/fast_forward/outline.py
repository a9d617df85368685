"""A program's loops and rings, and which registers matter at each of its instructions."""

from bisect import bisect_right
from functools import cache, cached_property
from itertools import chain
from typing import NamedTuple

from maiaray.emulator.chip.executable import Executable
from maiaray.emulator.isa.expr import Expr, Int, high, low, variables
from maiaray.emulator.isa.levels import RANK_REGISTER, Level
from maiaray.emulator.isa.program import EngineKind, Instruction, Opcode, Signal, Wait

_MESSAGES, _LOOP, _END = (Opcode.SEND, Opcode.RECEIVE), Opcode.LOOP, Opcode.END


class Row(NamedTuple):
    number: int
    instruction: Instruction
    loops: tuple[int, ...]
    """The index registers of those around it, from the outermost."""


class Ring(NamedTuple):
    depth: int
    cursor: int
    tickets: int
    """This and the cursor are -1 if the level has none."""
    semaphores: list[int]
    """By a processor's place: the first of those that its tickets are for."""


class Live(NamedTuple):
    """The registers that may still be read, beside those of rings and those that never change."""

    loops: tuple[int, ...]
    loads: list[int]
    slots: list[tuple[int, int]]
    """Each with its ring's place in the level's list."""


class Body(NamedTuple):
    """What one level does in a loop that could differ from turn to turn."""

    timing: list[tuple[Row, Int]]
    """The expressions that decide times, and that read its index or a ring's registers."""
    varied_loads: list[Row]
    """Those whose addresses do."""
    binding: list[Row]
    """Those that write control buffers."""
    operations: list[Row]
    """One for each label, occurrence and nest of loops."""
    waits: list[tuple[Row, Wait]]
    """Those that were not inferred."""
    counts: dict[int, Int]
    loads: dict[int, Instruction]
    """Both by the register that is set."""


class Outline:
    def __init__(self, executable: Executable) -> None:
        self.executable, self.program = executable, executable.program
        self.live, self.body = cache(self._live), cache(self._body)

    def label_of(self, operation: int) -> int:
        return bisect_right(self.program.first_operations, operation) - 1

    @cached_property
    def only_moves(self) -> bool:
        """It sends messages and never multiplies, as a collective on its own does."""
        engines = [each.engine for each in self.executable.queues[Level.TILE]]
        return bool(self.program.sends) and EngineKind.TENSOR not in engines

    @cached_property
    def rows(self) -> list[dict[int, Row]]:
        """By level, and then by number."""
        found: list[dict[int, Row]] = [{} for _ in Level]
        nests: list[tuple[int, ...]] = [() for _ in Level]
        for number, instruction in enumerate(self.program.instructions):
            level, opcode = instruction.queue.level, instruction.opcode
            found[level][number] = Row(number, instruction, nests[level])
            if opcode is _LOOP:
                nests[level] += (high(instruction.arguments[0]),)
            elif opcode is _END:
                nests[level] = nests[level][:-1]
        return found

    @cached_property
    def loops(self) -> dict[int, Row]:
        """Their starts, by index register."""
        starts = (
            row for rows in self.rows for row in rows.values() if row.instruction.opcode is _LOOP
        )
        return {high(row.instruction.arguments[0]): row for row in starts}

    @cached_property
    def finest(self) -> dict[int, Level]:
        """By index register: the finest level that does any work in a loop."""
        nests = (
            {self.rows[level][n].loops for n in self.executable.timing if n in self.rows[level]}
            for level in Level
        )
        return {
            loop: level for level, own in zip(Level, nests, strict=True) for loop in chain(*own)
        }

    @cached_property
    def labels(self) -> list[int]:
        return [each.label for each in self.program.instructions]

    @cached_property
    def peers(self) -> dict[int, Int]:
        """Of the sends and receives, by their numbers."""
        rows = self.rows[Level.DEVICE].values()
        return {n: each.arguments[0] for n, each, _ in rows if each.opcode in _MESSAGES}

    @cached_property
    def by_rank(self) -> list[Expr]:
        """All that decides times or trace rows, other than peers, and reads the chip's rank."""
        values: list[Int] = [*chain(*self.executable.timing.values())]
        values += [row.instruction.arguments[2] for row in self.loops.values()]
        for each in self.program.instructions:
            values += [each.occurrence, *chain(*each.waits), *chain(*each.signals)]
            if each.opcode == Opcode.LOAD:
                values += [each.inputs[0].unit, each.inputs[0].offset_bytes]
        distinct = {id(value): value for value in values if isinstance(value, Expr)}.values()
        return [v for v in distinct if any(n.register == RANK_REGISTER for n in v.variables)]

    @cached_property
    def ring_registers(self) -> frozenset[int]:
        found: set[int] = set()
        for depth, cursor, slots, _, tickets in self.program.rings:
            found.update([cursor, *slots], range(tickets, tickets + depth * (tickets >= 0)))
        return frozenset(found)

    @cached_property
    def rings(self) -> list[list[Ring]]:
        """For each level, those that it keeps track of."""
        layout = self.executable.system.chip
        clusters = [0, *range(layout.clusters)]
        tiles = range(layout.tiles)
        units = (
            [0] * (len(clusters) + len(tiles)),
            clusters + [tile // layout.tiles_per_cluster for tile in tiles],
            [0] * len(clusters) + [*tiles],
        )
        """For each level, by place: the unit of that level that holds it."""
        found: list[list[Ring]] = [[] for _ in Level]
        for own, written in zip(found, self._written, strict=True):
            for depth, cursor, _, group, tickets in self.program.rings:
                if tickets in written:
                    first = self.executable.first_semaphores[group]
                    holders = units[self.program.semaphores[group].level]
                    own.append(Ring(depth, cursor, tickets, [first + depth * n for n in holders]))
                elif cursor in written:
                    own.append(Ring(depth, cursor, -1, []))
        return found

    @cached_property
    def _written(self) -> list[dict[int, Row]]:
        """For each level: by register, the last instruction that sets or loads it."""
        return [
            {
                low(row.instruction.arguments[0]): row
                for row in rows.values()
                if row.instruction.opcode in (Opcode.SET, Opcode.LOAD)
            }
            for rows in self.rows
        ]

    @cached_property
    def _last_reads(self) -> list[dict[int, Row]]:
        """For each level and register. A slot in an address does not decide any time."""
        found: list[dict[int, Row]] = [{} for _ in Level]
        for own, rows in zip(found, self.rows, strict=True):
            for row in rows.values():
                instruction = row.instruction
                read = [each.element for each in instruction.waits]
                read += [each.element for each in instruction.signals]
                read += instruction.arguments * (instruction.opcode == Opcode.SET)
                own.update((each.register, row) for each in variables(tuple(read)))
        return found

    def _live(self, level: int, number: int) -> Live:
        """For a processor that has come to an instruction."""
        loops = self.rows[level][number].loops
        reached = {
            register: row
            for register, row in self._written[level].items()
            if row.number <= number and row.loops == loops[: len(row.loops)]
        }
        places = {ring.cursor: place for place, ring in enumerate(self.rings[level])}
        slots = []
        for ring in self.program.rings:
            for slot in filter(reached.__contains__, ring.slots):
                last, depth = self._last_reads[level].get(slot), len(reached[slot].loops)
                # An inner loop that reads it will come round again.
                if last and (last.number >= number or set(last.loops[depth:]) & set(loops)):
                    slots.append((slot, places[ring.cursor]))
        loads = [n for n, row in reached.items() if row.instruction.opcode == Opcode.LOAD]
        return Live(loops, loads, slots)

    def _body(self, level: int, loop: int) -> Body:
        body, varied = Body([], [], [], [], [], {}, {}), self.ring_registers | {loop}
        operations: dict[object, Row] = {}

        def varies(value: Int) -> bool:
            return any(each.register in varied for each in variables(value))

        for row in (each for each in self.rows[level].values() if loop in each.loops):
            instruction, opcode = row.instruction, row.instruction.opcode
            timing: list[Int] = [*self.executable.timing.get(row.number, ())]
            if opcode == Opcode.LOOP:
                body.counts[high(instruction.arguments[0])] = instruction.arguments[2]
                timing.append(instruction.arguments[2])
            elif opcode == Opcode.LOAD:
                body.loads[high(instruction.arguments[0])] = instruction
                if varies(instruction.inputs[0].offset_bytes) or varies(instruction.inputs[0].unit):
                    body.varied_loads.append(row)
            elif opcode in _MESSAGES:
                timing.append(instruction.arguments[0])
            elif row.number in self.executable.binding:
                body.binding.append(row)
            if instruction.inputs or instruction.outputs or opcode == Opcode.PAUSE:
                # By identity, since == on run-time integers builds an expression.
                operations[instruction.label, id(instruction.occurrence), row.loops] = row
            conditions: tuple[Wait | Signal, ...] = (*instruction.waits, *instruction.signals)
            for each in conditions:
                if not self.program.semaphores[each.semaphores].inferred:
                    amount = each.decrement if isinstance(each, Wait) else each.increment
                    timing += [each.unit, each.element, amount]
                    body.waits.extend([(row, each)] if isinstance(each, Wait) else [])
            body.timing.extend((row, value) for value in timing if varies(value))
        body.operations.extend(operations.values())
        return body

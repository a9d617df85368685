"""From a program's instructions to the rows and steps of its control processors."""

from collections.abc import Iterator, Sequence

import cython

from maiaray.emulator.chip import costs
from maiaray.emulator.chip.datapath import operand_numbers
from maiaray.emulator.chip.microcode import Microcode
from maiaray.emulator.chip.packed_microcode import PackedMicrocode
from maiaray.emulator.chip.places import EVERY_CLUSTER_PLACE, NETWORK_PLACE, operand_place
from maiaray.emulator.isa.expr import Expr, Int, high, minimum, product, same
from maiaray.emulator.isa.levels import Level
from maiaray.emulator.isa.program import (
    MAX_AXES,
    EngineKind,
    Instruction,
    Opcode,
    Operand,
    Program,
    Queue,
    Signal,
    Wait,
)
from maiaray.emulator.trace.words import READS, WRITES
from maiaray.systems.schema import System

if not cython.compiled:
    import maiaray.emulator.chip.microcode_structs as ops
    from maiaray.emulator.chip.microcode_structs import CodeRow

_ACTIONS = {
    **dict.fromkeys((Opcode.SYNC, Opcode.PAUSE), ops.PASS),
    **dict.fromkeys((Opcode.COPY, Opcode.GATHER, Opcode.SCATTER), ops.MOVE),
    **dict.fromkeys((Opcode.CONVOLVE, Opcode.MULTIPLY, Opcode.VECTOR), ops.COMPUTE),
    Opcode.SEND: ops.SEND,
    Opcode.RECEIVE: ops.RECEIVE,
    Opcode.LOAD: ops.LOAD,
}
"""The other opcodes are a control processor's own work."""


class ProgramDecoder:
    def __init__(
        self,
        program: Program,
        system: System,
        first_semaphores: Sequence[int],
        values: bool,
        recorded: bool,
    ) -> None:
        self._program, self._system, self._first_semaphores = program, system, first_semaphores
        self._values, self._recorded = values, recorded
        self.queues: list[list[Queue]] = [[] for _ in Level]
        """Each level's queues, in order of first use."""
        self.timing: dict[int, list[Expr]] = {}
        """By instruction: what its time and counts depend on, beside semaphores and a peer."""
        self.binding: set[int] = set()
        """The instructions that move values even in a timing-only run."""
        self._written: dict[Queue, set[int]] = {}
        self._sole_waiter: dict[int, Queue | None] = {}
        self._own_units = [level.own_unit(system.chip) for level in Level]
        self._numbers: dict[tuple[int, int, int, int], Int] = {}
        for instruction in program.instructions:
            queue = instruction.queue
            for out in instruction.outputs:
                self._written.setdefault(queue, set()).add(out.buffer)
            for wait in instruction.waits:
                alone = self._sole_waiter.get(wait.semaphores, queue) == queue
                self._sole_waiter[wait.semaphores] = (
                    queue if alone and self._is_local(wait, queue) else None
                )

    def microcode(self, level: Level) -> PackedMicrocode:
        own = {
            index: instruction
            for index, instruction in enumerate(self._program.instructions)
            if instruction.queue.level == level
        }
        code, rows = Microcode(self._program.registers, own.values()), 0
        packed = PackedMicrocode(len([each for each in own.values() if each.opcode in _ACTIONS]))
        for index, instruction in own.items():
            code.begin(index)
            if instruction.opcode not in _ACTIONS:
                code.control(instruction)
                continue
            row = packed.rows + rows
            row.index, row.action = index, _ACTIONS[instruction.opcode]
            self._timed = self.timing[index] = []
            # In this order, since each part is read only if the one before lets it be.
            self._conditions(code, row, instruction)
            self._work(code, row, instruction)
            self._ends(code, row, instruction)
            bound = self._values or row.control_only
            row.numbers = code.span(operand_numbers(instruction) if bound else ())
            if self._recorded:
                self._accesses(code, row, instruction)
            code.issue(rows, instruction)
            rows += 1
        code.pack(packed)
        return packed

    def _timing(self, value: Int) -> Int:
        if isinstance(value, Expr):
            self._timed.append(value)
        return value

    def _conditions(self, code: Microcode, row: "CodeRow", instruction: Instruction) -> None:
        queue, waits, signals = instruction.queue, instruction.waits, instruction.signals
        queues = self.queues[queue.level]
        if queue not in queues:
            queues.append(queue)
        row.queue, row.waits, row.signals = queues.index(queue), len(waits), len(signals)
        row.halts = queue.engine == EngineKind.CONTROL
        valid = product([each.holds for each in instruction.requirements])
        row.valid = code.condition(self._timing(valid))
        nothing = code.formula(0)
        for at in range(2):
            row.wait_semaphore[at] = row.wait_threshold[at] = row.wait_decrement[at] = nothing
            row.signal_semaphore[at] = row.signal_increment[at] = nothing
        for at in range(row.waits):
            row.wait_semaphore[at] = code.formula(self._semaphore(waits[at]))
            row.wait_threshold[at] = code.formula(waits[at].threshold)
            row.wait_decrement[at] = code.formula(waits[at].decrement)
            row.wait_contested[at] = self._sole_waiter[waits[at].semaphores] is None
        for at in range(row.signals):
            row.signal_semaphore[at] = code.formula(self._semaphore(signals[at]))
            row.signal_increment[at] = code.formula(signals[at].increment)
            row.signal_remote[at] = not self._is_local(signals[at], queue)
        first_operation = self._program.first_operations[instruction.label]
        row.operation = code.formula(first_operation + instruction.occurrence)
        row.peer = code.formula(instruction.arguments[0] if _is_message(row) else 0)

    def _work(self, code: Microcode, row: "CodeRow", instruction: Instruction) -> None:
        inputs, queue, buffers = instruction.inputs, instruction.queue, self._program.buffers
        operands = (*inputs, *instruction.outputs)
        active: Int = 1 if operands or instruction.opcode == Opcode.PAUSE else 0
        if not _is_message(row):
            for length in dict.fromkeys([length for each in operands for length in each.shape]):
                active = minimum(active, length)
            row.control_only = {buffers[each.buffer].control for each in operands} == {True}
        if row.control_only and row.action != ops.LOAD:
            self.binding.add(row.index)
        cost = costs.cost(instruction, self._program, self._system)
        row.active = code.condition(self._timing(active))
        row.work = code.formula(self._timing(cost.work))
        row.local_bytes = code.formula(self._timing(cost.local_bytes))
        row.effort, row.meter = code.formula(self._timing(cost.effort)), cost.meter
        path = instruction.arguments[1] if row.action == ops.SEND else 0
        row.path = code.formula(self._timing(path))
        row.on_tensor_unit = queue.engine == EngineKind.TENSOR
        row.drains = not self._written.get(queue, set()).isdisjoint(
            [each.buffer for each in inputs]
        )
        if row.action == ops.LOAD:
            row.loaded_register = high(instruction.arguments[0])

    def _ends(self, code: Microcode, row: "CodeRow", instruction: Instruction) -> None:
        places: list[Int] = [NETWORK_PLACE, NETWORK_PLACE]
        in_hbm, moves = [False, False], ops.MOVE <= row.action <= ops.RECEIVE
        for side, operands in enumerate((instruction.inputs, instruction.outputs)):
            if operands and moves:
                buffer = self._program.buffers[operands[0].buffer]
                places[side] = operand_place(operands[0], buffer, self._system)
                in_hbm[side] = buffer.level == Level.DEVICE and not buffer.host
        if len(instruction.outputs) > 1:
            places[1] = EVERY_CLUSTER_PLACE
        row.source_place = code.formula(self._timing(places[0]))
        row.target_place = code.formula(self._timing(places[1]))
        row.reads_hbm, row.writes_hbm = in_hbm
        row.priority = instruction.priority * moves

    def _accesses(self, code: Microcode, row: "CodeRow", instruction: Instruction) -> None:
        accumulates: Int = 0
        if instruction.opcode in (Opcode.MULTIPLY, Opcode.CONVOLVE):
            accumulates = instruction.arguments[0] != 0
        accesses = [_access(each, READS) for each in instruction.inputs]
        accesses += [_access(each, WRITES + READS * accumulates) for each in instruction.outputs]
        table: Iterator[Int] = iter(())
        if instruction.opcode in (Opcode.GATHER, Opcode.SCATTER):
            table = accesses.pop(0 if instruction.opcode == Opcode.GATHER else len(accesses) - 1)
        row.accesses = code.span([word for access in accesses for word in access])
        row.indexed = code.span(table)

    def _semaphore(self, condition: Wait | Signal) -> Int:
        chip = condition.chip if isinstance(condition, Signal) else -1
        # By identity, since == on run-time integers builds an expression.
        key = condition.semaphores, id(condition.unit), id(condition.element), id(chip)
        if key not in self._numbers:
            firsts, group = self._first_semaphores, condition.semaphores
            first = firsts[group] + (chip + 1) * firsts[len(firsts) - 1]
            own = (
                condition.unit * self._program.semaphores[group].count_per_unit + condition.element
            )
            self._numbers[key] = first + own
        return self._numbers[key]

    def _is_local(self, condition: Wait | Signal, queue: Queue) -> bool:
        if isinstance(condition, Signal) and condition.leaves_chip:
            return False
        level = self._program.semaphores[condition.semaphores].level
        return level == queue.level and same(condition.unit, self._own_units[level])


def _is_message(row: "CodeRow") -> bool:
    return ops.SEND <= row.action <= ops.RECEIVE


def _access(operand: Operand, mode: Int) -> Iterator[Int]:
    yield from (operand.buffer, mode, operand.unit, operand.offset_bytes)
    yield operand.format.group_bytes
    axes = [*zip(operand.stored_shape, operand.strides_bytes, strict=True), *[(1, 0)] * MAX_AXES]
    for axis in axes[:MAX_AXES]:
        yield from axis

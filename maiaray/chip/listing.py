"""A program decoded for one system. Chips that run the same program share its listing."""

from array import array
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from itertools import accumulate

from maiaray.chip import costs, rows
from maiaray.chip.control import ControlProcessor
from maiaray.chip.datapath import operand_numbers
from maiaray.chip.idle import working_units
from maiaray.chip.places import EVERY_CLUSTER_PLACE, NETWORK_PLACE, operand_place, place_of, unit_at
from maiaray.chip.rows import Row
from maiaray.errors import ProgramError
from maiaray.isa.expr import Int, evaluate, high, minimum, product, same
from maiaray.isa.program import (
    CLUSTER_REGISTER,
    MAX_AXES,
    RANK_REGISTER,
    TILE_REGISTER,
    Engine,
    Instruction,
    Level,
    Opcode,
    Operand,
    Program,
    Queue,
    Signal,
    SourceLine,
    Wait,
)
from maiaray.isa.table import ExpressionTable
from maiaray.isa.verify import verify
from maiaray.systems.schema import System
from maiaray.trace.words import READS, WRITES

_ACTIONS = {
    Opcode.SYNC: rows.PASS,
    Opcode.PAUSE: rows.PASS,
    Opcode.COPY: rows.MOVE,
    Opcode.GATHER: rows.MOVE,
    Opcode.SCATTER: rows.MOVE,
    Opcode.CONVOLVE: rows.COMPUTE,
    Opcode.MULTIPLY: rows.COMPUTE,
    Opcode.VECTOR: rows.COMPUTE,
    Opcode.SEND: rows.SEND,
    Opcode.RECEIVE: rows.RECEIVE,
    Opcode.LOAD: rows.LOAD,
    Opcode.LOOP: rows.LOOP,
    Opcode.END: rows.END,
    Opcode.SET: rows.SET,
}


class Listing:
    def __init__(self, program: Program, system: System, values: bool, recorded: bool) -> None:
        """Operands are decoded only as far as `values`, or a record of instructions, needs them."""
        verify(program, system)
        self.program = program
        self.system = system
        self.prioritised = any(each.priority for each in program.instructions)
        self._number_semaphores()
        self.operations = program.first_operations[-1]
        self._survey()
        self.streams: list[list[Row]] = [[] for _ in Level]
        self.queues: list[list[Queue]] = [[] for _ in Level]
        self._open_loops: list[list[int]] = [[] for _ in Level]
        # One for each level, since every control processor keeps a result for each row.
        expressions = [ExpressionTable(program.registers) for _ in Level]
        decoded = []
        for index, instruction in enumerate(program.instructions):
            self._expressions = expressions[instruction.queue.level]
            decoded.append(self._decode(index, instruction))
            self.streams[instruction.queue.level].append(decoded[-1])
        # Afterwards, so that the rows which every run needs lie close together.
        for row, instruction in zip(decoded, program.instructions, strict=True):
            self._expressions = expressions[instruction.queue.level]
            if row.action < rows.LOOP and (values or row.control_only):
                row.numbers = list(map(self._reference, operand_numbers(instruction)))
            if row.action < rows.LOOP and recorded:
                self._decode_accesses(row, instruction)
        self.tables = [each.words() for each in expressions]
        self.places = [
            (high(place_of(level, unit, system.chip)), level)
            for level in Level
            for unit in working_units(program, level, system.chip)
        ]

    def first_registers(
        self, place: int, rank: int, arguments: Mapping[str, int]
    ) -> Iterator[tuple[int, int]]:
        level, unit = unit_at(place, self.system.chip)
        per_cluster = self.system.chip.tiles_per_cluster if level == Level.TILE else 1
        yield RANK_REGISTER, rank
        yield CLUSTER_REGISTER, unit // per_cluster
        yield TILE_REGISTER, unit % per_cluster
        for parameter in self.program.parameters:
            yield parameter.register, arguments[parameter.name]

    def semaphore_name(self, semaphore: int) -> str:
        group = self.program.semaphores[self.semaphore_group(semaphore)]
        element = (semaphore - self._first_semaphore[self.semaphore_group(semaphore)]) % (
            group.count_per_unit
        )
        return group.name if group.count_per_unit == 1 else f"{group.name}[{element}]"

    def semaphore_group(self, semaphore: int) -> int:
        return bisect_right(self._first_semaphore, semaphore) - 1

    def unit_name(self, chip: int, place: int) -> str:
        level, unit = unit_at(place, self.system.chip)
        return f"chip {chip}, {level.unit_name(unit, self.system.chip)}"

    def source_of(self, row: Row) -> SourceLine:
        return self.program.sources[self.program.instructions[row.index].source]

    def failure(
        self, chip: int, processor: ControlProcessor, message: str, kind: str = "invalid"
    ) -> ProgramError:
        """An error at the instruction that a processor is about to issue."""
        source = self.source_of(processor.stream[processor.position])
        return source.error(message, kind, self.unit_name(chip, processor.place))

    def refusal(self, chip: int, processor: ControlProcessor) -> ProgramError:
        known = {n: processor.registers.read(n) for n in range(self.program.registers)}
        instruction = self.program.instructions[processor.stream[processor.position].index]
        broken = next(each for each in instruction.requirements if not evaluate(each.holds, known))
        message = broken.message.format(*(evaluate(each, known) for each in broken.values))
        return self.failure(chip, processor, message, broken.kind)

    def _number_semaphores(self) -> None:
        groups = self.program.semaphores
        sizes = [each.count_per_unit * each.level.units(self.system.chip) for each in groups]
        self._first_semaphore = [0, *accumulate(sizes)]
        self.initial_counts = array("q")
        for group, size in zip(groups, sizes, strict=True):
            self.initial_counts.extend([group.initial] * size)

    def _survey(self) -> None:
        """Find what rows need to know of the whole program."""
        self._written: dict[Queue, set[int]] = {}
        self._sole_waiter: dict[int, Queue | None] = {}
        for instruction in self.program.instructions:
            queue = instruction.queue
            self._written.setdefault(queue, set()).update(out.buffer for out in instruction.outputs)
            for wait in instruction.waits:
                alone = self._sole_waiter.get(wait.semaphores, queue) == queue
                self._sole_waiter[wait.semaphores] = (
                    queue if alone and self._is_local(wait, queue) else None
                )

    def _decode(self, index: int, instruction: Instruction) -> Row:
        row = Row(index, _ACTIONS[instruction.opcode])
        arguments = instruction.arguments
        stream = self.streams[instruction.queue.level]
        open_loops = self._open_loops[instruction.queue.level]
        match instruction.opcode:
            case Opcode.SET:
                row.register, row.work = map(self._reference, arguments)
            case Opcode.LOOP:
                row.register, row.work = map(self._reference, arguments[::2])
                open_loops.append(len(stream))
            case Opcode.END:
                row.jump = open_loops.pop() + 1
                loop = stream[row.jump - 1]
                row.register, loop.jump = loop.register, len(stream) + 1
            case _:
                self._decode_conditions(row, instruction)
                self._decode_work(row, instruction)
        return row

    def _decode_conditions(self, row: Row, instruction: Instruction) -> None:
        queue, waits, signals = instruction.queue, instruction.waits, instruction.signals
        queues = self.queues[queue.level]
        if queue not in queues:
            queues.append(queue)
        row.queue = queues.index(queue)
        row.halts = queue.engine == Engine.CONTROL
        row.valid = self._reference(product(each.holds for each in instruction.requirements))
        row.waits, row.signals = len(waits), len(signals)
        row.wait_semaphore = self._pair([self._semaphore(wait) for wait in waits])
        row.wait_threshold = self._pair([wait.threshold for wait in waits])
        row.wait_decrement = self._pair([wait.decrement for wait in waits])
        row.wait_contested = _two([self._sole_waiter[each.semaphores] is None for each in waits])
        row.signal_semaphore = self._pair([self._semaphore(signal) for signal in signals])
        row.signal_increment = self._pair([signal.increment for signal in signals])
        row.signal_remote = _two([not self._is_local(signal, queue) for signal in signals])

    def _decode_work(self, row: Row, instruction: Instruction) -> None:
        inputs, outputs = instruction.inputs, instruction.outputs
        operands = (*inputs, *outputs)
        active: Int = int(bool(operands) or instruction.opcode == Opcode.PAUSE)
        if row.action in (rows.SEND, rows.RECEIVE):
            row.peer = self._reference(instruction.arguments[0])
            row.path = self._reference(instruction.arguments[-1] * (row.action == rows.SEND))
        else:
            for length in dict.fromkeys(length for each in operands for length in each.shape):
                active = minimum(active, length)
        row.active = self._reference(active)
        cost = costs.cost(instruction, self.program, self.system)
        row.work, row.local_bytes = self._reference(cost.work), self._reference(cost.local_bytes)
        row.meter, row.effort = cost.meter, self._reference(cost.effort)
        row.operation = self._reference(
            self.program.first_operations[instruction.label] + instruction.occurrence
        )
        row.on_tensor_unit = instruction.queue.engine == Engine.TENSOR
        row.drains = any(each.buffer in self._written[instruction.queue] for each in inputs)
        if row.action in (rows.MOVE, rows.SEND, rows.RECEIVE):
            self._decode_ends(row, instruction)
        if row.action == rows.LOAD:
            row.register = self._reference(instruction.arguments[0])
        row.control_only = row.action not in (rows.SEND, rows.RECEIVE) and all(
            self.program.buffers[each.buffer].control for each in operands
        )

    def _decode_accesses(self, row: Row, instruction: Instruction) -> None:
        accumulates: Int = 0
        if instruction.opcode in (Opcode.MULTIPLY, Opcode.CONVOLVE):
            accumulates = instruction.arguments[0] != 0
        accesses = [self._access(each, READS) for each in instruction.inputs]
        mode = WRITES + READS * accumulates
        accesses += [self._access(each, mode) for each in instruction.outputs]
        if instruction.opcode in (Opcode.GATHER, Opcode.SCATTER):
            row.indexed = accesses.pop(0 if instruction.opcode == Opcode.GATHER else -1)
        row.accesses = [word for access in accesses for word in access]

    def _decode_ends(self, row: Row, instruction: Instruction) -> None:
        places: list[Int] = [NETWORK_PLACE, NETWORK_PLACE]
        in_hbm = [False, False]
        for side, operands in enumerate((instruction.inputs, instruction.outputs)):
            if operands:
                buffer = self.program.buffers[operands[0].buffer]
                places[side] = operand_place(operands[0], buffer, self.system)
                in_hbm[side] = buffer.level == Level.DEVICE and not buffer.host
        if len(instruction.outputs) > 1:
            places[1] = EVERY_CLUSTER_PLACE
        row.source_place, row.target_place = map(self._reference, places)
        row.reads_hbm, row.writes_hbm = in_hbm
        row.priority = instruction.priority

    def _access(self, operand: Operand, mode: Int) -> list[int]:
        axes = [
            *zip(operand.stored_shape, operand.strides_bytes, strict=True),
            *[(1, 0)] * MAX_AXES,
        ]
        words = [
            operand.buffer,
            mode,
            operand.unit,
            operand.offset_bytes,
            operand.format.group_bytes,
        ]
        words += [word for axis in axes[:MAX_AXES] for word in axis]
        return list(map(self._reference, words))

    def _semaphore(self, condition: Wait | Signal) -> Int:
        per_unit = self.program.semaphores[condition.semaphores].count_per_unit
        first: Int = self._first_semaphore[condition.semaphores]
        if isinstance(condition, Signal):
            first = first + (condition.chip + 1) * self._first_semaphore[-1]
        return first + condition.unit * per_unit + condition.element

    def _is_local(self, condition: Wait | Signal, queue: Queue) -> bool:
        if isinstance(condition, Signal) and condition.leaves_chip:
            return False
        level = self.program.semaphores[condition.semaphores].level
        return level == queue.level and same(condition.unit, level.own_unit(self.system.chip))

    def _reference(self, value: Int) -> int:
        return self._expressions.reference(value)

    def _pair(self, values: list[Int]) -> list[int]:
        return _two(list(map(self._reference, values)))


def _two(values: list[int]) -> list[int]:
    return [*values, 0, 0][:2]

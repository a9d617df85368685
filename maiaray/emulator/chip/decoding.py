"""From a program's instructions to the rows and steps of its control processors."""

from collections.abc import Iterator, Sequence

from maiaray.emulator.chip import costs
from maiaray.emulator.chip.datapath import operand_numbers
from maiaray.emulator.chip.microcode import Microcode
from maiaray.emulator.chip.places import EVERY_CLUSTER_PLACE, NETWORK_PLACE, operand_place
from maiaray.emulator.chip.terms import Fields
from maiaray.emulator.isa.expr import Int, minimum, product, same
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

_MESSAGES = (Opcode.SEND, Opcode.RECEIVE)
_MOVES = (Opcode.COPY, Opcode.GATHER, Opcode.SCATTER, *_MESSAGES)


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
        self.timing: dict[int, list[Int]] = {}
        """By instruction: all that its time and its counts depend on, beside its semaphores."""
        self.binding: set[int] = set()
        """The instructions that move values even in a timing-only run."""
        self._written: dict[Queue, set[int]] = {}
        self._sole_waiter: dict[int, Queue | None] = {}
        for instruction in program.instructions:
            queue = instruction.queue
            self._written.setdefault(queue, set()).update(out.buffer for out in instruction.outputs)
            for wait in instruction.waits:
                alone = self._sole_waiter.get(wait.semaphores, queue) == queue
                self._sole_waiter[wait.semaphores] = (
                    queue if alone and self._is_local(wait, queue) else None
                )

    def microcode(self, level: Level) -> Microcode:
        own = {
            index: instruction
            for index, instruction in enumerate(self._program.instructions)
            if instruction.queue.level == level
        }
        code = Microcode(self._program.registers, own.values())
        for index, instruction in own.items():
            code.begin(index)
            if instruction.opcode in (Opcode.SET, Opcode.LOOP, Opcode.END):
                code.control(instruction)
            else:
                # In this order, since each part is read only if the one before lets it be.
                self._timed = self.timing[index] = []
                row = self._conditions(code, instruction) | self._work(code, instruction)
                if row["control_only"]:
                    self.binding.add(index)
                code.issue(row | {"index": index}, instruction)
        return code

    def _timing(self, value: Int) -> Int:
        self._timed.append(value)
        return value

    def _conditions(self, code: Microcode, instruction: Instruction) -> Fields:
        queue, waits, signals = instruction.queue, instruction.waits, instruction.signals
        queues = self.queues[queue.level]
        if queue not in queues:
            queues.append(queue)

        def pair(values: list[Int]) -> list[Fields]:
            return [code.formula(each) for each in [*values, 0, 0][:2]]

        valid = product(each.holds for each in instruction.requirements)
        peer = instruction.arguments[0] if instruction.opcode in _MESSAGES else 0
        first_operation = self._program.first_operations[instruction.label]
        return {
            "valid": code.condition(self._timing(valid)),
            "opcode": instruction.opcode,
            "queue": queues.index(queue),
            "halts": queue.engine == EngineKind.CONTROL,
            "waits": len(waits),
            "signals": len(signals),
            "wait_semaphore": pair([self._semaphore(wait) for wait in waits]),
            "wait_threshold": pair([wait.threshold for wait in waits]),
            "wait_decrement": pair([wait.decrement for wait in waits]),
            "wait_contested": _two([self._sole_waiter[each.semaphores] is None for each in waits]),
            "signal_semaphore": pair([self._semaphore(signal) for signal in signals]),
            "signal_increment": pair([signal.increment for signal in signals]),
            "signal_remote": _two([not self._is_local(signal, queue) for signal in signals]),
            "operation": code.formula(first_operation + instruction.occurrence),
            "peer": code.formula(self._timing(peer)),
        }

    def _work(self, code: Microcode, instruction: Instruction) -> Fields:
        opcode, inputs, arguments = instruction.opcode, instruction.inputs, instruction.arguments
        operands = (*inputs, *instruction.outputs)
        active: Int = int(bool(operands) or opcode == Opcode.PAUSE)
        if opcode not in _MESSAGES:
            for length in dict.fromkeys(length for each in operands for length in each.shape):
                active = minimum(active, length)
        cost = costs.cost(instruction, self._program, self._system)
        controls = {self._program.buffers[each.buffer].control for each in operands}
        control_only = opcode not in _MESSAGES and controls == {True}
        return {
            "active": code.condition(self._timing(active)),
            "work": code.formula(self._timing(cost.work)),
            "local_bytes": code.formula(self._timing(cost.local_bytes)),
            "effort": code.formula(self._timing(cost.effort)),
            "meter": cost.meter,
            "path": code.formula(self._timing(arguments[-1] if opcode == Opcode.SEND else 0)),
            "on_tensor_unit": instruction.queue.engine == EngineKind.TENSOR,
            "drains": any(each.buffer in self._written[instruction.queue] for each in inputs),
            "loaded_register": arguments[0] if opcode == Opcode.LOAD else 0,
            "control_only": control_only,
            **self._ends(code, instruction),
            "numbers": code.span(
                operand_numbers(instruction) if self._values or control_only else ()
            ),
            **self._accesses(code, instruction),
        }

    def _ends(self, code: Microcode, instruction: Instruction) -> Fields:
        places: list[Int] = [NETWORK_PLACE, NETWORK_PLACE]
        in_hbm, moves = [False, False], instruction.opcode in _MOVES
        for side, operands in enumerate((instruction.inputs, instruction.outputs)):
            if operands and moves:
                buffer = self._program.buffers[operands[0].buffer]
                places[side] = operand_place(operands[0], buffer, self._system)
                in_hbm[side] = buffer.level == Level.DEVICE and not buffer.host
        if len(instruction.outputs) > 1:
            places[1] = EVERY_CLUSTER_PLACE
        return {
            "source_place": code.formula(self._timing(places[0])),
            "target_place": code.formula(self._timing(places[1])),
            "reads_hbm": in_hbm[0],
            "writes_hbm": in_hbm[1],
            "priority": instruction.priority * moves,
        }

    def _accesses(self, code: Microcode, instruction: Instruction) -> Fields:
        if not self._recorded:
            return {"accesses": code.span(()), "indexed": code.span(())}
        accumulates: Int = 0
        if instruction.opcode in (Opcode.MULTIPLY, Opcode.CONVOLVE):
            accumulates = instruction.arguments[0] != 0
        accesses = [_access(each, READS) for each in instruction.inputs]
        accesses += [_access(each, WRITES + READS * accumulates) for each in instruction.outputs]
        table: Iterator[Int] = iter(())
        if instruction.opcode in (Opcode.GATHER, Opcode.SCATTER):
            table = accesses.pop(0 if instruction.opcode == Opcode.GATHER else -1)
        words = (word for access in accesses for word in access)
        return {"accesses": code.span(words), "indexed": code.span(table)}

    def _semaphore(self, condition: Wait | Signal) -> Int:
        per_unit = self._program.semaphores[condition.semaphores].count_per_unit
        first: Int = self._first_semaphores[condition.semaphores]
        if isinstance(condition, Signal):
            first = first + (condition.chip + 1) * self._first_semaphores[-1]
        return first + condition.unit * per_unit + condition.element

    def _is_local(self, condition: Wait | Signal, queue: Queue) -> bool:
        if isinstance(condition, Signal) and condition.leaves_chip:
            return False
        level = self._program.semaphores[condition.semaphores].level
        return level == queue.level and same(condition.unit, level.own_unit(self._system.chip))


def _access(operand: Operand, mode: Int) -> Iterator[Int]:
    yield from (operand.buffer, mode, operand.unit, operand.offset_bytes)
    yield operand.format.group_bytes
    axes = [*zip(operand.stored_shape, operand.strides_bytes, strict=True), *[(1, 0)] * MAX_AXES]
    for axis in axes[:MAX_AXES]:
        yield from axis


def _two(flags: list[bool]) -> list[bool]:
    return [*flags, False, False][:2]

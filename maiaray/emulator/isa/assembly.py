"""A program as text."""

from collections.abc import Iterator

from maiaray.emulator.isa.expr import Expr, Int, Op, high, same
from maiaray.emulator.isa.levels import CLUSTER_REGISTER, RANK_REGISTER, TILE_REGISTER, Level
from maiaray.emulator.isa.program import Instruction, Opcode, Operand, Program, Signal, Wait
from maiaray.systems.schema import ChipLayout

_GEOMETRY_NAMES = ("stride_y", "stride_x", "dilation_y", "dilation_x", "top", "left")
_ARGUMENT_NAMES = {
    Opcode.PAUSE: ("cycles",),
    Opcode.COPY: ("transpose", "stochastic", "saturate"),
    Opcode.GATHER: ("first_row", "fill"),
    Opcode.SCATTER: ("first_row", "skip"),
    Opcode.MULTIPLY: ("accumulate", "transposed"),
    Opcode.CONVOLVE: ("accumulate", *_GEOMETRY_NAMES),
    Opcode.SEND: ("peer",),
    Opcode.RECEIVE: ("peer",),
}
_LONGEST_INLINE = 32


def disassemble(program: Program, layout: ChipLayout) -> str:
    return "\n".join(_Printer(program, layout).lines()) + "\n"


class _Printer:
    """A long expression is given a name, defined once where it is first used."""

    def __init__(self, program: Program, layout: ChipLayout) -> None:
        self._program = program
        self._layout = layout
        self._registers = {
            RANK_REGISTER: "rank",
            CLUSTER_REGISTER: "cluster",
            TILE_REGISTER: "tile",
        }
        self._registers |= {each.register: each.name for each in program.parameters}
        self._names: dict[Expr, str] = {}
        self._definitions: list[str] = []

    def lines(self) -> Iterator[str]:
        program = self._program
        yield f"program {program.name}"
        for parameter in program.parameters:
            yield f"parameter {parameter.name}: {parameter.least} to {parameter.most}"
        for number, buffer in enumerate(program.buffers):
            size = f"{buffer.size_bytes} B of {buffer.memory_name}"
            yield f"buffer b{number}: {size}  ; {buffer.name}"
        for number, group in enumerate(program.semaphores):
            yield (
                f"semaphore s{number}: {group.count_per_unit} per {group.level.name.lower()}, "
                f"from {group.initial}  ; {'inferred for ' * group.inferred}{group.name}"
            )
        for number, vector in enumerate(program.vector_programs):
            stores = ", stochastic" * vector.stochastic
            stores += "" if vector.saturate is None else f", saturate={vector.saturate}"
            yield f"vector v{number}: {vector.precision}{stores}"
            for position, step in enumerate(vector.steps):
                words = [*(f"%{source}" for source in step.sources), *map(str, step.immediates)]
                yield f"    %{position} = {step.code} {', '.join(words)}"
        for level in Level:
            yield from self._stream(level)

    def _stream(self, level: Level) -> Iterator[str]:
        rows = [
            (row, each)
            for row, each in enumerate(self._program.instructions)
            if each.queue.level == level
        ]
        if rows:
            yield "\nthe device:" if level == Level.DEVICE else f"\nevery {level.name.lower()}:"
        depth = 0
        for row, instruction in rows:
            depth -= instruction.opcode == Opcode.END
            text, indent = self._instruction(instruction), "    " * depth
            yield from (f"       {indent}{definition}" for definition in self._definitions)
            self._definitions.clear()
            yield f"{row:5}  {indent}{text}  ; {self._program.sources[instruction.source]}"
            depth += instruction.opcode == Opcode.LOOP

    def _instruction(self, instruction: Instruction) -> str:
        arguments, value = instruction.arguments, self._value
        match instruction.opcode:
            case Opcode.LOOP:
                self._registers[high(arguments[0])] = f"i{arguments[0]}"
                return f"loop i{arguments[0]} < {value(arguments[2])}"
            case Opcode.END:
                return "end"
            case Opcode.SET:
                target = arguments[0]
                name = f"r[{value(target)}]" if isinstance(target, Expr) else f"r{target}"
                return f"{name} = {value(arguments[1])}"
        inputs = ", ".join(map(self._operand, instruction.inputs))
        outputs = ", ".join(map(self._operand, instruction.outputs))
        names = _ARGUMENT_NAMES.get(instruction.opcode, ())
        words = [f"{name}={value(each)}" for name, each in zip(names, arguments, strict=False)]
        if instruction.opcode == Opcode.VECTOR:
            words = [f"v{arguments[0]}({', '.join(map(value, arguments[1:]))})"]
        if instruction.opcode == Opcode.LOAD:
            outputs = f"r{arguments[0]}"
        words += [f"priority={instruction.priority}"] * bool(instruction.priority)
        for wait in instruction.waits:
            taken = "" if same(wait.decrement, 0) else f" take {value(wait.decrement)}"
            words.append(f"| wait {self._semaphore(wait)} >= {value(wait.threshold)}{taken}")
        words += [
            f"| signal {self._semaphore(each)} += {value(each.increment)}"
            for each in instruction.signals
        ]
        parts = (instruction.opcode.name.lower(), inputs, outputs and f"-> {outputs}", *words)
        return f"{instruction.queue.name}: {' '.join(filter(None, parts))}"

    def _operand(self, operand: Operand) -> str:
        where = self._unit(self._program.buffers[operand.buffer].level, operand.unit)
        offset = "" if same(operand.offset_bytes, 0) else f"+{self._value(operand.offset_bytes)}"
        shape = ", ".join(map(self._value, operand.shape))
        strides = ", ".join(map(self._value, operand.strides_bytes))
        return f"b{operand.buffer}{where}{offset} {operand.format}[{shape}: {strides}]"

    def _semaphore(self, condition: Wait | Signal) -> str:
        group = self._program.semaphores[condition.semaphores]
        element = f"[{self._value(condition.element)}]" * (group.count_per_unit > 1)
        name = f"s{condition.semaphores}{element}{self._unit(group.level, condition.unit)}"
        if isinstance(condition, Signal) and condition.leaves_chip:
            return f"{name} of chip {self._value(condition.chip)}"
        return name

    def _unit(self, level: Level, unit: Int) -> str:
        return "" if same(unit, level.own_unit(self._layout)) else f"@{self._value(unit)}"

    def _value(self, value: Int) -> str:
        if not isinstance(value, Expr):
            return str(value)
        if value.op == Op.VARIABLE:
            return self._registers.get(value.args[0].register, repr(value))
        if value in self._names:
            return self._names[value]
        text = value.spelled(self._value)
        if len(text) <= _LONGEST_INLINE:
            return text
        self._names[value] = f"e{len(self._names)}"
        self._definitions.append(f"{self._names[value]} is {text}")
        return self._names[value]

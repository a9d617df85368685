"""Which units a program can give anything to do. The others need no control processor."""

from maiaray.emulator.isa.expr import Int, evaluate, variables
from maiaray.emulator.isa.levels import CLUSTER_REGISTER, TILE_REGISTER, Level
from maiaray.emulator.isa.program import Opcode, Program
from maiaray.systems.schema import ChipLayout

_PLACE_REGISTERS = {CLUSTER_REGISTER, TILE_REGISTER}


def working_units(program: Program, level: Level, layout: ChipLayout) -> list[int]:
    """A unit is idle if each instruction is in a loop whose count its place alone makes 0."""
    counts: list[Int] = []
    guards: set[tuple[Int, ...]] = set()
    for instruction in program.instructions:
        if instruction.queue.level != level or instruction.opcode == Opcode.SET:
            continue
        if instruction.opcode == Opcode.LOOP:
            counts.append(instruction.arguments[2])
        elif instruction.opcode == Opcode.END:
            counts.pop()
        elif guard := tuple(filter(_depends_on_place_alone, counts)):
            guards.add(guard)
        else:
            return list(range(level.units(layout)))
    per_cluster = layout.tiles_per_cluster if level == Level.TILE else 1

    def works(unit: int) -> bool:
        place = {CLUSTER_REGISTER: unit // per_cluster, TILE_REGISTER: unit % per_cluster}
        try:
            return any(all(evaluate(count, place) > 0 for count in guard) for guard in guards)
        except ArithmeticError:
            return True

    return list(filter(works, range(level.units(layout))))


def _depends_on_place_alone(count: Int) -> bool:
    registers = {each.register for each in variables(count)}
    return bool(registers) and registers <= _PLACE_REGISTERS

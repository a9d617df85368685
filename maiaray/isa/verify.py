"""The one verifier: whether a system can run a program."""

from collections.abc import Iterable

from maiaray.errors import CapacityError, ProgramError
from maiaray.isa.program import (
    MAX_AXES,
    MAX_SIGNALS,
    MAX_WAITS,
    Buffer,
    Engine,
    Instruction,
    Level,
    Opcode,
    Program,
    Queue,
)
from maiaray.systems.schema import System
from maiaray.systems.units import format_bytes

_LARGEST_SHOWN = 5


def verify(program: Program, system: System) -> None:
    verify_capacity(program.name, program.buffers, system)
    limits = (system.device.semaphores, system.cluster.semaphores, system.tile.semaphores)
    for level, limit in zip(Level, limits, strict=True):
        used = sum(each.count_per_unit for each in program.semaphores if each.level == level)
        if used > limit:
            name = level.name.lower()
            raise ProgramError(
                f"{program.name} needs {used} semaphores in a {name}, which has {limit} "
                f"({name}.semaphores)."
            )
    for instruction in program.instructions:
        if fault := _fault(instruction, program, system):
            raise ProgramError(f"{program.sources[instruction.source]}: {fault}")


def capacity_bytes(level: Level, system: System) -> int:
    units = (system.cluster, system.tile)
    return (system.hbm.capacity_bytes, *(unit.sram_capacity_bytes for unit in units))[level]


def verify_capacity(owner: str, buffers: Iterable[Buffer], system: System) -> None:
    ordered = sorted(buffers, key=lambda buffer: -buffer.size_bytes)
    for level in Level:
        held = [buffer for buffer in ordered if buffer.level == level]
        needed, capacity = sum(each.size_bytes for each in held), capacity_bytes(level, system)
        if needed > capacity:
            largest = ", ".join(
                f"{each.name} {format_bytes(each.size_bytes)}" for each in held[:_LARGEST_SHOWN]
            )
            raise CapacityError(
                f"{owner} does not fit in {level.memory_name}: it needs {format_bytes(needed)} "
                f"of {format_bytes(capacity)}, which is {format_bytes(needed - capacity)} too "
                f"much. The largest buffers are {largest}.",
                level.memory_name,
                needed,
            )


def lanes(level: Level, engine: Engine, system: System) -> int:
    """How many queues of an engine a unit has."""
    return {
        (level, Engine.CONTROL): 1,
        (Level.DEVICE, Engine.SEND): system.nic.channels,
        (Level.DEVICE, Engine.RECEIVE): system.nic.channels,
        (Level.CLUSTER, Engine.DMA): system.cluster.dma_engines,
        (Level.TILE, Engine.DMA): system.tile.dma_engines,
        (Level.TILE, Engine.TENSOR): 1,
        (Level.TILE, Engine.VECTOR): 1,
    }.get((level, engine), 0)


def _reach(queue: Queue) -> tuple[Level, ...]:
    if queue.engine == Engine.CONTROL:
        return tuple(Level)[: queue.level + 1]
    if queue.level != Level.TILE:
        return (Level.DEVICE, Level.CLUSTER)
    return (Level.CLUSTER, Level.TILE) if queue.engine == Engine.DMA else (Level.TILE,)


def _fault(instruction: Instruction, program: Program, system: System) -> str | None:
    queue = instruction.queue
    engine = f"a {queue.level.name.lower()}'s {queue.name}"
    if not 0 <= queue.lane < lanes(queue.level, queue.engine, system):
        return f"{system.name} has no such queue as {engine}."
    if len(instruction.waits) > MAX_WAITS or len(instruction.signals) > MAX_SIGNALS:
        return (
            f"an instruction takes at most {MAX_WAITS} waits and {MAX_SIGNALS} signals. "
            "Chain further ones with the queue's sync()."
        )
    operands = (*instruction.inputs, *instruction.outputs)
    for operand in operands:
        buffer = program.buffers[operand.buffer]
        if not 1 <= len(operand.shape) <= MAX_AXES:
            return f"an operand has 1 to {MAX_AXES} axes, not {len(operand.shape)}."
        if buffer.level not in _reach(queue):
            reached = " and ".join(level.memory_name for level in _reach(queue))
            return (
                f"{engine} reaches {reached}, but {buffer.name} is in {buffer.level.memory_name}."
            )
        if instruction.opcode == Opcode.LOAD and not buffer.control:
            return f"{buffer.name} is not a control buffer, so a control processor cannot read it."
    if queue.engine == Engine.DMA and operands and queue.level == Level.TILE:
        ends = (instruction.inputs[0], instruction.outputs[0])
        if all(program.buffers[end.buffer].level != Level.TILE for end in ends):
            return "a tile's DMA moves to or from that tile's SRAM."
    elif queue.engine == Engine.DMA and operands and operands[0].format is not operands[-1].format:
        return "only a tile's DMA converts between formats."
    return None

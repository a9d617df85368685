"""The one verifier: whether a system can run a program."""

from collections.abc import Iterable

from maiaray.emulator.isa.levels import Level
from maiaray.emulator.isa.program import (
    MAX_AXES,
    MAX_SIGNALS,
    MAX_WAITS,
    Buffer,
    EngineKind,
    Instruction,
    Opcode,
    Program,
    Queue,
)
from maiaray.errors import CapacityError, ProgramError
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
                f"({name}.semaphores).",
                kind="overflow",
            )
    used_queues = {each.queue for each in program.instructions}
    queues = {
        each for each in used_queues if 0 <= each.lane < lanes(each.level, each.engine, system)
    }
    for instruction in program.instructions:
        if fault := _fault(instruction, program, system, queues):
            raise program.sources[instruction.source].error(fault)


def capacity_bytes(level: Level, system: System) -> int:
    units = (system.cluster, system.tile)
    return (system.hbm.capacity_bytes, *(unit.sram_capacity_bytes for unit in units))[level]


def verify_capacity(owner: str, buffers: Iterable[Buffer], system: System) -> None:
    ordered = sorted(buffers, key=lambda buffer: -buffer.size_bytes)
    for level in Level:
        held = {each: each.size_bytes for each in ordered if each.level == level and not each.host}
        _require_room(owner, level.memory_name, held, capacity_bytes(level, system))
    on_host = {each: each.size_bytes for each in ordered if each.host}
    _require_room(owner, "host memory", on_host, system.host.capacity_bytes)
    every_stack = range(system.hbm.stacks)
    for stack in every_stack if any(each.stacks for each in ordered) else ():
        held = {
            each: each.size_bytes // len(each.stacks or every_stack)
            for each in ordered
            if each.level == Level.DEVICE
            and not each.host
            and stack in (each.stacks or every_stack)
        }
        _require_room(
            owner, f"HBM stack {stack}", held, system.hbm.capacity_bytes // len(every_stack)
        )


def _require_room(owner: str, memory: str, sizes_bytes: dict[Buffer, int], capacity: int) -> None:
    needed = sum(sizes_bytes.values())
    if needed > capacity:
        largest = list(sizes_bytes.items())[:_LARGEST_SHOWN]
        lines = [f"  {format_bytes(size):>10}  {_named(buffer)}" for buffer, size in largest]
        if len(sizes_bytes) > len(largest):
            rest = needed - sum(size for _, size in largest)
            lines.append(f"  {format_bytes(rest):>10}  {len(sizes_bytes) - len(largest)} others")
        raise CapacityError(
            f"{owner} does not fit in {memory}: it needs {format_bytes(needed - capacity)} more "
            f"than the {format_bytes(capacity)} that there is.\n" + "\n".join(lines),
            memory,
            needed,
            largest[0][0].source and largest[0][0].source.own,
        )


def _named(buffer: Buffer) -> str:
    placed = buffer.source is None or str(buffer.source) in buffer.name
    return buffer.name if placed else f"{buffer.name}, from {buffer.source}"


def lanes(level: Level, engine: EngineKind, system: System) -> int:
    """How many queues of an engine a unit has."""
    return {
        (level, EngineKind.CONTROL): 1,
        (Level.DEVICE, EngineKind.DMA): system.device.dma_engines,
        (Level.DEVICE, EngineKind.SEND): system.nic.channels,
        (Level.DEVICE, EngineKind.RECEIVE): system.nic.channels,
        (Level.CLUSTER, EngineKind.DMA): system.cluster.dma_engines,
        (Level.TILE, EngineKind.DMA): system.tile.dma_engines,
        (Level.TILE, EngineKind.TENSOR): 1,
        (Level.TILE, EngineKind.VECTOR): 1,
    }.get((level, engine), 0)


def _reach(queue: Queue) -> tuple[Level, ...]:
    if queue.engine == EngineKind.CONTROL:
        return tuple(Level)[: queue.level + 1]
    if queue.level != Level.TILE:
        return (Level.DEVICE, Level.CLUSTER)
    return (Level.CLUSTER, Level.TILE) if queue.engine == EngineKind.DMA else (Level.TILE,)


def _whose(queue: Queue) -> str:
    return f"a {queue.level.name.lower()}'s {queue.name}"


def _fault(
    instruction: Instruction, program: Program, system: System, queues: set[Queue]
) -> str | None:
    queue = instruction.queue
    if queue not in queues:
        return f"{system.name} has no such queue as {_whose(queue)}."
    if len(instruction.waits) > MAX_WAITS or len(instruction.signals) > MAX_SIGNALS:
        return (
            f"an instruction takes at most {MAX_WAITS} waits and {MAX_SIGNALS} signals. "
            "Chain further ones with the queue's sync()."
        )
    if not 0 <= instruction.priority < system.noc.priorities:
        return f"priorities go from 0 to {system.noc.priorities - 1}, not {instruction.priority}."
    operands = (*instruction.inputs, *instruction.outputs)
    if not operands:
        return None
    reach = _reach(queue)
    for operand in operands:
        buffer = program.buffers[operand.buffer]
        if not 1 <= len(operand.shape) <= MAX_AXES:
            return f"an operand has 1 to {MAX_AXES} axes, not {len(operand.shape)}."
        if buffer.level not in reach:
            reached = " and ".join(level.memory_name for level in reach)
            return (
                f"{_whose(queue)} reaches {reached}, but {buffer.name} is in {buffer.memory_name}."
            )
        if buffer.host and (queue.level, queue.engine) != (Level.DEVICE, EngineKind.DMA):
            return f"{buffer.name} is in the host's memory, which only the device's DMA reaches."
        if instruction.opcode == Opcode.LOAD and not buffer.control:
            return f"{buffer.name} is not a control buffer, so a control processor cannot read it."
    if queue.engine == EngineKind.DMA and queue.level == Level.TILE:
        ends = (instruction.inputs[0], instruction.outputs[0])
        if all(program.buffers[end.buffer].level != Level.TILE for end in ends):
            return "a tile's DMA moves to or from that tile's SRAM."
    elif queue.engine == EngineKind.DMA:
        reshapes = instruction.opcode == Opcode.COPY and instruction.arguments
        if reshapes or operands[0].format is not operands[-1].format:
            return "only a tile's DMA has a reshaper, to convert formats and to transpose."
    return None

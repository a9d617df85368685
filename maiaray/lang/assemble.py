"""Lays a kernel's tree out as one table of instructions."""

from collections.abc import Iterator
from typing import Any, TypeVar

from maiaray.emulator.isa.expr import variables
from maiaray.emulator.isa.levels import CLUSTER_REGISTER, TILE_REGISTER, Level
from maiaray.emulator.isa.program import (
    MAX_SIGNALS,
    MAX_WAITS,
    EngineKind,
    Instruction,
    Opcode,
    Program,
    Queue,
    Signal,
    Wait,
)
from maiaray.emulator.isa.verify import verify
from maiaray.errors import ProgramError
from maiaray.lang.draft import Draft
from maiaray.lang.statements import Issue, Loop, Statement
from maiaray.lang.unused_loads import drop_unused_loads
from maiaray.lang.wait_inference import infer_waits

_CONTROLS = [Queue(level, EngineKind.CONTROL) for level in Level]
_Kind = TypeVar("_Kind", Wait, Signal)


def assemble(draft: Draft) -> Program:
    draft.require_innermost(draft.root)
    draft.require_entered()
    if not draft.built:
        draft.built = True
        try:
            drop_unused_loads(draft)
            infer_waits(draft)
        except ProgramError as error:
            draft.failure = error
    if draft.failure is not None:
        raise draft.failure
    program = Program(
        draft.name,
        tuple(row for node in draft.root.body for row in _rows(node)),
        tuple(draft.buffers),
        tuple(draft.semaphores),
        tuple(draft.vector_programs),
        tuple(draft.parameters),
        draft.register_count,
        tuple(draft.labels),
        tuple(draft.sources),
        tuple(draft.rings),
    )
    _require_own_integers(draft, program)
    verify(program, draft.system)
    return program


def _require_own_integers(draft: Draft, program: Program) -> None:
    """Another kernel's register would read as whatever this one keeps under that number."""
    places = variables(Level.TILE.own_unit(draft.system.chip))
    foreign = {
        each
        for each in variables(program.instructions) - places
        if each.register in (CLUSTER_REGISTER, TILE_REGISTER)
        or each.owner not in (0, draft.root.serial)
    }
    if foreign:
        first = next(each for each in program.instructions if foreign & variables(each))
        raise program.sources[first.source].error(
            "this uses a run-time integer that belongs to another kernel."
        )


def _rows(node: Statement) -> Iterator[Instruction]:
    waits, signals = list(node.waits), list(node.signals)
    core: list[Instruction] = []
    if isinstance(node, Issue):
        # Inferred conditions ride on the instruction while it has room, and are chained otherwise.
        own = node.instruction
        awaited, given = own.waits, own.signals
        while waits and len(awaited) < MAX_WAITS:
            awaited += (waits.pop()[1],)
        while signals and len(given) < MAX_SIGNALS:
            given += (signals.pop()[1],)
        core = [own._replace(waits=awaited, signals=given, label=node.label, source=node.source)]
    elif isinstance(node, Loop):
        core = _loop_rows(node)
    for queue, awaited in _chained(waits, MAX_WAITS):
        yield _added(node, Opcode.SYNC, queue, waits=awaited)
    yield from core
    for queue, given in _chained(signals, MAX_SIGNALS):
        yield _added(node, Opcode.SYNC, queue, signals=given)
    for level, register, value in node.afterwards:
        yield _added(node, Opcode.SET, _CONTROLS[level], arguments=(register, value))


def _chained(
    conditions: list[tuple[Queue, _Kind]], most: int
) -> list[tuple[Queue, tuple[_Kind, ...]]]:
    """Each queue's conditions, `most` at a time."""
    by_queue: dict[Queue, list[_Kind]] = {}
    for queue, condition in conditions:
        by_queue.setdefault(queue, []).append(condition)
    return [
        (queue, tuple(own[first : first + most]))
        for queue, own in by_queue.items()
        for first in range(0, len(own), most)
    ]


def _loop_rows(loop: Loop) -> list[Instruction]:
    body = [row for node in loop.body for row in _rows(node)]
    levels = sorted({row.queue.level for row in body})
    arguments = (loop.register, loop.depth, loop.count)
    return [
        *(_added(loop, Opcode.LOOP, _CONTROLS[level], arguments=arguments) for level in levels),
        *body,
        *(_added(loop, Opcode.END, _CONTROLS[level]) for level in levels),
    ]


def _added(node: Statement, opcode: Opcode, queue: Queue, **fields: Any) -> Instruction:
    """An instruction that the author did not write, but that counts as part of `node`."""
    return Instruction(
        opcode, queue, label=node.label, occurrence=node.occurrence, source=node.source, **fields
    )

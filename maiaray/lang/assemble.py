"""Lays a kernel's tree out as one table of instructions."""

from collections.abc import Iterator

from maiaray.errors import ProgramError
from maiaray.isa.expr import Int, variables
from maiaray.isa.program import (
    CLUSTER_REGISTER,
    MAX_SIGNALS,
    MAX_WAITS,
    TILE_REGISTER,
    Engine,
    Instruction,
    Level,
    Opcode,
    Program,
    Queue,
)
from maiaray.isa.verify import verify
from maiaray.lang.draft import Draft
from maiaray.lang.loads import drop_unused_loads
from maiaray.lang.ordering import infer_waits
from maiaray.lang.statements import Issue, Loop, Node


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
    )
    _require_own_integers(draft, program)
    verify(program, draft.system)
    return program


def _require_own_integers(draft: Draft, program: Program) -> None:
    """Another kernel's register would read as whatever this one keeps under that number."""
    places = variables(Level.TILE.own_unit(draft.system.chip))
    for instruction in program.instructions:
        for each in frozenset().union(*map(variables, instruction.integers())) - places:
            a_place = each.register in (CLUSTER_REGISTER, TILE_REGISTER)
            if a_place or each.owner not in (0, draft.root.serial):
                raise program.sources[instruction.source].error(
                    "this uses a run-time integer that belongs to another kernel."
                )


def _rows(node: Node) -> Iterator[Instruction]:
    waits, signals = list(node.waits), list(node.signals)
    core: list[Instruction] = []
    if isinstance(node, Issue):
        # Inferred conditions ride on the instruction while it has room, and are chained otherwise.
        own = node.instruction
        while waits and len(own.waits) < MAX_WAITS:
            own = own._replace(waits=(*own.waits, waits.pop()[1]))
        while signals and len(own.signals) < MAX_SIGNALS:
            own = own._replace(signals=(*own.signals, signals.pop()[1]))
        core = [_placed(own, node)]
    elif isinstance(node, Loop):
        core = _loop_rows(node)
    for queue in dict.fromkeys(queue for queue, _ in waits):
        theirs = tuple(wait for owner, wait in waits if owner == queue)
        for first in range(0, len(theirs), MAX_WAITS):
            yield _placed(Instruction(Opcode.SYNC, queue, theirs[first : first + MAX_WAITS]), node)
    yield from core
    for queue in dict.fromkeys(queue for queue, _ in signals):
        given = tuple(signal for owner, signal in signals if owner == queue)
        for first in range(0, len(given), MAX_SIGNALS):
            chained = Instruction(Opcode.SYNC, queue, signals=given[first : first + MAX_SIGNALS])
            yield _placed(chained, node)
    for level, register, value in node.afterwards:
        yield _control(Opcode.SET, level, node, register, value)


def _loop_rows(loop: Loop) -> list[Instruction]:
    body = [row for node in loop.body for row in _rows(node)]
    levels = sorted({row.queue.level for row in body})
    arguments = (loop.register, loop.depth, loop.count)
    return [
        *(_control(Opcode.LOOP, level, loop, *arguments) for level in levels),
        *body,
        *(_control(Opcode.END, level, loop) for level in levels),
    ]


def _control(opcode: Opcode, level: Level, node: Node, *arguments: Int) -> Instruction:
    return _placed(Instruction(opcode, Queue(level, Engine.CONTROL), arguments=arguments), node)


def _placed(instruction: Instruction, node: Node) -> Instruction:
    return instruction._replace(label=node.label, occurrence=node.occurrence, source=node.source)

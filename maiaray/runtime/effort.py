"""Refuses a run that would take weeks, before it starts.

Only work that is sure to happen counts against the limits: a value that is loaded at run time is
taken at its least. So a loose bound never has a run refused.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from maiaray.errors import InputError, ProgramError
from maiaray.fabric.plan import Plan
from maiaray.isa.expr import Int, evaluate, high, low, variable, variables
from maiaray.isa.program import (
    CLUSTER_REGISTER,
    RANK_REGISTER,
    TILE_REGISTER,
    Level,
    Opcode,
    Program,
)
from maiaray.runtime.script import Call, Kind, Script

MOST_INSTRUCTIONS = 10**12
MOST_PACKETS = 10**11
"""A train counts as one, since it costs as much to emulate."""

_FIRST_UNIT = dict.fromkeys((RANK_REGISTER, CLUSTER_REGISTER, TILE_REGISTER), 0)

_Known = Mapping[int, Int]
"""By register: its value, or a variable with narrower bounds."""


def require_bearable(
    plan: Plan, chips: int, launches: Sequence[Call], script: Script | None = None
) -> None:
    """Each of `launches` runs one program on all `chips`."""
    train_bytes = plan.train_packets * plan.system.fabric.payload_bytes
    units = [chips * level.units(plan.system.chip) for level in Level]
    for program, arguments in launches:
        count = partial(_count, program, train_bytes)
        # Nearly every run is cleared by its upper bounds, which need no evaluation.
        instructions, packets = count(units, {}, lambda value, _: high(value))
        if instructions <= MOST_INSTRUCTIONS and packets <= MOST_PACKETS:
            continue
        given = {each.register: int(arguments[each.name]) for each in program.parameters}
        # A ragged edge hides work from the first of these, and an idle unit from the second.
        for instructions, packets in (
            count(units, given, _least),
            count(units, given, _least, middles=True),
            count([1] * len(Level), given | _FIRST_UNIT, _least, middles=True),
        ):
            _require_few(program.name, instructions, packets, plan)
    if script is not None:
        nodes = (node for own in script.nodes.values() for node in own if node.kind == Kind.SEND)
        _require_few("The workload", 0, sum(node.size_bytes for node in nodes) // train_bytes, plan)


def _count(
    program: Program,
    train_bytes: int,
    units: Sequence[int],
    known: _Known,
    bound: Callable[[Int, _Known], int],
    middles: bool = False,
) -> tuple[int, int]:
    """Instructions and trains. With `middles`, only in the middle half of each loop's turns."""
    scopes = [[(count, known)] for count in units]
    instructions, trains = 0, Counter[Opcode]()
    for each in program.instructions:
        open_loops = scopes[each.queue.level]
        times, known = open_loops[-1]
        instructions += times
        if each.opcode == Opcode.LOOP:
            register, turns = high(each.arguments[0]), max(bound(each.arguments[2], known), 0)
            edge = turns // 4 * middles
            index = variable(register, edge, max(turns - edge - 1, 0))
            open_loops.append((times * (turns - 2 * edge), {**known, register: index}))
        elif each.opcode == Opcode.END:
            open_loops.pop()
        elif each.opcode in (Opcode.SEND, Opcode.RECEIVE):
            size_bytes = bound((*each.inputs, *each.outputs)[0].size_bytes, known)
            trains[each.opcode] += times * -(-size_bytes // train_bytes)
    return instructions, max(trains.values(), default=0)


def _least(value: Int, known: _Known) -> int:
    registers = {each.register: variable(*each) for each in variables(value)} | dict(known)
    try:
        return max(low(evaluate(value, registers)), low(value))
    except (ZeroDivisionError, ProgramError):  # The run reports it, with its line.
        return 0


def _require_few(name: str, instructions: int, packets: int, plan: Plan) -> None:
    if instructions > MOST_INSTRUCTIONS:
        raise InputError(
            f"{name} would issue more than {MOST_INSTRUCTIONS:,} instructions, which is the limit. "
            "Run it at a smaller size, or with larger blocks."
        )
    if packets > MOST_PACKETS:
        what = "trains of packets" if plan.grouped else "single packets"
        raise InputError(
            f"{name} would send more than {MOST_PACKETS:,} {what}, which is the limit. "
            "Run it at a smaller size, or on fewer chips."
        )

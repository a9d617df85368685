"""Counts a launch's instructions and packets, and refuses one that would take weeks.

Only work that is sure to happen counts against the limits, so a loose bound never has a run
refused. Before a run, a value that it will load is taken at its least; audit.py counts again as
such values become known.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from maiaray.emulator.fabric.plan import FabricPlan
from maiaray.emulator.isa.expr import Int, evaluate, high, low, variable, variables
from maiaray.emulator.isa.levels import CLUSTER_REGISTER, RANK_REGISTER, TILE_REGISTER, Level
from maiaray.emulator.isa.program import Instruction, Opcode, Program
from maiaray.emulator.runtime.replay_graph import Invocation, Kind, ReplayGraph, call_key
from maiaray.errors import InputError, ProgramError

MOST_INSTRUCTIONS = 10**12
MOST_PACKETS = 10**11
"""A train counts as one, since it costs as much to emulate."""

_FIRST_UNIT = dict.fromkeys((RANK_REGISTER, CLUSTER_REGISTER, TILE_REGISTER), 0)

Known = Mapping[int, Int]
"""By register: its value, or a variable with narrower bounds."""
Peek = Callable[[Instruction, Known], Known]
"""What is known after a load."""


class Effort(NamedTuple):
    instructions: int = 0
    packets: int = 0

    def times(self, factor: int) -> "Effort":
        return Effort(self.instructions * factor, self.packets * factor)

    @property
    def is_feasible(self) -> bool:
        return self.instructions <= MOST_INSTRUCTIONS and self.packets <= MOST_PACKETS


def total_of(efforts: Iterable[Effort]) -> Effort:
    return Effort(*map(sum, zip(*efforts, strict=True)))


def greatest_of(efforts: Iterable[Effort]) -> Effort:
    return Effort(*map(max, zip(*efforts, strict=True)))


def require_feasible(
    plan: FabricPlan, chips: int, launches: Sequence[Invocation], graph: ReplayGraph | None = None
) -> None:
    """Each of `launches` runs one program on all `chips`."""
    for call in launches:
        # Nearly every run is cleared by its upper bounds, which need no evaluation.
        if not upper_bound(call.program, plan).times(chips).is_feasible:
            require_within_limits(call.program.name, _sure_effort(call, plan, chips), plan)
    if graph is not None:
        _require_feasible_replay(graph, plan)


def require_within_limits(name: str, effort: Effort, plan: FabricPlan) -> None:
    if effort.instructions > MOST_INSTRUCTIONS:
        raise InputError(
            f"{name} would issue more than {MOST_INSTRUCTIONS:,} instructions, which is the limit. "
            "Run it at a smaller size, or with larger blocks."
        )
    if effort.packets > MOST_PACKETS:
        what = "trains of packets" if plan.grouped else "single packets"
        raise InputError(
            f"{name} would send more than {MOST_PACKETS:,} {what}, which is the limit. "
            "Run it at a smaller size, or on fewer chips."
        )


def upper_bound(
    program: Program, plan: FabricPlan, given: Known | None = None, peek: Peek | None = None
) -> Effort:
    """The most work that a program can be on one chip."""

    def most(value: Int, known: Known) -> int:
        return high(narrowed(value, known) if given else value)

    return _count(program.instructions, plan, _units(plan), given or {}, most, peek)


def lower_bound(
    rows: Sequence[Instruction],
    plan: FabricPlan,
    known: Known,
    units: Sequence[int] = (1,) * len(Level),
    peek: Peek | None = None,
) -> Effort:
    """The least work of `rows`, whole loops only. `units` is how many of each level run them."""
    count = partial(_count, rows, plan, units, known, lambda *both: low(narrowed(*both)), peek)
    # A ragged edge makes the bound over all iterations 0, so also try the middle ones.
    return greatest_of([count(), count(middles=True)])


def narrowed(value: Int, known: Known) -> Int:
    """The same value, with the closest bounds that can be had."""
    registers = {each.register: variable(*each) for each in variables(value)} | dict(known)
    try:
        closer: Int = evaluate(value, registers)
    except (ZeroDivisionError, ProgramError):  # The run reports it, with its line.
        return 0
    return closer if low(closer) >= low(value) else value


def _sure_effort(call: Invocation, plan: FabricPlan, chips: int) -> Effort:
    rows, given = call.program.instructions, _given([call])
    # An idle unit makes the bound over all units 0, so also try the first unit alone.
    everywhere = lower_bound(rows, plan, given, _units(plan)).times(chips)
    return greatest_of([everywhere, lower_bound(rows, plan, {**given, **_FIRST_UNIT})])


def _require_feasible_replay(graph: ReplayGraph, plan: FabricPlan) -> None:
    nodes = [node for own in graph.nodes.values() for node in own]
    sent_bytes = sum(node.size_bytes for node in nodes if node.kind == Kind.SEND)
    sends, units = Effort(packets=sent_bytes // _train_bytes(plan)), _units(plan)
    runs = Counter(call_key(node) for node in nodes if Kind.COMPUTE <= node.kind <= Kind.COLLECTIVE)
    keys_by_program = defaultdict(list)
    for key in runs:
        keys_by_program[graph.calls[key].program].append(key)
    most = (
        upper_bound(program, plan, _given([graph.calls[key] for key in keys])).times(
            sum(runs[key] for key in keys)
        )
        for program, keys in keys_by_program.items()
    )
    if not total_of([sends, *most]).is_feasible:
        total = sends
        require_within_limits("The workload", total, plan)
        for key, times in runs.items():
            call = graph.calls[key]
            least = lower_bound(call.program.instructions, plan, _given([call]), units)
            total = total_of([total, least.times(times)])
            require_within_limits("The workload", total, plan)


def _given(calls: Sequence[Invocation]) -> Known:
    """The parameters of one program, within the range that these calls span."""
    known = {}
    for each in calls[0].program.parameters:
        values = [int(call.arguments[each.name]) for call in calls]
        known[each.register] = variable(each.register, min(values), max(values))
    return known


def _units(plan: FabricPlan) -> list[int]:
    return [level.units(plan.system.chip) for level in Level]


def _train_bytes(plan: FabricPlan) -> int:
    return plan.train_packets * plan.system.fabric.payload_bytes


def _count(
    rows: Sequence[Instruction],
    plan: FabricPlan,
    units: Sequence[int],
    known: Known,
    bound: Callable[[Int, Known], int],
    peek: Peek | None = None,
    middles: bool = False,
) -> Effort:
    """With `middles`, only in the middle half of each loop's iterations."""
    scopes = [[(count, known)] for count in units]
    instructions, trains, train_bytes = 0, Counter[Opcode](), _train_bytes(plan)
    for each in rows:
        open_loops = scopes[each.queue.level]
        times, known = open_loops[-1]
        instructions += times
        if each.opcode == Opcode.LOOP:
            register, iterations = high(each.arguments[0]), max(bound(each.arguments[2], known), 0)
            edge = iterations // 4 * middles
            index = variable(register, edge, max(iterations - edge - 1, 0))
            open_loops.append((times * (iterations - 2 * edge), {**known, register: index}))
        elif each.opcode == Opcode.END:
            open_loops.pop()
        elif each.opcode == Opcode.LOAD and peek is not None:
            open_loops[-1] = times, peek(each, known)
        elif each.opcode in (Opcode.SEND, Opcode.RECEIVE):
            size_bytes = bound((*each.inputs, *each.outputs)[0].size_bytes, known)
            trains[each.opcode] += times * -(-size_bytes // train_bytes)
    return Effort(instructions, max(trains.values(), default=0))

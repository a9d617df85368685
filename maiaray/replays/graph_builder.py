"""Builds a workload's replay graph: its ranks' chips, and the programs that its nodes run."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from maiaray.emulator.isa.program import Program
from maiaray.emulator.runtime.replay_graph import GraphNode, Invocation, Kind, ReplayGraph, call_key
from maiaray.errors import InputError, ProgramError
from maiaray.replays import programs
from maiaray.replays.programs import MOST_MESH_CHIPS
from maiaray.replays.workload import Workload
from maiaray.systems import System
from maiaray.systems.units import format_bytes
from maiaray.systems.wiring import Wiring

_MOST_PROGRAMS = 2000

Recipe = tuple[tuple[object, ...], Callable[[], Program], dict[str, int]]
"""What tells a program from others, what writes it, and its arguments."""


def chips_of(workload: Workload, system: System, chosen: Sequence[int] = ()) -> dict[int, int]:
    """For each rank that has nodes: the chip of its own number, or that one of `chosen`."""
    chips, last = chosen or range(Wiring(system).chips), max(workload.nodes)
    if last >= len(chips):
        nodes = workload.nodes[last]
        place = workload.place(last, nodes[0]) if nodes else workload.path
        has = "--chips names" if chosen else f"{system.name} has"
        raise InputError(f"{place}: there is no chip for rank {last}. {has} {len(chips):,}.")
    if workload.format == "chakra" and len(chosen) > last + 1:
        raise InputError(
            f"{workload.path}: rank {last + 1} is missing. --chips names {len(chosen):,} chips, "
            f"and the trace ends at rank {last}."
        )
    return {rank: chips[rank] for rank in sorted(workload.nodes)}


def graph_of(
    workload: Workload,
    system: System,
    chips: Mapping[int, int],
    run_chips: Sequence[int],
    algorithm: str = "auto",
) -> ReplayGraph:
    """`chips` has the chip of each of its ranks, and `run_chips` that of each of the run's."""
    nodes = _with_priorities(workload, system.noc.priorities)
    shapes = [_shape([chips[rank] for rank in group], system) for group in workload.groups]
    recipes: dict[tuple[int, ...], tuple[Recipe, int, GraphNode]] = {}
    messages = 0
    for rank, own in nodes.items():
        for node in own:
            if node.kind == Kind.SEND:
                messages = max(messages, node.channel + 1)
                if node.size_bytes > system.hbm.capacity_bytes:
                    raise InputError(
                        f"{workload.place(rank, node)}: {format_bytes(node.size_bytes)} does not "
                        f"fit in the {format_bytes(system.hbm.capacity_bytes)} of HBM."
                    )
            elif Kind.COMPUTE <= node.kind <= Kind.COLLECTIVE and call_key(node) not in recipes:
                recipe = _recipe(workload, node, system, chips, shapes, algorithm)
                recipes[call_key(node)] = recipe, rank, node
    if len({recipe[0] for recipe, _, _ in recipes.values()}) > _MOST_PROGRAMS:
        raise InputError(
            f"{workload.path}: has more than {_MOST_PROGRAMS:,} different collectives, by their "
            "operation, size and group. Round the sizes, or use a part of it."
        )
    written: dict[tuple[object, ...], Program] = {}
    calls = {}
    for key, ((name, write, arguments), rank, node) in recipes.items():
        try:
            if name not in written:
                written[name] = write()
        except (ProgramError, InputError) as error:
            cause = str(error).splitlines()[0]
            raise InputError(f"{workload.place(rank, node)}: {cause}") from None
        calls[key] = Invocation(written[name], arguments)
    places = {chip: rank for rank, chip in enumerate(run_chips)}
    ranks = {rank: places[chip] for rank, chip in chips.items()}
    return ReplayGraph(nodes, workload.groups, calls, len(workload.groups) + messages, ranks)


def _recipe(
    workload: Workload,
    node: GraphNode,
    system: System,
    chips: Mapping[int, int],
    shapes: Sequence[object],
    algorithm: str,
) -> Recipe:
    if node.kind == Kind.COMPUTE:
        arguments = {"flops": node.flops, "bytes": node.size_bytes}
        return (node.kind,), partial(programs.computation, system), arguments
    if node.kind != Kind.COLLECTIVE:
        write = partial(programs.transfer, system, node.kind == Kind.LOAD)
        return (node.kind,), write, {"bytes": node.size_bytes}
    meeting = workload.collectives[node.meeting]
    operation, group = meeting.operation, meeting.group
    members = [chips[rank] for rank in workload.groups[group]]
    if len(members) > MOST_MESH_CHIPS and (operation == "all-to-all" or algorithm == "direct"):
        place = workload.place(workload.groups[group][0], node)
        raise InputError(f"{place}: all may send to all only among up to {MOST_MESH_CHIPS:,}.")
    write = partial(programs.collective, system, members, meeting, algorithm)
    return (meeting._replace(group=0), shapes[group]), write, {}


def _shape(chips: Sequence[int], system: System) -> tuple[int, ...]:
    """Equal for groups that are wired alike, which can then share their programs."""
    wiring = Wiring(system)
    trays: dict[int, int] = {}
    racks: dict[int, int] = {}
    shape: list[int] = []
    for chip in chips:
        tray = trays.setdefault(chip // wiring.tray_chips, len(trays))
        rack = racks.setdefault(wiring.rack_of(chip), len(racks))
        shape += (chip % wiring.tray_chips, tray, rack)
    return tuple(shape)


def _with_priorities(workload: Workload, levels: int) -> Mapping[int, Sequence[GraphNode]]:
    """Their order is kept. Where there are more than the chip has, neighbours share a level."""
    used = sorted({node.priority for nodes in workload.nodes.values() for node in nodes})
    if 0 <= used[0] <= used[-1] < levels:
        return workload.nodes
    level = {each: n * min(levels, len(used)) // len(used) for n, each in enumerate(used)}
    return {
        rank: [node._replace(priority=level[node.priority]) for node in nodes]
        for rank, nodes in workload.nodes.items()
    }

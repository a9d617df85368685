"""The results of kernels and of the network commands, and what all launches have in common."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from rich.table import Table

from maiaray.cli.printing.brief import counted
from maiaray.cli.printing.text import print_facts, print_table, print_whole
from maiaray.systems.units import format_bytes, format_rate, format_seconds

if TYPE_CHECKING:
    from maiaray.api.collective import CollectiveRun
    from maiaray.api.replay import Replay
    from maiaray.api.run import KernelRun
    from maiaray.api.session.session import LaunchResult
    from maiaray.api.traffic import TrafficRun

_MOST_SNAPSHOTS = _MOST_PIDS = 8
_MOST_SHARES = 4
_SATURATED = 0.8


def print_kernel_run(result: KernelRun) -> None:
    count = len(result.findings)
    problems = f"{counted(count, 'problem')} found" if count else "no problem found"
    if not result.finished:
        print_facts({"Result": f"did not finish; {problems}", "Trace": result.run_dir})
        return
    verdict = {True: "matches the reference", False: "WRONG", None: "not compared with a reference"}
    facts = {"Result": f"{verdict[result.correct]}; {problems}", **_speed_facts(result)}
    times = result.time_by_operation_s
    print_summary(result, facts, {"Time": times} if len(times) > 2 else {})
    for each in result.snapshots[:_MOST_SNAPSHOTS]:
        print(f"\n{each.name} on chip {each.chip}, {each.unit}, at {format_seconds(each.time_s)}:")
        print(each.values)
    if len(result.snapshots) > _MOST_SNAPSHOTS:
        print(
            f"\n{len(result.snapshots) - _MOST_SNAPSHOTS} more are in maiaray.run(...).snapshots."
        )


def print_collective(result: CollectiveRun) -> None:
    table = Table(box=None, pad_edge=False)
    titles = ["Size", "Algorithm", "Time", "algbw GB/s", "busbw GB/s", "Retransmits", "Data"]
    shown = len(titles) - (result.correct is None)
    for title in titles[:shown]:
        table.add_column(title, justify="left" if title in ("Algorithm", "Data") else "right")
    for row in result.rows:
        rates = (f"{each / 1e9:,.2f}" for each in (row.algbw_bytes_per_s, row.busbw_bytes_per_s))
        cells = [format_bytes(row.size_bytes), row.algorithm, format_seconds(row.time_s), *rates]
        table.add_row(
            *[*cells, f"{row.retransmits:,}", "correct" if row.correct else "WRONG"][:shown]
        )
    print_whole(table)
    print()
    print_summary(result, {}, {})


def print_traffic(result: TrafficRun) -> None:
    rate = format_rate((result.network_bytes - (result.background_bytes or 0)) / result.time_s)
    packets = f"{result.data_packets:,} data packets"
    packets += " with the background's" * bool(result.background_bytes)
    facts = {
        "Time": f"{format_seconds(result.time_s)}, {rate} in all",
        "Flows": f"{result.flows:,}, in {packets}",
        "Flow time": _spread(result.flow_time_s),
    }
    if result.correct is not None:
        facts["Data"] = "correct" if result.correct else "WRONG"
    print_summary(result, facts, {})


def print_replay(result: Replay) -> None:
    kinds = ", ".join(f"{count:,} {kind}" for kind, count in result.nodes.items())
    facts = {
        "Time": format_seconds(result.time_s),
        "Nodes": f"{kinds}, on {counted(result.ranks, 'rank')}",
    }
    if result.format == "chakra":
        facts["Time"] += (
            f", with {format_seconds(result.exposed_communication_s)} of exposed communication"
        )
    for title, times in (("Flow", result.flow_time_s), ("Collective", result.collective_time_s)):
        if times:
            facts[f"{title} time"] = _spread(times)
    print_summary(result, facts, {})


def _spread(times_s: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {format_seconds(each)}" for name, each in times_s.items())


def _speed_facts(result: KernelRun) -> dict[str, str]:
    launch_s = result.time_by_operation_s["launch"]
    whole, launch = format_seconds(result.time_s), format_seconds(launch_s)
    facts = {"Time": f"{whole}, of which {launch} is the launch"}
    if result.flops_per_s:
        share = result.flops_per_s / result.peak_flops_per_s
        facts["Tensor units"] = f"{result.flops_per_s / 1e12:,.4g} TFLOP/s, {share:.1%} of peak"
    if result.hbm_bytes:
        rate = format_rate(result.hbm_bytes / result.time_s)
        facts["HBM"] = f"{format_bytes(result.hbm_bytes)} read and written, {rate}"
    return facts | {"Limit": _limit(result, launch_s)}


def _limit(result: LaunchResult, launch_s: float) -> str:
    kind, share = next(iter(result.utilisation.items()), ("", 0.0))
    if launch_s > result.time_s / 2:
        return "the launch: there is too little work to time the chip"
    if share * result.time_s > _SATURATED * (result.time_s - launch_s):
        return f"the {kind}"
    return "waiting: nothing is kept busy, so overlap more with deeper rings or larger blocks"


def print_summary(
    result: LaunchResult, facts: dict[str, str], columns: Mapping[str, Mapping[str, float]]
) -> None:
    if result.network_bytes:
        resent = f", and {result.retransmits:,} packets retransmitted" * bool(result.retransmits)
        facts["Between chips"] = format_bytes(result.network_bytes) + resent
    if result.background_bytes is not None:
        facts["Background"] = f"{format_bytes(result.background_bytes)} sent meanwhile"
    if link := result.busiest_link:
        facts["Busiest link"] = f"{link.name}, {link.utilisation:.0%} of the time"
    busy = [f"{kind} {share:.0%}" for kind, share in result.utilisation.items()]
    parts = sorted(result.energy_by_part_j.items(), key=lambda item: -item[1])
    shares = [
        f"{part.replace('_', ' ')} {each / (result.energy_j or 1):.0%}" for part, each in parts
    ]
    facts["Busiest"] = ", ".join(busy[:_MOST_SHARES])
    energy = f"{result.energy_j:.3g} J at {result.power_w:.0f} W a chip"
    facts["Energy"] = f"{energy}: {', '.join(shares[:_MOST_SHARES])}"
    print_facts(facts)
    if columns:
        _print_times(columns)
    print()
    pids = ", ".join(str(actor.pid) for actor in result.actors)
    where = f"on Ray actors (pid {pids})" if pids else "in this process"
    if len(result.actors) > _MOST_PIDS:
        where = f"on {len(result.actors)} Ray actors"
    count = f"{result.instructions:,} instructions"
    if skipped := result.instructions - result.executed_instructions:
        count += f" ({skipped:,} fast-forwarded)"
    print_facts(
        {
            "Emulated": f"{count} in {result.wall_s:.1f} s {where}",
            "Digest": result.digest,
            "Trace": result.run_dir,
        }
    )


def _print_times(columns: Mapping[str, Mapping[str, float]]) -> None:
    rows = {label: [label] for times in reversed(list(columns.values())) for label in times}
    for times in columns.values():
        for label, cells in rows.items():
            spent = times.get(label, 0.0)
            cells.extend((format_seconds(spent), f"{spent / (sum(times.values()) or 1):.0%}"))
    titles = [cell for title in columns for cell in (title, "")]
    print_table(["Where the time went", *titles], list(rows.values()))

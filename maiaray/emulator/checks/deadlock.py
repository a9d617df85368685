"""Says why nothing can happen any more: a wait that nothing will end, or a cycle of waits."""

from collections.abc import Iterable, Sequence

from maiaray.emulator.checks.stalls import Need, Stall
from maiaray.errors import ProgramError, text_table
from maiaray.systems.units import format_time

_MOST_ROWS = 12


def deadlock_error(time_ps: int, found: Sequence[Stall]) -> ProgramError:
    ordered = sorted(found, key=lambda stall: (stall.inferred, stall.chip))
    awaited = _awaited(ordered)
    unsure = {stall.chip for stall in ordered if not stall.foreseen}
    stranded = [stall for stall in ordered if stall not in awaited]
    causes = [stall for stall in stranded if stall.need.chip not in unsure]
    if not causes and (causes := _cycle(ordered, awaited)):
        queues = len({stall.queue for stall in causes})
        headline = f"{queues} queues wait for each other" if queues > 1 else "a queue awaits itself"
        note = _next_steps(causes, awaited)
    else:
        causes = [group[0] for group in _alike(causes or stranded).values()]
        headline, note = _dead_end(causes[0], causes[0].need.chip not in unsure), ""
    others = _alike(stall for stall in ordered if stall not in causes)
    groups = [[stall, *others.pop(_likeness(stall), [])] for stall in causes]
    lines = [f"Deadlock at {format_time(time_ps)}: {headline}.", *_rows(groups)]
    lines += [note] if note else []
    if others:
        lines += ["Also waiting:", *_rows(list(others.values()))]
    blamed = min(causes, key=lambda stall: (stall.inferred, stall.need.kind == "retire"))
    return ProgramError("\n".join(lines), kind="deadlock", source=blamed.source.own)


def _awaited(stalls: Sequence[Stall]) -> dict[Stall, Stall]:
    """For each stall, the one that holds what it needs soonest."""
    holders: dict[Need, Stall] = {}
    for stall in sorted(stalls, key=lambda stall: stall.need.kind == "retire"):
        for need, offer in stall.offers.items():
            if need not in holders or offer.behind < holders[need].offers[need].behind:
                holders[need] = stall
    return {stall: holders[stall.need] for stall in stalls if stall.need in holders}


def _cycle(stalls: Sequence[Stall], awaited: dict[Stall, Stall]) -> list[Stall]:
    """Each waits for the next. Empty if there is none."""
    seen: dict[Stall, Stall] = {}
    for start in stalls:
        path, stall = [], start
        while stall in awaited and stall not in seen:
            seen[stall] = start
            path.append(stall)
            stall = awaited[stall]
        if seen.get(stall) is start:
            return path[path.index(stall) :]
    return []


def _dead_end(stall: Stall, certain: bool) -> str:
    need = stall.need
    sight = "" if certain else " in sight"
    if need.kind == "signal":
        return f"nothing{sight} is left to signal {stall.semaphore}"
    own = "send to" if need.kind == "receive" else "receive from"
    return f"a {own} chip {need.chip} on channel {need.number} has no matching {need.kind}{sight}"


def _next_steps(cycle: Sequence[Stall], awaited: dict[Stall, Stall]) -> str:
    signals: dict[str, None] = {}
    sentences: dict[str, None] = {}
    for stall in cycle:
        source = awaited[stall].offers[stall.need].source
        if stall.need.kind == "signal":
            signals[f"{stall.semaphore} by {source}"] = None
        elif stall.need.kind != "retire":
            sentences[f"The matching {stall.need.kind} is at {source}."] = None
    signalled = "; ".join(list(signals)[:_MOST_ROWS]).replace("` by ", "` is signalled next by ", 1)
    return " ".join([f"{signalled}."] * bool(signals) + list(sentences))


def _likeness(stall: Stall) -> tuple[str, str]:
    return str(stall.source), stall.reason


def _alike(stalls: Iterable[Stall]) -> dict[tuple[str, str], list[Stall]]:
    groups: dict[tuple[str, str], list[Stall]] = {}
    for stall in stalls:
        groups.setdefault(_likeness(stall), []).append(stall)
    return groups


def _rows(groups: Sequence[Sequence[Stall]]) -> list[str]:
    rows = [
        (first.queue + f" (and {len(rest)} more)" * bool(rest), first.reason, str(first.source))
        for first, *rest in groups[:_MOST_ROWS]
    ]
    lines = text_table(rows)
    if len(groups) > _MOST_ROWS:
        lines.append(f"  ... and {len(groups) - _MOST_ROWS} more such rows")
    return lines

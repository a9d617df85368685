"""What differs between two runs, and where their time moved."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from maiaray.analysis.critical_path import CAUSES
from maiaray.analysis.trace_reader import TraceReader
from maiaray.systems.units import PS_PER_S, format_time

if TYPE_CHECKING:
    # It loads the models and serving, which most commands that want `figures_of` do not need.
    from maiaray.analysis.diagnosis import Diagnosis

_MOST_MOVES, _SAME = 12, 0.001
_PARTICULAR = ("slow chip", "slow link", "hot expert", "single buffer")
_OF_THE_HOST = ("wall_s", "sync_rounds", "emulations", "resumed_tasks")
_MOST_DEPTH = 3


@dataclass(frozen=True)
class Difference:
    key: str
    first: Any
    second: Any


@dataclass(frozen=True)
class TimeShift:
    """How one part of the critical path's time differs between the runs."""

    name: str
    first_ps: int
    second_ps: int
    change_ps: int


def settings_of(trace: TraceReader) -> dict[str, Any]:
    system = trace.description["system"]
    own = {"command": trace.command, "system": system["name"], "profile": system.get("profile")}
    # The same number may be spelt in two ways.
    numbers = {each["key"]: _Spelt(each["value"], each["text"]) for each in system["parameters"]}
    return own | dict(flattened(trace.settings)) | numbers


def figures_of(result: Mapping[str, Any]) -> dict[str, float]:
    """A result's numbers, with dots in the names of nested ones."""
    return {
        name: each
        for name, each in flattened(result)
        if type(each) in (int, float) and name not in _OF_THE_HOST
    }


def flattened(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, each in values.items():
        if isinstance(each, Mapping) and prefix.count(".") < _MOST_DEPTH:
            yield from flattened(each, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", each


def differences(first: Mapping[str, Any], second: Mapping[str, Any]) -> tuple[Difference, ...]:
    pairs = ((key, first.get(key), second.get(key)) for key in dict.fromkeys([*first, *second]))
    return tuple(Difference(key, _shown(a), _shown(b)) for key, a, b in pairs if a != b)


def moves(first: Diagnosis, second: Diagnosis) -> dict[str, tuple[TimeShift, ...]]:
    """Where the time moved, largest first. The shifts by cause add up to the whole difference."""
    found = {}
    for name in (
        ("cause", "operation", "chip", "link", "line") if first.path and second.path else ()
    ):
        before, after = (_times(each, name) for each in (first, second))
        names = CAUSES if name == "cause" else dict.fromkeys([*before, *after])
        pairs = ((each, before.get(each, 0), after.get(each, 0)) for each in names)
        own = [TimeShift(each, a_ps, b_ps, b_ps - a_ps) for each, a_ps, b_ps in pairs]
        own.sort(key=lambda each: -abs(each.change_ps))
        found[name] = tuple(each for each in own if each.change_ps or name == "cause")[:_MOST_MOVES]
    return found


def sentence_of(
    times_s: tuple[float, float],
    both: tuple[Diagnosis, Diagnosis],
    moved: Mapping[str, tuple[TimeShift, ...]],
) -> tuple[str, str | None]:
    """A summary, and its subject: a cause, or a finding that only the slower run has."""
    first_ps, second_ps = (round(each * PS_PER_S) for each in times_s)
    change_ps, first = second_ps - first_ps, format_time(first_ps)
    if abs(change_ps) <= _SAME * first_ps or not first_ps:
        return f"The second run takes {format_time(second_ps)}, and the first {first}.", None
    change = f"{format_time(abs(change_ps))} {'more' if change_ps > 0 else 'less'}"
    sentence = (
        f"The second run takes {change}, {second_ps / first_ps:.3g} times the first's {first}"
    )
    if not moved:
        return f"{sentence}.", None
    quick, slow = (each.verdict for each in (both if change_ps > 0 else both[::-1]))
    main = max(moved["cause"], key=lambda each: each.change_ps * change_ps)
    sentence += f", and {main.change_ps / change_ps:.0%} of that is {main.name}."
    if slow.kind in _PARTICULAR and (slow.kind, slow.subject) != (quick.kind, quick.subject):
        return f"{sentence} Only in the slower: {slow.sentence}", slow.kind
    return sentence, main.name


def _times(diagnosis: Diagnosis, name: str) -> dict[str, int]:
    assert diagnosis.path is not None
    if name == "line":
        times = diagnosis.path.time_by("file", "line")
        return {f"{file}:{line}": ps for (file, line), ps in times.items()}
    return {str(key): ps for key, ps in diagnosis.path.time_by(name).items()}


@dataclass(frozen=True)
class _Spelt:
    value: Any
    text: str = field(compare=False)


def _shown(value: Any) -> Any:
    return value.text if isinstance(value, _Spelt) else value

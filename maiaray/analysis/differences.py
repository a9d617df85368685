"""What differs between two runs: their settings, their answers, and where their time went."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from maiaray.analysis.critical_path import CAUSES
from maiaray.analysis.diagnosis import Diagnosis
from maiaray.analysis.trace_reader import TraceReader
from maiaray.errors import InputError
from maiaray.inputs.json_fields import flattened
from maiaray.systems.units import PS_PER_S, format_time

_MOST_MOVES, _SAME = 12, 0.001
_PARTICULAR = ("slow chip", "slow link", "hot expert", "single buffer")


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


def differences(first: Mapping[str, Any], second: Mapping[str, Any]) -> tuple[Difference, ...]:
    pairs = ((key, first.get(key), second.get(key)) for key in dict.fromkeys([*first, *second]))
    return tuple(Difference(key, _shown(a), _shown(b)) for key, a, b in pairs if a != b)


def moves(first: Diagnosis, second: Diagnosis) -> dict[str, tuple[TimeShift, ...]]:
    """Where the time moved, largest first. The shifts by cause add up to the whole difference."""
    if first.path is None or second.path is None:
        return {}
    found = {}
    for name in ("cause", "operation", "chip", "link", "line"):
        before, after = first.path.named_times(name), second.path.named_times(name)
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


def agreement(first: TraceReader, second: TraceReader) -> tuple[bool | None, float | None]:
    """Whether the tokens are the same in the steps that both took, and the largest gap of logits.

    Both are None unless the runs are finished generations from the same prompts.
    """
    both = first, second
    if any(each.command != "generate" or not each.result for each in both):
        return None, None
    if first.settings.get("prompt_tokens") != second.settings.get("prompt_tokens"):
        return None, None
    try:
        pairs = list(zip(*map(_sequences, both), strict=True))
        same = all(
            a == b
            for one, other in pairs
            for a, b in zip(one["tokens"], other["tokens"], strict=False)
        )
        return same, max((gap for pair in pairs for gap in _gaps(*pair)), default=None)
    except (AttributeError, LookupError, TypeError, ValueError):
        raise InputError(
            f"The run in {first.folder} or {second.folder} is damaged: "
            "its sequences cannot be read."
        ) from None


def _sequences(trace: TraceReader) -> Iterator[dict[str, Any]]:
    for each, forced in zip(trace.result["sequences"], trace.settings["force_tokens"], strict=True):
        yield {**each, "fed": [*forced, *each["tokens"][len(forced) :]]}


def _gaps(one: dict[str, Any], other: dict[str, Any]) -> Iterator[float]:
    """Once they have been fed different tokens, their logits answer different questions."""
    steps = zip(one["top_logits"], other["top_logits"], one["fed"], other["fed"], strict=False)
    for ours, theirs, our_token, their_token in steps:
        yield from (abs(ours[token] - theirs[token]) for token in ours.keys() & theirs.keys())
        if our_token != their_token:
            return


@dataclass(frozen=True)
class _Spelt:
    value: Any
    text: str = field(compare=False)


def _shown(value: Any) -> Any:
    return value.text if isinstance(value, _Spelt) else value

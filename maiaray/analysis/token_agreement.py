"""Whether two generations gave the same answers."""

from collections.abc import Iterator
from typing import Any

from maiaray.analysis.trace_reader import TraceReader
from maiaray.errors import InputError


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

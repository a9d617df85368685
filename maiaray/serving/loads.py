"""Requests that are made up, and the pace at which any come."""

from dataclasses import dataclass, replace

import numpy as np

from maiaray.errors import InputError
from maiaray.serving.requests import LONGEST_NS, NONE, NS_PER_S, Integers, Prefixes, Requests

Range = tuple[int, int]
"""Drawn evenly, both ends included."""


@dataclass(frozen=True)
class Recipe:
    count: int
    """Of sessions."""
    input_tokens: Range
    output_tokens: Range
    prefix_tokens: int = 0
    """With which all first prompts begin."""
    turns: Range = (1, 1)
    turn_tokens: Range = (0, 0)
    """What a later turn adds to the prompt and the answer before it."""
    pause_ns: Range = (0, 0)


def generate_requests(recipe: Recipe, seed: int) -> Requests:
    """All at once, session by session."""
    random = np.random.default_rng([seed, 0])

    def draw(bounds: Range, count: int) -> Integers:
        return random.integers(*bounds, count, endpoint=True)

    turns = draw(recipe.turns, recipe.count)
    sessions, firsts = np.repeat(np.arange(recipe.count), turns), np.cumsum(turns) - turns
    numbers = np.arange(len(sessions))
    opens = numbers == firsts[sessions]
    outputs, added = (
        draw(recipe.output_tokens, len(numbers)),
        draw(recipe.turn_tokens, len(numbers)),
    )
    added[opens] = draw(recipe.input_tokens, recipe.count)
    before = np.cumsum(added + outputs) - added - outputs
    prefixes = None
    if recipe.prefix_tokens:
        offsets = np.concatenate([[0], np.cumsum(opens)])
        prefixes = Prefixes(recipe.prefix_tokens, offsets, np.zeros(recipe.count, np.int64))
    return Requests(
        arrival_ns=np.zeros_like(numbers),
        input_tokens=before - before[firsts][sessions] + added,
        output_tokens=outputs,
        row=numbers,
        session=sessions if recipe.turns[1] > 1 else np.full_like(numbers, NONE),
        parent=np.where(opens, NONE, numbers - 1),
        pause_ns=draw(recipe.pause_ns, len(numbers)) * ~opens,
        prefixes=prefixes,
    )


def own_rate(requests: Requests) -> float | None:
    """Requests without a parent, a second. None if they come all at once."""
    times_ns = requests.arrival_ns[requests.parent == NONE]
    span_ns = int(times_ns[-1] - times_ns[0])
    return (len(times_ns) - 1) * NS_PER_S / span_ns if span_ns else None


def at_rate(requests: Requests, rate: float, burstiness: float | None, seed: int) -> Requests:
    """A log's own gaps are scaled, unless it has none or there is a `burstiness`.

    That is the gaps' deviation over their mean: 0 is even, and 1 a Poisson process.
    """
    roots, own = requests.parent == NONE, own_rate(requests)
    if own is not None and burstiness is None:
        times_ns = requests.arrival_ns * (own / rate)
    else:
        spread = 1 if burstiness is None else burstiness**2
        gaps, random = roots.astype(float), np.random.default_rng([seed, 1])
        if spread:
            gaps[roots] = random.gamma(1 / spread, spread, roots.sum())
        times_ns = (np.cumsum(gaps) - gaps[0]) * (NS_PER_S / rate)
    if times_ns.max() > LONGEST_NS:
        raise InputError(f"At {rate:g} a second, the requests would take over 31 years to arrive.")
    return replace(requests, arrival_ns=np.rint(times_ns).astype(np.int64))

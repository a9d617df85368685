"""A step: the tokens that one launch takes, cut into micro-batches, and what its program needs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from maiaray.errors import InputError
from maiaray.lang import ceil_div
from maiaray.models.parallel.layout import Layout
from maiaray.models.spec.model import ModelSpec

_MOST_ROWS = 1 << 14
"""In a micro-batch. More would only take working space."""
_LEAST_ROWS, _LEAST_EXPERT_ROWS = 512, 128
"""With fewer, a micro-batch waits for the weights that it reads again."""
_TURNS_PER_STAGE = 4
SHORT_CONTEXTS = (1280, 2560)
BRIEF_CONTEXT = 16384
_MOST_OCCURRENCES = 100_000
"""Of one operation in a launch."""


class Chunk(NamedTuple):
    """Neighbouring tokens of one sequence."""

    sequence: int
    start: int
    stop: int
    answered: bool = True
    """The token after it is wanted."""

    @property
    def tokens(self) -> int:
        return self.stop - self.start


class Span(NamedTuple):
    """Over a step's groups and micro-batches."""

    least: int
    most: int


class Counts(NamedTuple):
    rows: int
    decodes: int
    """Chunks of one token, which come first."""
    prefills: int
    answers: int


class KvTraffic(NamedTuple):
    """The most KV that a chip hands to the other pool in a step, or takes from it."""

    messages: int = 0
    slots: int = 0
    entries: int = 0


@dataclass(frozen=True)
class Step:
    """All that a step's programs depend on. Tables tell them the rest."""

    turns: int
    lanes: int
    """Micro-batches in a turn. With two, one computes while the other communicates."""
    spans: tuple[Span, ...]
    """Of each of the `Counts`."""
    longest_chunk: int
    context: int
    """No decode has more. A short one is read by fewer clusters."""
    expanded: int
    """The most context that latent attention expands for a prefill."""
    brief: bool
    """The decodes are mostly too short to be worth cutting up, only to read from near memory."""
    handed: KvTraffic = KvTraffic()  # noqa: RUF009
    top_k: int = 1
    """The most candidates that a sequence samples from. With 1, all are greedy."""

    @property
    def micro_batches(self) -> int:
        return self.turns * self.lanes

    @property
    def most(self) -> Counts:
        return Counts(*(span.most for span in self.spans))


@dataclass(frozen=True)
class Batch:
    step: Step
    chunks: list[list[list[Chunk]]]
    """By group and micro-batch, in the order of their rows."""


def counts_of(chunks: Sequence[Chunk]) -> Counts:
    tokens = [each.tokens for each in chunks]
    rows, decodes = sum(tokens), tokens.count(1)
    return Counts(rows, decodes, len(chunks) - decodes, len(answered(chunks)))


def answered(chunks: Sequence[Chunk]) -> list[int]:
    """The places of those whose logits are computed. For a single token they always are."""
    return [place for place, each in enumerate(chunks) if each.answered or each.tokens == 1]


def plan_batch(
    config: ModelSpec, layout: Layout, groups: list[list[Chunk]], micro_batches: int | None
) -> Batch:
    """`groups` has the chunks of each data-parallel rank."""
    rows = max(sum(each.tokens for each in group) for group in groups)
    turns, lanes = turns_and_lanes(config, layout, rows, micro_batches)
    if turns * lanes > (most := _MOST_OCCURRENCES // (2 * len(config.layers) + 1)):
        raise InputError(
            f"The step would take {turns * lanes:,} micro-batches, and this model can have "
            f"{most:,}. Give it fewer tokens, or fewer --micro-batches."
        )
    cut = [_cut(group, turns * lanes) for group in groups]
    counts = [counts_of(micro) for group in cut for micro in group]
    spans = tuple(Span(min(each), max(each)) for each in zip(*counts, strict=True))
    prefills = [each for group in cut for micro in group for each in micro if each.tokens > 1]
    longest = max((each.tokens for each in prefills), default=0)
    expands = any(each.compressed for each in config.cache_groups)
    context = max((each.stop for each in prefills), default=0) * expands
    decoded = [c.stop for group in cut for run in group for c in run if c.tokens == 1]
    bound = context_bound(config, max(decoded, default=0))
    brief = sum(decoded) < BRIEF_CONTEXT * len(decoded)
    # In powers of two, so that the chunks of a long prompt share programs.
    expanded = context and 1 << (context - 1).bit_length()
    return Batch(Step(turns, lanes, spans, longest, bound, expanded, brief), cut)


def context_bound(config: ModelSpec, longest_decode: int) -> int:
    return next((each for each in SHORT_CONTEXTS if longest_decode <= each), config.max_context)


def turns_and_lanes(
    config: ModelSpec, layout: Layout, rows: int, micro_batches: int | None
) -> tuple[int, int]:
    communicates = layout.stage_chips > 1
    if micro_batches is not None:
        count = min(micro_batches, rows)
        lanes = 2 if communicates and count % 2 == 0 and count >= 2 * layout.pp else 1
        return count // lanes, lanes
    least = _LEAST_ROWS
    if experts := config.experts:
        choices = layout.dp * experts.router.chosen
        least = max(least, _LEAST_EXPERT_ROWS * experts.count // choices)
    turns = min(max(rows // least, 1), _TURNS_PER_STAGE * layout.pp) if layout.pp > 1 else 1
    lanes = 2 if communicates and rows >= turns * 4 * least else 1
    return max(turns, ceil_div(rows, lanes * _MOST_ROWS)), lanes


def _cut(chunks: list[Chunk], count: int) -> list[list[Chunk]]:
    """Into that many runs of equal numbers of tokens. A sequence's tokens keep their order."""
    total, taken = sum(each.tokens for each in chunks), 0
    runs: list[list[Chunk]] = [[] for _ in range(count)]
    run = free = 0
    for chunk in chunks:
        rest = chunk
        while tokens := rest.tokens:
            if not free:
                run = taken * count // total
                free = ceil_div((run + 1) * total, count) - taken
            if tokens <= free:
                runs[run].append(rest)
                taken, free = taken + tokens, free - tokens
                break
            runs[run].append(rest._replace(stop=rest.start + free, answered=False))
            rest, taken, free = rest._replace(start=rest.start + free), taken + free, 0
    return [sorted(run, key=lambda each: each.tokens > 1) for run in runs]

"""From tokens to vectors, and from logits back to a token.

A candidate is a logit and its token. Among equal logits, the lowest token ranks first.
"""

from typing import NamedTuple

from maiaray.kernels.rows import holds_a_row, map_rows, piece_length, rows_per_tile
from maiaray.kernels.workspace import Picked, Workspace, nth
from maiaray.lang import Int, Tensor, Value, ceil_div, fp32, high

SEEN, BANNED = 1, 2
"""A token's mark: the sequence has had it; or it may not come next. Any other token has 0."""
_BANNED_LOGIT = -1e30
"""Finite, so that a checkpoint's own infinities still show."""


class SamplingRow(NamedTuple):
    """A sequence's row of the sampling table. By default it takes the best token."""

    temperature: float = 1
    top_k: int = 1
    top_p: float = 1
    draw: float = 0
    """A random number from 0 to 1."""


def copy_rows(space: Workspace, rows: Picked, out: Tensor) -> None:
    """By way of the clusters, whose DMA engines share the work."""
    count = out.shape[0]
    most = space.activations.staged.slot_bytes // high(out[:1].size_bytes)
    if most < 1:
        raise space.too_small(f"one row of {rows.name}")
    share = min(ceil_div(high(count), space.kernel.cluster.count), most)
    for item in space.dealt(ceil_div(count, share)):
        ours = nth(item, share)
        space.results.cluster_dma.copy(space.activations.stage(rows[ours])[0], out[ours])


def best_of_logits(
    space: Workspace,
    logits: Tensor,
    first_token: Int,
    best: Tensor,
    marks: Tensor | None = None,
    repetition_penalty: float = 1,
) -> None:
    """`best` is (rows, count, 2), and gets each row's best candidates, the best first.

    `marks` has one for each logit. Those of tokens that were seen are penalised first.
    """
    inputs = [logits] if marks is None else [logits, marks]
    rows, columns, count = logits.shape[0], high(logits.shape[1]), high(best.shape[1])
    fitting = rows_per_tile(space, [each[:, :1] for each in inputs], [best[:, :0]])
    pieces = ceil_div(columns, max(fitting - 1, 1))
    if columns // pieces < count:
        space.cut_finer(f"a row of logits from which to take the best {count}")
        pieces = max(columns // count, 1)  # Fewer tiles then take part.
    candidates = best[:, None]
    if pieces > 1:
        candidates = space.kernel.device.buffer((high(rows), pieces, count, 2), fp32)[:rows]
    space.launch(logits)
    for piece in space.kernel.loop(pieces):
        first = piece * columns // pieces
        # Spelt so that its bounds are plain to see.
        width = columns // pieces + ((piece + 1) * columns // pieces - first > columns // pieces)

        def program(
            values: Value, marked: Value | None = None, token: Int = first_token + first
        ) -> Value:
            if marked is not None:
                values = _penalised(values, marked, repetition_penalty)
            top, places = values.top_k(count)
            return _paired(top, places + token)

        own = [each[:, first : first + width] for each in inputs]
        map_rows(space, program, own, [candidates[:, piece]], launches=False)
    if pieces > 1:
        _merge(space, _few_lists(space, candidates, []), best)


def choose_token(
    space: Workspace, candidates: Tensor, sampling: Tensor | None, tokens: Tensor
) -> None:
    """`candidates` is (rows, lists, count, 2), in rising ranges of tokens.

    `sampling` has a `SamplingRow` for each, with a top-k up to that count. Without it, the count is
    1 and all rows take their best token.
    """

    def program(pairs: Value, row: Value | None = None) -> Value:
        logits, choices = _best(pairs, high(candidates.shape[2]))
        if row is None:
            return choices
        temperature, top_k, top_p, draw = (row.columns(at, at + 1) for at in range(4))
        weights = ((logits - logits.max()) / temperature).exp() * (logits.positions() < top_k)
        weights = weights * (weights.cumsum() - weights < weights.sum() * top_p)
        passed = weights.cumsum() < draw * weights.cumsum().max()
        return choices.take(passed.sum())

    rows = [sampling] if sampling else []
    inputs = [_few_lists(space, candidates, rows), *rows]
    map_rows(space, program, inputs, [tokens[:, None]])


def _penalised(logits: Value, marks: Value, penalty: float) -> Value:
    if penalty != 1:
        lowered = (logits < 0).choose(logits * penalty, logits / penalty)
        logits = (marks >= SEEN).choose(lowered, logits)
    return (marks >= BANNED).choose(_BANNED_LOGIT, logits)


def _best(pairs: Value, count: int) -> tuple[Value, Value]:
    rows, lists, each, _ = pairs.shape
    logits, tokens = (pairs.columns(at, at + 1).reshape(rows, lists * each) for at in range(2))
    top, places = logits.top_k(count)
    return top, tokens.take(places)


def _merge(space: Workspace, lists: Tensor, best: Tensor, launches: bool = True) -> None:
    count = high(best.shape[1])
    map_rows(space, lambda pairs: _paired(*_best(pairs, count)), [lists], [best], launches=launches)


def _few_lists(space: Workspace, lists: Tensor, beside: list[Tensor]) -> Tensor:
    """Merges neighbouring lists of candidates, until a tile holds a row's with those `beside`."""
    rows, (most_rows, length, count, _) = lists.shape[0], map(high, lists.shape)
    if length == 1 or holds_a_row(space, [lists, *beside], []):
        return lists
    each = max(piece_length(space, length, lambda some: ([lists[:, some], *beside], [])), 2)
    fewer = ceil_div(length, each)
    merged = space.kernel.device.buffer((most_rows, fewer, count, 2), fp32)[:rows]
    space.launch(lists)
    for run in space.kernel.loop(fewer):
        _merge(space, lists[:, nth(run, each)], merged[:, run], launches=False)
    return _few_lists(space, merged, beside)


def _paired(logits: Value, tokens: Value) -> Value:
    return logits.reshape(*logits.shape, 1).join(tokens.reshape(*tokens.shape, 1))

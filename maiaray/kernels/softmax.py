"""A softmax that takes its keys a block at a time."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from maiaray.kernels.workspace import Workspace
from maiaray.lang import Int, Tensor, Value, bf16, fp32

STATE_EXTRAS = 2
"""After a query's weighted sum of values come its highest score and its sum of weights."""

_BELOW_ANY_SCORE = -1e30
"""Finite, so that a block in which a query sees nothing leaves its state as it was."""


class Scoring(NamedTuple):
    scale: float
    window: Int | None = None
    """How many keys a query sees, its own included."""
    sinks: Tensor | None = None
    """For each head, the score of a key that has no value."""
    adjust: Callable[[Value], Value] | None = None
    """Of the scaled scores, before any mask."""


class RunningSoftmax:
    """A tile's queries, (tokens, heads, width), with what their keys so far add up to."""

    def __init__(self, space: Workspace, queries: Tensor, width: int, scoring: Scoring) -> None:
        """`width` is that of the values."""
        self._space, self._queries, self._width, self._scoring = space, queries, width, scoring
        self.state = space.sums.next((*queries.shape[:2], width + STATE_EXTRAS), fp32)
        space.kernel.tile.vector.run(lambda: (0.0, _BELOW_ANY_SCORE, 0.0), [], self._parts())

    def attend(self, block: Sequence[Tensor], visible: Int | None = None) -> None:
        """Take in a block's keys and values. Token t's own is at `visible + t`; or it sees all."""
        keys, values = block
        tile, (scale, window, _, adjust) = self._space.kernel.tile, self._scoring
        shape = (*self._queries.shape[:2], keys.shape[0])
        scores, weights = self._space.results.held.next_parts([(shape, fp32), (shape, bf16)])
        tile.tensor.multiply(self._flat(self._queries), keys, self._flat(scores), transposed=True)

        def update(score: Value, total: Value, top: Value, mass: Value) -> tuple[Value, ...]:
            score = adjust(score * scale) if adjust else score * scale
            if visible is not None:
                key, own = score.positions(2), score.positions(0) + visible
                seen = key <= own if window is None else (key <= own) * (key > own - window)
                score = seen.choose(score, float("-inf"))
            new_top = top.maximum(score.max())
            weight, fade = (score - new_top).exp(), (top - new_top).exp()
            return weight, total * fade, new_top, mass * fade + weight.sum()

        tile.vector.run(update, [scores, *self._parts()], [weights, *self._parts()])
        total = self._flat(self.state)[:, : self._width]
        tile.tensor.multiply(self._flat(weights), values, total, accumulate=True)

    def normalise(self, out: Tensor, sinks: Sequence[Tensor]) -> None:
        self._space.kernel.tile.vector.run(normalised, [*self._parts(), *sinks], out)

    def _parts(self) -> list[Tensor]:
        state, width = self.state, self._width
        return [state[..., :width], state[..., width:-1], state[..., -1:]]

    def _flat(self, tensor: Tensor) -> Tensor:
        return tensor.reshape(tensor.shape[0] * tensor.shape[1], tensor.shape[2])


def normalised(total: Value, top: Value, mass: Value, sink: Value | None = None) -> Value:
    return total / (mass if sink is None else mass + (sink - top).exp())


def merged(states: Value, width: int) -> tuple[Value, Value, Value]:
    """One state from those along the last axis but one."""
    top, mass = (states.columns(width + at, width + at + 1) for at in range(STATE_EXTRAS))
    highest = top.max(-2)
    fade = (top - highest).exp()
    return (states.columns(0, width) * fade).sum(-2), highest, (mass * fade).sum(-2)

"""The vector program that adds a sum to the residual stream, and norms that for what follows."""

from collections.abc import Sequence
from typing import NamedTuple

from maiaray.kernels.calls import RmsNorm
from maiaray.kernels.rows import map_rows
from maiaray.lang import Int, Tensor, Value, high
from maiaray.models.layers.context import LayerContext
from maiaray.models.layers.weight_layout import NORMS
from maiaray.models.spec.layer import Norm
from maiaray.models.spec.norms import RootMeanSquare


class Addition(NamedTuple):
    """`total = residual + share * after(sum(terms))`"""

    terms: Sequence[Tensor]
    after: Norm | None
    share: float
    residual: Tensor | None
    total: Tensor


def add_and_norm(
    stage: LayerContext,
    addition: Addition,
    number: Int,
    norms: Sequence[Norm | None],
    outs: list[Tensor],
) -> None:
    """Entry `number` of the stack has the vectors of `norms`, and then those of `after`."""
    terms, after, share, residual, total = addition
    width, vectors = stage.config.width, stage.resident.vector(NORMS, number)
    counts = [len(each.tensors) if each else 0 for each in (*norms, after)]
    shared = [vectors[: sum(counts) * width]] if vectors and sum(counts) else []
    only = norms[0] if len(norms) == 1 and not after else None
    if only and isinstance(only.function, RootMeanSquare):
        epsilon = only.function.epsilon
        call = RmsNorm(
            stage.space, tuple(terms), share, residual, shared[0], epsilon, total, outs[0]
        )
        stage.replacer.write(call)
        return

    def program(*values: Value) -> list[Value]:
        def normed(place: int, norm: Norm | None, rows: Value) -> Value:
            first = sum(counts[:place]) * width
            own = (
                values[-1].columns(first, first + counts[place] * width) if counts[place] else None
            )
            return apply_norm(norm, rows, own) if norm else rows

        summed = normed(len(norms), after, sum(values[1 : len(terms)], values[0]))
        summed = summed if share == 1 else summed * share
        summed = summed + values[len(terms)] if residual else summed
        return [summed, *(normed(place, each, summed) for place, each in enumerate(norms))]

    inputs = [*terms, *filter(None, [residual])]
    map_rows(stage.space, program, inputs, [total, *outs[: len(norms)]], shared)


def apply_norm(norm: Norm, values: Value, vectors: Value | None) -> Value:
    """`vectors` has those of its tensors end to end."""
    width, count = high(values.shape[-1]), len(norm.tensors)
    own = [] if vectors is None else [vectors]
    if count > 1:
        own = [own[0].columns(n * width, (n + 1) * width) for n in range(count)]
    return norm.function(values, *own)

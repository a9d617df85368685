"""Which experts tokens go to, where no router computes it: drawn, or replayed from a run."""

import hashlib
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from maiaray.errors import InputError, quote
from maiaray.models.spec.layer import ExpertSpec

Integers = NDArray[np.int64]
Routing = Callable[[int, Integers, Integers], Integers]
"""From a layer, and the sequence and position of each token, to a row of experts for each."""

TABLE = "routing"

_USUAL_SKEW, _MOST_SKEW = 0.8, 16
_ROWS_AT_ONCE = 4096


def choose_routing(choice: str | os.PathLike[str], experts: ExpertSpec, seed: int) -> Routing:
    name, colon, given = str(choice).strip().lower().partition(":")
    if isinstance(choice, str) and name == "uniform" and not colon:
        return partial(_drawn, experts, seed, 0)
    if not (isinstance(choice, str) and name == "skewed"):
        return _Replayed(Path(os.path.expanduser(choice)), experts)  # noqa: PTH111
    try:
        skew = float(given) if colon else _USUAL_SKEW
    except ValueError:
        skew = -1
    if not 0 <= skew <= _MOST_SKEW:
        raise InputError(
            f"--routing skewed:S takes an S from 0 to {_MOST_SKEW}, not {quote(given)}."
        )
    return partial(_drawn, experts, seed, skew)


def mark_of_routing(choice: str) -> str:
    """A hash of a recorded routing; empty for one that is drawn."""
    file = Path(os.path.expanduser(choice), f"{TABLE}.arrow")  # noqa: PTH111
    return hashlib.sha256(file.read_bytes()).hexdigest() if os.path.isfile(file) else ""  # noqa: PTH113


def _drawn(
    experts: ExpertSpec, seed: int, skew: float, layer: int, ids: Integers, positions: Integers
) -> Integers:
    """In each layer the experts are ranked anew, and the n-th is drawn with the weight n^-skew."""
    count, router, random = experts.count, experts.router, np.random.default_rng([seed, layer])
    popularity = -skew * np.log(random.permutation(count) + 1)
    # In an order that no layout changes.
    order = np.lexsort((positions, ids))
    chosen = np.empty((len(ids), router.chosen), np.int64)
    for first in range(0, len(order), _ROWS_AT_ONCE):
        rows = order[first : first + _ROWS_AT_ONCE]
        # The best few after Gumbel noise are a draw without replacement.
        scores = popularity + random.gumbel(size=(len(rows), count))
        if router.chosen_groups < router.groups:
            grouped = scores.reshape(len(rows), router.groups, -1)
            merits = np.partition(grouped, -2)[..., -2:].sum(-1)
            grouped[merits < np.sort(merits)[:, -router.chosen_groups, None]] = -np.inf
        chosen[rows] = np.argpartition(scores, -router.chosen)[:, -router.chosen :]
    return chosen


class _Replayed:
    """Sequences and positions that the run did not have start over from its first."""

    def __init__(self, folder: Path, experts: ExpertSpec) -> None:
        sequence, position, layer, choice, expert = _read_columns(folder)
        layers, chosen = experts.layers, experts.router.chosen
        self._places = {number: place for place, number in enumerate(layers)}
        self._lengths = np.unique(sequence, return_counts=True)[1] // (len(layers) * chosen)
        self._firsts = np.cumsum(self._lengths) - self._lengths
        order = np.lexsort((choice, layer, position, sequence))
        shape = (self._lengths.sum(), len(layers), chosen)
        if not (
            len(order) == np.prod(shape)
            and (layer[order].reshape(shape) == np.array(layers)[:, None]).all()
            and (choice[order].reshape(shape) == np.arange(chosen)).all()
            and 0 <= expert.min() <= expert.max() < experts.count
            and np.diff(np.sort(expert[order].reshape(shape))).all()
        ):
            raise InputError(
                f"The routing in {folder} is not of this model, which sends each token to {chosen} "
                f"of {experts.count} experts in {len(layers)} layers."
            )
        self._experts = expert[order].reshape(shape)

    def __call__(self, layer: int, sequences: Integers, positions: Integers) -> Integers:
        own = sequences % len(self._lengths)
        chosen: Integers = self._experts[
            self._firsts[own] + positions % self._lengths[own], self._places[layer]
        ]
        return chosen


def _read_columns(folder: Path) -> list[Integers]:
    path = folder / f"{TABLE}.arrow"
    if not os.path.isfile(path):  # noqa: PTH113
        raise InputError(
            f"--routing takes uniform, skewed, skewed:S or the folder of a run; "
            f"not {quote(str(folder))}."
        )
    try:
        table = pa.ipc.open_file(str(path)).read_all()
        names = ("sequence", "position", "layer", "choice", "expert")
        columns = [table[name].to_numpy().astype(np.int64, casting="safe") for name in names]
    except (pa.ArrowException, OSError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged: {error}") from None
    if not len(table):
        raise InputError(
            f"{folder} holds no routing. `generate` with a mixture of experts records it."
        )
    return columns

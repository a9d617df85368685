"""Which experts tokens go to, and how many each gets.

Where no router computes that, it is drawn, or replayed from a run.
"""

import hashlib
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from maiaray.emulator.trace.words import Columns
from maiaray.errors import InputError, quote
from maiaray.models.layers import moe as tables
from maiaray.models.parallel.sharding import even_part
from maiaray.models.spec.layer import ExpertSpec
from maiaray.models.stage.step import Batch, Chunk
from maiaray.runner.deployment import Deployment, Tables, Worker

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


@dataclass(frozen=True)
class ExpertLoad:
    """Each is the mean over the routed layers."""

    expert_imbalance: float
    """The busiest expert's tokens over the mean."""
    chip_imbalance: float
    """The same for the runs of experts that `--ep` makes."""
    active_experts: float


def expert_load(counts: Integers, ep: int) -> ExpertLoad:
    """`counts` is (layers, experts)."""
    by_chip = sums_by_chip(counts, ep)
    experts, chips = (float((each.max(1) / each.mean(1)).mean()) for each in (counts, by_chip))
    return ExpertLoad(experts, chips, float((counts > 0).sum(1).mean()))


def sums_by_chip(counts: Integers, ep: int) -> Integers:
    """Over each of the `ep` runs of experts, which are the last axis."""
    firsts = [even_part(counts.shape[-1], ep, n).start for n in range(ep)]
    return np.add.reduceat(counts, firsts, -1)


def count_choices(experts: ExpertSpec, batch: Batch, routing: Routing | None) -> Integers:
    """(DP ranks, micro-batches, routed layers, experts). Zeros if the chips are to find them."""
    runs = [run for group in batch.chunks for run in group]
    counts = np.zeros((len(runs), len(experts.layers), experts.count), np.int64)
    if routing is not None:
        sequences, positions = _rows_of([chunk for run in runs for chunk in run])
        owners = np.repeat(np.arange(len(runs)), [sum(c.tokens for c in run) for run in runs])
        for place, layer in enumerate(experts.layers):
            cells = owners[:, None] * experts.count + routing(layer, sequences, positions)
            found = np.bincount(cells.ravel(), minlength=counts[:, 0].size)
            counts[:, place] = found.reshape(len(runs), -1)
    return counts.reshape(len(batch.chunks), -1, *counts.shape[1:])


def expert_tables(pool: Deployment, chip: Worker, counts: Integers) -> Tables:
    """What a chip's routers and its peers' messages leave in its control buffers."""
    layout, own, experts = pool.layout, chip.shard.physical, pool.plan.config.experts
    if not (experts and (layers := chip.shard.routed_layers)):
        return {}
    first = experts.layers.index(layers[0])
    members = counts[chip.place.replica :: layout.replicas, :, first : first + len(layers)]
    members = members[..., pool.plan.placement.logical]
    sent, taken = members[chip.place.dp], members[..., own.start : own.stop]
    earlier = members[..., : own.start].sum(-1, keepdims=True)
    found = {
        tables.SENT_COUNTS: sent,
        tables.SENT_STARTS: _starts(sent),
        tables.ARRIVALS: np.moveaxis(earlier + _starts(taken), 0, -2),
        tables.TAKEN_COUNTS: taken.sum(0),
        tables.TAKEN_STARTS: _starts(taken.sum(0)),
    }
    return {name: table.astype(np.int32) for name, table in found.items()}


def recorded_choices(
    pool: Deployment, batch: Batch, contents: Mapping[tuple[int, str], bytes]
) -> Iterator[Columns]:
    """Rows of the trace's routing table, from what the chips' routers wrote."""
    for chip in pool.chips:
        layers = chip.shard.routed_layers
        if chip.place.tp or not layers:
            continue
        shape = (batch.step.micro_batches, len(layers), batch.step.most.rows, -1)
        written = np.frombuffer(contents[chip.rank, tables.CHOICES], np.int32).reshape(shape)
        for chunks, chosen in zip(batch.chunks[chip.dp_rank], written, strict=True):
            if chunks:
                sequences, positions = _rows_of(chunks)
                layer, row, choice = np.indices(chosen[:, : len(sequences)].shape).reshape(3, -1)
                yield {
                    "sequence": sequences[row],
                    "position": positions[row],
                    "layer": np.array(layers)[layer],
                    "choice": choice,
                    "expert": np.array(pool.plan.placement.logical)[chosen[layer, row, choice]],
                }


def _rows_of(chunks: list[Chunk]) -> tuple[Integers, Integers]:
    sequences = np.repeat([each.sequence for each in chunks], [each.tokens for each in chunks])
    return sequences, np.concatenate([np.arange(each.start, each.stop) for each in chunks])


def _starts(counts: Integers) -> Integers:
    return np.concatenate([np.zeros_like(counts[..., :1]), counts.cumsum(-1)], -1)

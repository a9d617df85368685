"""Which experts tokens go to, and how many each gets.

Where no router computes that, it is drawn, or replayed from a run.
"""

import hashlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from maiaray.emulator.trace.words import Columns
from maiaray.errors import InputError, quote
from maiaray.kernels.workspace import nth
from maiaray.models.layers import moe as tables
from maiaray.models.parallel.placement import ExpertLoads
from maiaray.models.parallel.sharding import even_part
from maiaray.models.spec.layer import ExpertSpec
from maiaray.models.stage.step import Batch, Chunk, rows_of
from maiaray.runner.deployment import Deployment, Tables, Worker

Integers = NDArray[np.int64]


class Routing(Protocol):
    def __call__(self, layer: int, sequences: Integers, positions: Integers) -> Integers:
        """A row of experts for each token."""

    def sample(self, layer: int) -> Integers:
        """The same for many tokens, which are typical of the layer."""


TABLE = "routing"

_USUAL_SKEW, _MOST_SKEW = 0.8, 16
_ROWS_AT_ONCE = _SAMPLED_ROWS = 4096


def choose_routing(choice: str | os.PathLike[str], experts: ExpertSpec, seed: int) -> Routing:
    name, colon, given = str(choice).strip().lower().partition(":")
    if isinstance(choice, str) and name == "uniform" and not colon:
        return _Drawn(experts, seed, 0)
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
    return _Drawn(experts, seed, skew)


def mark_of_routing(choice: str) -> str:
    """A hash of a recorded routing; empty for one that is drawn."""
    file = Path(os.path.expanduser(choice), f"{TABLE}.arrow")  # noqa: PTH111
    return hashlib.sha256(file.read_bytes()).hexdigest() if os.path.isfile(file) else ""  # noqa: PTH113


@dataclass(frozen=True)
class _Drawn:
    """In each layer the experts are ranked anew, and the n-th is drawn with the weight n^-skew."""

    experts: ExpertSpec
    seed: int
    skew: float

    def __call__(self, layer: int, sequences: Integers, positions: Integers) -> Integers:
        chosen = np.empty((len(sequences), self.experts.router.chosen), np.int64)
        # In an order that no layout changes.
        chosen[np.lexsort((positions, sequences))] = self._draw(layer, len(sequences), False)
        return chosen

    def sample(self, layer: int) -> Integers:
        return self._draw(layer, _SAMPLED_ROWS, True)

    def _draw(self, layer: int, rows: int, apart: bool) -> Integers:
        """With `apart`, they are other tokens than those of any step."""
        count, router, drawn = self.experts.count, self.experts.router, []
        random = np.random.default_rng([self.seed, layer])
        popularity = -self.skew * np.log(random.permutation(count) + 1)
        random = random.spawn(1)[0] if apart else random
        for first in range(0, rows, _ROWS_AT_ONCE):
            # The best few after Gumbel noise are a draw without replacement.
            scores = popularity + random.gumbel(size=(min(rows - first, _ROWS_AT_ONCE), count))
            if router.chosen_groups < router.groups:
                grouped = scores.reshape(len(scores), router.groups, -1)
                merits = np.partition(grouped, -2)[..., -2:].sum(-1)
                grouped[merits < np.sort(merits)[:, -router.chosen_groups, None]] = -np.inf
            drawn.append(np.argpartition(scores, -router.chosen)[:, -router.chosen :])
        return np.concatenate(drawn)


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

    def sample(self, layer: int) -> Integers:
        return self._experts[:, self._places[layer]]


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


def expert_load(counts: Integers, pool: Deployment) -> ExpertLoad:
    """`counts` is (routed layers, logical experts). Copies share their expert's tokens evenly."""
    placement, shares = pool.plan.placement, []
    assert pool.plan.config.experts
    for own, layer in zip(counts, pool.plan.config.experts.layers, strict=True):
        logical = placement.logical(layer)
        shares.append((own / np.bincount(logical))[logical,])
    by_chip = sums_by_chip(np.array(shares), placement.ep)
    experts, chips = (float((each.max(1) / each.mean(1)).mean()) for each in (counts, by_chip))
    return ExpertLoad(experts, chips, float((counts > 0).sum(1).mean()))


def logical_counts(counts: Integers, pool: Deployment) -> Integers:
    """(routed layers, logical experts), from those of `count_choices`."""
    assert pool.plan.config.experts
    pairs = zip(counts.sum((0, 1)), pool.plan.config.experts.layers, strict=True)
    return np.array([np.bincount(pool.plan.placement.logical(n), own) for own, n in pairs], int)


def sums_by_chip(counts: Integers, ep: int) -> Integers:
    """Over each of the `ep` runs of physical experts, which are the last axis."""
    firsts = [even_part(counts.shape[-1], ep, n).start for n in range(ep)]
    return np.add.reduceat(counts, firsts, -1)


def sampled_loads(experts: ExpertSpec, routing: Routing) -> ExpertLoads:
    """What an engine would have counted before it placed its copies."""
    loads: list[tuple[int, ...]] = [()] * (experts.layers[-1] + 1)
    for layer in experts.layers:
        chosen = routing.sample(layer)
        loads[layer] = tuple(np.bincount(chosen.ravel(), minlength=experts.count).tolist())
    return tuple(loads)


def count_choices(
    experts: ExpertSpec, pool: Deployment, batch: Batch, routing: Routing | None
) -> Integers:
    """(context-parallel by data-parallel ranks, micro-batches, routed layers, physical experts).

    Zeros if the chips are to find them.
    """
    placement, runs, cp = pool.plan.placement, batch.runs, batch.cp
    counts = np.zeros((cp * len(runs), len(experts.layers), placement.physical), np.int64)
    if routing is not None:
        chunks = [chunk for run in runs for chunk in run]
        sequences, positions = _rows_of(chunks, 1, 0)
        lengths = [each.tokens for each in chunks]
        origins = np.cumsum(lengths) - lengths - [each.start for each in chunks]
        origins = np.repeat(origins, [each.rows(cp) for each in chunks])
        tokens = np.concatenate([origins + _rows_of(chunks, cp, rank)[1] for rank in range(cp)])
        rows = [rows_of(run, cp) for run in runs] * cp
        owners = np.repeat(np.arange(len(rows)), rows)
        members = owners % len(runs) // batch.step.micro_batches // pool.layout.replicas
        turns = np.concatenate([np.arange(each) for each in rows]) + members
        for place, layer in enumerate(experts.layers):
            chosen = routing(layer, sequences, positions)[tokens]
            cells = owners[:, None] * placement.physical + placement.copies_taken(
                layer, chosen, turns
            )
            found = np.bincount(cells.ravel(), minlength=counts[:, 0].size)
            counts[:, place] = found.reshape(len(rows), -1)
    return counts.reshape(cp * len(batch.chunks), -1, *counts.shape[1:])


def expert_tables(pool: Deployment, chip: Worker, counts: Integers) -> Tables:
    """What a chip's routers and its peers' messages leave in its control buffers."""
    layout, own, experts = pool.layout, chip.shard.physical, pool.plan.config.experts
    if not (experts and (layers := chip.shard.routed_layers)):
        return {}
    first, ours = experts.layers.index(layers[0]), counts[nth(chip.place.cp, layout.groups)]
    members = ours[chip.place.replica :: layout.replicas, :, first : first + len(layers)]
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
        layers, cp, rank = chip.shard.routed_layers, batch.cp, chip.place.cp
        if chip.place.tp or not layers:
            continue
        shape = (batch.step.micro_batches, len(layers), batch.step.most.rows, -1)
        written = np.frombuffer(contents[chip.rank, tables.CHOICES], np.int32).reshape(shape)
        logical = np.array([pool.plan.placement.logical(each) for each in layers])
        for chunks, chosen in zip(batch.chunks[chip.dp_rank], written, strict=True):
            if chunks:
                sequences, positions = _rows_of(chunks, cp, rank)
                layer, row, choice = np.indices(chosen[:, : len(sequences)].shape).reshape(3, -1)
                # Padding and other chips' decodes are recorded where they belong.
                own = positions[row] % cp == rank
                layer, row, choice = layer[own], row[own], choice[own]
                yield {
                    "sequence": sequences[row],
                    "position": positions[row],
                    "layer": np.array(layers)[layer],
                    "choice": choice,
                    "expert": logical[layer, chosen[layer, row, choice]],
                }


def _rows_of(chunks: list[Chunk], cp: int, rank: int) -> tuple[Integers, Integers]:
    """The sequence and position of each of a chip's rows. Padding repeats its neighbour."""
    sequences = np.repeat([each.sequence for each in chunks], [each.rows(cp) for each in chunks])
    positions = [each.positions(cp, rank) for each in chunks]
    if cp > 1:
        positions = [
            own.clip(c.start, c.stop - 1) for own, c in zip(positions, chunks, strict=True)
        ]
    return sequences, np.concatenate(positions)


def _starts(counts: Integers) -> Integers:
    return np.concatenate([np.zeros_like(counts[..., :1]), counts.cumsum(-1)], -1)

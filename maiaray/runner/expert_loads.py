"""How many tokens each expert gets in a step: as tables for the chips, and as a result."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from maiaray.emulator.trace.words import Columns
from maiaray.models.layers import moe as tables
from maiaray.models.parallel.sharding import even_part
from maiaray.models.spec.layer import ExpertSpec
from maiaray.models.stage.step import Batch, Chunk
from maiaray.runner.deployment import Deployment, Tables, Worker
from maiaray.runner.expert_routing import Integers, Routing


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

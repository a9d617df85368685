"""Which KV goes from which prefilling chip to which decoding chip, in a step."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from itertools import groupby, product
from typing import NamedTuple

import numpy as np

from maiaray.models.layers.kv_transfer import FIRST_MESSAGES, HANDED_SLOTS, MESSAGES, Message
from maiaray.models.layers.step import Batch, Chunk, Traffic
from maiaray.models.spec.cache import CacheSpec
from maiaray.runner.deployment import Chip, Deployment, Tables
from maiaray.runner.step_input import SequenceInput


class _Parcel(NamedTuple):
    micro: int
    layer: int
    cache: CacheSpec
    source: Chip
    target: Chip
    heads: range
    chunks: list[Chunk]

    @property
    def tokens(self) -> int:
        return sum(each.tokens for each in self.chunks)


class Transfers:
    def __init__(
        self,
        source: Deployment,
        target: Deployment,
        batch: Batch,
        sequences: Mapping[int, SequenceInput],
    ) -> None:
        """A cache with a window sends only what the first decode will see."""
        self.source, self.target, self._batch, self._sequences = source, target, batch, sequences
        self._parcels: dict[int, list[_Parcel]] = defaultdict(list)
        for parcel in self._all_parcels():
            self._parcels[parcel.source.rank].append(parcel)
            self._parcels[parcel.target.rank].append(parcel)
        for chip in target.chips:
            self._parcels[chip.rank].sort(key=self._when_sent)
        needs = [
            (len(own), sum(p.tokens for p in own), sum(p.tokens * len(p.heads) for p in own))
            for own in self._parcels.values()
        ]
        self.traffic = Traffic(*map(max, zip(*needs, strict=True)))

    def tables(self, values: bool, by_layer: bool = True) -> dict[int, Tables]:
        """By rank. In a step, senders go `by_layer`; otherwise they send all at once."""
        return {
            chip.rank: self._tables(pool, chip, values, by_layer)
            for pool in (self.source, self.target)
            for chip in pool.chips
        }

    def _tables(self, pool: Deployment, chip: Chip, values: bool, by_layer: bool) -> Tables:
        sending, parcels = pool is self.source, self._parcels[chip.rank]
        messages, slot, entry = [], 0, 0
        for parcel in parcels:
            peer = parcel.target if sending else parcel.source
            head = parcel.heads.start - chip.shard.kv_heads(parcel.cache).start
            messages.append(
                Message(
                    peer.rank, parcel.layer, head, len(parcel.heads), parcel.tokens, slot, entry
                )
            )
            slot, entry = slot + parcel.tokens, entry + parcel.tokens * len(parcel.heads)
        firsts = np.array([len(parcels)])
        if sending and by_layer:
            layers = chip.shard.layers
            edges = np.arange(self._batch.step.micro_batches)[:, None] * len(layers) + np.arange(
                len(layers) + 1
            )
            firsts = np.searchsorted(
                [p.micro * len(layers) + layers.index(p.layer) for p in parcels], edges
            )
        tables: Tables = {
            MESSAGES: np.array(messages, np.int32),
            FIRST_MESSAGES: firsts.astype(np.int32),
        }
        if values and parcels:
            tables[HANDED_SLOTS] = np.concatenate(
                [*self._slots(pool, chip, parcels)], dtype=np.int32
            )
        return tables

    def entries_by_pair(self) -> Counter[tuple[int, int]]:
        """How many tokens of a head and a layer go from each rank to each other."""
        counts: Counter[tuple[int, int]] = Counter()
        for chip in self.source.chips:
            for parcel in self._parcels[chip.rank]:
                counts[chip.rank, parcel.target.rank] += parcel.tokens * len(parcel.heads)
        return counts

    def _when_sent(self, parcel: _Parcel) -> tuple[int, ...]:
        """Receives are posted in this order, which every sender can keep to."""
        turn, lane = divmod(parcel.micro, self._batch.step.lanes)
        return turn + parcel.source.place.stage, parcel.layer, lane, parcel.source.rank

    def _all_parcels(self) -> Iterator[_Parcel]:
        prefill, decode, config = self.source, self.target, self.source.plan.config
        stages = [_stage_of_each_layer(pool) for pool in (prefill, decode)]
        shares = {each: list(self._head_shares(each)) for each in config.cache_groups}
        caches = [(n, each.cache) for n, each in enumerate(config.layers) if each.cache]
        for group, runs in enumerate(self._batch.chunks):
            for micro, (layer, cache) in product(range(len(runs)), caches):
                by_target: dict[int, list[Chunk]] = defaultdict(list)
                for chunk in runs[micro]:
                    sequence = self._sequences[chunk.sequence]
                    oldest = cache.first_needed(sequence.prompt_tokens)
                    if sequence.kv_target and oldest < chunk.stop:
                        needed = chunk._replace(start=max(chunk.start, oldest))
                        by_target[sequence.kv_target.dp_rank].append(needed)
                for (other, chunks), (giver, taker, heads) in product(
                    sorted(by_target.items()), shares[cache]
                ):
                    source = prefill.chips[prefill.layout.chip(group, stages[0][layer], giver)]
                    target = decode.chips[decode.layout.chip(other, stages[1][layer], taker)]
                    yield _Parcel(micro, layer, cache, source, target, heads, chunks)

    def _head_shares(self, cache: CacheSpec) -> Iterator[tuple[int, int, range]]:
        """Places in the two attention groups, and the KV heads that pass between them."""
        givers, takers = (
            [chip.shard.kv_heads(cache) for chip in pool.chips[: pool.layout.tp]]
            for pool in (self.source, self.target)
        )
        for taker, wanted in enumerate(takers):
            holders = [[n for n, held in enumerate(givers) if head in held] for head in wanted]
            # Where several chips hold a head, they share the sending.
            chosen = [
                (each[taker % len(each)], head) for each, head in zip(holders, wanted, strict=True)
            ]
            for giver, run in groupby(chosen, key=lambda pair: pair[0]):
                heads = [head for _, head in run]
                yield giver, taker, range(heads[0], heads[-1] + 1)

    def _slots(self, pool: Deployment, chip: Chip, parcels: list[_Parcel]) -> Iterator[np.ndarray]:
        paging, first_pages = pool.plan.paging, pool.plan.first_pages(chip.shape)
        for parcel in parcels:
            layer = chip.shard.layers.index(parcel.layer)
            group = paging.groups.index(parcel.cache)
            region_pages = pool.plan.region_pages(chip.shape, group)
            for number, start, stop, _ in parcel.chunks:
                sequence = self._sequences[number]
                assert sequence.kv_target
                blocks = (sequence if pool is self.source else sequence.kv_target).block_ids
                table = paging.page_table(blocks[group], region_pages)
                slots = paging.slots(table, range(start, stop))
                yield slots + first_pages[layer] * paging.page_tokens


def _stage_of_each_layer(pool: Deployment) -> dict[int, int]:
    firsts = pool.chips[: pool.layout.pp * pool.layout.stage_chips : pool.layout.stage_chips]
    return {layer: chip.place.stage for chip in firsts for layer in chip.shard.layers}

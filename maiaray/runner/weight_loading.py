"""How the host reads a chip's weights, narrows them, and puts them in its HBM."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from maiaray.emulator.runtime.messages import HostWrite
from maiaray.lang import bf16, fp8
from maiaray.models.layers.weight_layout import FREQUENCIES, Piece, WeightLayout, stacks
from maiaray.models.loading.checkpoint import Checkpoint, Scales
from maiaray.models.loading.random_weights import RandomWeights
from maiaray.models.parallel.sharding import Shard
from maiaray.models.spec.model import ModelSpec
from maiaray.models.spec.quantisation import Quantisation
from maiaray.numerics.formats import Array
from maiaray.runner.job import Job

Weights = Checkpoint | RandomWeights

_FP8_LARGEST = np.float32(448)


@dataclass(frozen=True)
class WeightLoader:
    """Reads only one chip's shard at a time."""

    checkpoint: Weights
    config: ModelSpec
    chips: Mapping[int, tuple[Shard, Mapping[str, WeightLayout], Quantisation]]
    """By rank."""

    @classmethod
    def of(cls, job: Job, checkpoint: Weights) -> "WeightLoader":
        chips = {
            chip.rank: (chip.shard, dict(chip.shape.holdings), pool.plan.narrowing)
            for pool in job.pools
            for chip in pool.chips
        }
        return cls(checkpoint, job.config, chips)

    def __call__(self, rank: int) -> Iterator[HostWrite]:
        shard, holdings, narrowing = self.chips[rank]
        if width := self.config.rotary_dim:
            yield HostWrite(
                f"{FREQUENCIES} weights", 0, self.config.rope.inverse_frequencies(width)
            )
        for name, stack in stacks(self.config, shard).items():
            holding = holdings[name]
            for index in range(stack.length):
                own = stack.pieces(index)
                pieces = [self._encoded(piece, holding, narrowing) for piece in own]
                for buffer, arrays in zip(
                    holding.buffers(name), zip(*pieces, strict=True), strict=True
                ):
                    joined = np.concatenate(arrays, int(own[0].columns is None))
                    yield from _in_parts(buffer, joined, holding, index)

    def identity(self, rank: int) -> str:
        sources = (self.checkpoint.stamp(), self.config, self.chips[rank])
        return hashlib.sha256(repr(sources).encode()).hexdigest()

    def _encoded(self, piece: Piece, holding: WeightLayout, narrowing: Quantisation) -> list[Array]:
        """Its rows in each of the holding's buffers."""
        source, rows, columns = piece
        whole = self.checkpoint.read(source)
        values = whole[rows.start : rows.stop]
        if columns is None:
            return [holding.dtype.encode(values)[None]]
        values = values[:, columns.start : columns.stop]
        narrowed = source.is_narrowed(narrowing)
        dtype, extras = narrowing.weights if narrowed else bf16, []
        scales: Array | float = 1
        if dtype is fp8:
            scales = self._scales(piece, whole, narrowing).spread(rows, columns)
            values = values.astype(np.float32) / scales
            if holding.block:
                extras.append(scales[:: holding.block[0], :: holding.block[1]])
        codes = dtype.encode(values)
        if dtype is not holding.dtype:
            codes = holding.dtype.encode(dtype.decode(codes, len(columns)) * scales)
        if source.bias:
            bias = bf16.encode(self.checkpoint.read(source.bias)[rows.start : rows.stop])
            # Of the chips whose partial sums are added, only the first adds the bias.
            extras.append(np.zeros_like(bias) if columns.start else bias)
        return [codes, *extras]

    def _scales(self, piece: Piece, whole: Array, narrowing: Quantisation) -> Scales:
        """The checkpoint's own, or those that bring each block's largest value to FP8's."""
        height, width = narrowing.block or whole.shape
        own = self.checkpoint.scales(piece.source)
        as_stored = piece.source.outputs is None and not piece.source.transposed
        if own and as_stored and own.block == (height, width) and own.values.all():
            return own
        largest = np.abs(whole.astype(np.float32))
        for axis, size in enumerate((height, width)):
            largest = np.maximum.reduceat(largest, range(0, whole.shape[axis], size), axis)
        return Scales(np.where(largest > 0, largest / _FP8_LARGEST, np.float32(1)), (height, width))


def _in_parts(buffer: str, rows: Array, holding: WeightLayout, index: int) -> Iterator[HostWrite]:
    share = holding.part_rows * len(rows) // holding.rows
    for part in range(holding.parts):
        if len(own := rows[part * share : (part + 1) * share]):
            yield HostWrite(buffer, (part * holding.length + index) * share * rows[:1].nbytes, own)

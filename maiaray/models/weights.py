"""A chip's weights: where they lie in its HBM, and how the host puts them there."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from maiaray.lang import Format, bf16, fp32
from maiaray.models.checkpoint import Checkpoint
from maiaray.models.config import EMBEDDING, OUTPUT_HEAD, ModelConfig
from maiaray.models.sharding import Shape, shard
from maiaray.numerics.formats import Array
from maiaray.runtime.orders import HostWrite

Layout = dict[str, tuple[tuple[int, ...], Format]]


def weight_layout(config: ModelConfig, shape: Shape) -> Layout:
    """Matrices are (layers, outputs, inputs). Those that read the same input are stacked."""
    layers, width = config.layers, config.width
    projected = (shape.heads + 2 * shape.kv_heads) * config.head_dim
    shapes = {
        "embedding": (shape.vocabulary, width),
        "norm gains": (2 * layers + 1, width),
        "qkv weights": (layers, projected, width),
        "attention output weights": (layers, width, shape.heads * config.head_dim),
        "gate and up weights": (layers, 2 * shape.ffn_width, width),
        "down weights": (layers, width, shape.ffn_width),
    }
    if config.qkv_bias:
        shapes["qkv biases"] = (layers, projected)
    if not config.tied_embeddings:
        shapes["output head"] = (shape.vocabulary, width)
    layout: Layout = {name: (lengths, bf16) for name, lengths in shapes.items()}
    return layout | {"rotary frequencies": ((config.head_dim // 2,), fp32)}


def cache_layout(config: ModelConfig, shape: Shape, batch: int, positions: int) -> Layout:
    lengths = (config.layers, batch, shape.kv_heads, positions, config.head_dim)
    return {"key cache": (lengths, bf16), "value cache": (lengths, bf16)}


def size_bytes(layout: Layout) -> int:
    return sum(math.prod(lengths) * dtype.group_bytes for lengths, dtype in layout.values())


@dataclass(frozen=True)
class WeightLoader:
    """Runs in each chip's own process, and reads only that chip's shard."""

    checkpoint: Checkpoint
    config: ModelConfig
    chips: int

    def __call__(self, rank: int) -> Iterator[HostWrite]:
        written: dict[str, int] = {}
        for buffer, content in self._pieces(rank):
            yield HostWrite(buffer, written.get(buffer, 0), content)
            written[buffer] = written.get(buffer, 0) + content.nbytes

    def _pieces(self, rank: int) -> Iterator[tuple[str, Array]]:
        """Each buffer's pieces, in the order in which they lie in it."""
        config, read = self.config, self.checkpoint.read
        own = shard(config, self.chips, rank)
        queries, kv = _slice(own.heads, config.head_dim), _slice(own.kv_heads, config.head_dim)
        ffn, tokens = _slice(own.ffn), _slice(own.vocabulary)
        yield "rotary frequencies", np.asarray(config.rope.inverse_frequencies(config.head_dim))
        yield "embedding", read(EMBEDDING, tokens)
        if not config.tied_embeddings:
            yield "output head", read(OUTPUT_HEAD, tokens)
        for index in range(config.layers):
            layer = f"model.layers.{index}"
            yield "norm gains", read(f"{layer}.input_layernorm.weight")
            yield "norm gains", read(f"{layer}.post_attention_layernorm.weight")
            for name, rows in (("q", queries), ("k", kv), ("v", kv)):
                yield "qkv weights", read(f"{layer}.self_attn.{name}_proj.weight", rows)
                if config.qkv_bias:
                    yield "qkv biases", read(f"{layer}.self_attn.{name}_proj.bias", rows)
            output = read(f"{layer}.self_attn.o_proj.weight", columns=queries)
            yield "attention output weights", output
            for name in ("gate", "up"):
                yield "gate and up weights", read(f"{layer}.mlp.{name}_proj.weight", ffn)
            yield "down weights", read(f"{layer}.mlp.down_proj.weight", columns=ffn)
        yield "norm gains", read("model.norm.weight")


def _slice(span: range, scale: int = 1) -> slice:
    return slice(span.start * scale, span.stop * scale)

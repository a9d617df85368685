"""What a chip holds of a checkpoint, and in which shapes and formats."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from maiaray.lang import Format, bf16, ceil_div, fp8, fp32, round_up
from maiaray.models.parallel.sharding import Shard
from maiaray.models.spec.layer import inputs_of
from maiaray.models.spec.model import ModelSpec
from maiaray.models.spec.quantisation import Quantisation
from maiaray.models.spec.tensors import (
    Source,
    end_sources,
    expert_sources,
    layer_sources,
    norm_sources,
)

EMBEDDING, OUTPUT_HEAD, NORMS, KV_UP = "embedding", "output head", "norm gains", "kv up"
FREQUENCIES, POSITION_TABLE = "rotary frequencies", "positions"

Buffers = dict[str, tuple[tuple[int, ...], Format]]
_Part = tuple[str, range | None, range | None]
"""A source's key, and which of its rows and columns, if not all."""

_MOST_SCALED_ROWS = 32
"""A tile's columns are a multiple of this, so its scales begin at a block."""


class Piece(NamedTuple):
    source: Source
    rows: range
    columns: range | None = None
    """None for a vector."""


class Stack(NamedTuple):
    """A buffer's matrices or vectors, one for each layer or expert. Each is pieces, end to end."""

    length: int
    pieces: Callable[[int], list[Piece]]


class WeightLayout(NamedTuple):
    """A stack in HBM: (parts, length, part_rows, columns). Vectors are matrices of one row."""

    length: int
    rows: int
    columns: int
    dtype: Format
    parts: int = 1
    """With several, each cluster multiplies by its own run of the rows."""
    block: tuple[int, int] | None = None
    """The rows by columns for which the chip keeps a scale."""
    biased: bool = False
    pinned: int = 0
    """How many of the matrices also lie in cluster SRAM."""

    @property
    def part_rows(self) -> int:
        return round_up(ceil_div(self.rows, self.parts), self.block[0] if self.block else 1)

    @property
    def part_bytes(self) -> int:
        return self.part_rows * ceil_div(self.columns, self.dtype.group) * self.dtype.group_bytes

    def buffers(self, name: str) -> Buffers:
        """The weights, and then any scales and any bias."""
        leading, rows = (self.parts, self.length), self.part_rows
        buffers: Buffers = {f"{name} weights": ((*leading, rows, self.columns), self.dtype)}
        if self.block:
            blocks = (rows // self.block[0], self.columns // self.block[1])
            buffers[f"{name} scales"] = ((*leading, *blocks), fp32)
        if self.biased:
            buffers[f"{name} biases"] = ((*leading, 1, rows), bf16)
        return buffers

    @property
    def size_bytes(self) -> int:
        _, *extras = self.buffers("").values()
        own = self.parts * self.length * self.part_bytes
        return own + sum(math.prod(shape) * dtype.group_bytes for shape, dtype in extras)


def stacks(config: ModelSpec, shard: Shard) -> dict[str, Stack]:
    """Matrices that read the same input are joined."""
    layers, ends = shard.layers, end_sources(config)
    sparse = [layer for layer in layers if config.is_sparse(layer)]
    dense = [layer for layer in layers if not config.is_sparse(layer)]
    present = layer_sources(config, (sparse or dense)[0])

    def each_of(chosen: Sequence[int], *parts: _Part) -> Stack:
        def pieces(index: int) -> list[Piece]:
            sources = layer_sources(config, chosen[index])
            return [_piece(sources[key], rows, columns) for key, rows, columns in parts]

        return Stack(
            len(chosen) * all(key in present or chosen is dense for key, *_ in parts), pieces
        )

    def of_experts(*parts: _Part) -> Stack:
        def pieces(index: int) -> list[Piece]:
            layer, expert = divmod(index, len(shard.experts))
            sources = expert_sources(config, sparse[layer], shard.experts[expert])
            return [_piece(sources[key], rows, columns) for key, rows, columns in parts]

        return Stack(len(sparse) * len(shard.experts), pieces)

    found = {name: each_of(layers, *parts) for name, parts in _attention(config, shard).items()}
    found |= {
        **_norms(config, layers),
        "router": each_of(sparse, ("router", None, None)),
        "router shift": each_of(sparse, ("router shift", None, None)),
    }
    for prefix, inner in (
        ("", shard.ffn),
        ("shared ", shard.shared_ffn),
        ("expert ", shard.expert_ffn),
    ):
        gated: dict[str, list[_Part]] = {
            "gate and up": [("gate", inner, None), ("up", inner, None)],
            "down": [("down", None, inner)],
        }
        if not config.gated:
            gated = {"up": [("up", inner, None)], "down": gated["down"]}
        for name, parts in gated.items():
            routed = prefix == "expert "
            stack = of_experts(*parts) if routed else each_of(sparse if prefix else dense, *parts)
            found[prefix + name] = stack
    first, last = layers.start == 0, layers.stop == config.layers
    for name, held in (
        (EMBEDDING, first or (last and config.tied_embeddings)),
        (OUTPUT_HEAD, last),
        (POSITION_TABLE, first),
    ):
        if held and name in ends:
            piece = _piece(
                ends[name], shard.positions if name == POSITION_TABLE else shard.vocabulary
            )
            found[name] = Stack(1, lambda _, piece=piece: [piece])  # type: ignore[misc]
    return {name: stack for name, stack in found.items() if stack.length}


def holdings(
    config: ModelSpec, shard: Shard, narrowing: Quantisation, parts: int, pinned_bytes: int
) -> dict[str, WeightLayout]:
    """Each cluster keeps up to `pinned_bytes` of its part of the matrices, the smallest first."""
    found = {
        name: _holding(name, stack, narrowing, parts)
        for name, stack in stacks(config, shard).items()
    }
    if config.rotary_dim:
        found[FREQUENCIES] = WeightLayout(1, 1, config.rotary_dim // 2, fp32)
    looked_up = (
        {EMBEDDING} if not config.tied_embeddings or shard.layers.stop < config.layers else set()
    )
    for name, holding in sorted(found.items(), key=lambda item: item[1].part_bytes):
        if (
            holding.rows > 1
            and holding.parts == parts
            and name not in (KV_UP, POSITION_TABLE, *looked_up)
        ):
            found[name] = holding._replace(
                pinned=min(pinned_bytes // holding.part_bytes, holding.length)
            )
            pinned_bytes -= found[name].pinned * holding.part_bytes
    return found


def _holding(name: str, stack: Stack, narrowing: Quantisation, parts: int) -> WeightLayout:
    pieces = stack.pieces(0)
    source, _, columns = pieces[0]
    rows = sum(len(piece.rows) for piece in pieces)
    if columns is None:
        return WeightLayout(stack.length, 1, rows, fp32 if source.role == "constant" else bf16)
    if name == KV_UP:
        # Decode sums over its rows and prefill over its columns. Blocks could serve only one.
        return WeightLayout(stack.length, rows, len(columns), bf16)
    dtype = narrowing.weights if source.is_narrowed(narrowing) else bf16
    block = None
    if dtype is fp8:
        down = math.gcd(_MOST_SCALED_ROWS, *(len(piece.rows) for piece in pieces))
        block = (down, len(columns))
        if narrowing.block:
            down = math.gcd(down, narrowing.block[0], *(piece.rows.start for piece in pieces))
            block = (down, math.gcd(narrowing.block[1], columns.start, len(columns)))
    return WeightLayout(
        stack.length, rows, len(columns), dtype, parts, block, source.bias is not None
    )


def _piece(source: Source, rows: range | None = None, columns: range | None = None) -> Piece:
    outputs, *inputs = source.shape
    if inputs and columns is None:
        columns = range(inputs[0])
    return Piece(source, range(outputs) if rows is None else rows, columns)


def _norms(config: ModelSpec, layers: range) -> dict[str, Stack]:
    """An entry for the stage's start and for each sum, with all vectors that are needed there."""
    sums = len(config.layer)

    def needed(index: int) -> list[Source]:
        layer, place = divmod(sums * layers.start + index, sums)
        befores = [config.final_norm] if layer == config.layers else inputs_of(config.layer[place])
        norms = [(each, layer) for each in befores]
        norms += [(config.layer[place - 1][0].after, layer - (not place))] * bool(index)
        return [each for norm in norms for each in norm_sources(*norm, config.width).values()]

    def of_heads(number: int, index: int) -> list[Piece]:
        sources = norm_sources(config.head_norms[number], layers[index], config.head_dim)
        return list(map(_piece, sources.values()))

    stacks = {
        f"{'qk'[number]} norm": Stack(len(layers), partial(of_heads, number))
        for number, norm in enumerate(config.head_norms)
        if norm.tensors
    }
    length = sums * len(layers) + 1
    # Entries are of one size, so the shorter ones are filled up with vectors that nothing reads.
    if longest := max(map(needed, (*range(sums + 1), length - 1)), key=len):
        stacks[NORMS] = Stack(
            length, lambda index: list(map(_piece, (needed(index) + longest)[: len(longest)]))
        )
    return stacks


def _attention(config: ModelSpec, shard: Shard) -> dict[str, list[_Part]]:
    def scaled(heads: range, width: int) -> range:
        return range(heads.start * width, heads.stop * width)

    latent, heads = config.latent, shard.heads
    output = scaled(heads, latent.value_dim if latent else config.head_dim)
    found: dict[str, list[_Part]] = {
        "attention output": [("output", None, output)],
        "q norm": [("q norm", None, None)],
        "k norm": [("k norm", None, None)],
        "sinks": [("sinks", heads, None)],
    }
    if not latent:
        kv = scaled(shard.kv_heads, config.head_dim)
        return found | {"qkv": [("query", output, None), ("key", kv, None), ("value", kv, None)]}
    queries = ("q", scaled(heads, latent.plain_dim + config.head_dim), None)
    found[KV_UP] = [("kv up", scaled(heads, latent.plain_dim + latent.value_dim), None)]
    found["qkv"] = [
        ("q down", None, None) if latent.query_rank else queries,
        ("kv down", None, None),
    ]
    return found | ({"q up": [queries]} if latent.query_rank else {})

"""Tensor parallelism: which heads, feed-forward columns and tokens each chip holds."""

from dataclasses import dataclass
from itertools import groupby
from numbers import Integral

from maiaray.errors import InputError
from maiaray.kernels.attention import HeadGroups
from maiaray.models.config import ModelConfig
from maiaray.systems import System
from maiaray.systems.wiring import Wiring


@dataclass(frozen=True)
class Shape:
    """All that a chip's program depends on. Chips of one shape share a program."""

    heads: int
    kv_heads: int
    ffn_width: int
    vocabulary: int
    groups: tuple[HeadGroups, ...]


@dataclass(frozen=True)
class Shard:
    """A KV head whose queries lie on several chips is held by each of them."""

    heads: range
    kv_heads: range
    ffn: range
    vocabulary: range
    groups: tuple[HeadGroups, ...]

    @property
    def shape(self) -> Shape:
        parts = (self.heads, self.kv_heads, self.ffn, self.vocabulary)
        heads, kv_heads, ffn, vocabulary = map(len, parts)
        return Shape(heads, kv_heads, ffn, vocabulary, self.groups)


def shard(config: ModelConfig, chips: int, rank: int) -> Shard:
    heads = even_part(config.heads, chips, rank)
    per_kv = config.heads // config.kv_heads
    sizes = [len(list(group)) for _, group in groupby(heads, lambda head: head // per_kv)]
    groups: list[HeadGroups] = []
    query = kv = 0
    for size, alike in groupby(sizes):
        groups.append(HeadGroups(query, kv, len(list(alike)), size))
        query, kv = query + groups[-1].kv_heads * size, kv + groups[-1].kv_heads
    first_kv = heads.start // per_kv
    return Shard(
        heads,
        range(first_kv, first_kv + kv),
        even_part(config.ffn_width, chips, rank),
        even_part(config.vocabulary, chips, rank),
        tuple(groups),
    )


def even_part(length: int, parts: int, index: int) -> range:
    return range(index * length // parts, (index + 1) * length // parts)


def widest(config: ModelConfig, system: System) -> int:
    return min(Wiring(system).chips, config.heads, config.ffn_width, config.vocabulary)


def require_possible(tp: int, config: ModelConfig, system: System) -> int:
    most = widest(config, system)
    if not isinstance(tp, Integral) or not 1 <= tp <= most:
        choices = ", ".join(map(str, range(1, most + 1))) if most < 10 else f"1 to {most}"
        raise InputError(
            f"--tp {tp} is not possible. Each chip needs one of the model's {config.heads} heads, "
            f"and {system.name} has {Wiring(system).chips:,} chips. "
            f"Choose from {choices}."
        )
    return int(tp)

"""Where in a checkpoint each of a model's matrices and vectors lies, by Hugging Face's names."""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

from maiaray.models.spec.layer import Linear, Norm
from maiaray.models.spec.model import ModelSpec
from maiaray.models.spec.quantisation import Quantisation, kind_of

Role = Literal["wide", "dense", "expert", "constant"]
"""Dense and expert matrices can be narrowed. A constant is not counted among the parameters."""


class Source(NamedTuple):
    """A vector, or a matrix of outputs by inputs."""

    name: str
    stored_shape: tuple[int, ...]
    role: Role = "wide"
    bias: "Source | None" = None
    expert: int | None = None
    """Its index, in a tensor that holds all experts."""
    transposed: bool = False
    outputs: range | None = None
    """Which of the tensor's, if it shares them with another."""
    groups: int = 1
    """The tensor's outputs are that many equal runs, and `outputs` count within each."""

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.stored_shape[self.expert is not None :][:: -1 if self.transposed else 1]
        return shape if self.outputs is None else (len(self.outputs) * self.groups, *shape[1:])

    def is_narrowed(self, narrowing: Quantisation) -> bool:
        if narrowing.wide and kind_of(self.name) in narrowing.wide:
            return False
        return self.role == "expert" or (self.role == "dense" and not narrowing.experts_only)


def end_sources(config: ModelSpec) -> dict[str, Source]:
    """Those outside the layers."""
    shape = (config.vocabulary, config.width)
    sources = {"embedding": Source("model.embed_tokens.weight", shape)}
    if config.positions:
        sources["positions"] = Source("", (config.positions, config.width))
    if not config.tied_embeddings:
        sources["output head"] = Source("lm_head.weight", shape)
    return _as_named(config, sources) | norm_sources(config.final_norm, config.layers, config.width)


def norm_sources(norm: Norm | None, layer: int, width: int) -> dict[str, Source]:
    names = (_spelt(each, layer) for each in (norm.tensors if norm else ()))
    return {name: Source(name, (width,)) for name in names}


def layer_sources(config: ModelSpec, layer: int) -> dict[str, Source]:
    """All but the routed experts."""
    attention = _latent_sources if config.latent else _grouped_sources
    sources = attention(config, f"model.layers.{layer}.self_attn")
    for each in config.head_norms:
        sources |= norm_sources(each, layer, config.head_dim)
    for norm in (n for branches in config.layer for b in branches for n in (b.before, b.after)):
        sources |= norm_sources(norm, layer, config.width)
    return _as_named(config, sources | _feed_forward_sources(config, layer), layer)


def _feed_forward_sources(config: ModelSpec, layer: int) -> dict[str, Source]:
    prefix, width, experts = f"model.layers.{layer}", config.width, config.experts
    if not (experts and config.is_sparse(layer)):
        sources = _gated(f"{prefix}.mlp", width, config.ffn_width, config.ffn_bias)
        return {part: each for part, each in sources.items() if config.gated or part != "gate"}
    router = f"{prefix}.{experts.names.router}"
    sources = {
        "router": _linear(router, experts.count, width, experts.biased)._replace(role="wide")
    }
    if experts.router.scoring == "sigmoid":
        name = f"{router}.e_score_correction_bias"
        sources["router shift"] = Source(name, (experts.count,), "constant")
    if experts.shared_width:
        sources |= _gated(f"{prefix}.mlp.shared_experts", width, experts.shared_width, False)
    return sources


def expert_sources(config: ModelSpec, layer: int, expert: int) -> dict[str, Source]:
    assert config.experts
    count, inner, names = config.experts.count, config.experts.width, config.experts.names
    turned = names.stacked == "alternating"
    shares = [range(inner), range(inner, 2 * inner)]
    if turned:
        shares = [range(first, 2 * inner, 2) for first in range(2)]
    parts = {
        "gate": (names.gate, inner, config.width, shares[0]),
        "up": (names.up, inner, config.width, shares[1]),
        "down": (names.down, config.width, inner, None),
    }
    sources = {}
    for part, (pattern, outputs, inputs, share) in parts.items():
        name = f"model.layers.{layer}.{pattern.format(expert)}"
        if not names.stacked:
            sources[part] = Source(name, (outputs, inputs), "expert")
            continue
        stored = outputs if share is None else 2 * outputs
        bias = Source(f"{name}_bias", (count, stored), expert=expert, outputs=share)
        shape = (count, inputs, stored) if turned else (count, stored, inputs)
        sources[part] = Source(
            name, shape, "expert", bias if config.experts.biased else None, expert, turned, share
        )
    return _as_named(config, sources, layer, expert)


def all_sources(config: ModelSpec, experts: int | None = None) -> Iterator[Source]:
    """Biases included. Only the first `experts` of each layer, if that is given."""
    groups = [end_sources(config)]
    for layer in range(config.layers):
        groups.append(layer_sources(config, layer))
        if config.experts and config.is_sparse(layer):
            count = experts or config.experts.count
            groups += [expert_sources(config, layer, each) for each in range(count)]
    for source in (each for group in groups for each in group.values()):
        yield from (source, source.bias) if source.bias else (source,)


def count_parameters(config: ModelSpec) -> int:
    """As transformers counts them: tied embeddings once."""
    sources = all_sources(config, experts=1)
    total = sum(math.prod(each.shape) for each in sources if each.role != "constant")
    if experts := config.experts:
        one = expert_sources(config, 0, 0).values()
        size = sum(math.prod(part.shape) for each in one for part in (each, each.bias) if part)
        total += size * (experts.count - 1) * len(experts.layers)
    return total


def _as_named(
    config: ModelSpec, sources: dict[str, Source], layer: int = 0, expert: int | None = None
) -> dict[str, Source]:
    """Where a family says that they are."""
    names, prefix = dict(config.names), "expert " * (expert is not None)
    return {
        key: _stored(names[prefix + key], each, layer, expert or 0)
        if prefix + key in names
        else each
        for key, each in sources.items()
    }


def _stored(linear: Linear, usual: Source, layer: int, expert: int) -> Source:
    name, (outputs, inputs) = _spelt(linear.name, layer, expert), usual.shape
    share, period, groups = linear._share or (None, outputs, 1)
    if share and len(share) * groups != outputs:
        raise ValueError(
            f"this part of {name} has {len(share) * groups} outputs; the config needs {outputs}."
        )
    bias = Source(f"{name}.bias", (period * groups,), outputs=share, groups=groups)
    shape = (period * groups, inputs)[:: -1 if linear.transposed else 1]
    own = (bias if linear.bias else None, None, linear.transposed, share, groups)
    return Source(f"{name}.weight", shape, usual.role, *own)


def _spelt(name: str, layer: int, expert: int = 0) -> str:
    return name.replace("{layer}", str(layer)).replace("{expert}", str(expert))


def _linear(module: str, outputs: int, inputs: int, biased: bool = False) -> Source:
    bias = Source(f"{module}.bias", (outputs,)) if biased else None
    return Source(f"{module}.weight", (outputs, inputs), "dense", bias)


def _gated(module: str, width: int, inner: int, biased: bool) -> dict[str, Source]:
    shapes = {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
    return {part: _linear(f"{module}.{part}_proj", *shapes[part], biased) for part in shapes}


def _grouped_sources(config: ModelSpec, module: str) -> dict[str, Source]:
    width, head_dim = config.width, config.head_dim
    sources = {
        part: _linear(f"{module}.{part[0]}_proj", heads * head_dim, width, config.qkv_bias)
        for part, heads in (
            ("query", config.heads),
            ("key", config.kv_heads),
            ("value", config.kv_heads),
        )
    }
    sources["output"] = _linear(
        f"{module}.o_proj", width, config.heads * head_dim, config.output_bias
    )
    if config.sinks:
        sources["sinks"] = Source(f"{module}.sinks", (config.heads,))
    return sources


def _latent_sources(config: ModelSpec, module: str) -> dict[str, Source]:
    assert config.latent
    width, heads, latent = config.width, config.heads, config.latent
    queries, rank = heads * (latent.plain_dim + config.head_dim), latent.query_rank
    expanded = heads * (latent.plain_dim + latent.value_dim)
    sources = {
        "kv down": _linear(f"{module}.kv_a_proj_with_mqa", latent.kv_rank + config.head_dim, width),
        "k norm": Source(f"{module}.kv_a_layernorm.weight", (latent.kv_rank,)),
        "kv up": _linear(f"{module}.kv_b_proj", expanded, latent.kv_rank),
        "output": _linear(f"{module}.o_proj", width, heads * latent.value_dim),
    }
    if rank is None:
        return sources | {"q": _linear(f"{module}.q_proj", queries, width)}
    return sources | {
        "q down": _linear(f"{module}.q_a_proj", rank, width),
        "q norm": Source(f"{module}.q_a_layernorm.weight", (rank,)),
        "q": _linear(f"{module}.q_b_proj", queries, rank),
    }

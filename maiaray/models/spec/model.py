"""What a decoder computes: its dimensions, and which of the shared blocks it is made of."""

from dataclasses import dataclass
from typing import Literal

from maiaray.kernels.pointwise import Clamp
from maiaray.kernels.routing import Router
from maiaray.models.spec.generation_config import GenerationConfig
from maiaray.models.spec.layer import Function, Layer, Linear, Norm
from maiaray.models.spec.quantisation import Quantisation
from maiaray.models.spec.rope import Rope


@dataclass(frozen=True)
class Latent:
    """Attention whose cache holds one short vector for all heads, and a key's rotary part."""

    query_rank: int | None
    kv_rank: int
    plain_dim: int
    """Of a head's query and key, beside the `head_dim` that is rotated."""
    value_dim: int


@dataclass(frozen=True)
class ExpertNames:
    """Within a layer. A name without `{}` for the expert's number holds all experts."""

    router: str
    gate: str
    up: str
    down: str
    stacked: Literal["halves", "alternating"] | None = None
    """How gate and up share a tensor. Alternating ones are stored transposed."""


@dataclass(frozen=True)
class Experts:
    count: int
    width: int
    router: Router
    layers: frozenset[int]
    """The others have a dense feed-forward block."""
    names: ExpertNames
    shared_width: int = 0
    """Of the expert that every token takes."""
    biased: bool = False
    clamp: Clamp | None = None


@dataclass(frozen=True)
class ModelSpec:
    """Layers of norms, attention and a feed-forward block."""

    family: str
    layers: int
    width: int
    ffn_width: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    max_context: int
    norm_epsilon: float
    rope: Rope
    score_scale: float
    tied_embeddings: bool
    end_tokens: tuple[int, ...]
    layer: Layer
    final_norm: Norm
    qkv_bias: bool = False
    output_bias: bool = False
    ffn_bias: bool = False
    head_norms: tuple[Norm, ...] = ()
    """Of each head's query, and its key."""
    sinks: bool = False
    window: int = 0
    windowed: frozenset[int] = frozenset()
    """The layers in which a token sees only the last `window`."""
    latent: Latent | None = None
    experts: Experts | None = None
    embedding_gain: float = 1
    residual_gain: float = 1
    logit_gain: float = 1
    narrowing: Quantisation = Quantisation()  # noqa: RUF009
    """The checkpoint's own."""
    names: tuple[tuple[str, Linear], ...] = ()
    """Of the matrices that are not where Llama has them."""
    positions: int = 0
    """The rows of a learned table of positions."""
    gated: bool = True
    activation: Function | None = None
    """Instead of SiLU."""
    scores: Function | None = None
    logits: Function | None = None
    generation: GenerationConfig = GenerationConfig()  # noqa: RUF009
    draft_layers: int = 0
    """For multi-token prediction. A checkpoint may hold them after the others, and none is run."""

    def is_sparse(self, layer: int) -> bool:
        return self.experts is not None and layer in self.experts.layers

    @property
    def rotary_dim(self) -> int:
        return int(self.head_dim * self.rope.share) // 2 * 2

    @property
    def kv_entry(self) -> tuple[int, int]:
        """The shape of what the cache holds for one token of one KV head."""
        return (1, self.latent.kv_rank + self.head_dim) if self.latent else (2, self.head_dim)

"""The dimensions of a Llama-style decoder, and the tensors that they imply."""

import math
from dataclasses import dataclass

from maiaray.models.rope import Rope

EMBEDDING = "model.embed_tokens.weight"
OUTPUT_HEAD = "lm_head.weight"


@dataclass(frozen=True)
class ModelConfig:
    """A decoder of RMSNorm, grouped-query attention with rotary embedding, and SwiGLU."""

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
    tied_embeddings: bool
    qkv_bias: bool
    end_tokens: tuple[int, ...]

    @property
    def parameters(self) -> int:
        """The number of weights, counting tied embeddings once."""
        return sum(math.prod(shape) for shape in self.tensor_shapes().values())

    def tensor_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every distinct tensor by its Hugging Face name. Matrices are (outputs, inputs)."""
        query_width = self.heads * self.head_dim
        kv_width = self.kv_heads * self.head_dim
        per_layer: dict[str, tuple[int, ...]] = {
            "input_layernorm.weight": (self.width,),
            "self_attn.q_proj.weight": (query_width, self.width),
            "self_attn.k_proj.weight": (kv_width, self.width),
            "self_attn.v_proj.weight": (kv_width, self.width),
            "self_attn.o_proj.weight": (self.width, query_width),
            "post_attention_layernorm.weight": (self.width,),
            "mlp.gate_proj.weight": (self.ffn_width, self.width),
            "mlp.up_proj.weight": (self.ffn_width, self.width),
            "mlp.down_proj.weight": (self.width, self.ffn_width),
        }
        if self.qkv_bias:
            per_layer["self_attn.q_proj.bias"] = (query_width,)
            per_layer["self_attn.k_proj.bias"] = (kv_width,)
            per_layer["self_attn.v_proj.bias"] = (kv_width,)

        shapes: dict[str, tuple[int, ...]] = {EMBEDDING: (self.vocabulary, self.width)}
        for layer in range(self.layers):
            shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in per_layer.items()}
        shapes["model.norm.weight"] = (self.width,)
        if not self.tied_embeddings:
            shapes[OUTPUT_HEAD] = (self.vocabulary, self.width)
        return shapes

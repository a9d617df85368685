"""Models that can be named without any file, where only their dimensions matter."""

from collections.abc import Mapping
from dataclasses import replace

from maiaray.models.config import ModelConfig
from maiaray.models.rope import Rope

_LLAMA_8B = ModelConfig(
    family="llama",
    layers=32,
    width=4096,
    ffn_width=14_336,
    heads=32,
    kv_heads=8,
    head_dim=128,
    vocabulary=128_256,
    max_context=131_072,
    norm_epsilon=1e-5,
    rope=Rope(theta=500_000.0, scaling="llama3", factor=8.0),
    tied_embeddings=False,
    qkv_bias=False,
    end_tokens=(128_001,),
)

PRESETS: Mapping[str, ModelConfig] = {
    "smollm2-135m": ModelConfig(
        family="llama",
        layers=30,
        width=576,
        ffn_width=1536,
        heads=9,
        kv_heads=3,
        head_dim=64,
        vocabulary=49_152,
        max_context=8192,
        norm_epsilon=1e-5,
        rope=Rope(theta=100_000.0),
        tied_embeddings=True,
        qkv_bias=False,
        end_tokens=(2,),
    ),
    # The dimensions given in the Maia 200 paper, so that its measurement can be compared.
    "qwen2.5-7b": ModelConfig(
        family="qwen2",
        layers=28,
        width=3584,
        ffn_width=18_944,
        heads=28,
        kv_heads=4,
        head_dim=128,
        vocabulary=151_936,
        max_context=131_072,
        norm_epsilon=1e-6,
        rope=Rope(theta=1_000_000.0),
        tied_embeddings=False,
        qkv_bias=True,
        end_tokens=(151_643,),
    ),
    "llama-3.1-8b": _LLAMA_8B,
    "llama-3.1-70b": replace(_LLAMA_8B, layers=80, width=8192, ffn_width=28_672, heads=64),
    "llama-3.1-405b": replace(_LLAMA_8B, layers=126, width=16_384, ffn_width=53_248, heads=128),
}

# Where to find weights for each preset.
HUB_NAMES: Mapping[str, str] = {
    "smollm2-135m": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "qwen2.5-7b": "Qwen/Qwen2.5-7B",
    "llama-3.1-8b": "meta-llama/Llama-3.1-8B",
    "llama-3.1-70b": "meta-llama/Llama-3.1-70B",
    "llama-3.1-405b": "meta-llama/Llama-3.1-405B",
}

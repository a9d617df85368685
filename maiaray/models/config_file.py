"""Hugging Face's config.json. What would change the computation is honoured or refused by name."""

from dataclasses import replace
from pathlib import Path

from maiaray.errors import InputError
from maiaray.models.config import ModelConfig
from maiaray.models.jsonfile import Fields, show
from maiaray.models.rope import Rope

CONFIG_FILE = "config.json"
GENERATION_FILE = "generation_config.json"

_ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
}
_FLOAT_TYPES = ("bfloat16", "float16", "float32")
_ROPE_KEYS = {"rope_type", "type", "rope_theta", "partial_rotary_factor"}
_SCALING_KEYS = {
    "factor",
    "low_freq_factor",
    "high_freq_factor",
    "original_max_position_embeddings",
}

# Far beyond any published model, so only a damaged file reaches them.
_MAX_LAYERS = 2**10
_MAX_HEADS = 2**12
_MAX_HEAD_DIM = 2**12
_MAX_WIDTH = 2**20
_MAX_VOCABULARY = 2**24
_MAX_CONTEXT = 2**30


def read_config(path: Path, origin: str | None = None) -> ModelConfig:
    """Read a config.json under any name. Errors name `origin`, by default the path."""
    fields = Fields.read(path, origin)
    family = _family(fields)
    _refuse_variants(fields, family)

    width = fields.count("hidden_size", _MAX_WIDTH)
    heads = fields.count("num_attention_heads", _MAX_HEADS)
    # Llama's configs predate grouped queries; the other families always state the number.
    kv_heads = fields.count("num_key_value_heads", _MAX_HEADS, heads if family == "llama" else None)
    if heads % kv_heads:
        raise fields.invalid("num_key_value_heads", f"a divisor of the {heads} attention heads")
    vocabulary = fields.count("vocab_size", _MAX_VOCABULARY)
    max_context = fields.count("max_position_embeddings", _MAX_CONTEXT)
    config = ModelConfig(
        family=family,
        layers=fields.count("num_hidden_layers", _MAX_LAYERS),
        width=width,
        ffn_width=fields.count("intermediate_size", _MAX_WIDTH),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=_head_dim(fields, width, heads),
        vocabulary=vocabulary,
        max_context=max_context,
        norm_epsilon=fields.number("rms_norm_eps", 1e-30, 1, default=1e-6),
        rope=_rope(fields, max_context),
        tied_embeddings=fields.flag("tie_word_embeddings"),
        qkv_bias=family == "qwen2",
        end_tokens=_end_tokens(fields),
    )
    _refuse_sliding_window(fields, config)
    return config


def read_folder_config(folder: Path) -> ModelConfig:
    """Read a folder's config.json, with the end tokens of its generation config if it has any."""
    if not (folder / CONFIG_FILE).exists():
        raise InputError(
            f"{folder} has no {CONFIG_FILE}. Give the folder that holds the model's files."
        )
    config = read_config(folder / CONFIG_FILE)
    if not (folder / GENERATION_FILE).exists():
        return config
    end_tokens = _end_tokens(Fields.read(folder / GENERATION_FILE))
    return replace(config, end_tokens=end_tokens or config.end_tokens)


def _family(fields: Fields) -> str:
    architectures = fields.texts("architectures")
    family = fields.text("model_type", "")
    if not family and not architectures:
        raise InputError(
            f"{fields.origin} is not a model's config: it has neither `model_type` nor "
            f"`architectures`. Give the model's {CONFIG_FILE}."
        )
    for known, architecture in _ARCHITECTURES.items():
        # Early conversions spell it LLaMAForCausalLM.
        same_class = all(name.lower() == architecture.lower() for name in architectures)
        if same_class and family in (known, ""):
            return known
    found = ", ".join(architectures) or family
    if architectures and family:
        found += f" (`model_type` {show(family)})"
    raise InputError(
        f"{fields.origin}: the architecture {found} is not supported. "
        f"Use a model of one of these: {', '.join(_ARCHITECTURES.values())}."
    )


def _refuse_variants(fields: Fields, family: str) -> None:
    for key in ("quantization_config", "quantization", "compression_config"):
        if fields.get(key):
            raise fields.unsupported(key, "Use the model's unquantised release.")
    for key in ("dtype", "torch_dtype"):
        if fields.text(key, "bfloat16") not in _FLOAT_TYPES:
            raise fields.unsupported(key, f"Use a release in one of: {', '.join(_FLOAT_TYPES)}.")
    if fields.text("hidden_act", "silu") not in ("silu", "swish"):
        raise fields.unsupported("hidden_act", 'Use a model whose activation is "silu".')
    if fields.section("auto_map").get("AutoModelForCausalLM"):
        raise fields.unsupported(
            "auto_map", f"A model's own code is never run; remove the field to run it as {family}."
        )

    advice = "Use a model without this feature."
    for key in ("mlp_bias", "rope_interleaved", "rope_traditional", "use_mrope"):
        if fields.flag(key):
            raise fields.unsupported(key, advice)
    # Llama's flag also biases the output projection, so it is not Qwen2's arrangement.
    if family != "qwen2" and fields.flag("attention_bias"):
        raise fields.unsupported("attention_bias", advice)
    if fields.get("dual_chunk_attention_config"):
        raise fields.unsupported("dual_chunk_attention_config", advice)
    if fields.get("is_causal") is False:
        raise fields.unsupported("is_causal", "Use a model with causal attention.")


def _refuse_sliding_window(fields: Fields, config: ModelConfig) -> None:
    advice = "Use a model with full attention in every layer."
    layer_types = fields.texts("layer_types")
    if others := sorted(set(layer_types) - {"full_attention"}):
        raise fields.unsupported("layer_types", f"It includes {others[0]}. {advice}")
    if config.family == "qwen2":
        # Qwen2 always states a window, but only applies it if asked, from this layer on.
        first_layer = fields.get("max_window_layers", 28)
        never_starts = isinstance(first_layer, int) and first_layer >= config.layers
        if layer_types or never_starts or not fields.flag("use_sliding_window"):
            return
    if "sliding_window" not in fields.values and config.family != "llama":
        raise InputError(
            f"{fields.origin}: `sliding_window` is missing, which for {config.family} means a "
            "window of 4,096 tokens, and that is not supported. Set it to null for full attention."
        )
    # A window that covers the longest context hides nothing.
    if fields.count("sliding_window", _MAX_CONTEXT, config.max_context) < config.max_context:
        raise fields.unsupported("sliding_window", advice)


def _head_dim(fields: Fields, width: int, heads: int) -> int:
    if fields.get("head_dim") is None and width % (2 * heads):
        raise fields.invalid(
            "hidden_size", f"an even multiple of the {heads} attention heads, or `head_dim` given"
        )
    head_dim = fields.count("head_dim", _MAX_HEAD_DIM, width // heads)
    if head_dim % 2:
        raise fields.invalid("head_dim", "even, since rotary embedding turns pairs")
    return head_dim


def _rope(fields: Fields, max_context: int) -> Rope:
    # As in transformers, the old spelling wins: it is the one that users add to extend a context.
    section = fields.section("rope_scaling" if fields.get("rope_scaling") else "rope_parameters")
    for place in (fields, section):
        if place.number("partial_rotary_factor", 0, 1, default=1) != 1:
            raise place.unsupported("partial_rotary_factor", "Use a model that turns whole heads.")
    type_key = "rope_type" if section.get("rope_type") is not None else "type"
    scaling = section.text(type_key, "default")
    if scaling not in ("default", "linear", "llama3"):
        raise section.unsupported(type_key, "Use default, linear or llama3 scaling.")
    known = _ROPE_KEYS if scaling == "default" else _ROPE_KEYS | _SCALING_KEYS
    for key in section.values:
        if key not in known and section.get(key) is not None:
            raise section.unsupported(key, f"The rope type {show(scaling)} has no such setting.")

    theta = 10_000.0
    for place in (fields, fields.section("rope_parameters"), section):
        theta = place.number("rope_theta", 1, 1e30, default=theta)
    if scaling == "default":
        return Rope(theta)
    factor = section.number("factor", 1e-6, 1e6)
    if scaling == "linear":
        return Rope(theta, "linear", factor)
    low = section.number("low_freq_factor", 1e-6, 1e6)
    high = section.number("high_freq_factor", 1e-6, 1e6)
    if high <= low:
        raise section.invalid("high_freq_factor", f"above `low_freq_factor`, which is {low:g}")
    original_context = max_context
    for place in (section, fields):
        original_context = place.count(
            "original_max_position_embeddings", _MAX_CONTEXT, original_context
        )
    return Rope(theta, "llama3", factor, low, high, original_context)


def _end_tokens(fields: Fields) -> tuple[int, ...]:
    value = fields.get("eos_token_id", [])
    listed = value if isinstance(value, list) else [value]
    tokens = tuple(token for token in listed if type(token) is int)
    if len(tokens) != len(listed):
        raise fields.invalid("eos_token_id", "a token id or a list of them")
    return tokens

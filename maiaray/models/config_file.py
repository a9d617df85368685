"""Hugging Face's config.json. What would change the computation is honoured or refused by name."""

import fnmatch
import re
from dataclasses import replace
from pathlib import Path

from maiaray.errors import InputError
from maiaray.models.config import ModelConfig
from maiaray.models.families import FAMILIES, MOST_HEAD_DIM, MOST_LAYERS, MOST_WIDTH
from maiaray.models.jsonfile import Fields, show
from maiaray.models.narrowing import read_narrowing
from maiaray.models.norms import rms_norm, usual_layer
from maiaray.models.own_family import describe_with, model_types
from maiaray.models.rope import MOST_CONTEXT, read_rope
from maiaray.models.tensors import narrowed_names
from maiaray.user_code import UserFile

CONFIG_FILE = "config.json"
GENERATION_FILE = "generation_config.json"

_FLOAT_TYPES = ("bfloat16", "float16", "float32")
_MOST_HEADS, _MOST_VOCABULARY = 2**12, 2**24
_PORTED_CODE = "modeling_deepseek.DeepseekV3ForCausalLM"
"""What DeepSeek's configs name, and transformers has since taken in."""


def read_config(
    path: Path, origin: str | None = None, family: UserFile | None = None
) -> ModelConfig:
    """Read a config.json under any name. Errors name `origin`, by default the path."""
    return config_from(Fields.read(path, origin, is_config=True), family)


def config_from(fields: Fields, family: UserFile | None = None) -> ModelConfig:
    """A user's `family` comes before the shipped ones, for the types of model that it lists."""
    if family and fields.get("model_type") in model_types(family):
        config = describe_with(family, fields)
    else:
        name = _family(fields, family)
        _refuse_variants(fields, name)
        config = read_like(fields, name, partly_rotated=False)
    _require_uniform_narrowing(fields, config)
    return config


def read_like(fields: Fields, name: str | None, partly_rotated: bool = True) -> ModelConfig:
    """As the shipped family of that name; with none, the plain decoder of the common fields."""
    family = FAMILIES[name] if name else None
    fields = replace(fields, values={**(family.defaults if family else {}), **fields.values})
    width = fields.count("hidden_size", MOST_WIDTH)
    heads = fields.count("num_attention_heads", _MOST_HEADS)
    kv_heads = fields.count("num_key_value_heads", _MOST_HEADS, heads)
    if heads % kv_heads:
        raise fields.invalid("num_key_value_heads", f"a divisor of the {heads} attention heads")
    max_context = fields.count("max_position_embeddings", MOST_CONTEXT)
    rope = read_rope(fields, max_context, partly_rotated and name != "deepseek_v3")
    if rope.scaling == "yarn":
        # Users add YaRN to a config to go past the context that it states.
        max_context = min(max(max_context, int(rope.original_context * rope.factor)), MOST_CONTEXT)
    head_dim = _head_dim(fields, "qk_rope_head_dim" if name == "deepseek_v3" else "head_dim")
    epsilon = fields.number("rms_norm_eps", 1e-30, 1, default=1e-6)
    plain = ModelConfig(
        family=fields.text("model_type", "") or name or "",
        layers=fields.count("num_hidden_layers", MOST_LAYERS),
        width=width,
        ffn_width=fields.count("intermediate_size", MOST_WIDTH),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        vocabulary=fields.count("vocab_size", _MOST_VOCABULARY),
        max_context=max_context,
        norm_epsilon=epsilon,
        rope=rope,
        score_scale=head_dim**-0.5,
        tied_embeddings=fields.flag("tie_word_embeddings"),
        end_tokens=_end_tokens(fields),
        layer=usual_layer(epsilon),
        final_norm=rms_norm("model.norm", epsilon),
        narrowing=read_narrowing(fields),
    )
    config = family.describe(fields, plain) if family else plain
    if config.experts and not config.experts.layers:
        config = replace(config, experts=None)
    return config


def read_folder_config(folder: Path, family: UserFile | None = None) -> ModelConfig:
    """Read a folder's config.json, with the end tokens of its generation config if it has any."""
    if not (folder / CONFIG_FILE).exists():
        raise InputError(
            f"{folder} has no {CONFIG_FILE}. Give the folder that holds the model's files."
        )
    config = read_config(folder / CONFIG_FILE, None, family)
    if not (folder / GENERATION_FILE).exists():
        return config
    end_tokens = _end_tokens(Fields.read(folder / GENERATION_FILE, is_config=True))
    return replace(config, end_tokens=end_tokens or config.end_tokens)


def _family(fields: Fields, own: UserFile | None) -> str:
    architectures = fields.texts("architectures")
    family = fields.text("model_type", "")
    if not family and not architectures:
        raise InputError(
            f"{fields.origin} is not a model's config: it has neither `model_type` nor "
            f"`architectures`. Give the model's {CONFIG_FILE}."
        )
    for known, (architecture, *_) in FAMILIES.items():
        # Early conversions spell it LLaMAForCausalLM.
        same_class = all(name.lower() == architecture.lower() for name in architectures)
        if same_class and family in (known, ""):
            return known
    found = ", ".join(architectures) or family
    if architectures and family:
        found += f" (`model_type` {show(family)})"
    advice = "Or describe it in a Python file, and give that as --family."
    if own:
        advice = f"{own} is for a `model_type` of {', '.join(model_types(own))}."
    raise InputError(
        f"{fields.origin}: the architecture {found} is not supported. "
        f"Use a model of one of these: {', '.join(each[0] for each in FAMILIES.values())}. "
        + advice
    )


def _refuse_variants(fields: Fields, family: str) -> None:
    for key in ("dtype", "torch_dtype"):
        if fields.text(key, "bfloat16") not in _FLOAT_TYPES:
            raise fields.unsupported(key, f"Use a release in one of: {', '.join(_FLOAT_TYPES)}.")
    if fields.text("hidden_act", "silu") not in ("silu", "swish"):
        raise fields.unsupported("hidden_act", 'Use a model whose activation is "silu".')
    own_code = fields.section("auto_map").get("AutoModelForCausalLM")
    if own_code and (family, own_code) != ("deepseek_v3", _PORTED_CODE):
        raise fields.unsupported(
            "auto_map", f"A model's own code is never run; remove the field to run it as {family}."
        )
    features = [
        *("rope_interleaved", "rope_traditional", "use_mrope", "dual_chunk_attention_config"),
        *("attn_logit_softcapping", "final_logit_softcapping", "attention_chunk_size", "clip_qkv"),
        *("shared_intermediate_size", "shared_expert_intermediate_size", "per_layer_config"),
        *["mlp_bias"] * (family != "llama"),
    ]
    for key in features:
        if fields.get(key):
            raise fields.unsupported(key, "Use a model without this feature.")
    if fields.get("is_causal") is False:
        raise fields.unsupported("is_causal", "Use a model with causal attention.")


def _require_uniform_narrowing(fields: Fields, config: ModelConfig) -> None:
    """A config may list the modules that are never narrowed anyway."""
    narrowing = config.narrowing
    if narrowing.experts_only and not config.experts:
        raise fields.unsupported("quantization_config", "It narrows experts, and there are none.")
    if not narrowing.skipped:
        return
    skipped = re.compile("|".join(fnmatch.translate(f"*.{each}.*") for each in narrowing.skipped))
    for name in narrowed_names(config):
        if skipped.match(f".{name}."):
            raise fields.unsupported(
                "quantization_config",
                f"It leaves out {name}, but all such matrices share a format. "
                "Use the model's unquantised release, and --weights.",
            )


def _head_dim(fields: Fields, key: str) -> int:
    width = fields.count("hidden_size", MOST_WIDTH)
    heads = fields.count("num_attention_heads", _MOST_HEADS)
    if fields.get(key) is None and width % (2 * heads):
        raise fields.invalid(
            "hidden_size", f"an even multiple of the {heads} attention heads, or `{key}` given"
        )
    head_dim = fields.count(key, MOST_HEAD_DIM, width // heads)
    if head_dim % 2:
        raise fields.invalid(key, "even, since rotary embedding turns pairs")
    return head_dim


def _end_tokens(fields: Fields) -> tuple[int, ...]:
    value = fields.get("eos_token_id", [])
    listed = value if isinstance(value, list) else [value]
    tokens = tuple(token for token in listed if type(token) is int)
    if len(tokens) != len(listed):
        raise fields.invalid("eos_token_id", "a token id or a list of them")
    return tokens

"""Hugging Face's config.json. What would change the computation is honoured or refused by name."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from maiaray.errors import InputError
from maiaray.inputs.json_fields import Fields, show
from maiaray.inputs.user_code import UserFile
from maiaray.models.families.config import Config
from maiaray.models.families.shipped import FAMILIES
from maiaray.models.families.user import describe_with, model_types
from maiaray.models.loading.exclusions import with_exclusions
from maiaray.models.spec.generation_config import read_end_tokens, read_generation_config
from maiaray.models.spec.model import ModelSpec
from maiaray.models.spec.quantisation import (
    OTHER_RELEASE,
    Quantisation,
    read_modelopt,
    require_fp8_kv,
)
from maiaray.numerics.formats import fp8

CONFIG_FILE = "config.json"
GENERATION_FILE = "generation_config.json"
_MODELOPT_FILE = "hf_quant_config.json"
_INTEGER_FILES = {"quantize_config.json": "GPTQ", "quant_config.json": "AWQ"}
SIDE_FILES = (GENERATION_FILE, _MODELOPT_FILE, *_INTEGER_FILES)

_FLOAT_TYPES = ("bfloat16", "float16", "float32")
_PORTED_CODE = "modeling_deepseek.DeepseekV3ForCausalLM"
"""What DeepSeek's configs name, and transformers has since taken in."""


def read_config(path: Path, origin: str | None = None, family: UserFile | None = None) -> ModelSpec:
    """Read a config, with the files beside it that amend it. Errors name `origin`, or the path."""
    fields = Fields.read(path, origin, is_config=True)
    present = [name for name in SIDE_FILES if (path.parent / name).exists()]
    if path.name == CONFIG_FILE:
        beside = {
            name: Fields.read(path.parent / name, origin and f"{origin}/{name}", is_config=True)
            for name in present
        }
        return config_from(fields, family, beside)
    config = config_from(fields, family)
    formats = set(present) - {GENERATION_FILE}
    if fields.get("quantization_config"):
        formats &= {_MODELOPT_FILE}  # It overrules the others, but this one may add FP8 KV.
    if formats:
        raise InputError(
            f"{path} lies beside {min(formats)}, which may or may not give its formats. Name it "
            f"{CONFIG_FILE} if it does, and otherwise move it to another folder."
        )
    return config


def config_from(
    fields: Fields, family: UserFile | None = None, beside: Mapping[str, Fields] | None = None
) -> ModelSpec:
    """A user's `family` comes before the shipped ones, for the types of model that it lists."""
    beside = beside or {}
    if family and fields.get("model_type") in model_types(family):
        config = describe_with(family, fields)
    else:
        name = _family(fields, family)
        _refuse_variants(fields, name)
        if section := FAMILIES[name].section:
            _refuse_variants(fields.section(section), name)
        fields = replace(fields, values={"eos_token_id": FAMILIES[name].end_token, **fields.values})
        config = replace(FAMILIES[name].read(Config(fields)), family=name)
    # As in transformers, the config's own settings count only if there is no such file.
    generation = beside.get(GENERATION_FILE, fields)
    return replace(
        config,
        quantisation=_stored_formats(fields, beside, config),
        end_tokens=read_end_tokens(generation) or config.end_tokens,
        generation=read_generation_config(generation, config.vocabulary),
    )


def _family(fields: Fields, own: UserFile | None) -> str:
    architectures = fields.texts("architectures")
    family = fields.text("model_type", "")
    if not family and not architectures:
        raise InputError(
            f"{fields.origin} is not a model's config: it has neither `model_type` nor "
            f"`architectures`. Give the model's {CONFIG_FILE}."
        )
    for known, each in FAMILIES.items():
        # Early conversions spell it LLaMAForCausalLM.
        same_class = all(name.lower() == each.architecture.lower() for name in architectures)
        if same_class and family in (known, ""):
            return known
    found = ", ".join(architectures) or family
    if architectures and family:
        found += f" (`model_type` {show(family)})"
    cause = f"the architecture {found} is not supported"
    choices = [each.architecture for each in FAMILIES.values()]
    if architectures and set(architectures) <= set(choices):
        cause = f"the `model_type` {show(family)} is not supported for {architectures[0]}"
        choices = [f"{each.architecture} as {known}" for known, each in FAMILIES.items()]
    advice = "Or describe it in a Python file, and give that as --family."
    if own:
        advice = f"{own} is for a `model_type` of {', '.join(model_types(own))}."
    raise InputError(
        f"{fields.origin}: {cause}. Use a model of one of these: {', '.join(choices)}. {advice}"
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
        *("llama_4_scaling", "use_bidirectional_attention", "mlp_bias"),
    ]
    for key in features:
        if fields.get(key) and key not in FAMILIES[family].reads:
            raise fields.unsupported(key, "Use a model without this feature.")
    # vLLM applies it to a Llama's logits, and transformers does not.
    fields.require("logit_scale", 1)
    if fields.get("is_causal") is False:
        raise fields.unsupported("is_causal", "Use a model with causal attention.")


def _stored_formats(
    fields: Fields, beside: Mapping[str, Fields], config: ModelSpec
) -> Quantisation:
    """As in vLLM, `quantization_config` comes before any other file. Either may give KV."""
    if config.quantisation.experts_only and not config.experts:
        raise fields.unsupported("quantization_config", "It quantises experts, and there are none.")
    modelopt = beside.get(_MODELOPT_FILE)
    # Read in any case: an exporter may leave its source's section in the config.
    exported = read_modelopt(modelopt) if modelopt else config.quantisation
    if fields.get("quantization_config"):
        if modelopt and config.quantisation.kv is fp8:
            require_fp8_kv(modelopt, fields.origin)
        elif modelopt and exported.kv is fp8:
            require_fp8_kv(fields.section("quantization_config"), modelopt.origin)
            config = replace(config, quantisation=replace(config.quantisation, kv=fp8))
        return with_exclusions(config, fields.origin)
    for name in sorted(beside.keys() & _INTEGER_FILES):
        raise InputError(
            f"{beside[name].origin} says that the weights are quantised by "
            f"{_INTEGER_FILES[name]}, which is not supported. {OTHER_RELEASE}"
        )
    return with_exclusions(replace(config, quantisation=exported), (modelopt or fields).origin)

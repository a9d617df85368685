"""How each family differs from the plain decoder that a config's common fields describe."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

from maiaray.inputs.json_fields import Fields
from maiaray.kernels.pointwise import Clamp
from maiaray.kernels.routing import Router
from maiaray.models.spec.model import ExpertNames, Experts, Latent, ModelSpec
from maiaray.models.spec.norms import usual_head_norms
from maiaray.models.spec.rope import MOST_CONTEXT

# Far beyond any published model, so only a damaged file reaches them.
MOST_LAYERS, MOST_HEAD_DIM, MOST_WIDTH, MOST_EXPERTS = 2**10, 2**12, 2**20, 2**12

_LAYER_TYPES = ("full_attention", "sliding_attention")
NUMBERED = ExpertNames(
    "mlp.gate",
    "mlp.experts.{}.gate_proj.weight",
    "mlp.experts.{}.up_proj.weight",
    "mlp.experts.{}.down_proj.weight",
)


class Family(NamedTuple):
    architecture: str
    describe: Callable[[Fields, ModelSpec], ModelSpec]
    defaults: Mapping[str, object] = {}
    """transformers' values for fields that a config leaves out."""
    end_token: int | None = None
    """The same for `eos_token_id`, which a user's family does not inherit."""


def _llama(fields: Fields, config: ModelSpec) -> ModelSpec:
    _no_window(fields, config)
    return replace(_biased(fields, config), ffn_bias=fields.flag("mlp_bias"))


def _mistral(fields: Fields, config: ModelSpec) -> ModelSpec:
    fields.require("attention_bias", False)
    return _windowed(fields, config, range(config.layers))


def _qwen2(fields: Fields, config: ModelSpec) -> ModelSpec:
    return replace(_qwen_window(fields, config), qkv_bias=True)


def _qwen3(fields: Fields, config: ModelSpec) -> ModelSpec:
    return replace(
        _biased(fields, _qwen_window(fields, config)),
        head_norms=usual_head_norms(config.norm_epsilon),
    )


def _mixtral(fields: Fields, config: ModelSpec) -> ModelSpec:
    gate, down, up = (f"block_sparse_moe.experts.{{}}.w{part}.weight" for part in "123")
    names = ExpertNames("block_sparse_moe.gate", gate, up, down)
    _no_layer_types(fields, config)
    return replace(_mistral(fields, config), experts=_experts(fields, config, names))


def _qwen3_moe(fields: Fields, config: ModelSpec) -> ModelSpec:
    experts = _experts(fields, config, NUMBERED)
    every = fields.count("decoder_sparse_step", MOST_LAYERS, 1)
    dense = fields.numbers("mlp_only_layers", 0, MOST_LAYERS)
    experts = replace(
        experts,
        width=fields.count("moe_intermediate_size", MOST_WIDTH),
        router=experts.router._replace(normalised=fields.flag("norm_topk_prob")),
        layers=frozenset(range(every - 1, config.layers, every)) - set(dense),
    )
    if fields.flag("use_sliding_window"):
        _no_layer_types(fields, config)
        config = _windowed(fields, config, range(config.layers))
    return replace(
        _biased(fields, config), head_norms=usual_head_norms(config.norm_epsilon), experts=experts
    )


def _granite_moe(fields: Fields, config: ModelSpec) -> ModelSpec:
    _no_window(fields, config)
    both, down = (f"block_sparse_moe.{part}_linear.weight" for part in ("input", "output"))
    names = ExpertNames("block_sparse_moe.router.layer", both, both, down, "halves")
    return replace(
        _biased(fields, config),
        experts=_experts(fields, config, names),
        score_scale=_gain(fields, "attention_multiplier"),
        embedding_gain=_gain(fields, "embedding_multiplier"),
        residual_gain=_gain(fields, "residual_multiplier"),
        logit_gain=1 / _gain(fields, "logits_scaling"),
    )


def _deepseek_v3(fields: Fields, config: ModelSpec) -> ModelSpec:
    _no_window(fields, config)
    only = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
    for key, value in (
        only | {"attention_bias": False, "num_key_value_heads": config.heads}
    ).items():
        fields.require(key, value)
    latent = Latent(
        fields.count("q_lora_rank", MOST_WIDTH, 0, least=0) or None,
        fields.count("kv_lora_rank", MOST_WIDTH),
        fields.count("qk_nope_head_dim", MOST_HEAD_DIM),
        fields.count("v_head_dim", MOST_HEAD_DIM),
    )
    experts = _experts(fields, config, NUMBERED)
    groups = fields.count("n_group", max(experts.count // 2, 1))
    chosen_groups = fields.count("topk_group", groups)
    if experts.count % groups or experts.count // groups * chosen_groups < experts.router.chosen:
        raise fields.invalid(
            "n_group", "a divisor of the experts that leaves enough to choose from"
        )
    normalised, gain = fields.flag("norm_topk_prob"), _gain(fields, "routed_scaling_factor")
    width = fields.count("moe_intermediate_size", MOST_WIDTH)
    dense = fields.count("first_k_dense_replace", MOST_LAYERS, least=0)
    experts = replace(
        experts,
        width=width,
        router=Router(experts.router.chosen, "sigmoid", normalised, gain, groups, chosen_groups),
        layers=frozenset(range(dense, config.layers)),
        shared_width=width * fields.count("n_shared_experts", MOST_EXPERTS, 0, least=0),
    )
    scale = (latent.plain_dim + config.head_dim) ** -0.5 * config.rope.head_gain**2
    rope = replace(config.rope, interleaved=fields.flag("rope_interleave"))
    key = "num_mtp_layers" if "num_mtp_layers" in fields.values else "num_nextn_predict_layers"
    config = replace(config, draft_layers=fields.count(key, MOST_LAYERS, 1, least=0))
    return replace(config, kv_heads=1, latent=latent, rope=rope, experts=experts, score_scale=scale)


def _gpt_oss(fields: Fields, config: ModelSpec) -> ModelSpec:
    both = "mlp.experts.gate_up_proj"
    names = ExpertNames("mlp.router", both, both, "mlp.experts.down_proj", "alternating")
    clamp = Clamp(_gain(fields, "swiglu_limit", 7), _gain(fields, "swiglu_alpha", 1.702))
    experts = replace(_experts(fields, config, names), biased=True, clamp=clamp)
    config = _windowed(fields, _biased(fields, config), range(0, config.layers, 2))
    return replace(config, sinks=True, experts=experts)


def _biased(fields: Fields, config: ModelSpec) -> ModelSpec:
    biased = fields.flag("attention_bias")
    return replace(config, qkv_bias=biased, output_bias=biased)


def _gain(fields: Fields, key: str, default: float = 1) -> float:
    return fields.number(key, 1e-9, 1e9, default)


def _experts(fields: Fields, config: ModelSpec, names: ExpertNames) -> Experts:
    spellings = ("n_routed_experts", "num_experts", "num_local_experts")
    key = next((each for each in spellings if fields.get(each) is not None), spellings[-1])
    count = fields.count(key, MOST_EXPERTS)
    router = Router(fields.count("num_experts_per_tok", count))
    return Experts(count, config.ffn_width, router, frozenset(range(config.layers)), names)


def _windowed(fields: Fields, config: ModelSpec, usual: Collection[int]) -> ModelSpec:
    """The window applies in the `usual` layers, unless the config lists their types."""
    types = fields.texts("layer_types")
    if others := sorted(set(types) - set(_LAYER_TYPES)):
        raise fields.unsupported("layer_types", f"It includes {others[0]}.")
    if types and len(types) != config.layers:
        raise fields.invalid("layer_types", f"a list of {config.layers}, one for each layer")
    layers = [n for n, kind in enumerate(types) if kind == _LAYER_TYPES[1]] if types else usual
    default = None if types and layers else config.max_context
    window = fields.count("sliding_window", MOST_CONTEXT, default) if layers else 0
    # A window that covers the longest context hides nothing.
    if not 0 < window < config.max_context:
        return config
    return replace(config, window=window, windowed=frozenset(layers))


def _qwen_window(fields: Fields, config: ModelSpec) -> ModelSpec:
    """Qwen always states a window, but applies it only if asked, and from some layer on."""
    if not fields.flag("use_sliding_window"):
        fields = replace(fields, values={**fields.values, "sliding_window": None})
    first = fields.count("max_window_layers", MOST_LAYERS, 28, least=0)
    return _windowed(fields, config, range(first, config.layers))


def _no_layer_types(fields: Fields, config: ModelSpec) -> None:
    if fields.get("sliding_window") and _LAYER_TYPES[0] in fields.texts("layer_types"):
        raise fields.unsupported("layer_types", f"In {config.family}, a window is in all layers.")


def _no_window(fields: Fields, config: ModelSpec) -> None:
    if _windowed(fields, config, range(config.layers)).windowed:
        raise fields.unsupported("sliding_window", f"A {config.family} model has full attention.")


_WINDOW = {"sliding_window": 4096}
_GPT_OSS_ROPE = {
    "rope_type": "yarn",
    "factor": 32,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}

FAMILIES: Mapping[str, Family] = {
    "llama": Family("LlamaForCausalLM", _llama, end_token=2),
    "mistral": Family(
        "MistralForCausalLM", _mistral, _WINDOW | {"num_key_value_heads": 8}, end_token=2
    ),
    "qwen2": Family("Qwen2ForCausalLM", _qwen2, _WINDOW | {"num_key_value_heads": 32}),
    "qwen3": Family(
        "Qwen3ForCausalLM", _qwen3, _WINDOW | {"num_key_value_heads": 32, "head_dim": 128}
    ),
    "mixtral": Family(
        "MixtralForCausalLM",
        _mixtral,
        {"num_key_value_heads": 8, "rope_theta": 1e6, "rms_norm_eps": 1e-5},
        end_token=2,
    ),
    "qwen3_moe": Family("Qwen3MoeForCausalLM", _qwen3_moe, _WINDOW | {"num_key_value_heads": 4}),
    "granitemoe": Family("GraniteMoeForCausalLM", _granite_moe, end_token=2),
    "deepseek_v3": Family(
        "DeepseekV3ForCausalLM",
        _deepseek_v3,
        {"q_lora_rank": 1536, "rope_interleave": True, "norm_topk_prob": True}
        | {"n_shared_experts": 1, "routed_scaling_factor": 2.5, "first_k_dense_replace": 3},
        end_token=1,
    ),
    "gpt_oss": Family(
        "GptOssForCausalLM",
        _gpt_oss,
        {"num_key_value_heads": 8, "head_dim": 64, "sliding_window": 128, "attention_bias": True}
        | {"rope_theta": 150_000, "rope_parameters": _GPT_OSS_ROPE, "rms_norm_eps": 1e-5},
    ),
}

"""More families, which between them use what the examples in workloads/ do not."""

from maiaray.extending import (
    Attention,
    Experts,
    FeedForward,
    Linear,
    Norm,
    Parallel,
    decoder,
    layer_norm,
    rms_norm,
)
from maiaray.operators import gelu_tanh

MODEL_TYPES = ["gpt2", "cohere", "olmo", "phi", "mixtral"]
LAYER = "model.layers.{layer}"


def describe(config):
    return globals()[config.get("model_type")](config)


def gpt2(config):
    width, layer = config.count("n_embd"), "transformer.h.{layer}"
    config = config.updated(
        hidden_size=width,
        intermediate_size=config.count("n_inner", 4 * width),
        num_hidden_layers=config.count("n_layer"),
        num_attention_heads=config.count("n_head"),
        max_position_embeddings=config.count("n_positions"),
        partial_rotary_factor=0,
        tie_word_embeddings=True,
    )
    joined, output, up, down = (
        Linear(f"{layer}.{name}", bias=True, transposed=True)
        for name in ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")
    )
    query, key, value = joined.split(width, width, width)
    first, second = (layer_norm(f"{layer}.ln_{n}", 1e-5) for n in (1, 2))
    return decoder(
        config,
        [
            Attention(before=first, query=query, key=key, value=value, output=output),
            FeedForward(before=second, up=up, activation=gelu_tanh, down=down),
        ],
        embedding=Linear("transformer.wte"),
        positions=Linear("transformer.wpe"),
        final_norm=layer_norm("transformer.ln_f", 1e-5),
    )


def cohere(config):
    norm, scale = (
        layer_norm(f"{LAYER}.input_layernorm", 1e-5, bias=False),
        config.get("logit_scale"),
    )
    return decoder(
        config,
        Parallel(Attention(before=norm, interleaved=True), FeedForward(before=norm)),
        final_norm=layer_norm("model.norm", 1e-5, bias=False),
        logits=lambda x: x * scale,
    )


def olmo(config):
    def normed(x):
        centred = x - x.mean()
        return centred * ((centred * centred).mean() + 1e-5).rsqrt()

    norm = Norm(normed)
    return decoder(config, [Attention(before=norm), FeedForward(before=norm)], final_norm=norm)


def phi(config):
    query, key, value, output, up, down = (
        Linear(f"{LAYER}.{name}", bias=True)
        for name in (
            *(f"self_attn.{n}_proj" for n in "qkv"),
            "self_attn.dense",
            "mlp.fc1",
            "mlp.fc2",
        )
    )
    norm, *of_heads = (
        layer_norm(f"{LAYER}.{name}_layernorm", 1e-5)
        for name in ("input", "self_attn.q", "self_attn.k")
    )
    linears = {"query": query, "key": key, "value": value, "output": output}
    return decoder(
        config,
        Parallel(
            Attention(before=norm, head_norms=of_heads, **linears),
            FeedForward(before=norm, up=up, activation=gelu_tanh, down=down),
        ),
        final_norm=layer_norm("model.final_layernorm", 1e-5),
        output_head=Linear("lm_head", bias=True),
    )


def mixtral(config):
    """A shipped family, spelt out."""
    first, second = (rms_norm(f"{LAYER}.{n}_layernorm", 1e-5) for n in ("input", "post_attention"))
    gate, down, up = (Linear(f"{LAYER}.block_sparse_moe.experts.{{expert}}.w{n}") for n in "123")
    experts = Experts(
        before=second,
        count=config.count("num_local_experts"),
        chosen=config.count("num_experts_per_tok"),
        width=config.count("intermediate_size"),
        router=Linear(f"{LAYER}.block_sparse_moe.gate"),
        gate=gate,
        up=up,
        down=down,
    )
    return decoder(config, [Attention(before=first), experts])

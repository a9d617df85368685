"""GPT-NeoX and Pythia: LayerNorm, attention beside an ungated GELU block, and one QKV tensor.

maiaray generate EleutherAI/pythia-70m --prompt Hello --family workloads/families/gpt_neox.py
"""

from maiaray.extending import (
    Attention,
    Config,
    FeedForward,
    Linear,
    Model,
    Parallel,
    decoder,
    layer_norm,
)
from maiaray.operators import gelu

MODEL_TYPES = ["gpt_neox"]


def describe(config: Config) -> Model:
    config.require("hidden_act", "gelu")
    config = config.updated(
        partial_rotary_factor=config.number("rotary_pct", 0.25),
        rope_theta=config.number("rotary_emb_base", 10_000),
    )
    heads, epsilon = config.count("num_attention_heads"), config.number("layer_norm_eps", 1e-5)
    head_dim, biased = config.count("hidden_size") // heads, config.flag("attention_bias", True)
    layer = "gpt_neox.layers.{layer}"

    # The checkpoint has the first head's query, key and value, then the second head's, and so on.
    joined = Linear(f"{layer}.attention.query_key_value", bias=biased)
    query, key, value = joined.split(head_dim, head_dim, head_dim, groups=heads)
    attention = Attention(
        before=layer_norm(f"{layer}.input_layernorm", epsilon),
        query=query,
        key=key,
        value=value,
        output=Linear(f"{layer}.attention.dense", bias=biased),
    )
    feed_forward = FeedForward(
        before=layer_norm(f"{layer}.post_attention_layernorm", epsilon),
        up=Linear(f"{layer}.mlp.dense_h_to_4h", bias=True),
        activation=gelu,
        down=Linear(f"{layer}.mlp.dense_4h_to_h", bias=True),
    )
    parallel = config.flag("use_parallel_residual", True)
    return decoder(
        config,
        Parallel(attention, feed_forward) if parallel else [attention, feed_forward],
        embedding=Linear("gpt_neox.embed_in"),
        final_norm=layer_norm("gpt_neox.final_layer_norm", epsilon),
        output_head=Linear("embed_out"),
    )

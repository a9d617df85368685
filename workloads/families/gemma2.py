"""Gemma 2: a norm on each side of every block, capped scores and logits, and a window by turns."""

from maiaray.extending import Attention, Config, FeedForward, Model, Norm, decoder
from maiaray.lang import Value
from maiaray.operators import gelu_tanh

MODEL_TYPES = ["gemma2"]


def describe(config: Config) -> Model:
    config.require("hidden_activation", "gelu_pytorch_tanh")
    config.require("attention_bias", False)
    config = config.updated(tie_word_embeddings=config.flag("tie_word_embeddings", True))
    epsilon, layers = config.number("rms_norm_eps", 1e-6), config.count("num_hidden_layers")

    def normed(x: Value, weight: Value) -> Value:
        return x * ((x * x).mean() + epsilon).rsqrt() * (weight + 1)

    def norm(name: str) -> Norm:
        return Norm(normed, f"model.layers.{{layer}}.{name}_layernorm.weight")

    def capped(key: str):
        cap = config.get(key) and config.number(key)
        return cap and (lambda x: (x * (1 / cap)).tanh() * cap)

    kinds = config.get("layer_types", ["sliding_attention", "full_attention"] * layers)
    attention = Attention(
        before=norm("input"),
        after=norm("post_attention"),
        scale=config.number("query_pre_attn_scalar") ** -0.5,
        scores=capped("attn_logit_softcapping"),
        window=config.count("sliding_window"),
        windowed_layers=[n for n in range(layers) if kinds[n] == "sliding_attention"],
    )
    feed_forward = FeedForward(
        before=norm("pre_feedforward"), after=norm("post_feedforward"), activation=gelu_tanh
    )
    return decoder(
        config,
        [attention, feed_forward],
        embedding_gain=config.count("hidden_size") ** 0.5,
        final_norm=Norm(normed, "model.norm.weight"),
        logits=capped("final_logit_softcapping"),
    )

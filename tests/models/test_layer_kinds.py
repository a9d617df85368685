"""Layers that differ, a kind of block that maiaray does not ship, and experts in any order."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import maiaray
from maiaray.extending import Linear
from maiaray.models.layers.block import BlockKind, BlockProgram
from maiaray.models.loading.random_weights import RandomWeights
from maiaray.models.spec.tensors import Source
from maiaray.runner.deployment import Deployment
from tests.helpers.small_setups import SMALL_CHIP

WIDTH, HEADS, VOCABULARY = 32, 4, 41
PROMPT = [3, 40, 17, 0, 8, 23, 5]
LAYERS = [
    # KV heads, their size, window; the second block and its width; the norms
    (4, 8, None, "dense", 24, "rms"),
    (1, 12, 3, "experts", 10, "layer"),
    (2, 6, 4, "low rank", 6, "rms"),
    (1, 12, None, "experts", 14, "rms"),
    (4, 8, 2, "dense", 17, "layer"),
]
FAMILY = """
from maiaray.extending import *
from tests.models.test_layer_kinds import LowRank

MODEL_TYPES = ["mixed"]

def layer(kv_heads, head_dim, window, kind, width, norm):
    norm = {"rms": rms_norm, "layer": layer_norm}[norm]
    first, second = norm("a{layer}", 1e-5), norm("b{layer}", 1e-5)
    blocks = {
        "dense": FeedForward(before=second, width=width),
        "experts": Experts(before=second, count=2, chosen=2, width=width),
        "low rank": LowRank(before=second, rank=width),
    }
    attention = Attention(before=first, kv_heads=kv_heads, head_dim=head_dim, window=window)
    return [attention, blocks[kind]]

def describe(config):
    layers = [layer(*each) for each in config.get("kinds")]
    return decoder(config, layers=layers, layer_scale="s{layer}")
"""


@dataclass(frozen=True, kw_only=True)
class LowRank(BlockKind):
    rank: int

    @property
    def most_shards(self):
        return self.rank

    def tensors(self, width, layer):
        first, second = Linear("in{layer}"), Linear("out{layer}")
        return {
            "in": first.source(self.rank, width, layer),
            "out": second.source(width, self.rank, layer),
        }

    def stacks(self, shard, layers):
        own = shard.part(self.rank)
        return {
            "project": self.stack(shard, layers, ("in", own, None)),
            "expand": self.stack(shard, layers, ("out", None, own)),
        }

    def program(self, stage, variant):
        return LowRankProgram(stage, variant)


class LowRankProgram(BlockProgram):
    def begin(self, batch, layer):
        shape = self.stage.most.rows, self.layout("project").rows
        self.inner = self.stage.buffer("projected", *shape)[: batch.rows]
        self.apply("project", batch, layer, batch.normed, self.inner)

    def finish(self, batch, layer):
        self.apply("expand", batch, layer, self.inner, batch.partial[: batch.rows])


def mixed(kinds):
    config = {"model_type": "mixed", "hidden_size": WIDTH, "num_attention_heads": HEADS}
    config |= {"vocab_size": VOCABULARY, "partial_rotary_factor": 0, "max_position_embeddings": 16}
    Path("mixed.py").write_text(FAMILY)
    Path("mixed.json").write_text(
        json.dumps(config | {"num_hidden_layers": len(kinds), "kinds": kinds})
    )
    return {"model": "mixed.json", "family": "mixed.py", "overrides": SMALL_CHIP}


def softmax(scores):
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def reference(tokens):
    def read(name, *shape):
        return RandomWeights(0).read(Source(name, shape)).astype(np.float64)

    def linear(x, name, outputs):
        return x @ read(f"{name}.weight", outputs, x.shape[-1]).T

    def normed(x, kind, name):
        x = x - x.mean(-1, keepdims=True) * (kind == "layer")
        x = x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * read(f"{name}.weight", WIDTH)
        return x + read(f"{name}.bias", WIDTH) * (kind == "layer")

    def attention(x, module, kv_heads, size, window):
        q, k, v = (
            linear(x, f"{module}.{n}_proj", heads * size)
            .reshape(len(x), heads, size)
            .repeat(HEADS // heads, 1)
            for n, heads in zip("qkv", (HEADS, kv_heads, kv_heads), strict=True)
        )
        seen = np.tri(len(x)) - np.tri(len(x), k=-(window or len(x)))
        weights = softmax(np.where(seen, np.einsum("ihd,jhd->hij", q, k) / size**0.5, -np.inf))
        return linear(
            np.einsum("hij,jhd->ihd", weights, v).reshape(len(x), -1), f"{module}.o_proj", WIDTH
        )

    def gated(x, module, width):
        gate, up = (linear(x, f"{module}.{n}_proj", width) for n in ("gate", "up"))
        return linear(gate / (1 + np.exp(-gate)) * up, f"{module}.down_proj", WIDTH)

    x = read("model.embed_tokens.weight", VOCABULARY, WIDTH)[tokens]
    for number, (*heads, kind, width, norm) in enumerate(LAYERS):
        module = f"model.layers.{number}"
        x = x + attention(normed(x, norm, f"a{number}"), f"{module}.self_attn", *heads)
        own = normed(x, norm, f"b{number}")
        if kind == "dense":
            x = x + gated(own, f"{module}.mlp", width)
        elif kind == "experts":
            shares = softmax(linear(own, f"{module}.mlp.gate", 2))
            x = x + sum(
                shares[:, [n]] * gated(own, f"{module}.mlp.experts.{n}", width) for n in (0, 1)
            )
        else:
            x = x + linear(linear(own, f"in{number}", width), f"out{number}", WIDTH)
        x = x * read(f"s{number}", 1)
    return linear(normed(x, "rms", "model.norm"), "lm_head", VOCABULARY)


@pytest.mark.parametrize(
    "layout",
    [
        {"prefill": "tp=2", "decode": "pp=2", "micro_batches": 2},
        pytest.param({}, marks=pytest.mark.slow),
        pytest.param({"ep": 2, "micro_batches": 2, "pin": 0.3}, marks=pytest.mark.slow),
        pytest.param({"pp": 5, "tp": 2, "micro_batches": 10}, marks=pytest.mark.slow),
    ],
)
def test_layers_that_differ_in_every_way_match_numpy(layout):
    result = maiaray.generate(
        **mixed(LAYERS),
        random_weights=True,
        seed=0,
        prompt_tokens=PROMPT[:-1],
        force_tokens=PROMPT[-1:],
        max_new_tokens=2,
        top_logits=VOCABULARY,
        page_tokens=2,
        actors="none",
        **layout,
    )
    ours = [[step[token] for token in range(VOCABULARY)] for step in result.top_logits]
    np.testing.assert_allclose(ours, reference(PROMPT)[-2:], atol=0.08)


def test_a_program_does_not_grow_with_depth(monkeypatch):
    def build(*arguments):
        programs.append(usual(*arguments))
        return programs[-1]

    usual, programs = Deployment._build, []
    monkeypatch.setattr(Deployment, "_build", build)
    for repeats in (2, 6):
        maiaray.estimate(**mixed([LAYERS[0], LAYERS[2]] * repeats), context=4)
    shallow, deep = (len(each.instructions) for each in programs)
    assert shallow == deep

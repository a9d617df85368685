"""Random weights make one model of a config, whatever the layout."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file

import maiaray
from maiaray import InputError
from maiaray.models.loading.random_weights import RandomWeights
from maiaray.models.loading.source import load_config
from maiaray.models.spec.tensors import Source
from tests.helpers.paths import FIXTURES
from tests.helpers.small_setups import SMALL_CHIP, TINY, shortened
from tests.helpers.user_families import FILES, LOAD, OWN

USUAL = {"prompt_tokens": [5, 9, 2, 77], "force_tokens": [3], "max_new_tokens": 2, "top_logits": 97}
USUAL |= {"overrides": SMALL_CHIP, "actors": "none", "random_weights": True}


def generate(model, **options):
    return maiaray.generate(model, **USUAL | options)


def distance(one, other):
    pairs = zip(one.top_logits, other.top_logits, strict=True)
    return np.mean([abs(a[token] - b[token]) for a, b in pairs for token in a.keys() & b.keys()])


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        (TINY, {"tp": 2}),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in [
                (FIXTURES / "gpt-oss-mxfp4", {"ep": 2, "tp": 2}),
                (FIXTURES / "deepseek-v3-fp8", {"ep": 3}),
                (FIXTURES / "granite-moe", {"pp": 2, "ep": 2}),
                (OWN / "gpt-neox", {"prefill": "tp=2", "decode": "pp=3"}),
            ]
        ),
    ],
)
@pytest.mark.slow
def test_a_layout_agrees_with_one_chip_but_not_with_another_seed(model, layout):
    config, family = model / "config.json", FILES.get(model.name)
    one, many, other = (generate(config, family=family, **o) for o in ({}, layout, {"seed": 1}))
    assert distance(one, many) < 0.05 * distance(one, other)
    assert distance(one, other) > 0.1


def test_they_run_as_a_checkpoint_of_the_same_values_does():
    Path("saved").mkdir()
    Path("saved/config.json").write_text((TINY / "config.json").read_text())
    tensors = {each.name: RandomWeights(4).read(each) for each in load_config(TINY).sources()}
    save_file({k: v.astype(np.float32) for k, v in tensors.items()}, "saved/model.safetensors")
    assert generate(TINY, seed=4).top_logits == generate("saved", random_weights=False).top_logits


@settings(max_examples=20)
@given(st.integers(0, 2**63 - 1), st.integers(30, 90), st.integers(30, 90))
def test_a_matrix_keeps_the_size_of_what_it_multiplies(seed, rows, columns):
    first, again, other = (
        RandomWeights(seed).read(Source(name, (rows, columns))).astype(np.float32) for name in "aab"
    )
    assert np.mean(np.square(first).sum(1)) == pytest.approx(1, rel=0.15)
    assert np.array_equal(first, again)
    assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < 0.2


@pytest.mark.slow
def test_a_real_models_layers_on_actors(shared_ray):
    model = shortened("llama-3.2-1b", 2)
    one, four = generate(model, overrides=()), generate(model, overrides=(), tp=4, actors=2)
    assert distance(one, four) < 0.02


@pytest.mark.slow
def test_serving_makes_the_same_tokens_in_another_layout(call, serving_cache):
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in LOAD.items()]
    flags += [f"--set={each}" for each in SMALL_CHIP] + [f"--cache={serving_cache}", "--json"]
    flags += ["--values", "--random-weights", "--actors=none"]
    one, two = (
        json.loads(call("serve", str(TINY / "config.json"), *flags, f"--pp={pp}")[1])["tokens"]
        for pp in (1, 2)
    )
    assert one == two
    assert [len(each) for each in one] == [3] * 3


def test_what_cannot_be_drawn_is_refused():
    with pytest.raises(InputError, match=r"The random weights would take .* this machine has"):
        generate("llama-3.1-405b", tp=8, replicas=64, overrides=())
    with pytest.raises(InputError, match="The preset smollm2-135m has no tokenizer"):
        generate("smollm2-135m", prompt="Hello", prompt_tokens=None)
    with pytest.raises(InputError, match="--random-weights needs --values"):
        maiaray.serve(TINY, random_weights=True, **LOAD)

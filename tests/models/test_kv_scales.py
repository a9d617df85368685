"""FP8 KV takes a checkpoint's scales."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.helpers.paths import FIXTURES, ROOT
from tests.helpers.reference_outputs import errors_of, forced
from tests.helpers.run_results import read_json
from tests.helpers.small_setups import SMALL_CHIP

GROWN = {
    "qwen2-bias": {"k_proj": 2**12, "q_proj": 2**-12, "v_proj": 2**-12, "o_proj": 2**12},
    "deepseek-lite": {"kv_a_layernorm": 2**11, "kv_b_proj": 2**-11},
}
"""Factors that leave a model as it is, but put its KV outside FP8's range."""


@pytest.mark.parametrize(
    ("model", "scales", "options"),
    [
        ("qwen2-bias", {"k_proj.k_scale": 3000, "v_proj.v_scale": 3e-4}, {}),
        ("qwen2-bias", {"k_scale": 3000, "attn.v_scale": 3e-4}, {"cp": 2, "attention": "fp8"}),
        (
            "qwen2-bias",
            {"k_scale": 3000, "v_scale": 3e-4},
            {"replacements": ROOT / "tests/helpers/own_code/prefill.py"},
        ),
        ("deepseek-lite", {"kv_scale": 24}, {}),
    ],
)
def test_scales_bring_the_cache_into_range(model, scales, options, tmp_path):
    folder, case = (
        shutil.copytree(FIXTURES / model, tmp_path / "m"),
        read_json(FIXTURES / model / "reference.json")[1],
    )
    vocabulary = read_json(folder / "config.json")["vocab_size"]
    tensors = load_file(folder / "model.safetensors")
    for name, values in tensors.items():
        tensors[name] = values * values.dtype.type(GROWN[model].get(name.split(".")[-2], 1))

    def error():
        save_file(tensors, folder / "model.safetensors")
        return np.mean(
            errors_of(
                forced(
                    folder, [case], kv="fp8", top_logits=vocabulary, overrides=SMALL_CHIP, **options
                ),
                case,
            )
        )

    assert error() > 0.4
    for layer in range(read_json(folder / "config.json")["num_hidden_layers"]):
        tensors |= {
            f"model.layers.{layer}.self_attn.{name}": np.array(scale * (1 + layer), np.float32)
            for name, scale in scales.items()
        }
    assert error() < 0.2

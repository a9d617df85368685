"""The emulated chips compute what transformers does."""

from itertools import product

import numpy as np
import pytest
from harness import FIXTURES, SMALL_CHIP, read_json

import maiaray

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM2_CASES = read_json(FIXTURES / "SmolLM2-135M-Instruct.json")
TINY_MODELS = ("llama-tied", "llama3-rope", "qwen2-bias")
WIDTHS = (1, 2, 3, 4)
NEAR_TIE = 0.5

SRAMS = {
    "roomy": (),
    # Every multiply, and attention over a long prompt, then takes several blocks.
    "cramped": (*SMALL_CHIP, "tile.sram_capacity=24KiB", "cluster.sram_capacity=48KiB"),
}
PROMPTS = ("one token", "short", "long")

# Every model at every width, and at every width a long prompt in cramped SRAM.
QUICK = {
    ("llama-tied", 1, "roomy", "long"),
    ("llama-tied", 2, "cramped", "long"),
    ("llama-tied", 3, "roomy", "one token"),
    ("llama-tied", 4, "roomy", "short"),
    ("llama3-rope", 1, "cramped", "long"),
    ("llama3-rope", 2, "roomy", "one token"),
    ("llama3-rope", 3, "cramped", "long"),
    ("llama3-rope", 4, "roomy", "long"),
    ("qwen2-bias", 1, "cramped", "one token"),
    ("qwen2-bias", 2, "roomy", "short"),
    ("qwen2-bias", 3, "roomy", "long"),
    ("qwen2-bias", 4, "cramped", "long"),
}


def assert_matches(result, case, *, mean, worst):
    errors = [
        abs(ours[int(token)] - logit)
        for ours, theirs in zip(result.top_logits, case["top_logits"], strict=True)
        for token, logit in theirs.items()
    ]
    assert np.mean(errors) <= mean
    assert max(errors) <= worst
    # A forced run reports its own choices. While they agree, a free run is fed the same tokens.
    for ours, theirs, logits in zip(result.tokens, case["tokens"], case["top_logits"], strict=True):
        best, second, *_ = sorted(logits.values(), reverse=True)
        if best - second <= NEAR_TIE:
            break
        assert ours == theirs


@pytest.mark.parametrize(
    ("model", "tp", "sram", "prompt"),
    [
        pytest.param(*each, marks=() if each in QUICK else pytest.mark.slow)
        for each in product(TINY_MODELS, WIDTHS, SRAMS, PROMPTS)
    ],
)
def test_tiny_models(model, tp, sram, prompt):
    case = read_json(FIXTURES / model / "reference.json")[PROMPTS.index(prompt)]
    result = maiaray.generate(
        FIXTURES / model,
        prompt_tokens=case["prompt_tokens"],
        force_tokens=case["tokens"],
        max_new_tokens=len(case["tokens"]),
        top_logits=50,
        tp=tp,
        overrides=SRAMS[sram],
        actors="none",
    )
    assert_matches(result, case, mean=0.1, worst=0.3)
    # The chips choose the token; the host only sorts the logits.
    assert list(result.tokens) == [next(iter(logits)) for logits in result.top_logits]


def test_smollm2_continues_a_text():
    case = SMOLLM2_CASES[0]
    result = maiaray.generate(
        SMOLLM2, case["prompt"], max_new_tokens=3, top_logits=100, tp=2, actors="none"
    )
    assert result.text == " Earth, Mars"
    assert list(result.prompt_tokens) == case["prompt_tokens"]
    start = {key: case[key][:3] for key in ("tokens", "top_logits")}
    assert_matches(result, start, mean=0.2, worst=1.0)


@pytest.mark.slow
@pytest.mark.parametrize("tp", WIDTHS)
@pytest.mark.parametrize("case", SMOLLM2_CASES, ids=lambda case: f"{len(case['prompt_tokens'])}in")
def test_every_smollm2_case(case, tp):
    result = maiaray.generate(
        SMOLLM2,
        case["prompt"],
        force_tokens=case["tokens"],
        max_new_tokens=len(case["tokens"]),
        top_logits=100,
        tp=tp,
        actors="none",
    )
    assert_matches(result, case, mean=0.2, worst=1.0)

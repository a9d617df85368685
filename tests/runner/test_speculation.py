"""Speculation changes when tokens come, and never which."""

import shutil

import pytest

import maiaray
from maiaray import InputError
from tests.helpers.model_files import edit_json
from tests.helpers.paths import FIXTURES
from tests.helpers.run_results import read_json, read_rows
from tests.helpers.small_setups import SMALL_CHIP, TINY

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = [[5], [*range(3, 40)], [9, 8, 7]]
UNTIED = {"prompt_tokens": [[6], [*range(2, 39)], [9, 8, 7]]}
"""For a draft that is laid out unlike its model, and so could round a near tie the other way."""


def generate(model=TINY, **options):
    usual = {"prompt_tokens": PROMPTS, "max_new_tokens": 9, "overrides": SMALL_CHIP}
    return maiaray.generate(model, **usual | {"actors": "none", "detail": "summary"} | options)


def tokens_of(result):
    return [each.tokens for each in result.sequences]


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("llama-tied", {"temperature": 0.9, "seed": 3}),
        ("gpt-oss", {"page_tokens": 2, "chunk_tokens": 5, "prompt_tokens": PROMPTS[1:2]}),
        ("mistral", {"cp": 2, "page_tokens": 2}),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in [
                ("llama-tied", UNTIED | {"prefill": "pp=2", "decode": "tp=2"}),
                ("deepseek-v3", {"tp": 2}),
                ("deepseek-v3", UNTIED | {"tp": 2, "micro_batches": 2}),
            ]
        ),
    ],
)
def test_a_model_accepts_its_own_guesses(model, options):
    plain = generate(FIXTURES / model, **options)
    result = generate(FIXTURES / model, speculate=3, draft=FIXTURES / model, **options)
    assert tokens_of(result) == tokens_of(plain)
    # After its first token, each sequence takes two steps of three guesses and one token more.
    assert result.guesses == result.accepted_guesses == 6 * len(plain.sequences)
    assert (result.acceptance, plain.acceptance) == (1, None)
    assert sum(result.tpot_by_operation_s.values()) == pytest.approx(result.tpot_s)
    assert sum(result.ttft_by_operation_s.values()) == pytest.approx(result.ttft_s)
    assert result.tpot_by_operation_s["draft"] > result.tpot_s / 3


def test_wrong_guesses_are_rolled_back_and_counted(tmp_path):
    """The draft differs in its rotation. What it guesses there follows from a forced run of it."""
    model, length, options = FIXTURES / "mixtral", 16, {"prompt_tokens": PROMPTS[1]}
    draft = shutil.copytree(model, tmp_path / "draft")
    theta = 1.2 * read_json(model / "config.json")["rope_parameters"]["rope_theta"]
    edit_json(draft / "config.json", rope_parameters={"rope_type": "default", "rope_theta": theta})
    plain = generate(model, max_new_tokens=length, top_logits=2, **options)
    result = generate(
        model, max_new_tokens=length, top_logits=2, speculate=2, draft=draft, **options
    )
    assert result.tokens == plain.tokens
    assert list(result.top_logits) == [pytest.approx(each, abs=0.05) for each in plain.top_logits]

    led = generate(draft, max_new_tokens=length, force_tokens=plain.tokens, **options)
    made, guesses, accepted, rejected = 1, 0, 0, 0
    while made < length:
        count = min(2, length - made - 1)
        hits = [led.tokens[made + n] == plain.tokens[made + n] for n in range(count)]
        right = [*hits, False].index(False)
        made, guesses = made + right + 1, guesses + count
        accepted, rejected = accepted + right, rejected + (right < count)
    assert min(accepted, rejected) >= 2
    assert (result.guesses, result.accepted_guesses) == (guesses, accepted)
    assert result.acceptance == accepted / (accepted + rejected)
    routed = [sorted(map(str, read_rows(each.run_dir, "routing"))) for each in (result, plain)]
    assert len(routed[0]) == len(routed[1])
    assert maiaray.estimate(model, routing=result.run_dir, overrides=SMALL_CHIP).time_s > 0


@pytest.mark.parametrize(
    "layout",
    [
        {"chunk_tokens": 20},
        pytest.param({"tp": 2, "cp": 2, "pp": 2}, marks=pytest.mark.slow),
        pytest.param({"prefill": "tp=2", "decode": "ep=2"}, marks=pytest.mark.slow),
    ],
)
def test_a_multi_token_head_changes_no_token(layout):
    """tests/pytorch holds its guesses to transformers' layers."""
    options = {"model": FIXTURES / "deepseek-v3", "random_weights": True, "max_new_tokens": 4}
    result = generate(speculate=2, draft="mtp", **options, **layout)
    assert tokens_of(result) == tokens_of(generate(**options, **layout))
    assert result.guesses >= 2 * len(PROMPTS)


@pytest.mark.slow
def test_smollm2_on_chip_actors_gives_the_same_tokens(shared_ray):
    case = read_json(FIXTURES / "SmolLM2-135M-Instruct.json")[0]
    options = {"max_new_tokens": 9, "tp": 2, "actors": "per-chip", "weights": "fp8"}
    plain = maiaray.generate(SMOLLM2, case["prompt"], **options)
    result = maiaray.generate(SMOLLM2, case["prompt"], speculate=3, draft=SMOLLM2, **options)
    assert result.text == plain.text
    assert result.acceptance > 0.5


def test_checking_guesses_reads_the_kv_once():
    options = {"batch": 3, "context": 500, "overrides": SMALL_CHIP}
    plain, checking = (maiaray.estimate(TINY, speculate=k, **options) for k in (0, 3))
    reads = [
        sum(
            r["hbm_read_bytes"]
            for r in read_rows(e.run_dir, "operations")
            if r["operation"] == "attention"
        )
        for e in (plain, checking)
    ]
    assert plain.kv_bytes < reads[0] < reads[1] < 1.3 * plain.kv_bytes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"speculate": 2}, "Give both --speculate.* and --draft"),
        ({"draft": TINY}, "Give both --speculate"),
        ({"speculate": 2, "draft": "mtp"}, "multi-token head, and this model has none"),
        ({"speculate": 2, "draft": FIXTURES / "qwen3"}, "the same tokenizer"),
        ({"speculate": 2, "draft": TINY, "force_tokens": [[1]] * 3}, "nothing for --speculate"),
        ({"speculate": 2, "draft": TINY, "pin": 0.2}, "--pin takes the SRAM"),
        (
            {"model": FIXTURES / "deepseek-lite", "speculate": 2, "draft": "mtp"},
            "has no multi-token head|has none",
        ),
    ],
)
def test_what_cannot_be_guessed_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        generate(**options)


def test_an_estimates_rate_counts_the_guesses():
    result = maiaray.estimate(TINY, batch=5, context=4, speculate=3)
    assert result.tokens_per_s == pytest.approx(5 * 4 / result.time_s)
    with pytest.raises(InputError, match="Give at least 4"):
        maiaray.estimate(TINY, context=3, speculate=3)

"""Layouts to run a model in, and the comparison with the logits that transformers gave."""

import numpy as np

import maiaray
from tests.helpers.paths import FIXTURES
from tests.helpers.run_results import read_json
from tests.helpers.small_setups import CRAMPED, SMALL_CHIP

NEAR_TIE = 0.5
LAYOUTS = {
    "alone": {"overrides": (), "chunk_tokens": 79},
    "cramped": {"overrides": CRAMPED, "chunk_tokens": 79, "page_tokens": 5},
    "tp 2, cramped": {"tp": 2, "overrides": CRAMPED, "chunk_tokens": 79},
    "tp 3": {"tp": 3},
    "tp 4, two lanes": {"tp": 4, "micro_batches": 2},
    "pp 2": {"pp": 2, "micro_batches": 3},
    "pp 2 of tp 2, across racks": {"pp": 2, "tp": 2, "micro_batches": 4, "first_chip": 46},
    "two replicas, pinned": {"replicas": 2, "pin": 0.3},
    "near memory": {
        "system": "maia300",
        "overrides": ["chip.tiles_per_cluster=2"],
        "page_tokens": 3,
    },
    "two pools": {"prefill": "pp=2", "decode": "tp=3,replicas=2", "chunk_tokens": 79},
    "cp 3": {"cp": 3, "chunk_tokens": 29, "page_tokens": 4},
    "cp 2 of tp 3 in pp 2, two lanes": {"cp": 2, "tp": 3, "pp": 2, "micro_batches": 4},
    "cp 2, near memory, short chunks": {
        "cp": 2,
        "system": "maia300",
        "overrides": ["chip.tiles_per_cluster=2"],
        "page_tokens": 3,
        "chunk_tokens": 9,
    },
    "cp 6 over two trays": {"cp": 6},
    "cp to cp": {"prefill": "cp=2,tp=2", "decode": "cp=3", "chunk_tokens": 79},
}
EXPERT_LAYOUTS = {
    "ep 4": {"ep": 4},
    "ep 5 over two trays, cramped": {"ep": 5, "overrides": CRAMPED, "chunk_tokens": 79},
    "ep 2 in tp 2": {"ep": 2, "tp": 2},
    "ep 2 in tp 4": {"ep": 2, "tp": 4},
    "ep 4 of tp 2, two lanes": {"ep": 4, "tp": 2, "micro_batches": 2},
    "ep 2 in pp 2 and two replicas": {"ep": 2, "pp": 2, "replicas": 2},
    "tp to ep": {"prefill": "tp=2", "decode": "ep=3,first-chip=48"},
    "ep 2 in cp 2": {"ep": 2, "cp": 2},
    "ep 3 with copies": {"ep": 3, "redundant_experts": 5, "routing": "skewed"},
    "ep 2 in tp 2 with copies": {"ep": 2, "tp": 2, "redundant_experts": 2},
}


def errors_of(result, case):
    return [
        abs(ours[int(token)] - logit)
        for ours, theirs in zip(result.top_logits, case["top_logits"], strict=True)
        for token, logit in theirs.items()
    ]


def assert_matches(result, case, *, mean, worst):
    assert np.mean(errors_of(result, case)) <= mean
    assert max(errors_of(result, case)) <= worst
    # A forced run reports its own choices. While they agree, a free run is fed the same tokens.
    for ours, theirs, logits in zip(result.tokens, case["tokens"], case["top_logits"], strict=True):
        best, second, *_ = sorted(logits.values(), reverse=True)
        if best - second <= NEAR_TIE:
            break
        assert ours == theirs


def forced(model, cases, **options):
    """All cases in one call, as a batch of unequal lengths."""
    return maiaray.generate(
        model,
        prompt_tokens=[case["prompt_tokens"] for case in cases],
        force_tokens=[case["tokens"] for case in cases],
        max_new_tokens=len(cases[0]["tokens"]),
        **{"top_logits": 100, "actors": "none", "detail": "summary"} | options,
    )


def tiny(model, reference="reference", **options):
    cases = read_json(FIXTURES / model / f"{reference}.json")
    return forced(FIXTURES / model, cases, **{"overrides": SMALL_CHIP} | options), cases

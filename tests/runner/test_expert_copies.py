"""Redundant experts. tests/models/test_reference.py holds the values."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import maiaray
from maiaray import InputError
from maiaray.models.parallel.placement import ExpertPlacement
from tests.helpers.paths import FIXTURES
from tests.helpers.run_results import read_rows
from tests.helpers.small_setups import SMALL_CHIP, shortened

MIXTRAL, DEEPSEEK = FIXTURES / "mixtral", FIXTURES / "deepseek-v3"


@given(st.lists(st.integers(0, 99), min_size=4, max_size=12), st.integers(2, 4), st.integers(1, 4))
def test_the_busiest_copy_has_the_least_that_any_placement_gives(loads, ep, redundant):
    placement = ExpertPlacement(len(loads), ep, redundant)
    counts = Counter(table := placement.balanced(loads))
    assert (len(table), len(counts)) == (len(loads) + redundant, len(loads))
    assert max(counts.values()) <= ep

    def least(rest, spare):
        if not rest:
            return 0
        more = range(min(spare, ep - 1) + 1)
        return min(max(rest[0] / (1 + n), least(rest[1:], spare - n)) for n in more)

    assert max(loads[each] / counts[each] for each in table) == least(loads, redundant)


def test_tokens_take_the_copies_in_turn():
    placement = ExpertPlacement(3, 3, 2, ((0, 1, 0, 2, 0),))
    taken = placement.copies_taken(0, np.array([[0, 1]] * 6), np.arange(6))
    assert taken.T.tolist() == [[0, 2, 4] * 2, [1] * 6]


def test_copies_even_out_the_chips_and_take_their_bytes():
    options = {"ep": 4, "batch": 256, "context": 9, "routing": "skewed:2", "overrides": SMALL_CHIP}
    plain, copied = (maiaray.estimate(DEEPSEEK, redundant_experts=n, **options) for n in (0, 8))
    assert plain.experts.chip_imbalance > 1.6
    assert copied.experts.chip_imbalance < 1.15
    assert copied.experts.expert_imbalance == plain.experts.expert_imbalance
    tables = 4 * (2 * 12 + 20) * 4
    assert copied.weight_bytes - plain.weight_bytes == 2 * (8 * 3 * 40 * 14 * 2 + tables)


def test_without_values_the_copies_get_the_tokens_that_the_chips_give_them():
    """Any other split would change the messages, and so the time."""
    layout = {"ep": 3, "redundant_experts": 4, "overrides": SMALL_CHIP}
    run = {"prompt_tokens": [[*range(n, n + 21)] for n in range(3)], "max_new_tokens": 1}
    first = maiaray.generate(MIXTRAL, actors="none", **run, **layout)
    again = maiaray.generate(MIXTRAL, actors="none", routing=first.run_dir, **run, **layout)
    timed = maiaray.estimate(
        MIXTRAL, phase="prefill", batch=3, context=21, routing=first.run_dir, **layout
    )
    assert timed.time_s == again.time_s != first.time_s


def test_tokens_travel_in_their_narrow_format_and_answers_in_bf16():
    model = shortened("qwen3-30b-a3b", 1, num_experts=8, num_experts_per_tok=2)
    result = maiaray.estimate(model, ep=2, batch=6, context=9, weights="fp8", activations="mxfp8")
    written = Counter()
    for row in read_rows(result.run_dir, "operations"):
        written[row["operation"]] += row["hbm_written_bytes"]
    counts = 2 * 2 * (4 + 1) * 4
    assert written["dispatch"] == 6 * 2 * 2048 * 33 // 32 + counts
    assert written["return"] == 2 * 6 * 2 * 2048 * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"redundant_experts": 1}, "Give --ep 2 or more"),
        ({"redundant_experts": 13, "ep": 2}, "0 to 12 more"),
        ({"prefill": "tp=1", "decode": "ep=2,redundant-experts=x"}, "is not possible"),
    ],
)
def test_impossible_copies_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        maiaray.estimate(DEEPSEEK, **options)

"""Run-time integers mean what the same Python on plain integers means."""

import pickle
import random
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import pytest

from maiaray import ProgramError
from maiaray.emulator.isa.expr import (
    Expr,
    Int,
    evaluate,
    high,
    low,
    maximum,
    minimum,
    same,
    variables,
)
from tests.helpers.random_expressions import ARITHMETIC, COMPARISONS, RANGES, VARIABLES, random_tree


@pytest.mark.parametrize("seed", range(10))
def test_random_trees_evaluate_as_python_does_and_stay_within_their_bounds(seed: int) -> None:
    rng = random.Random(seed)
    trees = [random_tree(rng, rng.randint(1, 4)) for _ in range(200)]
    compared = 0
    for _ in range(60):
        values = [rng.choice([*ends, rng.randint(*ends)]) for ends in RANGES]
        for tree, formula in trees:
            try:
                expected = formula(values)
            except ZeroDivisionError:
                continue
            assert evaluate(tree, dict(enumerate(values))) == expected, (tree, values)
            assert low(tree) <= expected <= high(tree), (tree, values)
            compared += isinstance(tree, Expr)
    assert compared > 4000


def test_pickling_gives_back_the_same_object_or_rebuilds_it() -> None:
    def forest() -> list[Int]:
        rng = random.Random(0)
        return [random_tree(rng, 4)[0] for _ in range(300)]

    trees = forest()
    pickled = pickle.dumps(trees)
    assert all(map(same, pickle.loads(pickled), trees))
    described = [(repr(tree), low(tree), high(tree)) for tree in trees]
    del trees
    rebuilt = pickle.loads(pickled)
    assert [(repr(tree), low(tree), high(tree)) for tree in rebuilt] == described
    assert all(map(same, rebuilt, forest()))


def test_what_can_be_known_early_is_a_plain_integer() -> None:
    index, other = VARIABLES[:2]
    start = index * other
    known = [
        (start + 64) - start,
        index < 10,
        index >= 10,
        8 * other % 4,
        index // 10,
        index - index,
    ]
    assert not any(isinstance(each, Expr) for each in known)
    assert known == [64, 1, 0, 0, 0, 0]
    assert minimum(index, 9) is maximum(index, 0) is index % 10 is (4 * index + 3) // 4 is index
    assert (4 * index) * other is other * (index * 4)


def test_terms_whose_fingerprints_collide_stay_apart() -> None:
    index = VARIABLES[5]
    # Python hashes -1 and -2 alike.
    a, b = (index - 1) // 7, (index - 2) // 7
    assert (a + b) - a is (b + a) - a is b
    assert same((a + b) - (b + a), 0)


def test_unused_expressions_are_let_go_and_the_others_stay_interned() -> None:
    index = VARIABLES[5]
    kept, dropped = index // 7 + 1, weakref.ref(index // 11 + 1)
    assert dropped() is None
    assert all(high(index + offset) == 200 + offset for offset in range(50_000))
    assert index // 7 + 1 is kept


@pytest.mark.parametrize("choose", [minimum, maximum])
def test_a_numpy_integer_does_not_narrow_the_bounds(choose: Callable[..., Int]) -> None:
    chosen = choose(VARIABLES[5], np.uint8(151)) * 1000
    assert (low(chosen), high(chosen)) in [(0, 151_000), (151_000, 200_000)]


def test_variables_are_found_in_nested_tuples() -> None:
    a, b, c = VARIABLES[:3]
    found = variables((1, (a + b, "text", ((c,),)), a))
    assert sorted(each.register for each in found) == [0, 1, 2]


@pytest.mark.parametrize("operation", [*ARITHMETIC, *COMPARISONS, minimum, maximum])
def test_numpy_integers_work_on_either_side(operation: Callable[..., Any]) -> None:
    index = VARIABLES[5]
    for number in (np.int64(3), np.uint8(3)):
        assert operation(number, index) is operation(3, index)
        assert operation(index, number) is operation(index, 3)


def test_python_cannot_branch_on_a_run_time_integer() -> None:
    with pytest.raises(ProgramError, match=r"cannot branch on it. Use `with kernel.when\("):
        min(VARIABLES[0], 3)

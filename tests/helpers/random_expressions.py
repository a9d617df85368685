"""Random run-time expressions, each with the same function on plain integers."""

import operator
import random
from collections.abc import Callable, Sequence
from typing import Any

from maiaray.emulator.isa.expr import (
    Int,
    maximum,
    minimum,
    variable,
)

RANGES = [(0, 9), (-7, 12), (1, 5), (-6, -1), (0, 1), (0, 200)]
"""Register n has the n-th of these, and changes at loop depth n % DEPTHS."""
DEPTHS = 3
VARIABLES = [variable(n, *ends, depth=n % DEPTHS) for n, ends in enumerate(RANGES)]
COMPARISONS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]
ARITHMETIC = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod]
OPERATIONS: list[tuple[Callable[..., Any], Callable[..., Any]]] = [
    *((each, each) for each in ARITHMETIC * 3 + COMPARISONS),
    *[(minimum, min), (maximum, max)] * 2,
    (lambda a, _: -a, lambda a, _: -a),
]
"""Each as it is written in a kernel, and on plain integers."""
Formula = Callable[[Sequence[int]], int]


def random_tree(
    rng: random.Random, height: int, leaves: Sequence[Int] = VARIABLES
) -> tuple[Int, Formula]:
    if height == 0 or rng.random() < 0.1:
        if rng.random() < 0.4:
            constant = rng.randint(-5, 8)
            return constant, lambda _: constant
        register = rng.randrange(len(leaves))
        return leaves[register], lambda values: values[register]
    (a, first), (b, second) = (random_tree(rng, height - 1, leaves) for _ in range(2))
    symbolic, plain = rng.choice(OPERATIONS)
    try:
        return symbolic(a, b), lambda values: plain(first(values), second(values))
    except ZeroDivisionError:
        return a, first

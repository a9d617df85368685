"""What is proved of an expression holds at every turn, as trying them all shows."""

import random
from itertools import product

from maiaray.emulator.fast_forward.growth import Periods, Scope, UnprovedError
from maiaray.emulator.isa.expr import evaluate, maximum, minimum, variable

LOOP, INNER, OUTER = 3, 5, 7
REGISTERS = [variable(LOOP, 0, 99), variable(INNER, 0, 3), variable(OUTER, 0, 9)]
OPERATIONS = (
    *(lambda a, b: a + b, lambda a, b: a - b, lambda a, b: a * b, minimum, maximum),
    *(lambda a, b: (a < b) + 0, lambda a, b: (a == b) + 0),
)


def drawn(rng, depth):
    if not depth:
        return rng.choice((REGISTERS[0], *REGISTERS, rng.randint(-3, 40)))
    a, by = drawn(rng, depth - 1), rng.randint(1, 6)
    b = drawn(rng, rng.randrange(depth))
    return rng.choice((a // by, a % by, a * by, *(each(a, b) for each in OPERATIONS)))


def test_steps_and_bounds_hold_for_every_register_and_period():
    rng, proved = random.Random(0), 0
    for _ in range(1500):
        value, turns, count = (
            drawn(rng, rng.randint(1, 3)),
            rng.choice((1, 2, 6)),
            rng.randint(1, 7),
        )
        first, outer = rng.randint(0, 50), sorted((rng.randint(0, 9), rng.randint(0, 9)))
        bounds = [[each] * (OUTER + 1) for each in outer]
        scope = Scope(LOOP, first, turns, *bounds, {INNER: 3}, {}, frozenset(), None)
        periods = Periods(scope, count)
        try:
            growth = periods.of(value)
        except UnprovedError:
            continue
        least, most = periods.bounds(growth)
        for turn, inner, known in product(range(turns + 1), range(3), {*outer}):
            indices = range(first + turn, first + turn + turns * count + 1, turns)
            seen = [evaluate(value, {LOOP: n, INNER: inner, OUTER: known}) for n in indices]
            assert least <= min(seen) <= max(seen) <= most, value
            if growth.step is not None:
                assert seen == [seen[0] + period * growth.step for period in range(count + 1)], (
                    value
                )
        proved += growth.step is not None
    assert 1000 < proved < 1450

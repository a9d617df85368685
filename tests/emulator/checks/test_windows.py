"""Questions about strided windows, against sets of their bytes."""

import random
from itertools import product

from maiaray.emulator.checks.windows import first_gap, intersect, strided


def random_window(rng):
    offset, item = rng.randrange(40), rng.randint(1, 6)
    axes, span = [], item
    for _ in range(rng.randint(0, 3)):
        stride, count = span + rng.choice([0, 0, 1, 2, 3, span]), rng.randint(1, 6)
        axes.append((stride, count))
        span += stride * (count - 1)
    rng.shuffle(axes)
    steps = product(range(item), *(range(0, stride * count, stride) for stride, count in axes))
    return strided(offset, item, axes), {offset + sum(each) for each in steps}


def test_two_windows_intersect_if_they_share_a_byte():
    rng, interleaved = random.Random(0), 0
    for _ in range(5000):
        (a, a_bytes), (b, b_bytes) = random_window(rng), random_window(rng)
        assert intersect(a, b) == bool(a_bytes & b_bytes)
        interleaved += not a_bytes & b_bytes and min(a_bytes) < min(b_bytes) < max(a_bytes)
    assert interleaved > 50


def test_the_first_gap_is_the_least_byte_that_nothing_covers():
    rng, covered = random.Random(1), 0
    for _ in range(2000):
        target, wanted = random_window(rng)
        covers = [random_window(rng) for _ in range(rng.choice([0, 1, 3, 12]))]
        missing = wanted.difference(*(held for _, held in covers))
        gap = first_gap(target, [window for window, _ in covers], 0, target.end_byte)
        assert gap == min(missing, default=-1)
        covered += not missing
    assert covered > 100

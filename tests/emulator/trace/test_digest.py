"""The digest tells runs apart, and has a closed form for records that repeat."""

import random

from maiaray.emulator.trace.digest import Digest, chip_weight


def digest_of(records):
    digest = Digest()
    for chip, *words in records:
        digest.add(chip_weight(chip), *words)
    return digest


def drawn(rng, count):
    starts = [rng.randrange(1 << 50) for _ in range(count)]
    return [[*(rng.randrange(9) for _ in range(4)), n, n + rng.randrange(1 << 20)] for n in starts]


def test_repeating_is_adding_each_copy():
    rng = random.Random(0)
    for _ in range(50):
        before, period = drawn(rng, 3), drawn(rng, 5)
        periods, period_ps = rng.randint(1, 40), rng.randrange(1 << 45)
        quick = digest_of(before + period)
        quick.repeat(digest_of(before).moments(), periods, period_ps)
        copies = [
            [*each[:4], each[4] + n * period_ps, each[5] + n * period_ps]
            for n in range(periods + 1)
            for each in period
        ]
        assert quick.total == digest_of(before + copies).total


def test_any_word_counts_and_the_order_does_not():
    records = drawn(random.Random(1), 20)
    totals = {digest_of(records).total, digest_of(records[::-1]).total}
    assert len(totals) == 1
    for record in records:
        for at in range(len(record)):
            record[at] += 1
            totals.add(digest_of(records).total)
            record[at] -= 1
    assert len(totals) == 1 + 20 * 6


def test_equal_instructions_that_move_apart_change_it():
    def at(*starts):
        return digest_of([0, 1, 2, 3, start, start + 5] for start in starts).total

    assert len({at(10, 40), at(20, 30), at(0, 30, 50, 60), at(10, 20, 40, 70)}) == 4

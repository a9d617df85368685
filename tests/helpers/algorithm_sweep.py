"""Seeded collectives, in which `auto` is held to the best named algorithm and to smaller sizes.

For seeds 0 to 999: python -m tests.helpers.algorithm_sweep 0 1000
"""

import random
import sys
from contextlib import suppress
from tempfile import TemporaryDirectory
from typing import NamedTuple

import maiaray
from maiaray.collectives.algorithms import ALGORITHMS
from maiaray.collectives.meanings import MEANINGS
from maiaray.errors import InputError
from maiaray.systems.wiring import Wiring

MOST_OVER_BEST, MOST_OVER_LARGER = 1.05, 1.03


class Case(NamedTuple):
    operation: str
    system: str
    chips: int | str
    size_bytes: int
    larger_bytes: int


def draw(seed, most_total_bytes=16 << 30):
    """The limit is on the size times the chips, to which the time to emulate is proportional."""
    rng = random.Random(seed)
    operation, system = rng.choice(list(MEANINGS)), rng.choice(("maia200", "maia300"))
    count = rng.choice((*range(2, 17), 24, 48))
    chips = count
    if rng.random() < 0.15:
        first = Wiring(maiaray.load_system(system)).rack_chips - rng.randint(1, count - 1)
        chips = f"{first}-{first + count - 1}"
    size_bytes = round(1024 * (min(1 << 30, most_total_bytes // count) / 1024) ** rng.random())
    return Case(operation, system, chips, size_bytes, round(size_bytes * rng.uniform(1, 1.1)))


def time_s(case, size_bytes, algorithm):
    with TemporaryDirectory() as folder:
        return maiaray.collective(
            case.operation,
            system=case.system,
            chips=case.chips,
            size=size_bytes,
            algorithm=algorithm,
            actors="none",
            detail="summary",
            out=folder,
        ).time_s


def ratios(case):
    """The time of `auto` over the best named algorithm's, and over its own at the larger size."""
    named = []
    for name in ALGORITHMS:
        with suppress(InputError):
            named.append(time_s(case, case.size_bytes, name))
    auto_s = time_s(case, case.size_bytes, "auto")
    return auto_s / min(named), auto_s / time_s(case, case.larger_bytes, "auto")


def sweep(seeds):
    """Prints each miss and the worst ratios. Gives the number of misses."""
    worst, misses = (0, 0), 0
    for seed in seeds:
        over_best, over_larger = found = ratios(draw(seed))
        worst = tuple(map(max, worst, found))
        if over_best > MOST_OVER_BEST or over_larger > MOST_OVER_LARGER:
            misses += 1
            print(f"seed {seed}, {draw(seed)}: {over_best:.3f}, {over_larger:.3f}", flush=True)
    print(
        f"{len(seeds)} cases, {misses} missed. At worst, auto takes {worst[0]:.3f} times the best "
        f"named algorithm, and {worst[1]:.3f} times a larger size."
    )
    return misses


if __name__ == "__main__":
    sys.exit(sweep(range(*map(int, sys.argv[1:]))) > 0)

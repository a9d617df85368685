"""Memory over steps of many shapes, with values. It must stop growing once the caches are full.

`python -m tests.helpers.varied_steps STEPS [PROGRAMS]` prints each quarter's peaks. `PROGRAMS`
shrinks the program caches and collects garbage sooner, so that a short run shows the same.
"""

import random
import sys
from functools import lru_cache

import psutil

from maiaray.emulator.runtime import garbage, partition, pod
from maiaray.runner import deployment
from maiaray.runner.step_input import SamplingParams
from tests.helpers.own_scheduler import OwnScheduler, open_runner
from tests.helpers.small_setups import TINY

_ALLOWED_GROWTH = 1.08
_ONE_TILE = ("chip.clusters=1", "chip.tiles_per_cluster=1")


def main(steps, programs=None):
    if programs:
        deployment._PROGRAMS_KEPT = pod._PROGRAMS_KEPT = programs
        partition._decoded = lru_cache(programs)(partition._decoded.__wrapped__)
        garbage._GROWTH = 1.04
    rng, peaks, shapes = random.Random(0), [], set()
    with open_runner(TINY, 64, 64, overrides=_ONE_TILE) as runner:
        scheduler = OwnScheduler(runner, rng, 8)
        for quarter in range(4):
            objects = resident = 0
            for _ in range(steps // 4):
                while len(scheduler.running) < rng.randint(1, 4):
                    sampling = SamplingParams(rng.random() < 0.1, 8, max_tokens=rng.randint(1, 9))
                    scheduler.add(rng.choices(range(200), k=rng.randint(1, 16)), sampling)
                sequences = scheduler.step()
                shapes.add(hash((len(sequences), *sorted(each.new_tokens for each in sequences))))
                objects = max(objects, sys.getallocatedblocks())
                resident = max(resident, psutil.Process().memory_info().rss)
            peaks.append((objects, resident / 2**20))
            print(
                f"{(quarter + 1) * (steps // 4):,} steps of {len(shapes):,} shapes: at most "
                f"{objects:,} Python objects and {peaks[-1][1]:.0f} MiB",
                flush=True,
            )
    return any(last > _ALLOWED_GROWTH * second for second, last in zip(*peaks[1::2], strict=True))


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))

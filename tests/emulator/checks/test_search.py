"""The checks against a search of every interleaving, on small seeded random programs.

The search shares nothing with the checks. It knows only the rules of the machine: a queue starts
its instructions in order and ends them in order, and a message needs both of its ends.
"""

import random
from collections import Counter
from dataclasses import dataclass, field
from functools import cache
from itertools import combinations

import numpy as np
import pytest

import maiaray
from maiaray.lang import Kernel, fp32

SIDE, SEMAPHORES = 4, 4
CELLS = np.arange(SIDE * SIDE).reshape(SIDE, SIDE)
MOVERS = ("tile 0", "tile 1", "cluster 0", "cluster 1")
ON_ONE_CHIP = (*MOVERS, "control")
ON_TWO_CHIPS = ("cluster 0", "tile 0", "send 0", "receive 0", "send 1", "receive 1")


@dataclass
class Step:
    chip: int
    queue: str
    window: tuple[slice, slice] | None = None
    writes: bool = False
    waits: list[tuple[int, int, int]] = field(default_factory=list)
    """Semaphore, threshold and decrement."""
    signals: list[tuple[int, int]] = field(default_factory=list)
    partner: int | None = None

    @property
    def cells(self):
        return set() if self.window is None else set(CELLS[self.window].flat)


def random_program(seed, chips, private):
    """One that could run in the order written. If `private`, a semaphore joins just two queues."""
    rng = random.Random(seed)
    queues = rng.sample(ON_ONE_CHIP, rng.randint(2, 4)) if chips == 1 else ON_TWO_CHIPS
    initial = [rng.choice([0, 0, 0, 1, 2]) for _ in range(SEMAPHORES)]
    counts = [list(initial) for _ in range(chips)]
    owners, steps = {}, []

    def usable(chip, queue, role):
        chosen = rng.sample(range(SEMAPHORES), SEMAPHORES if private else 3)
        if role == "wait":
            chosen = [each for each in chosen if counts[chip][each]]
        chosen = [each for each in chosen if owners.get((chip, each, role), queue) == queue]
        chosen = chosen[: rng.choice([0, 1, 1, 1, 2, 2])]
        if private:
            owners.update({(chip, each, role): queue for each in chosen})
        return chosen

    def add(chip, queue, window, writes, partner=None):
        step = Step(chip, queue, window, writes, partner=partner)
        for each in usable(chip, queue, "wait"):
            threshold = rng.choice([counts[chip][each], rng.randint(1, counts[chip][each])])
            step.waits.append((each, threshold, rng.choice([0, 1, threshold, threshold])))
            counts[chip][each] -= step.waits[-1][2]
        for each in usable(chip, queue, "signal"):
            step.signals.append((each, rng.choice([1, 1, 2])))
            counts[chip][each] += step.signals[-1][1]
        steps.append(step)

    def span():
        first = rng.randrange(SIDE - 1)
        return slice(first, rng.randint(first + 1, SIDE), rng.choice([1, 1, 2]))

    while len(steps) < 10:
        chip, queue, window = rng.randrange(chips), rng.choice(queues), (span(), span())
        if queue.startswith(("send", "receive")):
            add(chip, f"send {queue[-1]}", window, False, len(steps) + 1)
            add(1 - chip, f"receive {queue[-1]}", window, True, len(steps) - 1)
        elif queue == "control" or rng.random() < 0.1:
            add(chip, queue, None, False)
        else:
            add(chip, queue, window, rng.random() < 0.6)
    return initial, steps


def search(initial, steps):
    """The pairs that can race, the reads that can find a cell unwritten, and if it can stick."""
    queues = {}
    for number, step in enumerate(steps):
        queues.setdefault((step.chip, step.queue), []).append(number)
    cells = [step.cells for step in steps]
    conflicts = [
        (a, b)
        for (a, x), (b, y) in combinations(enumerate(steps), 2)
        if x.chip == y.chip and x.queue != y.queue and (x.writes or y.writes)
        if cells[a] & cells[b]
    ]
    halts = [
        {a for a, x in enumerate(steps[:b]) if x.queue == "control" and "cluster" in y.queue}
        for b, y in enumerate(steps)
    ]

    def holds(number, started, ended):
        step = steps[number]
        counts = list(initial)
        for other in (each for each in started if steps[each].chip == step.chip):
            for semaphore, _, decrement in steps[other].waits:
                counts[semaphore] -= decrement
            for semaphore, increment in steps[other].signals * (other in ended):
                counts[semaphore] += increment
        return all(counts[semaphore] >= threshold for semaphore, threshold, _ in step.waits)

    def touching(number, started, ended):
        step = steps[number]
        if number not in started or number in ended:
            return False
        if step.partner is None:
            return True
        return step.partner in started if step.writes else step.partner not in ended

    def finds_unwritten(number, ended):
        step = steps[number]
        before = ended | {each for each in queues[step.chip, step.queue] if each < number}
        written = (cells[e] for e in before if steps[e].writes and steps[e].chip == step.chip)
        return not step.writes and cells[number].difference(*written)

    races, unwritten, sticks = set(), set(), False
    pending = [(frozenset(), frozenset())]
    seen = set(pending)
    while pending:
        started, ended = pending.pop()
        busy = {number for number in started if touching(number, started, ended)}
        races.update(pair for pair in conflicts if busy.issuperset(pair))
        following = []
        for queue in queues.values():
            for number in [each for each in queue if each not in started][:1]:
                if halts[number] <= ended and holds(number, started, ended):
                    following.append((started | {number}, ended))
                    unwritten.update([number] if finds_unwritten(number, ended) else [])
            for number in [each for each in queue if each in started and each not in ended][:1]:
                if steps[number].partner in (None, *started):
                    following.append((started, ended | {number}))
        sticks |= not following and len(ended) < len(steps)
        pending += set(following) - seen
        seen.update(following)
    return races, unwritten, sticks, set(conflicts)


@cache
def two_tiles():
    return maiaray.load_system("maia200", {"chip.clusters": 1, "chip.tiles_per_cluster": 2})


def as_kernel(initial, steps, chips):
    """Step n is on line n + 1 of a file named `random`."""
    kernel = Kernel(two_tiles(), chips=chips)
    cluster, tile, network = kernel.cluster, kernel.tile, kernel.device.network
    shared = cluster.buffer(CELLS.shape, fp32, "shared", manual=True)
    semaphores = [kernel.device.semaphore(initial=count) for count in initial]
    for number, step in enumerate(steps):
        kind, _, index = step.queue.partition(" ")
        here, window = kernel.rank == step.chip, step.window and shared[step.window]
        if kind == "control":
            call, operands = cluster.control.sync, ()
        elif kind in ("send", "receive"):
            call = getattr(network[int(index)], kind)
            operands = (shared.at(cluster=0)[step.window], 1 - step.chip)
        else:
            dma = tile.dma if kind == "tile" else cluster.dma[int(index)]
            here *= tile.index == int(index) if kind == "tile" else 1
            call, operands = dma.sync, ()
            if step.window:
                holder = tile if kind == "tile" else kernel.device
                own = holder.buffer(window.shape, fp32, manual=True, persistent=True)
                call, operands = dma.copy, (own, window) if step.writes else (window, own)
        options = {
            "wait": [semaphores[each].reach(least, take=take) for each, least, take in step.waits],
            "signal": [semaphores[each].give(amount) for each, amount in step.signals],
        }
        code = compile("\n" * number + "call(*operands, **options)", "random", "exec")
        with kernel.when(here):
            exec(code, {"call": call, "operands": operands, "options": options})
    return kernel


def steps_named(findings, kind):
    return {
        tuple(sorted(int(word[7:]) - 1 for word in str(each).split() if word.startswith("random:")))
        for each in findings
        if each.kind == kind
    }


def compare(seed, chips, private):
    """Returns how much the comparison had to say."""
    initial, steps = random_program(seed, chips, private)
    races, unwritten, sticks, conflicts = search(initial, steps)
    result = maiaray.run(as_kernel(initial, steps, chips), values=False, detail="summary")
    if not result.finished:
        assert [each.kind for each in result.findings] == ["deadlock"], seed
        assert sticks, seed
        return Counter()
    found = steps_named(result.findings, "race")
    assert races <= found <= conflicts, seed
    assert found == races or not private, seed
    reads = {number for (number,) in steps_named(result.findings, "unwritten-read")}
    assert reads <= unwritten, seed
    assert unwritten - reads <= {number for pair in found for number in pair}, seed
    return Counter(
        races=len(races),
        ordered=len(conflicts - found),
        doubted=len(found - races),
        unwritten=len(reads),
    )


@pytest.mark.parametrize("chips", [1, 2])
@pytest.mark.parametrize("private", [True, False], ids=["exactly", "missing nothing"])
@pytest.mark.slow
def test_the_checks_agree_with_every_interleaving(chips, private):
    totals = sum((compare(seed, chips, private) for seed in range(60)), Counter())
    assert min(totals["races"], totals["ordered"], totals["unwritten"]) >= 20, totals
    assert totals["doubted"] <= totals["ordered"] / 5, totals

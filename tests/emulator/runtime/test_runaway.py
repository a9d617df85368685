"""A launch obeys the limits on instructions and packets, whenever its counts become known."""

import random
from collections import Counter
from pathlib import Path

import pytest

import maiaray
from maiaray.emulator.isa.levels import Level
from maiaray.emulator.isa.program import Opcode
from maiaray.emulator.runtime import audit, work_limits
from maiaray.errors import InputError
from maiaray.lang import Kernel, fp32, int32, minimum, uint8
from tests.helpers import chakra_writer as kit
from tests.helpers.partition_threads import on_threads
from tests.helpers.paths import FIXTURES
from tests.helpers.small_setups import SMALL_CHIP

LARGEST = 2**31 - 1
BARE = {"values": False, "checks": False, "detail": "summary"}


def small(chips=1):
    return Kernel(maiaray.load_system(overrides=SMALL_CHIP), chips=chips)


def table(kernel, *values):
    return kernel.input("table", values, int32, control=True)


def load(kernel, element):
    return kernel.load(element, 0, LARGEST)


def computed(kernel, value):
    held = kernel.tile.buffer(1, int32, control=True)
    kernel.tile.vector.run(lambda: value, [], held, precision=int32)
    return held[0]


def nested(kernel, counts, body=None):
    if not counts:
        return (body or filling(kernel))()
    for _ in kernel.loop(counts[0]()):
        nested(kernel, counts[1:], body)
    return None


def filling(kernel, length=8):
    """With a length of 0 it issues nothing, so that the emulator meets no event."""
    held = kernel.tile.buffer(8, fp32, manual=True)
    return lambda: kernel.tile.vector.run(lambda: 1.0, [], held[:length])


def three_small_counts(k):
    counts = table(k, 10_000)
    nested(k, [lambda: load(k, counts[0])] * 3)


def a_count_for_each_turn(k):
    counts = k.input("pairs", [[LARGEST, 0]] * 1000, int32, control=True)
    for turn in k.loop(1000):
        nested(k, [lambda turn=turn: load(k, counts[turn, 0])])


def counts_computed_on_the_chip(k):
    count = computed(k, 2_000_000)
    nested(k, [lambda: 2_000_000, lambda: load(k, count)])


def loops_in_a_row(k):
    count = load(k, table(k, LARGEST)[0])
    for _ in range(3):
        nested(k, [lambda: 25 * count])


def one_huge_turn(k):
    for turn in k.loop(100):
        nested(k, [lambda turn=turn: 10**15 * (turn == 7)])


def a_body_that_issues_nothing(k):
    counts = table(k, LARGEST, 0)
    count, length = load(k, counts[0]), load(k, counts[1])
    nested(k, [lambda: count, lambda: 100], filling(k, length))


def a_count_that_grows_on_the_chip(k):
    count = computed(k, 1)
    for _ in k.loop(100):
        length = load(k, count)
        nested(k, [lambda length=length: 10**15 * (length > 50)])
        k.tile.vector.run(lambda x: x + 1, count, count, precision=int32)


RUNAWAYS = [
    three_small_counts,
    a_count_for_each_turn,
    counts_computed_on_the_chip,
    loops_in_a_row,
    one_huge_turn,
    a_body_that_issues_nothing,
    a_count_that_grows_on_the_chip,
]


@pytest.mark.parametrize("flags", [[], ["--no-values"], ["--no-values", "--no-checks"]])
def test_the_command_refuses_a_loaded_loop_before_it_has_run_a_turn(call, flags):
    status, _, error = call("run", str(FIXTURES / "loaded_loop.py"), "--out", "run", *flags)
    assert (status, "more than 1,000,000,000,000 instructions" in error) == (2, True)
    assert "vector" not in maiaray.open_run("run").table("instructions")["opcode"].to_pylist()


@pytest.mark.parametrize("write", RUNAWAYS)
def test_a_runaway_is_refused_early(write):
    write(kernel := small())
    with pytest.raises(InputError, match="would issue more than"):
        maiaray.run(kernel, values=False, checks=False, out="run")
    assert len(maiaray.open_run("run").table("instructions")) < 50_000


def test_a_runaway_is_refused_on_actors(shared_ray):
    a_body_that_issues_nothing(kernel := small(2))
    with pytest.raises(InputError, match="would issue more than"):
        maiaray.run(kernel, actors="per-chip")


@pytest.mark.parametrize("owners", [(0, 0), (0, 1)])
def test_the_work_of_all_chips_adds_up(monkeypatch, owners):
    kernel = small(2)
    counts = table(kernel, 5000)
    nested(kernel, [lambda: load(kernel, counts[0])])
    # On each of four tiles: a load, the loop's start, and two instructions a turn.
    whole = 2 * 4 * (2 + 2 * 5000)
    with on_threads(owners):
        monkeypatch.setattr(work_limits, "MOST_INSTRUCTIONS", whole)
        assert maiaray.run(kernel, **BARE).finished
        monkeypatch.setattr(work_limits, "MOST_INSTRUCTIONS", whole - 1)
        with pytest.raises(InputError, match="would issue more than"):
            maiaray.run(kernel, **BARE)


@pytest.mark.parametrize("copied", [False, True])
def test_sends_of_a_loaded_size_obey_the_limit_on_packets(copied):
    kernel = small(2)
    size, data = table(kernel, 2**30), kernel.device.buffer((2, 2**30), uint8, manual=True)
    if copied:
        size, given = kernel.device.buffer(1, int32, control=True), size
        kernel.device.dma.copy(given, size)
    for _ in kernel.loop(10**8):
        length = kernel.load(size[0], 0, 2**30)
        kernel.device.network.receive(data[0, :length], 1 - kernel.rank)
        kernel.device.network.send(data[1, :length], 1 - kernel.rank)
    with pytest.raises(InputError, match="would send more than 100,000,000,000"):
        maiaray.run(kernel, **BARE)


def test_a_replays_programs_count(call):
    nodes = [kit.node(n, kit.COMPUTE, num_ops=2**56, tensor_size=8) for n in range(1, 2001)]
    status, _, error = call("replay", str(kit.write_trace(Path("t"), [nodes])))
    assert (status, "would issue more than" in error) == (2, True)


def test_a_deadlock_ahead_of_a_runaway_is_still_reported():
    kernel = small()
    counts = table(kernel, LARGEST, 0)
    count, length = load(kernel, counts[0]), load(kernel, counts[1])
    kernel.tile.control.sync(wait=kernel.tile.semaphore("never"))
    nested(kernel, [lambda: count, lambda: count], filling(kernel, length))
    assert [each.kind for each in maiaray.run(kernel).findings] == ["deadlock"]


def test_loose_bounds_on_small_inputs_cost_no_audit(monkeypatch):
    monkeypatch.setattr(audit, "_SureWork", lambda *_: pytest.fail("it was audited"))
    counts = table(kernel := small(), 100)
    nested(kernel, [lambda: load(kernel, counts[0])] * 2)
    assert maiaray.run(kernel, **BARE).instructions > 4 * 100 * 100


def random_kernel(draw):
    """Its loops have loose bounds, and counts that are loaded, rewritten or ragged."""
    kernel = small()
    counts = table(kernel, *(draw.randrange(5) for _ in range(8)))
    own = computed(kernel, draw.randrange(6))

    fill = filling(kernel)

    def write(outer):
        for _ in range(1 if outer else 2):
            index = draw.choice([0, kernel.tile.index, *outer])
            element = draw.choice([own, counts[index % 8], counts[minimum(index, 7)]])
            count = load(kernel, element) - draw.choice([0, 0, index])
            for turn in kernel.loop(count):
                fill()
                if len(outer) < 2:
                    write([*outer, turn])
            if not outer and draw.random() < 0.5:
                kernel.tile.vector.run(lambda x: x // 2, own, own, precision=int32)

    for _ in kernel.loop(draw.choice([1, 2])):
        fill()
        write([])
    return kernel


def real_work(kernel, run):
    """Each row counts once for each turn of its loop, and the trace shows those by a `fill`."""
    done = Counter(maiaray.open_run(run).table("instructions")["row"].to_pylist())
    rows, units = kernel.build().instructions, [each.units(kernel.system.chip) for each in Level]
    nests, loops = [[None] for _ in Level], []
    for row in rows:
        loops.append((nest := nests[row.queue.level])[-1])
        if row.opcode == Opcode.LOOP:
            nest.append(row.arguments[0])
        elif row.opcode == Opcode.END:
            nest.pop()
    turns = {loops[at]: done[at] for at, row in enumerate(rows) if row.opcode == Opcode.VECTOR}
    turns[None] = units[Level.TILE]
    pairs = zip(rows, loops, strict=True)
    return sum(turns[loop] * units[row.queue.level] // units[Level.TILE] for row, loop in pairs)


@pytest.mark.parametrize("seed", range(8))
def test_audits_change_nothing_and_never_count_more_than_runs(monkeypatch, seed):
    totals = []
    monkeypatch.setattr(audit, "require_within_limits", lambda _, total, __: totals.append(total))
    monkeypatch.setattr(audit, "upper_bound", lambda *_: work_limits.Effort(10**13))
    kernel, runs = random_kernel(random.Random(seed)), []
    for credit in (1 << 40, 0):
        monkeypatch.setattr(audit, "_FIRST_CREDIT", credit)
        monkeypatch.setattr(audit, "_MOST_CREDIT", credit)
        runs.append(maiaray.run(kernel, values=False, checks=False))
        assert bool(totals) == (credit == 0)
    assert runs[0].finished
    assert (runs[0].digest, runs[0].time_s) == (runs[1].digest, runs[1].time_s)
    assert 0 < max(each.instructions for each in totals) <= real_work(kernel, runs[0])

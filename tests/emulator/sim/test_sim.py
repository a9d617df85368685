"""Time, the event queue and shared resources."""

import random
from fractions import Fraction
from importlib import import_module
from importlib.machinery import EXTENSION_SUFFIXES
from math import ceil
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import maiaray
from maiaray.emulator.sim.arena import Arena
from maiaray.emulator.sim.bandwidth import Bandwidth
from maiaray.emulator.sim.clock import duration_ps
from maiaray.emulator.sim.events import (
    ARRIVAL_PHASE,
    CHIP_PHASE,
    NEVER_PS,
    TRANSMIT_PHASE,
    EventQueue,
    Handler,
    event_order,
)
from maiaray.emulator.sim.path_specs import Leg, ResourceSpec
from maiaray.emulator.sim.path_specs import Path as Way
from maiaray.systems.limits import MAX_RATE_BYTES_PER_S

PACKAGE = Path(maiaray.__file__).parent
HOT = {f"emulator.{each}" for each in ("sim.clock", "sim.events", "chip.engines", "chip.sequencer")}
DECLARED = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts)
    for path in PACKAGE.rglob("*.pxd")
    if path.with_suffix(".py").exists()
}


@pytest.mark.parametrize("name", sorted(HOT | DECLARED))
def test_hot_modules_are_compiled(name: str) -> None:
    assert import_module(f"maiaray.{name}").__file__.endswith(tuple(EXTENSION_SUFFIXES))


def of_any_magnitude(least: int, most: int) -> st.SearchStrategy[int]:
    bits = st.integers(least.bit_length(), most.bit_length())
    return bits.flatmap(lambda n: st.integers(max(least, 2**n // 2), min(most, 2**n)))


@given(of_any_magnitude(0, 2**62), of_any_magnitude(10**6, MAX_RATE_BYTES_PER_S))
@example(16 * 2**20, 7 * 10**12)
@example(216 * 10**9, 6_160_000_000_000)
@example(MAX_RATE_BYTES_PER_S - 1, MAX_RATE_BYTES_PER_S)
@example(2**62, 10**6)
def test_a_duration_is_exact_or_raises(amount: int, per_second: int) -> None:
    exact = ceil(Fraction(amount * 10**12, per_second))
    if exact < 2**63:
        assert duration_ps(amount, per_second) == exact
    else:
        with pytest.raises(OverflowError):
            duration_ps(amount, per_second)


@pytest.mark.parametrize("per_second", [10**6, 1_935_000_000, 10**12, MAX_RATE_BYTES_PER_S])
def test_durations_around_where_the_product_leaves_64_bits(per_second: int) -> None:
    for amount in range(8_900_000, 9_300_000, 499):
        assert duration_ps(amount, per_second) == -(-amount * 10**12 // per_second)


def test_a_resource_carries_one_burst_at_a_time() -> None:
    bandwidth, port = Bandwidth(EventQueue(Arena())), ResourceSpec("port", 10**12)
    bursts = [(0, 100), (0, 100), (150, 7), (1000, 100)]
    ends_ps = [bandwidth.carry(Way([Leg(port)], 0), *burst) for burst in bursts]
    assert ends_ps == [100, 200, 207, 1100]
    assert bandwidth.carried_bytes() == {port: 307}


def test_a_resource_does_not_wrap_at_the_end_of_time() -> None:
    way = Way([Leg(ResourceSpec("port", 10**12))], 0)
    with pytest.raises(OverflowError):
        Bandwidth(EventQueue(Arena())).carry(way, 2**63 - 10, 100)


def test_a_route_goes_at_the_pace_of_its_slowest_resource_and_loads_them_all() -> None:
    bandwidth = Bandwidth(EventQueue(Arena()))
    fast, slow = Leg(ResourceSpec("fast", 10**12)), Leg(ResourceSpec("slow", 10**11))
    assert bandwidth.carry(Way([fast, slow], 0), 0, 100) == 1000
    assert bandwidth.carry(Way([fast], 0), 0, 100) == 200


def test_an_instants_events_go_by_phase_then_source_then_counter() -> None:
    keys = [
        (phase, source, counter)
        for phase in (CHIP_PHASE, ARRIVAL_PHASE, TRANSMIT_PHASE)
        for source in (0, 1, 100_000)
        for counter in (0, 1, 10**13)
    ]
    orders = [event_order(*key) for key in keys]
    assert orders == sorted(set(orders))


@pytest.mark.parametrize("seed", range(5))
def test_events_fire_in_sorted_order(seed: int) -> None:
    # Python cannot override the compiled `fire`, but the base one names its class as it raises.
    rng, queue = random.Random(seed), EventQueue(Arena())
    kept = [type(f"Number{n}", (Handler,), {})() for n in range(600)]
    handlers = kept.copy()
    orders = rng.sample(range(2**62), len(handlers))
    pending: list[tuple[int, int, Handler]] = []
    longest = 0
    while handlers or pending:
        if handlers and (not pending or rng.random() < 0.7):
            pending.append((queue.now_ps + rng.randrange(20), orders.pop(), handlers.pop()))
            rng.choice([queue.schedule, queue.schedule_soon])(*pending[-1], 0)
            longest = max(longest, len(pending))
            continue
        (time_ps, _, handler), *pending = sorted(pending)
        assert queue.next_ps() == time_ps
        with pytest.raises(TypeError, match=f"^{type(handler).__name__} "):
            queue.run(1)
        assert queue.now_ps == time_ps
    assert longest > 128, "the heap never had to grow"
    assert queue.next_ps() == NEVER_PS


def test_more_events_in_order_than_the_short_row_holds() -> None:
    queue, handler = EventQueue(Arena()), Handler()
    for time_ps in range(1000):
        queue.schedule_soon(time_ps, 0, handler, 0)
    for time_ps in range(1000):
        with pytest.raises(TypeError):
            queue.run(1)
        assert queue.now_ps == time_ps
    with pytest.raises(OverflowError):
        queue.schedule_soon(998, 0, handler, 0)


def test_a_run_stops_before_the_nearest_horizon() -> None:
    queue, handler = EventQueue(Arena()), Handler()
    queue.schedule(100, 0, handler, 0)
    queue.stop_before(100)
    queue.stop_before(500)
    assert queue.run(10)
    assert (queue.now_ps, queue.next_ps()) == (0, 100)


@pytest.mark.parametrize(
    ("time_ps", "error", "message"),
    [(49, OverflowError, "for 49 ps came at 50 ps"), (NEVER_PS, maiaray.ProgramError, "53 days")],
)
def test_neither_the_past_nor_never_can_be_scheduled(
    time_ps: int, error: type[Exception], message: str
) -> None:
    queue = EventQueue(Arena())
    queue.restart(50)
    with pytest.raises(error, match=message):
        queue.schedule(time_ps, 0, Handler(), 0)

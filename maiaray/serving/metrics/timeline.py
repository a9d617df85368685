"""Runs an engine to its end, and looks at its pools at even times."""

from collections.abc import Callable
from typing import NamedTuple

from maiaray.serving.engine.engine import Engine

_FIRST_GAP_NS = 1000
_MOST_TIMES = 512
_ACTIONS_AT_ONCE = 20_000


class Sample(NamedTuple):
    time_ns: int
    pool: str
    waiting: int
    running: int
    kv_used_tokens: int
    kv_cached_tokens: int
    kv_spilled_tokens: int
    prefix_hit_tokens: int
    """So far."""


def run_to_end(engine: Engine, goes_on: Callable[[], bool], sampled: bool = True) -> list[Sample]:
    """`goes_on` is asked now and then. The run's length is not known, so the gaps double."""
    calendar, gap_ns = engine.calendar, _FIRST_GAP_NS if sampled else 1 << 62
    while _MOST_TIMES * gap_ns < engine.least_ns:
        gap_ns *= 2
    times: list[list[Sample]] = []
    while not calendar.is_over():
        due_ns = len(times) * gap_ns
        if calendar.run(due_ns, _ACTIONS_AT_ONCE) and not calendar.is_over():
            times.append(_look(engine, due_ns))
            if len(times) == _MOST_TIMES:
                times, gap_ns = times[::2], 2 * gap_ns
        if not goes_on():
            return []
    if left := len(engine.ledger.requests) - engine.ledger.ended:
        raise AssertionError(f"Nothing is due, but {left} requests have not ended.")
    return [each for own in (*times, _look(engine, calendar.now_ns)) for each in own]


def _look(engine: Engine, time_ns: int) -> list[Sample]:
    samples = []
    for role, room in engine.rooms.items():
        groups = [g for g, seat in engine.seats.items() if engine.fleet.roles[seat.replica] == role]
        samples.append(
            Sample(
                time_ns,
                role,
                sum(each.waiting for each in groups),
                sum(each.running + each.expected for each in groups),
                sum(each.used_tokens() for each in groups),
                sum(each.cache.idle_blocks for each in groups) * room.block_tokens,
                sum(g.cache.host.count - g.cache.host.free for g in groups) * room.block_tokens,
                sum(each.hit_tokens for each in groups),
            )
        )
    return samples

"""`auto` for a collective that runs on its own: those with close estimates are emulated."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from maiaray.emulator.isa.program import Program
from maiaray.emulator.runtime.backends import Where, open_backend
from maiaray.emulator.runtime.messages import Setup
from maiaray.emulator.runtime.pod import Pod
from maiaray.emulator.runtime.work_limits import upper_bound
from maiaray.errors import InputError
from maiaray.systems import System

_MOST_CHIPS = 256
_CLOSE = 1.6
"""An algorithm estimated at more than this times the best estimate is not tried."""
_MOST_WORK = 50_000_000
"""Instructions and trains in one trial, by their upper bound."""


def quickest(
    system: System,
    chips: Sequence[int],
    estimates_s: Mapping[str, float],
    build: Callable[[str], Program],
) -> str:
    """The estimates come in order, the best first. Trials are on a healthy, idle fabric."""
    first = next(iter(estimates_s))
    close = [name for name, time_s in estimates_s.items() if time_s <= _CLOSE * estimates_s[first]]
    if len(close) == 1 or not 1 < len(chips) <= _MOST_CHIPS:
        return first
    setup = Setup(system, (0,) * len(chips), values=False, detail="summary", chips=tuple(chips))
    programs: dict[str, Program] = {}
    for name in close:
        # One whose scratch does not fit is out.
        with suppress(InputError):
            programs[name] = build(name)
    plan = setup.plan()
    works = {name: sum(upper_bound(each, plan)) * len(chips) for name, each in programs.items()}
    tried = [name for name in programs if works[name] <= _MOST_WORK]
    likeliest = next(iter(programs), first)
    if len(tried) < 2 or likeliest not in tried:
        return likeliest
    return min(tried, key=lambda name: _time_ps(setup, programs[name]))


def _time_ps(setup: Setup, program: Program) -> int:
    with open_backend(setup, Where()) as backend:
        outcome = Pod(backend, None, setup.plan()).launch([program] * len(setup.chips), {})
    return outcome.end_ps - outcome.start_ps

"""Synchronisation for runs that replay a workload, whose sends no program foretells.

All partitions run the same windows of one link latency, on a grid that starts at time 0. A launch
stops after the window in which its own work ended, so the background is in the same state then,
however the chips are dealt out, and goes on from there under the next launch.
"""

from collections.abc import Callable, Sequence

from maiaray.emulator.isa.program import Program
from maiaray.emulator.runtime.synchronise import ALL_IDLE, Synchroniser, summarise
from maiaray.emulator.runtime.wire import Summary, SyncReport
from maiaray.emulator.sim.events import NEVER_PS


class Lockstep(Synchroniser):
    has_work: Callable[[], bool] | None = None
    """Without it there is no background, and a launch lasts until all is quiet."""

    def begin(self, programs: Sequence[Program]) -> None:
        """No packet is awaited by itself, so the programs do not matter."""

    def exchange(self) -> bool:
        if self._rounds is not None:
            return super().exchange()
        if self.has_work is None:
            return self._scheduler.next_ps() < NEVER_PS
        return self._run_until(self._horizon_ps(summarise({0: self._report([NEVER_PS])})))

    def _report(self, arrivals_ps: list[int]) -> SyncReport:
        """Its `horizon_ps` is 0 once it needs no more windows."""
        next_ps = self._scheduler.next_ps()
        goes_on = self.has_work is None or self.has_work()
        return SyncReport(next_ps, NEVER_PS * goes_on, next_ps, next_ps, arrivals_ps, [])

    def _horizon_ps(self, summary: Summary) -> int:
        if summary.next_ps == NEVER_PS or not summary.horizon_ps:
            return ALL_IDLE
        link_latency_ps = self._network.link_latency_ps
        return (summary.next_ps // link_latency_ps + 1) * link_latency_ps

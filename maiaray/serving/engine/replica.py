"""A copy of the model, whose data-parallel ranks take their steps together."""

from collections.abc import Callable

from maiaray.serving.costs.step_shape import StepShape
from maiaray.serving.costs.steps import StepCosts
from maiaray.serving.engine.batch_scheduler import BatchScheduler
from maiaray.serving.engine.event_loop import EventLoop
from maiaray.serving.engine.request import Request
from maiaray.serving.engine.step_log import StepLog

Stepper = StepCosts | Callable[[list[StepShape]], tuple[float, float]]
"""Runs or looks up a step. Gives its nanoseconds and joules."""


class Replica:
    def __init__(
        self,
        number: int,
        groups: list[BatchScheduler],
        loop: EventLoop,
        log: StepLog | None,
        on_leaving: Callable[[BatchScheduler, Request], None],
    ) -> None:
        self.number, self.groups, self._loop, self.log = number, groups, loop, log
        self._on_leaving = on_leaving
        self.on_room: Callable[[BatchScheduler], None] | None = None
        """For a replica that only decodes, whose admissions are made for it."""
        self.on_stepped: Callable[[Request], None] | None = None
        self._works = [group.work for group in groups]
        self.stepper: Stepper | None = None
        """None while it is down."""
        self.steps = self.busy_ns = self._start_ns = 0
        self.energy_j = self._step_j = 0.0
        self.host_ns = self.sequence_ns = 0.0
        """What the host takes for a step, and for each of its sequences."""
        self._end_ns, self._woken = -1, False
        self._begin, self._end = self.begin_step, self.end_step

    def wake(self) -> None:
        """After all else that is due now, so that requests that come together share a step."""
        if self._end_ns < 0 and not self._woken:
            self._woken = True
            self._loop.at(self._loop.now_ns, self._begin)

    def fail(self) -> list[Request]:
        """Gives the requests that it had."""
        self.stepper, self._end_ns = None, -1
        return [request for group in self.groups for request in group.drain()]

    def begin_step(self) -> None:
        self._woken = False
        if self.stepper is None:
            return
        now_ns = self._start_ns = self._loop.now_ns
        rows = sequences = 0
        for group in self.groups:
            group.begin_step(now_ns)
            rows += group.work.rows
            sequences += group.work.steady + len(group.others)
            self._start_ns = max(self._start_ns, group.cache.clear_ns)
        if rows:
            if isinstance(self.stepper, StepCosts):
                costs = self.stepper
                time_ns, self._step_j = costs.of(self._works)
            else:
                time_ns, self._step_j = self.stepper(self._works)
            time_ns += self.host_ns + self.sequence_ns * sequences
            self._end_ns = self._start_ns + max(int(time_ns + 0.5), 1)
            self._loop.at(self._end_ns, self._end)
        for group in self.groups:
            if group.wake_ns and not rows:
                self._loop.at(group.wake_ns, self.wake)
            if self.on_room is not None and (group.evicted or len(group.queue)):
                self.on_room(group)

    def end_step(self) -> None:
        now_ns = self._loop.now_ns
        if now_ns != self._end_ns:
            return
        self.steps, self.busy_ns = self.steps + 1, self.busy_ns + now_ns - self._start_ns
        self.energy_j += self._step_j
        decodes = prefill_tokens = made = waiting = running = used = left = 0
        for group in self.groups:
            waiting, running = waiting + len(group.queue), running + len(group.batch)
            used += group.used_tokens()
            stepped = None if self.on_stepped is None else group.stepping
            for request in group.end_step(now_ns):
                self._on_leaving(group, request)
                left += 1
            if self.on_stepped is not None:
                for request in stepped or ():
                    self.on_stepped(request)
            decodes, made = decodes + group.decodes, made + group.made_tokens
            prefill_tokens += group.prefill_tokens
        if self.log is not None:
            self.log.add(self._start_ns, now_ns, decodes, prefill_tokens, made, self._step_j)
            self.log.note(waiting, running, used)
        self._end_ns = -1
        if left:
            self.wake()
        else:
            self.begin_step()

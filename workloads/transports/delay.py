"""A window that follows the round trip and ignores marks, as delay-based schemes do.

    maiaray traffic incast --chips 33 --size 4MiB --transport workloads/transports/delay.py

In that incast, it keeps the queue shorter than the built-in control does.
"""

import maiaray

QUEUEING_PS = 1_500_000  # What a flow puts up with, above the quickest round trip it has seen.
FIRST_PACKETS = 16
GAIN, MOST_DECREASE = 0.8, 0.5


class TargetDelay(maiaray.CongestionControl):
    def __init__(self, flow):
        super().__init__(flow)
        self.window_bytes = FIRST_PACKETS * flow.packet_bytes
        self.least_ps = float("inf")
        self.decreased_ps = None

    def acknowledged(self, ack):
        self.least_ps = min(self.least_ps, ack.round_trip_ps)
        excess_ps = ack.round_trip_ps - (self.least_ps + QUEUEING_PS)
        if excess_ps > 0:
            self.decrease(min(GAIN * excess_ps / ack.round_trip_ps, MOST_DECREASE), ack.now_ps)
        elif self.decreased_ps is None:
            self.increase(ack.size_bytes)  # Double in each round trip, until the first queue.
        else:
            self.increase(self.flow.packet_bytes * ack.size_bytes / self.window_bytes)

    def timed_out(self, loss):
        self.decrease(MOST_DECREASE, loss.now_ps)

    def increase(self, gained_bytes):
        self.window_bytes = min(self.window_bytes + gained_bytes, self.flow.most_bytes)

    def decrease(self, share, now_ps):
        """Once in a round trip, since that is how long a change takes to show."""
        if self.decreased_ps is None or now_ps - self.decreased_ps > self.least_ps + QUEUEING_PS:
            self.window_bytes = max(self.window_bytes * (1 - share), self.flow.packet_bytes)
            self.decreased_ps = now_ps

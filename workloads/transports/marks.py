"""The built-in congestion control and path choice, as classes of your own. The digest is the same.

    maiaray traffic incast --chips 33 --size 4MiB --set fabric.train_packets=1 \\
        --transport workloads/transports/marks.py
"""

from collections import deque

import maiaray


class HalveMarks(maiaray.CongestionControl):
    """The window shrinks by half of what is marked, and grows by a step for each window."""

    def __init__(self, flow):
        super().__init__(flow)
        self.credit = 0.0
        self.regain_bytes = 0  # After a silence, the window doubles until it is back at this.

    def acknowledged(self, ack):
        if ack.marked:
            self.regain_bytes = 0
            self.resize(-(ack.size_bytes // 2))
        elif self.window_bytes < self.regain_bytes:
            self.resize(ack.size_bytes)
        elif self.window_bytes < self.flow.most_bytes:
            self.credit += self.flow.step_bytes * ack.size_bytes / self.window_bytes
            gained_bytes = int(self.credit)
            self.credit -= gained_bytes
            self.resize(gained_bytes)

    def timed_out(self, loss):
        if loss.silent:
            self.regain_bytes = max(self.regain_bytes, self.window_bytes // 2)
        self.resize(-self.window_bytes if loss.silent else -loss.size_bytes)

    def resize(self, change_bytes):
        wanted_bytes = max(self.window_bytes + change_bytes, self.flow.packet_bytes)
        self.window_bytes = min(wanted_bytes, self.flow.most_bytes)


class ReuseUnmarked(maiaray.PathChoice):
    """An entropy that came back unmarked is used once more. Otherwise a fresh one is tried."""

    def __init__(self, flow):
        super().__init__(flow)
        self.good = [deque(maxlen=8) for _ in range(flow.planes)]
        self.fresh = [0] * flow.planes
        self.sent = [0] * flow.planes

    def lead(self, plane):
        return self.sent[plane] * self.flow.planes - sum(self.sent)

    def entropy(self, plane):
        self.sent[plane] += 1
        if self.good[plane]:
            return self.good[plane].popleft()
        self.fresh[plane] += 1
        return self.fresh[plane] % 65536

    def acknowledged(self, ack):
        if not ack.marked:
            self.good[ack.plane].append(ack.entropy)

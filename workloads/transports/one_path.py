"""Classic ECMP: a flow keeps one path in each plane, and draws another only after a timeout.

    maiaray traffic permutation --chips 96 --size 4MiB --set fabric.train_packets=1 \\
        --transport workloads/transports/one_path.py

Flows whose hashes collide stay together, so this is slower than the built-in spraying.
"""

import random

import maiaray


class OnePath(maiaray.PathChoice):
    def __init__(self, flow):
        super().__init__(flow)
        self.random = random.Random(flow.seed)
        self.entropies = [self.random.randrange(65536) for _ in range(flow.planes)]

    def entropy(self, plane):
        return self.entropies[plane]

    def timed_out(self, loss):
        if loss.entropy == self.entropies[loss.plane]:
            self.entropies[loss.plane] = self.random.randrange(65536)

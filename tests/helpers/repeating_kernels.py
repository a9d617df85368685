"""Random kernels whose loops repeat, nearly repeat, or only seem to."""

import numpy as np

from maiaray.lang import Kernel, bf16, int32, maximum, minimum

ROWS, WIDTH = 64, 64
TRAPS = ("ragged", "period", "drift", "odd turn", "loaded", "late error", "rank")


class RepeatingKernel:
    """`trap` is the one way in which turns differ, or None."""

    def __init__(self, rng, system, chips, trap):
        self.rng, self.trap = rng, trap
        self.kernel = kernel = Kernel(system, chips=chips)
        self.hbm = [kernel.device.buffer((ROWS * 64, WIDTH), bf16) for _ in range(3)]
        self.staged, self.held = (
            [unit.ring((ROWS, WIDTH), bf16, depth=rng.randint(1, 5)) for _ in range(2)]
            for unit in (kernel.cluster, kernel.tile)
        )
        self.names = 0
        for _ in range(rng.choice((1, 1, 2))):
            self.loop(rng.randint(20, 90), nests=rng.random() < 0.3)
            self.stream(0, 1)

    def name(self):
        self.names += 1
        return f"n{self.names}"

    def loop(self, count, nests):
        rng, kernel = self.rng, self.kernel
        if rng.random() < 0.2:
            # Something stands still meanwhile, and then wakes.
            waiting = kernel.device.dma[1]
            waiting.pause(rng.randint(1, 100) * 10**6)
            waiting.copy(self.hbm[2].manual(), kernel.device.buffer((ROWS * 64, WIDTH), bf16))
        parts = [self.stream, self.stream, self.handshake, self.device_copy]
        parts += [self.exchange] * 2 * (kernel.chips > 1)
        chosen = rng.choices(parts, k=rng.randint(1, 3))
        for turn in kernel.loop(count):
            for part in chosen:
                occurrence = rng.choice((0, turn, 2 * turn + 1, turn, count - turn))
                if self.trap == "period" and rng.random() < 0.2:
                    occurrence = turn // 3
                with kernel.operation(self.name(), occurrence):
                    part(turn, count)
            if nests:
                self.loop(rng.randint(2, 14), nests=False)

    def rows(self, turn, count):
        """How many rows a turn takes."""
        rng, kernel = self.rng, self.kernel
        usual = rng.choice((8, 16, 24))
        match self.trap if rng.random() < 0.7 else None:
            case "ragged":
                return maximum(minimum(usual, count * usual - rng.randint(1, 40) - turn * usual), 0)
            case "period":
                return usual + 8 * (turn % rng.randint(2, 5))
            case "drift":
                return minimum(usual + turn // rng.randint(7, 40), ROWS)
            case "odd turn":
                return usual + (turn == rng.randrange(count))
            case "loaded":
                table = np.full((count, 2), usual) + np.arange(count)[:, None] * [0, 1]
                table[:: rng.choice((1, 2, 3)), 0] += 1
                table[rng.randrange(count), 0] += rng.random() < 0.7
                loaded = kernel.input(self.name(), table, int32, control=True)
                return kernel.load(loaded[turn, 0], 0, ROWS)
            case "rank":
                return usual + (kernel.rank + turn * rng.randint(0, 1)) % 2
        return usual

    def stream(self, turn, count):
        rng, kernel = self.rng, self.kernel
        cluster, tile, rows = kernel.cluster, kernel.tile, self.rows(turn, count)
        source = self.hbm[0].reshape(64, ROWS, WIDTH)[turn % 64]
        if self.trap == "late error" and count > 1 and rng.random() < 0.5:
            source = self.hbm[0].reshape(64, ROWS, WIDTH)[turn + 65 - rng.randint(2, count)]
        staged = rng.choice(self.staged).next((rows, WIDTH), bf16)
        cluster.dma[rng.randrange(2)].copy(source[:rows], staged, priority=rng.randrange(2))
        held, result = (ring.next((rows, WIDTH), bf16) for ring in self.held)
        tile.dma[rng.randrange(2)].copy(staged, held)
        if rng.random() < 0.5:
            tile.tensor.multiply(held, held, result[:, :rows], accumulate=turn > 0, transposed=True)
        with kernel.when((tile.index == 0) if rng.random() < 0.3 else 1):
            tile.vector.run(lambda x: x.exp(), held, result)
        if rng.random() < 0.5:
            out = rng.choice(self.staged).next((rows, WIDTH), bf16)
            tile.dma[2].copy(result[tile.index :: tile.count], out[tile.index :: tile.count])
            cluster.dma[2].copy(out, self.hbm[1][:rows])

    def handshake(self, turn, count):
        """With semaphores of its own, which may count up, and with one side that may run ahead."""
        rng, tile = self.rng, self.kernel.tile
        full, free = (
            tile.semaphore(self.name()),
            tile.semaphore(self.name(), initial=rng.randint(1, 3)),
        )
        block = tile.buffer((ROWS, WIDTH), bf16, manual=True)[: self.rows(turn, count)]
        gives = rng.choice((1, 1, 2, 3))
        waits = [full, full.reach(turn + 1), full.reach(gives * turn + 1)]
        if self.trap == "drift":
            # The threshold creeps up on the count, until it holds the waiter back.
            creeping = maximum(turn * (gives + 1) - count // 2, 0)
            waits = [full.reach(minimum(creeping, turn * gives + 1))]
        paced = rng.random() < 0.7
        tile.vector.run(lambda x: x + 1, block, block, wait=[free] * paced, signal=full.give(gives))
        tile.dma[rng.randrange(3)].pause(
            rng.randint(1, 300) * 1000, wait=rng.choice(waits), signal=free
        )

    def device_copy(self, turn, count):
        rows, dma = self.rows(turn, count), self.kernel.device.dma[0]
        with self.kernel.when(turn % 3 == 0 if self.trap == "period" else 1):
            size = rows * self.rng.choice((1, 60))
            dma.copy(self.hbm[1][:size], self.hbm[0][:size])

    def exchange(self, turn, count):
        rng, kernel = self.rng, self.kernel
        trap, self.trap = self.trap, None if self.trap == "rank" else self.trap
        rows, self.trap = self.rows(turn, count) * rng.choice((1, 1, 60)), trap
        distance = rng.randrange(kernel.chips)
        if trap in ("period", "odd turn") and rng.random() < 0.4:
            distance = turn if trap == "period" else distance + (turn == count // 2)
        network = kernel.device.network[rng.randrange(2)]
        priority, switched = rng.randrange(2), rng.choice((None, None, True, False))
        target = rng.choice(self.hbm[::2])[:rows]
        network.receive(target, (kernel.rank - distance) % kernel.chips, priority=priority)
        peer = (kernel.rank + distance) % kernel.chips
        network.send(self.hbm[1][:rows], peer, priority=priority, switched=switched)

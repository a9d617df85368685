"""A mistake in a kernel is one message, which starts with the line that made it."""

import inspect
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pytest

from maiaray import ProgramError
from maiaray.lang import Kernel, bf16, fp32, int32, mxfp8
from tests.helpers.round_chip import round_kernel
from tests.helpers.run_results import fatal_finding

SYSTEM = round_kernel({"chip.clusters": 2, "chip.tiles_per_cluster": 3}).system


class Bench(Kernel):
    """A kernel with things to misuse. The parameter `n` turns out to be 5."""

    def __init__(self) -> None:
        super().__init__(SYSTEM)
        self.n = self.parameter("n", 0, 9)
        self.hbm = self.device.buffer((4, 6), fp32, "hbm")
        self.staged = self.cluster.buffer((4, 6), fp32, "staged")
        self.held = self.tile.buffer((4, 6), fp32, "held")
        self.half = self.tile.buffer((6, 6), bf16, "half")
        self.ids = self.input("ids", [3, 4], int32, control=True)
        self.pair = self.tile.semaphore("pair", count=2)
        self.ring = self.tile.ring(4, fp32, "ring")
        self.multiply, self.gather = self.tile.tensor.multiply, self.cluster.dma.gather
        self.hosted = partial(self.device.buffer, (4, 6), fp32, host=True)
        image, filters = self.half[None], self.half[None, None]
        self.convolve = partial(self.tile.tensor.convolve, image, filters, self.held[None])

    def vector(self, function: Callable[..., Any]) -> None:
        self.tile.vector.run(function, self.held, self.held)


MISTAKES: dict[str, Callable[[Bench], object]] = {
    # Declarations.
    "takes 1 to 6144 chips, not 6145": lambda k: Kernel(SYSTEM, chips=6145),
    "x is not an array of real numbers": lambda k: k.input("x", ["a"], fp32),
    "with at least 2 axes": lambda k: k.input("x", [1], fp32, per_chip=True),
    "x has 2 parts for 1 chips": lambda k: k.input("x", [[1], [2]], fp32, per_chip=True),
    "value 2147483648, which int32 cannot": lambda k: k.input("x", [1, 2**31], int32),
    "value 0.5, which int32 cannot": lambda k: k.input("x", [1, 0.5], int32),
    "value nan, which int32 cannot": lambda k: k.input("x", [np.nan], int32),
    "already a buffer named 'hbm'": lambda k: k.output("hbm", 1, fp32),
    "already a parameter named 'n'": lambda k: k.parameter("n", 0, 1),
    "a parameter's name is text, not 3": lambda k: k.parameter(3, 0, 1),
    "no number from 2 to 1": lambda k: k.parameter("m", 2, 1),
    "no number from 3 to 0": lambda k: k.load(k.ids[0], 3, 0),
    "a bound cannot be a value that is known only": lambda k: k.load(k.ids[0], 0, k.n),
    "a control buffer holds int32, not fp32": lambda k: k.tile.buffer(1, fp32, control=True),
    "is not one of the formats": lambda k: k.tile.buffer(1, np.float32),
    "for a fixed shape, not for (r": lambda k: k.tile.buffer(k.n, fp32),
    "for a fixed shape, not for (-1,)": lambda k: k.tile.buffer(-1, fp32),
    "expected a whole number, not 2.5": lambda k: k.tile.buffer(2.5, fp32),
    "depth is a whole number from 1, not 0": lambda k: k.tile.ring(1, fp32, depth=0),
    "cannot be 1 semaphores that start at -1": lambda k: k.tile.semaphore(initial=-1),
    "occurrence must lie from 0": lambda k: k.operation("x", k.n - 1).__enter__(),
    "expected a whole number, not 1.0": lambda k: k.operation("x", 1.0).__enter__(),
    "expected a whole number, not None": lambda k: k.when(None).__enter__(),
    "expected a whole number, not 2.0": lambda k: next(k.loop(4 / 2)),
    # Tensors.
    "index 4 is out of bounds for axis 0 of hbm, of length 4": lambda k: k.hbm[4],
    "index -7 is out of bounds for axis 1 of hbm, of length 6": lambda k: k.hbm[0, -7],
    "too many indices for <hbm (4, 6) fp32 in HBM>": lambda k: k.hbm[0, 0, 0],
    "an index is a whole number or a slice, not [1]": lambda k: k.hbm[[1]],
    "cannot take steps of -1 along axis 0": lambda k: k.hbm[::-1],
    "cannot be iterated over": lambda k: list(k.hbm),
    "reshape hbm from (4, 6) to (5, 5)": lambda k: k.hbm.reshape(5, 5),
    "reshape hbm from (4, 6) to (-4, -6)": lambda k: k.hbm.reshape(-4, -6),
    "from (4, 3) to (12): it has gaps": lambda k: k.hbm[:, :3].reshape(12),
    "(1, 0) is not an order of 2 axes that keeps the last": lambda k: k.hbm.permute(1, 0),
    "an axis cannot be a value that is known only": lambda k: k.hbm.permute(k.n, 1),
    "lie along the last axis, which stays last": lambda k: k.device.buffer(64, mxfp8)[:, None],
    "reshape mx from (64) to ()": lambda k: k.device.buffer(64, mxfp8, "mx").reshape(),
    "'bf16' is not one of the formats": lambda k: k.ring.next(dtype="bf16"),
    "belongs to the device": lambda k: k.hbm.at(cluster=0),
    "belongs to the cluster": lambda k: k.staged.at(tile=0),
    "there is no cluster 2": lambda k: k.staged.at(cluster=2),
    "a block of 20 B does not fit the 16 B slots of ring": lambda k: k.ring.next((5,)),
    "a length is -1": lambda k: k.ring.next((-1,)),
    # Engines.
    "shape (4, 6), where (3, 6) is needed": lambda k: k.tile.dma.copy(k.staged[1:], k.held),
    "an operand is a tensor, not ndarray": lambda k: k.tile.dma.copy(np.ones(3), k.held),
    "held belongs to another kernel": lambda k: k.tile.dma.copy(k.staged, Bench().held),
    "reach held in another unit": lambda k: k.tile.dma.copy(k.held.at(cluster=0), k.held),
    "and tile SRAM, but hbm is in HBM": lambda k: k.tile.dma.copy(k.hbm, k.held),
    "reaches tile SRAM, but hbm is in HBM": lambda k: k.tile.vector.run(abs, k.hbm, k.held),
    "moves to or from that tile's SRAM": lambda k: k.tile.dma.copy(k.staged, k.staged),
    "tile's DMA has a reshaper": lambda k: k.cluster.dma.copy(k.ids, k.staged[0, :2]),
    "1 to 4 axes, not 5": lambda k: k.tile.dma.copy(*[k.held[None, None, None]] * 2),
    "no such queue as a tile's DMA 3": lambda k: k.tile.dma[3].sync(),
    "a DMA engine cannot be a value that is known only": lambda k: k.tile.dma[k.n],
    "a channel cannot be a value that is known only": lambda k: k.device.network[k.n],
    "there is no option 'waits'": lambda k: k.tile.dma.sync(waits=k.pair),
    "one axis of int32 indices": lambda k: k.gather(k.hbm, k.hbm[0], k.staged),
    "tensors of two axes": lambda k: k.multiply(k.half[0], k.half, k.held),
    "MX blocks, but held is fp32": lambda k: k.multiply(k.held, k.half, k.held),
    "`right` has shape (5, 6), where (6, 6)": lambda k: k.multiply(k.half, k.half[1:], k.half),
    "`out` has shape (4, 6), where (6, 6)": lambda k: k.multiply(k.half, k.half, k.held),
    "no chip 1 among the kernel's 1": lambda k: k.device.network.send(k.hbm, 1),
    "hbm is not a control buffer": lambda k: k.load(k.hbm[0, 0], 0, 1),
    "the element has shape (2), where (1)": lambda k: k.load(k.ids, 0, 1),
    "differs from tile to tile": lambda k: k.cluster.dma.copy(k.hbm[k.tile.index], k.staged[0]),
    "differs from cluster to cluster": lambda k: k.device.network.send(k.staged, 0),
    "has been built or run": lambda k: (k.build(), k.tile.dma.sync()),
    "at least two axes": lambda k: k.tile.dma.copy(k.held[0], k.held[1], transpose=True),
    "`transpose` cannot be a value": lambda k: k.tile.dma.copy(k.staged, k.held, transpose=k.n),
    "`transposed` cannot be a value": lambda k: k.multiply(k.half, k.half, k.half, transposed=k.n),
    "or 'stochastic', not 'up'": lambda k: k.tile.dma.copy(k.staged, k.held, rounding="up"),
    "True, False or None, not -1": lambda k: k.tile.dma.copy(k.staged, k.held, saturate=-1),
    "go from 0 to 3, not 4": lambda k: k.tile.dma.copy(k.staged, k.held, priority=4),
    "a multicast's target is in cluster SRAM": lambda k: k.device.dma.multicast(k.hbm, k.hbm),
    "only the device's DMA reaches": lambda k: k.cluster.dma.copy(k.hosted(), k.staged),
    "by one of host, region and stack": lambda k: k.hosted(stack=0),
    "only the device's buffers are placed": lambda k: k.tile.buffer(1, fp32, region=0),
    "no HBM stack 4 among 4": lambda k: k.device.buffer(1, fp32, stack=4, region=None, host=None),
    "a number or 'split', not 'near'": lambda k: k.device.buffer(1, fp32, region="near"),
    "an image of 3 axes and filters of 4": lambda k: k.tile.tensor.convolve(*[k.half] * 3),
    "`filters` has shape (1, 1, 6, 6), where (6, 1, 6, 6)": lambda k: k.convolve(),
    "are at least 1, not 0": lambda k: k.convolve(stride=(1, 0)),
    "one for rows and one for columns": lambda k: k.convolve(dilation=(1, 1, 1)),
    # References and watches.
    "only a whole output can be compared": lambda k: k.expect(k.hbm, np.ones((4, 6))),
    "numbers of shape (2,), not (3,)": lambda k: k.expect(k.output("y", 2, fp32), [1, 2, 3]),
    "a number from 0, not -1": lambda k: k.expect(k.output("y", 1, fp32), [1], atol=-1),
    "right after an instruction that writes": lambda k: k.watch(k.held),
    "only a tensor of this kernel can be watched": lambda k: k.watch(Bench().held),
    "`most` is at least 1, not 0": lambda k: k.watch(k.held, most=0),
    "say whose held with at()": lambda k: (k.cluster.dma.copy(k.hbm, k.staged), k.watch(k.held)),
    # Semaphores.
    "there is no semaphore 2 of 2": lambda k: k.pair[2],
    "there is no tile 3": lambda k: k.pair.at(tile=3),
    "a wait for 1 cannot subtract 2": lambda k: k.pair.reach(1, take=2),
    "a signal cannot add -1": lambda k: k.pair.give(-1),
    "a wait is a semaphore, or its take() or": lambda k: k.tile.dma.sync(wait=k.pair.give()),
    "a signal is a semaphore, or its give()": lambda k: k.tile.dma.sync(signal=k.pair.take()),
    "semaphore belongs to another kernel": lambda k: k.tile.dma.sync(signal=Bench().pair),
    # Vector programs.
    "False or None, not r": lambda k: k.tile.vector.run(abs, k.held, k.held, saturate=k.n),
    "gives 2 results for 1 outputs": lambda k: k.tile.vector.run(lambda: (1, 2), [], k.held),
    "result 0 has shape (4, 6), where (6)": lambda k: k.tile.vector.run(abs, k.held, k.held[0]),
    "an operand of `add` has shape (4, 2)": lambda k: k.vector(lambda x: x + x.columns(0, 2)),
    "on numbers, not on <held": lambda k: k.vector(lambda x: x + k.held),
    "cannot branch on a vector value": lambda k: k.vector(lambda x: max(x, 0)),
    "of shape (4, 6) has no axis 2": lambda k: k.vector(lambda x: x.sum(2)),
    "4 to 7 are not within a fixed width of 6": lambda k: k.vector(lambda x: x.columns(4, 7)),
    "a column cannot be a value that": lambda k: k.vector(lambda x: x.columns(0, k.n)),
    "the rest of a joined value has shape (1)": lambda k: k.vector(lambda x: x.join(x.sum(0))),
    "only values are joined, not 0": lambda k: k.vector(lambda x: x.join(0)),
    # Found only as the kernel runs.
    "tile 0): index 5 is out of bounds": lambda k: k.tile.dma.copy(k.held[k.n], k.held[0]),
    "tile 2): index 4 is out": lambda k: k.tile.dma.copy(k.held[k.tile.index * 2], k.held[0]),
    "axis 0 of held starts at -1": lambda k: k.tile.vector.run(lambda: 0, [], k.held[k.n - 6 :]),
    "shape (6), where (5) is needed": lambda k: k.tile.dma.copy(k.staged[0, : k.n], k.held[0]),
    "0): a block of 20 B": lambda k: k.tile.vector.run(lambda: 0, [], k.ring.next((k.n,))),
    "there is no semaphore 5 of 2": lambda k: k.tile.dma.sync(signal=k.pair[k.n]),
    "no chip 5 among": lambda k: k.device.network.receive(k.hbm, k.n),
    "by zero while working out": lambda k: k.tile.dma.sync(signal=k.pair.give(9 // (k.n - 5))),
    "row 4, but the table has rows 0 to 3": lambda k: k.gather(k.hbm, k.ids, k.staged[:2]),
    "holds 4, outside the declared 0 to 3": lambda k: k.load(k.ids[1], 0, 3),
}


def message_of(mistake: Callable[[Bench], object]) -> str:
    try:
        mistake(kernel := Bench())
    except ProgramError as error:
        finding = error.finding
    else:
        finding = fatal_finding(kernel, {"n": 5}, checks=False)
    assert finding.message.startswith(f"{finding.file}:{finding.line}")
    return re.sub(r"\S*/(?=test_)", "", finding.message)


@pytest.mark.parametrize("expected", MISTAKES)
def test_a_mistake_in_one_line(expected: str) -> None:
    message = message_of(MISTAKES[expected])
    assert expected in message
    assert re.match(rf"test_errors.py:{MISTAKES[expected].__code__.co_firstlineno}\b", message)


def break_out(k: Bench) -> None:
    for _ in k.loop(3):  # this loop was left early
        break


def break_out_of_an_inner_loop(k: Bench) -> None:
    for _ in k.loop(3):
        for _ in k.loop(3):  # this loop was left early
            break


def keep_an_index(k: Bench) -> None:
    rows = [k.held[row] for row in k.loop(3)]
    k.tile.dma.copy(k.staged[0], rows[0])  # a value from a loop or condition that has ended


def keep_a_block(k: Bench) -> None:
    with k.when(k.n > 0):
        block = k.ring.next()
    k.tile.dma.copy(block, block)  # block of ring was taken in a loop that has ended


def outrun_a_ring(k: Bench) -> None:
    first, _, third = k.ring.next(), k.ring.next(), k.ring.next()
    k.tile.dma.copy(first, third)  # given out again by now. Make the ring deeper than 2


def outrun_a_ring_in_a_loop(k: Bench) -> None:
    first = k.ring.next()
    for _ in k.loop(k.n):  # given out again by now. Make the ring deeper than 9
        k.tile.dma.copy(first, k.ring.next())


def hand_on_unevenly(k: Bench) -> None:
    for _ in k.loop(k.tile.index):  # staged is shared between tiles, so they must all hand it on
        k.tile.dma.copy(k.staged, k.held)
        k.tile.dma.copy(k.held, k.staged)


def take_unevenly(k: Bench) -> None:
    ring = k.device.ring((4, 6), fp32, "shared")
    with k.when(k.cluster.index == 0):
        k.cluster.dma.copy(k.staged, ring.next())  # shared is shared between clusters


def steer_a_cluster_from_its_tiles(k: Bench) -> None:
    with k.when(k.tile.index == 0):
        k.cluster.dma.sync()  # a cluster's DMA 0 cannot depend on a value, loop or condition


@pytest.mark.parametrize(
    "mistake",
    [
        break_out,
        break_out_of_an_inner_loop,
        keep_an_index,
        keep_a_block,
        outrun_a_ring,
        outrun_a_ring_in_a_loop,
        hand_on_unevenly,
        take_unevenly,
        steer_a_cluster_from_its_tiles,
    ],
)
def test_a_mistake_is_reported_at_the_line_that_quotes_it(mistake: Callable[..., None]) -> None:
    lines, first = inspect.getsourcelines(mistake)
    ((number, line),) = [each for each in enumerate(lines, first) if "#" in each[1]]
    message = message_of(mistake)
    assert message.startswith(f"test_errors.py:{number}: ")
    assert line.partition("#")[2].strip() in message


@pytest.mark.parametrize("mistake", [outrun_a_ring, hand_on_unevenly])
def test_a_refused_kernel_stays_refused(mistake: Callable[[Bench], None]) -> None:
    mistake(kernel := Bench())
    for _ in range(2):
        with pytest.raises(ProgramError):
            kernel.build()

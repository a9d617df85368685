"""One chip is emulated for all that are alike, and only for those."""

import numpy as np
import pytest

import maiaray
from maiaray.emulator.runtime import partition
from maiaray.emulator.runtime.backends import InProcess
from maiaray.emulator.runtime.messages import Setup
from maiaray.emulator.runtime.pod import Pod
from maiaray.lang import Kernel, bf16, int32
from tests.helpers.skipping import skipped, timed
from tests.helpers.small_setups import SMALL_CHIP

SYSTEM = maiaray.load_system("maia200", SMALL_CHIP)


def exchange(chips, rows_of=lambda kernel: 32, peer_of=lambda kernel, way: kernel.rank + way):
    """A multiply on either side of a message. It has no loop, so all that is skipped is shared."""
    kernel = Kernel(SYSTEM, chips=chips)
    mine, theirs = (kernel.device.buffer((32, 32), bf16) for _ in range(2))
    staged, held = kernel.cluster.buffer((32, 32), bf16), kernel.tile.buffer((32, 32), bf16)
    product, rows = kernel.tile.buffer((32, 32), bf16), rows_of(kernel)
    for source in (mine, theirs):
        kernel.cluster.dma.copy(source[:rows], staged[:rows])
        kernel.tile.dma.copy(staged, held)
        kernel.tile.tensor.multiply(held, held, product)
        if source is mine:
            kernel.device.network.receive(theirs, peer_of(kernel, -1) % kernel.chips)
            kernel.device.network.send(mine, peer_of(kernel, 1) % kernel.chips)
    return kernel


def emulated_chips(command, chips):
    whole = command(out="whole", fast_forward=False).instructions
    return chips * (whole - skipped(command)) / whole


def by_table(kernel):
    table = kernel.input(
        "rows", np.array([[32], [8], [32], [8]]), int32, per_chip=True, control=True
    )
    return kernel.load(table[0], 0, 32)


@pytest.mark.parametrize(
    ("chips", "options", "emulated"),
    [
        ([0, 1, 2, 3], {}, 1),
        ([2, 0, 3, 1], {}, 1),
        ([0, 1, 2, 3], {"rows_of": lambda kernel: 32 - 8 * (kernel.rank == 3)}, 2),
        ([0, 1, 2, 3], {"rows_of": by_table}, 2),
        ([0, 1, 2, 3], {"peer_of": lambda kernel, way: kernel.rank ^ 1}, 1),
        # The first of each tray receives through a switch, and the second sends through one.
        ([0, 1, 4, 5], {}, 2),
        ([0, 1, 4], {}, 3),
    ],
)
def test_one_chip_is_emulated_for_each_set_that_is_alike(chips, options, emulated):
    assert emulated_chips(timed(exchange(chips, **options)), len(chips)) == pytest.approx(emulated)


def test_a_slow_chip_is_emulated_by_itself():
    command = timed(exchange([0, 1, 2, 3]), faults="slow-chip=2:0.5")
    assert 2 <= emulated_chips(command, 4) <= 4


def test_a_launch_whose_rows_cannot_be_held_back_starts_again(monkeypatch):
    monkeypatch.setattr(partition, "_MOST_HELD_WORDS", 0)
    assert skipped(timed(exchange([0, 1, 2, 3]))) == 0


def test_a_deadlock_names_every_chip():
    kernel = exchange([0, 1, 2, 3])
    kernel.tile.vector.sync(wait=kernel.tile.semaphore("never"))
    assert skipped(timed(kernel)) == 0
    assert timed(kernel)().findings[0].kind == "deadlock"


def test_launches_after_a_shared_one_count_on_from_it():
    programs = [exchange([0, 1, 2, 3]).build()] * 4

    def twice(fast_forward):
        setup = Setup(SYSTEM, (0,) * 4, False, "summary", fast_forward=fast_forward)
        pod = Pod(InProcess(setup), None, setup.plan())
        for _ in range(2):
            pod.launch(programs, {})
        return pod.executed_instructions, (pod.now_ps, pod.digest, pod.instructions, pod.usages)

    (fewer, shared), (whole, plain) = twice(True), twice(False)
    assert shared == plain
    assert fewer == whole * 5 // 8

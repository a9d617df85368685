"""A copy from a read-only buffer may only point to it, which nothing may be able to tell."""

import numpy as np
import pytest

from maiaray.emulator.runtime.backends import Where, open_backend
from maiaray.emulator.runtime.messages import HostWrite, Setup
from maiaray.emulator.runtime.pod import Pod
from maiaray.lang import int32
from tests.helpers.round_chip import round_kernel, store_tile
from tests.helpers.run_results import run_clean

LENGTH = 256


def random_windows(random, longest):
    count = int(random.integers(1, longest + 1))
    for _ in range(2):
        step = int(random.choice([1, 1, 1, 2]))
        start = int(random.integers(LENGTH - (count - 1) * step))
        yield slice(start, start + (count - 1) * step + 1, step)


@pytest.mark.parametrize("seed", range(40))
def test_overlapping_copies_and_sums_give_what_numpy_gives(seed):
    random, kernel = np.random.default_rng(seed), round_kernel()
    values = random.integers(1000, size=(2, LENGTH))
    weights = kernel.input("weights", values[0], int32), values[0]
    written = kernel.input("written", values[1], int32), values[1].copy()
    staged, held = (
        (unit.buffer(LENGTH, int32), values[0].copy()) for unit in (kernel.cluster, kernel.tile)
    )
    kernel.cluster.dma.copy(weights[0], staged[0])
    kernel.tile.dma.copy(staged[0], held[0])
    moves = [
        *[(kernel.cluster, weights, staged), (kernel.tile, staged, held)] * 3,
        *[(kernel.cluster, written, staged), (kernel.cluster, staged, written)],
        *[(kernel.tile, held, staged), None],
    ]
    for _ in range(120):
        taken, put = random_windows(random, 100 if seed % 2 else 3)
        if move := moves[random.integers(len(moves))]:
            unit, source, target = move
            unit.dma.copy(source[0][taken], target[0][put])
            target[1][put] = source[1][taken]
        else:
            kernel.tile.vector.run(lambda x: x + 1, held[0][put], held[0][put])
            held[1][put] += 1
    results = {"written": written, "staged": staged}
    for name, (tensor, _) in results.items():
        mover = kernel.device if name == "written" else kernel.cluster
        mover.dma.copy(tensor, kernel.output(f"final {name}", LENGTH, int32))
    store_tile(kernel, held[0])
    outputs = run_clean(kernel, detail="summary").outputs
    assert outputs["out"].tolist() == held[1].tolist()
    for name, (_, expected) in results.items():
        assert outputs[f"final {name}"].tolist() == expected.tolist()


@pytest.mark.parametrize("read", ["staged", "out"])
def test_the_host_changing_a_source_between_launches_leaves_its_copy(read):
    kernel = round_kernel()
    source, out = (kernel.device.buffer(LENGTH, int32, name) for name in ("source", "out"))
    staged, loads = kernel.cluster.buffer(LENGTH, int32, "staged"), kernel.parameter("loads", 0, 1)
    with kernel.when(loads == 1):
        kernel.cluster.dma.copy(source, staged)
    kernel.cluster.dma.copy(staged, out)
    program, first = kernel.build(), np.arange(LENGTH, dtype=np.int32)
    setup = Setup(kernel.system, (0,), True, "summary", 0)
    with open_backend(setup, Where()) as backend:
        pod = Pod(backend, None, setup.plan())
        for loading, given in ((1, first), (0, -first)):
            loader = lambda _, given=given: [HostWrite("source", 0, given)]  # noqa: E731
            outcome = pod.launch([program], {"loads": loading}, [loader], [read])
            assert outcome.contents[0, read] == first.tobytes()

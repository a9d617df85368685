"""A few rows times BF16 weights take a way of their own, with the same values."""

import numpy as np
import pytest

import maiaray
from maiaray.lang import Kernel, bf16, fp32
from tests.helpers.run_results import run_clean
from tests.helpers.small_setups import SMALL_CHIP


@pytest.mark.parametrize("rows", [1, 2, 3])
@pytest.mark.parametrize("depth", [1, 2, 31, 32, 70, 96])
def test_any_depth_matches_numpy(rows, depth):
    rng = np.random.default_rng(depth)
    # Small integers, so that every order of summing is exact.
    left, right = (rng.integers(-9, 10, (n, depth + 3)) for n in (rows, 5))
    kernel = Kernel(maiaray.load_system("maia200", SMALL_CHIP))
    cluster, tile, held = kernel.cluster, kernel.tile, []
    with kernel.when(cluster.index == 0):
        for name, values in (("left", left), ("right", right)):
            staged = cluster.buffer(values.shape, bf16)
            held.append(tile.buffer(values.shape, bf16))
            cluster.dma.copy(kernel.input(name, values, bf16), staged)
            tile.dma.copy(staged, held[-1])
        product, staged = (unit.buffer((rows, 5), fp32) for unit in (tile, cluster))
        tile.tensor.multiply(*(each[:, 1 : depth + 1] for each in held), product, transposed=True)
        with kernel.when(tile.index == 0):
            tile.dma.copy(product, staged)
        cluster.dma.copy(staged, kernel.output("out", (rows, 5), fp32))
    expected = left[:, 1 : depth + 1] @ right[:, 1 : depth + 1].T
    assert run_clean(kernel).outputs["out"].tolist() == expected.tolist()

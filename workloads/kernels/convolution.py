"""A 3 x 3 convolution and a ReLU. Each cluster takes an image, and each tile a band of its rows.

    image rows    0  1  2  3  4  5  6  7  8 ...
    tile 0     0 [=  =  =  =] .                    = rows that it makes
    tile 1                 . [=  =  =  =] .        . rows that it also reads

Past the image's edges the tensor unit reads zeros, so nothing is padded in memory.
"""

import numpy as np

from maiaray import System
from maiaray.lang import Int, Kernel, bf16, ceil_div, fp32, maximum

IMAGES, CHANNELS, FILTERS = 8, 32, 64


def part(index: Int, length: int) -> slice:
    return slice(index * length, (index + 1) * length)


def reference(images: np.ndarray, filters: np.ndarray) -> np.ndarray:
    padded = np.pad(images, [(0, 0), (1, 1), (1, 1), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), axis=(1, 2))
    return np.einsum("nyxcij,fijc->nyxf", windows, filters, optimize=True).clip(min=0)


def build(system: str | System, height: int = 56, width: int = 56) -> Kernel:
    kernel = Kernel(system, name="convolution")
    cluster, tile = kernel.cluster, kernel.tile
    random = np.random.default_rng(0)
    image_values = random.integers(-8, 8, (IMAGES, height, width, CHANNELS)).astype(np.float32)
    filter_values = random.integers(-8, 8, (FILTERS, 3, 3, CHANNELS)).astype(np.float32)
    images = kernel.input("images", image_values, bf16)
    filters = kernel.input("filters", filter_values, bf16)
    maps = kernel.output("maps", (IMAGES, height, width, FILTERS), fp32)
    kernel.expect(maps, reference(image_values, filter_values), rtol=0, atol=0)

    staged_filters = cluster.buffer(filters.shape, bf16)
    held_filters = tile.buffer(filters.shape, bf16)
    cluster.dma.copy(filters, staged_filters)
    tile.dma.copy(staged_filters, held_filters)

    band = ceil_div(height, tile.count)
    made = part(tile.index, band)
    read = slice(maximum(made.start - 1, 0), made.stop + 1)
    staging, holding = (
        cluster.ring(images[0].shape, bf16),
        tile.ring((band + 2, width, CHANNELS), bf16),
    )
    leaving, summing = cluster.ring(maps[0].shape, fp32), tile.ring((band, width, FILTERS), fp32)

    for turn in kernel.loop(ceil_div(IMAGES - cluster.index, cluster.count)):
        image = turn * cluster.count + cluster.index
        staged, results = staging.next(), leaving.next()
        held, sums = holding.next(staged[read].shape), summing.next(results[made].shape)

        cluster.dma[0].copy(images[image], staged)
        tile.dma[0].copy(staged[read], held)
        tile.tensor.convolve(held, held_filters, sums, padding=(tile.index == 0, 1))
        tile.vector.run(lambda x: x.maximum(0), sums, sums)
        tile.dma[1].copy(sums, results[made])
        cluster.dma[1].copy(results, maps[image])
    return kernel

"""Structured sparsity: which elements of a group are kept, and where they go back to."""

import numpy as np

from maiaray.numerics.rounding import Array, as_floats

GROUP_ELEMENTS = 16
MASK_BYTES = GROUP_ELEMENTS // 8
KEPT_CHOICES = (8, 4)


def compress(groups: Array, kept: int) -> tuple[Array, Array]:
    """Each row's mask and its largest magnitudes, in their order. The earliest wins a tie."""
    if groups.dtype.kind in "iu":
        # Read as unsigned, the magnitude of the most negative integer is right too.
        ranks = ~np.abs(groups).view(f"u{groups.itemsize}")
    else:
        # NaN ranks with infinity, so that pruning does not hide it.
        magnitudes = np.abs(as_floats(groups))
        ranks = -np.where(np.isnan(magnitudes), np.inf, magnitudes)
    chosen = np.zeros(groups.shape, np.bool_)
    np.put_along_axis(chosen, np.argsort(ranks, axis=1, kind="stable")[:, :kept], True, axis=1)
    masks = np.packbits(chosen, bitorder="little").reshape(-1, MASK_BYTES)
    return masks, groups[chosen].reshape(-1, kept)


def expand(masks: Array, elements: Array) -> Array:
    """Dense rows. Memory may hold any mask: set bits beyond the kept elements read as zero."""
    rows, kept = elements.shape
    chosen = np.unpackbits(masks, axis=1, bitorder="little")
    slots = np.minimum(chosen.cumsum(axis=1, dtype=np.uint8) * chosen, kept + 1)
    framed = np.zeros((rows, kept + 2), elements.dtype)
    framed[:, 1:-1] = elements
    return np.take_along_axis(framed, slots, axis=1)

"""Bounds on operands, which rule out most pairs before any exact question is asked."""

import numpy as np

from maiaray.emulator.checks.history import Integers
from maiaray.emulator.isa.program import MAX_AXES
from maiaray.emulator.trace.words import Columns

RANGES = 3


def bounding_boxes(operands: Columns) -> Integers:
    """For each operand, three ranges that hold its bytes: as they are, and modulo two pitches.

    The columns of a matrix all span nearly the whole of it, but differ modulo the row's length.
    Any pitch is correct; a buffer's commonest outer and inner ones tell most operands apart.
    """
    counts = np.stack([operands[f"count{axis}"] for axis in range(MAX_AXES)])
    strides = np.stack([operands[f"stride{axis}"] for axis in range(MAX_AXES)]) * (counts > 1)
    offset, item, reach = operands["offset_bytes"], operands["item_bytes"], (counts - 1) * strides
    gaps = np.stack(
        [each * (each > item * np.where(strides < each, counts, 1).prod(0)) for each in strides]
    )
    outer = gaps.max(0)
    bounds = [offset, offset + item + reach.sum(0)]
    for own in (outer, np.where(gaps > 0, gaps, outer).min(0)):
        pitch = _commonest(operands["buffer"], own)
        low = offset % pitch
        high = low + item + (reach * (strides % pitch != 0)).sum(0)
        bounds += [low * (high <= pitch), np.minimum(high, pitch)]
    return np.stack(bounds, axis=1)


def _commonest(buffer: Integers, pitch: Integers) -> Integers:
    chosen = np.ones(buffer.max(initial=0) + 1, np.int64)
    buffers, pitches = buffer[pitch > 0], pitch[pitch > 0]
    for each in np.unique(buffers):
        values, counts = np.unique(pitches[buffers == each], return_counts=True)
        chosen[each] = values[counts.argmax()]
    return chosen[buffer]

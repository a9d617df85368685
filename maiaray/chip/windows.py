"""Strided windows on a buffer's bytes, and the copy that a reader gets if it is overwritten."""

from typing import Any

import numpy as np

from maiaray.numerics.formats import Array

_ndarray = np.ndarray


class Content:
    """One unit's buffer."""

    def __init__(self, stored: Array) -> None:
        self.stored = stored
        self.readers: list[Window] = []


class Window:
    """Made with `__new__` and `place`, which is much quicker than a constructor when compiled."""

    def place(self, content: Content, dtype: Any, offset_bytes: int) -> None:
        self.content = content
        self.dtype = dtype
        self.first_byte = offset_bytes
        self.last_byte = offset_bytes
        """Where its last item begins."""
        self.length = 0
        """Of the last axis, in elements."""
        self.empty = False
        self.axes = 0
        self.shape = [0, 0, 0, 0]
        self.strides = [0, 0, 0, 0]
        self.snapshot: Array | None = None

    def add_axis(self, length: int, stride_bytes: int) -> None:
        if self.axes == 4:
            raise IndexError("a window has at most four axes")
        self.shape[self.axes] = length
        self.strides[self.axes] = stride_bytes
        self.axes += 1
        self.last_byte += (length - 1) * stride_bytes
        self.empty |= length == 0

    def array(self) -> Array:
        if self.snapshot is not None:
            return self.snapshot
        shape = [self.shape[axis] for axis in range(self.axes)]
        if self.empty:
            return np.empty(shape, self.dtype)
        strides = [self.strides[axis] for axis in range(self.axes)]
        return _ndarray(shape, self.dtype, self.content.stored, self.first_byte, strides)

    def begin_reading(self) -> None:
        self.content.readers.append(self)

    def end_reading(self) -> None:
        self.content.readers.remove(self)

    def prepare_writing(self) -> None:
        for reader in self.content.readers:
            if (
                reader.snapshot is None
                and reader.first_byte < self.last_byte + self.dtype.itemsize
                and self.first_byte < reader.last_byte + reader.dtype.itemsize
            ):
                reader.snapshot = reader.array().copy()

    def copy_from(self, source: "Window") -> None:
        self.array()[...] = source.array()

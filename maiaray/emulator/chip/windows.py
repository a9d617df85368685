"""Strided windows on a buffer's bytes, and the copy that a reader gets if it is overwritten."""

from typing import Any

import cython
import numpy as np
from cython.cimports.libc.string import memcpy
from cython.cimports.maiaray.numerics.widen import dot_bf16, widen_bf16_row

from maiaray.emulator.chip.buffer_bytes import Alias, BufferBytes
from maiaray.numerics.formats import Array

_ndarray, _empty = np.ndarray, np.empty
_FLOAT32, _UINT32 = np.dtype(np.float32), np.dtype(np.uint32)


class DataWindow:
    """Made with `__new__` and `place`, which is much quicker than a constructor when compiled."""

    def place(self, content: BufferBytes, dtype: Any, item_bytes: int, offset_bytes: int) -> None:
        self.item_bytes = item_bytes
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

    def resolve(self) -> None:
        """Before a read: look at where the bytes really are."""
        alias = self.content.alias_over(self.first_byte, self.last_byte + self.item_bytes)
        if alias is None:
            self.materialise()
        else:
            self._follow(alias)

    def materialise(self) -> None:
        if not self.empty:
            self.content.materialise(self.first_byte, self.last_byte + self.item_bytes)

    def begin_reading(self) -> None:
        self.resolve()
        self.content.readers.append(self)

    def end_reading(self) -> None:
        readers, at = self.content.readers, 0
        while readers[at] is not self:
            at += 1
        del readers[at]

    def prepare_writing(self) -> None:
        for reader in self.content.readers:
            if (
                reader.snapshot is None
                and reader.first_byte < self.last_byte + self.item_bytes
                and self.first_byte < reader.last_byte + reader.item_bytes
            ):
                reader.snapshot = reader.array().copy()

    def copy_from(self, source: "DataWindow") -> None:
        alike = self.axes == source.axes and self.item_bytes == source.item_bytes
        for axis in range(self.axes):
            alike &= self.shape[axis] == source.shape[axis]
        plain = (
            alike and self.content is not source.content and self.is_plain() and source.is_plain()
        )
        one_run = plain and self._is_one_run() and source._is_one_run()
        if one_run and source.content.read_only and self.content.may_alias:
            stop, shift = self.last_byte + self.item_bytes, source.first_byte - self.first_byte
            alias = Alias(self.first_byte, stop, source.content, shift)
            self.content.add_alias(alias)
            self._follow(alias)
            return
        self.materialise()
        if plain:
            rows, size_bytes = self._rows(), self.shape[self.axes - 1] * self.item_bytes
            if one_run:
                rows, size_bytes = 1, rows * size_bytes
            for row in range(rows):
                memcpy(self._row(row), source._row(row), size_bytes)
        else:
            self.array()[...] = source.array()

    def is_plain(self) -> bool:
        """Whether its rows are runs of bytes within its buffer, so that they need no array.

        Making one takes longer than most moves.
        """
        if self.empty or self.snapshot is not None or self.axes == 0:
            return False
        for axis in range(self.axes):
            if self.strides[axis] < 0:
                return False
        return (
            self.strides[self.axes - 1] == self.item_bytes
            and self.first_byte >= 0
            and self.last_byte + self.item_bytes <= len(self.content.raw)
        )

    def widened(self) -> Array:
        """A plain BF16 window, as FP32."""
        wide: Array = _empty([self.shape[axis] for axis in range(self.axes)], _FLOAT32)
        target: Any = _ndarray(wide.size, _UINT32, wide)
        length = self.shape[self.axes - 1]
        rows = self._rows()
        if self._is_one_run():
            rows, length = 1, rows * length
        for row in range(rows):
            widen_bf16_row(self._row(row), cython.address(target[row * length]), length)
        return wide

    def projected(self, vectors: Any) -> Array:
        """`vectors @ self.T`, for a plain BF16 matrix of even width, which is not widened first."""
        pairs, count, rows = self.shape[1] // 2, len(vectors), self.shape[0]
        split: Any = _empty(2 * pairs, _FLOAT32)
        result: Array = _empty((count, rows), _FLOAT32)
        target: Any = result
        for vector in range(count):
            for at in range(pairs):
                split[at], split[pairs + at] = vectors[vector, 2 * at], vectors[vector, 2 * at + 1]
            for row in range(rows):
                target[vector, row] = dot_bf16(self._row(row), cython.address(split[0]), pairs)
        return result

    def _follow(self, alias: Alias) -> None:
        self.content = alias.source
        self.first_byte += alias.shift
        self.last_byte += alias.shift

    def _is_one_run(self) -> bool:
        run_bytes = self.item_bytes
        for axis in range(self.axes - 1, -1, -1):
            if self.shape[axis] > 1 and self.strides[axis] != run_bytes:
                return False
            run_bytes *= self.shape[axis]
        return True

    def _rows(self) -> int:
        rows = 1
        for axis in range(self.axes - 1):
            rows *= self.shape[axis]
        return rows

    def _row(self, row: int) -> Any:
        at = self.first_byte
        if self.axes == 2:
            return cython.address(self.content.raw[at + row * self.strides[0]])
        for axis in range(self.axes - 2, -1, -1):
            at += row % self.shape[axis] * self.strides[axis]
            row //= self.shape[axis]
        return cython.address(self.content.raw[at])

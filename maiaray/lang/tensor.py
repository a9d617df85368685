"""Tensors: typed, strided windows on a buffer. Slicing one moves nothing."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import EllipsisType

from maiaray.isa.expr import Expr, Int, ceil_div, high, low, maximum, minimum, product, same
from maiaray.isa.program import Level, Operand, Requirement
from maiaray.isa.vector import Shape
from maiaray.lang.draft import Draft, refuse, require, require_within, whole
from maiaray.lang.places import other_unit
from maiaray.lang.statements import Block
from maiaray.numerics.formats import Format

Index = Int | slice | EllipsisType | None


def as_shape(shape: Int | Sequence[Int]) -> Shape:
    return tuple(map(whole, shape if isinstance(shape, Sequence) else [shape]))


def packed_strides(shape: Shape, dtype: Format) -> tuple[Int, Shape]:
    """The size of a tensor without gaps, and its strides."""
    strides: list[Int] = []
    size: Int = dtype.group_bytes
    for axis, length in enumerate(reversed(shape)):
        strides.insert(0, size)
        size = size * (length if axis else ceil_div(length, dtype.group))
    return size, tuple(strides)


def require_shape(actual: Shape, expected: Shape, what: str) -> tuple[Requirement, ...]:
    message = f"{what} has shape {_blanks(actual)}, where {_blanks(expected)} is needed."
    alike = len(actual) == len(expected) and product(
        a == b for a, b in zip(actual, expected, strict=True)
    )
    return require(alike, message, *actual, *expected)


def _blanks(shape: Shape) -> str:
    return f"({', '.join(['{}'] * len(shape))})"


@dataclass(frozen=True, eq=False, repr=False)
class Tensor:
    """Index it like a NumPy array. Slices stop at the end of their axis, and may be empty."""

    shape: Shape
    dtype: Format
    _draft: Draft
    _block: Block
    _unit: Int
    _scope: Level
    _offset_bytes: Int
    _strides_bytes: Shape
    _requirements: tuple[Requirement, ...] = ()
    _manual: bool = False

    @property
    def name(self) -> str:
        return self._block.storage.name

    @property
    def size(self) -> Int:
        return product(self.shape)

    @property
    def size_bytes(self) -> Int:
        return packed_strides(self.shape, self.dtype)[0]

    @property
    def in_hbm(self) -> bool:
        buffer = self._draft.buffers[self._block.storage.number]
        return buffer.memory_name == Level.DEVICE.memory_name

    def __repr__(self) -> str:
        memory = self._draft.buffers[self._block.storage.number].memory_name
        return f"<{self.name} {self.shape} {self.dtype} in {memory}>"

    def __iter__(self) -> None:
        refuse("a tensor cannot be iterated over. Index it in a kernel.loop().")

    def __getitem__(self, key: Index | tuple[Index, ...]) -> "Tensor":
        offset, requirements = self._offset_bytes, self._requirements
        shape: list[Int] = []
        strides: list[Int] = []
        axis = 0
        for index in self._spelled_out(key if isinstance(key, tuple) else (key,)):
            if index is None:
                shape.append(1)
                strides.append(self.dtype.group_bytes)
                continue
            length, stride = self.shape[axis], self._strides_bytes[axis]
            group = self.dtype.group if axis == len(self.shape) - 1 else 1
            given = index.start if isinstance(index, slice) else index
            start = self._position(given, length, 0)
            where = f"axis {axis} of {self._quoted_name}"
            if isinstance(index, slice):
                step = 1 if index.step is None else whole(index.step)
                if not isinstance(given, Expr):
                    start = maximum(start, 0)
                if low(step) < 1 or (group > 1 and high(step) > 1):
                    refuse(f"cannot take steps of {step} along {where}.")
                stop = self._position(index.stop, length, length)
                shape.append(ceil_div(maximum(minimum(stop - start, length - start), 0), step))
                strides.append(stride * step)
                requirements += require_within(
                    start >= 0, f"a slice of {where} starts at {{}}.", start
                )
            else:
                message = f"index {{}} is out of bounds for {where}, of length {{}}."
                requirements += require_within(
                    (start >= 0) * (start < length), message, whole(given), length
                )
            if group > 1:
                aligned = isinstance(index, slice) and start % group == 0
                message = f"{self.dtype} is sliced in whole groups of {group}, not from {{}}."
                requirements += require(aligned, message, start)
                # A shorter last group would share its bytes with the elements after it.
                end = start + shape[-1]
                message = f"{self.dtype} is sliced in whole groups of {group}, not up to {{}}."
                requirements += require(maximum(end % group == 0, end >= length), message, end)
            offset = offset + start // group * stride
            axis += 1
        return replace(
            self,
            shape=tuple(shape) or (1,),
            _offset_bytes=offset,
            _strides_bytes=tuple(strides) or (self.dtype.group_bytes,),
            _requirements=requirements,
        )

    def reshape(self, *shape: Int) -> "Tensor":
        """The same elements in another shape. The axes that change must have no gaps."""
        new = as_shape(shape)
        possible = product(length >= 0 for length in new) if new else 0
        kept = 0
        while kept < min(len(new), len(self.shape)) - 1 and same(new[kept], self.shape[kept]):
            kept += 1
        size, strides = packed_strides(self.shape[kept:], self.dtype)
        gaps = zip(self.shape[kept:], self._strides_bytes[kept:], strides, strict=True)
        packed = product(maximum(length <= 1, actual == ideal) for length, actual, ideal in gaps)
        new_size, new_strides = packed_strides(new[kept:], self.dtype)
        message = f"cannot reshape {self._quoted_name} from {_blanks(self.shape)} to {_blanks(new)}"
        if self.dtype.group > 1:
            regrouped = (self.shape[-1] % self.dtype.group == 0) * (new[-1] % self.dtype.group == 0)
            possible = possible * maximum(regrouped, new[-1] == self.shape[-1])
        return replace(
            self,
            shape=new,
            _strides_bytes=self._strides_bytes[:kept] + new_strides,
            _requirements=self._requirements
            + require(possible * (size == new_size), f"{message}.", *self.shape, *new)
            + require(packed, f"{message}: it has gaps.", *self.shape, *new),
        )

    def permute(self, *axes: int) -> "Tensor":
        """The same elements with the axes in another order. The last stays last."""
        if sorted(axes) != list(range(len(self.shape))) or axes[-1] != len(axes) - 1:
            refuse(f"{axes} is not an order of {len(self.shape)} axes that keeps the last.")
        return replace(
            self,
            shape=tuple(self.shape[axis] for axis in axes),
            _strides_bytes=tuple(self._strides_bytes[axis] for axis in axes),
        )

    def at(self, *, cluster: Int | None = None, tile: Int | None = None) -> "Tensor":
        """The same window in another cluster's or tile's SRAM."""
        level = self._block.storage.level
        unit, scope, within = other_unit(self._draft.system.chip, level, cluster, tile)
        return replace(self, _unit=unit, _scope=scope, _requirements=self._requirements + within)

    def manual(self) -> "Tensor":
        """The same window, with no waits inferred for the instructions that use it."""
        return replace(self, _manual=True)

    def _in_every_cluster(self, what: str) -> list["Tensor"]:
        if self._block.storage.level != Level.CLUSTER or self._scope != Level.CLUSTER:
            refuse(f"a {what}'s target is in cluster SRAM, and names no one cluster.")
        return [self.at(cluster=each) for each in range(self._draft.system.chip.clusters)]

    def _operand(self) -> Operand:
        return Operand(
            self._block.storage.number,
            self._unit,
            self._offset_bytes,
            self.dtype,
            self.shape,
            self._strides_bytes,
        )

    @property
    def _quoted_name(self) -> str:
        """Safe inside a requirement's message."""
        return self.name.replace("{", "{{").replace("}", "}}")

    def _spelled_out(self, key: tuple[Index, ...]) -> list[Index]:
        missing = len(self.shape) - sum(index is not None and index is not ... for index in key)
        ellipses = [position for position, index in enumerate(key) if index is ...]
        if missing < 0 or len(ellipses) > 1:
            refuse(f"too many indices for {self!r}.")
        at = ellipses[0] if ellipses else len(key)
        return [*key[:at], *[slice(None)] * missing, *key[at + 1 :]]

    @staticmethod
    def _position(index: object, length: Int, default: Int) -> Int:
        if index is None:
            return default
        if not isinstance(index, Expr) and not hasattr(index, "__index__"):
            refuse(f"an index is a whole number or a slice, not {index!r}.")
        position = whole(index)
        return position if isinstance(position, Expr) or position >= 0 else length + position

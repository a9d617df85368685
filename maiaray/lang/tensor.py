# cython: wraparound=True
"""Tensors: typed, strided windows on a buffer. Slicing one moves nothing."""

from collections.abc import Sequence
from types import EllipsisType

from maiaray.emulator.isa.expr import (
    Expr,
    Int,
    ceil_div,
    high,
    low,
    maximum,
    minimum,
    product,
    same,
)
from maiaray.emulator.isa.levels import Level
from maiaray.emulator.isa.program import Operand, Requirement
from maiaray.emulator.isa.vector import Shape
from maiaray.lang.argument_checks import (
    fixed,
    refuse,
    require,
    require_format,
    require_within,
    whole,
)
from maiaray.lang.draft import Draft
from maiaray.lang.other_units import other_unit
from maiaray.lang.statements import SlotBlock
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
    alike: Int = len(actual) == len(expected)
    for a, b in zip(actual, expected, strict=False):
        if not same(a, b):
            alike = alike * (a == b)
    if same(alike, 1):
        return ()
    message = f"{what} has shape {blanks(actual)}, where {blanks(expected)} is needed."
    return require(alike, message, *actual, *expected)


def blanks(shape: Shape) -> str:
    """For a requirement's message."""
    return f"({', '.join(['{}'] * len(shape))})"


class Tensor:
    """Index it like a NumPy array. Slices stop at the end of their axis, and may be empty."""

    def __init__(
        self,
        shape: Shape,
        dtype: Format,
        draft: Draft,
        block: SlotBlock,
        unit: Int,
        scope: Level,
        offset_bytes: Int,
        strides_bytes: Shape,
        requirements: tuple[Requirement, ...],
    ) -> None:
        self.shape, self.dtype = shape, dtype
        self._draft, self._block = draft, block
        self._unit, self._scope = unit, scope
        self._offset_bytes, self._strides_bytes = offset_bytes, strides_bytes
        self._requirements = requirements
        self._manual = False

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
        offset = self._offset_bytes
        requirements: tuple[Requirement, ...] = ()
        shape: list[Int] = []
        strides: list[Int] = []
        axis = 0
        for index in self._spelled_out(key if isinstance(key, tuple) else (key,)):
            if index is None:
                if axis == len(self.shape) and self.dtype.group > 1 and high(shape[-1]) > 1:
                    refuse(f"the groups of {self.dtype} lie along the last axis, which stays last.")
                shape.append(1)
                strides.append(self.dtype.group_bytes)
                continue
            length, stride = self.shape[axis], self._strides_bytes[axis]
            if _is_everything(index) and low(length) >= 0:
                shape.append(length)
                strides.append(stride)
                axis += 1
                continue
            group = self.dtype.group if axis == len(self.shape) - 1 else 1
            given = index.start if isinstance(index, slice) else index
            start = _position(given, length, 0)
            where = f"axis {axis} of {self._quoted_name}"
            if isinstance(index, slice):
                step = 1 if index.step is None else whole(index.step)
                if not isinstance(given, Expr):
                    start = maximum(start, 0)
                if low(step) < 1 or (group > 1 and high(step) > 1):
                    refuse(f"cannot take steps of {step} along {where}.")
                stop = _position(index.stop, length, length)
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
        view = self._requiring(requirements)
        view.shape, view._offset_bytes = tuple(shape) or (1,), offset
        view._strides_bytes = tuple(strides) or (self.dtype.group_bytes,)
        return view

    def reshape(self, *shape: Int) -> "Tensor":
        """The same elements in another shape. The axes that change must have no gaps."""
        new = as_shape(shape)
        possible = product(length >= 0 for length in new) if new else 0
        kept = 0
        while kept < min(len(new), len(self.shape)) - 1 and same(new[kept], self.shape[kept]):
            if same(new[kept], 0):
                break  # The axes after it need not hold equally many.
            kept += 1
        size, strides = packed_strides(self.shape[kept:], self.dtype)
        gaps = zip(self.shape[kept:], self._strides_bytes[kept:], strides, strict=True)
        packed = product(maximum(length <= 1, actual == ideal) for length, actual, ideal in gaps)
        new_size, new_strides = packed_strides(new[kept:], self.dtype)
        message = f"cannot reshape {self._quoted_name} from {blanks(self.shape)} to {blanks(new)}"
        if new and self.dtype.group > 1:
            regrouped = (self.shape[-1] % self.dtype.group == 0) * (new[-1] % self.dtype.group == 0)
            possible = possible * maximum(regrouped, new[-1] == self.shape[-1])
        view = self._requiring(
            require(possible * (size == new_size), f"{message}.", *self.shape, *new)
            + require(packed, f"{message}: it has gaps.", *self.shape, *new)
        )
        view.shape, view._strides_bytes = new, self._strides_bytes[:kept] + new_strides
        return view

    def permute(self, *axes: int) -> "Tensor":
        """The same elements with the axes in another order. The last stays last."""
        axes = tuple(fixed(axis, "an axis") for axis in axes)
        if sorted(axes) != list(range(len(self.shape))) or axes[-1] != len(axes) - 1:
            refuse(f"{axes} is not an order of {len(self.shape)} axes that keeps the last.")
        view = self._requiring(())
        view.shape = tuple(self.shape[axis] for axis in axes)
        view._strides_bytes = tuple(self._strides_bytes[axis] for axis in axes)
        return view

    def view(self, dtype: Format, length: int | None = None) -> "Tensor":
        """The bytes of the last axis as `length` elements of a format, or as many as fill them."""
        require_format(dtype)
        own = self.dtype
        size_bytes = ceil_div(fixed(self.shape[-1], "the last axis"), own.group) * own.group_bytes
        most = size_bytes // dtype.group_bytes * dtype.group
        length = most if length is None else fixed(length, "`length`")
        if not (0 <= length <= most and same(self._strides_bytes[-1], own.group_bytes)):
            refuse(f"the last axis of {self!r} has gaps, or cannot hold {length} of {dtype}.")
        view = self._requiring(())
        view.shape, view.dtype = (*self.shape[:-1], length), dtype
        view._strides_bytes = (*self._strides_bytes[:-1], dtype.group_bytes)
        return view

    def at(self, *, cluster: Int | None = None, tile: Int | None = None) -> "Tensor":
        """The same window in another cluster's or tile's SRAM."""
        level = self._block.storage.level
        unit, scope, within = other_unit(self._draft.system.chip, level, cluster, tile)
        view = self._requiring(within)
        view._unit, view._scope = unit, scope
        return view

    def manual(self) -> "Tensor":
        """The same window, with no waits inferred for the instructions that use it."""
        view = self._requiring(())
        view._manual = True
        return view

    def _requiring(self, requirements: tuple[Requirement, ...]) -> "Tensor":
        """A copy, for whose use these must hold too."""
        view = Tensor(
            self.shape,
            self.dtype,
            self._draft,
            self._block,
            self._unit,
            self._scope,
            self._offset_bytes,
            self._strides_bytes,
            self._requirements + requirements,
        )
        view._manual = self._manual
        return view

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
        missing = len(self.shape) - len(
            [each for each in key if each is not None and each is not ...]
        )
        ellipses = [position for position, index in enumerate(key) if index is ...]
        if missing < 0 or len(ellipses) > 1:
            refuse(f"too many indices for {self!r}.")
        at = ellipses[0] if ellipses else len(key)
        return [*key[:at], *[slice(None)] * missing, *key[at + 1 :]]


def _is_everything(index: Index) -> bool:
    return isinstance(index, slice) and index.start is index.stop is index.step is None


def _position(index: object, length: Int, otherwise: Int) -> Int:
    if index is None:
        return otherwise
    if isinstance(index, Expr):
        return index
    if not hasattr(index, "__index__"):
        refuse(f"an index is a whole number or a slice, not {index!r}.")
    position = fixed(index, "an index")
    return position if position >= 0 else length + position

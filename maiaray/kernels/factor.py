"""The right operand of a multiply, with its scales and bias, and its way into the tiles."""

from dataclasses import dataclass, replace
from typing import Any

from maiaray.kernels.workspace import Workspace
from maiaray.lang import Format, Int, Tensor, Value, bf16, ceil_div, fp32, high, minimum


@dataclass(frozen=True)
class Factor:
    tensor: Tensor
    held: Format
    """What the tensor unit reads it as."""
    transposed: bool = True
    """It has a row for each output, as checkpoints store weights."""
    bias: Tensor | None = None
    scales: Tensor | None = None
    """One for each block of `block` outputs by inputs, which fill the tensor exactly."""
    block: tuple[int, int] = (1, 1)
    pinned: Tensor | None = None
    """A copy in cluster SRAM, which is read instead where `is_pinned` holds."""
    is_pinned: Int = 0

    @property
    def width(self) -> Int:
        return self.tensor.shape[0 if self.transposed else 1]

    @property
    def turning(self) -> bool:
        """The tensor unit needs MX blocks to run along the summed axis."""
        return not self.transposed and is_scaled(self.held)

    @property
    def rescaled_depth(self) -> int:
        """Scales that change along the summed axis cannot wait for the sums."""
        return self.block[1] if self.scales and high(self.scales.shape[1]) > 1 else 0

    @property
    def column_bytes(self) -> int:
        scales = ceil_div(high(self.scales[:1].size_bytes), self.block[0]) if self.scales else 0
        return scales + fp32.group_bytes * (self.bias is not None)

    def within(self, inputs: slice) -> "Factor":
        """Its part that meets those columns of the left operand."""
        part = replace(
            self, tensor=self.tensor[:, inputs] if self.transposed else self.tensor[inputs]
        )
        if self.scales and self.rescaled_depth:
            part = replace(part, scales=self.scales[:, _in_blocks(inputs, self.block[1])])
        return part


class Columns:
    """What the tiles hold of a factor while they work out one block of sums each."""

    def __init__(
        self, space: Workspace, factor: Factor, ours: slice, mine: slice, target: Tensor
    ) -> None:
        """`ours` are the cluster's columns, `mine` the tile's among them, `target` the results."""
        self._space, self._factor, self._ours, self._mine = space, factor, ours, mine
        self._target = target
        extras = [(factor.bias, 1), (factor.scales, factor.block[0])]
        given = [(each, size) for each, size in extras if each is not None]
        held: list[Tensor] = []
        if given:
            staged = space.activations.stage(
                *(each[_in_blocks(ours, size)] for each, size in given)
            )
            pieces = [staged[n][_in_blocks(mine, size)] for n, (_, size) in enumerate(given)]
            # A slot of the operands' rings would cost them their double buffering.
            held = space.results.held.next_parts([(each.shape, each.dtype) for each in pieces])
            for piece, block in zip(pieces, held, strict=True):
                space.activations.tile_copy(piece, block)
        self._bias = held[:1] if factor.bias else []
        self._scales = held[-1:] if factor.scales else []

    def fetch(self, inner: slice, sums: Tensor) -> Tensor:
        """A tile's block for one step along the summed axis."""
        factor, stream = self._factor, self._space.weights
        wanted = self._part(factor.tensor, self._ours, inner, self._target)
        staged_rows = slice(wanted.shape[0] * (1 - factor.is_pinned))
        (staged,) = stream.stage(wanted[staged_rows])
        sources = [self._part(staged, self._mine, slice(None), sums)]
        if factor.pinned:
            resident = self._part(factor.pinned, self._ours, inner, self._target)
            resident = self._part(resident, self._mine, slice(None), sums)
            sources.append(resident[: resident.shape[0] * factor.is_pinned])
        shape = self._part(wanted, self._mine, slice(None), sums).shape
        held = stream.held.next(shape[:: -1 if factor.turning else 1], factor.held)
        for source in sources:
            target = held[: source.shape[0]] if factor.pinned else held
            stream.tile_copy(source, target, transpose=factor.turning)
        if factor.rescaled_depth:
            self._rescale(held, inner)
        return held

    def finish(self, sums: Tensor, activation: Any, bias_share: Int | None = None) -> None:
        """Scale the sums, add the bias and apply any activation."""
        scales, rows = self._scales, self._factor.block[0]

        def program(total: Value, *others: Value) -> Any:
            if scales:
                blocks = total.reshape(total.shape[0], others[0].shape[0], rows)
                total = (blocks * others[0].max()).reshape(*total.shape)
            if self._bias:
                total = total + (others[-1] if bias_share is None else others[-1] * bias_share)
            return activation(total) if activation else total

        if scales or self._bias or activation:
            self._space.kernel.tile.vector.run(program, [sums, *scales, *self._bias], sums)

    def _rescale(self, held: Tensor, inner: slice) -> None:
        """To the largest scale of each output, which then serves for its sums."""
        (rows, depth), (scales,) = self._factor.block, self._scales
        own = scales[:, _in_blocks(inner, depth)][:, : held.shape[1] // depth]

        def program(code: Value, scale: Value, every: Value) -> Value:
            down, across = scale.shape
            shares = (scale / every.max()).reshape(down, 1, across, 1)
            return (code.reshape(down, rows, across, depth) * shares).reshape(*code.shape)

        self._space.kernel.tile.vector.run(program, [held, own, scales], held, precision=bf16)

    def _part(self, tensor: Tensor, columns: slice, inner: slice, result: Tensor) -> Tensor:
        if self._factor.transposed:
            return if_used(tensor[columns, inner], result, 1)
        return if_used(tensor[inner, columns], result, 0)


def is_scaled(dtype: Format) -> bool:
    return dtype.name.startswith("mx")


def if_used(operand: Tensor, result: Tensor, summed_axis: int) -> Tensor:
    """Nothing of `operand`, for a unit whose part of the result is empty."""
    used = slice(operand.shape[summed_axis] * (minimum(*result.shape) > 0))
    return operand[:, used] if summed_axis else operand[used]


def _in_blocks(span: slice, size: int) -> slice:
    return slice(span.start // size, span.stop // size)

"""Matrix products."""

import math
from typing import Any

from maiaray.errors import ProgramError
from maiaray.kernels.batched import batched_multiply
from maiaray.kernels.broadcast import viewed
from maiaray.kernels.factor import is_scaled
from maiaray.kernels.multiply import Activation, multiply
from maiaray.lang import Format, Tensor, bf16, format_named, fp32
from maiaray.operators.context import Context, float_format, joint_shape, shape_of
from maiaray.operators.elementwise import require_elementwise

Compute = Format | tuple[Format, Format] | None


def matmul(
    context: Context,
    left: Tensor,
    right: Tensor,
    bias: Tensor | None = None,
    *,
    transposed: bool = False,
    activation: Activation | None = None,
    compute: Compute = None,
    dtype: Format | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`activation(left @ right + bias)`, batched as in NumPy.

    With `transposed`, the last two axes of `right` are swapped.
    """
    shapes = shape_of(left), shape_of(right)
    has_rows, has_columns = (len(shape) > 1 for shape in shapes)
    if not has_columns:
        right, transposed = right[None], True
    left = left if has_rows else left[None]
    *left_batch, height, depth = shape_of(left)
    *right_batch, right_depth, width = shape_of(right)
    if transposed:
        right_depth, width = width, right_depth
    if depth != right_depth or not depth:
        turned = "the transpose of " * (transposed and has_columns)
        raise ProgramError(f"cannot multiply {shapes[0]} by {turned}{shapes[1]}.")
    batch = joint_shape([tuple(left_batch), tuple(right_batch)])
    shape = (*batch, *[height] * has_rows, *[width] * has_columns)
    out = context.result(shape, float_format(left, right), dtype, out)
    if out.dtype.group > 1 and not has_columns:
        raise ProgramError(f"{out.dtype} is written in whole groups. Multiply, and then cast.")
    target = out if has_columns or not shape else out[..., None]
    target = target if has_rows else target[..., None, :]
    formats = compute_formats(compute, left, right)
    if compute is None and not transposed and is_scaled(formats[1]):
        # Its blocks run across the sum, and new ones along it would round a second time.
        formats = formats[0], bf16
    options: dict[str, Any] = {"transposed": transposed, "formats": formats}
    options |= finishing_options(context, bias, activation, width)
    if math.prod(right_batch) == 1:
        rows = math.prod(batch) * height
        tall, tall_target = viewed(left, rows, depth), viewed(target, rows, width)
        if tall is not None and tall_target is not None:
            multiply(context.space, tall, right[(0,) * len(right_batch)], tall_target, **options)
            return out
    batched_multiply(context.space, left, right, target, **options)
    return out


def linear(
    context: Context,
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    *,
    activation: Activation | None = None,
    compute: Compute = None,
    dtype: Format | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`activation(x @ weights.T + bias)`: the weights have a row for each output."""
    options: dict[str, Any] = {"activation": activation, "compute": compute, "dtype": dtype}
    return matmul(context, x, weights, bias, transposed=True, out=out, **options)


def compute_formats(compute: Compute, left: Tensor, right: Tensor) -> tuple[Format, Format]:
    """What the tensor unit is to read each operand as."""
    if compute is None:
        return readable(left.dtype), readable(right.dtype)
    pair = compute if isinstance(compute, tuple) else (compute, compute)
    if len(pair) != 2 or not all(isinstance(each, Format) and each.tensor_class for each in pair):
        raise ProgramError(
            f"`compute` is bf16, FP8, FP6, FP4 or their MX blocks, or a pair; not {compute!r}."
        )
    return pair


def readable(dtype: Format) -> Format:
    """Sparse formats are expanded, and what the tensor unit cannot read is rounded to BF16."""
    if dtype.is_sparse:
        dtype = format_named(dtype.name.rpartition("_")[0])
    return dtype if dtype.tensor_class else bf16


def finishing_options(
    context: Context, bias: Tensor | None, activation: Activation | None, outputs: int
) -> dict[str, Any]:
    if bias is not None and shape_of(bias) != (outputs,):
        raise ProgramError(f"the bias has shape {bias.shape}, not ({outputs},).")
    if bias is not None and bias.dtype.group > 1:
        bias = context.copied(bias, fp32)
    if activation is not None:
        if not callable(activation):
            raise ProgramError(f"an activation is a function of a value, not {activation!r}.")
        require_elementwise(activation)
    return {"bias": bias, "activation": activation}

"""The operators that run on the vector processors alone."""

from maiaray.kernels.rows import map_elements, map_rows
from maiaray.kernels.workspace import Workspace
from maiaray.lang import Int, Tensor, Value


def rms_norm(
    space: Workspace,
    terms: list[Tensor],
    gain: Tensor,
    epsilon: float,
    total: Tensor,
    normed: Tensor,
) -> None:
    """`total = sum(terms)`, the residual stream; `normed` is its RMSNorm."""
    width = gain.shape[0]

    def program(*values: Value) -> tuple[Value, Value]:
        *addends, weight = values
        summed = sum(addends[1:], addends[0])
        mean_square = (summed * summed).sum() / width
        return summed, summed * (mean_square + epsilon).rsqrt() * weight

    map_rows(space, program, terms, [total, normed], [gain])


def swiglu(space: Workspace, gate: Tensor, up: Tensor, out: Tensor) -> None:
    map_elements(space, lambda g, u: g * u / (1 + (-g).exp()), [gate, up], [out])


def rotate(
    space: Workspace,
    sources: list[Tensor],
    biases: list[Tensor],
    frequencies: Tensor,
    first_position: Int,
    advancing: bool,
    targets: list[Tensor],
) -> None:
    """Rotary embedding of the queries and keys in (queries, keys, values), after any biases.

    Each is (rows, heads, head_dim). Rows are successive positions if `advancing`, else all at one.
    Dimension i pairs with i + head_dim / 2.
    """
    half = frequencies.shape[0]
    assert isinstance(half, int)

    def program(row: Value, *values: Value) -> list[Value]:
        plain, frequency, offsets = values[:3], values[3], values[4:]
        if offsets:
            plain = tuple(value + offset for value, offset in zip(plain, offsets, strict=True))
        angle = frequency * (row + first_position if advancing else first_position)
        cos, sin = angle.cos(), angle.sin()

        def turned(value: Value) -> Value:
            low, high = value.columns(0, half), value.columns(half, 2 * half)
            return (low * cos - high * sin).join(high * cos + low * sin)

        return [turned(plain[0]), turned(plain[1]), plain[2]]

    map_rows(space, program, sources, targets, [frequencies, *biases], numbered=True)

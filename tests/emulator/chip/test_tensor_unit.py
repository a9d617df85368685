"""Multiplies and convolutions give NumPy's values, in the cycles that their blocks add up to."""

from itertools import product
from math import ceil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from maiaray.lang import bf16, format_named, fp16, fp32
from maiaray.numerics.formats import FORMATS
from tests.helpers.round_chip import TENSOR_STARTUP, load_tile, round_kernel, store_tile, timeline
from tests.helpers.run_results import run_clean

READABLE = [each for each in FORMATS.values() if each.tensor_class]
OUT_ERRORS = {fp32: 0, fp16: 2**-11, bf16: 2**-8}
formats, out_formats = st.sampled_from(READABLE), st.sampled_from(list(OUT_ERRORS))
sides = st.sampled_from([33, 1, 7, 9, 31, 65])
seeds = st.integers(0, 2**32 - 1)


def operands(seed, *described):
    random = np.random.default_rng(seed)
    return [
        dtype.rounded(random.normal(0, 2, shape)).astype(np.float64) for shape, dtype in described
    ]


def assert_stored(kernel, out, expected):
    store_tile(kernel, out)
    result = run_clean(kernel, detail="summary").outputs["out"]
    np.testing.assert_allclose(result, expected, rtol=OUT_ERRORS[out.dtype], atol=2e-4)


@pytest.mark.parametrize("left_format", READABLE, ids=str)
@settings(max_examples=5)
@given(formats, out_formats, sides, sides, sides, st.booleans(), st.booleans(), seeds)
def test_a_multiply(left_format, right_format, out_format, m, n, k, transposed, accumulate, seed):
    transposed |= right_format.name.startswith("mx")
    described = [
        ((m, k), left_format),
        ((n, k) if transposed else (k, n), right_format),
        ((m, n), out_format),
    ]
    left, right, old = values = operands(seed, *described)
    kernel = round_kernel()
    held = [load_tile(kernel, str(i), values[i], described[i][1]) for i in range(3)]
    kernel.tile.tensor.multiply(*held, transposed=transposed, accumulate=accumulate)
    assert_stored(kernel, held[2], left @ (right.T if transposed else right) + accumulate * old)


def pairs(least, most):
    return st.tuples(*[st.integers(least, most)] * 2)


@pytest.mark.parametrize("image_format", READABLE, ids=str)
@settings(max_examples=4)
@given(
    formats,
    out_formats,
    st.tuples(pairs(1, 7), pairs(1, 3), pairs(1, 7)),
    st.tuples(sides, sides),
    st.tuples(pairs(1, 3), pairs(1, 2), pairs(-1, 3)),
    st.booleans(),
    seeds,
)
def test_a_convolution(image_format, filter_format, out_format, areas, depths, steps, adds, seed):
    (size, taps, made), (channels, count), (stride, dilation, padding) = areas, depths, steps
    described = [
        ((*size, channels), image_format),
        ((count, *taps, channels), filter_format),
        ((*made, count), out_format),
    ]
    image, filters, old = values = operands(seed, *described)
    kernel = round_kernel()
    held = [load_tile(kernel, str(i), values[i], described[i][1]) for i in range(3)]
    kernel.tile.tensor.convolve(
        *held, stride=stride, dilation=dilation, padding=padding, accumulate=adds
    )
    expected = old * adds
    for pixel, tap in product(np.ndindex(made), np.ndindex(taps)):
        y, x = np.multiply(pixel, stride) + np.multiply(tap, dilation) - padding
        if 0 <= y < size[0] and 0 <= x < size[1]:
            expected[pixel] += filters[:, tap[0], tap[1]] @ image[y, x]
    assert_stored(kernel, held[2], expected)


def test_overflow_and_nan_pass_through_quietly():
    kernel = round_kernel()
    left = load_tile(kernel, "left", [[2.0**100, 0], [np.inf, 1], [256, 0]], bf16)
    right = load_tile(kernel, "right", [[2.0**100, 0, 256], [0, 0, 0]], bf16)
    out = kernel.tile.buffer((3, 3), fp16)
    kernel.tile.tensor.multiply(left, right, out)
    inf = np.inf
    assert_stored(kernel, out, [[inf, 0, inf], [inf, np.nan, inf], [inf, 0, inf]])


@pytest.mark.parametrize(
    ("left", "right", "depth"),
    [
        ("bf16", "bf16", 8),
        ("fp8", "fp8_e5m2", 32),
        ("mxfp6", "fp6", 32),
        ("fp4", "mxfp4", 64),
        ("fp8", "mxfp4", 32),
        ("fp4", "bf16", 8),
    ],
)
def test_the_wider_operand_sets_the_rate_and_padding_is_paid_for(left, right, depth):
    kernel = round_kernel()
    buffer, left, right = kernel.tile.buffer, format_named(left), format_named(right)
    rows, columns = buffer((33, 257), left), buffer((65, 257), right)
    kernel.tile.tensor.multiply(rows, columns, buffer((33, 65), fp32), transposed=True)
    image, filters = buffer((9, 9, 257), left), buffer((65, 3, 2, 257), right)
    kernel.tile.tensor.convolve(image, filters, buffer((5, 7, 65), fp32))
    multiply, convolution = timeline(kernel)
    assert multiply.took == TENSOR_STARTUP + 2 * 3 * ceil(257 / depth)
    assert convolution.took == TENSOR_STARTUP + 2 * 3 * ceil(257 / depth) * 6


@pytest.mark.parametrize(("dtype", "cycles"), [(bf16, 1), (fp32, 2)])
def test_a_shallow_multiply_waits_for_its_output_port(dtype, cycles):
    kernel = round_kernel()
    column = kernel.tile.buffer((320, 8), bf16)
    out = kernel.tile.buffer((320, 320), dtype)
    kernel.tile.tensor.multiply(column, column, out, transposed=True)
    assert timeline(kernel)[0].took == TENSOR_STARTUP + 100 * cycles

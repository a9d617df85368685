"""Every operator against NumPy, on seeded awkward shapes and on every chip.

A case draws one call. Its inputs are small whole numbers wherever that makes the result exact.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose

import maiaray
from maiaray.lang import (
    Format,
    Kernel,
    Tensor,
    bf16,
    fp4,
    fp6,
    fp8,
    fp8_e5m2,
    fp16,
    fp32,
    int8,
    int32,
    mxfp4,
    mxfp6,
    mxfp8,
    mxint8,
    sparse,
    uint32,
)
from maiaray.operators import Operators, gelu, gelu_tanh, relu, silu

CRAMPED = {"tile.sram_capacity": "48KiB", "cluster.sram_capacity": "512KiB"}
CHIPS: dict[str, tuple[str, dict[str, Any], float]] = {
    "maia100": ("maia100", {}, 1),
    "maia200": ("maia200", {}, 1),
    "maia300": ("maia300", {}, 0.25),
    # So little SRAM that small tensors take many blocks, and rings come round.
    "3 of 7": ("maia200", CRAMPED | {"chip.clusters": 3, "chip.tiles_per_cluster": 7}, 1),
    "1 of 2": (
        "maia200",
        CRAMPED | {"chip.clusters": 1, "chip.tiles_per_cluster": 2, "tile.dma_engines": 1},
        0.5,
    ),
}
LENGTHS = (1, 1, 2, 3, 5, 7, 13, 31, 32, 33, 65, 127, 129, 257, 1031, 4097, 20011)
PLAIN = (fp32, bf16, fp16, fp8)
GROUPED = (fp4, fp6, mxfp4, mxfp6, mxfp8, mxint8, sparse(bf16, 8), sparse(fp8, 4))
ANY = (*PLAIN, *PLAIN, fp8_e5m2, int8, *GROUPED)


@cache
def system_of(chip: str) -> maiaray.System:
    return maiaray.load_system(*CHIPS[chip][:2])


class Bench:
    def __init__(self, chip: str, seed: int = 0) -> None:
        self.kernel = Kernel(system_of(chip))
        self.ops = Operators(self.kernel, sram=CHIPS[chip][2])
        self.random = np.random.default_rng([seed, list(CHIPS).index(chip)])
        self._expected: list[tuple[np.ndarray, float]] = []
        self._inputs = 0

    def pick(self, *choices: Any) -> Any:
        return choices[self.random.integers(len(choices))]

    def shape(self, axes: int, most: int = 40_000) -> tuple[int, ...]:
        lengths: list[int] = []
        for _ in range(axes):
            lengths.append(self.pick(*(n for n in LENGTHS if n * math.prod(lengths) <= most)))
        return tuple(map(int, self.random.permutation(lengths)))

    def stretched(self, shape: Sequence[int], least_axes: int = 1) -> tuple[int, ...]:
        """A shape that broadcasts to `shape`."""
        kept = shape[self.random.integers(len(shape) - least_axes + 1) :]
        return tuple(self.pick(length, length, 1) for length in kept)

    def given(self, values: np.ndarray, dtype: Format) -> tuple[Tensor, np.ndarray]:
        """An input, at times with gaps between its rows, and the values that it holds."""
        # An MXINT8 block that holds -128 takes a larger scale when it is rounded again.
        values = dtype.rounded(dtype.rounded(values)).astype(np.float64)
        self._inputs += 1
        stored = values
        if values.ndim > 1 and self.pick(True, False, False):
            stored = np.concatenate([values, np.ones_like(values[..., :1, :])], -2)
        tensor = self.kernel.input(f"input {self._inputs}", stored, dtype)
        return tensor[tuple(map(slice, values.shape))], values

    def whole(self, shape: Sequence[int], dtype: Format) -> tuple[Tensor, np.ndarray]:
        return self.given(self.random.integers(-4, 5, shape), dtype)

    def normal(self, shape: Sequence[int], dtype: Format) -> tuple[Tensor, np.ndarray]:
        return self.given(self.random.normal(size=shape), dtype)

    def expect(self, result: Tensor, reference: np.ndarray, tolerance: float = 0) -> None:
        reference = np.atleast_1d(reference)
        assert result.shape == reference.shape
        wide = int32 if result.dtype.is_integer else fp32
        self.ops.copy(result, out=self.kernel.output(str(len(self._expected)), result.shape, wide))
        self._expected.append((reference, tolerance))

    def check(self, **arguments: int) -> maiaray.KernelRun:
        run = maiaray.run(self.kernel, arguments, detail="summary")
        assert run.findings == ()
        assert self._expected
        for number, (reference, tolerance) in enumerate(self._expected):
            assert_allclose(run.outputs[str(number)], reference, tolerance, tolerance)
        return run


CASES: dict[str, Callable[[Bench], None]] = {}


def case(write: Callable[[Bench], None]) -> Callable[[Bench], None]:
    CASES[write.__name__] = write
    return write


def finishing(b: Bench, product: np.ndarray) -> tuple[dict[str, Any], np.ndarray]:
    """A bias, an activation and a format for the result, or not."""
    options: dict[str, Any] = {"dtype": b.pick(fp32, fp32, bf16, fp8, mxfp8)}
    if b.pick(True, False):
        options["bias"], bias = b.whole(product.shape[-1:], b.pick(fp32, bf16, fp4))
        product = product + bias
    if b.pick(True, False):
        options["activation"], product = relu, np.maximum(product, 0)
    return options, options["dtype"].rounded(product)


def product(b: Bench, batches: Sequence[Sequence[int]], most: int) -> None:
    (rows, depth, columns), transposed = b.shape(3, most), b.pick(True, False)
    left, x = b.whole((*batches[0], rows, depth), b.pick(*ANY))
    sides = (columns, depth) if transposed else (depth, columns)
    right, w = b.whole((*batches[1], *sides), b.pick(*ANY))
    w = w if transposed else w.swapaxes(-1, -2)
    compute = b.pick(None, None, None, (bf16, mxfp4), (fp8, fp6), (mxfp8, bf16))
    if compute:
        x, w = compute[0].rounded(x), compute[1].rounded(w)
    options, expected = finishing(b, x @ w.swapaxes(-1, -2))
    b.expect(b.ops.matmul(left, right, transposed=transposed, compute=compute, **options), expected)


@case
def matmul(b: Bench) -> None:
    product(b, [(), ()], 300_000)


@case
def batched_matmul(b: Bench) -> None:
    batch = b.shape(b.pick(1, 2, 3), 15)
    product(b, [b.stretched(batch, 0), b.stretched(batch, 0)], 30_000)


@case
def vector_matmul(b: Bench) -> None:
    batch, rows, depth = b.shape(3)
    shapes = b.pick(
        [(depth,), (depth,)],
        [(rows, depth), (depth,)],
        [(depth,), (depth, rows)],
        [(batch, rows, depth), (depth,)],
        [(depth,), (batch, depth, rows)],
    )
    (left, x), (right, w) = (b.whole(shape, b.pick(*ANY)) for shape in shapes)
    b.expect(b.ops.matmul(left, right, dtype=fp32), x @ w)


@case
def broadcast_map(b: Bench) -> None:
    shape = b.shape(b.pick(1, 2, 3, 4, 6))
    tensors, (x, y, z) = zip(
        *(b.whole(b.stretched(shape), b.pick(*ANY)) for _ in range(3)), strict=True
    )
    dtype = b.pick(*ANY)
    fused, larger = b.ops.map(
        lambda x, y, z: (x * y + z, x.maximum(y) - z), *tensors, dtype=[dtype, fp32]
    )
    b.expect(fused, dtype.rounded(x * y + z))
    b.expect(larger, np.maximum(x, y) - z)


@case
def map_rows(b: Bench) -> None:
    *leading, width = *b.shape(b.pick(0, 1, 2, 4), 200), b.pick(1, 7, 33, 129)
    (rows, x), (gain, g) = (b.whole(each, b.pick(*ANY)) for each in ((*leading, width), (width,)))
    result = b.ops.map_rows(lambda x, g: (x * g).cumsum().join(x.max()), rows, gain, dtype=fp32)
    b.expect(result, np.concatenate([(x * g).cumsum(-1), x.max(-1, keepdims=True)], -1))


@case
def reduction(b: Bench) -> None:
    axes = b.pick(1, 2, 3, 5)
    tensor, x = b.whole(b.shape(axes), b.pick(*ANY))
    some = tuple(int(a) for a in b.random.permutation(axes)[: b.random.integers(1, axes + 1)])
    name, axis = b.pick("sum", "mean", "max", "min"), b.pick(None, some, some, some[0] - axes)
    keepdims = b.pick(True, False)
    result = getattr(b.ops, name)(tensor, axis, keepdims=keepdims, dtype=fp32)
    b.expect(result, getattr(x, name)(axis, keepdims=keepdims), 1e-6 * (name == "mean"))


@case
def top_k(b: Bench) -> None:
    tensor, x = b.given(b.random.normal(size=b.shape(b.pick(1, 2, 3))) * 9, b.pick(*ANY))
    k = min(b.pick(1, 2, 7, 33), x.shape[-1])
    order = np.argsort(-x, kind="stable")[..., :k]
    best, positions = b.ops.top_k(tensor, k)
    b.expect(best, np.take_along_axis(x, order, -1))
    b.expect(positions, order)
    b.expect(b.ops.argmax(tensor), x.argmax(-1))


def softmax_of(x: np.ndarray, axis: int = -1) -> np.ndarray:
    weights = np.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)


@case
def softmax(b: Bench) -> None:
    axes = b.pick(1, 2, 3, 5)
    tensor, x = b.normal(b.shape(axes), b.pick(*ANY))
    axis = int(b.random.integers(-axes, axes))
    expected = softmax_of(x, axis)
    # Scaled up, or the tolerance would hide every error in a long row.
    scaled = b.ops.map(lambda w: w * x.shape[axis], b.ops.softmax(tensor, axis, dtype=fp32))
    b.expect(scaled, expected * x.shape[axis], 1e-4)
    b.expect(b.ops.softmax(tensor, axis, log=True, dtype=fp32), np.log(expected), 1e-4)


@case
def norms(b: Bench) -> None:
    tensor, x = b.normal(b.shape(b.pick(1, 2, 3)), b.pick(*ANY))
    (gain, g), (bias, c) = (
        b.pick(b.normal(x.shape[-1:], b.pick(*ANY)), (None, neutral)) for neutral in (1, 0)
    )
    layer = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 0.01) * g + c
    b.expect(b.ops.layer_norm(tensor, gain, bias, epsilon=0.01, dtype=fp32), layer, 1e-4)
    rms = x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * g
    b.expect(b.ops.rms_norm(tensor, gain, dtype=fp32), rms, 1e-4)


@case
def cast(b: Bench) -> None:
    tensor, x = b.normal(b.shape(b.pick(1, 2, 3, 5)), b.pick(*ANY))
    dtype = b.pick(*ANY)
    b.expect(b.ops.cast(tensor, dtype), dtype.rounded(x))
    b.expect(b.ops.full(x.shape, 3, dtype=dtype), dtype.rounded(np.full(x.shape, 3)))


@case
def rearrange(b: Bench) -> None:
    axes = b.pick(2, 3, 4, 6)
    tensor, x = b.normal(b.shape(axes), b.pick(*ANY))
    order = [int(each) for each in b.random.permutation(axes)]
    b.expect(b.ops.permute(tensor, *order), x.transpose(order))
    b.expect(b.ops.transpose(tensor), x.swapaxes(-1, -2))
    b.expect(b.ops.reshape(tensor, -1, x.shape[0]), x.reshape(-1, x.shape[0]))


@case
def concat(b: Bench) -> None:
    shape, dtype = b.shape(b.pick(1, 2, 3), 2000), b.pick(*ANY)
    axis = int(b.random.integers(len(shape)))
    shapes = [(*shape[:axis], b.pick(1, 3, 32), *shape[axis + 1 :]) for _ in range(2)]
    tensors, arrays = zip(
        *(b.whole(each, b.pick(dtype, dtype, bf16)) for each in (shape, *shapes)), strict=True
    )
    b.expect(b.ops.concat(tensors, axis), np.concatenate(arrays, axis))


@case
def gather(b: Bench) -> None:
    table, x = b.normal(b.shape(b.pick(1, 2, 2, 3, 5), 1100), b.pick(*ANY))
    chosen = b.random.integers(min(len(x), 128), size=b.shape(b.pick(1, 2), 65))
    indices, _ = b.given(chosen, b.pick(int32, int8))
    b.expect(b.ops.gather(table, indices, dtype=b.pick(None, fp32)), x[chosen])


@case
def scatter(b: Bench) -> None:
    dtype = b.pick(*PLAIN, int8, fp4)
    table, x = b.whole(b.shape(b.pick(1, 2, 2, 3, 5), 1100), dtype)
    chosen = b.random.integers(min(len(x), 128), size=b.shape(b.pick(1, 2), 33))
    indices, _ = b.given(chosen, b.pick(int32, int8))
    rows, new = b.whole((*chosen.shape, *x.shape[1:]), b.pick(dtype, fp32))
    x[chosen] = new
    b.expect(b.ops.scatter(table, indices, rows), x)


def test_only_results_that_are_not_kept_are_used_again() -> None:
    ops = Operators(Kernel())
    kept, dropped = ops.empty((4, 4), fp32), ops.empty((4, 4), fp32)
    ops.free_all_but(kept[1:])
    first, second = (ops.empty((4, 4), fp32).name for _ in range(2))
    assert first == dropped.name
    assert second not in (kept.name, dropped.name)


def test_a_gather_does_not_slow_a_later_multiply_of_its_rows() -> None:
    def multiply_s(gathers: bool) -> float:
        kernel = Kernel()
        ops, table = Operators(kernel), kernel.device.buffer((8, 3584), bf16)
        x = ops.gather(table, kernel.input("row", [3], int32)) if gathers else ops.copy(table[3:4])
        ops.linear(x, kernel.device.buffer((18_944, 3584), bf16))
        return maiaray.run(kernel, values=False, checks=False).time_by_operation_s["linear"]

    assert multiply_s(True) == pytest.approx(multiply_s(False), rel=0.05)


def slides(b: Bench, dilations: Sequence[int]) -> tuple[tuple[int, ...], dict[str, Any]]:
    """A window and how it moves."""
    taps = b.pick(1, 2, 3, 3, 5), b.pick(1, 2, 3, 3)
    padding = tuple(b.pick(0, each // 2) for each in taps)
    stride, dilation = (b.pick(1, 1, 2, 3), b.pick(1, 1, 2)), (b.pick(*dilations),) * 2
    return taps, {"stride": stride, "padding": padding, "dilation": dilation}


def windows(x: np.ndarray, taps: Sequence[int], fill: float, **moves: Any) -> np.ndarray:
    """(batch, rows, columns, channels, the window's rows, its columns)."""
    pads = [(0, 0), *((each, each) for each in moves["padding"]), (0, 0)]
    (down, across), gap = moves["stride"], moves["dilation"][0]
    extents = [(each - 1) * gap + 1 for each in taps]
    every = sliding_window_view(np.pad(x, pads, constant_values=fill), extents, (1, 2))
    return every[:, ::down, ::across, :, ::gap, ::gap]


def images(b: Bench, channels: int) -> tuple[Tensor, np.ndarray]:
    return b.whole((b.pick(1, 3), b.pick(9, 11, 17), b.pick(5, 7, 33), channels), b.pick(*ANY))


@case
def convolution(b: Bench) -> None:
    groups, depth, each = b.pick(
        (1, 1, 1), (1, 3, 33), (1, 33, 7), (1, 65, 65), (3, 5, 2), (37, 1, 1), (2, 32, 32)
    )
    (taps, moves), (tensor, x) = slides(b, (1, 1, 2)), images(b, groups * depth)
    filters, w = b.whole((groups * each, *taps, depth), b.pick(*ANY))
    under = windows(x, taps, 0, **moves)
    under = under.reshape(*under.shape[:3], groups, depth, *taps)
    sums = np.einsum("nyxgcij,goijc->nyxgo", under, w.reshape(groups, each, *taps, depth))
    options, expected = finishing(b, sums.reshape(*sums.shape[:3], -1))
    b.expect(b.ops.conv2d(tensor, filters, groups=groups, **moves, **options), expected)


@case
def pooling(b: Bench) -> None:
    tensor, x = images(b, b.pick(1, 3, 33, 65))
    taps, moves = slides(b, (1, 2))
    largest = windows(x, taps, -np.inf, **moves).max((-1, -2))
    b.expect(b.ops.max_pool2d(tensor, taps, dtype=fp32, **moves), largest)
    (taps, moves), counted = slides(b, (1,)), b.pick(True, False)
    mean = np.nanmean(windows(x, taps, 0 if counted else np.nan, **moves), (-1, -2))
    del moves["dilation"]
    b.expect(b.ops.avg_pool2d(tensor, taps, count_padding=counted, dtype=fp32, **moves), mean, 1e-6)


def attention_of(q: np.ndarray, k: np.ndarray, v: np.ndarray, scale: float, mask: Any) -> Any:
    k, v = (each.repeat(q.shape[1] // k.shape[1], 1) for each in (k, v))
    return softmax_of(q @ k.swapaxes(-1, -2) * scale + mask) @ v


def attend(b: Bench, tokens: int, length: int) -> None:
    batch, kv_heads, group = b.pick(1, 2), b.pick(1, 3), b.pick(1, 3)
    width, stored = b.pick(1, 7, 33), b.pick(bf16, bf16, fp32, fp8, mxfp8, fp4)
    value_width = b.pick(width, width, width, 5)
    queries, q = b.whole((batch, kv_heads * group, tokens, width), b.pick(bf16, fp32, fp8))
    keys, k = b.whole((batch, kv_heads, length, width), stored)
    values, v = b.whole((batch, kv_heads, length, value_width), b.pick(stored, bf16))
    scale, kind = b.pick(None, 0.05), b.pick("plain", "causal", "causal", "mask")
    options: dict[str, Any] = {"scale": scale, "dtype": fp32}
    mask: Any = 0
    if kind == "causal" and length >= tokens:
        options["causal"] = True
        mask = np.where(np.tri(tokens, length, length - tokens), 0, -np.inf)
    elif kind == "mask":
        options["mask"], mask = b.normal(b.stretched((*q.shape[:3], length)), fp32)
    expected = attention_of(q, k, v, scale or width**-0.5, mask)
    # The weights go to the tensor unit as BF16, and the values reach 4.
    b.expect(b.ops.attention(queries, keys, values, **options), expected, 4 * 2**-8)


@case
def prefill(b: Bench) -> None:
    attend(b, b.pick(2, 7, 33, 67), b.pick(1, 7, 33, 67, 131))


@case
def decode(b: Bench) -> None:
    attend(b, 1, b.pick(1, 7, 129, 1283))


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("name", CASES)
def test_an_operator_agrees_with_numpy(name: str, chip: str) -> None:
    """Two calls share a kernel, so the second finds the rings and the scratch as they were left."""
    bench = Bench(chip)
    CASES[name](bench)
    CASES[name](bench)
    bench.check()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1, 7))
@pytest.mark.parametrize("name", CASES)
def test_an_operator_agrees_with_numpy_on_more_seeds(name: str, seed: int) -> None:
    for chip in CHIPS:
        bench = Bench(chip, seed)
        CASES[name](bench)
        bench.check()


def test_the_activations_follow_their_definitions() -> None:
    b = Bench("maia200")
    tensor, x = b.normal((3, 65), fp32)
    exact = x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2
    b.expect(b.ops.map(silu, tensor), x / (1 + np.exp(-x)), 1e-5)
    b.expect(b.ops.map(gelu, tensor), exact, 1e-5)
    b.expect(b.ops.map(gelu_tanh, tensor), exact, 1e-3)
    b.check()


def test_a_tall_product_with_one_column_fits_a_small_tile() -> None:
    b = Bench("3 of 7")
    (left, x), (right, w) = b.whole((53_261, 7), mxfp8), b.whole((7, 1), bf16)
    b.expect(b.ops.matmul(left, right, dtype=fp32), x @ w)
    b.check()


def test_out_may_be_an_operand() -> None:
    b = Bench("3 of 7")
    tensor, x = b.whole((131, 131), fp32)
    square = b.ops.copy(tensor)
    b.ops.matmul(square, square, out=square)
    b.ops.transpose(square, out=square)
    b.expect(square, (x @ x).T)
    b.check()


def test_a_freed_result_is_used_again() -> None:
    b = Bench("maia200")
    tensor, x = b.whole((5, 7), fp32)
    first = b.ops.map(lambda x: x + 1, tensor)
    second = b.ops.map(lambda x: x * 2, first)
    b.ops.free(first)
    third = b.ops.map(lambda x: x - 3, second)
    assert third.name == first.name
    b.expect(third, (x + 1) * 2 - 3)
    b.check()


@pytest.mark.parametrize("length", [3, 100, 257])
def test_attention_takes_a_run_time_number_of_keys(length: int) -> None:
    b = Bench("maia200")
    (queries, q), (keys, k), (values, v) = (
        b.whole((1, 2, tokens, 16), bf16) for tokens in (3, 257, 257)
    )
    used = slice(b.kernel.parameter("length", 3, 257))
    result = b.ops.attention(queries, keys[:, :, used], values[:, :, used], causal=True)
    mask = np.where(np.tri(3, length, length - 3), 0, -np.inf)
    b.expect(result, attention_of(q, k[:, :, :length], v[:, :, :length], 0.25, mask), 2**-5)
    b.check(length=length)


def test_operators_are_labelled_in_the_result() -> None:
    b = Bench("maia200")
    tensor, x = b.whole((5, 7), fp32)
    with b.ops.named("head"):
        total = b.ops.sum(tensor, 0)
    b.expect(total, x.sum(0))
    assert list(b.check().time_by_operation_s.keys() - {"launch", "copy"}) == ["head/sum"]


@pytest.mark.parametrize(
    ("write", "words"),
    [
        (lambda ops, x: ops.matmul(x, x), r"matmul: cannot multiply \(5, 7\) by \(5, 7\)"),
        (lambda ops, x: ops.map(lambda a: a.sum(), x), "`sum` is not elementwise"),
        (lambda ops, x: ops.map(lambda a, b: a + b, x, x[:2]), "do not broadcast"),
        (lambda ops, x: ops.softmax(x, 2), "has no axis 2"),
        (lambda ops, x: ops.copy(x, out=x[:2]), "but `out` has"),
        (lambda ops, x: ops.sum(np.ones(3)), "not ndarray"),
        (lambda ops, x: ops.gather(x, x), "indices are integers"),
        (lambda ops, x: ops.top_k(x, 8), "no top 8 of 7"),
    ],
)
def test_a_mistake_is_named_at_the_line_that_made_it(write: Any, words: str) -> None:
    b = Bench("maia200")
    with pytest.raises(maiaray.ProgramError, match=words) as caught:
        write(b.ops, b.kernel.input("x", np.ones((5, 7)), fp32))
    assert caught.value.finding.line == write.__code__.co_firstlineno


def test_integers_beyond_fp32_stay_exact_or_are_refused():
    kernel = Kernel(system_of("1 of 2"))
    ops, values = Operators(kernel), 2**30 + np.arange(1, 9).reshape(1, 2, 2, 2)
    x, wide = kernel.input("x", values, int32), kernel.output("wide", (1, 2, 2, 3), int32)
    ops.max_pool2d(x, 2, out=kernel.output("pooled", (1, 1, 1, 2), int32))
    ops.sum(x, out=kernel.output("total", 1, fp32))
    ops.full((1, 2, 2, 3), 0, out=wide)
    ops.scatter(x, kernel.input("rows", [0], int32), x, out=wide[..., :2])
    unsigned = ops.cast(x, uint32)
    for mix in (
        lambda: ops.map(lambda a, b: a + b, x, unsigned),
        lambda: ops.concat([x, unsigned]),
    ):
        with pytest.raises(maiaray.ProgramError, match="both uint32 and signed"):
            mix()
    outputs = maiaray.run(kernel).outputs
    assert (outputs["pooled"] == values.max((1, 2))).all()
    assert (outputs["wide"][..., :2] == values).all()
    assert_allclose(outputs["total"], values.sum(), rtol=1e-6)

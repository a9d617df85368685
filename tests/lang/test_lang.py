"""Slices, moves, multiplies and vector programs give what NumPy gives."""

import operator
import random
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from maiaray.lang import Format, Kernel, Tensor, bf16, fp16, fp32, int32
from tests.helpers.round_chip import busy, round_kernel, timeline
from tests.helpers.run_results import run_clean

COUNTING = np.arange(3 * 5 * 7).reshape(3, 5, 7)


def outputs(kernel: Kernel, **arguments: int) -> dict[str, np.ndarray]:
    return run_clean(kernel, arguments, detail="summary", checks=False).outputs


def into_tile(kernel: Kernel, values: Any, dtype: Format = fp32) -> Tensor:
    shape = np.shape(values)
    staged, held = kernel.cluster.buffer(shape, dtype), kernel.tile.buffer(shape, dtype)
    kernel.cluster.dma.copy(kernel.input(f"for {held.name}", values, dtype), staged)
    kernel.tile.dma.copy(staged, held)
    return held


def from_tile(kernel: Kernel, held: Tensor, dtype: Format | None = None, **arguments: int) -> Any:
    staged = kernel.cluster.buffer(held.shape, dtype or held.dtype)
    kernel.tile.dma.copy(held, staged)
    kernel.cluster.dma.copy(staged, kernel.output("out", held.shape, staged.dtype))
    return outputs(kernel, **arguments)["out"]


def random_key(rng: random.Random, shape: Sequence[int]) -> tuple[Any, ...]:
    def end(length: int) -> int | None:
        return rng.choice([None, None, rng.randint(-length - 3, length + 3)])

    key: list[Any] = [
        rng.randrange(-length, length)
        if length and rng.random() < 0.25
        else slice(end(length), end(length), rng.choice([None, 1, 2, 3]))
        for length in shape
    ]
    first = rng.randint(0, len(key))
    if rng.random() < 0.5:
        key[first : rng.randint(first, len(key))] = [...]
    else:
        del key[max(first, 1) :]
    if len(shape) < 4 and rng.random() < 0.3:
        key.insert(rng.randint(0, len(key)), None)
    return tuple(key)


@pytest.mark.parametrize("seed", range(6))
def test_slices_of_slices_read_and_write_what_numpy_does(seed: int) -> None:
    rng, kernel = random.Random(seed), round_kernel()
    source, expected = kernel.input("source", COUNTING, int32), {}
    for case in range(40):
        view, plain = source, COUNTING
        target = kernel.output(f"written {case}", COUNTING.shape, int32)
        for _ in range(2):
            key = random_key(rng, plain.shape)
            view, target, plain = view[key], target[key], np.atleast_1d(plain[key])
            assert view.shape == plain.shape, key
        kernel.cluster.dma.copy(view, kernel.output(f"read {case}", plain.shape, int32))
        kernel.cluster.dma.copy(view, target)
        expected[f"read {case}"] = plain
        expected[f"written {case}"] = COUNTING * np.isin(COUNTING, plain)
    for name, got in outputs(kernel).items():
        assert_array_equal(got, expected[name], name)


@pytest.mark.parametrize(("start", "stop"), [(0, 9), (1, 4), (2, 2), (4, 1), (5, 7), (9, 9)])
@pytest.mark.parametrize("last", [-9, -2, 1])
def test_run_time_slices_stop_at_the_end_of_their_axis(start: int, stop: int, last: int) -> None:
    kernel = round_kernel()
    a, b = kernel.parameter("start", 0, 9), kernel.parameter("stop", 0, 9)
    source, out = kernel.input("in", COUNTING, int32), kernel.output("out", (3, 5, 7), int32)
    kernel.cluster.dma.copy(source[a % 3, a:b:2][last:], out[0, a:b:2][last:])
    expected = np.zeros_like(COUNTING)
    expected[0, start:stop:2][last:] = COUNTING[start % 3, start:stop:2][last:]
    assert_array_equal(outputs(kernel, start=start, stop=stop)["out"], expected)


def test_a_negative_run_time_stop_does_not_count_from_the_end() -> None:
    kernel = round_kernel()
    part = slice(kernel.parameter("stop", -3, 3))
    kernel.cluster.dma.copy(
        kernel.input("in", [1] * 3, fp32)[part], kernel.output("o", 3, fp32)[part]
    )
    assert not outputs(kernel, stop=-1)["o"].any()


@pytest.mark.parametrize(
    "view",
    [
        lambda x, _: x.reshape(15, 7),
        lambda x, _: x.reshape(105)[4:100].reshape(2, 3, 4, 4),
        lambda x, _: x[:, 1:3].reshape(3, 14),
        lambda x, _: x[::2, :, 1:].reshape(2, 5, 2, 3),
        lambda x, _: x[1:2, 2:3, :4].reshape(2, 2),
        lambda x, permute: permute(x[:, 1:], 1, 0, 2)[::2],
    ],
)
def test_reshape_and_permute(view: Callable[..., Any]) -> None:
    kernel, expected = round_kernel(), view(COUNTING, np.ndarray.transpose)
    source = view(kernel.input("in", COUNTING, int32), Tensor.permute)
    kernel.cluster.dma.copy(source, kernel.output("out", expected.shape, int32))
    assert_array_equal(outputs(kernel)["out"], expected)


@pytest.mark.parametrize("length", [None, 5])
def test_a_view_reads_the_same_bytes_in_another_format(length):
    kernel, values = round_kernel(), np.linspace(-3, 9, 21, dtype=np.float32).reshape(3, 7)
    viewed = into_tile(kernel, values)[1:].view(int32, length)
    assert_array_equal(from_tile(kernel, viewed), values.view(np.int32)[1:, :length])


def test_a_tiles_dma_rounds_to_nearest_even() -> None:
    kernel = round_kernel()
    held = into_tile(kernel, [257, 259, 257.5, -259])
    assert from_tile(kernel, held, bf16).tolist() == [256, 260, 258, -260]


def test_moves_keep_all_the_bits_of_int32() -> None:
    kernel, values = round_kernel(), [2**31 - 1, -(2**31), 2**24 + 1]
    assert from_tile(kernel, into_tile(kernel, values, int32)).tolist() == values


def test_gather() -> None:
    kernel = round_kernel()
    table, dma = kernel.input("table", COUNTING, fp32), kernel.cluster.dma
    indices = kernel.input("indices", [2, 0, 2, 4], int32)
    dma.gather(table, indices[:3], kernel.output("plain", (3, 5, 7), fp32))
    dma.gather(table[:, 1], indices, kernel.output("filled", (4, 7), fp32), first_row=1, fill=True)
    got = outputs(kernel)
    assert_array_equal(got["plain"], COUNTING[[2, 0, 2]])
    assert_array_equal(got["filled"], COUNTING[1, 1] * np.array([[1], [0], [1], [0]]))


@pytest.mark.parametrize("dtype", [fp32, fp16, bf16])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_multiply_accumulates_when_told_to(dtype: Format, transposed: bool) -> None:
    kernel, rng = round_kernel(), np.random.default_rng(0)
    a, b = rng.integers(-4, 5, (3, 2, 5)), rng.integers(-4, 5, (3, 5, 7))
    left, right = (into_tile(kernel, x, bf16) for x in (a, b.mT if transposed else b))
    out = into_tile(kernel, np.full((2, 7), 99), dtype)
    for k in kernel.loop(3):
        kernel.tile.tensor.multiply(left[k], right[k], out, accumulate=k > 0, transposed=transposed)
    assert_array_equal(from_tile(kernel, out), (a @ b).sum(0))


def test_a_multiply_adds_in_fp32() -> None:
    kernel = round_kernel()
    left, ones = into_tile(kernel, [[4096, 1, 1, 1]], bf16), into_tile(kernel, [[1]] * 4, bf16)
    out = kernel.tile.buffer((1, 1), fp32)
    kernel.tile.tensor.multiply(left, ones, out)
    assert from_tile(kernel, out) == 4099


X = np.random.default_rng(1).integers(-6, 7, (3, 4, 5)) / 2 + 0.25
Y = np.array([[0.25], [1.75], [3.25], [0.75]])
BINARY = ["add", "sub", "mul", "truediv", "lt", "le", "gt", "ge", "eq", "ne"]
VECTOR_CASES: dict[str, tuple[Callable[..., Any], Any]] = {
    "neg": (lambda x, y: -x, -X),
    "abs": (lambda x, y: abs(x), abs(X)),
    "maximum": (lambda x, y: x.maximum(y), np.maximum(X, Y)),
    "minimum": (lambda x, y: x.minimum(0), np.minimum(X, 0)),
    "rsqrt": (lambda x, y: y.rsqrt(), Y**-0.5),
    "choose": (lambda x, y: (x > 0).choose(y, -1), np.where(X > 0, Y, -1)),
    "columns": (lambda x, y: x.columns(1, 3), X[..., 1:3]),
    "join": (lambda x, y: x.join(x.max(), -x), np.dstack([X, X.max(2), -X])),
    "NumPy scalar": (lambda x, y: np.float32(2) - x * np.int64(3), 2 - X * 3),
    "stretched store": (lambda x, y: y, np.broadcast_to(Y, X.shape)),
    "constant": (lambda x, y: 1.5, np.full((2, 2), 1.5)),
}
for name in ["sqrt", "exp", "log", "sin", "cos", "tanh"]:
    VECTOR_CASES[name] = (lambda x, y, f=name: getattr(y, f)(), getattr(np, name)(Y))
for name in BINARY:
    op = getattr(operator, name)
    VECTOR_CASES[name] = (op, op(X, Y))
    VECTOR_CASES[f"number {name}"] = (lambda x, y, op=op: op(0.75, x), op(0.75, X))
for axis in (0, 1, -1):
    VECTOR_CASES[f"positions {axis}"] = (
        lambda x, y, a=axis: x.positions(a),
        np.indices(X.shape)[axis],
    )
    for name in ["sum", "max", "min", "argmax"]:
        reduction = operator.methodcaller(name, axis)
        expected = getattr(X, name)(axis, keepdims=True)
        VECTOR_CASES[f"{name} {axis}"] = (lambda x, y, f=reduction: f(x), expected)


@pytest.mark.parametrize("case", VECTOR_CASES)
def test_a_vector_operation(case: str) -> None:
    kernel, (function, expected) = round_kernel(), VECTOR_CASES[case]
    out = kernel.tile.buffer(expected.shape, fp32)
    kernel.tile.vector.run(function, [into_tile(kernel, X, bf16), into_tile(kernel, Y, fp16)], out)
    assert_allclose(from_tile(kernel, out), expected, rtol=1e-5)


@pytest.mark.parametrize("name", BINARY)
def test_a_run_time_integer_is_a_number_in_a_vector_program(name: str) -> None:
    kernel, operation, values = round_kernel(), getattr(operator, name), np.array([1.0, 2, 4])
    n, out = kernel.parameter("n", 0, 9), kernel.tile.buffer((2, 3), fp32)
    held = into_tile(kernel, values)
    kernel.tile.vector.run(lambda x: (operation(n, x), operation(x, n)), held, [out[0], out[1]])
    assert_array_equal(from_tile(kernel, out, n=2), [operation(2, values), operation(values, 2)])


def test_a_vector_program_reads_all_inputs_before_it_stores() -> None:
    kernel = round_kernel()
    held = into_tile(kernel, [[1, 2], [3, 4]])
    kernel.tile.vector.run(lambda a, b: (b, a), [held[0], held[1]], [held[0], held[1]])
    assert from_tile(kernel, held).tolist() == [[3, 4], [1, 2]]


def test_a_vector_program_rounds_only_when_it_stores() -> None:
    kernel = round_kernel()
    held = into_tile(kernel, [1, 3], bf16)
    kernel.tile.vector.run(lambda x: (x + 4096 - 4096) / 7, held, held)
    assert_array_equal(from_tile(kernel, held), (np.array([1, 3]) / 7).astype(ml_dtypes.bfloat16))


def test_one_slot_holds_parts_of_different_formats() -> None:
    kernel = round_kernel()
    dma, ring = kernel.cluster.dma, kernel.cluster.ring(4, fp32)
    given = {"odd": ([1, 2, 3], bf16), "aligned": ([4, 5], int32)}
    parts = ring.next_parts([((len(values),), dtype) for values, dtype in given.values()])
    for part, (name, (values, dtype)) in zip(parts, given.items(), strict=True):
        dma.copy(kernel.input(f"{name} in", values, dtype), part)
    for part, name in zip(parts, given, strict=True):
        dma.copy(part, kernel.output(name, part.shape, part.dtype))
    assert [each.tolist() for each in outputs(kernel).values()] == [[1, 2, 3], [4, 5]]


@pytest.mark.parametrize(("depth", "period"), [(1, 2000), (2, 1000)])
def test_a_second_slot_hides_a_load_behind_the_work_on_the_first(depth: int, period: int) -> None:
    kernel = round_kernel({"tile.dma_bandwidth": "4 B/cycle", "vector.startup": "1000 cycles"})
    tile, source = kernel.tile, kernel.cluster.buffer(1000, fp32)
    ring = tile.ring(1000, fp32, depth=depth)
    for _ in kernel.loop(9):
        block = ring.next()
        tile.dma.copy(source, block)
        tile.vector.run(lambda x: -x, block, block)
    *_, before, last = timeline(kernel)
    assert last.end - before.end == pytest.approx(period, rel=0.03)


@pytest.mark.parametrize("condition", [0, 1, -2, False, True, np.False_, np.True_, np.int64(5)])
def test_when_takes_a_condition_that_is_already_known(condition: Any) -> None:
    kernel = round_kernel()
    busy(kernel, 100)
    with kernel.when(condition):
        busy(kernel, 100)
    assert len(timeline(kernel)) == 1 + bool(condition)


def test_operations_name_where_the_time_went() -> None:
    kernel = round_kernel()
    for turn in kernel.loop(2):
        with kernel.operation("long", turn):
            busy(kernel, 3000)
        with kernel.operation("short", turn):
            busy(kernel, 500)
    spent = run_clean(kernel, checks=False).time_by_operation_s
    assert (spent["long"], spent["short"]) == pytest.approx((6e-6, 1e-6), rel=0.01)


def test_chips_have_their_own_inputs_outputs_and_rank() -> None:
    kernel = Kernel(round_kernel().system, chips=3)
    own = kernel.input("own", COUNTING, int32, per_chip=True)
    kernel.cluster.dma.copy(own[kernel.rank], kernel.output("out", 7, int32))
    assert_array_equal(outputs(kernel)["out"], [COUNTING[chip, chip] for chip in range(3)])

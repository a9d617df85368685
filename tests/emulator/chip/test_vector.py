"""Vector programs compute what NumPy does, in the cycles that arithmetic predicts."""

import math
import operator
import random
import re

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import maiaray
from maiaray.lang import (
    Kernel,
    bf16,
    format_named,
    fp4,
    fp8,
    fp16,
    fp32,
    int8,
    int16,
    int32,
    mxfp4,
    uint8,
    uint32,
)
from tests.helpers.round_chip import VECTOR_STARTUP, round_kernel, timeline

FLOATS = {fp32: np.float32, bf16: ml_dtypes.bfloat16, fp16: np.float16}
INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32"]


def launch(function, arrays, shape, dtype=fp32, out=None, seed=0, **options):
    kernel = round_kernel()
    cluster, tile = kernel.cluster, kernel.tile
    held = []
    for number, array in enumerate(arrays):
        staged = cluster.buffer(np.shape(array), dtype)
        held.append(tile.buffer(np.shape(array), dtype))
        cluster.dma.copy(kernel.input(f"x{number}", array, dtype), staged)
        tile.dma.copy(staged, held[-1])
    result, staged = (unit.buffer(shape, out or dtype) for unit in (tile, cluster))
    tile.vector.run(function, held, result, **options)
    tile.dma.copy(result, staged)
    cluster.dma.copy(staged, kernel.output("out", shape, out or dtype))
    return maiaray.run(kernel, seed=seed, detail="summary")


def computed(*arguments, **options):
    result = launch(*arguments, **options)
    assert not result.findings
    return result.outputs["out"]


def to(precision, values):
    return np.asarray(values).astype(FLOATS[precision]).astype(np.float64)


def ranked(x, k):
    rows = [sorted(range(len(row)), key=lambda at: (-row[at], at))[:k] for row in x.tolist()]
    return np.array(rows)


def same(function):
    return function, function


COMPARISONS = ["lt", "le", "gt", "ge", "eq", "ne"]
ANY_PRECISION = {
    **{name: same(getattr(operator, name)) for name in ["add", "sub", "mul", *COMPARISONS]},
    "floordiv": same(operator.floordiv),
    "mod": same(operator.mod),
    "reflected floordiv": same(lambda x, y: 100 // y),
    "reflected mod": same(lambda x, y: 100 % y),
    "neg": same(lambda x, y: -x),
    "abs": same(lambda x, y: abs(x)),
    "square": same(lambda x, y: x**2),
    "clip": same(lambda x, y: x.clip(1, 3)),
    "reshape": same(lambda x, y: x.reshape(x.shape[0], 3, 4)),
    "maximum": (lambda x, y: x.maximum(y), np.maximum),
    "minimum": (lambda x, y: x.minimum(y), np.minimum),
    "floor": (lambda x, y: x.floor(), lambda x, y: x // 1),
    "choose": (lambda x, y: (x > y).choose(x, 5), lambda x, y: np.where(x > y, x, 5)),
    "positions": (lambda x, y: x.positions(0), lambda x, y: np.arange(len(x))[:, None]),
    "top positions": (lambda x, y: x.top_k(5)[1], lambda x, y: ranked(x, 5)),
    "top position": (lambda x, y: x.top_k(1)[1], lambda x, y: ranked(x, 1)),
    "top values": (lambda x, y: x.top_k(12)[0], lambda x, y: np.sort(x)[:, ::-1]),
    "take": (lambda x, y: x.take(11 - x.positions()), lambda x, y: x[:, ::-1]),
    "look up": (lambda x, y: y.take(x.argmax()), lambda x, y: y[x.argmax(1)[:, None]]),
}
for axis in (0, -1):
    ANY_PRECISION[f"cumsum {axis}"] = same(lambda x, y, a=axis: x.cumsum(a))
    for name in ["sum", "max", "min", "argmax"]:
        ANY_PRECISION[f"{name} {axis}"] = (
            lambda x, y, f=name, a=axis: getattr(x, f)(a),
            lambda x, y, f=name, a=axis: np.expand_dims(getattr(x, f)(a), a),
        )
FLOAT_CASES = ANY_PRECISION | {
    "truediv": same(operator.truediv),
    "power": same(lambda x, y: y**x),
    "reflected power": same(lambda x, y: 2**x),
    "rsqrt": (lambda x, y: y.rsqrt(), lambda x, y: y**-0.5),
    "sigmoid": (lambda x, y: x.sigmoid(), lambda x, y: (1 + np.tanh(x / 2)) / 2),
    "erf": (lambda x, y: x.erf(), lambda x, y: np.vectorize(math.erf)(x)),
    "mean": (lambda x, y: x.mean(), lambda x, y: x.mean(-1, keepdims=True)),
    **{
        name: (lambda x, y, f=name: getattr(y, f)(), lambda x, y, f=name: getattr(np, f)(y))
        for name in ["sqrt", "exp", "log", "sin", "cos", "tanh"]
    },
}
INTEGER_CASES = ANY_PRECISION | {
    **{name: same(getattr(operator, name)) for name in ["and_", "or_", "xor", "lshift", "rshift"]},
    "invert": same(lambda x, y: ~x),
    "reflected shifts": same(lambda x, y: (1 << y) | (127 >> y)),
    "power": same(lambda x, y: x**7),
}


@pytest.mark.parametrize("precision", FLOATS, ids=str)
@pytest.mark.parametrize("case", FLOAT_CASES)
def test_a_float_operation_is_numpy_s_rounded_once(case, precision):
    rng, (function, reference) = np.random.default_rng(0), FLOAT_CASES[case]
    x, y = to(precision, rng.normal(0, 2, (5, 12))), to(precision, rng.uniform(0.5, 4, 12))
    x[0], x[1, 3:9] = y, x[1].max()
    expected = to(precision, reference(x, y).astype(np.float64))
    got = computed(function, [x, y], expected.shape, precision=precision)
    assert_allclose(got, expected, rtol=1e-6, atol=1e-6 if "sum" in case or "mean" in case else 0)


@pytest.mark.parametrize("name", INTEGERS)
@pytest.mark.parametrize("case", INTEGER_CASES)
def test_an_integer_operation_is_python_s_wrapped(case, name):
    rng, (function, reference) = np.random.default_rng(0), INTEGER_CASES[case]
    limits, dtype = np.iinfo(name), format_named(name)
    x, y = rng.integers(limits.min, limits.max, (5, 12)), rng.integers(1, 8, 12)
    x[0], x[1, 3:9], x[2, 0] = y, limits.max, limits.min
    exact = np.asarray(reference(x.astype(object), y.astype(object)), object)
    expected = (exact - limits.min) % 2**limits.bits + limits.min
    got = computed(function, [x, y], expected.shape, dtype, precision=dtype)
    assert got.tolist() == expected.tolist()


def test_integer_edges():
    x = [[-7, 7]]
    edges = computed(lambda v: (v // 0).join(v << 32, v >> -1), x, 6, int32, precision=int32)
    assert edges.tolist() == [0, 0, 0, 0, -1, 0]
    loaded = computed(lambda v: v, [[2.5, -1.5, 300, np.nan]], 4, precision=int8)
    assert loaded.tolist() == [2, -2, 127, 0]


def test_erf_is_within_one_rounding_everywhere():
    x = np.float32([*np.linspace(-6, 6, 20001), *np.logspace(-30, 0, 99), np.inf, -np.inf, np.nan])
    expected = [math.erf(each) for each in x.tolist()]
    assert_allclose(computed(lambda v: v.erf(), [x], len(x)), expected, rtol=2**-23)


def test_nan_ranks_first():
    x = [[1, np.nan, np.inf, np.nan]]
    assert computed(lambda v: v.top_k(3)[1].join(v.argmax()), x, 4).tolist() == [1, 3, 2, 1]
    assert computed(lambda v: v.top_k(1)[1], x, 1).tolist() == [1]


@pytest.mark.parametrize("precision", FLOATS, ids=str)
@pytest.mark.parametrize("seed", range(10))
def test_a_random_program_rounds_its_loads_constants_and_every_step(seed, precision):
    def program(values, number):
        rng = random.Random(seed)
        for _ in range(25):
            operation = rng.choice([operator.add, operator.sub, operator.mul])
            values.append(operation(rng.choice(values), rng.choice([*values, number(0.3)])))
        return sum(values[-3:], values[-8])

    x = np.random.default_rng(seed).uniform(-1, 1, (2, 50)).astype(np.float32)
    expected = program(list(x.astype(FLOATS[precision])), FLOATS[precision])
    got = computed(lambda *values: program(list(values), float), x, 50, precision=precision)
    assert_array_equal(got, expected.astype(np.float32))


@pytest.mark.parametrize("name", ["fp8", "fp6", "fp4", "mxfp4", "mxint8", "bf16_4of16", "uint16"])
def test_any_format_is_read_written_and_rounded_to(name):
    dtype, x = format_named(name), np.random.default_rng(0).integers(0, 9, (3, 37)).astype(float)
    stored = dtype.rounded(x)
    assert_array_equal(computed(lambda v: v, [x], x.shape, dtype, fp32, precision=bf16), stored)
    assert_array_equal(computed(lambda v: v, [x], x.shape, fp32, dtype), stored)
    assert_array_equal(computed(lambda v: v.rounded(dtype), [x], x.shape), stored)


def test_stores_saturate_as_asked():
    def stored(dtype, **options):
        return computed(lambda v: v, [[1e5, 300]], 2, out=dtype, **options)

    assert_array_equal(stored(fp16), [np.inf, 300])
    assert_array_equal(stored(fp16, saturate=True), [65504, 300])
    assert_array_equal(stored(fp8, saturate=False), [np.nan, 288])
    assert_array_equal(stored(uint8), [255, 255])
    assert_array_equal(stored(uint8, saturate=False), [100000 % 256, 44])


def test_stochastic_stores_are_unbiased_and_seeded():
    first, again, other = (
        computed(lambda: 2.25, [], 10000, fp4, seed=seed, rounding="stochastic")
        for seed in (1, 1, 2)
    )
    assert set(first) == {2, 3}
    assert first.mean() == pytest.approx(2.25, abs=0.02)
    assert (first == again).all()
    assert (first != other).any()


def test_programs_that_differ_in_a_zero_s_sign_or_in_precision_stay_apart():
    kernel = round_kernel()
    held = kernel.tile.buffer(1, fp32)
    for number, precision in [(0.0, fp32), (-0.0, fp32), (257, fp32), (257, bf16), (0.0, fp32)]:
        kernel.tile.vector.run(lambda n=number: n, [], held, precision=precision)
        kernel.watch(held)
    seen = [str(each.values[0]) for each in maiaray.run(kernel).snapshots]
    assert seen == ["0.0", "-0.0", "257.0", "256.0", "0.0"]
    assert len(kernel.build().vector_programs) == 4


def test_lengths_may_be_known_only_at_run_time():
    kernel = round_kernel()
    rows = kernel.parameter("rows", 1, 9)
    held, out = (kernel.tile.buffer((9, 6), int16) for _ in range(2))
    kernel.tile.vector.run(lambda: 0, [], held)
    kernel.tile.vector.run(
        lambda v: (v.reshape(rows * 6).positions() + rows).reshape(rows, 6),
        held[:rows],
        out[:rows],
        precision=int16,
    )
    kernel.watch(out[:rows])
    (snapshot,) = maiaray.run(kernel, {"rows": 4}).snapshots
    assert_array_equal(snapshot.values, np.arange(24).reshape(4, 6) + 4)


MISTAKES = {
    "computes in fp32, bf16": (abs, {"precision": mxfp4}),
    "rounding is 'nearest' or": (abs, {"rounding": "up"}),
    "`saturate` is True": (abs, {"saturate": "yes"}),
    "is a function, not 3": (3, {}),
    "`and` needs an integer precision": (lambda x: x & 1, {}),
    "Integers divide with //": (lambda x: x / 2, {"precision": int32}),
    "int8 cannot hold 128": (lambda x: x + 128, {"precision": int8}),
    "uint32 cannot hold 0.5": (lambda x: x * 0.5, {"precision": uint32}),
    "exponent is a fixed whole": (lambda x: x**x, {"precision": int32}),
    "bf16 counts exactly only to 256": (lambda x: x.argmax(), {"precision": bf16}),
    "no top 259 of 258": (lambda x: x.top_k(259)[0], {}),
    "needs a value of positions": (lambda x: x.take(3), {}),
    "operand of `take` has shape": (lambda x: x.take(x.reshape(3, 172)), {}),
    "from (2, 258) to (5)": (lambda x: x.reshape(5), {}),
    "not one of the formats": (lambda x: x.rounded("bf16"), {}),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    function, options = MISTAKES[message]
    with pytest.raises(maiaray.ProgramError, match=f"test_vector.py.*{re.escape(message)}"):
        launch(function, [np.zeros((2, 258))], (2, 258), **options)


@pytest.mark.parametrize("position", [-1, 2, 0.5, np.nan])
def test_taking_outside_the_axis_is_found(position):
    (finding,) = launch(lambda x, at: x.take(at), [[1, 2], [position]], 1).findings
    assert finding.kind == "out-of-bounds"
    assert f"position {position:g} of" in finding.message


LANES = {"vector.lanes_32bit": 16, "vector.lanes_16bit": 32, "vector.lanes_int8": 64}
PASSES = 10 * 64 // 16


def cycles(function, result=(10, 64), **options):
    kernel = round_kernel(LANES | {"vector.slots": 1, "vector.transcendental_slots": 5})
    tile = kernel.tile
    tile.vector.run(function, tile.buffer((10, 64), fp32), tile.buffer(result, fp32), **options)
    return timeline(kernel)[0].took - VECTOR_STARTUP


@pytest.mark.parametrize(
    ("function", "slots"),
    [
        (lambda x: x, 0),
        (lambda x: [x.exp().sum(), x][1], 0),
        (lambda x: x.reshape(640).reshape(10, 64), 0),
        (lambda x: x * x + 1, 1),
        (lambda x: 1 - x * x, 1),
        (lambda x: x * 2 + x * 3, 2),
        (lambda x: (y := x * x) + y, 2),
        (lambda x: (x * x).maximum(1), 2),
        (lambda x: x.clip(0, 1).floor().rounded(fp8), 4),
        (lambda x: x.erf() % 2, 10),
        (lambda x: x.take(x), 64 // 16),
    ],
)
def test_a_step_takes_its_slots_between_a_load_and_a_store(function, slots):
    assert cycles(function) == (1 + slots + 1) * PASSES


def test_the_precision_picks_the_lanes():
    lanes = {fp32: 16, int32: 16, bf16: 32, fp16: 32, int16: 32, int8: 64, uint8: 64}
    for precision, count in lanes.items():
        assert cycles(abs, precision=precision) == 3 * 640 // count


def test_reductions_pay_for_their_tree():
    partials, levels, load, store = 10, 4, PASSES, 1
    tree = PASSES + partials
    assert cycles(lambda x: x.sum(), (10, 1)) == load + tree + levels + store
    assert cycles(lambda x: x.mean(), (10, 1)) == load + tree + 1 + levels + store
    assert cycles(lambda x: x.argmax(), (10, 1)) == load + 2 * tree + levels + store
    assert cycles(lambda x: x.sum(0), (1, 64)) == load + PASSES + 4
    assert cycles(lambda x: x.reshape(160, 4).max(), (160, 1)) == load + 2 * PASSES + 2 + 10
    assert cycles(lambda x: x.cumsum()) == load + (levels + 1) * PASSES + levels + PASSES
    top_3 = 3 * (2 * tree + levels) + 2 * PASSES
    assert cycles(lambda x: x.top_k(3)[1], (10, 3)) == load + top_3 + 2


@pytest.mark.parametrize(("precision", "published"), [(bf16, 3.07e12), (fp32, 1.54e12)])
def test_a_chain_of_multiply_adds_reaches_the_published_rate(precision, published):
    def chain(x):
        for _ in range(500):
            x = x * 0.5 + 1
        return x

    kernel = Kernel("maia200-paper")
    held = kernel.tile.buffer(1 << 16, precision)
    kernel.tile.vector.run(chain, held, held, precision=precision)
    took_s = timeline(kernel)[0].took / 1e9
    assert 2 * 500 * held.size / took_s == pytest.approx(published, rel=0.01)

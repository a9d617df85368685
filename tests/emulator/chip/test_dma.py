"""Every kind of move gives what NumPy gives."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from maiaray.lang import Kernel, bf16, format_named, fp8_e5m2, fp32, int8, int32, sparse
from maiaray.numerics.formats import FORMATS
from tests.helpers.round_chip import load_tile, round_kernel, store_tile
from tests.helpers.run_results import fatal_finding, run_clean

TWELVE_TILES = round_kernel({"chip.clusters": 3, "chip.tiles_per_cluster": 4}).system
lengths = st.sampled_from([1, 2, 7, 17, 33])
seeds = st.integers(0, 2**32 - 1)
few = settings(max_examples=30)


def numbered(*shape):
    return np.arange(1, np.prod(shape) + 1).reshape(shape)


def outputs(kernel, **options):
    return run_clean(kernel, detail="summary", **options).outputs


def reshaped(values, source, target, *, seed=0, **options):
    """What a tile holds after its DMA has loaded `values`."""
    kernel = round_kernel()
    staged = kernel.cluster.buffer(np.shape(values), source)
    shape = np.swapaxes(values, -1, -2).shape if options.get("transpose") else np.shape(values)
    held = kernel.tile.buffer(shape, target)
    kernel.cluster.dma.copy(kernel.input("x", values, source), staged)
    kernel.tile.dma.copy(staged, held, **options)
    store_tile(kernel, held)
    return outputs(kernel, seed=seed)["out"]


@st.composite
def windows(draw, shape):
    """The shape of an array, and slices of it that have `shape`."""
    whole, slices = [], []
    for length in shape:
        start, step, spare = (draw(st.integers(least, 3)) for least in (0, 1, 0))
        slices.append(slice(start, start + (length - 1) * step + 1, step))
        whole.append(slices[-1].stop + spare)
    return tuple(whole), tuple(slices)


@pytest.mark.parametrize("mover", ["host", "device", "cluster", "tile"])
@pytest.mark.parametrize("axes", [1, 2, 3, 4])
@settings(max_examples=5)
@given(data=st.data())
def test_a_strided_move_writes_its_window_and_nothing_else(mover, axes, data):
    shape = [data.draw(st.sampled_from([3, 1, 5])) for _ in range(axes - 1)] + [data.draw(lengths)]
    (source_shape, taken), (target_shape, written) = (data.draw(windows(shape)) for _ in range(2))
    source, expected = numbered(*source_shape), -numbered(*target_shape)
    kernel = round_kernel()
    given_source = kernel.input("x", source, int32, host=mover == "host")
    if mover == "tile":
        staged = kernel.cluster.buffer(source_shape, int32)
        kernel.cluster.dma.copy(given_source, staged)
        target = load_tile(kernel, "old", expected, int32)
        kernel.tile.dma.copy(staged[taken], target[written])
        store_tile(kernel, target)
    else:
        target = kernel.output("out", target_shape, int32)
        kernel.device.dma.copy(kernel.input("old", expected, int32), target)
        engine = kernel.cluster.dma if mover == "cluster" else kernel.device.dma[1]
        engine.copy(given_source[taken], target[written])
    result = outputs(kernel)["out"]
    expected[written] = source[taken]
    np.testing.assert_array_equal(result, expected)


@few
@given(
    st.sampled_from(["device", "cluster", "tile"]),
    st.booleans(),
    st.lists(st.sampled_from([1, 3, 33]), max_size=2),
    lengths,
    lengths,
    st.sampled_from(["int32", "bf16", "fp6", "mxfp4"]),
    seeds,
)
def test_gather_and_scatter(level, scatters, row_shape, table_rows, count, name, seed):
    """Indices repeat, and some miss the table, which starts at row 2."""
    dtype, random = format_named(name if row_shape else "int32"), np.random.default_rng(seed)
    table, rows = (dtype.rounded(random.normal(0, 3, (n, *row_shape))) for n in (table_rows, count))
    indices = random.integers(0, table_rows + 4, count)
    kernel = round_kernel()

    def held(name, values, dtype):
        if level == "tile":
            return load_tile(kernel, name, values, dtype)
        return kernel.input(name, values, dtype)

    operands = [held("table", table, dtype), held("at", indices, int32), held("rows", rows, dtype)]
    dma = getattr(kernel, level).dma
    if scatters:
        dma.scatter(*operands[::-1], first_row=2, skip=True)
    else:
        dma.gather(*operands, first_row=2, fill=True)
    target = operands[0 if scatters else 2]
    if level == "tile":
        store_tile(kernel, target)
    else:
        dma.copy(target, kernel.output("out", target.shape, dtype))
    result = outputs(kernel)["out"]
    expected = table.copy() if scatters else np.zeros_like(rows)
    for i, row in enumerate(indices - 2):
        if 0 <= row < table_rows:
            expected[row if scatters else i] = rows[i] if scatters else table[row]
    np.testing.assert_array_equal(result, expected)


def test_a_scatter_past_its_table_is_a_finding():
    kernel = round_kernel()
    rows, indices = kernel.input("rows", [1, 2], fp32), kernel.input("at", [0, -1], int32)
    kernel.cluster.dma.scatter(rows, indices, kernel.output("out", 4, fp32))
    finding = fatal_finding(kernel)
    assert finding.kind == "out-of-bounds"
    assert "row -1, but the table has rows 0 to 3" in finding.message


@few
@given(
    st.lists(st.sampled_from([1, 3]), max_size=2),
    lengths,
    lengths,
    *[st.sampled_from(list(FORMATS.values()))] * 2,
    st.booleans(),
    seeds,
)
def test_transposes_and_casts_between_any_formats(outer, rows, columns, source, target, swap, seed):
    values = source.rounded(np.random.default_rng(seed).normal(0, 4, (*outer, rows, columns)))
    expected = target.rounded(values.swapaxes(-1, -2) if swap else values)
    np.testing.assert_array_equal(reshaped(values, source, target, transpose=swap), expected)


@pytest.mark.parametrize(
    ("name", "numpy_type"),
    [
        ("bf16", ml_dtypes.bfloat16),
        ("fp16", np.float16),
        ("fp8_e4m3", ml_dtypes.float8_e4m3fn),
        ("fp8_e5m2", ml_dtypes.float8_e5m2),
        ("fp6_e2m3", ml_dtypes.float6_e2m3fn),
        ("fp6_e3m2", ml_dtypes.float6_e3m2fn),
        ("fp4_e2m1", ml_dtypes.float4_e2m1fn),
    ],
)
def test_a_cast_rounds_as_numpy_does(name, numpy_type):
    values = np.arange(-6 * 4096, 6 * 4096 + 1, dtype=np.float32) / 4096  # With every kind of tie.
    expected = values.astype(numpy_type).astype(np.float32)
    np.testing.assert_array_equal(reshaped(values, fp32, format_named(name)), expected)


@pytest.mark.parametrize(
    ("name", "saturate", "expected"),
    [
        ("fp8", None, 448),
        ("fp8", False, np.nan),
        ("fp16", None, np.inf),
        ("fp16", True, 65504),
        ("int8", None, 127),
        ("int8", False, 70000 % 256),
    ],
)
def test_a_cast_saturates_as_told(name, saturate, expected):
    result = reshaped([70000], fp32, format_named(name), saturate=saturate)
    np.testing.assert_array_equal(result, [expected])


@pytest.mark.parametrize(
    ("dtype", "row"), [(fp8_e5m2, [np.inf, -np.inf, np.nan]), (int32, [2**31 - 1, 2**24 + 1, 0])]
)
def test_a_transpose_alone_changes_no_value(dtype, row):
    kernel, values = round_kernel(), np.array([row, [1, 2, 3]])
    # An input would saturate, so the tile makes the infinities itself.
    wide = load_tile(kernel, "x", values, int32 if dtype is int32 else fp32)
    narrow, swapped = kernel.tile.buffer((2, 3), dtype), kernel.tile.buffer((3, 2), dtype)
    kernel.tile.dma.copy(wide, narrow, saturate=False)
    kernel.tile.dma.copy(narrow, swapped, transpose=True)
    store_tile(kernel, swapped)
    np.testing.assert_array_equal(outputs(kernel)["out"], values.T)


def test_a_square_is_transposed_in_place():
    kernel = round_kernel()
    square = load_tile(kernel, "x", numbered(7, 7), fp32)
    kernel.tile.dma.copy(square, square, transpose=True)
    store_tile(kernel, square)
    np.testing.assert_array_equal(outputs(kernel)["out"], numbered(7, 7).T)


@pytest.mark.parametrize(("dtype", "below", "step"), [(bf16, 1, 2**-7), (int8, 5, 1)])
def test_stochastic_rounding_is_unbiased_and_follows_the_seed(dtype, below, step):
    values = np.full(20_000, below + step / 4)
    first, again, other = (
        reshaped(values, fp32, dtype, rounding="stochastic", seed=seed) for seed in (1, 1, 2)
    )
    assert set(first.tolist()) == {below, below + step}
    assert np.mean(first > below) == pytest.approx(1 / 4, abs=0.012)  # Four standard deviations.
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


@few
@given(lengths, lengths, st.sampled_from([4, 8]), st.sampled_from([bf16, fp32, int8]), seeds)
def test_sparsity_keeps_the_largest_of_each_sixteen(rows, columns, kept, element, seed):
    values = np.random.default_rng(seed).integers(-100, 100, (rows, columns))
    kernel = round_kernel()
    dense, expanded = load_tile(kernel, "x", values, fp32), kernel.tile.buffer(values.shape, fp32)
    packed = kernel.cluster.buffer(values.shape, sparse(element, kept))
    kernel.tile.dma.copy(dense, packed)
    kernel.tile.dma.copy(packed, expanded)
    store_tile(kernel, expanded)
    result = outputs(kernel)["out"]
    for row in values:
        for group in np.split(row, range(16, columns, 16)):
            group[sorted(range(len(group)), key=lambda i: -abs(group[i]))[kept:]] = 0
    np.testing.assert_array_equal(result, values)


@pytest.mark.parametrize("pushes", [True, False])
@pytest.mark.parametrize("way", [1, -1])
def test_tiles_pass_blocks_along_the_mesh(pushes, way):
    """The tile at the end has no neighbour, so its slice is empty wherever it points."""
    kernel, values = Kernel(TWELVE_TILES), numbered(3, 4, 2, 5)
    cluster, tile = kernel.cluster, kernel.tile
    staged, back = cluster.buffer((4, 2, 5), fp32), cluster.buffer((4, 5, 2), bf16)
    mine, theirs = tile.buffer((2, 5), fp32), tile.buffer((5, 2), bf16)
    cluster.dma.copy(kernel.input("x", values, fp32)[cluster.index], staged)
    tile.dma.copy(staged[tile.index], mine)
    tile.vector.run(lambda: 0, [], theirs)
    other = tile.index + (way if pushes else -way)
    rows = 2 * (other >= 0) * (other < 4)
    ends = (mine, theirs.at(tile=other % 4)) if pushes else (mine.at(tile=other % 4), theirs)
    tile.dma.copy(ends[0][:rows], ends[1][:, :rows], transpose=True)
    tile.dma.copy(theirs, back[tile.index])
    cluster.dma.copy(back, kernel.output("out", (3, 4, 5, 2), bf16)[cluster.index])
    expected = np.roll(values, way, axis=1).swapaxes(2, 3)
    expected[:, 0 if way > 0 else 3] = 0
    np.testing.assert_array_equal(outputs(kernel)["out"], expected)


def test_a_tile_reaches_only_its_neighbours():
    kernel = Kernel(TWELVE_TILES)
    mine, theirs = kernel.tile.buffer(4, fp32), kernel.tile.buffer(4, fp32)
    kernel.tile.dma.copy(mine, theirs.at(tile=(kernel.tile.index + 1) % 4))
    message = fatal_finding(kernel, checks=False).message
    assert "tile 3): a tile's DMA reaches only its neighbours, not a tile -3 away" in message


@settings(max_examples=12)
@given(st.sampled_from(["HBM", "host", "cluster"]), st.lists(lengths, min_size=1, max_size=2))
def test_a_multicast_reaches_every_cluster(origin, shape):
    kernel, values = Kernel(TWELVE_TILES), numbered(2, *shape)
    source = kernel.input("x", values, fp32, host=origin == "host")
    if origin == "cluster":
        held = kernel.cluster.buffer(values.shape, fp32).at(cluster=1)
        kernel.device.dma.copy(source, held)
        source = held
    staged, out = kernel.cluster.buffer(shape, fp32), kernel.output("out", (3, *shape), fp32)
    kernel.device.dma.multicast(source[1], staged)
    kernel.cluster.dma.copy(staged, out[kernel.cluster.index])
    np.testing.assert_array_equal(outputs(kernel)["out"], [values[1]] * 3)


def test_a_multicast_over_its_own_source_gives_every_cluster_the_old_values():
    kernel = Kernel(TWELVE_TILES)
    staged, out = kernel.cluster.buffer(6, fp32), kernel.output("out", (3, 4), fp32)
    kernel.cluster.dma.copy(kernel.input("x", numbered(6), fp32), staged)
    kernel.device.dma.multicast(staged.at(cluster=0)[:4], staged[2:])
    kernel.cluster.dma.copy(staged[2:], out[kernel.cluster.index])
    assert outputs(kernel)["out"].tolist() == [[1, 2, 3, 4]] * 3


def test_the_devices_dma_goes_from_cluster_to_cluster_and_to_the_host():
    kernel = Kernel(TWELVE_TILES)
    staged, dma = kernel.cluster.buffer((3, 7), fp32), kernel.device.dma
    dma.copy(kernel.input("x", numbered(3, 7), fp32, stack=2), staged.at(cluster=0))
    dma[1].copy(staged.at(cluster=0), staged.at(cluster=2))
    dma.copy(staged.at(cluster=2), kernel.output("out", (3, 7), fp32, host=True))
    np.testing.assert_array_equal(outputs(kernel)["out"], numbered(3, 7))


def test_a_vector_result_chooses_among_prepared_moves():
    kernel, scores = Kernel(TWELVE_TILES), np.random.default_rng(0).normal(size=(3, 4, 3))
    cluster, tile = kernel.cluster, kernel.tile
    staged, held = cluster.buffer((4, 3), fp32), tile.buffer(3, fp32)
    best, back = tile.buffer(1, int32, control=True), cluster.buffer((4, 5), fp32)
    experts, chosen = [cluster.buffer(5, fp32) for _ in range(3)], tile.buffer(5, fp32)
    weights = kernel.input("weights", numbered(3, 5), fp32)
    for number, expert in enumerate(experts):
        cluster.dma.copy(weights[number], expert)
    cluster.dma.copy(kernel.input("scores", scores, fp32)[cluster.index], staged)
    tile.dma.copy(staged[tile.index], held)
    tile.vector.run(lambda x: x.argmax(), held, best)
    choice = kernel.load(best, 0, 2)
    for number, expert in enumerate(experts):
        with kernel.when(choice == number):
            tile.dma.copy(expert, chosen)
    tile.dma.copy(chosen, back[tile.index])
    cluster.dma.copy(back, kernel.output("out", (3, 4, 5), fp32)[cluster.index])
    assert len(np.unique(scores.argmax(-1))) == 3
    np.testing.assert_array_equal(outputs(kernel)["out"], numbered(3, 5)[scores.argmax(-1)])

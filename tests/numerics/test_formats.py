"""Formats against gfloat, exact arithmetic and plain Python."""

import math
import pickle
from fractions import Fraction

import gfloat
import ml_dtypes
import numpy as np
import pytest
from gfloat import formats as ocp

from maiaray.errors import InputError
from maiaray.numerics.formats import FORMATS, format_named, sparse

pytestmark = pytest.mark.filterwarnings("error")

E1M2 = gfloat.FormatInfo(
    name="e1m2",
    k=4,
    precision=3,
    bias=0,
    has_nz=True,
    domain=gfloat.Domain.Finite,
    num_high_nans=0,
    has_subnormals=True,
    is_signed=True,
    is_twos_complement=False,
)
NARROW = {
    "fp8_e4m3": ocp.format_info_ocp_e4m3,
    "fp8_e5m2": ocp.format_info_ocp_e5m2,
    "fp6_e2m3": ocp.format_info_ocp_e2m3,
    "fp6_e3m2": ocp.format_info_ocp_e3m2,
    "fp4_e2m1": ocp.format_info_ocp_e2m1,
    "fp4_e1m2": E1M2,
}
FLOATS = NARROW | {"bf16": ocp.format_info_bfloat16, "fp16": ocp.format_info_binary16}
MX = {f"mx{name}": info for name, info in NARROW.items()} | {"mxint8": ocp.format_info_ocp_int8}
INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32"]
UNSCALED = [*FLOATS, "fp32", *INTEGERS]
EVERY = [*FORMATS.values(), *(sparse(FORMATS[name], kept) for name in UNSCALED for kept in (8, 4))]

fp32, bf16, fp4 = (format_named(name) for name in ("fp32", "bf16", "fp4"))


def assert_same(actual, expected):
    """Equal as FP32, in the signs of zeros too."""
    with np.errstate(over="ignore"):
        expected = np.asarray(expected).astype(np.float32)
    np.testing.assert_array_equal(actual, expected, strict=True)
    np.testing.assert_array_equal(
        np.signbit(actual[actual == 0]), np.signbit(expected[actual == 0])
    )


def packed(codes, bits):
    number = sum(code << (bits * index) for index, code in enumerate(codes))
    return number.to_bytes(len(codes) * bits // 8, "little")


def grid(info):
    """The finite values from zero up."""
    with np.errstate(all="ignore"):
        values = gfloat.decode_ndarray(info, np.arange(1 << (info.k - 1)))
    return values[np.isfinite(values)]


def probes(info, dtype):
    """Every value and midpoint, the tie at overflow, their neighbours, and extremes."""
    values = grid(info)
    values = np.append(values, 2 * values[-1] - values[-2])
    limits = np.finfo(dtype)
    extremes = [limits.smallest_subnormal, limits.max, np.inf]
    with np.errstate(over="ignore"):
        points = np.concatenate([values, (values[:-1] + values[1:]) / 2, extremes]).astype(dtype)
        points = np.concatenate([points, np.nextafter(points, 0), np.nextafter(points, np.inf)])
    return np.concatenate([points, -points])


def block_format(name):
    return gfloat.BlockFormatInfo(name, MX[name], 32, ocp.format_info_ocp_e8m0)


def scale_of(emax, block):
    """gfloat's scale, from an exact power of two: its log2 rounds up just below one."""
    largest = np.abs(block).max()
    if 0 < largest < np.inf:
        largest = math.ldexp(0.5, math.frexp(largest)[1])
    return gfloat.compute_scale_amax(emax, np.array([largest]))


@pytest.mark.parametrize("name", NARROW)
def test_every_code_decodes_as_in_gfloat_and_encodes_back(name):
    form, info = FORMATS[name], NARROW[name]
    # Each code at each place in a group.
    for shift in range(form.group):
        codes = np.roll(np.arange(1 << info.k), shift).tolist()
        stored = np.frombuffer(packed(codes, info.k), form.storage)
        values = form.decode(stored)
        assert_same(values, [gfloat.decode_float(info, code).fval for code in codes])
        numbers = ~np.isnan(values).reshape(-1, form.group).any(axis=1)
        assert form.encode(values, saturate=False)[numbers].tobytes() == stored[numbers].tobytes()


@pytest.mark.parametrize("saturate", [None, True, False])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", FLOATS)
def test_ties_their_neighbours_and_overflow_round_as_in_gfloat(name, dtype, saturate):
    info = FLOATS[name]
    values = probes(info, dtype)
    if info.num_nans:
        values = np.append(values, dtype([np.nan, -np.nan]))
    clamps = not info.num_nans or (name in NARROW if saturate is None else saturate)
    with np.errstate(all="ignore"):
        expected = gfloat.round_ndarray(info, values.astype(np.float64), sat=clamps)
    assert_same(FORMATS[name].rounded(values, saturate=saturate), expected)


@pytest.mark.parametrize("saturate", [False, True])
def test_fp32_rounds_as_in_gfloat(saturate):
    random = np.random.default_rng(0)
    below = random.integers(0, 0x7F7FFFFF, 2000, np.uint32).view(np.float32)
    ties = (below.astype(np.float64) + np.nextafter(below, np.inf)) / 2
    values = np.concatenate([ties, -np.nextafter(ties, 0), [1e39, -np.inf, np.nan, -1e-60]])
    expected = gfloat.round_ndarray(ocp.format_info_binary32, values, sat=saturate)
    assert_same(fp32.rounded(values, saturate=saturate), expected)


@pytest.mark.parametrize("name", ["fp6_e2m3", "fp6_e3m2", "fp4_e2m1", "fp4_e1m2", *INTEGERS])
def test_nan_is_zero_where_there_is_no_nan(name):
    for dtype in (np.float32, np.float64):
        for saturate in (True, False):
            values = dtype([np.nan, 1, -np.nan])
            assert_same(FORMATS[name].rounded(values, saturate=saturate), [0, 1, 0])


@pytest.mark.parametrize("saturate", [False, True])
@pytest.mark.parametrize(("name", "precision"), [("bf16", 8), ("fp32", 24)])
@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64, np.uint64, np.longdouble])
def test_wide_inputs_are_rounded_once(name, precision, dtype, saturate):
    bits = np.finfo(dtype).nmant if dtype is np.longdouble else np.iinfo(dtype).max.bit_length()
    for top in range(precision + 1, min(bits, 64)):
        step = 1 << (top + 1 - precision)
        ties = [(1 << top) + step // 2, (1 << top) + 3 * step // 2]
        values = [tie + beside for tie in ties for beside in (-1, 0, 1)]
        if np.dtype(dtype).kind != "u":
            values += [-value for value in values]
        expected = [float(round(Fraction(value, step)) * step) for value in values]
        assert_same(FORMATS[name].rounded(np.array(values, dtype), saturate=saturate), expected)


@pytest.mark.parametrize("source", [*INTEGERS, "int64", "uint64", "float16", "float32", "float64"])
@pytest.mark.parametrize("name", INTEGERS)
def test_integers_clamp_or_wrap_as_python_does(name, source):
    form, low, high = FORMATS[name], np.iinfo(name).min, np.iinfo(name).max
    near = [s * 2**power + d for power in range(65) for s in (1, -1) for d in (-1, 0, 1)]
    floats = source.startswith("float")
    own = np.finfo(source) if floats else np.iinfo(source)
    near += [value + 0.5 for value in near] if floats else []
    values = np.array([value for value in near if int(own.min) <= value <= int(own.max)], source)
    whole = [round(value) for value in values.tolist()]
    clamped = form.exact(form.encode(values))
    assert clamped.dtype == name
    assert clamped.tolist() == [min(max(value, low), high) for value in whole]
    wrapped = [(value - low) % (high - low + 1) + low for value in whole]
    assert form.encode(values, saturate=False).tolist() == wrapped
    for saturate in (True, False):
        assert form.encode([np.inf, -np.inf], saturate=saturate).tolist() == [high, low]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", MX)
def test_mx_blocks_have_the_bytes_and_values_of_gfloat(name, dtype):
    form, info, random = FORMATS[name], MX[name], np.random.default_rng(1)
    points = probes(info, dtype)
    points = points[np.abs(points) < 2.0 ** (info.emax + 1)]
    # The largest value pins the scale, so that ties stay ties.
    pinned = np.c_[
        np.full(len(points) // 31 + 1, info.max), np.resize(points, (len(points) // 31 + 1, 31))
    ]
    exponents = [-150, -140, -130, -127, -120, -20, 0, 1, 20, 120, 125]
    exponents += [-1070, -300, 128, 140, 1000] if dtype is np.float64 else []
    noise = random.normal(size=(len(exponents), 32)) * 2.0 ** np.array(exponents)[:, None]
    tops = [0.0, -0.0, 4, np.nextafter(dtype(4), 0), np.finfo(dtype).max, np.inf, -np.inf]
    edges = [[top, *[min(abs(top), 1)] * 31] for top in tops]
    blocks = np.concatenate([pinned, pinned * 2.0**-40, noise, edges]).astype(dtype)
    stored = form.encode(blocks)
    for block, item in zip(blocks.astype(np.float64), stored, strict=True):
        with np.errstate(all="ignore"):
            scale = scale_of(info.emax, block)
            scaled = (block / scale).clip(-1e30, 1e30).tolist()
        codes = [int(code) for code in gfloat.encode_block(block_format(name), scale, scaled)]
        assert item.tobytes() == bytes(codes[:1]) + packed(codes[1:], info.k)
        assert_same(form.decode(item), list(gfloat.decode_block(block_format(name), codes)))


@pytest.mark.parametrize("name", MX)
def test_every_mx_scale_and_code_decodes_as_in_gfloat(name):
    form, info = FORMATS[name], MX[name]
    rows = np.resize(np.arange(1 << info.k), (8, 32)).tolist()
    data = b"".join(bytes([scale]) + packed(row, info.k) for scale in range(256) for row in rows)
    scales = [gfloat.decode_float(ocp.format_info_ocp_e8m0, code).fval for code in range(256)]
    elements = [gfloat.decode_float(info, code).fval for row in rows for code in row]
    assert_same(form.decode(np.frombuffer(data, form.storage)), np.outer(scales, elements).ravel())


@pytest.mark.parametrize("name", MX)
def test_nan_spoils_its_own_mx_block_only(name):
    values = np.ones(96, np.float32)
    values[40:42] = np.nan, np.inf
    assert_same(FORMATS[name].rounded(values), np.repeat([1, np.nan, 1], 32))
    assert FORMATS[name].encode(values)[1].tobytes().rstrip(b"\0") == b"\xff"


@pytest.mark.parametrize(
    ("name", "overflowed"),
    [("mxfp8_e4m3", np.nan), ("mxfp8_e5m2", np.inf), ("mxfp4_e2m1", 1.5), ("mxint8", 127 / 64)],
)
def test_mx_elements_overflow_on_request_where_they_can(name, overflowed):
    assert_same(FORMATS[name].rounded([1.999, 1], saturate=False), [overflowed, 1])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", [*FLOATS, *MX, "int8", "int32"])
def test_stochastic_rounding_is_seeded_unbiased_and_lands_on_neighbours(name, dtype):
    form, draws = FORMATS[name], 4000
    steps = np.arange(128.0) if name in INTEGERS else grid((FLOATS | MX)[name])
    lower = np.linspace(0, len(steps) - 2, 30).astype(int)
    signs = np.resize([1, -1, -1], 32)
    # The last two are exact, and pin the scale of an MX block.
    near = np.append(steps[lower], steps[-2:]) * signs
    far = np.append(steps[lower + 1], steps[-2:]) * signs
    shares = np.append(np.resize([1 / 16, 0.25, 0.5, 0, 0.875], 30), [0, 0])
    values = np.broadcast_to((near + shares * (far - near)).astype(dtype), (draws, 32))
    first, again, other = (form.rounded(values, random=np.random.default_rng(n)) for n in (1, 1, 2))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)
    assert ((first == near) | (first == far)).all()
    deviations = np.sqrt(shares * (1 - shares) / draws)
    assert (np.abs((first != near).mean(axis=0) - shares) <= 4.5 * deviations).all()


@pytest.mark.parametrize("name", [*FLOATS, "fp32", *INTEGERS])
def test_stochastic_rounding_treats_specials_as_nearest_does(name):
    form, values = FORMATS[name], [np.inf, -np.inf, np.nan, 0.0, -0.0, 2.0**200]
    for saturate in (None, True, False):
        drawn = form.rounded(values, saturate=saturate, random=np.random.default_rng(0))
        assert_same(drawn, form.rounded(values, saturate=saturate))


@pytest.mark.parametrize("kept", [8, 4])
@pytest.mark.parametrize("name", UNSCALED)
def test_sparse_keeps_the_largest_and_earliest(name, kept):
    element, random = FORMATS[name], np.random.default_rng(2)
    form = sparse(element, kept)
    rows = random.integers(-5, 6, (40, 16)) * (random.random((40, 16)) < random.random((40, 1)))
    for values in (rows, rows * 0.7):
        for row, item in zip(values.tolist(), form.encode(values), strict=True):
            places = sorted(sorted(range(16), key=lambda place: -abs(row[place]))[:kept])
            mask = packed([place in places for place in range(16)], 1)
            assert item.tobytes() == mask + element.encode([row[at] for at in places]).tobytes()
            pruned = [value if place in places else 0 for place, value in enumerate(row)]
            assert_same(form.decode(item), element.rounded(pruned))


def test_sparse_ranks_extremes_exactly():
    form = sparse(FORMATS["int32"], 4)
    values = np.array([2**31 - 2] * 4 + [2**31 - 1, -(2**31)], np.int32)
    assert form.exact(form.encode(values), 6).tolist() == [*values[:2], 0, 0, *values[4:]]
    assert_same(sparse(bf16, 4).rounded([9, 9, 9, 9, np.nan]), [9, 9, 9, 0, np.nan])


def test_sparse_passes_on_rounding_options():
    form, values = sparse(FORMATS["int8"], 4), np.full((100, 1), 0.5)
    assert set(form.rounded(values, random=np.random.default_rng(0)).flat) == {0, 1}
    assert_same(form.rounded([200], saturate=False), [-56])


@pytest.mark.parametrize(
    ("mask", "expected"),
    [(0, [0] * 6), (0b10010, [0, 1, 0, 0, 2, 0]), (0xFFFF, [1, 2, 3, 4, 0, 0])],
)
def test_sparse_reads_any_mask(mask, expected):
    form = sparse(FORMATS["int8"], 4)
    stored = np.frombuffer(mask.to_bytes(2, "little") + bytes([1, 2, 3, 4]), form.storage)
    assert_same(form.decode(stored), expected + [0] * 10)


@pytest.mark.parametrize("form", EVERY, ids=repr)
def test_sizes_and_attributes_follow_from_the_name(form):
    family = form.name.split("_")[0].removeprefix("mx")
    bits = int(family.lstrip("bfpuint"))
    scaled, kept = form.name.startswith("mx"), {"8of16": 8, "4of16": 4}.get(form.name[-5:])
    if kept:
        group, size_bits = 16, 16 + kept * bits
    elif scaled:
        group, size_bits = 32, 8 + 32 * bits
    else:
        group, size_bits = {4: (2, 8), 6: (4, 24)}.get(bits, (1, bits))
    assert (form.group, 8 * form.group_bytes, form.element_bits) == (group, size_bits, bits)
    assert 8 * form.encode(np.ones((3, 101))).nbytes == 3 * math.ceil(101 / group) * size_bits
    assert (form.is_sparse, form.is_integer) == (bool(kept), "int" in family and not scaled)
    readable = family in ("bf16", "fp8", "fp6", "fp4") and not kept
    assert form.tensor_class == (family if readable else None)
    assert pickle.loads(pickle.dumps(form)) is form is format_named(form.name)


@pytest.mark.parametrize("form", EVERY, ids=repr)
def test_any_shape_and_strides(form):
    values = np.random.default_rng(3).normal(size=(3, 4, 97)).astype(np.float32)
    stored = form.encode(values)
    whole = form.decode(stored)
    assert stored.dtype == form.storage
    assert not whole[..., 97:].any()
    assert_same(form.decode(stored, 97), whole[..., :97])
    groups = whole.reshape(*stored.shape, form.group)
    assert_same(form.decode(stored[::-1, 1::2, ::2]), groups[::-1, 1::2, ::2].reshape(3, 2, -1))
    assert_same(form.decode(stored.T), groups.transpose(2, 1, 0, 3).reshape(stored.shape[2], 4, -1))
    for same in (np.asfortranarray(values), values.astype(">f4"), values.repeat(2, 2)[..., ::2]):
        assert form.encode(same).tobytes() == stored.tobytes()
    for shape in [(), (0,), (0, 5), (5, 0), (2, 0, 33)]:
        for dtype in (np.float32, np.float64, np.int64, np.bool_, ml_dtypes.bfloat16):
            assert_same(form.rounded(np.ones(shape, dtype)), np.ones(shape))


@pytest.mark.parametrize("form", EVERY, ids=repr)
def test_any_bits_convert_without_warnings_and_inputs_are_untouched(form):
    random = np.random.default_rng(4)
    # Read-only, so that writing to an input raises.
    noise = random.bytes(1 << 13) + np.uint32([0x7F800001, 0x7FF00000]).tobytes()
    decoded = form.decode(np.frombuffer(noise, form.storage, len(noise) // form.group_bytes))
    assert decoded.dtype == np.float32
    for dtype in (np.float16, np.float32, np.float64, np.int64, ml_dtypes.bfloat16):
        values = np.frombuffer(noise, dtype)
        for options in ({}, {"saturate": False}, {"saturate": True, "random": random}):
            assert form.rounded(values, **options).shape == values.shape


def test_aliases():
    for alias, layout in {"fp8": "e4m3", "fp6": "e2m3", "fp4": "e2m1"}.items():
        assert format_named(alias) is FORMATS[f"{alias}_{layout}"]
        assert format_named(f"mx{alias}") is FORMATS[f"mx{alias}_{layout}"]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: format_named("fp5"), "Unknown format 'fp5'.*fp8_e4m3"),
        (lambda: sparse(bf16, 2), "keeps 8 or 4 of 16 elements, not 2"),
        (lambda: sparse(format_named("mxfp4"), 8), "without a scale or mask.*not mxfp4_e2m1"),
        (lambda: sparse(sparse(bf16, 8), 4), "not bf16_8of16"),
        (lambda: sparse("bf16", 4), "not 'bf16'"),
        (lambda: bf16.encode([1j]), "cannot encode complex128"),
        (lambda: fp4.encode(fp4.encode([1.0])), "holds real numbers"),
        (lambda: bf16.decode(np.ones(2)), "stored as bfloat16, not as float64"),
        (lambda: fp4.decode(fp4.encode([1, 2, 3]), 5), "5 elements from rows of 4"),
        (lambda: fp4.decode(fp4.encode([1, 2, 3]), -1), "-1 elements"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(InputError, match=message):
        mistake()

import json
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import maiaray

PAPER = "maia200-paper"
PAPER_BF16_FLOPS_PER_S = 36 * 8192 * 2 * 2e9
HBM_BYTES_PER_S = 7e12
BYTES = {"bf16": 2, "fp8": 1, "fp6": 0.75, "fp4": 0.5}
DEPTHS = {"bf16": 8, "fp8": 32, "fp6": 32, "fp4": 64}

sides = st.sampled_from([1, 2, 31, 33, 97, 257, 1021])


def operand_bytes(m, n, k, dtype="bf16"):
    return (m + n) * k * BYTES[dtype] + 2 * m * n


@pytest.mark.parametrize(("dtype", "rate", "least"), [("bf16", 1, 0.98), ("fp8", 4, 0.92)])
def test_a_large_multiply_nears_the_peak(dtype, rate, least):
    result = maiaray.gemm(32768, 32768, 32768, dtype=dtype, system=PAPER)
    assert result.peak_flops_per_s == pytest.approx(PAPER_BF16_FLOPS_PER_S * rate)
    assert result.flops_per_s == pytest.approx(2 * 32768**3 / result.time_s)
    assert least <= result.flops_per_s / result.peak_flops_per_s <= 1


@pytest.mark.parametrize(
    "shape",
    [
        (88, 7680, 7680),
        (128, 4096, 14336),
        (176, 7680, 7680),
        (8192, 128, 7168),
        (7680, 7680, 128),
        (256, 256, 118000),
        (118000, 256, 256),
    ],
)
def test_memory_bound_multiplies_reach_about_half_of_hbm_as_on_the_real_chip(shape):
    size_bytes = operand_bytes(*shape)
    assert 113.5 < size_bytes / 2**20 < 120
    assert 85 <= 2 * shape[0] * shape[1] * shape[2] / size_bytes <= 169
    result = maiaray.gemm(*shape, system=PAPER)
    for moved_bytes in (size_bytes, result.hbm_bytes):
        assert 0.45 <= moved_bytes / result.time_s / HBM_BYTES_PER_S <= 0.60


@settings(max_examples=25)
@given(
    *[st.integers(0, 13).flatmap(lambda bits: st.integers(2**bits, 2 ** (bits + 1)))] * 3,
    st.sampled_from(list(BYTES)),
)
def test_no_shape_beats_its_roofline(m, n, k, dtype):
    result = maiaray.gemm(m, n, k, dtype=dtype, system=PAPER, overrides={"control.launch": 0})
    assert result.hbm_bytes >= operand_bytes(m, n, k, dtype)
    assert result.time_s >= result.hbm_bytes / HBM_BYTES_PER_S
    assert result.time_s >= 2 * m * n * k / (PAPER_BF16_FLOPS_PER_S * DEPTHS[dtype] / 8)


@settings(max_examples=25)
@given(
    sides,
    sides,
    sides | st.just(20011),
    st.sampled_from([*BYTES, "mxfp8", "mxfp6", "mxfp4", "fp8_e5m2"]),
    st.sampled_from(["maia100", "maia200", "maia300"]),
)
def test_values_match_numpy_in_the_same_time(m, n, k, dtype, system):
    m, n = (min(m, 97), min(n, 97)) if k > 10_000 else (m, n)
    result = maiaray.gemm(m, n, k, dtype=dtype, system=system, values=True, actors="none")
    assert result.correct
    assert result.digest == maiaray.gemm(m, n, k, dtype=dtype, system=system).digest


@pytest.mark.parametrize("dtype", ["bf16", "fp8", "fp4"])
@pytest.mark.parametrize(
    ("system", "rated_w"), [("maia100", 500), ("maia200", 750), ("maia300", 950)]
)
def test_a_chip_at_peak_draws_about_its_rated_power(system, rated_w, dtype):
    busy = maiaray.gemm(16384, 16384, 16384, dtype=dtype, system=system)
    # Maia 100's 16 clusters each load their own operands, which its HBM cannot quite keep up with.
    assert busy.flops_per_s > (0.7 if system == "maia100" else 0.9) * busy.peak_flops_per_s
    assert busy.power_w == pytest.approx(rated_w, rel=0.15)
    assert maiaray.gemm(1, 16384, 16384, dtype=dtype, system=system).power_w < 0.85 * busy.power_w


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["0", "1", "1"], "M takes a whole number"),
        (["1", "1", "1", "--dtype", "fp32"], "--dtype takes"),
        (["1", "1", "1", "--dtype", "fp5"], "fp5"),
        (["1000000", "1000000", "1"], "does not fit in HBM"),
        (["100000", "100000", "1", "--values"], "With values"),
    ],
)
def test_bad_input(arguments, message):
    command = [sys.executable, "-m", "maiaray", "gemm", *arguments]
    ended = subprocess.run(command, capture_output=True, text=True, check=False)
    assert ended.returncode == 2
    assert message in ended.stderr


def test_the_command_prints_json():
    command = [
        sys.executable,
        "-m",
        "maiaray",
        "gemm",
        "64",
        "96",
        "128",
        "--dtype",
        "fp4",
        "--json",
    ]
    result = json.loads(subprocess.check_output(command))
    assert result["flops_per_s"] == pytest.approx(2 * 64 * 96 * 128 / result["time_s"])
    assert result["peak_flops_per_s"] == pytest.approx(10145e12, rel=1e-3)
    assert result["hbm_bytes"] >= operand_bytes(64, 96, 128, "fp4")


def test_a_run_is_recorded_as_a_gemm_with_its_arguments():
    first, second = maiaray.gemm(8, 8, 8), maiaray.gemm(8, 16, 8)
    assert "-gemm-" in first.run_dir
    assert maiaray.open_run(first).description["command"] == "gemm"
    assert [each.key for each in maiaray.compare(first, second).settings] == ["n"]

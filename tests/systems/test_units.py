"""Quantities are read exactly, shown briefly, and refused with a reason."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from maiaray.errors import InputError
from maiaray.systems.units import (
    BYTE_ENERGY,
    COUNT,
    CYCLE_RATE,
    CYCLES,
    ENERGY,
    FREQUENCY,
    POWER,
    RATE,
    SHARE,
    SIZE,
    TIME,
    WHOLE_PERCENT,
    format_bytes,
    format_quantity,
    format_rate,
    format_time,
    parse_quantity,
)

seeded = settings(derandomize=True, database=None, max_examples=100, deadline=None)
dimensions = st.sampled_from(
    [
        SIZE,
        RATE,
        CYCLE_RATE,
        TIME,
        FREQUENCY,
        CYCLES,
        SHARE,
        COUNT,
        WHOLE_PERCENT,
        ENERGY,
        BYTE_ENERGY,
        POWER,
    ]
)


@pytest.mark.parametrize(
    ("text", "dimension", "expected"),
    [
        ("64MiB", SIZE, 64 * 2**20),
        ("1.5GB", SIZE, 1_500_000_000),
        ("2.7 GiB", SIZE, 2_899_102_925),
        (" 1_024\u00a0B ", SIZE, 1024),
        ("9007199254740993", SIZE, 2**53 + 1),
        ("7 TB/s", RATE, 7 * 10**12),
        ("7 TB / s", RATE, 7 * 10**12),
        ("400Gbps", RATE, 50 * 10**9),
        ("400 Gb/s", RATE, 50 * 10**9),
        ("1e12", RATE, 10**12),
        ("20ms", TIME, 20 * 10**9),
        ("4.35 \u00b5s", TIME, 4_350_000),
        ("0", TIME, 0),
        ("1.935 GHz", FREQUENCY, 1_935_000_000),
        ("88%", SHARE, 880_000),
        ("512 B/cycle", CYCLE_RATE, 512),
        ("2 KiB/cycle", CYCLE_RATE, 2048),
        ("32 cycles", CYCLES, 32),
        ("32", CYCLES, 32),
        ("4 clusters", COUNT, 4),
        ("010", COUNT, 10),
        ("640 fJ", ENERGY, 640),
        ("0.02 nJ", ENERGY, 20_000),
        ("1e-12 J", ENERGY, 1000),
        ("0", ENERGY, 0),
        ("4 pJ/bit", BYTE_ENERGY, 32_000),
        ("4 pJ/b", BYTE_ENERGY, 32_000),
        ("4 pJ/B", BYTE_ENERGY, 4000),
        ("4 pJ", BYTE_ENERGY, 4000),
        ("1.2 kW", POWER, 1200),
        ("50%", WHOLE_PERCENT, 50),
    ],
)
def test_quantities_are_read_exactly(text, dimension, expected):
    assert parse_quantity(text, dimension) == expected


@pytest.mark.parametrize(
    ("text", "dimension", "message"),
    [
        ("7 TB", RATE, "`7 TB` is a size; expected a rate, such as `7 TB/s`"),
        ("5 ns", CYCLES, "is a time; expected a number of cycles"),
        ("4 cycles", COUNT, "is a number of cycles; expected a count"),
        ("4 pJ/bit", ENERGY, "is an energy per byte; expected an energy"),
        ("750 W", ENERGY, "is a power"),
        ("640", ENERGY, "has no unit"),
        ("4 pj", ENERGY, "Did you mean pJ?"),
        ("0.4 fJ", ENERGY, "not a whole number of fJ"),
        ("20", TIME, "has no unit"),
        ("0.88", SHARE, "has no unit; expected a percentage"),
        ("400 gb/s", RATE, "Did you mean GB/s or Gb/s?"),
        ("64M", SIZE, "Did you mean MB?"),
        ("4k", COUNT, "unknown unit"),
        ("2 thousand", COUNT, "unknown unit"),
        ("1,935 GHz", FREQUENCY, "Use a decimal point and no commas"),
        ("-1 GB", SIZE, "is negative"),
        ("4096.5", COUNT, "not a whole number"),
        ("0.4 ps", TIME, "not a whole number of ps"),
        ("1e999999999", SIZE, "cannot read"),
        ("nan", SIZE, "cannot read"),
        ("", SIZE, "cannot read"),
    ],
)
def test_errors_name_the_cause(text, dimension, message):
    with pytest.raises(InputError) as caught:
        parse_quantity(text, dimension)
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("shown", "expected"),
    [
        (format_bytes(0), "0 B"),
        (format_bytes(4096), "4 KiB"),
        (format_bytes(35 * 2**20), "35 MiB"),
        (format_bytes(216 * 10**9), "216 GB"),
        (format_bytes(256_000), "256 kB"),
        (format_bytes(14_139_654_144), "14.14 GB"),
        (format_bytes(999_999_999), "1 GB"),
        (format_time(0), "0 s"),
        (format_time(517), "517 ps"),
        (format_time(12_400_000), "12.4 us"),
        (format_time(90 * 10**12), "90 s"),
        (format_rate(6.16e12), "6.16 TB/s"),
    ],
)
def test_formatting(shown, expected):
    assert shown == expected


@seeded
@given(st.integers(0, 10**24))
def test_no_digit_is_lost(value):
    whole, fraction = divmod(value, 10**12)
    assert parse_quantity(f"{whole}.{fraction:012} TB", SIZE) == value
    assert parse_quantity(f"{whole}.{fraction:012}s", TIME) == value
    assert parse_quantity(f"{8 * value} bps", RATE) == value


@seeded
@given(st.integers(0, 10**18), dimensions)
def test_what_is_shown_reads_back_to_four_digits(value, dimension):
    read_back = parse_quantity(format_quantity(value, dimension), dimension)
    assert abs(read_back - value) * 2000 <= value


@seeded
@given(st.text() | st.text("0123456789.,_e+- %/kMGiBbsn", max_size=12), dimensions)
def test_any_text_is_read_or_refused(text, dimension):
    try:
        value = parse_quantity(text, dimension)
    except InputError:
        return
    assert value >= 0

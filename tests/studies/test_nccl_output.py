"""The options, releases and logs of nccl-tests."""

import random
import re
from pathlib import Path

import pytest

import maiaray
from maiaray import InputError
from maiaray.studies.measurements.reader import read_measurements
from tests.helpers.paths import FIXTURES

OUTPUTS = FIXTURES / "nccl"
SPLIT, DEBUG = ((OUTPUTS / f"{name}_all_reduce.txt").read_text() for name in ("split", "debug"))
CLEAN = re.sub("host0:100.*\n", "", DEBUG)
ROWS = [(8, 1 << 20, 30e-6), (8, 16 << 20, 140e-6), (8, 64 << 20, 400e-6)]


def saved(text, name="all_reduce.txt"):
    Path(name).write_text(text)
    return name


def rows_of(file):
    return [(row.case.chips, row.case.size_bytes, row.time_s) for row in read_measurements(file)]


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("split", [(2, 1 << 20, 20e-6), (2, 16 << 20, 75e-6)]),
        ("debug", ROWS),
        ("indented", ROWS[:1]),
    ],
)
def test_groups_logs_and_indents(name, rows):
    assert rows_of(OUTPUTS / f"{name}_all_reduce.txt") == rows


@pytest.mark.parametrize(("name", "cause"), [("cputime", "CPU's time"), ("wrong", "test failed")])
def test_a_time_that_is_no_collectives_is_refused(call, name, cause):
    status, _, error = call("validate", "--system=h100", f"{OUTPUTS}/{name}_all_reduce.txt")
    assert (status, cause in error) == (2, True)


@pytest.mark.parametrize("seed", range(12))
def test_the_log_may_come_between_any_pieces_of_a_row(seed):
    draw = random.Random(seed)
    host = draw.choice(["host0", "3f2a91", "gpu-7"])
    logs = ["", f"{host}:1:2 [0] NCCL INFO all_gather_perf 5 6\n"]
    logs += [f"\n[2025-01-02 03:04:05] {host}:1:2 [0] net.cc:12 NCCL WARN 4 slow\n"]
    text = CLEAN.replace("host0", host)
    text = re.sub(r"(-1|\d      0)(?=\s)", lambda end: end[0] + draw.choice(logs), text)
    prefix = draw.choice(["", "[1,0]<stdout>:", "[job@1,0]<stdout>: ", " 0: ", "[0] "])
    assert rows_of(saved("".join(prefix + line for line in text.splitlines(True)))) == ROWS


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace("#wrong", "error").replace("      0", "  2e-07").replace("Group  0 ", ""),
        CLEAN.replace("#wrong", "#wrong i_min i_max").replace("      0", "      0  7.5  9.5"),
        re.sub("(?m)      0$", "    N/A  2025-01-02 03:04:05", CLEAN),
        CLEAN + "# Avg bus bandwidth    : 188.1 FAILED\n",
        "# Blocking Enabled: wait and barrier after each outer iteration (-n)\n" + CLEAN,
    ],
    ids=range(5),
)
def test_other_columns_and_harmless_options(text):
    assert rows_of(saved(text)) == ROWS


def test_the_build_for_mpi_names_its_collective():
    assert rows_of(saved("$ mpirun all_reduce_perf_mpi\n" + CLEAN, "all_gather.txt")) == ROWS


@pytest.mark.parametrize(
    ("text", "name", "cause"),
    [
        (CLEAN.replace("293.60      0\n", "293.60  1e+06\n"), "all_reduce", "line 17: the test f"),
        (CLEAN.replace("agg iters: 1", "agg iters: 16"), "all_reduce", "line 1: .*`-m`"),
        ("# Blocking Enabled: wait for completion\n" + CLEAN, "all_reduce", "`-z`"),
        (SPLIT.replace("7 Group  3", "7 Group  0"), "all_reduce", "groups that differ"),
        (re.sub("#  Rank  [4-7].*", "#", CLEAN), "all_reduce", "not that of all-reduce on 4"),
        (CLEAN, "all_gather", "not that of all-gather on 8"),
        (CLEAN, "all_reduce_and_all_gather", "nothing says which"),
        (CLEAN, "alltoallv", "no collective `alltoallv`"),
        (DEBUG.partition("    140.0")[0], "all_reduce", "line 16: has no time"),
    ],
    ids=range(9),
)
def test_what_would_be_misread_is_refused(text, name, cause):
    with pytest.raises(InputError, match=cause):
        rows_of(saved(text, f"{name}.txt"))


def test_ranks_on_two_hosts_are_on_two_trays():
    file = saved(re.sub(r"host0( device  [4-7])", r"host1\1", SPLIT))
    row = maiaray.validate(measurements=[file], actors="none").to_json()["rows"][0]
    apart, close = (
        maiaray.collective("all-reduce", chips=chips, size="1MiB", dtype="fp16").time_s
        for chips in ([0, 4], [0, 1])
    )
    assert row["error"] == pytest.approx(apart / 20e-6 - 1)
    assert apart != pytest.approx(close)
    with pytest.raises(InputError, match="No row can run on h100"):
        maiaray.validate(measurements=[file], system="h100", actors="none")

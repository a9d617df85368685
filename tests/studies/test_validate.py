"""The emulator against the published figures, and against files of measurements."""

import json
import re
from pathlib import Path

import pytest

import maiaray
from maiaray.studies.paper.published import published_figures
from tests.helpers.paths import ROOT
from tests.helpers.run_results import read_rows
from tests.helpers.small_setups import SMALL_CHIP, TINY

MANUAL = (ROOT / "docs/reference/fidelity.md").read_text()
SMALL = {"overrides": SMALL_CHIP, "actors": "none"}
SMALL_FLAGS = ("--actors", "none", *(f"--set={each}" for each in SMALL_CHIP))


def test_the_quick_rows_are_within_their_tolerances(call):
    status, out, _ = call("validate", "--quick", "--json")
    result = json.loads(out)
    rows = {row["name"]: row for row in result["rows"]}
    assert (status, result["passed"], len(rows)) == (0, True, 12)
    for name, row in rows.items():
        assert row["error"] == pytest.approx(row["emulated"] / row["measured"] - 1)
        assert not (row["fitted"] and re.search("FP8|FP4|rings win", name))
        if row["kind"] == "P":
            assert -0.5 < row["error"] < 1 if "rings win" in name else abs(row["error"]) < 0.05
    for roof in result["curves"]["rooflines"].values():
        for point in roof["points"]:
            bound = min(roof["peak_flops_per_s"], point["intensity"] * roof["hbm_bytes_per_s"])
            assert 0 < point["flops_per_s"] < bound
    assert [row["name"] for row in read_rows(result["run_dir"], "validation")] == list(rows)


@pytest.mark.slow
def test_the_manual_has_the_whole_table():
    result = maiaray.validate()
    assert result.passed
    for row in result.rows:
        (line,) = [each for each in MANUAL.splitlines() if each.startswith(f"| {row.name} |")]
        assert f"| {row.emulated:,.4g}" in line
        assert ("| fit" in line) == row.fitted
    (qwen,) = [row for row in result.rows if "Qwen" in row.name]
    batch = int(re.search(r"batch of (\d+) explains", qwen.note)[1])
    rates = [
        maiaray.estimate("qwen2.5-7b", batch=n, context=16384, system="maia200-paper").tokens_per_s
        for n in (batch - 1, batch)
    ]
    assert rates[0] < 2434 <= rates[1]


@pytest.mark.slow
def test_another_chip_misses_and_the_status_says_so(call):
    status, out, error = call("validate", "--quick", "--set", "control.launch=2us")
    assert (status, out.count("MISSES")) == (1, 3)
    assert error.startswith("3 rows missed. The first: BF16 multiply of 113.5 MiB")


@pytest.mark.parametrize(
    ("key", "emulated", "error", "passed"),
    [
        ("fp8 peak", 91.3, -0.049, True),
        ("fp8 peak", 91.1, -0.051, False),
        ("crossover", 4.6, -0.489, True),
        ("crossover", 18.1, 1.011, False),
        ("crossover", None, None, False),
        ("bf16 large", 99, 0, True),
        ("bf16 large", 81, -0.1, False),
        ("later token", 33, 0.1, False),
        ("qwen", 1217, -0.5, None),
    ],
)
def test_how_a_row_is_judged(key, emulated, error, passed):
    row = published_figures()[key].judge(emulated)
    assert (row.error, row.passed) == (pytest.approx(error, abs=1e-3), passed)


def test_a_parameter_and_its_row_agree_that_it_is_fitted():
    fitted = {each.fields.get("fitted") for each in published_figures().values()} - {None}
    parameters = maiaray.load_system("maia200-paper").parameters
    timed = [each for each in parameters if not each.key.startswith(("energy.", "clock."))]
    assert fitted == {each.key for each in timed if "fitted" in each.source.lower()}


def test_errors_are_those_of_the_commands_and_spread_as_arithmetic_says(call):
    errors, lines = [0.0, 0.1, -0.2, 0.3, 0.5], ["dtype,m,n,k,time_s"]
    for m, error in enumerate(errors, 1):
        lines.append(
            f"fp8,{m},64,96,{maiaray.gemm(m, 64, 96, dtype='fp8', **SMALL).time_s / (1 + error)}"
        )
    Path("gemm.csv").write_text("\n".join(lines))
    time_s = maiaray.collective("all-reduce", chips=3, size=4096, dtype="fp16", **SMALL).time_s
    Path("sums.csv").write_text(f"op,chips,size_bytes,time_s\nall-reduce,3,4096,{time_s * 2}")
    multiplies, sums = maiaray.validate(["gemm.csv", "sums.csv"], **SMALL).errors
    spread = (multiplies.median, multiplies.p90, multiplies.max, multiplies.bias)
    assert spread == pytest.approx((0.2, 0.42, 0.5, 0.1), abs=1e-6)
    assert multiplies.worst[:3] == tuple(f"gemm {m} 64 96 fp8" for m in (5, 4, 3))
    assert (sums.rows, sums.bias, sums.fitted) == (1, pytest.approx(-0.5), False)

    command = ("validate", "--measurements", "gemm.csv", *SMALL_FLAGS, "--tolerance")
    assert call(*command, "0.51")[0] == 0
    status, out, error = call(*command, "25%")
    assert (status, error) == (1, "2 rows missed. The first: gemm 4 64 96 fp8.\n")
    assert "the median error of predictions is 20.0% for multiply" in out


def test_serving_rows_are_replays_and_a_row_that_cannot_run_is_reported(serving_cache):
    header = "model,tp,concurrency,input_tokens,output_tokens,ttft_ms,tpot_ms"
    Path("serving.csv").write_text(f"{header}\n{TINY},1,2,12,4,1,1\n{TINY},1,2,99999,4,,1\n")
    result = maiaray.validate("serving.csv", cache=serving_cache, **SMALL)
    load = {"count": 20, "concurrency": 2, "input_tokens": 12, "output_tokens": 4}
    run = maiaray.serve(TINY, **load, prefix_cache=False, cache=serving_cache, **SMALL)
    assert [row.emulated for row in result.rows] == [run.tpot_s["mean"], run.ttft_s["mean"], None]
    assert not result.passed
    assert result.rows[2].note == "serving.csv, line 3: Its requests are beyond the context."


def test_a_cache_may_begin_with_a_tilde(serving_cache, monkeypatch):
    monkeypatch.setenv("HOME", str(serving_cache))
    header = "model,tp,concurrency,input_tokens,output_tokens,tpot_ms"
    Path("serving.csv").write_text(f"{header}\n{TINY},1,2,12,4,1\n")
    maiaray.validate("serving.csv", cache="~", **SMALL)
    assert not Path("~").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--tolerance", "5%"], "--tolerance for --measurements"),
        (["--measurements", "none.csv"], "none.csv: no such file"),
        (["big.csv", "--tolerance", "much"], "--tolerance takes such as 25%"),
        (["big.csv", "--system", "h100", "--actors", "none"], "No row can run on h100.*line 2"),
    ],
)
def test_bad_input(call, arguments, message):
    Path("big.csv").write_text("op,chips,size_bytes,time_us\nall-reduce,16,64,1\n")
    status, _, error = call("validate", *arguments)
    assert status == 2
    assert re.search(message, error)

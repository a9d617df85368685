"""What `compare` concludes, and how results read."""

import json
import re
from importlib.metadata import version
from pathlib import Path

import pytest

import maiaray
from maiaray.analysis.figure_format import format_figure
from tests.helpers.run_results import read_json
from tests.helpers.small_setups import SMALL_CHIP, TINY

QUICK = {"overrides": SMALL_CHIP, "actors": "none"}


def generate(prompt=(1, 2, 3), **options):
    options = {"max_new_tokens": 2, "top_logits": 3} | options
    return maiaray.generate(TINY, prompt_tokens=list(prompt), **QUICK, **options)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return generate(out=tmp_path_factory.mktemp("whole"))


def test_two_layouts_agree_within_their_rounding(whole):
    sharded = generate(tp=2)
    found = maiaray.compare(whole, sharded)
    steps = zip(whole.top_logits, sharded.top_logits, strict=True)
    gap = max(abs(a[token] - b[token]) for a, b in steps for token in a.keys() & b.keys())
    assert (found.same_tokens, found.logit_difference) == (True, gap)
    assert found.finding.endswith(
        f"The tokens are the same. The logits are at most {gap:.3g} apart."
    )


def test_logits_count_only_until_the_runs_are_fed_different_tokens(whole):
    led_astray = generate(force_tokens=[whole.tokens[0] + 1], top_logits=211)
    assert led_astray.tokens[1] != whole.tokens[1]
    found = maiaray.compare(whole, led_astray)
    assert (found.same_tokens, found.logit_difference) == (False, 0)
    assert "The tokens differ." in found.finding


def test_nothing_is_said_of_answers_that_cannot_be_compared(whole):
    for other in (generate([4], max_new_tokens=1), maiaray.gemm(8, 8, 8)):
        found = maiaray.compare(whole, other)
        assert (found.same_tokens, found.logit_difference) == (None, None)


def test_damaged_sequences_are_bad_input(whole):
    file = Path(generate(max_new_tokens=1).run_dir, "run.json")
    description = read_json(file)
    description["result"]["sequences"] = [7]
    file.write_text(json.dumps(description))
    with pytest.raises(maiaray.InputError, match="its sequences cannot be read"):
        maiaray.compare(whole, file.parent)


def test_a_report_takes_a_result(whole):
    assert Path(maiaray.report(whole).path) == Path(whole.run_dir, "report.html")


def test_replays_are_compared_by_latency_and_throughput(call, serving_cache):
    load = {"count": 4, "input_tokens": 8, "output_tokens": 2, "cache": serving_cache, **QUICK}
    slow, quick = (maiaray.serve(TINY, rate=rate, **load) for rate in (10, 1e6))
    status, output, _ = call("compare", slow.run_dir, quick.run_dir)
    times = [format_figure("ttft_s", each.ttft_s["p90"]) for each in (slow, quick)]
    assert status == 0
    assert output.startswith(
        "At the 90th percentile, the first token goes from {} to {}.".format(*times)
    )
    assert re.search(r"^ttft_s.p90 +{} +{}$".format(*times), output, re.M)
    assert "\ntokens_per_s_per_chip " in output


def test_a_narrow_terminal_loses_no_cell(call, monkeypatch):
    monkeypatch.setenv("COLUMNS", "30")
    faults = ["link-down=0:1", "link-delay=0:2:1us"]
    runs = [maiaray.traffic("flow", chips=4, size=64, faults=each) for each in ([], faults)]
    output = call("compare", *(each.run_dir for each in runs))[1]
    assert re.search(r"^faults +- +link-down=0:1, link-delay=0:2:1us$", output, re.M)


@pytest.mark.parametrize(
    ("name", "value", "shown"),
    [
        ("time_s", 1.488e-5, "14.88 us"),
        ("ttft_s.p90", 0.02, "20 ms"),
        ("tokens_per_s", 30437.2, "30,437"),
        ("tokens_per_s_per_user", 56.661, "56.66"),
        ("flops_per_s", 7.801e13, "78.01 TFLOP/s"),
        ("busbw_bytes_per_s at 1 KiB", 3.5e8, "350 MB/s"),
        ("hbm_per_chip_bytes.kv", 20 << 30, "21.47 GB"),
        ("energy_by_part_j.tile_sram", 0.25, "0.25 J"),
        ("best.rate", None, "none"),
    ],
)
def test_a_figure_has_the_unit_of_its_name(name, value, shown):
    assert format_figure(name, value) == shown


def test_a_sweep_shows_times_as_times(call):
    Path("gemm.yaml").write_text("{command: gemm, m: 8, n: 8, k: 8}")
    output = call("sweep", "gemm.yaml", "--over", "control.launch=10us,20us")[1]
    assert re.match(r"time_s goes from 2\d\.\d+ us at", output)
    assert re.search(r"^10us +1\d\.\d+ us", output, re.M)


def test_few_draws_come_with_a_warning(call):
    output = call("gemm", "8", "8", "8", "--uncertainty", "--draws", "8", "--actors", "none")[1]
    assert "wider than they need be" in output


def test_the_sizes_of_an_estimate_are_all_decimal(call):
    output = call("estimate", str(TINY), "--context", "512")[1]
    assert re.search(r"^In HBM .* of weights, 98.3 kB of KV cache$", output, re.M)


def test_the_rate_of_traffic_leaves_out_the_background(call):
    Path("other.csv").write_text("source,target,size\n8,12,1GB\n")
    flow = ("traffic", "flow", "--chips", "0,4", "--size", "1MiB")
    alone, beside = call(*flow)[1], call(*flow, "--background", "other.csv")[1]
    assert alone.splitlines()[0] == beside.splitlines()[0]
    assert "packets with the background's" in beside


def test_the_version_and_whole_sentences_of_help(call):
    status, output, _ = call("--version")
    assert (status, output.split()[:2]) == (0, ["maiaray", version("maiaray")])
    assert "..." not in call("--help")[1].partition("Commands:")[2]

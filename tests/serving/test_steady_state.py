"""A plan's rate can be kept up, whatever the length of the sample that it was given."""

import json
from operator import attrgetter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import maiaray
from maiaray import InputError
from maiaray.serving.engine.policies import SchedulerConfig
from maiaray.serving.engine.steady_state import drift_of
from maiaray.serving.metrics.figures import Prices, performance_of
from maiaray.serving.metrics.latencies import Targets
from maiaray.serving.workload.requests import NONE
from maiaray.serving.workload.synthetic import (
    Recipe,
    at_rate,
    generate_requests,
    own_rate,
    repeat_log,
)
from tests.helpers.fake_executor import ROW_NS, STEP_NS, SWAP_NS, finished, replayed, requests_of
from tests.helpers.run_results import read_rows
from tests.helpers.small_setups import SMALL_CHIP, TINY

SLOW = (*SMALL_CHIP, "control.launch=1us", "hbm.bandwidth=3GB/s")
ENGINE = {"max_batch": 8, "chunk_tokens": 32, "overrides": SLOW}
LENGTHS = {"input_tokens": "10:30", "output_tokens": "4:12"}
LOADS = {
    "tight": (LENGTHS, {"ttft": "1ms", "tpot": "170us"}),
    "patient": (LENGTHS, {"ttft": "10s"}),
    "no target for the queue": (LENGTHS, {"tpot": "1ms"}),
    "bursts": (LENGTHS | {"burstiness": 1.5}, {"ttft": "5ms"}),
    "long pauses": (
        LENGTHS | {"turns": (2, 3), "turn_tokens": 8, "pause": (0.1, "0.2s")},
        {"ttft": "20ms"},
    ),
}


@pytest.fixture
def plan(serving_cache):
    one = {"chips": 1, "layouts": "tp=1", "formats": "own", "tightenings": 0, "actors": "none"}
    return lambda *log, **options: maiaray.plan(
        TINY, *log, **ENGINE | one | options, cache=serving_cache
    )


@pytest.fixture
def serve(serving_cache):
    return lambda *log, **options: maiaray.serve(
        TINY, *log, **ENGINE | options, cache=serving_cache
    )


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "patient")) for name in LOADS]
)
def test_the_rate_is_the_same_for_any_count_and_a_long_run_holds_it(name, plan, serve):
    load, targets = LOADS[name]
    few, many = (plan(**load, **targets, count=count) for count in (100, 20_000))
    assert few.best.rate == pytest.approx(many.best.rate, rel=0.05)
    assert few.caveats == ()

    def holds(share):
        rate = share * few.best.rate
        run = serve(**load, **targets, count=40_000, rate=rate, seed=5, detail="summary")
        rows = read_rows(run.run_dir, "requests")
        last = max((row for row in rows if row["parent"] is None), key=lambda row: row["request"])
        keeps_up = last["admitted_ns"] - last["arrival_ns"] < 0.02 * last["arrival_ns"]
        met = (getattr(run, f"{key}_s")["p90"] <= each for key, each in run.targets_s.items())
        return keeps_up and all(met)

    assert (holds(0.97), holds(1.1)) == (True, False)


def test_a_short_log_is_planned_as_traffic_that_goes_on(plan, serve, call):
    lines = [f"{n / 10},{16 + n},{4 + n % 5}" for n in range(10)]
    Path("log.csv").write_text("\n".join(["arrival_s,input_tokens,output_tokens", *lines]))
    best, log = attrgetter("best", "log")(plan("log.csv", ttft="1s"))
    assert (log.requests, log.span_s) == (10, 0.9)
    saturated = serve("log.csv", repeat_to=3000, concurrency=50, warm_up=1000)
    assert 0.97 < best.rate / saturated.requests_per_s < 1.01
    status, out, _ = call("serve", *best.serve_args, "--json")
    served = json.loads(out)
    assert (status, served["ttft_s"]["p90"]) == (0, best.ttft_s)
    assert served["tokens_per_s_per_watt"] == best.tokens_per_s_per_watt
    assert best.tokens_per_s_per_chip == pytest.approx(6 * best.rate, rel=0.01)


def test_a_plan_is_for_the_time_in_which_a_fault_lasts(plan):
    two = {"chips": 2, "pools": 1, "ttft": "1s", **LENGTHS}
    whole, failed = plan(**two).best, plan(**two, faults="chip-down=1@2h..3h").best
    assert failed.rate == pytest.approx(whole.rate / 2, rel=0.04)
    assert "chip-down=1" in failed.serve_args


def test_traffic_that_would_never_settle_is_refused(plan, monkeypatch):
    monkeypatch.setattr("maiaray.serving.planning.traffic.MOST_REQUESTS", 20_000)
    with pytest.raises(InputError, match="over 20,000 requests to reach a steady state"):
        plan(**LENGTHS, turns=2, pause="1h", ttft="1s")


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(-3, 9)), max_size=12), st.integers(1, 40))
def test_a_repeated_log_is_the_log_written_out_again_and_again(later, arrivals):
    rows = [(0, 5, 1, NONE, 0)]
    for gap, choice in later:
        parent = NONE if choice < 0 else choice % len(rows)
        rows.append((rows[-1][0] + 100 * gap, len(rows) + 5, 1, parent, gap))
    blocks = [[n] * -(-row[1] // 8) for n, row in enumerate(rows)]
    found = repeat_log(requests_of(*rows, blocks=blocks), arrivals)
    expected, roots = [], 0
    while roots < arrivals:
        places = {}
        for n, (*_, parent, _) in enumerate(rows):
            if roots < arrivals if parent == NONE else parent in places:
                roots, places[n] = roots + (parent == NONE), len(expected)
                expected.append((n, places.get(parent, NONE)))
    assert list(zip(found.row, found.parent, strict=True)) == expected
    assert found.prefixes.ids.tolist() == [each for n, _ in expected for each in blocks[n]]
    assert len(set(found.session)) == arrivals
    assert (np.diff(found.arrival_ns[found.parent == NONE]) >= 0).all()


@pytest.mark.parametrize("tokens", [False, True])
def test_repeating_a_log_keeps_its_rate_and_invents_no_prefix_hit(tokens):
    log = requests_of((0, 17, 1), (10**6, 17, 1), (4 * 10**6, 17, 1), blocks=[[1, 2, 3]] * 3)
    if tokens:
        log = type(log)(**vars(log) | {"prefixes": None, "prompts": [list(range(17))] * 3})
    again = repeat_log(log, 12)
    assert own_rate(again, 3) == own_rate(log) == 500
    assert replayed(again)["hit_tokens"].tolist() == [0, 16, 16] * 4


def test_after_a_warm_up_the_figures_are_those_of_arithmetic():
    """One at a time, each for ten steps of a joule, and a pause of as long."""
    busy_ns = 10 * (STEP_NS + ROW_NS)
    requests = generate_requests(Recipe(50, (1, 1), (10, 10)), 0)
    feeder = finished(at_rate(requests, 1e9 / (2 * busy_ns), 0, 0, 10), warm_up=10)
    found = performance_of(feeder, Targets(), Prices())
    static_watts = feeder.engine.deployment.kinds[0].power.static_watts
    assert found.measured_s == pytest.approx(40 * 2 * busy_ns / 1e9)
    assert found.tokens_per_s == pytest.approx(10e9 / (2 * busy_ns))
    assert found.power_w == pytest.approx(found.tokens_per_s + static_watts)


@pytest.mark.parametrize("load", [0.5, 1.05, 2])
def test_the_queue_grows_by_the_overload(load):
    requests = generate_requests(Recipe(3000, (1, 1), (10, 10)), 0)
    rate = load * 1e9 / (10 * (STEP_NS + ROW_NS))
    feeder = finished(
        at_rate(requests, rate, 0, 0, 1000),
        scheduling=SchedulerConfig(max_batch=1),
        checked=False,
        warm_up=1000,
    )
    excess = max(1 - 1 / load, 0)
    assert drift_of(feeder.table, *feeder.snapshots, 512) == pytest.approx([excess] * 2, abs=1e-3)


def test_a_queue_that_grows_is_not_hidden_by_a_warm_up(call, serving_cache):
    """At twice the rate that is served, request n waits for n halves of a request's time."""
    busy_s = 10 * (STEP_NS + ROW_NS) / 1e9
    requests = at_rate(generate_requests(Recipe(3000, (1, 1), (10, 10)), 0), 2 / busy_s, 0, 0, 1000)
    feeder = finished(
        requests, scheduling=SchedulerConfig(max_batch=1), checked=False, warm_up=1000
    )
    found = performance_of(feeder, Targets(ttft_s=750 * busy_s), Prices())
    assert found.ttft_s["max"] == pytest.approx(1500 * busy_s, rel=0.001)
    assert found.attainment == pytest.approx(1000 / 2500, rel=0.01)
    assert found.requests_per_s == pytest.approx(1 / busy_s, rel=0.01)
    flags = "--count 900 --warm-up 300 --input-tokens 9 --output-tokens 4 --max-batch 8"
    flags += f" --chunk-tokens 32 --cache {serving_cache} --set {' --set '.join(SLOW)} --rate"
    outputs = [call("serve", str(TINY), *flags.split(), rate)[1] for rate in ("100", "1e5")]
    assert ["Not steady" in each for each in outputs] == [False, True]


def test_after_a_warm_up_the_prefix_cache_spills_as_after_long_service():
    rows = [(n * 10**6, 16, 1) for n in range(20)]
    log = requests_of(*rows, blocks=[[2 * n, 2 * n + 1] for n in range(20)])
    options = {"blocks": 10**6, "host_blocks": 10}
    cold, warm = (finished(log, **options, warm_up=each).table for each in (0, 5))
    full = finished(log, **options | {"blocks": 8}).table
    assert (warm["end_ns"] - cold["end_ns"]).tolist() == [4 * SWAP_NS] * 20
    assert warm["end_ns"][2:].tolist() == full["end_ns"][2:].tolist()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"warm_up": 5}, "all at once"),
        ({"warm_up": 5, "concurrency": 6}, "no larger than the warm-up"),
        ({"warm_up": 10, "rate": 1}, "--warm-up takes"),
        ({"warm_up": 5, "rate": 1, "values": True}, "does not go with --values"),
        ({"repeat_to": 20}, "repeats a log"),
    ],
)
def test_bad_input(options, message, serve):
    with pytest.raises(InputError, match=message):
        serve(**LENGTHS, count=10, **options)

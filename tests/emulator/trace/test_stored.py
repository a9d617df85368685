"""Files that users already have stay readable. The fixtures are never regenerated."""

import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import maiaray
from tests.helpers.paths import FIXTURES
from tests.helpers.run_results import read_json

TIME_PS = 3_147_968
ROWS = {
    "buffers": 5,
    "flows": 2,
    "instructions": 32,
    "links": 2,
    "messages": 4,
    "operands": 28,
    "operations": 2,
    "packets": 6,
    "routing": 0,
}


@pytest.fixture(autouse=True)
def _copy(_work_in_tmp_path):
    """Reports and exports are written into a run's folder."""
    shutil.copytree(FIXTURES / "stored" / "v1", "v1")


def test_every_table_of_a_run_opens():
    run = maiaray.open_run("v1/run")
    tables = {name: run.table(name) for name in run.tables}
    assert {name: len(tables[name]) for name in ROWS} == ROWS
    assert not run.partial
    assert run.description["result"]["digest"] == "db475ef66662165f"
    assert max(tables["instructions"]["end_ps"].to_pylist()) == TIME_PS
    assert set(tables["messages"]["delivered_ps"].to_pylist()) == {1_590_001, 2_293_642}
    assert sorted(tables["links"]["link"].to_pylist()) == ["0:1", "1:0"]
    assert run.join("operations", "links", where={"chip": 0})["link"].to_pylist() == ["0:1"]


def test_a_run_is_reported():
    report = maiaray.report("v1/run")
    assert report.exact
    assert report.time_ps == sum(report.critical_path_ps.values()) == TIME_PS
    assert "maia200" in Path(report.path).read_text(encoding="utf-8")


def test_a_run_is_exported():
    events = read_json(maiaray.export("v1/run").path)["traceEvents"]
    end_us = max(each["ts"] + each["dur"] for each in events if each["ph"] == "X")
    assert end_us == pytest.approx(TIME_PS / 1e6, abs=2e-3)
    folder = maiaray.export("v1/run", "parquet").path
    assert {name: len(pq.read_table(f"{folder}/{name}.parquet")) for name in ROWS} == ROWS


def test_a_system_file_loads():
    system = maiaray.load_system("v1/my-chip.yaml")
    hbm = system.hbm
    assert (system.name, system.tray.chips, system.nic.latency_ps) == ("my-chip", 2, 500_000)
    assert (hbm.capacity_bytes, hbm.efficiency_ppm) == (141 * 10**9, 900_000)
    assert system.fabric.link_bandwidth_bytes_per_s == 25 * 10**9
    assert system.clock.cluster_percent == (100, 100, 50, 100)
    (bandwidth,) = (each for each in system.parameters if each.key == "hbm.bandwidth")
    assert (bandwidth.value, bandwidth.range, bandwidth.tag) == (4.8e12, (4e12, 5e12), "A")


def test_a_workload_file_runs_and_is_compared_with_the_stored_run():
    result = maiaray.run("v1/all_reduce.yaml")
    assert (result.correct, result.size_bytes) == (True, 16384)
    assert maiaray.open_run(result).description["settings"]["faults"] == ["slow-chip=1:0.5"]
    comparison = maiaray.compare("v1/run", result.run_dir)
    assert comparison.time_s == pytest.approx((TIME_PS / 1e12, result.time_s))
    assert {"hbm.bandwidth", "hbm.latency"} <= {each.key for each in comparison.settings}

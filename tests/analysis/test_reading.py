"""The reader: its joins, the manual's recipes, and runs that are not whole."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import maiaray
from maiaray import InputError
from tests.helpers.paths import ROOT
from tests.helpers.run_results import picoseconds, read_json, read_rows, read_table
from tests.helpers.small_setups import SMALL_CHIP, TINY

PAGE = (ROOT / "docs/guides/analysis.md").read_text(encoding="utf-8")
KERNEL = "workloads/kernels/multiply_and_send.py"


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    return maiaray.run(KERNEL, out=tmp_path_factory.mktemp("run"))


@pytest.fixture
def copy(sample):
    return Path(shutil.copytree(sample.run_dir, "copy"))


def test_the_manuals_recipes():
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)), names)
    expected = dict.fromkeys((0, 1), 0)
    for row in read_rows(names["result"].run_dir, "operations"):
        expected[row["chip"]] += row["tensor_cycles"]
    assert any(expected.values())
    for each in ("pandas", "polars", "duckdb"):
        assert dict.fromkeys((0, 1), 0) | names[f"with_{each}"] == expected
    assert set(names["links"]["link"].to_pylist()) >= {"0:1"}
    assert names["path"]["end_ps"][-1].as_py() == picoseconds(names["result"].time_s)


def test_a_command_does_not_wait_for_pandas():
    command = [sys.executable, "-X", "importtime", "-m", "maiaray", "gemm", "8", "8", "8"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "pyarrow.lib" in imports
    assert "pandas.core" not in imports


def test_joins_of_a_kernel_agree_with_a_search_by_hand(sample):
    run = maiaray.open_run(sample)
    instructions, messages = (read_rows(sample.run_dir, n) for n in ("instructions", "messages"))
    lines = run.join("operations", "lines", where={"chip": 0}).to_pylist()
    own = [each for each in instructions if each["chip"] == 0]
    assert sum(each["cycles"] for each in lines) == sum(each["cycles"] for each in own) > 0
    send = next(each for each in own if each["opcode"] == "send")
    found = run.join("lines", "messages", where={"line": send["line"], "chip": 0})
    assert len(found) == sum(each["chip"] == 0 for each in messages) > 0
    with pytest.raises(InputError, match="to a later one"):
        run.join("links", "messages")
    with pytest.raises(InputError, match="Only serve has requests"):
        run.join("requests", "steps")


@pytest.mark.parametrize("detail", ["ops", "packets"])
def test_a_message_between_racks_joins_the_links_on_its_way(detail):
    run = maiaray.open_run(maiaray.traffic("flow", chips="1,50", size="64KiB", detail=detail))
    links = run.join("messages", "links")["link"].to_pylist()
    assert sorted(links) == ["1:rack0", "rack0:spines", "rack1:50", "spines:rack1"]


@pytest.mark.parametrize("values", [False, True])
def test_a_request_joins_its_steps_and_with_values_its_messages(values, serving_cache):
    result = maiaray.serve(
        TINY,
        count=2,
        input_tokens=16,
        output_tokens=3,
        concurrency=1,
        prefill="tp=1",
        decode="tp=1",
        chunk_tokens=32,
        max_batch=8,
        values=values,
        actors="none",
        overrides=SMALL_CHIP,
        cache=serving_cache,
    )
    run = maiaray.open_run(result)
    steps = run.join("requests", "steps", where={"request": 1}).to_pylist()
    assert [(each["replica"], each["steps"]) for each in steps] == [(0, 1), (1, 2)]
    assert steps[0]["start_ns"] == read_rows(result.run_dir, "requests")[1]["arrival_ns"]
    assert maiaray.export(result).counts["slices"] >= 2 * 3 + 4
    if not values:
        with pytest.raises(InputError, match="needs serve --values"):
            run.join("requests", "operations")
        return
    sent = run.join("requests", "messages", where={"request": 1})["size_bytes"].to_pylist()
    assert sum(sent) == result.kv_transfer_bytes / 2
    assert run.join("requests", "links")["link"].to_pylist() == ["0:1", "0:1"]
    assert len(set(run.join("requests", "operations")["launch"].to_pylist())) == 2 * 4


def test_parquet_has_every_row(sample, tmp_path):
    exported = maiaray.export(sample, "parquet", out=tmp_path / "tables")
    for name in maiaray.open_run(sample).tables:
        table = pq.read_table(Path(exported.path, f"{name}.parquet"))
        assert table.to_pylist() == read_table(sample.run_dir, name).to_pylist()
    assert exported.counts["instructions"] == sample.instructions


def described(**changes):
    def change(folder):
        (folder / "run.json").write_text(json.dumps(read_json(folder / "run.json") | changes))

    return change


def rewritten(change, name="instructions.arrow"):
    return lambda folder: (folder / name).write_bytes(change((folder / name).read_bytes()))


@pytest.mark.parametrize("command", ["report", "export", "compare"])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "run.json").unlink(), "is not a run"),
        (lambda folder: (folder / "messages.arrow").unlink(), "messages.arrow is missing"),
        (rewritten(lambda data: data[:-50], "run.json"), "run.json is damaged"),
        (rewritten(lambda data: data[: len(data) // 2]), "instructions.arrow is damaged"),
        (rewritten(lambda data: data[:3000] + b"\x07\x07" + data[3002:]), "arrow is damaged"),
        (described(format=2), "format 2.*Upgrade"),
        (described(launches=[7]), "`launches` is missing or of the wrong kind"),
        (described(launches=[]), "do not agree"),
    ],
)
def test_what_is_no_whole_run_gets_a_clear_message(command, damage, message, copy, call):
    damage(copy)
    status, out, error = call(command, *["copy"] * (1 + (command == "compare")))
    assert (status, out) == (2, "")
    assert re.search(message, error)
    assert not [*copy.glob("*.html"), *copy.glob("trace*")]


def test_a_killed_service_says_how_many_requests_it_kept():
    run_dir = Path(maiaray.serve(TINY, count=7, input_tokens=8, output_tokens=2, out="cut").run_dir)
    described(status="partial", result=None, launches=[], checksums={})(run_dir)
    assert "Rows that it kept: 7 of requests" in maiaray.report(run_dir).finding


def test_a_run_whose_process_was_killed_gives_its_whole_batches(sample, copy):
    described(status="partial", result=None, launches=[], checksums={})(copy)
    for file in copy.glob("*.arrow"):
        data = file.read_bytes()
        file.write_bytes(data[: -18 - int.from_bytes(data[-10:-6], "little")] + b"\xff" * 6)
    with pytest.raises(pa.ArrowInvalid):
        read_table(copy, "instructions")
    run = maiaray.open_run(copy)
    assert (run.partial, len(run.table("instructions"))) == (True, sample.instructions)
    report = maiaray.report(copy)
    assert (report.partial, report.time_ps) == (True, picoseconds(sample.time_s))
    assert maiaray.export(copy).partial

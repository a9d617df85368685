"""Workload files run the command that they name, as its flags would."""

import json
import shutil
from pathlib import Path

import pytest

import maiaray
from maiaray import InputError
from maiaray.models.families.presets import PRESETS
from tests.helpers.paths import ROOT
from tests.helpers.run_results import read_json
from tests.helpers.small_setups import SMALL_CHIP, TINY

SHIPPED = sorted((ROOT / "workloads" / "models").glob("*.yaml"))
ESTIMATE = f"""format: 1
command: estimate
model: {TINY}
batch: 3
context: 20
tp: 2
set:
  chip.clusters: 2
  chip.tiles_per_cluster: 2
"""


def written(text, name="work.yaml", **options):
    Path(name).write_text(text, **options)
    return name


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    return maiaray.estimate(TINY, batch=3, context=20, tp=2, overrides=SMALL_CHIP, out=out).digest


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (ESTIMATE, {}),
        (ESTIMATE, {"encoding": "utf-16", "newline": "\r\n"}),
        (
            ESTIMATE.replace("batch: 3", "--Batch: '3'").replace(": 20", ": 2e1"),
            {"encoding": "utf-8-sig"},
        ),
        (ESTIMATE.partition("set:")[0] + f"set: {list(SMALL_CHIP)}\nweights:\n", {}),
    ],
)
def test_a_file_is_its_flags_however_it_is_saved(expected, text, options):
    assert maiaray.run(written(text, "my wörk.YML", **options)).digest == expected


def test_flags_win_over_the_file_and_add_to_its_settings(call, expected):
    file = written(ESTIMATE.replace("batch: 3", "batch: 9").replace("  chip.clusters: 2\n", ""))
    flags = ("--arg", "batch=3", "--set", "chip.clusters=2", "--out", "here", "--json")
    status, output, _ = call("run", file, *flags)
    assert (status, json.loads(output)["digest"]) == (0, expected)
    assert read_json("here/run.json")["settings"]["detail"] == "ops"
    assert call("run", file)[1].startswith("Step time")


def test_paths_are_found_beside_the_file():
    shutil.copytree(TINY, "elsewhere/model")
    text = """command: generate
model: model
prompt-tokens: [[14, 53, 74, 107, 58, 97, 197], [1]]
force_tokens: [[202], [3]]
max-new-tokens: 2
prefill: tp=1
decode: {tp: 2, first-chip: 48}
actors: none
"""
    result = maiaray.run(written(text, "elsewhere/work.yaml"))
    assert (result.tokens, len(result.sequences)) == ((202, 0), 2)
    assert read_json(f"{result.run_dir}/run.json")["chips"] == [0, 48, 49]


@pytest.mark.parametrize(
    ("text", "key", "value"),
    [
        ("command: gemm\nM: 1,024\nN: 8\nK: 8\nvalues: yes\nactors: none", "correct", True),
        (
            "command: collective\noperation: all-gather\nchips: [0, 5]\nsize: [1KiB, 2048]",
            "size_bytes",
            2048,
        ),
        ("command: traffic\npattern: incast\nchips: 3\nsize: 4KiB\nfault: loss=0.01", "flows", 2),
        (
            "command: run\nfile: workloads/kernels/sparse_multiply.py\narg: {kept: 4}",
            "correct",
            True,
        ),
        ("command: system\nsystem: maia300", "chips", 12_288),
    ],
)
def test_every_command_can_be_named(call, text, key, value):
    status, output, _ = call("run", written(text), "--json")
    assert (status, json.loads(output)[key]) == (0, value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("- estimate", "line 1: expected keys"),
        ("model: x", "`command` must be one of generate"),
        ("command: estimate", "needs the key `model`"),
        (ESTIMATE.replace("format: 1", "format: 2"), "line 1: .* format 1. Upgrade"),
        (ESTIMATE + "contxt: 5", "line 10: .*Did you mean `context`"),
        (ESTIMATE + "first_chip: 1\nfirst-chip: 2", "line 11: .*another spelling"),
        (ESTIMATE + "pp: two", "line 10: `pp` takes a whole number"),
        (ESTIMATE + "pp: 1.5", "a whole number"),
        (ESTIMATE + "pp: [1]", "one value, not a list"),
        (ESTIMATE + "pin: {a: 1}", "a value, not keys"),
        (ESTIMATE + "  hbm: {capacity: 1GB}", "with dots"),
        ("command: run\nfile: work.yaml", "not another workload"),
    ],
)
def test_a_mistake_is_named_with_its_line(text, message):
    with pytest.raises(InputError, match=f"work.yaml.*{message}"):
        maiaray.run(written(text))


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.stem)
@pytest.mark.slow
def test_the_shipped_workloads_run_on_one_layer(path):
    preset = path.read_text().partition("\nmodel: ")[2].split()[0]
    values = PRESETS[preset].values | {"num_hidden_layers": 1, "first_k_dense_replace": 0}
    model = written(json.dumps(values), "short.json")
    assert maiaray.run(f"workloads/models/{path.name}", {"model": model}).tokens_per_s > 0


@pytest.mark.slow
@pytest.mark.parametrize("name", ["two_pools", "chat", "agents"])
def test_the_shipped_serving_workloads_run_on_a_few_short_requests(name, serving_cache):
    few = {"model": "smollm2-135m", "count": 8, "input-tokens": 40, "output-tokens": 4}
    few |= {"cache": serving_cache, "actors": "none", "chunk-tokens": 64}
    if name == "two_pools":
        assert maiaray.run(f"workloads/serving/{name}.yaml", few).completed == 8
        return
    few |= {"chips": 2, "layout": "tp=1", "max-batch": 8}
    if name == "agents":
        # Beside such short turns, pauses of seconds would keep a million sessions open.
        few |= {"prefix-tokens": 16, "turn-tokens": 8, "pause": "1ms:5ms"}
    assert maiaray.run(f"workloads/serving/{name}.yaml", few).best.rate > 0

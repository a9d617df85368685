"""One declaration gives an option's flag, keyword, workload key and recorded setting."""

import inspect
import pydoc
import runpy
import subprocess
import sys
from pathlib import Path
from typing import get_args

import numpy as np
import pytest
import typer

import maiaray
from maiaray import InputError
from maiaray.api.options.conversions import as_flags
from maiaray.api.options.option import REQUIRED, flag_name, options_in
from maiaray.api.options.registry import COMMANDS
from maiaray.cli.main import make_app
from maiaray.emulator.trace.words import DETAILS
from tests.helpers.paths import ROOT
from tests.helpers.run_results import read_json
from tests.helpers.small_setups import SMALL_CHIP, TINY

WITH_KEYWORDS = [name for name, each in COMMANDS.items() if each.options and " " not in name]
LIMITED = [
    (name, key)
    for name in WITH_KEYWORDS
    for key, each in COMMANDS[name].options.items()
    if each.limits
]


def call_with(name, **options):
    """What is required is nonsense, since options are checked first. A sweep's runs check them."""
    function = getattr(maiaray, name)
    if name == "sweep":
        return function(ROOT / "workloads/kernels/scale_rows.py", "system=maia200", **options)
    parameters = inspect.signature(function).parameters.values()
    return function(**{each.name: "x" for each in parameters if each.default is REQUIRED} | options)


@pytest.mark.parametrize("name", WITH_KEYWORDS)
def test_help_and_signature_show_the_keywords_that_type_checkers_see(name):
    function = getattr(maiaray, name)
    (group,) = get_args(function.__annotations__["options"])
    parameters = inspect.signature(function).parameters
    keywords = {key for key, each in parameters.items() if each.kind >= each.KEYWORD_ONLY}
    assert keywords == options_in(group).keys()
    shown = pydoc.plain(pydoc.render_doc(function))
    assert all(f" {key}: " in shown for key in keywords)
    flags = {
        flag
        for each in typer.main.get_command(make_app()).commands[name].params
        for flag in each.opts
    }
    assert {f"--{flag_name(key)}" for key in keywords - {"progress", "pin"}} <= flags


def test_defaults_may_differ_between_commands():
    def default(function, key):
        return inspect.signature(function).parameters[key].default

    functions = (maiaray.generate, maiaray.serve, maiaray.plan)
    assert [default(each, "chunk_tokens") for each in functions] == [8192, 2048, (512, 2048)]
    assert [default(each, "detail") for each in (maiaray.run, maiaray.gemm)] == [
        "instructions",
        "ops",
    ]
    assert COMMANDS["gemm"].options["detail"].choices == DETAILS


@pytest.mark.parametrize("name", WITH_KEYWORDS)
def test_an_unknown_keyword_is_a_type_error(name):
    with pytest.raises(TypeError, match="unexpected keyword argument 'colour'"):
        call_with(name, colour=1)


def test_a_missing_keyword_is_a_type_error():
    with pytest.raises(TypeError, match=r"traffic\(\) missing .* 'size'"):
        maiaray.traffic("flow", chips=2)


def test_every_declared_range_is_enforced():
    assert len(LIMITED) > 60
    for name, key in LIMITED:
        least, most = COMMANDS[name].options[key].limits
        for value in (least - 1, 2 * most + 1, "1", float("nan")):
            with pytest.raises(InputError, match=f"--{flag_name(key)} takes a"):
                call_with(name, **{key: value}, **{"uncertainty": True} if key == "draws" else {})


def test_a_flag_a_keyword_and_a_key_are_recorded_alike(call):
    small = [word for each in SMALL_CHIP for word in ("--set", each)]
    call("estimate", str(TINY), *small, "--page-tokens", "8", "--no-checks", "--out", "flag")
    maiaray.estimate(
        TINY, overrides=SMALL_CHIP, page_tokens=np.int8(8), checks=False, out="keyword"
    )
    Path("w.yaml").write_text(f"command: estimate\nmodel: {TINY}\npage-tokens: 8\nchecks: no")
    maiaray.run("w.yaml", overrides=SMALL_CHIP, out="key")
    first, *others = (
        read_json(f"{each}/run.json")["settings"] for each in ("flag", "keyword", "key")
    )
    assert others == [first, first]
    assert {"page_tokens": 8, "checks": False, "tp": 1, "phase": "decode"}.items() <= first.items()
    assert not first.keys() & {"out", "address", "pod", "progress"}


def test_values_become_the_flags_that_give_them():
    values = {"tp": 1, "spill": False, "values": True, "pause": (0.5, "2s"), "kv": None}
    values |= {"overrides": {"hbm.capacity": "1GB"}, "replacements": Path("mine.py")}
    assert " ".join(as_flags(values, COMMANDS["serve"].options)) == (
        "--no-spill --values --pause 0.5s:2s --set hbm.capacity=1GB --replace mine.py"
    )


def test_the_reference_of_flags_is_current():
    script = runpy.run_path(str(ROOT / "scripts/generate_flag_reference.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["page"](), "Run `make docs`."


@pytest.mark.slow
def test_mypy_knows_the_keywords(tmp_path):
    lines = [
        "import maiaray",
        "reveal_type(maiaray.estimate('m', tp=2, seed=1, phase='prefill').tokens_per_s)",
        "maiaray.estimate('m', tp='2')",
        "maiaray.serve('m', colour=1)",
        "maiaray.traffic('flow', chips=2)",
    ]
    (tmp_path / "user.py").write_text("\n".join(lines))
    command = [sys.executable, "-m", "mypy", str(tmp_path / "user.py")]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False).stdout
    assert 'user.py:2: note: Revealed type is "float"' in output.replace("builtins.", "")
    assert 'user.py:3: error: Argument "tp"' in output
    assert 'user.py:4: error: Unexpected keyword argument "colour"' in output
    assert 'user.py:5: error: Missing named argument "size"' in output
    assert output.count(": error:") == 3

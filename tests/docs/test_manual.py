"""The manual's commands, links and Python names are those of the product."""

import ast
import inspect
import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest
import typer

import maiaray
from maiaray.cli.main import make_app
from tests.helpers.manual import PAGES, commands_in, page_named, stand_in_for_the_download
from tests.helpers.paths import ROOT

TEXTS = {page: page.read_text(encoding="utf-8") for page in PAGES}
NAMES = [str(page.relative_to(ROOT)) for page in PAGES]
JOBS = dict(re.findall(r"^## (.*?)\n(.*?)(?=^## |\Z)", TEXTS[page_named("jobs.md")], re.S | re.M))
SHIPPED = re.compile(r"(?:maiaray-source/)?((?:workloads|tests)/.*)")
MODULES = ("", ".lang", ".operators", ".collectives", ".extending", ".torch")
SLOW_JOBS = ("Size", "Prove", "Find", "Choose", "Place")


def parsed(arguments):
    """The values that the command's function would be given."""
    command = typer.main.get_command(make_app())
    while hasattr(command, "commands"):
        command, arguments = command.commands[arguments[0]], arguments[1:]
    return command.make_context("maiaray", list(arguments)).params


@pytest.mark.parametrize("page", PAGES, ids=NAMES)
def test_a_pages_commands_parse_and_name_what_is_shipped(page):
    commands = commands_in(TEXTS[page])
    assert len(commands) >= len(re.findall(r"^maiaray [a-z]+ +-", TEXTS[page], re.M))
    for arguments, _ in commands:
        values = parsed(arguments)
        for path in filter(None, map(SHIPPED.fullmatch, arguments)):
            assert (ROOT / path[1]).exists(), arguments
        system = values.get("system") or "maia200"
        if not system.endswith(".yaml"):
            maiaray.load_system(system, values.get("overrides") or ())


def test_commands_are_found_in_each_form_and_wrong_ones_do_not_parse():
    text = """```sh
.venv/bin/maiaray gemm 1 2 \\
    3  # status 2
ray exec cluster.yaml 'maiaray pod status'
ray job submit -- \\
    maiaray system "my chip.yaml"
pip install maiaray
```
"""
    expected = [(["gemm", "1", "2", "3"], 2), (["pod", "status"], 0)]
    assert commands_in(text) == [*expected, (["system", "my chip.yaml"], 0)]
    with pytest.raises(Exception, match="No such option"):
        parsed(["gemm", "1", "2", "3", "--colour", "red"])


@pytest.mark.parametrize(
    "job",
    [pytest.param(job, marks=[pytest.mark.slow] * job.startswith(SLOW_JOBS)) for job in JOBS],
)
def test_a_job_runs_and_shows_what_its_recipe_points_to(job, call, serving_cache, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(serving_cache))
    Path("workloads").symlink_to(ROOT / "workloads")
    stand_in_for_the_download()
    shown = ""
    for arguments, expected in commands_in(JOBS[job]):
        values = parsed(arguments)
        if not values.get("address"):
            status, output, errors = call(*arguments, *["--actors", "none"] * ("actors" in values))
            assert status == expected, errors
            shown += output
    assert shown
    for title in re.findall(r"`([A-Z][a-z]+(?: [a-z]+)*)`", JOBS[job]):
        assert title in shown


def anchors(text):
    prose = re.sub(r"^```.*?^```", "", text, flags=re.S | re.M)
    titles = re.findall(r"^#+ (.*)", prose, re.M)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in titles}


def test_every_link_leads_somewhere():
    broken = []
    for page, text in TEXTS.items():
        prose = re.sub(r"^```.*?^```", "", text, flags=re.S | re.M)
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)(?:#([^)\s]*))?\)", prose):
            target = (page.parent / path).resolve() if path else page
            if not target.exists() or (anchor and anchor not in anchors(target.read_text("utf-8"))):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken


@pytest.mark.parametrize("page", ["architecture.md", "token-path.md", "adding-a-layer.md"])
def test_the_internals_name_real_classes_and_files(page):
    text, package = TEXTS[page_named(page)], ROOT / "maiaray"
    source = "".join(each.read_text("utf-8") for each in package.rglob("*.py"))
    classes = set(re.findall(r"`([A-Z][a-z]\w+)[`.]", text))
    assert classes
    assert classes <= set(re.findall(r"^class (\w+)", source, re.M))
    for path in re.findall(r"`(?:maiaray/)?(\w+/[\w/.]*)`", text):
        assert (package / path).exists(), path


def section_of(module):
    return TEXTS[page_named("python.md")].split(f"\n## maiaray{module}\n")[1].split("\n## ")[0]


@pytest.mark.parametrize("module", MODULES)
def test_every_public_name_is_documented(module):
    # From the source, since PyTorch is optional.
    path = ROOT / f"maiaray{module}".replace(".", "/")
    source = (path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text("utf-8")
    listed = re.search(r"^__all__ = (\[.*?\])", source, re.S | re.M)
    public = ast.literal_eval(listed[1]) if module else maiaray.__all__
    assert set(public) <= set(re.findall(r"`(\w+)[`(]", section_of(module)))


@pytest.mark.parametrize("module", MODULES[:-1])
def test_the_documented_arguments_are_the_real_ones(module):
    calls = re.findall(r"`(\w+)\(([\w, =]*)\)`", section_of(module))
    assert calls
    for name, arguments in calls:
        real = inspect.signature(getattr(import_module(f"maiaray{module}"), name)).parameters
        words = re.findall(r"\w+=?", arguments)
        by_position = [each for each in words if not each.endswith("=")]
        leading = [each.name for each in real.values() if each.kind < each.VAR_POSITIONAL]
        assert by_position == leading[: len(by_position)], name
        assert {each.rstrip("=") for each in words} <= real.keys(), name


def test_the_package_lists_its_public_names_and_loads_its_modules():
    code = "import maiaray; maiaray.lang.Kernel; print(*dir(maiaray))"
    names = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert {*maiaray.__all__, *(each[1:] for each in MODULES[1:-1])} == {
        each for each in names if not each.startswith("__")
    }

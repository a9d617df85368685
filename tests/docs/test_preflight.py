"""What `make` says on a machine that cannot build the project."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers.paths import ROOT

SCRIPT = ROOT / "scripts" / "preflight.py"


def preflight(pretence: str) -> subprocess.CompletedProcess[str]:
    program = (
        f"import os, platform, runpy, sys, sysconfig; {pretence}; "
        f"runpy.run_path({str(SCRIPT)!r}, run_name='__main__')"
    )
    return subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=False
    )


def test_the_machine_that_built_the_project_passes() -> None:
    assert preflight("pass").returncode == 0


@pytest.mark.parametrize(
    ("pretence", "message"),
    [
        ("platform.system = lambda: 'Windows'", "Windows on"),
        (
            "platform.system = lambda: 'Darwin'; platform.machine = lambda: 'x86_64'",
            "macOS on x86_64 is not supported",
        ),
        ("sys.version_info = (3, 10, 13)", "too old: maiaray needs 3.11 or later"),
        ("platform.python_implementation = lambda: 'PyPy'", "only for standard CPython"),
        ("sys.modules['ensurepip'] = None", "no ensurepip module"),
        ("sysconfig.get_path = lambda _: '/nowhere'", "no Python.h in /nowhere"),
        ("os.environ['CC'] = 'absent-cc -O2'", "`absent-cc` was not found"),
        ("os.environ['CC'] = 'false'", "`false` cannot build a program"),
    ],
)
def test_each_lack_is_named_in_one_line(pretence: str, message: str) -> None:
    result = preflight(pretence)
    assert result.returncode == 2
    [line] = result.stderr.splitlines()
    assert message in line


@pytest.mark.parametrize(
    ("setting", "message"),
    [("CC=absent-cc", "`absent-cc` was not found"), ("PYTHON=absent", "absent was not found")],
)
def test_make_stops_before_it_creates_anything(tmp_path: Path, setting: str, message: str) -> None:
    venv = tmp_path / "venv"
    result = subprocess.run(
        ["make", "build", f"VENV={venv}", f"PYTHON={sys.executable}", setting],
        cwd=ROOT,
        env=os.environ | {"MAKEFLAGS": ""},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode != 0
    assert message in result.stderr
    assert not venv.exists()

"""Runs a kernel and checks its findings, and reads the files that a run leaves."""

import json
from pathlib import Path

import pyarrow as pa

import maiaray

TABLES = ("operations", "instructions", "operands", "messages", "flows", "packets", "links")


def run_clean(kernel, arguments=None, **options):
    """`maiaray.run`, for a kernel in which nothing may be found wrong."""
    result = maiaray.run(kernel, arguments, **options)
    assert result.finished, result.findings
    assert not result.findings
    return result


def fatal_finding(kernel, arguments=None, **options):
    """The one thing that stopped a kernel."""
    result = maiaray.run(kernel, arguments, **options)
    assert (result.finished, result.outputs) == (False, {})
    (finding,) = result.findings
    return finding


def read_json(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def read_table(folder, name):
    return pa.ipc.open_file(str(Path(folder, f"{name}.arrow"))).read_all()


def read_rows(folder, name):
    return read_table(folder, name).to_pylist()


def sorted_table(folder, name):
    table = read_table(folder, name)
    return table.sort_by([(column, "ascending") for column in table.column_names])


def picoseconds(time_s):
    return round(time_s * 1e12)

"""Every sort of file that users write, as their editors save it and as they type it."""

import codecs
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import maiaray
from maiaray.api.files.kernel import build_from_file
from maiaray.emulator.runtime.replay_graph import Kind
from maiaray.errors import InputError
from maiaray.inputs.text import as_text
from maiaray.inputs.user_code import UserFile
from maiaray.models.loading.config import read_config
from maiaray.replays.reader import read_workload
from maiaray.serving.workload.logs.reader import read_log
from maiaray.studies.measurements.reader import read_measurements
from tests.helpers.small_setups import TINY

CONFIG = (TINY / "config.json").read_text(encoding="utf-8")
LOG = "arrival_s,input_tokens,output_tokens\n0,1e3,5\n1.5,20,6\n"
MEASUREMENTS = "dtype,m,n,k,Time (\u00b5s)\nbf16,1e3,2,3,6.5\n"
FLOWS = "source,target,size,id\n1,2,1e3,a\n2,4,2 KiB,b\n"
SYSTEM = """\
format: 1
name: caf\u00e9
extends: maia200
hbm:
  capacity: 1e12
fabric:
  link_bandwidth: 400Gbps
"""
KERNEL = """\
from __future__ import annotations
from dataclasses import dataclass
from maiaray.lang import Kernel

@dataclass
class Options:
    name: str = "caf\u00e9"

def build(system):
    return Kernel(system, name=Options().name)
"""


def system(path):
    read = maiaray.load_system(path)
    return read.name, read.hbm.capacity_bytes, read.fabric.link_bandwidth_bytes_per_s


def workload(path):
    (bandwidth,) = (each for each in maiaray.run(path).parameters if each.key == "hbm.bandwidth")
    return bandwidth.value


def config(path):
    return read_config(path).max_context


def log(path):
    return read_log(path).input_tokens.tolist()


def measurements(path):
    return [(each.case.m, each.time_s) for each in read_measurements(path)]


def flows(path):
    nodes = (node for own in read_workload(path).nodes.values() for node in own)
    return sorted(node.size_bytes for node in nodes if node.kind == Kind.SEND)


def kernel(path):
    return build_from_file(path, maiaray.load_system(), {})[0].build().name


def family(path):
    return UserFile.read(path, "--family").names()["NAME"]


FILES = {
    "system.yaml": (system, SYSTEM, ("caf\u00e9", 10**12, 50 * 10**9)),
    "workload.yaml": (workload, "command: system\nset:\n  hbm.bandwidth: 3 TB/s\n", 3e12),
    "config.json": (config, CONFIG.replace('embeddings": 512', 'embeddings": 1.28e5'), 128_000),
    "log.csv": (log, LOG, [1000, 20]),
    "log.jsonl": (log, '{"input_tokens": 1e3, "output_tokens": 5}\n' * 2, [1000, 1000]),
    "gemm.csv": (measurements, MEASUREMENTS, [(1000, 6.5e-6)]),
    "flows.csv": (flows, FLOWS, [1000, 2048]),
    "matrix.cm": (flows, "Nodes 2\n0->1 start 0 size 1e3\n", [1000]),
    "kernel.py": (kernel, KERNEL, "caf\u00e9"),
    "family.py": (family, 'NAME = "caf\u00e9"\n', "caf\u00e9"),
}
SAVED = {
    "plain": lambda text: text.encode(),
    "mark and CRLF": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "CR, and none at the end": lambda text: text.strip().replace("\n", "\r").encode(),
    "UTF-16": lambda text: codecs.BOM_UTF16_LE + text.replace("\n", "\r\n").encode("utf-16-le"),
    "UTF-16 without a mark": lambda text: text.encode("utf-16-be"),
    "Windows-1252 and Ctrl-Z": lambda text: text.encode("cp1252") + b"\x1a",
}


def saved(name, content):
    path = Path("mes donn\u00e9es \u6570", f"my {name}")
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize("way", SAVED)
@pytest.mark.parametrize("name", FILES)
def test_a_file_reads_the_same_however_it_is_saved(name, way):
    read, text, expected = FILES[name]
    assert read(saved(name, SAVED[way](text))) == expected


@pytest.mark.parametrize(
    ("last", "more"),
    [("Total,3,6,30", []), ("Total:,,,30", []), ("sum,3,0,30", [30]), ("c,3,6,30", [30])],
)
def test_a_row_of_totals_is_no_flow(last, more):
    text = f"id,source,target,size\na,1,2,10\nb,2,4,20\n{last}\n"
    assert flows(saved("flows.csv", text)) == [10, 20, *more]


def test_a_config_may_repeat_a_key_but_not_contradict_it():
    assert config(saved("c.json", '{"max_position_embeddings": 512,\n' + CONFIG[1:])) == 512
    text = '{"rope_scaling": {"factor": 4},\n"rope_scaling": null,' + CONFIG[1:]
    with pytest.raises(InputError, match=r"c\.json, line 2: `rope_scaling` is given twice"):
        config(saved("c.json", text))


@pytest.mark.parametrize(
    ("start", "place"),
    [
        ('{\n\n"rope_interleaved": true,', ", line 3"),
        ('{"rope_scaling": {\n"type": "dynamic"},', ", line 2"),
        ('{"other": {"rope_interleaved": 0},\n"rope_interleaved": true,', ""),
    ],
)
def test_a_wrong_field_has_its_line_if_that_is_certain(start, place):
    with pytest.raises(InputError, match=rf"c\.json{place}: `rope_"):
        config(saved("c.json", start + CONFIG[1:]))


def test_a_path_in_a_workload_may_begin_with_a_tilde(monkeypatch):
    monkeypatch.setenv("HOME", str(saved("config.json", CONFIG).parent.absolute()))
    result = maiaray.run(saved("w.yaml", "command: estimate\nmodel: ~/my config.json\ncontext: 4"))
    assert result.parameters == maiaray.estimate(TINY, context=4).parameters


@given(st.text(st.characters(exclude_categories=("Cc", "Cs", "Cf"))), st.booleans())
def test_utf8_is_never_taken_for_another_encoding(text, declares_another):
    text = "# coding: cp1252\n" * declares_another + text
    assert as_text("file", text.encode()) == text

"""A batch is data: whatever its bytes, it is decoded or refused with a clear error."""

import re
from pathlib import Path

import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import maiaray
from maiaray import HostError
from maiaray.emulator.fabric.plan import cable_key
from maiaray.emulator.runtime import wire
from maiaray.emulator.runtime.messages import Setup
from maiaray.emulator.runtime.partition import Partition
from maiaray.emulator.runtime.wire import (
    SyncReport,
    decode_batch,
    decode_bundle,
    encode,
)

SYSTEM = maiaray.load_system(overrides=["chip.clusters=1", "chip.tiles_per_cluster=1"])
REPORT = SyncReport(5, 6, 7, 8, [9, 10], [[0, 1, 2, 3]])
PACKET = [
    [0, 1, 0, 0, 0, 0],
    [0, 1, 3, 0, False],
    [0, 0, False, 0, 0, 0],
    [cable_key(0, 1, 0), 1, 9, 9],
    b"abc",
]
BATCH = encode(REPORT, [PACKET])

times = st.integers(0, 2**63 - 1)
reports = st.builds(
    SyncReport,
    times,
    times,
    times,
    times,
    st.lists(times, min_size=2, max_size=2),
    st.lists(st.lists(times, min_size=4, max_size=4)),
)
anything = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**64 - 1)
    | st.floats()
    | st.text()
    | st.binary(),
    lambda inner: st.lists(inner, max_size=6) | st.dictionaries(st.text(), inner, max_size=2),
    max_leaves=8,
)


def decode(batch):
    network = Partition(Setup(SYSTEM, (0, 1), True, "summary"), 0, None)._network
    return decode_batch(batch, 2, network.admit)


def edited(path, value):
    whole = inner = msgpack.unpackb(BATCH)
    for step in path[:-1]:
        inner = inner[step]
    inner[path[-1]] = value
    return msgpack.packb(whole)


def paths(node, path=()):
    for step, each in enumerate(node if isinstance(node, list) else ()):
        yield (*path, step)
        yield from paths(each, (*path, step))


def test_the_format_is_the_documented_one():
    assert BATCH.hex().startswith("9301960506070892090a9194000102039195")
    assert decode(BATCH) == REPORT


@given(reports, st.lists(st.tuples(st.integers(0, 1), st.binary()).map(list)))
def test_what_is_encoded_is_decoded(report, items):
    admitted = []
    assert decode_batch(encode(report, items), 2, admitted.append) == report
    assert admitted == items
    assert decode_bundle(encode(report, items), 2, 2) == (report, items)


def test_a_batch_cut_anywhere_or_with_more_after_it_is_refused():
    for batch in (*(BATCH[:length] for length in range(len(BATCH))), BATCH + b"\0"):
        with pytest.raises(HostError, match="damaged"):
            decode(batch)


@settings(max_examples=400)
@given(
    st.binary()
    | st.builds(edited, st.sampled_from(list(paths(msgpack.unpackb(BATCH)))), anything)
    | st.builds(
        lambda at, new: BATCH[:at] + new + BATCH[at + 1 :],
        st.integers(0, len(BATCH)),
        st.binary(max_size=2),
    )
)
def test_any_damage_gives_a_sound_report_or_a_host_error(batch):
    for read in (decode, lambda bundle: decode_bundle(bundle, 2, 2)[0]):
        try:
            report = read(batch)
        except HostError as error:
            assert len(str(error)) < 300  # noqa: PT017
        else:
            assert [type(each) for each in (*report[:4], *report.arrivals_ps)] == [int] * 6


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ((0,), 2, "version is 2, not 1"),
        ((1, 0), "soon", "other than times"),
        ((1, 4), [1], "does not suit this run"),
        ((2, 0, 0, 0), 7, "no such kind"),
        ((2, 0, 0, 2), 2, "a chip that the run does not have"),
        ((2, 0, 4), b"ab", "not as long as it says"),
        ((2, 0, 4), msgpack.ExtType(1, b"x"), "max_ext_len"),
    ],
)
def test_the_error_names_the_damage(path, value, message):
    with pytest.raises(HostError, match=message):
        decode(edited(path, value))


def test_an_oversized_batch_is_neither_sent_nor_read(monkeypatch):
    with pytest.raises(HostError, match="damaged"):
        decode(b"\xdd\xff\xff\xff\xff")
    monkeypatch.setattr(wire, "MOST_BYTES", len(BATCH) - 1)
    for step in (lambda: encode(REPORT, [PACKET]), lambda: decode(BATCH)):
        with pytest.raises(HostError, match="past the limit"):
            step()


def test_no_source_file_unpickles_or_loads_yaml_objects():
    unsafe = re.compile(
        r"import (\w*pickle|marshal|shelve)|allow_pickle|yaml\.(unsafe_|full_)?load\b"
    )
    files = list(Path(maiaray.__file__).parent.rglob("*.py"))
    assert files
    found = [each.name for each in files if unsafe.search(each.read_text(encoding="utf-8"))]
    # The first never leaves its process. The second packs only what Ray's own calls pickle anyway.
    assert sorted(found) == ["structure.py", "tasks.py"]

"""A batch is data: whatever its bytes, it is decoded or refused with a clear error."""

import re
from pathlib import Path
from types import SimpleNamespace

import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import maiaray
from maiaray import HostError
from maiaray.emulator.fabric.plan import cable_key
from maiaray.emulator.runtime import wire
from maiaray.emulator.runtime.messages import Setup
from maiaray.emulator.runtime.partition import Partition
from maiaray.emulator.runtime.rounds import Rounds
from maiaray.emulator.runtime.wire import MESH, UP, Batch, Summary, SyncReport, encode
from tests.helpers.batches import RECORD, replaced, unpacked
from tests.helpers.partition_threads import on_threads

SYSTEM = maiaray.load_system(overrides=["chip.clusters=1", "chip.tiles_per_cluster=1"])
REPORT = SyncReport(5, 6, 7, 8, [9, 10], [[0, 1, 2, 3]])


def record(**fields):
    packet = np.zeros(1, RECORD)
    usual = {"cable": cable_key(0, 1, 0), "arrival_ps": 9, "source": 1, "count": 1}
    for name, value in (usual | {"size_bytes": 3, "flags": 4} | fields).items():
        packet[name] = value
    return packet.tobytes()


BATCH = encode(Batch(MESH, 1, 1, REPORT, record(), [b"abc"]))

times = st.integers(0, 2**63 - 1)
reports = st.builds(
    SyncReport,
    times,
    times,
    times,
    times,
    st.lists(times, min_size=2, max_size=2),
    st.lists(st.lists(times, min_size=4, max_size=4)),
    times,
    times,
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
    # A batch that is sound but not the awaited one is followed by that.
    channel = SimpleNamespace(send=lambda *_: None, receive=[BATCH, batch].pop)
    return Rounds(channel, 0, 2, network.admit).over_mesh(REPORT, {})[1]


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
    assert BATCH.hex().startswith("9702000101980506070892090a9194000102030000c470")
    assert decode(BATCH) == REPORT


def test_the_records_are_the_documented_ones():
    sent = []

    def note(sender, receiver, batch):
        sent.extend(np.frombuffer(unpacked(batch)["records"], RECORD) if sender else ())
        return batch

    with on_threads((0, 1), tamper=note):
        maiaray.collective("send-receive", chips=2, size=100, dtype="int8", values=True)
    named = ("kind", "source", "target", "count", "size_bytes", "flags")
    assert [[each[name] for name in named] for each in sent] == [
        [kind, 1, 0, 1, 100, flags] for kind, flags in ((2, 0), (0, 4), (1, 0))
    ]
    assert {each["cable"] for each in sent} == {cable_key(0, 1, 0)}


@given(reports, st.builds(Summary, *[times] * 7), st.binary(), st.lists(st.binary()))
def test_what_is_encoded_is_decoded(report, summary, records, payloads):
    for kind, bounds in ((MESH, report), (UP, summary)):
        batch = Batch(kind, 1, 7, bounds, records, payloads)
        assert wire.decode(encode(batch), 2) == batch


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
    try:
        report = decode(batch)
    except HostError as error:
        assert len(str(error)) < 300  # noqa: PT017
    else:
        assert [type(each) for each in (*report[:4], *report.arrivals_ps)] == [int] * 6


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"version": 1}, "version is 1, not 2"),
        ({"sender": 2}, "a partition that the run does not have"),
        ({"round": 3}, "out of turn"),
        ({"bounds": REPORT._replace(next_ps="soon")}, "other than times"),
        ({"bounds": REPORT._replace(arrivals_ps=[1])}, "does not suit this run"),
        ({"kind": UP, "bounds": [1, 2, 3, 4, None]}, "other than times"),
        ({"records": record(kind=7)}, "no such kind"),
        ({"records": record(priority=8)}, "no such kind, priority"),
        ({"records": record(arrival_ps=-1)}, "no such time"),
        ({"records": record(target=2)}, "a chip that the run does not have"),
        ({"records": record(cable=cable_key(1, 0, 0))}, "damaged"),
        ({"records": record()[:-1]}, "cut short"),
        ({"records": record(flags=0)}, "has no packet"),
        ({"payloads": [b"ab"]}, "not as long as it says"),
        ({"payloads": []}, "not as long as it says"),
        ({"payloads": ["abc"]}, "bytes"),
        ({"payloads": [msgpack.ExtType(1, b"x")]}, "max_ext_len"),
    ],
)
def test_the_error_names_the_damage(parts, message):
    with pytest.raises(HostError, match=message):
        decode(replaced(BATCH, **parts))


def test_an_oversized_batch_is_neither_sent_nor_read(monkeypatch):
    with pytest.raises(HostError, match="damaged"):
        decode(b"\xdd\xff\xff\xff\xff")
    monkeypatch.setattr(wire, "MOST_BYTES", len(BATCH) - 1)
    for step in (
        lambda: encode(Batch(MESH, 1, 1, REPORT, record(), [b"abc"])),
        lambda: decode(BATCH),
    ):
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

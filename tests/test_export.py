"""The export against the Trace Event Format, and Perfetto's rules for what it keeps."""

import json
from collections import Counter, defaultdict
from decimal import Decimal
from itertools import pairwise
from pathlib import Path

import pytest
from harness import read_rows

import maiaray

REQUIRED = {
    "X": {"name", "pid", "tid", "ts", "dur"},
    "M": {"name", "pid", "args"},
    "C": {"name", "pid", "ts", "args"},
    "s": {"name", "cat", "id", "pid", "tid", "ts"},
    "f": {"name", "cat", "id", "pid", "tid", "ts", "bp"},
}


def checked_events(path):
    """By phase."""
    events, tracks = defaultdict(list), defaultdict(list)
    for each in json.loads(Path(path).read_text(), parse_float=Decimal)["traceEvents"]:
        assert each.keys() >= REQUIRED[each["ph"]]
        events[each["ph"]].append(each)
    named = {(each["pid"], each["tid"]) for each in events["M"] if each["name"] == "thread_name"}
    for each in events["X"]:
        assert each["ts"] >= 0 < each["dur"]
        tracks[each["pid"], each["tid"]].append((each["ts"], each["ts"] + each["dur"]))
    assert tracks.keys() == named
    for slices in tracks.values():
        assert all(first[1] <= second[0] for first, second in pairwise(sorted(slices)))
    starts = {track: {start for start, _ in slices} for track, slices in tracks.items()}
    assert len({each["id"] for each in events["s"]}) == len(events["s"])
    for source, target in zip(events["s"], events["f"], strict=True):
        assert [source[key] for key in ("id", "cat", "name")] == [
            target[key] for key in ("id", "cat", "name")
        ]
        # A flow's end that comes before its start, or outside any slice, is dropped.
        assert source["ts"] <= target["ts"]
        assert all(each["ts"] in starts[each["pid"], each["tid"]] for each in (source, target))
    assert all(type(v) is int and v >= 0 for each in events["C"] for v in each["args"].values())
    return events


def test_every_instruction_signal_and_message_is_there():
    result = maiaray.collective("all-reduce", chips=6, size="1MiB", detail="instructions")
    events = checked_events(maiaray.export(result).path)
    instructions, messages = (read_rows(result.run_dir, n) for n in ("instructions", "messages"))
    assert sum(": " in each["name"] for each in events["X"]) == len(instructions)
    assert Counter(each["name"] for each in events["s"]) == {
        "signal": sum(each["released_by"] is not None for each in instructions),
        "message": len(messages),
    }
    names = {each["args"]["name"] for each in events["M"]}
    assert names >= {"chip 5", "critical path", "tile 0 vector processor", "messages sent"}
    sent = [(e["ts"], e["args"]["value"]) for e in events["C"] if e["name"] == "link bytes/s sent"]
    area = sum(rate * (end - start) for (start, rate), (end, _) in pairwise(sent)) / 10**6
    assert float(area) == pytest.approx(result.network_bytes, rel=1e-3)


def test_the_command_narrows_and_refuses(call):
    run = maiaray.collective("all-gather", chips=4, size="4MiB", algorithm="ring").run_dir
    status, out, _ = call("export", run, "--json")
    whole = json.loads(out)
    assert (status, whole["path"]) == (0, f"{run}/trace.perfetto.json")
    assert len(checked_events(whole["path"])["X"]) == whole["counts"]["slices"]
    assert call("export", run, "--chips", "2", "--start", "3us", "--out", "part.json")[0] == 0
    part = checked_events("part.json")
    processes = {each["args"]["name"] for each in part["M"] if each["name"] == "process_name"}
    assert processes - {"critical path"} == {"chip 2"}
    assert all(each["ts"] + each["dur"] >= 2 for each in part["X"])
    before = Path(whole["path"]).read_bytes()
    for flags, words in (
        (("--max-events", "30"), "more than 30 events"),
        (("--chips", "9"), "not in this run"),
    ):
        status, _, error = call("export", run, *flags)
        assert (status, words in error) == (2, True)
    assert Path(whole["path"]).read_bytes() == before

"""The export against the Trace Event Format, and Perfetto's rules for what it keeps."""

import json
from collections import Counter, defaultdict
from decimal import Decimal
from itertools import pairwise
from pathlib import Path

import pytest

import maiaray
from tests.helpers.chakra_writer import COMPUTE, node, write_trace
from tests.helpers.paths import FIXTURES
from tests.helpers.run_results import read_rows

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
    for each in json.loads(Path(path).read_bytes(), parse_float=Decimal)["traceEvents"]:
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
    ends = {(track, start): end for track, slices in tracks.items() for start, end in slices}
    assert len({each["id"] for each in events["s"]}) == len(events["s"])
    for source, target in zip(events["s"], events["f"], strict=True):
        assert [source[key] for key in ("id", "cat", "name")] == [
            target[key] for key in ("id", "cat", "name")
        ]
        # A flow's end that comes before its start, or outside any slice, is dropped.
        assert source["ts"] <= target["ts"]
        # It is drawn from the end of the slice that it leaves.
        if source["name"] == "message":
            assert ends[(source["pid"], source["tid"]), source["ts"]] <= target["ts"]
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
    assert min(each["ts"] for each in part["C"]) == 3
    before = Path(whole["path"]).read_bytes()
    for flags, words in (
        (("--max-events", "30"), "more than 30 events"),
        (("--chips", "9"), "not in this run"),
    ):
        status, _, error = call("export", run, *flags)
        assert (status, words in error) == (2, True)
    assert Path(whole["path"]).read_bytes() == before


def slices_of(events, process):
    (pid,) = {each["pid"] for each in events["M"] if each["args"]["name"] == process}
    return [each for each in events["X"] if each["pid"] == pid]


def test_each_message_of_a_replay_has_its_own_arrow():
    result = maiaray.replay(FIXTURES / "replays" / "arrows")
    events = checked_events(maiaray.export(result).path)
    at = {(each["tid"], each["ts"]): each["args"] for each in events["X"]}
    assert len(events["s"]) == len(read_rows(result.run_dir, "messages")) >= 72
    for ends in zip(events["s"], events["f"], strict=True):
        sent, arrived = (at[each["tid"], each["ts"]] for each in ends)
        assert arrived.items() <= sent.items()


def test_a_background_has_its_own_tracks():
    Path("flows.csv").write_text("source,target,size\n8,9,4096\n")
    result = maiaray.traffic("flow", chips="0,4", size="4MiB", background="flows.csv")
    events = checked_events(maiaray.export(result).path)
    assert sorted(each["name"] for each in slices_of(events, "background")) == ["receive", "send"]


def test_a_served_step_has_its_chips_work_beneath_it_and_then_nothing_runs(serving_cache):
    load = {"count": 3, "rate": 2, "input_tokens": 8, "output_tokens": 2}
    result = maiaray.serve(
        FIXTURES / "qwen3", values=True, actors="none", cache=serving_cache, **load
    )
    events = checked_events(maiaray.export(result).path)
    steps = [(each["ts"], each["ts"] + each["dur"]) for each in slices_of(events, "replica 0")]
    work = [(each["ts"], each["ts"] + each["dur"]) for each in slices_of(events, "chip 0")]
    inside = [[low <= start < end <= high + 1 for start, end in work] for low, high in steps]
    assert all(map(any, inside))
    assert all(map(any, zip(*inside, strict=True)))
    pid = slices_of(events, "replica 0")[0]["pid"]
    running = [e["args"]["value"] for e in events["C"] if (e["pid"], e["name"]) == (pid, "running")]
    assert running == [1, 0] * 3


def test_names_are_written_in_a_form_that_perfetto_parses():
    name = 'say "\N{ROCKET}" in C:\\'
    run = maiaray.replay(write_trace(Path("trace"), [[node(1, COMPUTE, name, micros=1)]]))
    path = Path(maiaray.export(run).path)
    assert [each["name"] for each in slices_of(checked_events(path), "chip 0")] == [name]
    assert not any(each in path.read_bytes() for each in (rb"\ud8", rb'\\"'))

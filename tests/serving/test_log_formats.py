"""The public formats of request logs, and that no unit or time column is guessed."""

import json
from dataclasses import astuple
from pathlib import Path

import pytest

import maiaray
from maiaray.api.options.conversions import as_flags
from maiaray.api.options.registry import COMMANDS
from maiaray.cli.printing.serving import print_serving
from maiaray.errors import InputError
from maiaray.serving.workload.logs.reader import read_log
from tests.helpers.paths import FIXTURES
from tests.helpers.small_setups import TINY

LOGS = FIXTURES / "logs"
S = 10**9


def saved(content):
    text = content if isinstance(content, str) else "\n".join(map(json.dumps, content))
    Path("log").write_text(text, encoding="utf-8")
    return "log"


@pytest.mark.parametrize(
    ("name", "columns", "kind", "times_s", "inputs", "outputs"),
    [
        ("guidellm_seconds.jsonl", "time=timestamp:s", "plain table", [0, 30.5], 500, 20),
        ("epoch_seconds.csv", "", "plain table", [0, 10, 20], 300, 30),
        ("unknown_time_column.csv", "time=Zeitstempel", "maiaray", [0, 10], 200, 20),
        ("unknown_time_column.csv", "time=none", "maiaray", [0, 0], 200, 20),
        ("total_row.csv", "", "maiaray", [0, 0], 200, 20),
        ("bailian.jsonl", "", "Bailian", [0, 30.5, 60], 153, 60),
        ("vidur_lengths.csv", "time=none", "Vidur", [0, 0], 1200, 65),
        ("llmservingsim.jsonl", "", "LLMServingSim", [0, 2], 180, 40),
        ("openai_usage.jsonl", "", "OpenAI usage", [0, 5], 200, 40),
    ],
)
def test_a_public_format(name, columns, kind, times_s, inputs, outputs):
    requests = read_log(LOGS / name, columns=columns)
    assert (requests.arrival_ns / S).tolist() == times_s
    assert (requests.input_tokens.sum(), requests.output_tokens.sum()) == (inputs, outputs)
    assert astuple(requests.log)[:3] == (kind, len(times_s), times_s[-1] or None)


def test_bailian_has_small_blocks_and_turns_whose_parent_may_be_cut_off():
    requests = read_log(LOGS / "bailian.jsonl")
    assert (requests.prefixes.block_tokens, requests.parent.tolist()) == (16, [-1, -1, 0])
    tail = (LOGS / "bailian.jsonl").read_text(encoding="utf-8").partition("\n")[2]
    assert read_log(saved(tail)).parent.tolist() == [-1, -1]


def test_an_aiperf_turn_waits_milliseconds_and_adds_to_its_history():
    requests = read_log(LOGS / "aiperf_delay.jsonl")
    assert (requests.parent.tolist(), requests.pause_ns.tolist()) == ([-1, 0], [0, 5 * S])
    assert requests.input_tokens.tolist() == [600, 600 + 20 + 90]


@pytest.mark.parametrize(
    ("more", "length", "ids"),
    [
        ({"hash_ids": [3, 4]}, 1320, [1, 2]),
        ({"hash_ids": [1, 4]}, 700, [1, 2, 1, 4]),
        ({"hash_ids": [3, 4], "context_mode": "message_array_with_responses"}, 700, [1, 2, 3, 4]),
    ],
)
def test_an_aiperf_turn_may_be_a_whole_prompt(more, length, ids):
    first = {"session_id": 1, "input_length": 600, "output_length": 20, "hash_ids": [1, 2]}
    requests = read_log(saved([first, first | {"delay": 1, "input_length": 700} | more]))
    assert (requests.input_tokens[1], requests.prefixes.ids.tolist()) == (length, ids)


@pytest.mark.parametrize("indent", [None, 2])
def test_the_detailed_result_of_vllm_bench_serve(indent):
    result = {"date": "20260101-100000", "duration": 9.5, "total_input_tokens": 60}
    result |= {"input_lens": [10, 20, 30], "output_lens": [3, 0, 2], "errors": ["", "503", ""]}
    result |= {"ttfts": [0.1, 0, 0.2], "itls": [[0.1, 0.1], [], [0.1]]}
    times = {"start_times": [81234.5, 81236.0, 81235.25]}
    requests = read_log(saved(json.dumps(result | times, indent=indent)))
    assert (requests.arrival_ns / S).tolist() == [0, 0.75, 1.5]
    assert requests.input_tokens.tolist() == [10, 30, 20]
    assert requests.log.format == "vllm bench serve"
    assert read_log(saved([result]), paced=True).output_tokens.tolist() == [3, 0, 2]


LENGTHS = ",input_tokens,output_tokens\n0,1,1\n3,1,1\n"
MOONCAKE = {"timestamp": 0, "input_length": 1, "output_length": 1}


@pytest.mark.parametrize(
    "log",
    [
        LOGS / "guidellm_seconds.jsonl",
        LOGS / "unknown_time_column.csv",
        LOGS / "vidur_lengths.csv",
        "Zeit" + LENGTHS,
        "timestamp" + LENGTHS,
        "arrivals" + LENGTHS,
        "time_ms" + LENGTHS + "2,1,1\n",
        "quand,input_tokens,output_tokens\n1700000009,1,1\n1700000000,1,1\n",
        [MOONCAKE, MOONCAKE | {"timestamp": 30}],
        [MOONCAKE | {"hash_ids": [1], "timestamp": time} for time in (0, 30.5)],
        [
            {"meta": {"at": f"2024-01-01T10:00:0{n}Z"}, "input_tokens": 1, "output_tokens": 1}
            for n in "21"
        ],
    ],
    ids=range(11),
)
def test_what_the_content_does_not_settle_is_refused(log):
    with pytest.raises(InputError, match="--columns time="):
        read_log(log if isinstance(log, Path) else saved(log))


@pytest.mark.parametrize("other", ["", "id", "total_tokens", "latency_ms"])
def test_a_column_that_is_plainly_no_arrival_is_passed_over(other):
    assert read_log(saved(other + LENGTHS)).arrival_ns.tolist() == [0, 0]


def test_columns_win_over_names_and_reach_nested_fields():
    rows = [{"timestamp": 9 - n, "at": n, "input_tokens": 1, "u": {"i": 5, "o": 6}} for n in (0, 2)]
    for content in (rows, json.dumps(rows)):
        requests = read_log(saved(content), columns="time=at:ms, input=u.i,output=u.o")
        assert requests.arrival_ns.tolist() == [0, 2_000_000]
        assert (requests.input_tokens.tolist(), requests.output_tokens.tolist()) == ([5, 5], [6, 6])


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ("time=when", "no column is named `when`. Found `t`"),
        ("time=t:weeks", "unit is s, ms, us, ns, min, h, days or date, not `weeks`"),
        ("size=t", "Expected --columns time=NAME"),
        ("time=t,time=t", "each at most once"),
        ("time=t:s,input=t", "one column two meanings"),
        ("time=t", "nothing tells the unit of `t`"),
    ],
)
def test_a_mistake_in_columns_is_named(columns, message):
    with pytest.raises(InputError, match=message):
        read_log(saved("t" + LENGTHS), columns=columns)


def test_serve_takes_columns_and_a_pace_and_says_what_it_understood(capsys):
    saved("Zeit" + LENGTHS)
    Path("w.yaml").write_text(
        f"command: serve\nmodel: {TINY}\nrequests: log\ncolumns: time=Zeit:s\n", encoding="utf-8"
    )
    print_serving(maiaray.run("w.yaml"))
    assert "maiaray: 2 requests over 3 s, by `Zeit` (s)" in capsys.readouterr().out
    lengths = saved("num_prefill_tokens,num_decode_tokens\n9,2\n3,2\n")
    assert maiaray.serve(TINY, lengths, rate=5).completed == 2
    with pytest.raises(InputError, match="Set the pace with --rate"):
        maiaray.serve(TINY, lengths)
    flags = as_flags({"columns": "time=Zeit:s"}, COMMANDS["serve"].options)
    assert flags == ["--columns", "time=Zeit:s"]


def test_hashes_may_use_all_64_bits():
    rows = [MOONCAKE | {"hash_ids": [each]} for each in (2**64 - 1, 2**63, 2**64 - 1, 7)]
    assert read_log(saved(rows)).prefixes.ids.tolist() == [-1, -(2**63), -1, 7]

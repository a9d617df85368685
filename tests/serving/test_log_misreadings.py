"""Logs that could pass for something else are read rightly, or refused with advice that works."""

import json
from pathlib import Path

import numpy as np
import pytest

from maiaray.errors import InputError
from maiaray.serving.workload.logs.reader import read_log

NAMED = "name,input_tokens,output_tokens\n"
TWO = NAMED + "a,100,10\nb,200,30\n"
THREE = TWO + "c,600,50\n"


def read(text, columns=""):
    Path("log").write_text(text, encoding="utf-8")
    return read_log("log", columns=columns)


def timed(header, *cells):
    return f"{header},input_tokens,output_tokens\n" + "".join(f"{cell},9,1\n" for cell in cells)


def usage(**fields):
    return "".join(
        json.dumps({"created_at": 1767000000 + n, "usage": fields}) + "\n" for n in (0, 5)
    )


@pytest.mark.parametrize(
    ("text", "inputs"),
    [
        (THREE + ",900,90", [100, 200, 600]),
        (TWO + ",300,40", [100, 200]),
        (TWO + "Summe,300,40\nMittelwert,150,20", [100, 200]),
        (TWO + "Count,2,2\nTotal,300,40\nMax,200,30\nMin,100,10\nStDev,70.7,14.1", [100, 200]),
        (THREE + "Median,200,30", [100, 200, 600]),
        ("input_tokens,output_tokens,note\n100,10,\n120,10,\n220,20,Total", [100, 120]),
        (NAMED + "a,1,1\na,2,1\na Total,3,2\nb,5,5\nb Total,5,5\nGrand Total,8,7", [1, 2, 5]),
        (timed("arrival_s", 0, 1, 5) + ",27,3", [9, 9, 9]),
        (timed("timestamp", "2024-01-01 10:00", "2024-01-01 10:05") + ",18,2", [9, 9]),
        # These are all records.
        ("arrival_s,input_tokens,output_tokens,parent\n0,9,1,\n1,9,1,\n,18,2,1", [9, 9, 18]),
        (NAMED + "a,100,10\nb,100,10\nc,200,20", [100, 100, 200]),
        ("input_tokens,output_tokens\n100,10\n100,10\n200,20", [100, 100, 200]),
        (THREE + "d,900,10", [100, 200, 600, 900]),
        (TWO + "Max,170,30", [100, 200, 170]),
        (TWO + "Sales Total,300,40", [100, 200, 300]),
        ("input_tokens,output_tokens,effort\n9,1,low\n9,1,max\n9,1,max", [9, 9, 9]),
        ("arrival_s,input_tokens,output_tokens\n0,1,1\n1,1,1\n5,1,1\n7,3,3", [1, 1, 1, 3]),
    ],
)
def test_only_records_become_requests(text, inputs):
    assert read(text).input_tokens.tolist() == inputs


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (THREE + "Yhteens\u00e4,900,90", "line 5: `90` in `output_tokens` is the sum of the rows"),
        ("input_tokens,output_tokens\n1,1\n2,1\n4,1\n7,3", "line 5: .* is the sum of the rows"),
        (timed("timestamp", "24/01/15 10:00", "24/01/16 10:00"), "line 3: .* several orders"),
        (timed("timestamp", "24.01.15 10:00", "24.01.16 10:00"), "line 3: .* several orders"),
        (timed("timestamp", "2401011000", "2401021000"), "nothing tells the unit"),
        (timed("date,hour", "2024-01-01,10", "2024-01-01,11"), "no time of day.*join the two"),
        (timed("date,h", "2024-01-01 00:00,1", "2024-01-02 00:00,2"), "no time of day"),
        (timed("Date,Time", "2024-01-01,10:00", "2024-01-01,10:30"), "Join them"),
        (timed("start_time,num_model_requests", "1700000000,12"), "`12` .* a row for each"),
        (timed("delay", 0, 2000, 1000), "gap since the request before, name it like `inter_arr"),
        (timed("inter_arrival", 2, 2), "has no unit"),
    ],
)
def test_what_would_be_misread_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        read(text)


@pytest.mark.parametrize(
    ("text", "advice", "columns", "times_s"),
    [
        (timed("t", 2024010110, 2024010210), "2024010110 is a date", "time=t:date", [0, 86400]),
        (timed("t", 2024010110, 2024010210), "with s, ", "time=t:s", [0, 100]),
        (timed("t", 20240101100000, 20240101100100), "is a date", "time=t:date", [0, 60]),
        (timed("t", 202401011000, 202401011100), "is a date", "time=t:date", [0, 3600]),
        (timed("t", 45292.5, 45292.75), "spreadsheet days", "time=t:days", [0, 21600]),
        (timed("t", "2024-01-01", "2024-01-02"), "time=t:date", "time=t:date", [0, 86400]),
        (timed("sekunde", 20, 5, 0), "time=sekunde", "time=sekunde:s", [0, 5, 20]),
        (timed("gap_ms", 0, 2000, 1000), "time=gap_ms", "time=gap_ms", [0, 2, 3]),
    ],
)
def test_the_advice_of_a_refusal_leads_to_the_right_times(text, advice, columns, times_s):
    with pytest.raises(InputError, match=advice):
        read(text)
    assert (read(text, columns).arrival_ns / 1e9).tolist() == times_s


@pytest.mark.parametrize(
    ("text", "times_s"),
    [
        (timed("inter_arrival_s", 0, 2, 1, 2), [0, 2, 3, 5]),
        (timed("Interarrival time (ms)", "", 500, 250), [0, 0.5, 0.75]),
        (timed("timestamp", "01/15/24 10:00", "01/16/24 10:00"), [0, 86400]),
        (timed("date", "2024-01-01 10", "2024-01-01 11"), [0, 3600]),
        (timed("arrival_s,num_requests", "0,1", "3,1"), [0, 3]),
    ],
)
def test_times_that_the_content_settles(text, times_s):
    assert (read(text).arrival_ns / 1e9).tolist() == times_s


CACHED = {"cache_read_input_tokens": 3000, "cache_creation_input_tokens": 200, "output_tokens": 20}
RESPONSES = {"output_tokens": 20, "input_tokens_details": {"cached_tokens": 64}}


@pytest.mark.parametrize(
    ("text", "columns", "length"),
    [
        (usage(input_tokens=10, **CACHED), "", 3210),
        (usage(input_tokens=10, **CACHED), "input=usage.input_tokens", 3210),
        (usage(input_tokens=10, **CACHED | {"cache_read_input_tokens": None}), "", 210),
        # LiteLLM's and OpenAI's counts include the cached tokens.
        (usage(prompt_tokens=3210, **CACHED), "", 3210),
        (usage(input_tokens=100, **RESPONSES), "", 100),
    ],
)
def test_the_usage_of_an_api_gives_the_whole_prompt(text, columns, length):
    requests = read(text, columns)
    assert requests.input_tokens.tolist() == [length] * 2
    assert requests.output_tokens.tolist() == [20, 20]
    assert requests.arrival_ns.tolist() == [0, 5 * 10**9]


@pytest.mark.parametrize("count", [8, 50, 2000])
def test_unknown_arrivals_in_the_order_of_completion_are_not_passed_over(count):
    random = np.random.default_rng(count)
    arrivals = random.exponential(size=count).cumsum().round(2)
    ends = arrivals + random.uniform(0, count / 4, count)
    assert (np.diff(ends) < 0).any()
    with pytest.raises(InputError, match="--columns time=Eingang"):
        read(timed("Eingang", *arrivals[ends.argsort()]))
    assert not read(timed("Eingang", *random.permutation(arrivals))).arrival_ns.any()

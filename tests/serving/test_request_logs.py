"""Request logs: each format, each harmless spelling, and the message for each mistake."""

import gzip
import json
import os
import re
from dataclasses import replace
from datetime import UTC, datetime, timedelta, timezone
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from maiaray.errors import InputError
from maiaray.inputs import text as textfile
from maiaray.serving.workload.logs import formats, reader
from maiaray.serving.workload.logs.reader import read_log
from maiaray.serving.workload.requests import NONE

AZURE = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
OWN = "arrival_s,input_tokens,output_tokens\n"
AGENT = "arrival_s,input_tokens,output_tokens,id,parent,pause\n"
SEMICOLONS = OWN.replace(",", ";")
MOONCAKE = [
    {"timestamp": 30, "input_length": 513, "output_length": 7, "hash_ids": [4, 5]},
    {"timestamp": 10, "input_length": 512, "output_length": 8, "hash_ids": [4]},
    {"timestamp": 30, "input_length": 0, "output_length": 0, "hash_ids": []},
]
S, MS = 10**9, 10**6


def read(content, limit=None):
    Path("log").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_log("log", limit)


def basics(requests):
    columns = (requests.arrival_ns, requests.input_tokens, requests.output_tokens)
    return list(zip(*(column.tolist() for column in columns), strict=True))


def json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def parquet(table):
    sink = pa.BufferOutputStream()
    pyarrow.parquet.write_table(pa.table(table), sink)
    return sink.getvalue().to_pybytes()


def azure(*times):
    return AZURE + "".join(f'"{time}",1,1\n' for time in times)


@pytest.mark.parametrize(
    "content",
    [
        AZURE + "2023-11-16 18:15:46.6805900,374,44\r\n2023-11-16 18:15:48.1805900,1396,0",
        AZURE + "2024-05-12 00:00:00+00:00,374,44\n2024-05-12 00:00:01.500000+00:00,1396,0\n",
        'timestamp,input_length,output_length,hash_ids\n500,374,44,[1]\n2000,1396,0,"[1,2,3]"',
        "Timestamp,Model,Request tokens,Response tokens,Total tokens\n5,a,374,44,1\n6.5,a,1396,0,1",
        "arrived_at,num_prefill_tokens,num_decode_tokens\n0.0,374,44\n1.5,1396,0\n",
        "created,prompt_tokens,completion_tokens\n1700000000,374,44\n1700000001.5,1396,0\n",
        "arrival (ms)|Input Tokens|Output Tokens\n0|374|44\n1.5e3|1 396|0\n",
        "# " + OWN + "0,3.74e+02,44\n# a remark\n1.5,1396,0\n",
        SEMICOLONS + "0;374;44\n1,5;1.396;0\n",
        SEMICOLONS + "0,000;374;44\n1,500;1396,0;0\n",
        OWN + '"0" , "374" ,44\n"1,5","1,396",0,,\n',
        "```csv\nid," + OWN + "#1,0,374,44.0\n#2,1.5,1396,0.0\n```\n",
        OWN + "0s,374,44\n1500 ms,1396,0\n",
    ],
)
def test_formats_and_spellings_agree(content):
    assert basics(read(content)) == [(0, 374, 44), (1500 * MS, 1396, 0)]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(
    "content",
    [
        json_lines(MOONCAKE).encode(),
        json_lines({**record, "more": {"a": 1}} for record in MOONCAKE).encode("utf-16"),
        json.dumps(MOONCAKE, indent=1).encode(),
        parquet(pa.Table.from_pylist(MOONCAKE)),
        f"{','.join(MOONCAKE[0])}\n".encode() + b'30,513,7,"[4, 5]"\n10,512,8,[4.0]\n30,0,0,[]',
    ],
    ids=["lines", "nested", "array", "parquet", "csv"],
)
def test_containers_agree_and_blocks_follow_their_request(content, pack):
    requests = read(pack(content))
    assert basics(requests) == [(0, 512, 8), (20 * MS, 513, 7), (20 * MS, 0, 0)]
    assert requests.row.tolist() == [1, 0, 2]
    assert requests.session.tolist() == requests.parent.tolist() == [NONE] * 3
    assert requests.prefixes.block_tokens == 512
    assert requests.prefixes.offsets.tolist() == [0, 1, 3, 3]
    assert requests.prefixes.ids.tolist() == [4, 4, 5]
    assert read(pack(content), limit=1).prefixes.ids.tolist() == [4]


def test_a_pipe_is_read():
    reading, writing = os.pipe()
    os.write(writing, gzip.compress((OWN + "0,3,4\n").encode()))
    os.close(writing)
    try:
        assert basics(read_log(f"/dev/fd/{reading}")) == [(0, 3, 4)]
    finally:
        os.close(reading)


@pytest.mark.parametrize(
    "times",
    [
        ("2023-11-30T23:59:59.5Z", "2023-12-01T01:00:01+01:00"),
        ("2023-11-30 23:59:59.5", "2023-12-01 00:00:01 UTC"),
        ("2023/11/30 23:59:59,5", "2023/12/01 00:00:01"),
        ("11/30/23 11:59:59.5 PM", "12/1/23 12:00:01 AM"),
        ("30.11.2023 23:59:59.5", "01.12.2023 00:00:01"),
        ("03/04/2024 10:00:00", "03/04/2024 10:00:01.5"),
        ("Thu, 30 Nov 2023 18:59:59.5 -0500", "December 1st, 2023 00:00:01 GMT"),
        ("Thu Nov 30 23:59:59.5 2023", "01-Dec-23 00:00:01"),
        ("1700000000", "1700000001.5"),
        ("1700000000000", "1700000001500"),
        ("1700000000000000", "1.7000000015e15"),
        ("1700000000000000001", "1700000001500000001"),
    ],
)
def test_dates(times):
    assert read(azure(*times)).arrival_ns.tolist() == [0, 1500 * MS]


def test_times_are_exact_in_every_container():
    times = ("1700000000.000000001", "1700000000.123456789")
    objects = [f'{{"arrival_s": {t}, "input_tokens": 1, "output_tokens": 1}}' for t in times]
    ones = {"input_tokens": [1, 1], "output_tokens": [1, 1]}
    stamps = pa.array([int(time.replace(".", "")) for time in times], pa.timestamp("ns", "UTC"))
    for content in (
        azure(*times),
        "\n".join(objects),
        f"[{','.join(objects)}]",
        parquet({"timestamp": stamps, **ones}),
    ):
        assert read(content).arrival_ns.tolist() == [0, 123_456_788]
    floats = parquet({"arrival_s": [1700000000.1, 1700000000.3], **ones})
    assert read(floats).arrival_ns.tolist() == [0, 200 * MS]
    assert read(OWN + "0,1,1\n0.29999999999999999,1,1").arrival_ns.tolist() == [0, 300 * MS]


def test_parents_come_first_and_give_their_time_and_session():
    content = AGENT + ",30,3,c,b,250ms\n1,20,2,b,a,2\n5,10,1,a,,9\n2,40,4,d,-1,\n7,50,5,e,d,\n"
    requests = read(content)
    assert requests.row.tolist() == [3, 2, 1, 0, 4]
    assert requests.arrival_ns.tolist() == [0, 3 * S, 3 * S, 3 * S, 5 * S]
    assert requests.parent.tolist() == [NONE, NONE, 1, 2, 0]
    assert requests.session.tolist() == [0, 1, 1, 1, 0]
    assert requests.pause_ns.tolist() == [0, 0, 2 * S, 250 * MS, 0]
    assert read(content, limit=3).parent.tolist() == [NONE, NONE, 1]


def test_without_ids_a_parent_is_a_record_number():
    requests = read("input_tokens,output_tokens,parent\n1,1,2.0\n2,1,NaN\n3,1,1.0\n")
    assert basics(requests) == [(0, 2, 1), (0, 3, 1), (0, 1, 1)]
    assert requests.parent.tolist() == [NONE, 0, 1]


def test_a_session_is_a_chain_only_with_pauses():
    rows = "4,2,1,x,10\n,3,1,x,20\n1,9,1,7,\n2,1,1,x,\n3,8,1,,\n"
    chained = read(OWN.strip() + ",Session ID,tool_pause_ms\n" + rows)
    assert chained.input_tokens.tolist() == [9, 1, 8, 2, 3]
    assert chained.session.tolist() == [0, 1, NONE, 1, 1]
    assert chained.parent.tolist() == [NONE, NONE, NONE, 1, 3]
    assert chained.pause_ns.tolist() == [0, 0, 0, 10 * MS, 20 * MS]
    labelled = read(OWN.strip() + ",Session ID\n0,1,1,x\n1,1,1,x\n")
    assert (labelled.session.tolist(), labelled.parent.tolist()) == ([0, 0], [NONE, NONE])


@given(st.data())
@settings(max_examples=40)
def test_any_forest_keeps_its_links(data):
    count = data.draw(st.integers(1, 12))
    parents = [data.draw(st.integers(-1, n - 1)) for n in range(count)]
    times = [data.draw(st.integers(0, 3)) for _ in range(count)]
    shuffled = data.draw(st.permutations(range(count)))
    requests = read(AGENT + "".join(f"{times[n]},{n},1,{n},{parents[n]},\n" for n in shuffled))
    for n, parent in enumerate(parents):
        times[n] = max(times[n], times[parent] if parent != NONE else 0)
    ids = requests.input_tokens.tolist()
    assert [ids[p] if p != NONE else NONE for p in requests.parent] == [parents[n] for n in ids]
    assert (requests.parent < np.arange(count)).all()
    assert requests.arrival_ns.tolist() == [(times[n] - min(times)) * S for n in ids]
    assert (np.diff(requests.arrival_ns) >= 0).all()


def test_prompts():
    records = [
        {"prompt": " caf\u00e9\n", "output_tokens": 2},
        {"prompt_tokens": [5, 6, 7], "output_tokens": 3},
        {"input_tokens": 9, "output_tokens": 4},
    ]
    table = (
        'prompt,prompt_tokens,input_tokens,output_tokens\n" caf\u00e9\n",,,2\n,"[5,6,7]",,3\n,,9,4'
    )
    for content in (json_lines(records), json.dumps(records), table, table.encode("cp1252")):
        requests = read(content)
        assert basics(requests) == [(0, NONE, 2), (0, 3, 3), (0, 9, 4)]
        assert requests.prompts == [" caf\u00e9\n", [5, 6, 7], None]


MISTAKES = [
    ("", "log: has no requests"),
    (OWN, "log: has no requests"),
    ("[]", "log: has no requests"),
    ("when,size\n1,2\n", "line 1: no column gives `input`. Found `when`, `size`. Say"),
    ("ContextTokens,GeneratedTokens\n1,2\n", "no column gives the time of arrival"),
    ("arrival_min,input_tokens,output_tokens\n1,2,3\n", "no column gives the time of arrival"),
    (OWN.strip() + ",input_length\n0,1,1,1\n", "`input_tokens` and `input_length` both give"),
    (OWN.strip() + ",prompt_tokens\n0,1,1,1\n", "`input_tokens` and `prompt_tokens` both give"),
    ("Title\n\n" + OWN + "0,1,1\n\n1,-5,1\n", "line 6: `-5` in `input_tokens` is negative"),
    (OWN + "0,1.5,1\n", "line 2: `1.5` in `input_tokens` is not a whole number"),
    (OWN + "0,1,1000000001\n", "line 2: `1000000001` in `output_tokens` is above the limit"),
    (OWN + "0,1,1\n1,1,", "line 3: `output_tokens` has no value"),
    (OWN + "0,1,1\n,1,1", "line 3: `arrival_s` has no value, and the request has no parent"),
    (OWN + "0,1,1\n1,1", "line 3: has 2 cells, not 3. Is it cut short?"),
    (OWN + "0,1,234,1\n", "line 2: has 4 cells"),
    (OWN.strip() + ",note\n0,1,234,5,\n1,2,3,\n", "line 2: has 5 cells"),
    (OWN + '0,1,1\n1,1,"1', "line 3: a quoted cell does not end"),
    (OWN + "0,1,1\narrival_s,output_tokens,input_tokens\n1,2,3", "line 3: a second header"),
    (OWN + "0,1,1\n2000000000,1,1\n", "line 3: `2000000000` in `arrival_s` is more than 31 years"),
    ('prompt,output_tokens\n"a\nb",1\nc,x\n', "line 4: `x` in `output_tokens` is not a number"),
    (OWN + '0,1,1\n"1,234",1,1\n', "line 3: `1,234` in `arrival_s` may have a decimal mark or"),
    (SEMICOLONS + "0;1.000;1\n", "line 2: `1.000` in `input_tokens` may have a decimal mark or"),
    (azure("03/04/2024 10:00", "04/04/2024 10:00"), "day, month and year in several orders"),
    (azure("13/04/2024 10:00", "04/14/2024 10:00"), "line 3: `04/14/2024 10:00` in `TIMESTAMP` h"),
    (azure("2024-03-04 10:00+02:00", "2024-03-04 10:00"), "line 3: `2024-03-04 10:00` in `TIME"),
    (azure("2024-02-28 10:00", "2024-02-30 10:00"), "line 3: `2024-02-30 10:00` in `TIMESTAMP` i"),
    (azure("15:46.7"), "line 2: `15:46.7` in `TIMESTAMP` is not a date"),
    (azure("45246.76", "45246.77"), "nothing tells the unit of `TIMESTAMP`"),
    (azure("1700000000", "17"), "line 3: `17` in `TIMESTAMP` is no time since 1970"),
    (json_lines(MOONCAKE)[:-9], "line 3: not valid JSON"),
    (json_lines(MOONCAKE).replace("[4]}", "[4]"), "line 2: the record is cut short"),
    (json.dumps(MOONCAKE)[:-1], "the array has no `]`"),
    (json_lines(MOONCAKE).replace("512", "600"), "line 2: `[4]` in `hash_ids` must have an id for"),
    (json_lines(MOONCAKE).replace("[4]", "[null]"), "line 2: `[None]` in `hash_ids` is not a list"),
    ('{"input_tokens": 1, "input_tokens": 2}', "line 1: has `input_tokens` twice"),
    ('{"input_tokens": 1, "prompt_tokens": [1, 2], "output_tokens": 1}', "prompt's 2 token ids"),
    (AGENT + "0,1,1,a,,\n0,1,1,b,z,\n", "line 3: `z` in `parent` is the id of no request"),
    (AGENT + "0,1,1,a,,\n0,1,1,a,,\n", "line 3: `a` in `id` is also the id on line 2"),
    (AGENT + "0,1,1,a,b,\n0,1,1,b,c,\n0,1,1,c,b,\n", "line 3: `c` in `parent` makes a cycle"),
    (AGENT + "0,1,1,a,a,\n", "line 2: `a` in `parent` makes a cycle"),
    ("input_tokens,output_tokens,parent\n1,1,1\n", "line 2: `1` in `parent` names no request"),
    ("input_tokens,output_tokens,pause\n1,1,1\n", "line 2: `1` in `pause` follows nothing"),
    (parquet({"input_tokens": [1, -1], "output_tokens": [1, 1]}), "log, row 2: `-1` in"),
    (parquet({"input_tokens": [1], "output_tokens": [1]})[:-3], "Parquet data is cut short"),
    (gzip.compress((OWN + "0,1,1\n").encode(), mtime=0)[:-3], "the gzip data is cut short"),
    (b"PK\3\4\0\0\xff", "not a text file"),
]


@pytest.mark.parametrize(("content", "message"), MISTAKES, ids=range(len(MISTAKES)))
def test_a_mistake_is_named(content, message):
    with pytest.raises(InputError) as caught:
        read(content)
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("limit", "content", "message"),
    [
        ("MOST_BYTES", OWN + "0,1,1\n" * 10**6, "larger than the limit of 2,097,152"),
        ("LONGEST_LINE_BYTES", OWN + "0" * 2**22, "line 2: is longer than 2,097,152"),
        ("MOST_LINES", "\n" * 2**22, "more than 2,097,152 lines"),
        ("_ANY_RATIO_BYTES", OWN + "0,1,1\n" * 10**6, "more than 100 times its size"),
    ],
    ids=["size", "line", "lines", "ratio"],
)
def test_a_gzip_bomb_is_refused(monkeypatch, limit, content, message):
    monkeypatch.setattr(reader if hasattr(reader, limit) else textfile, limit, 2**21)
    with pytest.raises(InputError, match=message):
        read(gzip.compress(content.encode()))


def test_the_count_of_requests_is_limited(monkeypatch):
    content = gzip.compress((OWN + "0,1,1\n" * 10**4).encode())
    assert len(read(content)) == 10**4
    monkeypatch.setattr(formats, "_FORM", replace(formats._FORM, most_rows=9999))
    with pytest.raises(InputError, match="more than 9,999 requests"):
        read(content)


START = datetime(2023, 11, 16, 23, 59, 50, tzinfo=UTC)
DATES = [
    lambda time: f"{time:%Y-%m-%d %H:%M:%S.%f}0",
    lambda time: time.astimezone(timezone(timedelta(hours=-5.5))).isoformat(),
    lambda time: f"{time:%m/%d/%Y %I:%M:%S.%f %p}",
    lambda time: f"{time:%d.%m.%Y %H:%M:%S,%f}",
    lambda time: f"{time:%b %d, %Y %H:%M:%S.%f}",
    lambda time: f"{int(time.timestamp())}.{time:%f}",
    lambda time: f"{int(time.timestamp())}{time:%f}",
]
COUNTS = st.integers(0, 99_999).filter(lambda count: count % 1000 or not count)


@given(
    st.lists(st.tuples(st.integers(0, 10**8), COUNTS, COUNTS), min_size=1, max_size=5), st.data()
)
@settings(max_examples=100)
def test_any_mix_of_harmless_spellings_gives_the_clean_result(records, data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    delimiter = pick(",", ";", "\t")
    date, count = pick(*DATES), pick("{}", "{}.0", "{:,}", "{:,.2f}")
    # Beside times with a decimal point, 1.001 would be a fraction.
    may_swap = delimiter == ";" and not re.fullmatch(r"\d+\.\d+", date(START))
    marks = str.maketrans(".,", pick(".,", ",.") if may_swap else ".,")
    case, quotes, pad, end = pick(str, str.upper), pick("", '"'), pick("", " "), pick("", delimiter)
    places = data.draw(st.permutations(range(4)))

    def line(*cells):
        quoted = [f'"{cell}"' if quotes or delimiter in cell else cell for cell in cells]
        return delimiter.join(pad + quoted[place] + pad for place in places)

    names = ("Timestamp", pick("ContextTokens", "context_tokens"), "Generated Tokens", "")
    header = line(*map(case, names)) + end
    lines = [*pick((), (f"sep={delimiter}",), ("Export, May; all", "", "# tokens")), header]
    for time_us, *counts in records:
        numbers = (count.format(number).translate(marks) for number in counts)
        lines.append(line(date(START + timedelta(microseconds=time_us)), *numbers, "\u00e9") + end)
        lines += pick((), (), ("",), (delimiter * 3,), (header,))
    text = pick("\n", "\r\n", "\r").join([*lines, *pick((), ("",))])
    content = text.encode(pick("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"))
    records.sort(key=lambda record: record[0])
    expected = [((time_us - records[0][0]) * 1000, *counts) for time_us, *counts in records]
    assert basics(read(pick(bytes, gzip.compress)(content))) == expected


SEEDS = [
    azure("2023-11-16 18:15:46.68", "16 Nov 2023 6:15 PM").encode(),
    (AGENT + '0.5,"1,000",1,a,,\n,2,2,b,a,250ms\n').encode(),
    (SEMICOLONS + "0,5;1.234;1\n").encode(),
    json_lines(MOONCAKE).encode(),
    json.dumps(MOONCAKE).encode(),
    b'{"arrival_s": 0.5, "prompt": "a", "prompt_tokens": [1], "output_tokens": 1, "parent": null}',
    parquet(pa.Table.from_pylist(MOONCAKE)),
    gzip.compress((OWN + "0,1,1\n").encode(), mtime=0),
]
SCRAPS = [*b'" , ; [ ] { } - . : e999 null true \\ud800 # \xd9\xa3'.split(), b"\n", b"9" * 19]
EDITS = st.tuples(
    st.integers(0, 2000), st.integers(0, 3), st.sampled_from(SCRAPS) | st.binary(max_size=2)
)


@given(st.sampled_from(SEEDS), st.lists(EDITS, min_size=1, max_size=3))
@settings(max_examples=250)
def test_damage_gives_requests_or_an_input_error(content, edits):
    for place, length, scrap in edits:
        start = len(content) - place % len(content)
        content = content[:start] + scrap + content[start + length :]
    try:
        requests = read(content)
    except InputError:
        return
    assert requests.arrival_ns[0] == 0
    assert (np.diff(requests.arrival_ns) >= 0).all()
    assert (requests.output_tokens >= 0).all()
    assert (requests.parent < np.arange(len(requests))).all()

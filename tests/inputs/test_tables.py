"""One suite of tables as people save them, against logs, flows and measurements alike."""

from pathlib import Path

import pytest

from maiaray.emulator.runtime.replay_graph import Kind
from maiaray.errors import InputError
from maiaray.replays.reader import read_workload
from maiaray.serving.workload.logs.reader import read_log
from maiaray.studies.measurements.reader import read_measurements
from tests.helpers.paths import FIXTURES


def log(path):
    requests = read_log(path)
    later_ns = requests.arrival_ns + 500
    return list(zip(requests.input_tokens.tolist(), later_ns.tolist(), strict=True))


def flows(path):
    sends = (n for own in read_workload(path).nodes.values() for n in own if n.kind == Kind.SEND)
    return [(node.size_bytes, node.start_ps // 1000) for node in sends]


def measurements(path):
    return [(each.case.m, round(each.time_s * 1e9)) for each in read_measurements(path)]


# The names of a count and of a time, then the other columns that the kind needs, with a row.
KINDS = {
    log: ("input_tokens", "arrival", "output_tokens", "7"),
    flows: ("size", "start", "source~target", "1~2"),
    measurements: ("m", "time", "n~k~dtype", "1~2~bf16"),
}
# `@` stands for those other names, `&` for their cells, and `%` for as many blanks.
CLEAN = "COUNT,TIME_us,@\n2560,0.5,&\n48,1250.25,&\n"
NAMED = "note,COUNT,TIME_us,@\na,2560,0.5,&\nb,48,1250.25,&\n"
SEMICOLONS = CLEAN.replace(",", ";")
SAME = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "spaces": CLEAN.replace(",", " , "),
    "decimal commas": SEMICOLONS.replace(".", ","),
    "German groups": "COUNT;TIME_us;@\n2.560;0,5;&\n48;1.250,25;&\n",
    "French groups": "COUNT;TIME_us;@\n2\u202f560;0,5;&\n48;1\u00a0250,25;&\n",
    "English groups": 'COUNT,TIME_us,@\n"2,560",0.5,&\n48,"1,250.25",&\n',
    "floats": "COUNT,TIME_us,@\n2.56E+03,5e-1,&\n48.0,+1250.250,&\n",
    "unit in brackets": CLEAN.replace("TIME_us", "TIME (\u00b5s)"),
    "unit in words": CLEAN.replace("TIME_us", "TIME in microseconds"),
    "units in cells": "COUNT,TIME,@\n2560,500 ns,&\n48,1.25025ms,&\n",
    "padded quotes": CLEAN.replace("2560,0.5", ' "2560" , "0.5" '),
    "titles": "Export, May; all\n\n# COUNT,TIME_us,@\n" + CLEAN,
    "header as a comment": "# " + CLEAN,
    "fenced": f"```csv\nsep=:\n{CLEAN.replace(',', ':')}```\n",
    "trailing delimiters": CLEAN.replace("&\n", "&,,\n"),
    "blank rows": CLEAN.replace("\n48", "\n\n,,%\n  \n48") + "\n\n",
    "comments": CLEAN.replace("\n48", "\n# later, more\n#9,9,&\n48"),
    "header again": CLEAN.replace("\n48", "\nCOUNT,TIME_us,@\n48"),
    "joined files": CLEAN.replace("\n48", "\n\ufeffCOUNT,TIME_us,@\n48"),
    "index": ",COUNT,TIME_us,@\n0,2560,0.5,&\n1,48,1250.25,&\n",
    "ids with #": NAMED.replace("\na,", "\n#1,").replace("\nb,", "\n#2,"),
    "note of two lines": NAMED.replace("\na,", '\n"a,\n""b""",'),
    "row named sum": NAMED.replace("\nb,", "\nsum,"),
    "total in a number's place": CLEAN + "Total,1250.75,%\n",
    "total with gaps": NAMED + "Grand total:,2608,,%\n",
    "short total": CLEAN + "TOTAL,2608\n",
    "subtotal and mean": NAMED.replace("\nb,", "\nSubtotal,2560,,%\nb,") + "Average,1304,,%\n",
}
REFUSED = {
    "comma of two meanings": ("COUNT\tTIME_us\t@\n48\t6,500\t&\n", "line 2: `6,500`.*decimal mark"),
    "point of two meanings": ("COUNT;TIME_us;@\n48;6.500;&\n", "line 2: `6.500`.*decimal mark"),
    "unquoted group": (CLEAN.replace("2560", "2,560"), "line 2: has . cells.*needs quotes"),
    "short row": (CLEAN + "5,1300\n", "line 4: has 2 cells.*cut short"),
    "open quote": (CLEAN + '5,"1300,&\n', "line 4: a quoted cell does not end"),
    "spreadsheet's error": (CLEAN + "#REF!,1300,&\n", "line 4: `#REF!`"),
    "missing value": (CLEAN + "#N/A,1300,&\n", "line 4: `#N/A`"),
    "fraction": ("Title\n\n" + CLEAN.replace("48", "4.8"), "line 5: `4.8`.*not a whole number"),
    "negative": (NAMED.replace("\na,", '\n"a\nb",').replace("48", "-48"), "line 4:.*is negative"),
    "blank": (CLEAN.replace("48", ""), "line 3: .* has no value"),
    "no unit": (CLEAN.replace("_us", ""), "unit"),
    "other header": (CLEAN + "TIME_us,COUNT,@\n", "line 4: a second header"),
    "column twice": (NAMED.replace("note", "COUNT"), "line 1: the columns .* both give"),
    "wrong total": (NAMED + "Total,9999,1300,&\n", "line 4: `Total`.*not the total"),
    "no rows": ("COUNT,TIME_us,@\n\n", "has no "),
}


def saved(read, text, encoding="utf-8", end="\n"):
    count, time, names, cells = KINDS[read]
    delimiter = text[text.index("@") - 1 :].lstrip()[:1].replace("@", text[text.index("@") - 2])
    delimiter = "\t" if "\t" in text else delimiter
    parts = {"COUNT": count, "TIME": time, "@": names, "&": cells, "%": "~" * cells.count("~")}
    for mark, part in (parts | {"~": delimiter, "\n": end}).items():
        text = text.replace(mark, part)
    Path("table").write_bytes(text.encode(encoding))
    return "table"


@pytest.mark.parametrize("read", KINDS)
class TestEveryKind:
    @pytest.mark.parametrize("way", SAME)
    def test_reads_like_a_clean_table(self, read, way):
        assert read(saved(read, SAME[way])) == [(2560, 500), (48, 1_250_250)]

    @pytest.mark.parametrize("end", ["\r\n", "\r"])
    @pytest.mark.parametrize(
        "encoding",
        ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be"],
    )
    def test_in_any_encoding(self, read, encoding, end):
        text = "Gr\u00f6\u00dfe\n" + SAME["unit in brackets"]
        assert read(saved(read, text, encoding, end)) == [(2560, 500), (48, 1_250_250)]

    @pytest.mark.parametrize("way", REFUSED)
    def test_is_refused_with_the_cause(self, read, way):
        text, message = REFUSED[way]
        with pytest.raises(InputError, match=f"^table.*{message}"):
            read(saved(read, text))


def test_a_measurement_with_a_comma_of_two_meanings_is_refused():
    with pytest.raises(InputError, match="line 2: `6,500` in `time_us` may have a decimal mark"):
        read_measurements(FIXTURES / "measurements" / "ambiguous_comma.tsv")

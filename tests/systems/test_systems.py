"""System descriptions: users' files, overrides, profiles and their errors."""

import dataclasses
import re
import subprocess
import sys

import pytest

from maiaray.api.system import list_systems, system
from maiaray.cli.printing.systems import print_system, print_systems
from maiaray.errors import InputError
from maiaray.inputs.text import read_text
from maiaray.systems import load_system, shipped_names
from maiaray.systems.keys import KEYS
from tests.helpers.paths import ROOT

HEAD = "format: 1\nextends: maia200\n"


@pytest.fixture
def write(tmp_path):
    def write_file(text, name="mine.yaml", encoding="utf-8"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(text.encode(encoding))
        return path

    return write_file


def refusal(*arguments):
    with pytest.raises(InputError) as caught:
        load_system(*arguments)
    return str(caught.value)


def parameter(loaded, key):
    return next(found for found in loaded.parameters if found.key == key)


def test_inherited_sources_name_the_system_they_are_about(write, capsys):
    info = system(write("format: 1\nextends: maia200-paper\nhbm.stacks: 8\n"))
    keys = ("chip.clusters", "clock.compute", "hbm.stacks")
    assert [parameter(info, key).inherited_from for key in keys] == ["maia200", "maia200-paper", ""]
    print_system(info)
    shown = re.sub(r"\x1b\[[0-9;]*m", "", capsys.readouterr().out)
    assert re.search(r"4 clusters +P\* ", shown)
    assert "* Inherited from maia200 or maia200-paper" in shown


def test_parameters_are_in_base_units():
    shown = {found.key: (found.value, found.unit) for found in system().parameters}
    assert shown["hbm.latency"] == (250e-9, "s")
    assert shown["hbm.efficiency"] == (88, "%")
    assert shown["fabric.link_bandwidth"] == (50 * 10**9, "B/s")
    assert shown["energy.link"] == (64e-12, "J/B")
    assert shown["energy.mac_bf16"] == (640e-15, "J")
    assert shown["chip.clusters"] == (4, "clusters")


@pytest.mark.parametrize(
    "overrides",
    [
        {"hbm.bandwidth": "3.5TB/s"},
        {"hbm.bandwidth": 3.5e12},
        ["hbm.bandwidth=1TB/s", "hbm.bandwidth = 3.5 TB/s"],
        "hbm.bandwidth=3.5TB/s",
    ],
)
def test_an_override_changes_its_key_and_is_tagged_as_the_user_s(overrides):
    changed = load_system("maia200", overrides)
    assert changed.hbm.bandwidth_bytes_per_s == 3_500 * 10**9
    differing = set(changed.parameters) - set(load_system().parameters)
    assert [(found.key, found.tag) for found in differing] == [("hbm.bandwidth", "U")]
    assert load_system().hbm.bandwidth_bytes_per_s == 7 * 10**12


@pytest.mark.parametrize("links", ["[[0, 3], [3, 0]]", [[0, 3], [3, 0]], ((0, 3), (3, 0))])
def test_links_can_be_overridden(links):
    assert load_system(overrides={"tray.links": links}).tray.links == ((0, 3), (3, 0))


@pytest.mark.parametrize(
    "percents", ["[100,50,100,10]", "[100%, 50%, 100, 10]", (100, 50, 100, 10)]
)
def test_clusters_have_clocks_of_their_own(percents):
    maia = load_system("maia200-paper", {"clock.cluster_percent": percents})
    assert [maia.clock.cluster_hz(cluster) for cluster in range(4)] == [2e9, 1e9, 2e9, 2e8]
    assert load_system(maia) == maia
    full = system("maia200-paper").peak_flops_per_s["fp8"]
    assert system(maia).peak_flops_per_s["fp8"] * 400 == full * 260


def test_the_decode_profile_lowers_the_compute_clock_alone():
    prefill, decode = load_system(), load_system(profile="decode")
    assert (prefill.profile, decode.profile) == ("prefill", "decode")
    assert decode.clock == dataclasses.replace(prefill.clock, compute_hz=1_354_500_000)
    (changed,) = set(decode.parameters) - set(prefill.parameters)
    assert (changed.key, changed.value, changed.tag) == ("clock.compute", 1_354_500_000, "A")
    assert "70% (clock.decode_compute) of 1.935 GHz" in changed.source
    peaks = [system(profile=name).peak_flops_per_s["bf16"] for name in ("prefill", "decode")]
    assert peaks[0] * 7 == peaks[1] * 10


@pytest.mark.parametrize(
    "overrides", [(), "clock.compute=1000000007", "clock.decode_compute=33.3333%", "hbm.stacks=2"]
)
def test_profiles_and_overrides_apply_in_any_order_and_once(overrides):
    decode = load_system("maia200", overrides, "decode")
    assert load_system(decode) == load_system(decode, profile="decode") == decode
    assert load_system(load_system(profile="decode"), overrides) == decode
    assert load_system(load_system("maia200", overrides), profile="decode") == decode
    assert load_system(decode, profile="prefill") == load_system("maia200", overrides)


def test_a_decode_clock_edited_in_python_is_kept():
    decode = load_system(profile="decode")
    clock = dataclasses.replace(decode.clock, compute_hz=10**9)
    assert load_system(dataclasses.replace(decode, clock=clock)).clock == clock


def test_a_bad_profile_is_refused():
    assert "Did you mean `decode`?" in refusal("maia200", (), "Decoding")
    assert "in the decode profile" in refusal("maia200", ["clock.decode_compute=0.01%"], "decode")


def test_a_loaded_system_takes_overrides():
    paper = load_system("maia200-paper")
    assert load_system(paper) == paper
    changed = load_system(paper, {"chip.clusters": 2})
    assert changed == load_system("maia200-paper", ["chip.clusters=2"])
    assert parameter(changed, "chip.clusters").unit == "clusters"


def test_a_system_edited_in_python_is_checked_and_retagged():
    maia = load_system()

    def with_efficiency(ppm):
        return dataclasses.replace(maia, hbm=dataclasses.replace(maia.hbm, efficiency_ppm=ppm))

    edited = load_system(with_efficiency(123_457))
    assert edited.hbm.efficiency_ppm == 123_457
    assert parameter(edited, "hbm.efficiency").tag == "U"
    assert "above zero" in refusal(with_efficiency(0))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("hbm.bandwith=1TB/s", "Did you mean `hbm.bandwidth`?"),
        ("hbm.bandwidth_bytes_per_s=1", "Did you mean `hbm.bandwidth`?"),
        ("efficiency=50%", "Did you mean `hbm.efficiency`?"),
        ("hbm=1", "`hbm` has: capacity, bandwidth"),
        ("hbm.bandwidth", "expected KEY=VALUE"),
        ("hbm.bandwidth=", "needs one value"),
        ("hbm.bandwidth=7TB", "is a size; expected a rate"),
        ("hbm.bandwidth=7", "at least 1 MB/s"),
        ("hbm.bandwidth=0", "above zero"),
        ("hbm.capacity=0GB", "above zero"),
        ("chip.clusters=0", "above zero"),
        ("control.issue=0", "above zero"),
        ("nic.startup=0ns", "above zero"),
        ("nic.latency=0ns", "above zero"),
        ("hbm.efficiency=101%", "at most 100%"),
        ("hbm.bandwidth=901TB/s", "at most 900 TB/s"),
        ("noc.port_bandwidth=1MiB/cycle", "is 2.097 PB/s at a clock.network of 2 GHz"),
        ("noc.mesh_bandwidth=1MiB/cycle", "is 2.029 PB/s at a clock.compute of 1.935 GHz"),
        ("clock.compute=200GHz", "at most 900 TB/s"),
        ("chip.clusters=1e9", "at most 64"),
        ("clock.cluster_percent=[100,50]", "it has 2 and chip.clusters is 4"),
        ("clock.cluster_percent=[100,0,100,100]", "gives cluster 1 0%"),
        ("clock.cluster_percent=[100,100,100,101]", "must be 1 to 100"),
        ("clock.cluster_percent=[1,0.5,1,1]", "not a whole number"),
        ("clock.cluster_percent=50", "needs a list of values"),
        ("clock.cluster_percent=[[50]]", "needs a list of values"),
        ("clock.cluster_percent=", "needs a list of values"),
        ("hbm.regions=4", "must divide hbm.stacks, which is 6"),
        ("hbm.regions=3", "must divide chip.clusters, which is 4"),
        ("hbm.stacks=65", "at most 64"),
        ("noc.priorities=9", "at most 8"),
        ("energy.mac_fp8=1pJ/bit", "is an energy per byte"),
        ("energy.hbm=1J", "at most 1 uJ/B"),
        ("power.rated=0W", "above zero"),
        ("nic.count=19", "gives chip 0 20 links"),
        ("tray.links=[[0,1],[2,0]]", "must be symmetric"),
        ("tray.links=[[0,1],[1]]", "must be square"),
        ("tray.links=[[1]]", "to itself"),
        ("tray.links=[]", "a row for each"),
        ("tray.links=7", "needs a list of rows"),
        ("tray.links=[[0,1]", "not valid YAML"),
    ],
)
def test_a_bad_override_is_named_with_its_cause(override, message):
    refused = refusal("maia200", [override])
    assert f"override `{override}`" in refused
    assert message in refused


def test_values_at_the_limits_are_accepted():
    overrides = ["hbm.bandwidth=900TB/s", "hbm.efficiency=100%", "hbm.latency=0", "nic.count=28"]
    overrides += ["energy.hbm=0", "energy.mac_fp4=0", "power.static=0", "power.voltage_floor=0"]
    assert load_system(overrides=overrides).hbm.latency_ps == 0


def test_the_memory_clock_cannot_stop_hbm():
    assert "leaves 1 kB/s" in refusal("maia200", ["hbm.bandwidth=1GB/s", "clock.memory=0.0001%"])


def test_a_file_extends_another_relative_to_itself(write):
    write(HEAD + "hbm:\n  capacity: 141 GB\n  bandwidth: 1e12\nnic:\n", "bases/base.yaml")
    path = write(
        "format: 1\nextends: bases/base.yaml\n"
        "hbm.capacity: {value: 80 GB, tag: R, source: &talk A talk}\n"
        "hbm.latency: {value: 1 us, tag: R, source: *talk}\n"
    )
    mine = load_system(path)
    assert (mine.name, mine.description) == ("mine", "Based on base.")
    assert (mine.hbm.capacity_bytes, mine.hbm.bandwidth_bytes_per_s) == (80 * 10**9, 10**12)
    assert parameter(mine, "hbm.bandwidth").tag == "U"
    assert parameter(mine, "hbm.latency").source == "A talk"
    assert mine.tile == load_system().tile


def test_an_edited_file_is_read_again(write):
    assert load_system(write(HEAD + "chip.clusters: 2\n")).chip.clusters == 2
    assert load_system(write(HEAD + "chip.clusters: 3\n")).chip.clusters == 3


@pytest.mark.parametrize(
    ("text", "line", "message"),
    [
        (HEAD + "hbm:\n  bandwith: 1 TB/s\n", 4, "Did you mean `hbm.bandwidth`?"),
        (HEAD + "hmb:\n  bandwidth: 1 TB/s\n", 3, "Did you mean `hbm`?"),
        ("format: 1\nextend: maia200\n", 2, "Did you mean `extends`?"),
        ("format: 1\nextends: maia20\n", 2, "Did you mean `maia200`?"),
        ("format: 1\nextends: mine.yaml\n", 2, "cycle: mine.yaml -> mine.yaml"),
        (HEAD + "hbm.latency: {valeu: 1 ns}\n", 3, "Did you mean `value`?"),
        (HEAD + "hbm.latency: {tag: A}\n", 3, "has no `value`"),
        (HEAD + "hbm.latency: {value: 1 ns, tag: X}\n", 3, "unknown tag `X`"),
        (HEAD + "hbm.latency: {value: 1 ns, tag: P}\n", 3, "needs a `source`"),
        (HEAD + "hbm:\n  latency: 1 ns\n  latency: 2 ns\n", 5, "duplicate key `latency`"),
        (HEAD + "hbm:\n  latency: 1 ns\nhbm.latency: 2 ns\n", 5, "duplicate key `hbm.latency`"),
        (HEAD + "hbm:\n  efficiency:\n    value: 120%\n", 5, "at most 100%"),
        (HEAD + "hbm:\n  latency:\n", 4, "needs one value"),
        (HEAD + "hbm: 7\n", 3, "`hbm` must hold"),
        (HEAD + "hbm:\n\tlatency: 1 ns\n", 4, "Use spaces, not tabs"),
        (HEAD + "name: \x1b\n", 3, "control character"),
        (HEAD + "name: &a [*a]\n", 3, "not defined before use"),
        (HEAD + "name: " + "[" * 100, 3, "levels deep"),
        (HEAD + "---\n" + HEAD, 4, "second YAML document"),
        ("optics: {}\nformat: 2\n", 2, "newer than this maiaray"),
        ("format: one\n", 1, "unknown format"),
        ("extends: maia200\n", 1, "`format` is missing"),
        ("- 1\n", 1, "a system description must hold"),
    ],
)
def test_a_bad_file_is_named_with_its_line_and_cause(write, text, line, message):
    path = write(text)
    refused = refusal(path)
    assert refused.startswith(f"{path}, line {line}: ")
    assert message in refused


def test_missing_keys_are_listed(write):
    shipped = (ROOT / "topology/maia200.yaml").read_text(encoding="utf-8")
    path = write(re.sub(r"\nhost:\n(  .*\n)+", "", shipped))
    assert refusal(path).startswith(f"{path}: missing host.bandwidth, host.latency, ")


def test_a_cycle_through_two_files_is_refused(write):
    write("format: 1\nextends: ./a.yaml\n", "b.yaml")
    assert "a.yaml -> b.yaml -> a.yaml" in refusal(write("format: 1\nextends: b.yaml\n", "a.yaml"))


def test_an_alias_bomb_is_refused(write):
    levels = [f"l{n}: &l{n} [{', '.join([f'*l{n - 1}'] * 10)}]" for n in range(1, 12)]
    assert "aliases expanded" in refusal(write(HEAD + "l0: &l0 x\n" + "\n".join(levels)))


def test_what_is_no_description_is_refused(write, tmp_path):
    assert "Did you mean `maia200`?" in refusal("Maia-200")
    assert "there is no file" in refusal("~no-such-user/mine.yaml")
    assert "is a folder" in refusal(tmp_path)
    assert "is empty" in refusal(write("# nothing\n"))
    assert "not a text file" in refusal(write("PK\x03\x04\0\0\0"))
    assert "larger than the limit" in refusal(write(HEAD + "#" * 2**20))


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_files_read_the_same_however_they_were_saved(write, encoding, line_end):
    text = HEAD + "control:\n  launch: 2 \u00b5s\n"
    clean = load_system(write(text))
    saved = write(text.replace("\n", line_end), encoding=encoding)
    assert read_text(saved, 1000) == text
    assert load_system(saved) == clean


def test_no_break_spaces_are_spaces(write):
    text = HEAD + "hbm:\n  capacity: 1 GB\n"
    assert load_system(write(text.replace(" ", "\u00a0"))).hbm.capacity_bytes == 10**9


def test_loading_imports_neither_numpy_nor_ray():
    script = (
        "import sys; from maiaray.systems import load_system; load_system(); "
        "assert not {'numpy', 'ray'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


def test_output_fits_80_columns_and_cuts_nothing(monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "80")
    print_systems(list_systems())
    print_system(system())
    shown = re.sub(r"\x1b\[[0-9;]*m", "", capsys.readouterr().out)
    assert max(map(len, shown.splitlines())) <= 80
    assert "\u2026" not in shown
    assert all(word in shown for word in (*KEYS, *shipped_names(), "10,145"))


def test_users_text_is_shown_literally(write, capsys):
    text = 'name: "[/x]"\ndescription: "[/y] \\e[2J"\nhbm.latency: {value: 1 ns, source: "[/z]"}\n'
    info = system(write(HEAD + text))
    print_system(info)
    print_systems([info])
    shown = capsys.readouterr().out
    assert [shown.count(tag) for tag in ("[/x]", "[/y]", "[/z]", "\x1b[2J")] == [2, 2, 1, 0]


def test_the_manual_s_example_loads(write):
    manual = (ROOT / "docs/reference/systems.md").read_text(encoding="utf-8")
    (example,) = re.findall(r"```yaml\n(.*?)```", manual, re.DOTALL)
    assert load_system(write(example)).hbm.capacity_bytes == 288 * 10**9

"""Users' kernels and collectives run inside whole models, and wrong ones are refused."""

import json
from pathlib import Path

import pytest

import maiaray
from maiaray import InputError, ProgramError
from tests.helpers.paths import FIXTURES, ROOT
from tests.helpers.reference_outputs import assert_matches, forced
from tests.helpers.run_results import read_json
from tests.helpers.small_setups import SMALL_CHIP, TINY, shortened
from tests.helpers.user_families import LOAD

EXAMPLES, KERNELS = ROOT / "workloads/replacements", ROOT / "tests/helpers/own_code/kernels.py"
ATTENTION, ALL_REDUCE = EXAMPLES / "head_per_tile.py", EXAMPLES / "tray_all_reduce.py"
RIGHT = "call.map_rows(lambda g, u: g * g.sigmoid() * u, [call.gate, call.up], [call.out])"
SEND_TO_ALL = """
    inbox = c.scratch(c.size, c.size)
    with c.step():
        for member in c.loop(c.size):
            c.receive(inbox.at(member, c.input), member)
            c.send(c.input, member)
        c.add(inbox.every(c.input), out=c.output)"""


def written(*lines, header="def swiglu(call):"):
    Path("mine.py").write_text("\n    ".join((header, *lines)) + "\n")
    return "mine.py"


def estimate(model=TINY, **options):
    return maiaray.estimate(model, **{"overrides": SMALL_CHIP, "context": 9} | options)


def matched(model, replacements, copies=1, **options):
    cases = read_json(FIXTURES / model / "reference.json")[: options.pop("cases", 3)] * copies
    options = {"overrides": SMALL_CHIP, "replacements": replacements} | options
    result = forced(FIXTURES / model, cases, **options)
    for sequence, case in zip(result.sequences, cases, strict=True):
        assert_matches(sequence, case, mean=0.06, worst=0.25)
    assert result.gain.changed
    return result


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "layout"),
    [
        ("llama-biased", {"tp": 2, "micro_batches": 2}),
        ("granite-moe", {"ep": 2}),
        ("deepseek-v3", {"pp": 2}),
    ],
)
def test_a_model_with_replaced_kernels_matches_transformers(model, layout):
    matched(model, KERNELS, **layout)


@pytest.mark.parametrize(
    "layout",
    [{"cases": 2}, pytest.param({"page_tokens": 4, "pp": 2}, marks=pytest.mark.slow)],
)
def test_the_example_attention_matches_transformers(layout):
    assert matched("qwen2-bias", ATTENTION, copies=2, **layout).gain.same_tokens


def test_a_prefill_attention_matches_transformers_in_chunks_or_is_refused():
    prefill = KERNELS.with_name("prefill.py")
    matched("qwen2-bias", prefill, chunk_tokens=79)
    Path("wrong.py").write_text(prefill.read_text().replace(" + (call.context - tokens)", ""))
    with pytest.raises(ProgramError, match=r"prefill_attention is refused(.|\n)*`out` differ"):
        matched("qwen2-bias", "wrong.py", chunk_tokens=79)


@pytest.mark.slow
def test_replaced_collectives_match_transformers_on_actors(shared_ray):
    ring = ROOT / "workloads/algorithms/two_way_ring.py"
    file = written(SEND_TO_ALL.strip(), header="def all_reduce(c):")
    for lanes in (1, 2):
        matched("qwen2-bias", [ring, file], tp=3, micro_batches=lanes, actors=2)


@pytest.mark.slow
@pytest.mark.parametrize(("workload", "least"), [("short_decodes", 1.3), ("two_trays", 1.03)])
def test_an_example_gains(workload, least):
    result = maiaray.run(EXAMPLES / f"{workload}.yaml")
    assert result.gain.speedup > least
    assert result.gain.shipped["time_s"] == pytest.approx(result.time_s * result.gain.speedup)


@pytest.mark.slow
def test_the_example_attention_passes_with_near_and_far_memory():
    model = shortened("llama-3.1-8b", 1)
    result = maiaray.estimate(
        model, batch=33, context=700, system="maia300", replacements=ATTENTION
    )
    assert result.gain.changed


def test_the_example_all_reduce_is_right_and_quicker():
    ours, theirs = (
        maiaray.collective("all-reduce", chips=8, size="256KiB", dtype="bf16", **options)
        for options in ({"algorithm": ALL_REDUCE, "values": True, "actors": "none"}, {})
    )
    assert ours.correct
    assert ours.time_s < theirs.time_s


def test_both_runs_have_the_faults_of_an_iterator():
    faults = ["slow-chip=0:0.5"]
    result = estimate(replacements=written(RIGHT), faults=iter(faults))
    assert result.gain.shipped["time_s"] == estimate(faults=faults).time_s


def test_the_gain_is_against_the_run_without(call):
    flags = [str(TINY), "--context=9", *(f"--set={each}" for each in SMALL_CHIP), "--out=run"]
    slower = RIGHT.replace("* u", "* u" + " + g.tanh() * 0" * 40)
    status, out, _ = call("estimate", *flags, "--replace", written("print(1)", slower), "--json")
    result, plain = json.loads(out), estimate()
    assert status == 0
    assert result["gain"]["shipped"]["time_s"] == plain.time_s < result["time_s"]
    assert maiaray.open_run(result["run_dir"]).description["result"]["gain"] == result["gain"]
    assert result["gain"]["speedup"] == plain.time_s / result["time_s"]
    assert read_json("run/shipped/run.json")["result"]["digest"] == plain.digest
    assert plain.gain is None


@pytest.mark.parametrize("body", [RIGHT, "runpy.run_path({!r})['swiglu'](call)"])
def test_a_kernel_pays_one_launch_like_the_shipped_one(body):
    file = written("import runpy", body.format(str(KERNELS)))
    overrides = [*SMALL_CHIP, "software.kernel_launch=100us"]
    gain = estimate(replacements=file, overrides=overrides, checks=False).gain
    assert gain.replaced["time_s"] == pytest.approx(gain.shipped["time_s"], abs=10e-6)


def test_a_function_that_is_never_used_is_reported(call):
    flags = [str(TINY), "--context=9", *(f"--set={each}" for each in SMALL_CHIP)]
    files = ["--replace", written("return NotImplemented"), "--replace", str(ALL_REDUCE)]
    assert "no call was replaced" in call("estimate", *flags, *files)[1]


SEMAPHORE = "never = call.kernel.device.semaphore()"


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ([RIGHT.replace("g.sigmoid()", "u.sigmoid()")], "values of `out` differ"),
        ([RIGHT.replace("* u", "* u * 1.1")], "values of `out` differ"),
        ([RIGHT.replace("* u", "* u * g.sqrt() / g.sqrt()")], "is nan, not"),
        (["pass"], "nothing has written byte 0 of `out`"),
        ([RIGHT.replace("call.out", "call.out.manual()")], "Race on `out`(.|\n)*mine.py:2"),
        ([SEMAPHORE, "call.kernel.device.dma.sync(wait=never)", RIGHT], "Deadlock(.|\n)*mine.py:3"),
        ([SEMAPHORE, "call.kernel.device.dma.sync(signal=never)", RIGHT], "mine.py:3"),
        ([RIGHT, "call.kernel.device.dma.copy(call.out, call.up)"], "mine.py:3: .* the input up"),
    ],
)
def test_a_wrong_kernel_is_refused_with_the_cause(lines, cause):
    opening = r"mine.py:1: swiglu is refused for gate bf16\[1, 101\].*\n.*"
    with pytest.raises(ProgramError, match=opening + f"(.|\n)*{cause}") as caught:
        estimate(replacements=written(*lines))
    assert (caught.value.finding.file, caught.value.finding.line) == ("mine.py", 1)
    assert not list(Path().glob("runs/*"))


@pytest.mark.slow
def test_it_is_checked_on_the_models_own_shapes():
    file = written(
        RIGHT.replace(
            "call.gate, call.up], [call.out",
            "call.gate[:, :64], call.up[:, :64]], [call.out[:, :64]",
        )
    )
    assert estimate(replacements=file, tp=2).gain.checked
    with pytest.raises(ProgramError, match="nothing has written byte 128"):
        estimate(replacements=file)


def test_it_is_checked_on_fewer_rows_than_the_most():
    few = "call.kernel.when(call.out.shape[0] > 2)"
    with pytest.raises(ProgramError, match=r"refused for gate bf16\[3, 101\]"):
        estimate(replacements=written(f"with {few}:", f"    {RIGHT}"), batch=5, replicas=2)


def test_an_attention_that_forgets_the_page_table_is_refused():
    Path("mine.py").write_text(ATTENTION.read_text().replace("pages[sequence,", "pages[0,"))
    with pytest.raises(ProgramError, match=r"decode_attention is refused.*\n.*`out` differ"):
        estimate(FIXTURES / "qwen2-bias", batch=4, replacements="mine.py")


@pytest.mark.slow
def test_a_looser_tolerance_or_no_checks_let_it_through():
    rough = RIGHT.replace("* u", "* u * 1.1")
    file = written(rough, header="TOLERANCE = 0.15\ndef swiglu(call):")
    assert estimate(replacements=file).gain.checked
    assert not estimate(replacements=written(rough), checks=False).gain.checked


def test_a_wrong_collective_is_refused(call):
    twice = SEND_TO_ALL.strip().replace("c.add(", "c.add(c.input, ")
    file = written(twice, header="def all_reduce(c):")
    status, _, err = call("estimate", str(TINY), "--tp=2", "--replace", file)
    assert status == 1
    assert err.startswith("mine.py:1: all_reduce is refused among 2 chips.\nmine.py:7: ")


@pytest.mark.parametrize(
    ("header", "line", "message"),
    [
        ("def swiglu(call):", "call.gates", "^mine.py:2: AttributeError"),
        ("def swiglu(call):", "call.kernel.tile.dma.copy(call.up, call.out)", "mine.py:2: "),
        ("def swiglu(call):", "call.kernel.tile.buffer(1 << 20, call.up.dtype)", "mine.py:2"),
        ("def swiglu(call):", f"{RIGHT}; return NotImplemented", "before writing anything"),
        ("def swiglu(call):", "for _ in call.kernel.loop(2): return", "cannot leave"),
        ("def swiglu():", "pass", "^mine.py: TypeError: swiglu"),
        ("def all_reduce(c):", "raise KeyError(7)", "^mine.py:2: KeyError: 7"),
        ("def allreduce(c):", "pass", "replaces nothing.*Did you mean `all_reduce`"),
        ("TOLERANCE = 5\ndef swiglu(call):", "pass", "TOLERANCE in mine.py is a share"),
    ],
)
def test_an_error_names_the_users_line(header, line, message):
    with pytest.raises(InputError, match=message):
        estimate(replacements=written(line, header=header), tp=2)


def test_two_files_cannot_replace_one_kernel():
    with pytest.raises(InputError, match=r"Both mine.py and .*kernels.py replace swiglu"):
        estimate(replacements=[written(RIGHT), KERNELS])


@pytest.mark.slow
def test_serving_costs_are_filed_under_the_code_and_its_check():
    def served(line, **options):
        options |= {"cache": "cache", "overrides": SMALL_CHIP, "replacements": written(line)}
        return maiaray.serve(TINY, **LOAD, **options)

    slow = RIGHT.replace("* u", "* u" + " + g.tanh() * 0" * 40)
    first, again, slower = map(served, (RIGHT, RIGHT, slow))
    assert (again.emulations, again.digest) == (0, first.digest)
    assert slower.emulations == first.emulations > 0
    assert slower.gain.speedup < first.gain.speedup
    assert slower.gain.shipped == first.gain.shipped
    wrong = RIGHT.replace("* u", "")
    served(wrong, checks=False)
    with pytest.raises(ProgramError, match="swiglu is refused"):
        served(wrong)


@pytest.mark.slow
def test_a_plan_on_ray_tasks(shared_ray, call):
    options = LOAD | {"chips": 2, "tpot": "1ms", "formats": "own", "pools": 1, "tightenings": 0}
    options |= {"cache": "cache", "actors": 1, "overrides": SMALL_CHIP}
    plan = maiaray.plan(TINY, replacements=[written(RIGHT), ALL_REDUCE], layouts="tp=1", **options)
    assert plan.gain.replaced["rate"] == plan.best.rate
    status, out, _ = call("serve", *plan.best.serve_args, "--json")
    assert (status, json.loads(out)["tpot_s"]["p90"]) == (0, plan.best.tpot_s)
    with pytest.raises(ProgramError, match=r"mine.py:1: swiglu is refused"):
        maiaray.plan(TINY, replacements=written("pass"), **options)
    # One chip would serve, but the error must not pass for a layout that does not fit.
    with pytest.raises(InputError, match=r"^mine.py:2: ZeroDivisionError"):
        maiaray.plan(TINY, replacements=written("1 / 0", header="def all_reduce(c):"), **options)

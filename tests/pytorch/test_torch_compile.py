"""What `compile` promises beyond values: names, fusion, plans, errors, lowerings and actors."""

import dataclasses
import inspect
import runpy
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

import maiaray
from maiaray.lang import fp32
from maiaray.torch import Backend, UnsupportedError, register
from tests.helpers.manual import run_manual
from tests.helpers.paths import ROOT
from tests.helpers.pytorch import SMALL, Function, check, labels, run

SPLIT = {"up": "colwise", "down": "rowwise"}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 32), nn.Linear(32, 16)

    def forward(self, x):
        hidden = self.up(x).relu()
        return (self.down(hidden) + x).tanh() * 2


@torch.library.custom_op("tests::halves", mutates_args=())
def halves(x: torch.Tensor, scale: float = 3.0) -> tuple[torch.Tensor, torch.Tensor]:
    return x[:2] * scale, x[2:].clone()


@halves.register_fake
def _(x, scale=3.0):
    return x[:2].clone(), x[2:].clone()


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(number for number, line in enumerate(lines) if text in line)


def test_the_trace_has_the_modules_names_and_lines():
    _, compiled = run(Block(), torch.randn(4, 16), detail="instructions", chips=2, plan=SPLIT)
    rows = maiaray.open_run(compiled.last_run).table("instructions", ["operation", "file", "line"])
    first, second = (line_of(Block.forward, text) for text in ("hidden =", "return"))
    assert {tuple(row.values()) for row in rows.to_pylist()} == {
        ("up/linear", __file__, first),
        ("down/linear", __file__, second),
        ("down/all_reduce", __file__, second),
        ("add+tanh+mul/map", __file__, second),
    }


def test_fusing_saves_passes_over_hbm():
    block, x = Block(), torch.randn(64, 16)
    fused, apart = (check(block, x, tolerance=0.02, fuse=fuse) for fuse in (True, False))
    assert labels(apart) - labels(fused) == {"relu/map", "add/map", "tanh/map", "mul/map"}
    saved_bytes = 2 * 4 * 64 * (32 + 16 + 16)
    assert apart.last_run.hbm_bytes - fused.last_run.hbm_bytes == saved_bytes
    assert fused.last_run.time_s < apart.last_run.time_s


def test_what_the_host_works_out_is_listed():
    def forward(x, layer):
        table = torch.arange(4.0).erfinv()
        return x * table[0] + layer.weight.T.sum(0)

    compiled = check(Function(forward, layer=nn.Linear(2, 4)), torch.randn(4))
    assert [(each.operator.split(".")[1], each.line) for each in compiled.folded] == [
        ("arange", line_of(forward, "table =")),
        ("erfinv", line_of(forward, "table =")),
        ("sum", line_of(forward, "return")),
    ]


def test_all_unsupported_operators_are_listed_at_once():
    def forward(x, layer):
        y = halves(x.erfinv().erfinv())[0]
        return layer(y[None]).double(), x + torch.rand(4, 4)

    with pytest.raises(UnsupportedError) as caught:
        run(Function(forward, layer=nn.ConvTranspose1d(2, 2, 1)), torch.randn(4, 4))
    names = [each.operator.split(".")[1] for each in caught.value.operators]
    assert names == ["erfinv", "halves", "convolution", "_to_copy", "rand"]
    message = str(caught.value)
    assert f"{__file__}:{line_of(forward, 'y =')}: aten.erfinv.default: it has no" in message
    assert "in parts.layer: it cannot be transposed" in message
    assert "float64" in message


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (lambda x: x[x > 0].erfinv(), "erfinv"),
        (lambda x: x[x > 0].sum(), "aten.index.Tensor: a shape or"),
        (lambda x: x * x.sum().item(), "_local_scalar_dense"),
        (lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, [x]), "cond"),
        (lambda x: x.long() @ x.long()[:, None], "would round integers"),
        (lambda x: nn.functional.dropout(x, 0.5), r"eval\(\)"),
    ],
)
def test_what_the_chips_would_get_wrong_is_refused(function, named):
    with pytest.raises(UnsupportedError, match=named):
        run(function, torch.randn(4))


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x.no_such_method(), "AttributeError"),
        (lambda x: nn.functional.linear(x, torch.ones(3, 5)), "RuntimeError"),
        (lambda x: x if x.sum() > 0 else -x, "Python depends on a tensor's values"),
    ],
)
def test_an_error_in_the_module_has_its_line(function, cause):
    with pytest.raises(maiaray.InputError, match=cause) as caught:
        run(function, torch.randn(4))
    assert str(caught.value).startswith(f"{__file__}:{function.__code__.co_firstlineno}: ")


def test_an_index_out_of_range_has_the_modules_line():
    def forward(x, rows):
        return x[rows, rows]

    with pytest.raises(maiaray.ProgramError) as caught:
        run(forward, torch.randn(4, 2), torch.tensor([2]))
    finding = caught.value.finding
    assert (finding.file, finding.line) == (__file__, line_of(forward, "return"))


def test_a_users_lowering_gets_whole_tensors_and_defaults():
    @register(torch.ops.tests.halves)
    def _(ops, x, scale):
        return ops.map(lambda value: value * scale, x[:2], dtype=fp32), x[2:]

    module = Function(lambda x, up: halves(up(x).T), up=nn.Linear(16, 8))
    options = {"chips": 2, "plan": {"parts.up": "colwise"}, "tolerance": 0.02}
    assert "tests.halves/map" in labels(check(module, torch.randn(3, 16), **options))


def test_a_users_lowering_replaces_a_shipped_one():
    register(torch.ops.aten.relu)(lambda ops, x: ops.map(abs, x))
    x = torch.randn(8)
    assert torch.equal(run(lambda x: x.relu() + 1, x)[0], x.abs() + 1)


@pytest.mark.parametrize(
    ("lowering", "cause"),
    [
        (lambda ops, x, scale: 1 / 0, "ZeroDivisionError"),
        (lambda ops, x: x, "TypeError"),
        (lambda ops, x, scale: x, r"must return tensors of the shapes \[\(2,\), \(3,\)\]"),
        (lambda ops, x, scale: ops.matmul(x, x[:2]), "cannot multiply"),
    ],
)
def test_an_error_in_a_users_lowering_has_its_line(lowering, cause):
    register(halves)(lowering)
    with pytest.raises(maiaray.MaiarayError, match=cause) as caught:
        run(halves, torch.randn(5))
    assert str(caught.value).startswith(f"{__file__}:{lowering.__code__.co_firstlineno}: ")


def test_pytorchs_own_styles_mean_the_same_as_the_words():
    block, x = Block(), torch.randn(4, 16)
    plans = [
        SPLIT,
        {"u*": ColwiseParallel(), "down": RowwiseParallel()},
        {"up": "colwise_gather_output"},
        {"up": ColwiseParallel(output_layouts=Replicate())},
        {"down": "rowwise"},
    ]
    digests = [check(block, x, tolerance=0.02, chips=4, plan=p).last_run.digest for p in plans]
    assert [digests.index(each) for each in digests] == [0, 0, 2, 2, 4]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"chips": 2}, "Without a plan"),
        ({"chips": 2, "plan": {"top": "colwise"}}, "'top' matches no linear layer"),
        ({"chips": 2, "plan": {"up": "sideways"}}, "style 'sideways'"),
        ({"chips": 2, "plan": {"up": "colwise", "*": "rowwise"}}, "both colwise and rowwise"),
        ({"chips": 3, "plan": SPLIT}, "in up: its 32 outputs do not divide among 3 chips"),
        ({"plan": ["up"]}, "A plan is a dict"),
        ({"chips": 0}, "chips"),
        ({"tp": 2}, "no option 'tp'"),
        ({"overrides": {"hbm.capacity": "1MB"}}, "does not fit"),
    ],
)
def test_bad_options_are_named(options, cause):
    with pytest.raises(maiaray.InputError, match=cause):
        maiaray.torch.compile(Block(), torch.randn(8192, 16), **options)


@pytest.mark.parametrize(
    ("x", "cause"),
    [
        (torch.tensor([2**40]), "holds 1099511627776"),
        (torch.ones(1, dtype=torch.float64), "input 0 is torch.float64"),
    ],
)
def test_inputs_that_the_chips_cannot_hold_are_named(x, cause):
    with pytest.raises(maiaray.InputError, match=cause):
        run(lambda x: x + 1, x)


def test_it_compiles_again_only_when_shapes_or_weights_change(monkeypatch):
    block, lowered, capture = Block(), [], maiaray.torch.compiled.capture
    monkeypatch.setattr("maiaray.torch.compiled.capture", lambda t: lowered.append(t) or capture(t))
    compiled = maiaray.torch.compile(block, torch.randn(4, 16), system=SMALL)
    for rows, changed, expected in ((4, False, 1), (4, False, 1), (5, False, 2), (5, True, 3)):
        with torch.no_grad():
            if changed:
                block.up.weight.neg_()
            x = torch.randn(rows, 16)
            torch.testing.assert_close(compiled(x), block(x), rtol=0, atol=0.03)
        assert len(lowered) == expected


def test_side_effects_and_objects_are_the_modules_own():
    @dataclasses.dataclass
    class Report:
        total: torch.Tensor
        note: str

    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(3))

        def forward(self, x, log, *, note):
            self.total += x.mul_(2)
            log.append(-x)
            return Report(self.total + 1, note)

    module, x, log = Counting(), torch.ones(3), []
    compiled = maiaray.torch.compile(module, (x, log), {"note": "a"}, system=SMALL)
    assert not log
    reports = [compiled(x, log, note=note) for note in "ab"]
    assert [(each.total.tolist(), each.note) for each in reports] == [
        ([3] * 3, "a"),
        ([7] * 3, "b"),
    ]
    assert [each[0] for each in (x, module.total, *log)] == [4, 6, -2, -4]


def test_the_back_end_follows_shapes_and_weights_and_warns_of_the_host():
    torch.compiler.reset()
    backend = Backend(system=SMALL)
    with pytest.warns(UserWarning, match="runs on the host"):
        torch.compile(lambda x: x + 1, backend=backend)(torch.ones(2))
    for rows in (4, 5, 6):
        block, x = Block(), torch.randn(rows, 16)
        result = torch.compile(block, backend=backend, fullgraph=True)(x)
        torch.testing.assert_close(result, block(x), rtol=0, atol=0.03)
        assert backend.last_run.digest == run(block, x)[1].last_run.digest
        assert labels(backend) == {"up/linear", "down/linear", "add+tanh+mul/map"}


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.enable_grad])
def test_the_callers_gradient_mode_makes_no_difference(mode):
    with mode():
        compiled = check(Block(), torch.randn(4, 16), tolerance=0.02)
    assert labels(compiled) == {"up/linear", "down/linear", "add+tanh+mul/map"}


def test_layers_in_containers_have_their_names_on_both_routes():
    torch.compiler.reset()
    inner = nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)))
    x, backend = torch.randn(2, 4), Backend(system=SMALL)
    torch.compile(inner, backend=backend, fullgraph=True)(x)
    assert (
        labels(backend) == labels(run(inner, x)[1]) == {"0/linear", "1.0/linear", "1.1/layer_norm"}
    )


def test_timing_alone_leaves_real_inputs_as_they_were():
    x = torch.ones(4)
    result, compiled = run(lambda x: x.add_(1) * 2, x, values=False)
    assert result.is_meta
    assert x.tolist() == [1] * 4
    assert compiled.last_run.digest == run(lambda x: x.add_(1) * 2, x)[1].last_run.digest


def test_actors_give_the_same_bits_and_times(shared_ray):
    block, x = Block(), torch.randn(4, 16)
    here, alone = run(block, x, chips=2, plan=SPLIT)
    address = shared_ray.get_runtime_context().gcs_address
    there, apart = run(block, x, chips=2, plan=SPLIT, actors="per-chip", address=address)
    assert len(apart.last_run.actors) == 2
    assert apart.last_run.digest == alone.last_run.digest
    assert torch.equal(here, there)


def test_the_example_runs_from_outside_the_package():
    example = ROOT / "workloads" / "pytorch" / "own_operator.py"
    printed = subprocess.check_output([sys.executable, example], text=True)
    assert printed.startswith("correct: True")
    assert "example.add_and_norm/map_rows" in printed


def test_the_qwen_step_reads_its_weights_once_and_moves_its_cache_thrice():
    example = runpy.run_path(str(ROOT / "workloads" / "pytorch" / "qwen_decode.py"))
    step = example["through_pytorch"](fuse=False, layers=1)
    weights = 3584 * (151_936 + 3 * 18_944 + 2 * 3584 + 2 * 512)
    assert step.hbm_bytes == pytest.approx(2 * (weights + 3 * 2 * 512 * 16_384), rel=0.005)
    assert sum(example["by_part"](step).values()) == pytest.approx(step.time_s)


def test_the_manuals_code_runs():
    run_manual("pytorch.md", 4)

"""At the edges of each type, the chips give what PyTorch gives, or an error."""

import contextlib
import math
import random

import pytest
import torch
from torch import nn, tensor
from torch.nn import functional as f

import maiaray
from tests.helpers.pytorch import SMALL, Function, check, run

OPERATORS = [
    lambda a, b: (a + b, a * b, 3 - a, -a, a.abs(), a**3, a + 200, a.add(b, alpha=3)),
    lambda a, b: (a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc")),
    lambda a, b: (a // 300, a % -7, a % 0.3, a // 0.1, a.div(0.1, rounding_mode="trunc")),
    lambda a, b: (a < b, a == 0.1, a > 300, a == -1, a < b[0, 0], a * b > a, (a * 3).floor()),
    lambda a, b: (a.maximum(b[0, 2]), a.clamp(min=b), a.round(), a.isinf(), a & b, ~a),
    lambda a, b: (a.sum(1, dtype=b.dtype), a.cumsum(1, dtype=b.dtype), a.any(dim=[])),
    lambda a, b: (*a.max(1), *a.min(1), a.amin(0), f.max_pool2d(a[None], 2, 1, 1)),
    lambda a, b: (a.to(b.dtype), a.clone().copy_(b) + 1, a.slice_scatter(b[:, :2], 1, 0, 2)),
]
PAIRS = [
    (torch.int32, torch.int32),
    (torch.uint8, torch.int64),
    (torch.int8, torch.uint8),
    (torch.int16, torch.bool),
    (torch.bfloat16, torch.bfloat16),
    (torch.float16, torch.int8),
]


def drawn(chance, dtype, others):
    pool = [1, 2, 3, -7, 100, 127, -300, 20_000, *others]
    if dtype.is_floating_point:
        pool = [0.1, 2.5, -3.5, 0.7, 7, 100.7, -77.7, *others]
    return tensor(chance.choices(pool, k=24)).reshape(4, 6).to(dtype)


@pytest.mark.parametrize("seed", range(len(PAIRS)))
def test_mixed_types_give_what_pytorch_does(seed):
    chance, (first, second) = random.Random(seed), PAIRS[seed]
    extremes = [-(2**31), 2**31 - 1, 2**24 + 1] * 2 * (not first.is_floating_point)
    specials = [math.nan, math.inf, -math.inf] * second.is_floating_point
    a, b = drawn(chance, first, [0, *extremes, *specials]), drawn(chance, second, [])
    taken = []
    for each in OPERATORS:
        # PyTorch lacks some for some types.
        with contextlib.suppress(RuntimeError, NotImplementedError):
            each(a, b)
            taken.append(each)
    assert len(taken) >= 5

    def function(a, b):
        return [each(a, b) for each in taken]

    result = maiaray.torch.compile(Function(function), (a, b), system=SMALL)(a, b)
    torch.testing.assert_close(result, function(a, b), equal_nan=True)


@pytest.mark.parametrize(
    ("function", "fits", "overflows"),
    [
        (lambda x: x * x, 46_340, 100_000),
        (lambda x: x[1:] ** 3 % 7 > 2, 1290, 1291),
        (lambda x: x.sum() // 2, 2**30 - 1, 2**30),
        (lambda x: x.cumsum(0).float(), -(2**30), -(2**30) - 1),
        (lambda x: -x, 1 - 2**31, -(2**31)),
        (lambda x: (x * 1e3).long(), 2_000_000, 3_000_000),
        (lambda x: (0 / x).int(), 1, 0),
    ],
)
def test_an_integer_beyond_32_bits_is_refused_at_its_line(function, fits, overflows):
    compiled = check(function, tensor([fits] * 2))
    with pytest.raises(maiaray.InputError, match=r"pytorch.py:\d+: aten\..*integers have 32 bits"):
        compiled(tensor([overflows] * 2))


def test_the_back_end_refuses_an_overflow_and_leaves_the_input():
    backend, x = maiaray.torch.Backend(system=SMALL), tensor([100_000])
    with pytest.raises(maiaray.InputError, match="gives 10000000000"):
        torch.compile(lambda x: x.mul_(x), backend=backend, fullgraph=True)(x)
    assert x == 100_000


def test_an_overflow_on_any_chip_is_refused():
    layer = nn.Linear(1, 2, bias=False).requires_grad_(False)
    layer.weight.copy_(tensor([[1.0], [2**16]]))
    module = Function(lambda x, layer: layer(x).long() ** 2, layer=layer)
    compiled = check(module, tensor([[0.5]]), chips=2, plan={"parts.layer": "colwise"})
    with pytest.raises(maiaray.InputError, match="gives 4294967296"):
        compiled(tensor([[1.0]]))


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x, i: i // (i + 1), "ZeroDivisionError"),
        (lambda x, i: x.index_select(0, i), "ask for row"),
        (lambda x, i: x.gather(0, i), "ask for row"),
        (lambda x, i: x.index_copy(0, i, x[:1]), "ask for row"),
        (lambda x, i: x.topk(1, largest=False), "meets NaN"),
        (lambda x, i: x > tensor([0.1], dtype=torch.float64), "float64"),
        (lambda x, i: f.avg_pool2d(i.expand(1, 2, 2), 2), "no integers"),
        (lambda x, i: f.interpolate(i.byte().expand(1, 1, 2, 2), 3, mode="bilinear"), "upsample"),
    ],
)
def test_what_would_differ_is_an_error(function, cause):
    with pytest.raises(maiaray.MaiarayError, match=cause):
        run(function, tensor([0.1, math.nan]), tensor([-1]))


def test_a_sum_of_integers_in_floats_does_not_wrap():
    check(lambda x: x.sum(dtype=torch.float32), tensor([2**30] * 4))


def test_a_buffers_number_is_a_constant():
    module = Function(lambda x: x * module.factor[0].item())
    module.register_buffer("factor", tensor([3.0]))
    check(module, torch.randn(2))


def test_a_mask_tells_the_least_number_from_infinity():
    least, inf = torch.finfo(torch.float32).min, math.inf
    mask = tensor([[least, -inf, least], [-inf] * 3, [0, math.nan, 0]])
    check(f.scaled_dot_product_attention, *torch.randn(3, 1, 1, 3, 8), mask, tolerance=0.02)

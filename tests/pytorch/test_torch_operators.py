"""Each rule against PyTorch itself."""

import math
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as f

from tests.helpers.pytorch import Function, check, labels

ROUNDED = 0.02
"""The tensor unit reads BF16."""


def assigned(x, y):
    x = x.clone()
    x[:, 1:5:2] = y[:, :2]
    x[1] = 3
    x[..., -1] += y[..., 0]
    return x


EXACT = {
    "arithmetic": lambda x, y: (torch.sub(x, y, alpha=3) * y / 2 + 1, 2 - x, 1 / y, -x.abs()),
    "powers": lambda x, y: [*(x.abs() ** n for n in (0, 0.5, 1, 2, 3, -1.5, y)), 2**x],
    "roots and logs": lambda x, y: (x.sqrt(), x.rsqrt(), x.log(), x.log2(), x.log10(), x.exp()),
    "near zero": lambda x, y: ((x * 1e-6).log1p(), (x * 1e-6).expm1(), (9 * x).log1p(), x.expm1()),
    "waves": lambda x, y: (x.sin(), x.cos(), x.tanh(), x.erf(), x.sigmoid()),
    "rounding": lambda x, y: (x.floor(), x.ceil(), x.trunc(), ((4 * x).floor() / 2).round()),
    "division": lambda x, y: (x // 0.5, x % 0.5, x.fmod(0.5), x.div(0.5, rounding_mode="trunc")),
    "limits": lambda x, y: (x.clamp(-1, 0.5), x.clamp(min=y), x.maximum(y), x.min(y), x.sign()),
    "activations": lambda x, y: [
        each(3 * x)
        for each in (f.relu, f.silu, f.gelu, f.relu6, f.leaky_relu, f.elu, f.hardswish, f.mish)
    ],
    "tanh gelu": lambda x, y: (f.gelu(x, approximate="tanh"), f.softplus(x), f.glu(x, 1)),
    "conditions": lambda x, y: ((x > y) & ~(x <= 0) | (y == 1) ^ (x != y), (x > 0) + (y > 0)),
    "choices": lambda x, y: (torch.where(x > 0, x, y), x.masked_fill(y < 0, -math.inf), x.tril()),
    "not numbers": lambda x, y: (x.log().isnan(), (x / x.relu()).isinf(), x.log().nan_to_num()),
    "casts": lambda x, y: ((9 * x).long(), x.relu().bool(), x.bfloat16().float() - x, x.half()),
    "stretching": lambda x, y: x[:, :1] * y[0, :, :1] + x.sum() + torch.ones_like(y),
    "sums": lambda x, y: (x.sum(1), x.mean((0, 2), keepdim=True), x.mean(), x.cumsum(1)),
    "extremes": lambda x, y: (x.amax(0), x.amin((1, 2)), x.max(), *x.min(1), *x.max(-1, True)),
    "positions": lambda x, y: (x.argmax(), x.argmin(1), *x.topk(3), *x.topk(2, 1, largest=False)),
    "any and all": lambda x, y: ((x > 1).any(1), (x > -1).all(-1), x.any()),
    "spread": lambda x, y: (x.var(1), x.std(), *torch.var_mean(x, -1, correction=0), x.norm(dim=1)),
    "softmax": lambda x, y: (x.softmax(-1), x.log_softmax(0), x.mT.softmax(1)),
    "norms": lambda x, y: (f.layer_norm(x, (6, 5), y[0], y[1]), f.rms_norm(x, (5,), y[0, 0])),
    "group norm": lambda x, y: (f.group_norm(x, 3, y[0, :, 0], y[1, :, 0]), f.normalize(x)),
    "joining": lambda x, y: (torch.cat([x, y[:, :2]], 1), torch.stack([x, y], -1), *x.chunk(2, 2)),
    "repeating": lambda x, y: (x.repeat(2, 1, 2, 1), x.repeat_interleave(2, 1), x.flip(0, 2)),
    "padding": lambda x, y: (f.pad(x, (1, 2, -1, 1), value=7), f.pad(x, (2, 1), "reflect")),
    "rolling": lambda x, y: x.roll((1, -2), (1, 2)),
    "indices": lambda x, y: (x[:, y[0].argmax(0)], x[[3, -1], :, [0, 2]], x[..., [[1], [0]]]),
    "gathering": lambda x, y: x.gather(1, y.topk(2, 1).indices),
    "putting": lambda x, y: x.index_copy(1, y[0, :, 0].topk(2).indices, y[:, :2]),
    "assigning": assigned,
    "pooling": lambda x, y: (f.max_pool2d(x, 3, 2, 1), f.avg_pool2d(x[None], 2, padding=1)),
    "adaptive": lambda x, y: [f.adaptive_avg_pool2d(x, size) for size in (1, (3, 5), (4, 2))],
    "resizing": lambda x, y: [
        f.interpolate(x[None], (9, 7), mode=mode) for mode in ("nearest", "bilinear")
    ],
    "outer product": lambda x, y: (1000 * x[..., :1]) @ y[:, :1],
    "nothing to do": lambda x, y: (x, y.mT, x[:, :0], torch.arange(3), x[0, 0, 0].expand(2, 2)),
}
MULTIPLIED = {
    "matmul": lambda x, y: (x @ y.mT, x.mT @ y[0], x @ y[0, 0], y[0, :, 0] @ x, x[0, 0] @ y[0, 0]),
    "stretched": lambda x, y: x[:, :1].expand(4, 3, 5) @ y[:1].expand(4, 6, 5).mT,
    "einsum": lambda x, y: torch.einsum("bik,bjk->ijb", x, y),
    "addmm": lambda x, y: torch.addmm(y[0, :, :1], x[0], y[1].T, beta=2, alpha=-1).relu(),
    "linear": lambda x, y: (f.linear(x, y[0], y[1, :, 0]).tanh(), f.linear(x[0, 0], y[0])),
    "one dimension": lambda x, y: f.conv1d(x, y[..., :3], stride=2, padding=1),
    "same padding": lambda x, y: f.conv2d(x, y.reshape(2, 4, 3, 5), padding="same"),
}


@pytest.mark.parametrize("name", EXACT)
def test_an_operator_gives_what_pytorch_does(name):
    check(EXACT[name], torch.randn(4, 6, 5), torch.randn(4, 6, 5))


@pytest.mark.parametrize("name", MULTIPLIED)
def test_a_product_gives_what_pytorch_does(name):
    check(MULTIPLIED[name], torch.randn(4, 6, 5), torch.randn(4, 6, 5), tolerance=ROUNDED)


def test_integers_stay_exact_beyond_what_fp32_counts():
    def function(a, b):
        quotients = a // b, a % b, a.div(b, rounding_mode="trunc"), a.fmod(b)
        return *quotients, (a + 1) ^ ~b, a > b, a.cumsum(0), a.sum(), b / 2, b**2, b.byte() * 9

    check(function, torch.randint(-(2**27), 2**27, (12,)), torch.tensor([-77, 3, 50] * 4))


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.Conv2d(4, 6, (3, 2), stride=(2, 1), padding=(1, 0), dilation=(1, 2)),
        lambda: nn.Conv2d(4, 4, 3, groups=4, bias=False),
        lambda: nn.Sequential(nn.Conv2d(4, 6, 1, groups=2), nn.BatchNorm2d(6), nn.ReLU(True)),
        lambda: nn.Sequential(nn.Flatten(2), nn.TransformerEncoderLayer(72, 4, 16)),
    ],
)
def test_a_layer_gives_what_pytorch_does(layer):
    check(layer(), torch.randn(2, 4, 9, 8), tolerance=ROUNDED)


@pytest.mark.parametrize(("tokens", "keys"), [(1, 9), (5, 5), (4, 7), (7, 4)])
@pytest.mark.parametrize("kind", ["none", "causal", "future", "booleans", "numbers"])
def test_attention_gives_what_pytorch_does(tokens, keys, kind):
    seen = torch.rand(2, 1, tokens, keys) > 0.4
    seen[0, 0, 0] = False

    def attend(q, k, v, seen):
        mask = {
            "future": lambda: torch.ones(tokens, keys, dtype=torch.bool).tril(keys - tokens),
            "booleans": lambda: seen,
            "numbers": lambda: torch.where(seen, q[..., :1], -math.inf),
        }.get(kind, lambda: None)()
        return f.scaled_dot_product_attention(
            q, k, v, mask, is_causal=kind == "causal", enable_gqa=True
        )

    operands = torch.randn(2, 4, tokens, 8), *torch.randn(2, 2, 2, keys, 8)
    compiled = check(attend, *operands, seen, tolerance=ROUNDED)
    if kind == "future" and tokens <= keys:
        assert labels(compiled) == {"attention"}


def random_step(chance, shape):
    """A function of one tensor of this shape."""
    axis, other = (chance.randrange(len(shape)) for _ in range(2))
    order, start = chance.sample(range(len(shape)), len(shape)), chance.randrange(shape[axis])
    factor = chance.choice([n for n in range(1, shape[axis] + 1) if shape[axis] % n == 0])
    steps = [
        lambda x: x.permute(order),
        lambda x: x.unflatten(axis, (factor, -1)),
        lambda x: x.flatten(min(axis, other), max(axis, other)),
        lambda x: x[(*[slice(None)] * axis, slice(start, None, 1 + other % 2))],
        lambda x: x.select(axis, start).unsqueeze(other),
        lambda x: x.unsqueeze(axis).expand(*shape[:axis], 2, *shape[axis:]),
        lambda x: torch.cat([x, x.sin()], axis),
        lambda x: x * x.mean(axis, keepdim=True).cos() + 1,
        lambda x: x + torch.arange(x.numel()).reshape(shape) / x.numel(),
        lambda x: x.softmax(axis),
    ]
    return chance.choice(steps[: 5 if len(shape) > 4 else None])


@pytest.mark.parametrize("seed", range(30))
def test_random_views_keep_their_values_however_they_are_split(seed):
    chance, steps, like = random.Random(seed), [], torch.empty(2, 3, 8)
    for _ in range(8):
        steps.append(random_step(chance, like.shape))
        like = steps[-1](like)

    def function(x, layer):
        results = [layer(x)]
        for step in steps:
            results.append(step(results[-1]))
        return results[4], results[-1]

    layer = nn.Linear(4, 8).requires_grad_(False)
    layer.weight.copy_(layer.weight.bfloat16())
    options = {"chips": (1, 2, 4)[seed % 3], "plan": {"parts.layer": "colwise"}}
    x = torch.randn(2, 3, 4).bfloat16().float()
    check(Function(function, layer=layer), x, fuse=seed % 2 == 0, **options)

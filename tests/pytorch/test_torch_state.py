"""A compiled module follows all that its eager twin does: each story is told on both."""

import collections
import os
import random

import pytest
import torch
from torch import nn

import maiaray
from maiaray.torch import Backend
from tests.helpers.pytorch import SMALL, Function

SCALE, CALLS = 1, 0


def scaled(x):
    return x * SCALE


class Settings(nn.Module):
    shift = 0

    def __init__(self, options):
        super().__init__()
        self.factor, self.options, self.table = 2, options, torch.ones(3)
        self.norm, self.last = nn.BatchNorm1d(3).eval(), nn.LeakyReLU(0.5)

    def forward(self, x):
        x = self.norm(x * self.factor + self.table.exp() + self.shift) * self.options["by"][0]
        return scaled(self.last(x)) + self.training


def changed_from_outside(wrap, patch):
    options = {"by": [1]}
    module, x = Settings(options), torch.tensor([[-9.0, 1, 2]])
    call = wrap(module, x)
    changes = [
        lambda: None,
        lambda: options["by"].insert(0, 3),
        lambda: setattr(module, "factor", 5),
        lambda: setattr(module.last, "negative_slope", 0.25),
        lambda: patch.setattr(Settings, "shift", 4),
        lambda: patch.setitem(globals(), "SCALE", 7),
        module.eval,
        lambda: module.table.numpy().fill(2),
        lambda: module.norm.running_var.data.mul_(4),
        lambda: setattr(module.norm, "bias", nn.Parameter(torch.ones(3))),
        lambda: setattr(module, "last", nn.Tanh()),
        lambda: module.last.register_forward_hook(lambda _, given, result: -result),
    ]
    for change in changes:
        change()
        yield call(x)
    # The first is replaced by its equal, and changes only then.
    old, module.table = module.table, module.table.clone()
    old.zero_()
    yield call(x)


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls, self.previous, self.recent = 0, None, collections.deque()
        self.register_buffer("total", torch.zeros(3))
        self.register_buffer("joined", torch.zeros(1))

    def forward(self, x):
        global CALLS
        self.calls, CALLS = self.calls + 1, CALLS + 2
        self.total += x
        self.joined = torch.cat([self.joined, x])
        self.recent.append(x * self.calls)
        result = sum(self.recent) + (CALLS if self.previous is None else self.previous)
        self.previous = result * 2
        return result


def changed_by_forward(wrap, patch):
    patch.setitem(globals(), "CALLS", 0)
    module, x, seen = Remembering(), torch.arange(3.0), {}
    total = module.total
    module.register_forward_hook(lambda _, given, result: seen.update(result=result + 1))
    call = wrap(module, x)
    for step in range(3):
        result = call(x + step)
        yield result, seen["result"], module.previous, module.joined, total.clone()
        yield module.calls, CALLS, list(module.recent)


def views(wrap, patch):
    module, x = (
        Function(lambda x: (x[1:], module.held.add_(1)[1], x * module.held[0])),
        torch.ones(2),
    )
    module.register_buffer("held", torch.zeros(2))
    call = wrap(module, x)
    for each in call(x):
        each.mul_(5)
    yield x, module.held


def beyond_python(wrap, patch):
    chance, x = random.Random(), torch.ones(2)
    call = wrap(Function(lambda x: x * chance.random() + ("BIAS" in os.environ)), x)
    chance.seed(0)
    yield call(x)
    patch.setenv("BIAS", "1")
    yield call(x)


def arguments(wrap, patch):
    class Joining(nn.Module):
        def forward(self, x, then=torch.neg, **named):
            x.reshape(-1).add_(1)
            return torch.cat([then(x), *named.values()])

    x, a = torch.arange(4.0).reshape(2, 2), torch.ones(1, 2)
    call, factor = wrap(Joining(), x), [2]

    def then(x):
        return x * factor[0]

    yield call(x, a=a, b=a * 2), call(x, b=a * 2, a=a), call(x.T), x.clone(), call(x, then)
    factor[0] = 3
    yield call(x, then)


def autocast(wrap, patch):
    x = torch.eye(2)
    call = wrap(Function(lambda x: x @ x), x)
    yield call(x)
    with torch.autocast("cpu", torch.bfloat16):
        result = call(x)
    yield result, call(x)


def compiled(module, *inputs):
    return maiaray.torch.compile(module, inputs, system=SMALL)


def through_dynamo(module, *inputs):
    torch.compiler.reset()
    return torch.compile(module, backend=Backend(system=SMALL), fullgraph=True)


def told(story, wrap):
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        return list(story(wrap, patch))


STORIES = [changed_from_outside, changed_by_forward, views]


@pytest.mark.parametrize("story", [*STORIES, arguments, autocast, beyond_python])
def test_a_compiled_module_does_what_the_module_does(story):
    torch.testing.assert_close(told(story, compiled), told(story, lambda module, x: module))


@pytest.mark.parametrize("story", STORIES)
def test_the_back_end_does_what_the_module_does(story):
    with torch._dynamo.config.patch(recompile_limit=20):
        ours = told(story, through_dynamo)
    torch.testing.assert_close(ours, told(story, lambda module, x: module))


@pytest.mark.parametrize("wrap", [compiled, through_dynamo])
def test_a_write_to_shared_memory_is_refused(wrap):
    x = torch.arange(4.0)
    call = wrap(Function(lambda a, b: a.add_(1) + b), x[:2], x[2:])
    assert call(x[:2], x[2:]).tolist() == [3, 5]
    with pytest.raises(maiaray.InputError, match="shares memory"):
        call(x[:2], x[1:3])
    assert x.tolist() == [1, 2, 2, 3]


@pytest.mark.parametrize(
    ("function", "other"),
    [
        (lambda x, seen: seen.add(1), set()),
        (lambda x, named: named.update(a=x), collections.OrderedDict()),
        (lambda x, _: x.unsqueeze_(0), None),
    ],
)
def test_a_change_that_cannot_be_passed_back_is_refused(function, other):
    with pytest.raises(maiaray.InputError, match="changes an argument"):
        compiled(Function(function), torch.ones(2), other)

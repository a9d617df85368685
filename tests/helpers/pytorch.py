"""What the tests of maiaray.torch share."""

import copy

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

import maiaray

SMALL = maiaray.load_system("maia200", {"chip.clusters": 2, "chip.tiles_per_cluster": 2})
"""Few tiles make a run quick."""


class Function(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        self.parts = nn.ModuleDict(parts)

    def forward(self, *inputs):
        return self.function(*inputs, **self.parts)


def run(module, *inputs, **options):
    """The result and the compiled module, after a run in which the checks found nothing."""
    module = module if isinstance(module, nn.Module) else Function(module)
    options = {"system": SMALL, "checks": True, "detail": "ops"} | options
    compiled = maiaray.torch.compile(module.eval(), inputs, **options)
    result = compiled(*inputs)
    assert not compiled.last_run.findings
    return result, compiled


def check(module, *inputs, tolerance=1e-5, **options):
    """Compare with PyTorch, to within a share of the largest value."""
    result, compiled = run(module, *copy.deepcopy(inputs), **options)
    with torch.no_grad():
        expected = module(*inputs)
    for ours, theirs in zip(tree_leaves(result), tree_leaves(expected), strict=True):
        finite = theirs[theirs.isfinite()].abs() if theirs.is_floating_point() else []
        margin = tolerance * float(finite.max()) if len(finite) else 0
        torch.testing.assert_close(ours, theirs, rtol=0, atol=margin, equal_nan=True)
    return compiled


def in_bf16(inputs):
    return tree_map_only(
        torch.Tensor, lambda each: each.bfloat16() if each.is_floating_point() else each, inputs
    )


def error(result, reference):
    return float((result.float() - reference).norm() / reference.norm())


def labels(compiled):
    return set(compiled.last_run.time_by_operation_s) - {"launch"}

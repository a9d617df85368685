"""Says which operators cannot run on the chips, and why."""

import operator
from collections.abc import Mapping, Sequence

import torch
from torch.utils._pytree import tree_leaves

from maiaray.errors import InputError
from maiaray.torch.graph import Node, Origin, example_of, origin_of
from maiaray.torch.placed import FORMATS
from maiaray.torch.pointwise import POINTWISE, common_type
from maiaray.torch.rules.images import CONVOLUTIONS
from maiaray.torch.rules.products import PRODUCTS
from maiaray.torch.rules.table import has_rule, is_users

_FOR_TRAINING = ("native_dropout", "batch_norm_legit_functional")


class UnsupportedError(InputError):
    """A module uses operators that cannot run on the chips."""

    def __init__(self, reasons: Mapping[Origin, str]) -> None:
        self.operators = tuple(reasons)
        """Every use of one."""
        uses: dict[tuple[str, str], list[Origin]] = {}
        for origin, reason in reasons.items():
            uses.setdefault((origin.operator, reason), []).append(origin)
        lines = [
            f"  {first}{f' and {len(others)} more' * bool(others)}: {reason}"
            for (_, reason), (first, *others) in uses.items()
        ]
        advice = "Give an operator a lowering of your own with maiaray.torch.register."
        super().__init__("\n".join(["These cannot run on the chips:", *lines, advice]))


def problem_of(node: Node) -> str | None:
    """What can be told without trying its rule."""
    if any(each in str(node.target) for each in _FOR_TRAINING):
        return "it is for training. Call the module's eval() first."
    if not has_rule(node.target):
        return "it has no lowering."
    multiplies = node.target in (*PRODUCTS, *CONVOLUTIONS) and not is_users(node.target)
    if multiplies and not example_of(node).is_floating_point():
        return "the tensor unit would round integers."
    dtypes = [
        each.dtype for each in tree_leaves(example_of(node)) if isinstance(each, torch.Tensor)
    ]
    if dtypes and node.target in POINTWISE and not is_users(node.target):
        dtypes.append(common_type(node))
    for dtype in dtypes:
        if dtype not in FORMATS:
            return f"the chips do not compute in {dtype}."
    return None


def require_fixed_shapes(nodes: Sequence[Node]) -> None:
    """Without them no rule can be tried, so this lists only what `problem_of` finds."""
    if not any(map(_varies, nodes)):
        return
    reasons = {}
    for node in nodes:
        read = [each for each in node.all_input_nodes if _has_tensors(each)]
        if node.target in (operator.getitem, torch.ops.aten.sym_size.int):
            continue
        if _varies(node) and read and not any(map(_varies, read)):
            reasons[origin_of(node)] = "a shape or a Python number depends on a tensor's values."
        elif _has_tensors(node) and (problem := problem_of(node)):
            reasons[origin_of(node)] = problem
    raise UnsupportedError(reasons)


def _varies(node: Node) -> bool:
    lengths = (n for each in tree_leaves(example_of(node)) for n in getattr(each, "shape", [each]))
    return any(isinstance(n, torch.SymInt | torch.SymFloat | torch.SymBool) for n in lengths)


def _has_tensors(node: Node) -> bool:
    return any(isinstance(each, torch.Tensor) for each in tree_leaves(example_of(node)))

"""Holds a run's integers against PyTorch's, since the chips have 32 bits for an int64.

The host reads the operands of each integer step from HBM after the run, and repeats the step. That
can only raise an error: no result comes from it.
"""

import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

import torch

from maiaray.errors import InputError
from maiaray.lang import int32
from maiaray.torch.fusion import Step
from maiaray.torch.graph import Node, arguments_of, aten, is_integer, origin_of
from maiaray.torch.pointwise import precision_of
from maiaray.torch.rules.reductions import SUMS
from maiaray.torch.rules.table import is_users
from maiaray.torch.simplify import evaluate


class Audit:
    def __init__(self, steps: Sequence[Step]) -> None:
        self._steps = list(filter(_is_audited, steps))
        read = [source for step in self._steps for each in step.inputs for source in _sources(each)]
        results = [step.nodes[-1] for step in self._steps if _is_exact(step)]
        self.needed = list(dict.fromkeys(read + results))
        """The nodes whose values must outlast the run."""

    def check(self, found: Mapping[Node, torch.Tensor]) -> None:
        """`found` has what the chips left for each of `needed`."""
        for step in self._steps:
            known: dict[Node, Any] = {each: _viewed(each, found) for each in step.inputs}
            for node in step.nodes:
                try:
                    known[node] = evaluate(node, known)
                except (RuntimeError, OverflowError) as error:
                    _refuse(node, f"PyTorch raises an error for these values: {error}")
                _require_held(node, known)
            last = step.nodes[-1]
            if _is_exact(step) and (wrong := found[last] != known[last]).any():
                ours, theirs = (each[last][wrong][0] for each in (found, known))
                _refuse(last, f"the chips give {ours}, where PyTorch gives {theirs}.")


def _is_audited(step: Step) -> bool:
    if step.head is None:
        return any(map(is_integer, step.chain)) or (
            _is_exact(step) and any(map(is_integer, step.inputs))
        )
    if is_users(step.head.target):
        return False
    return (step.head.target in SUMS and is_integer(step.head)) or _takes_smallest(step.head)


def _takes_smallest(node: Node) -> bool:
    return node.target == aten.topk.default and not arguments_of(node)[0][3]


def _is_exact(step: Step) -> bool:
    """With only integers and booleans, there is no rounding to allow for."""
    return not _takes_smallest(step.nodes[-1]) and precision_of(step.nodes[-1]) is int32


def _require_held(node: Node, known: Mapping[Node, Any]) -> None:
    if _takes_smallest(node):
        if known[node.args[0]].isnan().any():
            _refuse(node, "it meets NaN, which the chips rank first and PyTorch last.")
    elif is_integer(node):
        # A float's own value says more than whatever this host converts it to.
        is_cast = node.target == aten._to_copy.default
        values = known[node.args[0] if is_cast else node]
        wide = values.double()
        if len(lost := values[~((wide >= -(2**31)) & (wide < 2**31))]):
            _refuse(node, f"it gives {lost[0]}, but the chips' integers have 32 bits.")


def _is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return _is_view(node.args[0])
    return getattr(node.target, "is_view", False) and not is_users(node.target)


def _sources(node: Node) -> Iterator[Node]:
    """The host takes views itself, since the chips would need time to pack one."""
    if _is_view(node):
        for each in node.all_input_nodes:
            yield from _sources(each)
    else:
        yield node


def _viewed(node: Node, found: Mapping[Node, torch.Tensor]) -> Any:
    if node in found:
        return found[node]
    return evaluate(node, {each: _viewed(each, found) for each in node.all_input_nodes})


def _refuse(node: Node, reason: str) -> NoReturn:
    raise InputError(f"{origin_of(node)}: {reason}")

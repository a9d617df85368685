"""Groups a graph's nodes into steps, each of which is one pass over HBM."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property

import torch

from maiaray.lang import Value, fp32
from maiaray.torch import pointwise
from maiaray.torch.graph import Node, aten, example_of, is_integer
from maiaray.torch.placed import FORMATS
from maiaray.torch.rules.table import is_users


@dataclass(frozen=True)
class Step:
    head: Node | None
    """An operator with a rule."""
    chain: tuple[Node, ...] = ()
    """Elementwise operators in the graph's order. After a head, they are its activation."""

    @property
    def nodes(self) -> tuple[Node, ...]:
        return self.chain if self.head is None else (self.head, *self.chain)

    @cached_property
    def inputs(self) -> list[Node]:
        read = (each for node in self.nodes for each in node.all_input_nodes)
        return [each for each in dict.fromkeys(read) if each not in self.nodes]

    @cached_property
    def _decisive(self) -> set[Node]:
        """Nodes that round as in PyTorch, since a comparison or a floor would magnify the rest."""
        found: set[Node] = set()
        for node in reversed(self.chain):
            if node in found or pointwise.jumps(node):
                found.update(node.all_input_nodes)
        return found

    def program(self, *values: Value) -> Value:
        """The chain, of the head's result or else of the inputs."""
        known = dict(zip(self.inputs if self.head is None else [self.head], values, strict=True))
        for node in self.nodes:
            if node is not self.head:
                known[node] = pointwise.step(node, known.__getitem__)
            if node in self._decisive and example_of(node).dtype in pointwise.NARROW_FLOATS:
                known[node] = known[node].rounded(FORMATS[example_of(node).dtype])
        return known[self.chain[-1]]


def steps_of(nodes: list[Node], activated: Collection[Node], fuse: bool) -> list[Step]:
    """`activated` are the nodes whose rules can apply an activation."""
    ends: dict[Node, set[Node]] = {}
    for node in filter(_is_elementwise, reversed(nodes)):
        ends[node] = (fuse and _chains_to_join(node, ends)) or {node}
    chains: dict[Node, list[Node]] = {}
    for node in reversed(ends):
        for end in ends[node]:
            chains.setdefault(end, []).append(node)
    steps = {node: Step(node) for node in nodes if node not in ends}
    for end, chain in chains.items():
        steps[end] = step = Step(None, tuple(chain))
        head, *others = step.inputs
        alone = not others and head in activated and set(head.users) <= set(chain)
        unshared = all(len(ends[each]) == 1 for each in chain)
        # The audit of integers needs the head's own result.
        in_floats = pointwise.precision_of(end) is fp32 and not any(map(is_integer, chain))
        if fuse and alone and unshared and in_floats:
            steps[end] = Step(steps.pop(head).head, step.chain)
    return [steps[node] for node in nodes if node in steps]


def _is_elementwise(node: Node) -> bool:
    is_shipped = node.target in pointwise.POINTWISE and not is_users(node.target)
    return is_shipped and {example_of(node).dtype, pointwise.common_type(node)} <= FORMATS.keys()


def _chains_to_join(node: Node, ends: Mapping[Node, set[Node]]) -> set[Node]:
    """Nothing is worked out twice, except a cast to FP32, which is only a load."""
    example, precision = example_of(node), pointwise.precision_of(node)
    if not all(
        user in ends
        and pointwise.precision_of(user) is precision
        and example_of(user).numel() == example.numel()
        for user in node.users
    ):
        return set()
    joined = set().union(*(ends[user] for user in node.users))
    widens = node.target == aten._to_copy.default and example.dtype == torch.float32
    return joined if len(joined) == 1 or widens else set()

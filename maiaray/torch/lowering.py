"""Writes a captured graph into a kernel, step by step."""

import operator
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves, tree_map_only

from maiaray.errors import InputError, ProgramError
from maiaray.torch.audit import Audit
from maiaray.torch.builder import Builder
from maiaray.torch.capture import Capture
from maiaray.torch.fusion import Step, steps_of
from maiaray.torch.graph import Node, Origin, arguments_of, example_of, module_of, origin_of
from maiaray.torch.placed import FORMATS, Operand, Placed, shape_of
from maiaray.torch.plan import styles_for
from maiaray.torch.pointwise import precision_of
from maiaray.torch.rules.images import CONVOLUTIONS
from maiaray.torch.rules.products import LINEAR_LAYERS
from maiaray.torch.rules.table import SHIPPED, USERS, Call, is_users
from maiaray.torch.simplify import simplify
from maiaray.torch.support import UnsupportedError, problem_of, require_fixed_shapes


class Lowering:
    def __init__(
        self, builder: Builder, captured: Capture, plan: Mapping[str, object], fuse: bool
    ) -> None:
        self._builder, self._problems = builder, dict[Origin, str]()
        graph = captured.graph
        self._values, self.folded = simplify(graph, captured.weights)
        nodes = [n for n in graph.nodes if n.op == "call_function" and n not in self._values]
        require_fixed_shapes(nodes)
        layers = [node for node in nodes if self._is_linear_layer(node)]
        styles = styles_for(plan, map(module_of, layers))
        self._styles = {node: styles.get(module_of(node)) for node in layers if builder.chips > 1}
        activated = {
            node
            for node in nodes
            if node.target in (*LINEAR_LAYERS, *CONVOLUTIONS) and not is_users(node.target)
            if self._styles.get(node) != "rowwise"
        }
        for node, weight in captured.weights.items():
            builder.host.name(weight, node.name.partition("_module_")[2] or node.name)
        for number, node in enumerate(captured.inputs):
            if node not in self._values and node.users:
                self._values[node] = self._input(f"input {number}", example_of(node))
        steps = steps_of(nodes, activated, fuse)
        self.returned: list[Node] = graph.output_node().args[0]
        self.audit = Audit(steps)
        kept = dict.fromkeys([*self.returned, *self.audit.needed])
        self._write(steps, kept)
        if self._problems:
            raise UnsupportedError(self._problems)
        self.kept: dict[Node, Operand] = {node: self._output(node) for node in kept}
        """What the host reads after a run."""

    def _is_linear_layer(self, node: Node) -> bool:
        place = LINEAR_LAYERS.get(node.target)
        return place is not None and node.args[place] in self._values and not is_users(node.target)

    def _input(self, name: str, example: torch.Tensor) -> Operand:
        if example.dtype not in FORMATS:
            raise InputError(
                f"The module's {name} is {example.dtype}, which the chips do not have."
            )
        if not example.numel():
            return torch.empty(example.shape, dtype=example.dtype)
        return self._builder.host.input(name, example)

    def _write(self, steps: list[Step], kept: Container[Node]) -> None:
        last_use = {each: step for step in steps for each in step.inputs}
        live: dict[Node, Any] = {}
        for step in steps:
            last = step.nodes[-1]
            self._values[last] = live[last] = self._result_of(step)
            for each in step.inputs:
                if last_use[each] is step and each not in kept:
                    live.pop(each, None)
            placed = [each for each in tree_leaves(list(live.values())) if isinstance(each, Placed)]
            self._builder.ops.free_all_but(*(each.tensor for each in placed))

    def _result_of(self, step: Step) -> Any:
        """After a problem it goes on with stand-ins, to find the others."""
        node = step.head or step.chain[-1]
        if node.target is operator.getitem:
            return self._values[node.args[0]][node.args[1]]
        if (problem := problem_of(node)) is None:
            try:
                with self._at(node):
                    return self._apply(step)
            except ProgramError as error:
                if is_users(node.target):
                    raise
                problem = str(error).removeprefix(f"{error.finding.file}:{error.finding.line}: ")
        self._problems[origin_of(node)] = problem
        return tree_map_only(torch.Tensor, self._stand_in, example_of(step.nodes[-1]))

    def _apply(self, step: Step) -> Any:
        builder, example = self._builder, example_of(step.nodes[-1])
        if step.head is None:
            names = (node.target.overloadpacket.__name__.strip("_") for node in step.chain)
            operands = [self._values[each] for each in step.inputs]
            with builder.ops.named("+".join(dict.fromkeys(names))):
                precision = precision_of(step.chain[-1])
                return builder.map(step.program, operands, example.dtype, precision)
        args, kwargs = map_arg(arguments_of(step.head), self._values.__getitem__)
        activation = step.program if step.chain else None
        style = self._styles.get(step.head)
        call = Call(builder, example, origin_of(step.head), activation, style)
        return (USERS.get(step.head.target) or SHIPPED[step.head.target])(call, *args, **kwargs)

    def _stand_in(self, example: torch.Tensor) -> Placed:
        dtype = FORMATS.get(example.dtype, FORMATS[torch.float32])
        return Placed(self._builder.ops.empty((1,), dtype), (), shape_of(example))

    def _output(self, node: Node) -> Operand:
        x, builder = self._values[node], self._builder
        if isinstance(x, Placed):
            with self._at(node):
                x = replace(x, tensor=builder.packed(x.tensor))
                if not builder.host.fills_its_buffer(x.tensor):
                    x = replace(x, tensor=builder.ops.copy(x.tensor))
            builder.host.want(x.tensor)
        return x

    @contextmanager
    def _at(self, node: Node) -> Iterator[None]:
        origin, builder = origin_of(node), self._builder
        with (
            builder.host.crediting(origin),
            builder.ops.named(origin.module) if origin.module else nullcontext(),
        ):
            yield

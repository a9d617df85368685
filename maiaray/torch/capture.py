"""Traces a module into a graph without side effects, of the operators that have rules."""

import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind

from maiaray.torch.blame import users_code
from maiaray.torch.decompositions import decompositions
from maiaray.torch.graph import Node
from maiaray.torch.structure import Structure

_WRITTEN = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)


@dataclass(frozen=True)
class Capture:
    graph: torch.fx.Graph
    weights: dict[Node, torch.Tensor]
    inputs: list[Node]
    """The call's tensors, and then `state`."""
    state: list[torch.Tensor]
    """The buffers that the module changes."""
    overwritten: dict[int, int]
    """For each output that only replaces an input's values, which input."""
    returned: Structure
    """The module's result, and what it leaves in the call's lists, dicts and objects."""


class _Flat(torch.nn.Module):  # type: ignore[misc]
    """The module as a function from tensors to tensors."""

    def __init__(
        self, module: torch.nn.Module, given: Structure, returned: list[Structure]
    ) -> None:
        super().__init__()
        self.module = module

        # As an attribute, the structure's tensors would look like the module's own.
        def call(tensors: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
            args, kwargs = arguments = given.filled(tensors)
            traced = Structure(arguments)
            result = self.module(*args, **kwargs)
            returned.append(Structure((result, traced.contents()), traced))
            return tuple(returned[-1].tensors)

        self._call = call

    def forward(self, *tensors: torch.Tensor) -> Any:
        return self._call(tensors)


def capture(module: torch.nn.Module, given: Structure) -> Capture:
    """`given` holds the positional and the named arguments."""
    returned: list[Structure] = []
    examples = tuple(each.detach() for each in given.tensors)
    with users_code(), torch.no_grad(), warnings.catch_warnings():
        # PyTorch copies one of its own deprecated classes.
        warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)
        program = torch.export.export(_Flat(module, given, returned), examples, strict=False)
        program = program.run_decompositions(decompositions())
    signature, stored = program.graph_signature, {**program.state_dict, **program.constants}
    nodes = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
    changed = [each.target for each in signature.output_specs if each.kind in _WRITTEN]
    inputs, owned = {}, {}
    for each in signature.input_specs:
        if each.kind == InputKind.USER_INPUT:
            inputs[each.arg.name] = nodes[each.arg.name]
        elif each.target in stored:
            owned[each.target] = nodes[each.arg.name]
    inputs |= {name: owned.pop(name) for name in changed}
    overwritten = {
        place: list(inputs).index(each.target)
        for place, each in enumerate(signature.output_specs)
        if each.kind != OutputKind.USER_OUTPUT and each.target in inputs
    }
    weights = {node: stored[name].detach() for name, node in owned.items()}
    state = [stored[name] for name in changed]
    return Capture(program.graph, weights, [*inputs.values()], state, overwritten, returned[-1])

"""What the nodes of an exported graph say about themselves."""

import re
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from maiaray.torch.blame import line_in

aten = torch.ops.aten
Node: TypeAlias = torch.fx.Node

_ROOT = re.compile(r"^(module|fn|L\['(self|fn)'\]|L\['args'\]\[0\])(\.|$)")
"""How `capture` and torch.compile call the user's module."""


@dataclass(frozen=True)
class Origin:
    """An operator of the graph, and where the module uses it."""

    operator: str
    module: str
    """As in `named_modules()`."""
    file: str
    line: int

    def __str__(self) -> str:
        within = f" in {self.module}" if self.module else ""
        return f"{self.file}:{self.line}: {self.operator}{within}"


def origin_of(node: Node) -> Origin:
    return Origin(str(node.target), module_of(node), *line_in(node.meta.get("stack_trace") or ""))


def module_of(node: Node) -> str:
    paths = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    return _ROOT.sub("", paths[-1]) if paths else ""


def example_of(node: Node) -> Any:
    """Tensors without values that are shaped like its results."""
    return node.meta.get("val")


def is_integer(node: Node) -> bool:
    """Whether it gives one tensor, of neither floats nor booleans."""
    dtype = getattr(example_of(node), "dtype", torch.bool)
    return not (dtype == torch.bool or dtype.is_floating_point or dtype.is_complex)


def arguments_of(node: Node) -> tuple[list[Any], dict[str, Any]]:
    """With the defaults filled in, and by position wherever the operator allows that."""
    positional, named = list(node.args), {}
    for each in node.target._schema.arguments[len(positional) :]:
        value = node.kwargs.get(each.name, each.default_value)
        if each.kwarg_only:
            named[each.name] = value
        else:
            positional.append(value)
    return positional, named

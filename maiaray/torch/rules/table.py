"""The table of rules, and what a rule is given beside its operator's arguments."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch.utils._pytree import tree_leaves

from maiaray.kernels.multiply import Activation
from maiaray.lang import Format
from maiaray.operators import Operators
from maiaray.torch.builder import Builder
from maiaray.torch.formats import format_of
from maiaray.torch.graph import Origin
from maiaray.torch.placed import Shape, shape_of
from maiaray.torch.plan import Style
from maiaray.torch.pointwise import POINTWISE

Rule = Callable[..., Any]
R = TypeVar("R", bound=Rule)

SHIPPED: dict[Any, Rule] = {}
USERS: dict[Any, Rule] = {}


@dataclass(frozen=True)
class Call:
    """A rule refuses arguments that it cannot take with a `ProgramError`."""

    builder: Builder
    examples: Any
    """Tensors without values that are shaped like the results."""
    origin: Origin
    activation: Activation | None
    style: Style | None

    @property
    def ops(self) -> Operators:
        return self.builder.ops

    @property
    def example(self) -> torch.Tensor:
        return tree_leaves(self.examples)[0]

    @property
    def shape(self) -> Shape:
        return shape_of(self.example)

    @property
    def dtype(self) -> Format:
        return format_of(self.example.dtype)


def rule(*operators: Any) -> Callable[[R], R]:
    def enter(function: R) -> R:
        SHIPPED.update(dict.fromkeys(operators, function))
        return function

    return enter


def rule_for(operator: Any) -> Rule:
    return USERS.get(operator) or SHIPPED[operator]


def has_rule(operator: Any) -> bool:
    return operator in USERS or operator in SHIPPED or operator in POINTWISE


def is_users(operator: Any) -> bool:
    return operator in USERS

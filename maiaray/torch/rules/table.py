"""The tables of shipped and users' rules, and what a rule is given beside its arguments."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from maiaray.errors import InputError
from maiaray.kernels.multiply import Activation
from maiaray.lang import Format, Tensor
from maiaray.operators import Operators
from maiaray.torch.blame import users_code
from maiaray.torch.builder import Builder
from maiaray.torch.graph import Origin
from maiaray.torch.placed import Placed, Shape, format_of, shape_of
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


def has_rule(operator: Any) -> bool:
    return operator in USERS or operator in SHIPPED or operator in POINTWISE


def is_users(operator: Any) -> bool:
    return operator in USERS


def register(operator: Any) -> Callable[[R], R]:
    """Decorate `lowering(ops, *args, **kwargs)`, which writes an operator with `Operators`.

    It gets the operator's arguments, with tensors in HBM, whole and in PyTorch's order of axes. It
    returns the results there, and replaces any lowering that the operator had.
    """
    overloads = _overloads(operator)

    def enter(lowering: R) -> R:
        if not hasattr(lowering, "__code__"):
            raise InputError(f"A lowering is a function, not {lowering!r}.")
        USERS.update(dict.fromkeys(overloads, partial(_apply, lowering)))
        return lowering

    return enter


def _overloads(operator: Any) -> list[Any]:
    operator = getattr(operator, "_opoverload", operator)
    if isinstance(operator, torch._ops.OpOverloadPacket):
        return [getattr(operator, name) for name in operator.overloads()]
    if not isinstance(operator, torch._ops.OpOverload):
        raise InputError(
            "register takes an operator from torch.ops, or one made by torch.library.custom_op; "
            f"not {operator!r}."
        )
    return [operator]


def _apply(lowering: Rule, call: Call, /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = tree_map_only((Placed, torch.Tensor), call.builder.fetch, (args, kwargs))
    where = lowering.__code__.co_filename, lowering.__code__.co_firstlineno
    with users_code(where), call.ops.named(call.origin.operator.removesuffix(".default")):
        returned = tree_leaves(lowering(call.ops, *args, **kwargs))
    examples = tree_leaves(call.examples)
    shapes = [each.shape if isinstance(each, Tensor) else each for each in returned]
    wanted = [shape_of(each) for each in examples]
    if not all(isinstance(each, Tensor) for each in returned) or shapes != wanted:
        raise InputError(
            f"{where[0]}:{where[1]}: {lowering.__name__} must return tensors of the shapes "
            f"{wanted}, not {shapes}, for {call.origin}."
        )
    results = []
    for tensor, example in zip(returned, examples, strict=True):
        dtype = format_of(example.dtype)
        held = tensor if tensor.dtype is dtype else call.ops.cast(tensor, dtype)
        results.append(Placed.of(held, shape_of(example)))
    return results[0] if isinstance(call.examples, torch.Tensor) else results

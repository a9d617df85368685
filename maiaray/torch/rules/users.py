"""Users' own lowerings, which see every tensor whole and in PyTorch's order of axes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from maiaray.errors import InputError
from maiaray.lang import Tensor
from maiaray.torch.blame import users_code
from maiaray.torch.formats import format_of
from maiaray.torch.placed import Placed, shape_of
from maiaray.torch.rules.table import USERS, Call, R, Rule


def register(operator: Any) -> Callable[[R], R]:
    """Decorate `lowering(ops, *args, **kwargs)`, which writes an operator with `Operators`.

    It gets the operator's arguments, with tensors in HBM, and returns the results there. It
    replaces any lowering that the operator had.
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

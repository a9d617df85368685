"""Takes out of a graph what the chips need not do."""

import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves, tree_map_only

from maiaray.torch.blame import users_code
from maiaray.torch.graph import Node, Origin, arguments_of, aten, example_of, origin_of
from maiaray.torch.rules.reductions import SUMS
from maiaray.torch.rules.table import is_users

_RESHAPES = (aten.view.default, aten._unsafe_view.default)
_MAY_CHANGE_NOTHING = (
    *(aten.clone.default, aten.alias.default, aten.detach.default, aten._to_copy.default),
    *(*_RESHAPES, aten.expand.default, aten.slice.Tensor),
    aten.lift_fresh_copy.default,
)
_ASSIGNMENTS = (aten.copy.default, aten.slice_scatter.default, aten.select_scatter.default)
_READ_ONLY_A_SHAPE = (aten.full_like.default, aten.empty_like.default)


def simplify(
    graph: torch.fx.Graph, weights: Mapping[Node, torch.Tensor]
) -> tuple[dict[Node, Any], list[Origin]]:
    """Returns the values that depend on no input, and the operators that the host ran for them."""
    for node in graph.find_nodes(op="call_function", target=aten._assert_tensor_metadata.default):
        graph.erase_node(node)
    graph.eliminate_dead_code()
    for node in list(graph.nodes):
        _spell_out_casts(node)
    constants, folded = _fold(graph, weights)
    for node in [each for each in graph.nodes if each not in constants and _changes_nothing(each)]:
        node.replace_all_uses_with(node.args[0])
    for node in graph.find_nodes(
        op="call_function", target=aten.scaled_dot_product_attention.default
    ):
        keys, values = map(_before_repeating_heads, node.args[1:3])
        if keys and values and example_of(keys).shape[1] == example_of(values).shape[1]:
            node.args = (node.args[0], keys, values, *node.args[3:])
    graph.eliminate_dead_code()
    return constants, folded


def _spell_out_casts(node: Node) -> None:
    """PyTorch's casts to integers truncate and wrap, where a move would round and saturate."""
    if node.target not in (*SUMS, *_ASSIGNMENTS) or is_users(node.target):
        return
    example, place = example_of(node), int(node.target in _ASSIGNMENTS)
    dtype, source = example.dtype, node.args[place]
    if dtype.is_floating_point or dtype.is_complex:
        return
    if torch.promote_types(example_of(source).dtype, dtype) != dtype:
        with node.graph.inserting_before(node):
            node.update_arg(place, _cast(source, dtype, node))
    if node.target in SUMS and dtype.itemsize < 4:
        users = list(node.users)
        with node.graph.inserting_after(node):
            narrow = _cast(node, dtype, node)
        for user in users:
            user.replace_input_with(node, narrow)
        node.update_kwarg("dtype", torch.int32)
        node.meta["val"] = example.to(torch.int32)


def _cast(source: Node, dtype: torch.dtype, origin: Node) -> Node:
    cast = source.graph.call_function(aten._to_copy.default, (source,), {"dtype": dtype})
    cast.meta = origin.meta | {"val": example_of(source).to(dtype)}
    return cast


def _fold(
    graph: torch.fx.Graph, weights: Mapping[Node, torch.Tensor]
) -> tuple[dict[Node, Any], list[Origin]]:
    constants: dict[Node, Any] = dict(weights)
    folded = []
    for node in graph.nodes:
        if node.op != "call_function":
            continue
        example = example_of(node)
        if isinstance(example, torch.Tensor) and _is_fixed(example) and not example.numel():
            constants[node] = torch.empty(example.shape, dtype=example.dtype)
        elif node.target in _READ_ONLY_A_SHAPE and _is_fixed(example):
            filling = node.args[1] if node.args[1:] else 0
            constants[node] = torch.full((), filling, dtype=example.dtype).expand(example.shape)
            folded.append(origin_of(node))
        elif _is_foldable(node) and all(each in constants for each in node.all_input_nodes):
            with users_code():
                constants[node] = evaluate(node, constants)
            if node.target is not operator.getitem and not node.target.is_view:
                folded.append(origin_of(node))
            if isinstance(constants[node], int | float):
                _inline(node, constants[node])
    return constants, folded


def _inline(node: Node, number: float) -> None:
    """Rules take a Python number, such as a buffer's `item()`, only as it is."""
    for user in list(node.users):
        user.args, user.kwargs = map_arg(
            (user.args, user.kwargs), lambda each: number if each is node else each
        )


def _changes_nothing(node: Node) -> bool:
    if node.target == aten.as_strided.default:
        # Pooling to one pixel restates the strides of its axes of length 1.
        return _layout(example_of(node)) == _layout(example_of(node.args[0]))
    return node.target in _MAY_CHANGE_NOTHING and _kind(node) == _kind(node.args[0])


def _layout(x: torch.Tensor) -> object:
    return x.storage_offset(), [(n, n > 1 and x.stride(axis)) for axis, n in enumerate(x.shape)]


def _is_fixed(example: torch.Tensor) -> bool:
    return all(type(length) is int for length in example.shape)


def _is_foldable(node: Node) -> bool:
    if node.target is operator.getitem:
        return True
    return isinstance(node.target, torch._ops.OpOverload) and not (
        torch.Tag.nondeterministic_seeded in node.target.tags or is_users(node.target)
    )


def evaluate(node: Node, constants: Mapping[Node, Any]) -> Any:
    """With values even for a module on the meta device, where no weight is involved."""
    args, kwargs = map_arg((node.args, dict(node.kwargs)), constants.__getitem__)
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    device = "meta" if any(each.is_meta for each in tensors) else "cpu"
    args, kwargs = tree_map_only(torch.Tensor, lambda each: each.to(device), (args, kwargs))
    if node.target in _RESHAPES:
        # A filled tensor is kept as one number, whose strides allow few views.
        return aten.reshape(*args)
    return node.target(*args, **{**kwargs, **({"device": device} if "device" in kwargs else {})})


def _kind(node: Node) -> tuple[list[str], torch.dtype]:
    """As text, since comparing a length that depends on values is an error."""
    return list(map(str, example_of(node).shape)), example_of(node).dtype


def _before_repeating_heads(node: Node) -> Node | None:
    """While it is traced, transformers copies each KV head for its query heads."""
    source = node
    for operators in (_RESHAPES, (aten.expand.default,), (aten.unsqueeze.default,)):
        if source.target not in operators:
            return None
        last, source = source, source.args[0]
    before, after = example_of(source).shape, example_of(node).shape
    repeats = len(before) == len(after) == 4 and arguments_of(last)[0][1] % 5 == 2
    return source if repeats and (before[0], *before[2:]) == (after[0], *after[2:]) else None

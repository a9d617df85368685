"""PyTorch's elementwise operators, as steps of a vector program."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from maiaray.lang import Format, Value, fp32, int32
from maiaray.operators import gelu, gelu_tanh, relu, silu
from maiaray.torch.graph import Node, arguments_of, aten, example_of
from maiaray.torch.placed import format_of

NARROW_FLOATS = (torch.bfloat16, torch.float16)


def _truncated(x: Value) -> Value:
    return (x < 0).choose(-(-x).floor(), x.floor())


def _nearest_even(x: Value) -> Value:
    below = x.floor()
    return below + (x - below == 0.5).choose(below % 2, x - below > 0.5)


def _rounds_away(a: Any, b: Any) -> Any:
    """Whether `a // b` is further from 0 than `a / b`. The least integer has no `abs`."""
    return (a % b != 0) * ((a < 0) != (b < 0))


def _clamp(x: Value, least: Any, most: Any) -> Value:
    x = x if least is None else x.maximum(least)
    return x if most is None else x.minimum(most)


def _power(x: Any, exponent: Any) -> Any:
    """The common ones without the slow general power."""
    match exponent if isinstance(exponent, int | float) else None:
        case 0:
            return (x == 0).maximum(1)
        case 0.5:
            return x.sqrt()
        case -0.5:
            return x.rsqrt()
        case 3:
            return x * x * x
    return x**exponent


def _times(x: Any, alpha: float) -> Any:
    return x if alpha == 1 else x * alpha


def _log1p(x: Value) -> Value:
    """Kahan's way to keep the digits that 1 + x loses."""
    whole = x + 1
    return (whole == 1).choose(x, (x > 1).choose(whole.log(), whole.log() * x / (whole - 1)))


def _expm1(x: Value) -> Value:
    half = (x * 0.5).tanh()
    return (abs(x) < 1).choose(2 * half / (1 - half), x.exp() - 1)


_LOGICAL: dict[str, Callable[..., Any]] = {
    "and": lambda a, b: (a != 0) * (b != 0),
    "or": lambda a, b: (a != 0).maximum(b != 0),
    "xor": lambda a, b: (a != 0) != (b != 0),
    "not": lambda a: a == 0,
}
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_OF_ONE = ("sqrt", "rsqrt", "exp", "log", "sin", "cos", "tanh", "sigmoid", "erf", "floor")
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: operator.methodcaller(name) for name in _OF_ONE},
    **{name: getattr(operator, name) for name in _COMPARISONS},
    **{f"bitwise_{name}": getattr(operator, f"__{name}__") for name in ("and", "or", "xor")},
    **{f"logical_{name}": function for name, function in _LOGICAL.items()},
    "bitwise_not": operator.invert,
    "add": lambda a, b, alpha=1: a + _times(b, alpha),
    "sub": lambda a, b, alpha=1: a - _times(b, alpha),
    "mul": operator.mul,
    "div": lambda a, b, rounding_mode=None: a / b if rounding_mode is None else a // b,
    "remainder": operator.mod,
    "fmod": lambda a, b: (a < 0).choose(-(abs(a) % abs(b)), abs(a) % abs(b)),
    "pow": _power,
    "neg": operator.neg,
    "abs": abs,
    "sign": lambda x: (x > 0) - (x < 0),
    "reciprocal": lambda x: 1 / x,
    "ceil": lambda x: -(-x).floor(),
    "trunc": _truncated,
    "round": _nearest_even,
    "log2": lambda x: x.log() * (1 / math.log(2)),
    "log10": lambda x: x.log() * (1 / math.log(10)),
    "log1p": _log1p,
    "expm1": _expm1,
    "isnan": lambda x: x != x,
    "isinf": lambda x: abs(x) == math.inf,
    "maximum": lambda a, b: a.maximum(b),
    "minimum": lambda a, b: a.minimum(b),
    "clamp": _clamp,
    "where": lambda condition, a, b: condition.choose(a, b),
    "relu": relu,
    "silu": silu,
    "gelu": lambda x, approximate: gelu_tanh(x) if approximate == "tanh" else gelu(x),
    "_to_copy": lambda x, **_: x,
}
_FOR_INTEGERS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("round", "trunc", "ceil"), lambda x: x),
    "div": lambda a, b, rounding_mode: (
        a // b + _rounds_away(a, b) if rounding_mode == "trunc" else a // b
    ),
    "fmod": lambda a, b: a % b - b * _rounds_away(a, b),
    "isinf": lambda x: x != x,
}
_OVERLOADS = (
    *("default", "Tensor", "Scalar", "Tensor_mode", "Scalar_mode", "self"),
    *("Tensor_Tensor", "Tensor_Scalar"),
)

POINTWISE: dict[Any, Callable[..., Any]] = {
    getattr(packet, overload): function
    for name, function in _FUNCTIONS.items()
    for overload in _OVERLOADS
    if overload in (packet := getattr(aten, name)).overloads()
    and (overload != "default" or "Tensor" in str(packet.default._schema))
}


def precision_of(node: Node) -> Format:
    """FP32, unless only integers come and go, which it might round."""
    floats = [example_of(each).is_floating_point() for each in (node, *node.all_input_nodes)]
    return fp32 if any(floats) or any(type(each) is float for each in node.args) else int32


def common_type(node: Node) -> torch.dtype:
    """What PyTorch converts the operands to."""
    if _name(node) not in _COMPARISONS:
        return example_of(node).dtype
    return torch.result_type(*torch.fx.node.map_arg(node.args, example_of))


def jumps(node: Node) -> bool:
    """Whether the least change to an operand can make a large one to the result."""
    return (
        not example_of(node).is_floating_point()
        or _name(node) in ("floor", "ceil", "trunc", "round", "sign", "remainder", "fmod")
        or node.kwargs.get("rounding_mode") is not None
    )


def step(node: Node, value_of: Callable[[Node], Value]) -> Value:
    """Its result. Floats stay in FP32 from step to step, except through a cast."""
    name, dtype = _name(node), example_of(node).dtype
    given, kwargs = arguments_of(node)
    args = [_operand(node, each, value_of) for each in given]
    if dtype == torch.bool and name.startswith("bitwise_"):
        return _LOGICAL[name.removeprefix("bitwise_")](*args)  # type: ignore[no-any-return]
    function, in_floats = POINTWISE[node.target], precision_of(node) is fp32
    function = function if in_floats else _FOR_INTEGERS.get(name, function)
    if kwargs.get("rounding_mode") == "trunc" and in_floats:
        quotient: Value = args[0] / args[1]
        rounds = _divides_narrowly(node)
        return _truncated(quotient.rounded(format_of(dtype)) if rounds else quotient)
    result: Value = function(*args, **kwargs)
    if dtype == torch.bool:
        return result != 0 if name in ("_to_copy", "add") else result
    if dtype.is_floating_point:
        narrows = name == "_to_copy" and dtype != torch.float32
        return result.rounded(format_of(dtype)) if narrows else result
    if in_floats and dtype.itemsize < 4:
        # Small enough for FP32 to add to exactly.
        return _wrapped(_truncated(result) % 2**16, dtype)  # type: ignore[no-any-return]
    return _truncated(result) if in_floats else _wrapped(result, dtype)


def _operand(node: Node, given: Any, value_of: Callable[[Node], Value]) -> Any:
    """Converted to the common type, where that shows: `x == 0.1` holds for BF16's nearest."""
    example = example_of(given) if isinstance(given, torch.fx.Node) else None
    value: Any = given if example is None else value_of(given)
    name, common = _name(node), common_type(node)
    if getattr(example, "dtype", type(given)) in (common, torch.bool, bool, type(None)):
        return value
    if common in NARROW_FLOATS and (
        name in (*_COMPARISONS, "remainder", "fmod") or _divides_narrowly(node)
    ):
        narrow = format_of(common)
        return float(narrow.rounded([given])[0]) if example is None else value.rounded(narrow)
    ordered = (*_COMPARISONS, "div", "remainder", "fmod", "maximum", "minimum", "clamp")
    if name in ordered and not common.is_floating_point and common != torch.bool:
        return _wrapped(value, common)
    return value


def _divides_narrowly(node: Node) -> bool:
    """PyTorch finds a whole quotient in the narrow format, unless by a single number."""
    if node.kwargs.get("rounding_mode") is None or example_of(node).dtype not in NARROW_FLOATS:
        return False
    return isinstance(node.args[1], torch.fx.Node) and example_of(node.args[1]).numel() > 1


def _wrapped(x: Any, dtype: torch.dtype) -> Any:
    """PyTorch's narrow integers wrap round, where a store would saturate."""
    least = torch.iinfo(dtype).min
    return x if dtype.itemsize >= 4 else (x - least) % 2 ** (8 * dtype.itemsize) + least


def _name(node: Node) -> str:
    return str(node.target.overloadpacket.__name__)

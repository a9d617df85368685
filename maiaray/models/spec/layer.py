"""The pieces of a decoder that a family chooses: its tensors' names, its norms and their places."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal

from maiaray.lang import Value

Function = Callable[..., Value]
"""Part of a vector program."""


@dataclass(frozen=True)
class Linear:
    """A checkpoint's `name.weight`, of outputs by inputs unless `transposed`, and `name.bias`."""

    name: str
    bias: bool = field(default=False, kw_only=True)
    transposed: bool = field(default=False, kw_only=True)
    _share: tuple[range, int, int] | None = field(default=None, kw_only=True)
    """Its outputs within a group, the group's outputs, and the number of groups."""

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or self.name.endswith((".weight", ".bias")):
            raise TypeError(f"Linear takes a module's name, without .weight; not {self.name!r}.")

    def split(self, *sizes: int, groups: int = 1) -> list["Linear"]:
        """Matrices that share the tensor. Its outputs are `groups` times these `sizes` in turn."""
        if self._share or not all(type(each) is int and each > 0 for each in (*sizes, groups)):
            raise ValueError("a Linear is split once, by whole numbers above 0.")
        spans = [range(sum(sizes[:n]), sum(sizes[: n + 1])) for n in range(len(sizes))]
        return [replace(self, _share=(each, sum(sizes), groups)) for each in spans]


@dataclass(frozen=True, init=False)
class Norm:
    """`function(x, *vectors)`, with a vector for each of the checkpoint's `tensors`."""

    function: Function
    tensors: tuple[str, ...]

    def __init__(self, function: Function, *tensors: str) -> None:
        if not callable(function) or not all(isinstance(each, str) for each in tensors):
            raise TypeError("Norm takes a function, and then the names of its tensors.")
        vars(self).update(function=function, tensors=tensors)


@dataclass(frozen=True)
class Branch:
    """A block whose result is added to the residual stream."""

    block: Literal["attention", "feed-forward"]
    before: Norm | None
    after: Norm | None = None


Layer = tuple[tuple[Branch, ...], ...]
"""Its sums, one after another. The branches of one sum read the same residual stream."""


def inputs_of(branches: tuple[Branch, ...]) -> list[Norm | None]:
    return list(dict.fromkeys(each.before for each in branches))

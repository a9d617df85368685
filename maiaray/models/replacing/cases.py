"""One use of a user's function in a model, with all that it takes to repeat it alone."""

from dataclasses import dataclass, fields
from typing import NamedTuple

from maiaray.collectives.recording import Algorithm, Collective, UnsuitedError
from maiaray.emulator.isa.expr import low
from maiaray.kernels.calls import Call
from maiaray.lang import Format, Int, Tensor, high
from maiaray.models.replacing.files import Replacement
from maiaray.systems import System


class SramBudget(NamedTuple):
    """What a workspace's rings follow from."""

    system: System
    tile_bytes: int
    cluster_bytes: int
    few_rows: bool


@dataclass(frozen=True)
class TensorForm:
    """A tensor at its largest."""

    shape: tuple[int, ...]
    dtype: Format


@dataclass(frozen=True)
class KernelUse:
    replacement: Replacement
    budget: SramBudget
    kind: type[Call]
    rows: tuple[int, int]
    """The least and the most."""
    operands: tuple[tuple[str, object], ...]

    @classmethod
    def of(cls, replacement: Replacement, budget: SramBudget, call: Call) -> "KernelUse":
        operands = tuple((f.name, _plain(getattr(call, f.name))) for f in fields(call)[1:])
        rows = getattr(call, call._OUTPUTS[-1]).shape[0]
        return cls(replacement, budget, type(call), (max(low(rows), 0), high(rows)), operands)


@dataclass(frozen=True)
class CollectiveUse:
    replacement: Replacement
    system: System
    chips: tuple[int, ...]
    dtype: Format
    inputs: int
    outputs: int
    """Elements on each chip."""


Case = KernelUse | CollectiveUse


def algorithm_of(replacement: Replacement) -> Algorithm:
    def algorithm(collective: Collective) -> None:
        if replacement(collective) is NotImplemented:
            raise UnsuitedError

    algorithm.__name__ = replacement.name
    return algorithm


def _plain(value: object) -> object:
    if isinstance(value, Tensor):
        return TensorForm(tuple(map(high, value.shape)), value.dtype)
    if isinstance(value, tuple):
        return tuple(map(_plain, value))
    return high(value) if isinstance(value, Int) else value

"""The kernel language. docs/kernels.md is its manual."""

from maiaray.isa.expr import Int, ceil_div, high, maximum, minimum, round_up
from maiaray.lang.kernel import Kernel
from maiaray.lang.storage import Ring, Semaphore
from maiaray.lang.tensor import Tensor
from maiaray.lang.values import Value
from maiaray.numerics.formats import Format, bf16, fp16, fp32, int32

__all__ = [
    "Format",
    "Int",
    "Kernel",
    "Ring",
    "Semaphore",
    "Tensor",
    "Value",
    "bf16",
    "ceil_div",
    "fp16",
    "fp32",
    "high",
    "int32",
    "maximum",
    "minimum",
    "round_up",
]

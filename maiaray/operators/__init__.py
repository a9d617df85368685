"""Operators on tensors in HBM, which place, tile and schedule themselves.

docs/reference/operators.md is their manual.
"""

from maiaray.operators.elementwise import gelu, gelu_tanh, relu, silu
from maiaray.operators.table import Operators

__all__ = ["Operators", "gelu", "gelu_tanh", "relu", "silu"]

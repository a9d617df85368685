"""Functions of vector values, for `map` and for the `activation` of a multiply or convolution."""

import math

from maiaray.lang import Value


def relu(x: Value) -> Value:
    return x.maximum(0)


def silu(x: Value) -> Value:
    return x * x.sigmoid()


def gelu(x: Value) -> Value:
    return x * ((x * math.sqrt(0.5)).erf() * 0.5 + 0.5)


def gelu_tanh(x: Value) -> Value:
    """The approximation that GPT-2 was trained with."""
    return x * ((math.sqrt(2 / math.pi) * x * (x * x * 0.044715 + 1)).tanh() * 0.5 + 0.5)

"""What a user's family, kernel or collective may import. docs/extending.md is the manual."""

from maiaray.kernels.calls import DecodeAttention, Multiply, RmsNorm, Swiglu
from maiaray.models.anatomy import Linear, Norm
from maiaray.models.composing import Attention, Experts, FeedForward, Parallel, decoder
from maiaray.models.norms import layer_norm, rms_norm
from maiaray.models.own_family import Config, Model

__all__ = [
    "Attention",
    "Config",
    "DecodeAttention",
    "Experts",
    "FeedForward",
    "Linear",
    "Model",
    "Multiply",
    "Norm",
    "Parallel",
    "RmsNorm",
    "Swiglu",
    "decoder",
    "layer_norm",
    "rms_norm",
]

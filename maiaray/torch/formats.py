"""PyTorch's types as the chips store them."""

import numpy as np
import torch

from maiaray.errors import InputError, ProgramError
from maiaray.lang import Format, bf16, fp16, fp32, int8, int16, int32, uint8
from maiaray.numerics.formats import Array

FORMATS = {
    torch.float32: fp32,
    torch.bfloat16: bf16,
    torch.float16: fp16,
    torch.int64: int32,
    torch.int32: int32,
    torch.int16: int16,
    torch.int8: int8,
    torch.uint8: uint8,
    torch.bool: uint8,
}


def format_of(dtype: torch.dtype) -> Format:
    if dtype not in FORMATS:
        raise ProgramError(f"the chips do not compute in {dtype}.")
    return FORMATS[dtype]


def stored(tensor: torch.Tensor, what: str) -> Array:
    """Its bytes, which it shares if it can."""
    tensor = tensor.detach().cpu()
    if tensor.dtype == torch.int64:
        if len(lost := tensor[tensor.int() != tensor]):
            raise InputError(f"{what} holds {lost[0]}, but the chips' integers have 32 bits.")
        tensor = tensor.int()
    return np.atleast_1d(bytes_of(tensor).view(format_of(tensor.dtype).storage))


def bytes_of(tensor: torch.Tensor) -> Array:
    flat = tensor.detach().cpu().contiguous().as_strided([tensor.numel()], [1])
    array: Array = flat.view(torch.uint8).numpy()
    return array

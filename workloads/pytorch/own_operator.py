"""Gives a PyTorch operator of your own a lowering, so that it runs on the chips.

python workloads/pytorch/own_operator.py
"""

import torch

import maiaray.torch
from maiaray.lang import Tensor, Value
from maiaray.operators import Operators


@torch.library.custom_op("example::add_and_norm", mutates_args=())
def add_and_norm(x: torch.Tensor, skip: torch.Tensor, epsilon: float = 1e-6) -> torch.Tensor:
    """What the operator means. PyTorch runs this; the chips never do."""
    return torch.nn.functional.rms_norm(x + skip, x.shape[-1:], eps=epsilon)


@add_and_norm.register_fake
def _(x: torch.Tensor, skip: torch.Tensor, epsilon: float = 1e-6) -> torch.Tensor:
    return torch.empty_like(x)


@maiaray.torch.register(add_and_norm)
def lower_add_and_norm(ops: Operators, x: Tensor, skip: Tensor, epsilon: float) -> Tensor:
    """One pass over HBM, where an add and then a norm would take two."""

    def program(row: Value, skipped: Value) -> Value:
        total = row + skipped
        return total * ((total * total).mean() + epsilon).rsqrt()

    return ops.map_rows(program, x, skip)


class Block(torch.nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.up = torch.nn.Linear(width, 4 * width)
        self.down = torch.nn.Linear(4 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return add_and_norm(self.down(self.up(x).relu()), x)


if __name__ == "__main__":
    torch.manual_seed(0)
    block, x = Block(256).bfloat16(), torch.randn(64, 256, dtype=torch.bfloat16)
    compiled = maiaray.torch.compile(block, x)
    print("correct:", torch.allclose(compiled(x), block(x), rtol=0.02, atol=0.02))
    for name, seconds in compiled.last_run.time_by_operation_s.items():
        print(f"{seconds * 1e6:6.2f} us  {name}")

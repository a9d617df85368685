"""Catches a Python name that is meant to carry a tensor from one iteration to the next."""

from types import FrameType

from maiaray.lang.argument_checks import refuse
from maiaray.lang.statements import Loop, SlotBlock
from maiaray.lang.tensor import Tensor


def tensor_names(frame: FrameType) -> dict[str, SlotBlock]:
    if frame.f_globals.get("__name__", "").startswith("maiaray."):
        return {}
    return {name: each._block for name, each in frame.f_locals.items() if isinstance(each, Tensor)}


def require_unchanged(before: dict[str, SlotBlock], frame: FrameType, loop: Loop) -> None:
    for name, block in tensor_names(frame).items():
        if before.get(name, block) is not block and before[name] in loop.uses:
            refuse(
                f"this loop uses `{name}` and then gives the name to another tensor, but its body "
                "is recorded once, so every iteration would use the first. Write into one tensor, "
                "index one with the loop index, or unroll with range(). "
                "A ring already loads ahead."
            )

"""What PyTorch recorded of its groups and calls, and Chakra's converter left in nodes' inputs."""

import ast
import json
from typing import NamedTuple

_LONGEST_CALL = 1 << 16


class TorchCall(NamedTuple):
    """The inputs of PyTorch's `record_param_comms`, which the kernel that it starts inherits."""

    name: str = ""
    group: str = ""
    member: int = -1
    """The place in the group of a message's peer, or of a collective's root."""
    splits: tuple[int, ...] = ()
    """In an all-to-all, how much of the input is for each member."""


def recorded_call(inputs: str) -> TorchCall:
    """An empty one from any other writer."""
    try:
        values = ast.literal_eval(inputs) if 0 < len(inputs) <= _LONGEST_CALL else None
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return TorchCall()
    match values:
        case [_, _, group, int(member), str(name), list(splits), list(), *_] if all(
            isinstance(each, int) and each >= 0 for each in splits
        ):
            # Older releases have a number there that is not the group's name.
            named = str(group[0]) if group and isinstance(group, list) else ""
            return TorchCall(name, named, member, tuple(splits))
    return TorchCall()


def listed_groups(inputs: str) -> dict[str, list[int]]:
    """They are JSON, inside the text of a Python list. No ranks means all."""
    if "pg_name" not in inputs:
        return {}
    try:
        listed, _ = json.JSONDecoder().raw_decode(inputs, inputs.index("[{"))
        return {str(each["pg_name"]): list(map(int, each["ranks"])) for each in listed}
    except (ValueError, LookupError, TypeError, RecursionError, OverflowError):
        raise ValueError("lists process groups in a form that cannot be read.") from None

"""Runs PyTorch modules on emulated chips. docs/guides/pytorch.md is the manual."""

from importlib.util import find_spec

if find_spec("torch") is None:
    raise ModuleNotFoundError(
        "maiaray.torch needs PyTorch, which is optional. In a clone of maiaray, install it with: "
        "pip install '.[torch]'",
        name="torch",
    )

from maiaray.torch.backend import Backend
from maiaray.torch.compiled import Compiled, compile  # noqa: A004
from maiaray.torch.graph import Origin
from maiaray.torch.rules.table import register
from maiaray.torch.support import UnsupportedError

__all__ = ["Backend", "Compiled", "Origin", "UnsupportedError", "compile", "register"]

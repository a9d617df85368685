"""What C pointers look like to mypy. Each .pyi describes the structs of the .pxd beside it.

Compiled modules import such names under `if not cython.compiled`, which Cython drops.
"""

from typing import Any, Self, TypeAlias

Address: TypeAlias = Any

class Pointer:
    """To one struct, or to the first of several. It is false if null."""

    def __add__(self, count: int) -> Self: ...
    def __sub__(self, count: int) -> Self: ...
    def __getitem__(self, index: int) -> Self: ...
    def __setitem__(self, index: int, value: Self | dict[str, Any]) -> None: ...

def list_items(items: list[Any]) -> Address: ...
def prefetch(start: Address, size_bytes: int) -> None:
    """Ask the cache for these bytes without waiting for them. Any address will do."""

def prefetch_item(items: list[Any], at: int, size_bytes: int) -> None:
    """The same for an item, if there is one. A reference to it would have to wait."""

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

GUARD_BYTES: int
"""The poisoned gap after each allocation under `make test-asan`. 0 in a normal build."""

def poison(start: Address, size_bytes: int) -> None: ...
def unpoison(start: Address, size_bytes: int) -> None: ...
def list_items(items: list[Any]) -> Address: ...
def prefetch(start: Address, size_bytes: int) -> None:
    """Start loading these bytes into the CPU cache. An invalid address is harmless."""

def use_huge_page(start: Address, size_bytes: int) -> None:
    """The contents stay. It does nothing before Linux 6.1, or if the range is not all mapped."""

def prefetch_item(items: list[Any], at: int, size_bytes: int) -> None:
    """Prefetch a list's item, if it exists. Taking a reference to it would stall on the miss."""

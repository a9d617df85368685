"""The Python state that a `forward` can change: attributes, containers, closures and globals.

Tracing runs `forward` on tensors without values. What it changes then is taken back, and done
again with the real tensors once the chips have run.
"""

import sys
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from enum import Enum
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch

from maiaray.torch.blame import is_users_file

Change = tuple[Any, Any]
"""A dict, list, set, deque or closure's cell, and what it is to hold."""

_ATOMS = (str, bytes, int, float, type(None), Enum, ModuleType)
_SEQUENCES = (list, set, deque)
_OPAQUE = sys.stdlib_module_names | {"torch", "maiaray"}
"""Their objects, such as loggers and queues, may be in use by other threads."""


class _Entry(Enum):
    UNCHANGED = 0


class State:
    """All that can be reached from a module."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.objects: dict[int, object] = {}
        """By their `id`."""
        holders: dict[int, Any] = {}
        waiting: list[Any] = [module]
        while waiting:
            item = waiting.pop()
            if isinstance(item, _ATOMS) or id(item) in self.objects:
                continue
            self.objects[id(item)] = item
            waiting += _parts(item)
            if isinstance(item, (dict, CellType, *_SEQUENCES)):
                holders[id(item)] = item
            elif _is_users_function(item):
                holders[id(item.__globals__)] = item.__globals__
        self._holders = holders

    @contextmanager
    def undone(self) -> Iterator[list[Change]]:
        """Take back the body's changes. Afterwards the list has them, for `apply`."""
        saved = [(each, _contents(each)) for each in self._holders.values()]
        changes: list[Change] = []
        try:
            yield changes
        finally:
            for holder, old in saved:
                if _identities(new := _contents(holder)) != _identities(old):
                    if isinstance(new, dict):
                        same = (key for key in old if key in new and new[key] is old[key])
                        new |= dict.fromkeys(same, _Entry.UNCHANGED)
                    self.objects[id(holder)] = holder
                    changes.append((holder, new))
                    apply([(holder, old)])


def apply(changes: Sequence[Change]) -> None:
    for holder, contents in changes:
        if isinstance(holder, CellType):
            if contents:
                holder.cell_contents = contents[0]
            else:
                del holder.cell_contents
        elif isinstance(holder, dict):
            for key in holder.keys() - contents.keys():
                del holder[key]
            for key, value in contents.items():
                if value is not _Entry.UNCHANGED:
                    holder[key] = value
            if list(holder) != list(contents):
                for key in contents:
                    holder[key] = holder.pop(key)
        else:
            holder.clear()
            holder.update(contents) if isinstance(holder, set) else holder.extend(contents)


def _contents(holder: Any) -> Any:
    if isinstance(holder, CellType):
        with suppress(ValueError):
            return [holder.cell_contents]
        return []
    return dict(holder) if isinstance(holder, dict) else list(holder)


def _identities(contents: Any) -> list[int]:
    items = [*contents, *contents.values()] if isinstance(contents, dict) else contents
    return list(map(id, items))


def _parts(item: Any) -> Iterator[object]:
    if isinstance(item, dict):
        yield from item.values()
    elif isinstance(item, (tuple, CellType, *_SEQUENCES)):
        yield from _contents(item)
    elif isinstance(item, MethodType):
        yield from (item.__self__, item.__func__)
    elif isinstance(item, partial):
        yield from (item.func, item.args, item.keywords)
    elif isinstance(item, FunctionType):
        yield from (item.__closure__, item.__defaults__, item.__kwdefaults__)
        if _is_users_function(item):
            yield from map(item.__globals__.get, _names(item.__code__))
    elif isinstance(item, type):
        if is_users_file(getattr(sys.modules.get(item.__module__), "__file__", None) or ""):
            yield from (*vars(item).values(), *item.__bases__) if _is_open(item) else ()
    elif isinstance(item, torch.nn.Module | SimpleNamespace) or _is_open(type(item)):
        yield from (getattr(item, "__dict__", None), type(item))


def _is_open(kind: type) -> bool:
    return kind.__module__.partition(".")[0] not in _OPAQUE


def _is_users_function(item: object) -> bool:
    return isinstance(item, FunctionType) and is_users_file(item.__code__.co_filename)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from _names(each)

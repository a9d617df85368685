"""Takes the tensors out of nested Python objects, and puts others in their place.

PyTorch's own flattening knows only registered classes, which leaves out most KV caches. Pickle
knows them all. What it writes here never leaves the process.
"""

import io
import pickle
from collections.abc import Container, Mapping, Sequence
from enum import Enum
from types import ModuleType
from typing import Any

import torch

from maiaray.errors import InputError

_TRACED = (torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)


class Structure:
    """`root` without its tensors. What it shares with `earlier` is only referred to.

    So are the objects whose `id` is in `lasting`, which exist outside it.
    """

    def __init__(
        self, root: object, earlier: "Structure | None" = None, lasting: Container[int] = ()
    ) -> None:
        self._lasting = lasting
        self.tensors: list[torch.Tensor] = []
        self.mutables: list[Any] = []
        self._kept: list[Any] = []
        self._seen: set[int] = set()
        shared = earlier._parts() if earlier else []
        self._places = {id(each): ("earlier", place) for place, each in enumerate(shared)}
        stream = io.BytesIO()
        try:
            _Writer(stream, self).dump(root)
        except (pickle.PicklingError, TypeError) as error:
            raise InputError(f"A module's inputs and outputs must be copyable: {error}") from error
        self._skeleton = stream.getvalue()

    def equals(self, other: "Structure") -> bool:
        ours, theirs = (list(map(id, (*each.tensors, *each._kept))) for each in (self, other))
        return self._skeleton == other._skeleton and ours == theirs

    def filled(self, tensors: Sequence[torch.Tensor], earlier: "Structure | None" = None) -> Any:
        shared = earlier._parts() if earlier else []
        parts = {"tensor": tensors, "kept": self._kept, "earlier": shared}
        return _Reader(io.BytesIO(self._skeleton), parts).load()

    def contents(self) -> list[Any]:
        """What its lists, dicts and objects hold by now."""
        return [_inside(each).copy() for each in self.mutables]

    def overwrite(self, contents: Sequence[Any]) -> None:
        for mutable, new in zip(self.mutables, contents, strict=True):
            inside = _inside(mutable)
            inside.clear()
            inside.extend(new) if isinstance(inside, list) else inside.update(new)

    def _parts(self) -> list[Any]:
        return [*self.tensors, *self.mutables]

    def _place_of(self, item: object) -> tuple[str, int] | None:
        if id(item) in self._places:
            return self._places[id(item)]
        if id(item) in self._lasting or callable(item) or isinstance(item, Enum | ModuleType):
            kind, parts = "kept", self._kept
        elif isinstance(item, _TRACED):
            kind, parts = "tensor", self.tensors
        else:
            if id(item) not in self._seen and _inside(item) is not None:
                self._seen.add(id(item))
                self.mutables.append(item)
            return None
        self._places[id(item)] = kind, len(parts)
        parts.append(item)
        return self._places[id(item)]


def _inside(item: object) -> Any:
    return item if type(item) in (list, dict) else getattr(item, "__dict__", None)


class _Writer(pickle.Pickler):
    def __init__(self, stream: io.BytesIO, structure: Structure) -> None:
        super().__init__(stream)
        self._structure = structure

    def persistent_id(self, obj: object) -> tuple[str, int] | None:
        return self._structure._place_of(obj)


class _Reader(pickle.Unpickler):
    def __init__(self, stream: io.BytesIO, parts: Mapping[str, Sequence[object]]) -> None:
        super().__init__(stream)
        self._parts = parts

    def persistent_load(self, pid: tuple[str, int]) -> object:
        return self._parts[pid[0]][pid[1]]

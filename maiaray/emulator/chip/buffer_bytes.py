"""One unit's buffer, with copy-on-write.

Weights cross two SRAMs, and copying them there would take most of a decode step. So a range that
was copied from a read-only buffer only points to it, until that range is partly written or is read
together with other bytes. No read can tell the difference.
"""

from typing import Any

import cython
from cython.cimports.libc.string import memcpy

from maiaray.numerics.formats import Array

_MOST_ALIASES = 32
"""Every access searches them."""


class Alias:
    """The bytes from `start` to `stop` are those of `source`, `shift` bytes further on."""

    def __init__(self, start: int, stop: int, source: "BufferBytes", shift: int) -> None:
        self.start, self.stop, self.source, self.shift = start, stop, source, shift


class BufferBytes:
    def __init__(self, stored: Array, read_only: bool, may_alias: bool) -> None:
        """No instruction of the program writes one that is `read_only`."""
        self.stored, self.read_only, self.may_alias = stored, read_only, may_alias
        self.raw: Any = stored
        self.readers: list[Any] = []
        """The windows of the instructions that are reading it."""
        self._aliases: list[Alias] = []

    def int32_at(self, offset_bytes: int) -> int:
        if not 0 <= offset_bytes <= len(self.raw) - 4:
            raise IndexError(f"byte {offset_bytes} is outside its buffer")
        value = 0
        memcpy(cython.address(value), cython.address(self.raw[offset_bytes]), 4)
        return value

    def add_alias(self, alias: Alias) -> None:
        self._cut(alias.start, alias.stop, False)
        self._aliases.append(alias)

    def alias_over(self, start: int, stop: int) -> Alias | None:
        for alias in self._aliases:
            if alias.start <= start and stop <= alias.stop:
                return alias
        return None

    def materialise(self, start: int, stop: int) -> None:
        """Give that range its own bytes."""
        self._cut(start, stop, True)

    def detach(self, stored: Array) -> None:
        """Before the host reads or writes a buffer, which may be this one or a source."""
        is_involved = self.stored is stored
        for alias in self._aliases:
            is_involved |= alias.source.stored is stored
        if is_involved:
            self.materialise(0, len(self.raw))

    def _cut(self, start: int, stop: int, copies: bool) -> None:
        if not self._aliases:
            return
        if len(self._aliases) > _MOST_ALIASES:
            start, stop, copies = 0, len(self.raw), True
        kept = []
        for alias in self._aliases:
            first, end = max(start, alias.start), min(stop, alias.stop)
            if first >= end:
                kept.append(alias)
                continue
            if copies:
                source = cython.address(alias.source.raw[first + alias.shift])
                memcpy(cython.address(self.raw[first]), source, end - first)
            if alias.start < first:
                kept.append(Alias(alias.start, first, alias.source, alias.shift))
            if end < alias.stop:
                kept.append(Alias(end, alias.stop, alias.source, alias.shift))
        self._aliases = kept

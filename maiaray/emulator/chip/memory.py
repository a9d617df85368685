"""The bytes of a chip's memories. Only buffers that are touched are ever allocated."""

import mmap

import numpy as np
from numpy.typing import NDArray

from maiaray.emulator.isa.program import Buffer, Program
from maiaray.emulator.isa.verify import verify_capacity
from maiaray.errors import HostError
from maiaray.systems.schema import System
from maiaray.systems.units import format_bytes

Bytes = NDArray[np.uint8]

_MAPPED_BYTES = range(128 << 10, 32 << 20)
"""At these sizes the C library may write all the zeros, though a run uses a fraction of them."""


class Memory:
    def __init__(self, system: System) -> None:
        self._system = system
        self._buffers: dict[str, Buffer] = {}
        self._contents: dict[tuple[str, int], Bytes] = {}

    def admit(self, program: Program) -> None:
        """Make room for a program's buffers beside the persistent ones of earlier programs."""
        kept = {name: buffer for name, buffer in self._buffers.items() if buffer.persistent}
        admitted = kept | {buffer.name: buffer for buffer in program.buffers}
        verify_capacity(program.name, admitted.values(), self._system)
        self._contents = {
            key: content
            for key, content in self._contents.items()
            if key[0] in kept and kept[key[0]].size_bytes == admitted[key[0]].size_bytes
        }
        self._buffers = admitted

    def __contains__(self, name: str) -> bool:
        return name in self._buffers

    def buffer(self, name: str) -> Buffer:
        return self._buffers[name]

    def content(self, name: str, unit: int = 0) -> Bytes:
        content = self._contents.get((name, unit))
        if content is None:
            size_bytes = self._buffers[name].size_bytes
            try:
                content = self._contents[name, unit] = _zeros(self._buffers[name])
            except (MemoryError, OSError):
                raise HostError(
                    f"This machine cannot spare {format_bytes(size_bytes)} for the values of "
                    f"{name}. A run without values needs none."
                ) from None
        return content


def _zeros(buffer: Buffer) -> Bytes:
    if buffer.size_bytes in _MAPPED_BYTES and not buffer.persistent:
        return np.frombuffer(mmap.mmap(-1, buffer.size_bytes, mmap.MAP_PRIVATE), np.uint8)
    return np.zeros(buffer.size_bytes, np.uint8)

"""Results that are kept on disk, so that nothing is emulated twice."""

import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any


class DiskCache:
    """One file of JSON lines. Processes may share it, since each only appends whole lines.

    It only saves time, so a damaged line is passed over, and so is a disk that refuses.
    """

    def __init__(self, folder: Path, subject: str) -> None:
        self._path = folder / f"{_hash(subject)}.jsonl"
        self._known: dict[str, Any] = {}
        self._read_bytes = 0

    def __contains__(self, name: str) -> bool:
        if name not in self._known:
            self._catch_up()
        return name in self._known

    def __getitem__(self, name: str) -> Any:
        """As JSON has it."""
        return self._known[name]

    def keep(self, name: str, value: object) -> None:
        entry = json.dumps([name, value])
        self._known[name] = json.loads(entry)[1]
        with suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("ab", buffering=0) as file:
                # The first line end closes whatever a killed process left half written.
                file.write(f"\n{_hash(entry)[:8]} {entry}\n".encode())

    def recall(self, name: str, find: Callable[[], object]) -> Any:
        if name not in self:
            self.keep(name, find())
        return self[name]

    def _catch_up(self) -> None:
        with suppress(OSError), self._path.open("rb") as file:
            file.seek(self._read_bytes)
            whole = file.read().rpartition(b"\n")[0]
            self._read_bytes += len(whole)
            for line in whole.decode(errors="replace").splitlines():
                check, _, entry = line.partition(" ")
                if check == _hash(entry)[:8]:
                    self._known.setdefault(*json.loads(entry))


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:32]

"""A run's folder, read as Arrow tables. Nothing is read before it is asked for."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from glob import escape, glob
from pathlib import Path
from typing import Any

import pyarrow as pa

from maiaray.errors import InputError
from maiaray.systems import System, load_system
from maiaray.systems.units import quote
from maiaray.textfile import read_text
from maiaray.trace.schemas import FORMAT_VERSION, SCHEMAS, SERVING_SCHEMAS

_LIMIT_BYTES = 1 << 30
_PARTS = {"command": str, "settings": dict, "system": dict, "chips": list, "launches": list}


class Trace:
    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(os.path.expanduser(folder))  # noqa: PTH111
        self.description = _read_description(self.folder)
        """All of run.json."""
        self.command: str = self.description["command"]
        self.settings: dict[str, Any] = self.description["settings"]
        self.result: dict[str, Any] = self.description.get("result") or {}
        self.partial: bool = self.description.get("status") != "complete"

    def __repr__(self) -> str:
        return f"Trace({str(self.folder)!r})"

    @property
    def tables(self) -> list[str]:
        return sorted(each.stem for each in self.folder.glob("*.arrow"))

    @cached_property
    def system(self) -> System:
        """With the run's own numbers, and so without their sources."""
        try:
            parameters = self.description["system"]["parameters"]
            return load_system("maia200", {each["key"]: each["text"] for each in parameters})
        except (KeyError, TypeError, InputError) as error:
            raise InputError(f"{self.folder / 'run.json'} has a damaged system: {error}") from None

    def table(self, name: str, columns: Sequence[str] | None = None) -> pa.Table:
        batches = list(self.batches(name, columns))
        return (
            pa.Table.from_batches(batches) if batches else self._schema(name, columns).empty_table()
        )

    def batches(self, name: str, columns: Sequence[str] | None = None) -> Iterator[pa.RecordBatch]:
        """For a table that is too large to hold. Other columns are not even unpacked."""
        chosen, whole = self._schema(name, columns), self._schema(name, None)
        fields = [whole.get_field_index(each) for each in dict.fromkeys(chosen.names)]
        with self._opened(name, pa.ipc.IpcReadOptions(included_fields=fields)) as batches:
            for batch in batches:
                if batch.num_rows:
                    batch.validate(full=True)
                    yield batch.select(chosen.names)

    def has_rows(self, name: str) -> bool:
        if name not in self.tables:
            return False
        return any(self.batches(name, self._schema(name, None).names[:1]))

    def _schema(self, name: str, columns: Sequence[str] | None) -> pa.Schema:
        with self._opened(name, None) as batches:
            schema = batches.schema
        version = (schema.metadata or {}).get(b"maiaray.format", b"").decode(errors="replace")
        _require_format(
            self.folder / f"{name}.arrow", int(version) if version.isdecimal() else None
        )
        for each in columns or ():
            if each not in schema.names:
                raise InputError(
                    f"{self.folder / name}.arrow has no column {quote(each)}. "
                    f"It has {', '.join(schema.names)}."
                )
        return schema if columns is None else pa.schema(map(schema.field, columns))

    @contextmanager
    def _opened(self, name: str, options: Any) -> Iterator["_Batches"]:
        path = self.folder / f"{name}.arrow"
        if name not in self.tables:
            if name in SCHEMAS or (name in SERVING_SCHEMAS and self.command in ("serve", "plan")):
                raise InputError(f"{path} is missing from this run.")
            raise InputError(
                f"This run has no table {quote(name)}. It has {', '.join(self.tables)}."
            )
        try:
            with pa.OSFile(str(path)) as file:
                yield _Batches(file, options, self.partial)
        except (pa.ArrowException, OSError, UnicodeError) as error:
            raise InputError(f"{path} is damaged: {error}") from None


class _Batches:
    """A process that was killed leaves no footer, but its whole batches can still be read."""

    def __init__(self, file: Any, options: Any, partial: bool) -> None:
        self._file = self._stream = None
        try:
            self._file = pa.ipc.open_file(file, options=options)
        except pa.ArrowInvalid:
            if not partial:
                raise
            file.seek(len(b"ARROW1\0\0"))
            self._stream = pa.ipc.open_stream(file, options=options)
        self.schema = (self._file if self._stream is None else self._stream).schema  # type: ignore[union-attr]

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        if self._file is not None:
            yield from map(self._file.get_batch, range(self._file.num_record_batches))
            return
        try:
            yield from self._stream or ()
        except (pa.ArrowInvalid, OSError):
            return


def _read_description(folder: Path) -> dict[str, Any]:
    path = folder / "run.json"
    if not os.path.isfile(path):  # noqa: PTH113
        runs = sorted(glob(os.path.join(escape(str(folder)), "*", "run.json")))  # noqa: PTH118, PTH207
        hint = (
            f"It holds runs, such as {Path(runs[-1]).parent}."
            if runs
            else "Give a run's folder, such as a result's run_dir."
        )
        raise InputError(f"{folder} is not a run: it has no run.json. {hint}")
    try:
        description: dict[str, Any] = json.loads(read_text(path, _LIMIT_BYTES))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged: {error}.") from None
    _require_format(path, description.get("format") if isinstance(description, dict) else None)
    for key, kind in _PARTS.items():
        if not isinstance(description.get(key), kind):
            raise InputError(f"{path} is damaged: `{key}` is missing or of the wrong kind.")
    return description


def _require_format(path: Path, version: object) -> None:
    if type(version) is not int or version < 1:
        raise InputError(f"{path} was not written by maiaray: it does not say its format.")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} is of format {version}, and this maiaray reads up to {FORMAT_VERSION}. "
            "Upgrade it."
        )

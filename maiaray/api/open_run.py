"""A run's folder, for programs to read."""

import os
from collections.abc import Iterator, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any, Protocol

import pyarrow as pa

from maiaray.analysis.diagnosis import diagnose
from maiaray.analysis.joins import join
from maiaray.analysis.trace_reader import Filters, TraceReader
from maiaray.errors import InputError


class _Result(Protocol):
    @property
    def run_dir(self) -> str: ...


class Trace:
    """Made by `open_run`. A table is read only when it is asked for, and is not kept."""

    def __init__(self, files: TraceReader) -> None:
        self._files = files

    def __repr__(self) -> str:
        return f"Trace({str(self.folder)!r})"

    @property
    def folder(self) -> Path:
        return self._files.folder

    @property
    def partial(self) -> bool:
        """The run failed, was stopped, or is still going."""
        return self._files.partial

    @property
    def description(self) -> dict[str, Any]:
        """A copy of run.json."""
        return deepcopy(self._files.description)

    @property
    def tables(self) -> tuple[str, ...]:
        return tuple(self._files.tables)

    def table(
        self, name: str, columns: Sequence[str] | None = None, *, where: Filters | None = None
    ) -> pa.Table:
        """`where` keeps the rows in which each column has the value, or one of the values."""
        return self._files.table(name, _listed(columns), where)

    def batches(
        self, name: str, columns: Sequence[str] | None = None, *, where: Filters | None = None
    ) -> Iterator[pa.RecordBatch]:
        """The same rows, for a table that is too large to hold."""
        return self._files.batches(name, _listed(columns), where)

    def join(self, source: str, target: str, *, where: Filters | None = None) -> pa.Table:
        """The rows of `target` that belong to each row of `source`, led by that row's key.

        The chain is requests, steps, operations, instructions, lines, messages, links, and
        `target` is any later one. `where` chooses among the rows of `source`.
        """
        return join(self._files, source, target, where or {})

    def critical_path(self) -> pa.Table:
        """Stretches of time from the run's start to its end, each with its cause."""
        path = diagnose(self._files).path
        if path is None:
            raise InputError(
                f"The run in {self.folder} recorded no operations, so it has no critical path. "
                "That needs --detail ops or more, and in serve also --values."
            )
        return path.segments


AnyRun = str | os.PathLike[str] | _Result | Trace


def open_run(run: AnyRun) -> Trace:
    """From a run's folder, or a command's result."""
    return Trace(files_of(run))


def files_of(run: AnyRun) -> TraceReader:
    folder = run.folder if isinstance(run, Trace) else getattr(run, "run_dir", run)
    if not isinstance(folder, str | os.PathLike):
        raise InputError(f"Give a run's folder or a command's result, not {type(run).__name__}.")
    return TraceReader(folder)


def _listed(columns: Sequence[str] | None) -> Sequence[str] | None:
    return [columns] if isinstance(columns, str) else columns

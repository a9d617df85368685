"""A run's tables as Parquet files."""

from contextlib import ExitStack
from pathlib import Path

import pyarrow.parquet as pq

from maiaray.analysis.atomic_files import drafted
from maiaray.analysis.trace_reader import TraceReader

_GROUP_ROWS = 1 << 17


def write_parquet(trace: TraceReader, folder: Path) -> dict[str, int]:
    """Gives each table's rows. No file appears unless all were written."""
    with ExitStack() as stack:
        return {
            name: _write(trace, name, stack.enter_context(drafted(folder / f"{name}.parquet")))
            for name in trace.tables
        }


def _write(trace: TraceReader, name: str, path: Path) -> int:
    rows = 0
    with pq.ParquetWriter(str(path), trace.schema(name), compression="zstd") as writer:
        for group in trace.pieces(name, least_rows=_GROUP_ROWS):
            writer.write_table(group)
            rows += group.num_rows
    return rows

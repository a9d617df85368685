"""A run's tables as Parquet files."""

from contextlib import ExitStack
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from maiaray.analysis.drafts import drafted
from maiaray.analysis.traces import Trace

_GROUP_ROWS = 1 << 17
"""A run's batches can be a few rows each, which would make poor row groups."""


def write_parquet(trace: Trace, folder: Path) -> dict[str, int]:
    """Gives each table's rows. No file appears unless all were written."""
    with ExitStack() as stack:
        return {
            name: _write(trace, name, stack.enter_context(drafted(folder / f"{name}.parquet")))
            for name in trace.tables
        }


def _write(trace: Trace, name: str, path: Path) -> int:
    held: list[pa.RecordBatch] = []
    rows = written = 0
    with pq.ParquetWriter(str(path), trace.schema(name), compression="zstd") as writer:
        for batch in trace.batches(name):
            held.append(batch)
            rows += batch.num_rows
            if rows - written >= _GROUP_ROWS:
                writer.write_table(pa.Table.from_batches(held))
                held, written = [], rows
        if held:
            writer.write_table(pa.Table.from_batches(held))
    return rows

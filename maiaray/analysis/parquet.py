"""A run's tables as Parquet files."""

from contextlib import ExitStack
from pathlib import Path

import pyarrow.parquet as pq

from maiaray.analysis.atomic_files import drafted
from maiaray.analysis.trace_reader import TraceReader

_GROUP_ROWS = 1 << 17


def write_parquet(trace: TraceReader, folder: Path) -> dict[str, int]:
    """Gives each table's rows. No file appears unless all were written."""
    rows = dict.fromkeys(trace.tables, 0)
    with ExitStack() as stack:
        for name in rows:
            draft = stack.enter_context(drafted(folder / f"{name}.parquet"))
            with pq.ParquetWriter(str(draft), trace.schema(name), compression="zstd") as writer:
                for group in trace.pieces(name, least_rows=_GROUP_ROWS):
                    writer.write_table(group)
                    rows[name] += group.num_rows
    return rows

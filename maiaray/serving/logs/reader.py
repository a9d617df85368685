"""From a file to requests in the order of their arrival."""

import os

import numpy as np
import pyarrow as pa

from maiaray.errors import InputError
from maiaray.serving.logs.delimited import read_delimited
from maiaray.serving.logs.names import Meaning
from maiaray.serving.logs.numbers import token_counts
from maiaray.serving.logs.objects import is_json, read_objects
from maiaray.serving.logs.parquet import read_parquet
from maiaray.serving.logs.prompts import read_prompts
from maiaray.serving.logs.sessions import numbered, places_in, read_family
from maiaray.serving.logs.source import PARQUET_MARK, as_utf8, read_bytes
from maiaray.serving.logs.table import Table, no_requests
from maiaray.serving.logs.times import LONGEST_YEARS, arrivals_ns, pauses_ns
from maiaray.serving.requests import LONGEST_NS, NONE, Requests


def read_log(path: str | os.PathLike[str], limit: int | None = None) -> Requests:
    """Read a request log, or its first `limit` arrivals. docs/request-logs.md has the formats.

    Raises `InputError`, with the line and the cause, for what is wrong or ambiguous.
    """
    if limit is not None and limit < 1:
        raise InputError(f"the limit must be at least 1 request, not {limit}.")
    table = _read_table(os.fspath(path))
    # Arrow keeps what its parsers have freed, which can be more than the result.
    pa.default_memory_pool().release_unused()
    outputs = table.columns[Meaning.OUTPUT]
    count = len(outputs.cells)
    if count == 0:
        raise no_requests(os.fspath(path))
    times_ns = arrivals_ns(table, count)
    prompts = read_prompts(table, count)
    output_tokens = token_counts(table, outputs)
    outputs.refuse(output_tokens == NONE, "has no value.")
    pause_ns = pauses_ns(table, count)
    family = read_family(table, times_ns, pause_ns)
    first = int(family.order[0])
    start_ns = family.arrival_ns[first]
    if time := table.columns.get(Meaning.TIME):
        time.refuse(
            times_ns - start_ns > LONGEST_NS,
            f"is more than {LONGEST_YEARS} years after the first request, on "
            f"{time.locate(first).rpartition(', ')[2]}.",
        )
    by_the_clock = time is not None and Meaning.PAUSE not in table.columns
    if by_the_clock:
        pause_ns = family.arrival_ns - family.arrival_ns[family.parent]
    order = family.order[:limit]
    parent = family.parent[order]
    return Requests(
        arrival_ns=family.arrival_ns[order] - start_ns,
        input_tokens=prompts.lengths[order],
        output_tokens=output_tokens[order],
        row=order.copy(),
        session=numbered(family.session[order]),
        parent=np.where(parent == NONE, NONE, places_in(order, count)[parent]),
        pause_ns=np.where(parent == NONE, 0, pause_ns[order]),
        prefixes=prompts.prefixes(order),
        prompts=prompts.contents(order),
        pauses_from_arrival=by_the_clock,
    )


def _read_table(path: str) -> Table:
    data = read_bytes(path)
    if data.startswith(PARQUET_MARK):
        return read_parquet(path, data)
    data = as_utf8(path, data)
    return read_objects(path, data) if is_json(data) else read_delimited(path, data)

"""The Arrow schemas of a run's folder. docs/traces.md explains each column."""

import pyarrow as pa

FORMAT_VERSION = 1

_TEXT = {"operation", "level", "queue", "opcode", "file", "buffer", "memory"}
_SMALL = {"chip", "launch", "occurrence", "unit", "row", "line", "target", "channel"}


def _schema(*names: str) -> pa.Schema:
    def kind(name: str) -> pa.DataType:
        if name == "written":
            return pa.bool_()
        return pa.string() if name in _TEXT else pa.int32() if name in _SMALL else pa.int64()

    return pa.schema(
        [(name, kind(name)) for name in ("chip", "launch", *names)],
        metadata={"maiaray.format": str(FORMAT_VERSION)},
    )


SCHEMAS = {
    "operations": _schema(
        *("operation", "occurrence", "start_ps", "end_ps", "instructions"),
        *("tensor_cycles", "vector_cycles", "hbm_read_bytes", "hbm_written_bytes"),
    ),
    "instructions": _schema(
        *("instruction", "level", "unit", "queue", "opcode", "operation", "occurrence"),
        *("issued_ps", "start_ps", "end_ps", "cycles", "size_bytes", "released_by"),
        *("row", "file", "line"),
    ),
    "operands": _schema(
        *("instruction", "buffer", "memory", "unit", "written"),
        *("offset_bytes", "span_bytes", "size_bytes"),
    ),
    "messages": _schema(
        *("target", "channel", "sequence", "instruction", "operation", "occurrence"),
        *("size_bytes", "packets", "start_ps", "addressed_ps", "delivered_ps", "end_ps"),
    ),
}

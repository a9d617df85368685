"""The messages of a Chakra execution trace, as far as a replay reads them.

Names and field numbers are those of schema/protobuf/et_def.proto in MLCommons' Chakra
(github.com/mlcommons/chakra). The protobuf library passes over the fields that are not here.
"""

from functools import cache
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

INVALID, METADATA, MEMORY_LOAD, MEMORY_STORE, COMPUTE, SEND, RECEIVE, COLLECTIVE = range(8)
OPERATIONS = (
    *("all-reduce", "reduce", "all-gather", "gather", "scatter", "broadcast", "all-to-all"),
    *("reduce-scatter", "reduce-scatter", "barrier"),
)
"""By `comm_type`. The second reduce-scatter is MPI's form with blocks of one size."""

_VALUES = (
    *("double", "float", "int32", "int64", "uint32", "uint64", "sint32", "sint64"),
    *("fixed32", "fixed64", "sfixed32", "sfixed64", "bool", "bytes", "bytes"),
)
"""An attribute's single values are fields 3, 5 and so on. Strings are read as bytes."""
_MESSAGES: dict[str, list[tuple[str, int, str]]] = {
    "Flags": [("values", 1, "repeated bool")],
    "Numbers": [("values", 1, "repeated int64")],
    "Attribute": [
        ("name", 1, "bytes"),
        *((f"value{place}", 3 + 2 * place, kind) for place, kind in enumerate(_VALUES)),
        *((f"list{number}", number, "Numbers") for number in (8, 10, 12, 14)),
        ("list28", 28, "Flags"),
    ],
    "Inputs": [("values", 1, "bytes")],
    "Node": [
        ("id", 1, "uint64"),
        ("name", 2, "bytes"),
        ("type", 3, "int32"),
        ("ctrl_deps", 4, "repeated uint64"),
        ("data_deps", 5, "repeated uint64"),
        ("duration_micros", 7, "uint64"),
        ("inputs", 8, "Inputs"),
        ("attr", 10, "repeated Attribute"),
    ],
}


@cache
def node_class() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="et.proto", package="et", syntax="proto3")
    known = descriptor_pb2.FieldDescriptorProto
    for message, fields in _MESSAGES.items():
        own = file.message_type.add(name=message)
        for name, number, kind in fields:
            *repeated, kind = kind.split()  # noqa: PLW2901
            label = known.LABEL_REPEATED if repeated else known.LABEL_OPTIONAL
            field = own.field.add(name=name, number=number, label=label)
            if kind in _MESSAGES:
                field.type, field.type_name = known.TYPE_MESSAGE, f".et.{kind}"
            else:
                field.type = getattr(known, f"TYPE_{kind.upper()}")
            if message == "Attribute" and number > 1:
                field.oneof_index = 0
        if message == "Attribute":
            own.oneof_decl.add(name="value")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("et.Node"))

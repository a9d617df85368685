"""Finds a Chakra trace's files, one for each rank, and takes their messages apart."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from maiaray.errors import InputError
from maiaray.inputs.text import read_unpacked
from maiaray.replays.chakra_schema import COLLECTIVE, METADATA, RECEIVE, SEND, node_class
from maiaray.replays.workload import MOST_NODES, MOST_RANKS

_MOST_FILE_BYTES = 1 << 30
_MOST_NODE_BYTES = 1 << 24
_MOST_DEPENDENCIES = 50_000_000
_NAME = re.compile(r"(.*?)(?:([._-]?)([0-9]{1,9}))?\.et(?:\.gz)?", re.IGNORECASE | re.DOTALL)
_READ = {
    name.encode(): name
    for name in (
        *("is_cpu_op", "num_ops", "tensor_size", "pg_name", "involved_dim", "rf_id"),
        *("comm_type", "comm_size", "comm_src", "comm_dst", "comm_tag"),
        *("comm_group", "group_size", "ranks", "stream"),
    )
}
_WITH_INPUTS = (METADATA, SEND, RECEIVE, COLLECTIVE)
_ID_FIRST = b"\x08"
"""How a node begins, and the metadata that comes before the nodes never does."""


class RawNode(NamedTuple):
    """A node as its file has it."""

    id: int
    name: str
    type: int
    data_deps: tuple[int, ...]
    ctrl_deps: tuple[int, ...]
    duration_micros: int
    attributes: dict[str, Any]
    inputs: str
    """Kept only for a node that lists groups or communicates."""


def find_ranks(path: Path) -> list[Path] | None:
    """From one of the files, their folder, or their common beginning. None if it is no trace."""
    own, is_folder = _NAME.fullmatch(path.name), path.is_dir()
    if path.exists() and not (own or is_folder):
        return None
    folder, prefix = (path, None) if is_folder else (path.parent, own[1] if own else path.name)
    if own and not is_folder and (own[3] is None or not path.exists()):
        return [path]
    traces: dict[str, dict[int, Path]] = {}
    for file in sorted(folder.iterdir()) if folder.is_dir() else ():
        match = _NAME.fullmatch(file.name)
        if match and not file.name.startswith("._") and prefix in (None, match[1]):
            rank = int(match[3] or 0)
            if (other := traces.setdefault(match[1], {}).setdefault(rank, file)) != file:
                raise InputError(f"Both {other} and {file} are rank {rank}. Keep one.")
    if not traces and is_folder:
        raise InputError(f"{path}: is a folder, and has no Chakra files such as name.0.et.")
    if len(traces) > 1:
        raise InputError(f"{path} has the traces {', '.join(traces)}. Give a file of one of them.")
    for files in traces.values():
        if (missing := min(set(range(len(files) + 1)) - files.keys())) < max(files):
            raise InputError(
                f"{path}: rank {missing} is missing. There is {files[max(files)].name}, but no "
                f"{sibling(files[max(files)], missing)}."
            )
        if len(files) > MOST_RANKS:
            raise InputError(f"{path}: has more than {MOST_RANKS:,} ranks.")
        return [files[rank] for rank in range(len(files))]
    return None


def sibling(file: Path, rank: int) -> str:
    """The name that another rank's file would have."""
    match = _NAME.fullmatch(file.name)
    assert match is not None
    if match[3] is None:
        return f"{match[1]}.{rank}.et"
    return f"{file.name[: match.start(3)]}{rank}{file.name[match.end(3) :]}"


def read_nodes(file: Path, before: int, dependencies: int) -> list[RawNode]:
    """`before` and `dependencies` are how many nodes and dependencies the earlier ranks had."""
    data = read_unpacked(file, _MOST_FILE_BYTES)
    if not data or re.match(rb'(\xef\xbb\xbf)?\s*[{[]\s*["{]|version https://git-lfs', data):
        raise InputError(
            f"{file}: is {'text' if data else 'empty'}, and not a Chakra trace in protobuf. "
            "chakra_converter makes one from PyTorch's JSON."
        )
    spans: list[tuple[int, int]] = []
    for span in _spans(file, data):
        spans.append(span)
        if before + len(spans) > MOST_NODES + 1:
            raise InputError(f"{file}: the trace has more than {MOST_NODES:,} nodes in all.")
    message, nodes = node_class()(), []
    for start, end in spans[not data.startswith(_ID_FIRST, spans[0][0]) :]:
        try:
            message.ParseFromString(data[start:end])
        except DecodeError:
            raise InputError(f"{file}, byte {start:,}: is damaged, or no Chakra node.") from None
        dependencies += max(len(message.data_deps), len(message.ctrl_deps))
        if dependencies > _MOST_DEPENDENCIES:
            raise InputError(
                f"{file}: the trace has more than {_MOST_DEPENDENCIES:,} dependencies."
            )
        nodes.append(_written(message))
    return nodes


def _spans(file: Path, data: bytes) -> Iterator[tuple[int, int]]:
    """Each message follows its length, which has seven bits in a byte."""
    at = 0
    while at < len(data):
        first, length = at, 0
        for shift, byte in enumerate(data[at : at + 5]):
            length |= (byte & 0x7F) << 7 * shift
            at += 1
            if byte < 0x80:
                break
        if byte >= 0x80 or at + length > len(data):
            raise InputError(f"{file}, byte {first:,}: is cut short, or no Chakra trace.")
        if length > _MOST_NODE_BYTES:
            raise InputError(
                f"{file}, byte {first:,}: a node is larger than the limit of "
                f"{_MOST_NODE_BYTES:,} bytes."
            )
        yield at, at + length
        at += length


def _written(message: Any) -> RawNode:
    attributes = {}
    for each in message.attr:
        if (name := _READ.get(each.name)) and (which := each.WhichOneof("value")):
            value = getattr(each, which)
            attributes[name] = list(value.values) if which.startswith("list") else value
    keeps_inputs = message.type in _WITH_INPUTS or b"process_group:init" in message.name
    return RawNode(
        message.id,
        message.name.decode(errors="replace"),
        message.type,
        tuple(message.data_deps),
        tuple(message.ctrl_deps),
        message.duration_micros,
        attributes,
        message.inputs.values.decode(errors="replace") if keeps_inputs else "",
    )

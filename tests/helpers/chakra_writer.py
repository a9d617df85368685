"""Writes Chakra traces byte by byte from the published field numbers, without the reader's schema.

`python -m tests.chakra_kit` writes workloads/replays/training again.
"""

import struct
from pathlib import Path

from tests.helpers.paths import ROOT

INVALID, METADATA, LOAD, STORE, COMPUTE, SEND, RECEIVE, COLLECTIVE = range(8)
OPERATIONS = {
    "all-reduce": 0,
    "reduce": 1,
    "all-gather": 2,
    "gather": 3,
    "scatter": 4,
    "broadcast": 5,
    "all-to-all": 6,
    "reduce-scatter": 7,
    "barrier": 9,
}


def varint(number: int) -> bytes:
    number %= 1 << 64
    return bytes([number & 0x7F | 0x80]) + varint(number >> 7) if number > 0x7F else bytes([number])


def field(number: int, value: int | float | str | bytes) -> bytes:
    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    if isinstance(value, float):
        return varint(number << 3 | 1) + struct.pack("<d", value)
    data = value.encode() if isinstance(value, str) else value
    return varint(number << 3 | 2) + varint(len(data)) + data


def attribute(name: str, value) -> bytes:
    """Bytes are a value that is already written as a field."""
    if isinstance(value, list):
        value = field(28, field(1, bytes(value)))
    elif not isinstance(value, bytes):
        value = field({bool: 27, int: 9, float: 3, str: 29}[type(value)], value)
    return field(1, name) + value


def node(number, kind, name="", after=(), control=(), micros=0, inputs="", **attributes) -> bytes:
    parts = [(1, number), (2, name), (3, kind), (4, b"".join(map(varint, control)))]
    parts += [(5, b"".join(map(varint, after))), (7, micros), (8, inputs and field(1, inputs))]
    parts += [(10, attribute(*each)) for each in attributes.items()]
    return b"".join(field(*each) for each in parts if each[1])


def collective(number, operation, size_bytes, after=(), name="", **more) -> bytes:
    code = OPERATIONS[operation]
    return node(
        number, COLLECTIVE, name or operation, after, comm_type=code, comm_size=size_bytes, **more
    )


def send(number, target, size_bytes, after=(), name="send", **more) -> bytes:
    return node(number, SEND, name, after, comm_dst=target, comm_size=size_bytes, **more)


def receive(number, source, size_bytes, after=(), name="receive", **more) -> bytes:
    return node(number, RECEIVE, name, after, comm_src=source, comm_size=size_bytes, **more)


def write_trace(folder: Path, ranks: list[list[bytes]], name: str = "trace") -> Path:
    folder.mkdir(exist_ok=True)
    for rank, nodes in enumerate(ranks):
        messages = [field(1, "0.0.4"), *nodes]
        data = b"".join(varint(len(each)) + each for each in messages)
        (folder / f"{name}.{rank}.et").write_bytes(data)
    return folder / f"{name}.0.et"


def training_step(rank: int) -> list[bytes]:
    """Two stages of two copies each, and two micro-batches."""
    stage, other, size_bytes = rank // 2, rank ^ 2, 16 << 20
    work = {"num_ops": 200 * 10**9, "tensor_size": 300 * 10**6}
    nodes = [node(1, COMPUTE, "load batch", micros=20, is_cpu_op=True)]
    for batch in range(2):
        arrives, forward, leaves, backward = range(10 * batch + 10, 10 * batch + 14)
        names = ("gradients", "activations")[:: 1 if stage == 0 else -1]
        nodes += [
            receive(arrives, other, size_bytes, name=f"receive {names[0]}", comm_tag=batch),
            node(forward, COMPUTE, "forward", [arrives if stage else 1], **work),
            send(
                leaves,
                other,
                size_bytes,
                [backward if stage else forward],
                f"send {names[1]}",
                comm_tag=batch,
            ),
            node(
                backward,
                COMPUTE,
                "backward",
                [forward if stage else arrives],
                **{name: 2 * each for name, each in work.items()},
            ),
        ]
    return [
        *nodes,
        collective(30, "all-reduce", 64 << 20, [13, 23], "sum gradients", pg_name=f"stage {stage}"),
        node(31, COMPUTE, "optimiser", [30], micros=50),
    ]


if __name__ == "__main__":
    folder = ROOT / "workloads" / "replays" / "training"
    write_trace(folder, list(map(training_step, range(4))), "step")

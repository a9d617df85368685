"""Batches as docs/internals/wire.md describes them, read without the product's own code."""

import msgpack
import numpy as np

RECORD = np.dtype(
    [
        *((name, "<i8") for name in ("cable", "order", "arrival_ps", "tail_ps", "message")),
        *((name, "<i8") for name in ("first", "size_bytes", "sent_ps", "landed_ps", "received")),
        *((name, "<i4") for name in ("source", "target", "sender", "receiver")),
        *((name, "<i4") for name in ("count", "entropy", "echo")),
        *((name, "u1") for name in ("kind", "priority", "flags", "unused")),
    ]
)
PARTS = ("version", "kind", "sender", "round", "bounds", "records", "payloads")


def unpacked(batch):
    return dict(zip(PARTS, msgpack.unpackb(batch), strict=True))


def replaced(batch, **parts):
    return msgpack.packb(list((unpacked(batch) | parts).values()))

"""How actors exchange a batch with their peers, once per round, without the driver."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

import zmq

from maiaray.errors import HostError
from maiaray.runtime.scratch import scratch_folder

HUB, MOST_IN_A_MESH = 0, 8
"""A mesh takes one hop, but its batches grow as the square of the actors."""

# The longest that closing waits for a live peer to take the last batch.
_LINGER_MS = 60_000
_RECONNECT_MS = 5


class Channel(Protocol):
    """One actor's end of the connections to all of its peers."""

    def exchange(self, outgoing: Mapping[int, bytes]) -> dict[int, bytes]:
        """Send one batch to every peer, and return this round's batch from each, by peer index.

        It waits for as long as a peer takes. Noticing a dead peer is the driver's job.
        """

    def close(self) -> None:
        """Deliver what has been sent, and release the connections."""


def peers_of(index: int, count: int) -> list[int]:
    """All others; or among many, only the hub, whose peers are all."""
    others = [peer for peer in range(count) if peer != index]
    return others if count <= MOST_IN_A_MESH or index == HUB else [HUB]


def channel_folder() -> AbstractContextManager[Path]:
    """The driver's folder for one group's sockets. Its permissions keep other users out."""
    return scratch_folder()


class ZmqChannel:
    """A channel between `count` processes on one machine, which may be created in any order.

    Each pair has a connection of its own, so the batch of a peer that is a round ahead simply waits
    there; no more than two ever do. ZeroMQ's thread moves the bytes in the background, so two
    peers that send each other large batches do not block each other.
    """

    def __init__(self, index: int, count: int, folder: Path | str) -> None:
        if not 0 <= index < count:
            raise ValueError(f"index {index} is not one of {count} actors")
        self._context = zmq.Context()
        self._sockets: dict[int, zmq.Socket[bytes]] = {}
        self._mid_round = False
        try:
            for peer in peers_of(index, count):
                self._sockets[peer] = self._open(index, peer, folder)
        except zmq.ZMQError as error:
            self._context.destroy(linger=0)
            raise HostError(
                f"Actor {index} cannot open its sockets in {folder}: {error}"
            ) from error

    def _open(self, index: int, peer: int, folder: Path | str) -> zmq.Socket[bytes]:
        socket = self._context.socket(zmq.DEALER)
        socket.setsockopt(zmq.RECONNECT_IVL, _RECONNECT_MS)
        if index < peer:
            socket.bind(f"ipc://{folder}/{index}-{peer}")
        else:
            socket.connect(f"ipc://{folder}/{peer}-{index}")
        return socket

    def exchange(self, outgoing: Mapping[int, bytes]) -> dict[int, bytes]:
        if outgoing.keys() != self._sockets.keys():
            raise ValueError(
                f"a round needs a batch for each of {list(self._sockets)}, not {sorted(outgoing)}"
            )
        self._mid_round = True
        for peer, socket in self._sockets.items():
            batch = outgoing[peer]
            socket.send(batch, 0, copy=len(batch) < zmq.COPY_THRESHOLD)
        incoming = {peer: socket.recv() for peer, socket in self._sockets.items()}
        self._mid_round = False
        return incoming

    def close(self) -> None:
        # After a broken round, a peer may never take its batch.
        self._context.destroy(linger=0 if self._mid_round else _LINGER_MS)

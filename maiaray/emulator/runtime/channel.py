"""How actors exchange a batch with their peers, once per round, without the driver."""

import hmac
from collections.abc import Callable, Mapping
from pathlib import Path
from socket import create_connection
from typing import Any, NamedTuple, Self

import zmq

from maiaray.errors import HostError

HUB, MOST_IN_A_MESH = 0, 8
"""A mesh takes one hop, but its batches grow as the square of the actors."""

# The longest that closing waits for a live peer to take the last batch.
_LINGER_MS = 60_000
_RECONNECT_MS = 5
_LOOK_UP_MS = 200
_REACH_S = 10


def peers_of(index: int, count: int) -> list[int]:
    """All others; or among many, only the hub, whose peers are all."""
    others = [peer for peer in range(count) if peer != index]
    return others if count <= MOST_IN_A_MESH or index == HUB else [HUB]


class RunKey(NamedTuple):
    """A CurveZMQ key pair that all actors of one run hold, and nobody else."""

    public: bytes
    secret: bytes

    @classmethod
    def new(cls) -> Self:
        return cls(*zmq.curve_keypair())

    def callback(self, _domain: str, key: bytes) -> bool:
        """ZeroMQ asks this about each peer that has proved its key."""
        return hmac.compare_digest(key, self.public)


class Wire(NamedTuple):
    """TCP at this machine's address."""

    host: str
    key: RunKey


class ZmqChannel:
    """One end of a channel between `count` processes: through a folder's sockets, or by wire.

    Each pair has a connection of its own, so the batch of a peer that is a round ahead simply waits
    there; no more than two ever do. ZeroMQ's thread moves the bytes in the background, so two
    peers that send each other large batches do not block each other.

    Of a pair, the lower index listens. In a folder, the ends may be created in any order. By wire,
    each must then `join` the `endpoints` that its lower peers have for it.
    """

    def __init__(self, index: int, count: int, route: Path | str | Wire) -> None:
        if not 0 <= index < count:
            raise ValueError(f"index {index} is not one of {count} actors")
        self._context = zmq.Context()
        self._sockets: dict[int, zmq.Socket[bytes]] = {}
        self._guard: Any = None
        self._mid_round = False
        self.abandoned = False
        """Another thread may set this, to end a wait."""
        self.endpoints: dict[int, str] = {}
        try:
            for peer in peers_of(index, count):
                self._sockets[peer] = socket = self._context.socket(zmq.DEALER)
                socket.reconnect_ivl = _RECONNECT_MS
                socket.rcvtimeo = socket.sndtimeo = _LOOK_UP_MS
                if isinstance(route, Wire):
                    self._secure(socket, route, peer, listens=index < peer)
                elif index < peer:
                    socket.bind(f"ipc://{route}/{index}-{peer}")
                else:
                    socket.connect(f"ipc://{route}/{peer}-{index}")
        except zmq.ZMQError as error:
            self.abandoned = True
            self.close()
            place = f"at {route.host}" if isinstance(route, Wire) else f"in {route}"
            raise HostError(f"Actor {index} cannot open its sockets {place}: {error}") from error

    def _secure(self, socket: zmq.Socket[bytes], wire: Wire, peer: int, listens: bool) -> None:
        socket.curve_publickey, socket.curve_secretkey = wire.key
        socket.ipv6 = ":" in wire.host
        if not listens:
            socket.curve_serverkey = wire.key.public
            return
        if self._guard is None:
            from zmq.auth.thread import ThreadAuthenticator

            self._guard = ThreadAuthenticator(self._context)
            self._guard.start()
            self._guard.configure_curve_callback(credentials_provider=wire.key)
        socket.curve_server = True
        socket.bind(f"tcp://[{wire.host}]:*" if socket.ipv6 else f"tcp://{wire.host}:*")
        self.endpoints[peer] = socket.getsockopt_string(zmq.LAST_ENDPOINT)

    def join(self, endpoints: Mapping[int, str]) -> None:
        """Fails if a peer cannot be reached, for which a round would wait for ever."""
        for peer, endpoint in endpoints.items():
            host, _, port = endpoint.removeprefix("tcp://").rpartition(":")
            try:
                create_connection((host.strip("[]"), int(port)), _REACH_S).close()
            except OSError as error:
                raise HostError(
                    f"An actor cannot reach its peer at {host}:{port}: {error}. The machines "
                    "must be open to each other on all ephemeral TCP ports."
                ) from None
            self._sockets[peer].connect(endpoint)

    def exchange(self, outgoing: Mapping[int, bytes]) -> dict[int, bytes]:
        """Send one batch to every peer, and return this round's batch from each, by peer index.

        It waits for as long as a peer takes. Noticing a dead peer is the driver's job.
        """
        if outgoing.keys() != self._sockets.keys():
            raise ValueError(
                f"a round needs a batch for each of {list(self._sockets)}, not {sorted(outgoing)}"
            )
        self._mid_round = True
        for peer, socket in self._sockets.items():
            batch = outgoing[peer]
            self._patiently(socket.send, batch, 0, len(batch) < zmq.COPY_THRESHOLD)
        incoming = {peer: self._patiently(socket.recv) for peer, socket in self._sockets.items()}
        self._mid_round = False
        return incoming

    def _patiently(self, call: Callable[..., Any], *arguments: object) -> Any:
        while not self.abandoned:
            try:
                return call(*arguments)
            except zmq.Again:
                continue
        raise HostError("The run was abandoned.")

    def close(self) -> None:
        """Deliver what has been sent, and release the connections."""
        if self._guard is not None:
            self._guard.stop()
        # After a broken round, a peer may never take its batch.
        self._context.destroy(linger=0 if self._mid_round or self.abandoned else _LINGER_MS)

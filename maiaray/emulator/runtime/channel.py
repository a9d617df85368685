"""How actors send each other batches, without the driver."""

import hmac
from collections.abc import Callable, Mapping
from pathlib import Path
from socket import create_connection
from typing import Any, NamedTuple, Self

import zmq

from maiaray.errors import HostError

# The longest that closing waits for a live peer to take the last batch.
_LINGER_MS = 60_000
_RECONNECT_MS = 5
_LOOK_UP_MS = 200
_REACH_S = 10
_OWN_SOCKETS = 16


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

    It listens on one socket, and connects to a peer when it first sends it something. ZeroMQ's
    thread moves the bytes in the background, so two peers that send each other large batches do not
    block each other.

    In a folder, the ends may be created in any order. By wire, each must first `join` the
    `endpoint` of the others.
    """

    def __init__(self, index: int, count: int, route: Path | str | Wire) -> None:
        if not 0 <= index < count:
            raise ValueError(f"index {index} is not one of {count} actors")
        self._index, self._route = index, route
        self._context = zmq.Context()
        self._context.set(zmq.MAX_SOCKETS, count + _OWN_SOCKETS)
        self._outlets: dict[int, zmq.Socket[bytes]] = {}
        self._endpoints: Mapping[int, str] = {}
        self._guard: Any = None
        self.abandoned = False
        """Another thread may set this, to end a wait. What is unsent is then dropped."""
        self.endpoint = ""
        try:
            self._inlet = self._socket(zmq.PULL)
            if isinstance(route, Wire):
                self._listen(route)
            else:
                self._inlet.bind(f"ipc://{route}/{index}")
        except zmq.ZMQError as error:
            self.close()
            raise self._cannot_open(error) from error

    def join(self, endpoints: Mapping[int, str]) -> None:
        """Fails if a peer's machine cannot be reached, for which a round would wait for ever.

        That is tried now, since later a peer that has died would look the same.
        """
        self._endpoints = endpoints
        places = (each.removeprefix("tcp://").rpartition(":") for each in endpoints.values())
        for host, port in {host: port for host, _, port in places}.items():
            try:
                create_connection((host.strip("[]"), int(port)), _REACH_S).close()
            except OSError as error:
                raise HostError(
                    f"An actor cannot reach its peer at {host}:{port}: {error}. The machines "
                    "must be open to each other on all ephemeral TCP ports."
                ) from None

    def send(self, peer: int, batch: bytes) -> None:
        """One peer's batches arrive in order."""
        if peer not in self._outlets:
            self._connect(peer)
        self._patiently(self._outlets[peer].send, batch, 0, len(batch) < zmq.COPY_THRESHOLD)

    def receive(self) -> bytes:
        """The next batch from any peer, however long it takes. The driver notices dead peers."""
        batch: bytes = self._patiently(self._inlet.recv)
        return batch

    def _socket(self, kind: int) -> zmq.Socket[bytes]:
        socket: zmq.Socket[bytes] = self._context.socket(kind)
        socket.reconnect_ivl = _RECONNECT_MS
        socket.rcvtimeo = socket.sndtimeo = _LOOK_UP_MS
        if isinstance(self._route, Wire):
            socket.curve_publickey, socket.curve_secretkey = self._route.key
        return socket

    def _listen(self, wire: Wire) -> None:
        from zmq.auth.thread import ThreadAuthenticator

        self._guard = ThreadAuthenticator(self._context)
        self._guard.start()
        self._guard.configure_curve_callback(credentials_provider=wire.key)
        inlet = self._inlet
        inlet.curve_server, inlet.ipv6 = True, ":" in wire.host
        inlet.bind(f"tcp://[{wire.host}]:*" if inlet.ipv6 else f"tcp://{wire.host}:*")
        self.endpoint = inlet.getsockopt_string(zmq.LAST_ENDPOINT)

    def _connect(self, peer: int) -> None:
        try:
            outlet = self._outlets[peer] = self._socket(zmq.PUSH)
            if isinstance(self._route, Wire):
                outlet.curve_serverkey = self._route.key.public
                outlet.ipv6 = "[" in self._endpoints[peer]
                outlet.connect(self._endpoints[peer])
            else:
                outlet.connect(f"ipc://{self._route}/{peer}")
        except zmq.ZMQError as error:
            raise self._cannot_open(error) from error

    def _cannot_open(self, error: zmq.ZMQError) -> HostError:
        place = f"at {self._route.host}" if isinstance(self._route, Wire) else f"in {self._route}"
        return HostError(f"Actor {self._index} cannot open its sockets {place}: {error}")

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
        self._context.destroy(linger=0 if self.abandoned else _LINGER_MS)

"""Batches between peers. Threads stand in for actors: each has its own ZeroMQ context."""

import stat
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing
from pathlib import Path

import psutil
import pytest
import zmq
from zmq.utils.monitor import recv_monitor_message

from maiaray.emulator.runtime.channel import RunKey, Wire, ZmqChannel
from maiaray.emulator.runtime.ray.scratch import scratch_folder
from maiaray.errors import HostError

HANG_S = 120


def start(function: Callable[..., object], *args: object) -> Future[object]:
    """Run in a daemon thread, so that a deadlock fails the test instead of hanging it."""
    future: Future[object] = Future()

    def run() -> None:
        try:
            future.set_result(function(*args))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def batch(source: int, target: int, turn: int, repeats: int) -> bytes:
    return f"{source}>{target}@{turn:04}".encode() * repeats


def converse(channel: ZmqChannel, index: int, count: int, sizes: list[int]) -> None:
    peers = [peer for peer in range(count) if peer != index]
    got: dict[int, list[bytes]] = {peer: [] for peer in peers}
    with closing(channel):
        for turn, size in enumerate(sizes):
            for peer in peers:
                channel.send(peer, batch(index, peer, turn, size))
            for _ in peers:
                incoming = channel.receive()
                got[int(incoming[:1])].append(incoming)
    for peer in peers:
        intact = got[peer] == [batch(peer, index, turn, size) for turn, size in enumerate(sizes)]
        assert intact, f"from actor {peer} to {index}"


@pytest.mark.parametrize("order", [(0,), (0, 1, 2, 3), (3, 2, 1, 0), (1, 2, 0)])
def test_each_batch_reaches_its_peer_in_order(order: tuple[int, ...]) -> None:
    count, sizes = len(order), [1, 2, 3, 20_000] * 50
    with scratch_folder() as folder:
        actors = [
            start(converse, ZmqChannel(index, count, folder), index, count, sizes)
            for index in order
        ]
        for actor in actors:
            actor.result(HANG_S)


def test_large_batches_cross_without_deadlock() -> None:
    with scratch_folder() as folder:
        actors = [
            start(converse, ZmqChannel(index, 2, folder), index, 2, [2**24, 1]) for index in (0, 1)
        ]
        for actor in actors:
            actor.result(HANG_S)


@pytest.mark.parametrize("sender", [0, 1])
def test_closing_at_once_still_delivers_the_last_batch(sender: int) -> None:
    large = bytes(2**26)

    def last_round(index: int, payload: bytes) -> int:
        with closing(ZmqChannel(index, 2, folder)) as channel:
            channel.send(1 - index, payload)
            return len(channel.receive())

    with scratch_folder() as folder:
        receiving = start(last_round, 1 - sender, b"")
        sending = start(last_round, sender, large)
        assert (sending.result(HANG_S), receiving.result(HANG_S)) == (0, len(large))


def test_an_actor_connects_only_to_those_that_it_sends_to() -> None:
    before = psutil.Process().num_fds()
    with (
        scratch_folder() as folder,
        closing(ZmqChannel(0, 500, folder)) as first,
        closing(ZmqChannel(499, 500, folder)) as last,
    ):
        first.send(499, b"far")
        assert last.receive() == b"far"
        assert psutil.Process().num_fds() - before < 30


def test_a_missing_folder_is_a_host_error() -> None:
    with scratch_folder() as folder, pytest.raises(HostError, match="cannot open its sockets"):
        ZmqChannel(0, 2, folder / "missing")


def test_the_folder_is_private_short_and_removed(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    deep = tmp_path / ("x" * 120)
    deep.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(deep))
    with scratch_folder() as folder:
        ZmqChannel(0, 2, folder).close()
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert not folder.exists()


def test_by_wire_only_a_peer_with_the_runs_key_is_heard() -> None:
    wire = Wire("127.0.0.1", RunKey.new())
    with closing(ZmqChannel(0, 2, wire)) as first, zmq.Context() as context:
        # One has no key; the other even knows the run's public key.
        strangers = [context.socket(zmq.PUSH) for _ in range(2)]
        strangers[1].curve_publickey, strangers[1].curve_secretkey = RunKey.new()
        strangers[1].curve_serverkey = wire.key.public
        outcomes = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
        for stranger in strangers:
            stranger.linger = 0
            with stranger, stranger.get_monitor_socket(outcomes) as monitor:
                stranger.connect(first.endpoint)
                stranger.send(b"forged")
                assert monitor.poll(HANG_S * 1000)
                assert recv_monitor_message(monitor)["event"] == zmq.EVENT_DISCONNECTED
                stranger.disable_monitor()
        with closing(ZmqChannel(1, 2, wire)) as second:
            second.join({0: first.endpoint})
            second.send(0, b"true")
            assert start(first.receive).result(HANG_S) == b"true"


def test_a_peer_that_cannot_be_reached_is_named() -> None:
    wire = Wire("127.0.0.1", RunKey.new())
    with closing(ZmqChannel(0, 2, wire)) as gone:
        endpoint = gone.endpoint
    with closing(ZmqChannel(1, 2, wire)) as channel, pytest.raises(HostError, match="cannot reach"):
        channel.join({0: endpoint})

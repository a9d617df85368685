"""Messages and collectives, against arithmetic and NumPy."""

import math
import re

import numpy as np
import pytest
from harness import SMALL_CHIP, fatal_finding, on_threads, read_rows, run_clean

import maiaray
from maiaray.collectives.direct import all_gather, all_reduce
from maiaray.kernels.workspace import Workspace
from maiaray.lang import Kernel, bf16, fp32, int32

SYSTEM = maiaray.load_system("maia200", SMALL_CHIP)

# maia200's figures, written out so that the expected times share nothing with the emulator.
LINK_BYTES_PER_PS = 0.05
HBM_STACKS, STACK_BYTES_PER_PS = 6, 7 * 0.88 / 6
PAYLOAD, HEADER = 4096, 110
STARTUP_PS, FLIGHT_PS = 50_000, 2 * 250_000 + 100_000
HBM_LATENCY_PS = 250_000 + 128 / 2e-3


def one_message(sent, received=None, *, source=0, target=1, system=SYSTEM, channels=(0, 0)):
    """Lengths count 4-byte elements."""
    kernel = Kernel(system, chips=4)
    received = sent if received is None else received
    outgoing = kernel.input("outgoing", np.arange(sent + 1), int32)
    incoming = kernel.output("incoming", received + 1, int32)
    with kernel.when(kernel.rank == target):
        kernel.device.network[channels[1]].receive(incoming[:received], source)
    with kernel.when(kernel.rank == source):
        kernel.device.network[channels[0]].send(outgoing[:sent], target)
    return kernel


def message_row(kernel):
    (row,) = read_rows(run_clean(kernel, values=False, checks=False).run_dir, "messages")
    return row


def streaming_ps(kernel):
    row = message_row(kernel)
    return row["delivered_ps"] - row["addressed_ps"] - HBM_LATENCY_PS - FLIGHT_PS


@pytest.mark.parametrize("size", [4, PAYLOAD])
def test_a_one_packet_message_takes_an_address_the_data_and_an_acknowledgement(size):
    row = message_row(one_message(size // 4))
    control_ps = HEADER / LINK_BYTES_PER_PS + FLIGHT_PS
    memory_ps = math.ceil(size / HBM_STACKS) / STACK_BYTES_PER_PS + HBM_LATENCY_PS
    data_ps = (HEADER + size) / LINK_BYTES_PER_PS + FLIGHT_PS
    steps = [STARTUP_PS + control_ps, memory_ps + data_ps, memory_ps + control_ps]
    times = [row[name] for name in ("start_ps", "addressed_ps", "delivered_ps", "end_ps")]
    assert np.diff(times).tolist() == pytest.approx(steps, abs=3)


@pytest.mark.parametrize(
    ("source", "target", "links"), [(0, 1, 7), (0, 2, 6), (0, 3, 7), (3, 1, 6), (2, 1, 7)]
)
def test_a_long_message_streams_over_all_links_to_its_peer(source, target, links):
    packets = 420
    kernel = one_message(packets * PAYLOAD // 4, source=source, target=target)
    expected = packets / links * (HEADER + PAYLOAD) / LINK_BYTES_PER_PS
    assert streaming_ps(kernel) == pytest.approx(expected, rel=0.002)


def test_links_of_half_the_speed_take_twice_as_long():
    slow = maiaray.load_system(SYSTEM, ["fabric.link_bandwidth=200Gb/s"])
    times = [streaming_ps(one_message(420 * 1024, system=each)) for each in (SYSTEM, slow)]
    assert times[1] / times[0] == pytest.approx(2, rel=0.002)


@pytest.mark.parametrize("length", [1, 1023, 1024, 1025, 7 * 1024 + 1])
def test_a_message_is_cut_into_packets_and_put_together_again(length):
    result = run_clean(one_message(length), checks=False)
    (row,) = read_rows(result.run_dir, "messages")
    assert (row["size_bytes"], row["packets"]) == (4 * length, math.ceil(4 * length / PAYLOAD))
    assert result.network_bytes == 4 * length
    assert result.outputs["incoming"][1].tolist() == [*range(length), 0]
    assert not result.outputs["incoming"][[0, 2, 3]].any()


def test_a_send_to_self_crosses_no_link():
    result = run_clean(one_message(3000, source=2, target=2), checks=False)
    assert result.outputs["incoming"][2, :-1].tolist() == list(range(3000))
    assert result.network_bytes == 0


STALLED = [(0, 0, 0, 0), (0, 1, 2, 3)]


@pytest.mark.parametrize("owners", STALLED)
def test_a_send_that_nobody_receives(owners):
    kernel = Kernel(SYSTEM, chips=4)
    with kernel.when(kernel.rank == 3):
        kernel.device.network[2].send(kernel.device.buffer(8, fp32), 1)
    expected = r"chip 3, send 2 +waits for chip 1 to start the matching receive .*test_network"
    with on_threads(owners):
        assert re.search(expected, fatal_finding(kernel).message)


@pytest.mark.parametrize("owners", STALLED)
def test_channels_that_differ(owners):
    expected = (
        r"(?s)channel 1 has no matching receive.*chip 0, send 1 +waits for chip 1.*"
        "chip 1, receive 2 +waits for chip 0 to start the matching send"
    )
    with on_threads(owners):
        assert re.search(expected, fatal_finding(one_message(10, channels=(1, 2))).message)


@pytest.mark.parametrize("owners", [(0, 0, 0, 0), (0, 1, 2, 3)], ids=["together", "apart"])
class TestBadMessages:
    def test_sizes_that_differ(self, owners):
        expected = (
            r"test_network.py:\d+: chip 0 sends 40 B to chip 1 on channel 0, "
            "but the receive there is for 44 B"
        )
        with on_threads(owners):
            assert re.search(expected, fatal_finding(one_message(10, 11)).message)

    def test_chips_without_a_link(self, owners):
        ring = "tray.links=[[0,7,0,7],[7,0,7,0],[0,7,0,7],[7,0,7,0]]"
        kernel = one_message(10, target=2, system=maiaray.load_system(SYSTEM, [ring]))
        with on_threads(owners):
            assert re.search("no direct link joins chip", fatal_finding(kernel).message)


@pytest.mark.parametrize("chips", [1, 2, 3, 4])
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((1,), fp32), ((3, 577), bf16), ((131_077,), fp32)],
    ids=["one element", "small", "large"],
)
def test_all_reduce_gives_every_chip_the_sum(chips, shape, dtype):
    parts = np.random.default_rng(chips).normal(size=(chips, *shape)).astype(np.float32)
    parts = dtype.decode(dtype.encode(parts))
    kernel = Kernel(SYSTEM, chips=chips)
    source = kernel.input("parts", parts, dtype, per_chip=True)
    all_reduce(Workspace(kernel), source, kernel.output("total", shape, dtype))
    result = run_clean(kernel)
    # Added in FP32, in the chips' order, and rounded once.
    expected = dtype.decode(dtype.encode(sum(parts[1:], parts[0])))
    for total in result.outputs["total"].reshape(chips, *shape):
        np.testing.assert_array_equal(total, expected)
    # A large one is scattered, added and gathered, so that less is sent.
    size = math.prod(shape) * dtype.group_bytes
    copies = min(2, chips) if size > 512 * 1024 else chips
    assert result.network_bytes == copies * (chips - 1) * size


@pytest.mark.parametrize("chips", [1, 2, 3, 4])
def test_all_gather_gives_every_chip_all_parts_in_order(chips):
    parts = np.random.default_rng(chips).integers(-(2**31), 2**31, (chips, 3, 700), np.int32)
    kernel = Kernel(SYSTEM, chips=chips)
    source = kernel.input("parts", parts, int32, per_chip=True)
    all_gather(kernel, source, kernel.output("all", parts.shape, int32))
    result = run_clean(kernel)
    for gathered in result.outputs["all"].reshape(chips, *parts.shape):
        np.testing.assert_array_equal(gathered, parts)
    assert result.network_bytes == (chips - 1) * parts.nbytes

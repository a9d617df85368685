"""Messages, against arithmetic."""

import math
import re

import numpy as np
import pytest

import maiaray
from maiaray.lang import Kernel, fp32, int32
from tests.helpers.partition_threads import on_threads
from tests.helpers.run_results import fatal_finding, read_rows, run_clean
from tests.helpers.small_setups import SMALL_CHIP

SYSTEM = maiaray.load_system("maia200", SMALL_CHIP)

# maia200's figures, written out so that the expected times share nothing with the emulator.
LINK_BYTES_PER_PS = 0.05
HBM_STACKS, STACK_BYTES_PER_PS = 6, 7 * 0.88 / 6
PAYLOAD, HEADER = 4096, 110
STARTUP_PS, FLIGHT_PS = 350_000, 2 * 250_000 + 100_000
HBM_LATENCY_PS = 250_000 + 128 / 2e-3


def one_message(
    sent,
    received=None,
    *,
    source=0,
    target=1,
    system=SYSTEM,
    channels=(0, 0),
    chips=4,
    switched=False,
):
    """Lengths count 4-byte elements."""
    kernel = Kernel(system, chips=chips)
    received = sent if received is None else received
    outgoing = kernel.input("outgoing", np.arange(sent + 1), int32)
    incoming = kernel.output("incoming", received + 1, int32)
    with kernel.when(kernel.rank == target):
        kernel.device.network[channels[1]].receive(incoming[:received], source)
    with kernel.when(kernel.rank == source):
        kernel.device.network[channels[0]].send(outgoing[:sent], target, switched=switched)
    return kernel


def message_row(kernel):
    (row,) = read_rows(run_clean(kernel, values=False, checks=False).run_dir, "messages")
    return row


def streaming_ps(kernel):
    row = message_row(kernel)
    return row["delivered_ps"] - row["addressed_ps"] - 2 * HBM_LATENCY_PS - FLIGHT_PS


@pytest.mark.parametrize("size", [4, PAYLOAD])
def test_a_one_packet_message_takes_an_address_the_data_and_an_acknowledgement(size):
    row = message_row(one_message(size // 4))
    control_ps = HEADER / LINK_BYTES_PER_PS + FLIGHT_PS
    memory_ps = math.ceil(size / HBM_STACKS) / STACK_BYTES_PER_PS + HBM_LATENCY_PS
    data_ps = (HEADER + size) / LINK_BYTES_PER_PS + FLIGHT_PS
    steps = [STARTUP_PS + control_ps, 2 * memory_ps + data_ps, control_ps]
    times = [row[name] for name in ("start_ps", "addressed_ps", "delivered_ps", "end_ps")]
    assert np.diff(times).tolist() == pytest.approx(steps, abs=3)


@pytest.mark.parametrize(
    ("source", "target", "links"), [(0, 1, 7), (0, 2, 6), (0, 3, 7), (3, 1, 6), (2, 1, 7)]
)
def test_a_long_message_streams_over_all_links_to_its_peer(source, target, links):
    packets = 4200
    kernel = one_message(packets * PAYLOAD // 4, source=source, target=target)
    expected = packets / links * (HEADER + PAYLOAD) / LINK_BYTES_PER_PS
    assert streaming_ps(kernel) == pytest.approx(expected, rel=0.002)


def test_links_of_half_the_speed_take_twice_as_long():
    slow = maiaray.load_system(SYSTEM, ["fabric.link_bandwidth=200Gb/s"])
    times = [streaming_ps(one_message(4200 * 1024, system=each)) for each in (SYSTEM, slow)]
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
class TestOddMessages:
    def test_sizes_that_differ(self, owners):
        expected = (
            r"test_network.py:\d+: chip 0 sends 40 B to chip 1 on channel 0, "
            "but the receive there is for 44 B"
        )
        with on_threads(owners):
            assert re.search(expected, fatal_finding(one_message(10, 11)).message)

    def test_chips_without_a_direct_link_use_the_switches(self, owners):
        ring = "tray.links=[[0,7,0,7],[7,0,7,0],[0,7,0,7],[7,0,7,0]]"
        kernel = one_message(10, target=2, system=maiaray.load_system(SYSTEM, [ring]))
        with on_threads(owners):
            result = run_clean(kernel, checks=False)
        assert result.outputs["incoming"][2, :-1].tolist() == list(range(10))
        assert "rack0" in result.busiest_link.name


@pytest.mark.parametrize(("target", "switches", "cables_ps"), [(4, 1, 200_000), (48, 3, 800_000)])
def test_each_switch_stores_a_packet_and_adds_its_latency(target, switches, cables_ps):
    row = message_row(one_message(PAYLOAD // 4, target=target, chips=49))
    flight_ps = 2 * 250_000 + cables_ps + switches * 650_000
    control_ps = (switches + 1) * HEADER / LINK_BYTES_PER_PS + flight_ps
    data_ps = (switches + 1) * (HEADER + PAYLOAD) / LINK_BYTES_PER_PS + flight_ps
    memory_ps = math.ceil(PAYLOAD / HBM_STACKS) / STACK_BYTES_PER_PS + HBM_LATENCY_PS
    times = [row[name] for name in ("start_ps", "addressed_ps", "delivered_ps", "end_ps")]
    steps = [STARTUP_PS + control_ps, 2 * memory_ps + data_ps, control_ps]
    assert np.diff(times).tolist() == pytest.approx(steps, abs=3)


@pytest.mark.parametrize(("switched", "links"), [(False, 7), (True, 8), (None, 15)])
def test_a_send_chooses_its_links(switched, links):
    packets = 16_800
    kernel = one_message(packets * PAYLOAD // 4, switched=switched)
    expected = packets / links * (HEADER + PAYLOAD) / LINK_BYTES_PER_PS
    assert streaming_ps(kernel) == pytest.approx(expected, rel=0.015)


@pytest.mark.parametrize("target", [1, 4])
def test_a_send_of_higher_priority_overtakes(target):
    def ends_ps(priority):
        kernel = Kernel(SYSTEM, chips=5)
        network = kernel.device.network
        for channel in range(2):
            data = kernel.device.buffer(4 << 20, int32, persistent=True)
            with kernel.when(kernel.rank == 0):
                network[channel].send(data, target, priority=priority * channel)
            with kernel.when(kernel.rank == target):
                network[channel].receive(data, 0)
        rows = read_rows(run_clean(kernel, values=False).run_dir, "messages")
        return [row["end_ps"] - row["start_ps"] for row in sorted(rows, key=lambda r: r["channel"])]

    (first, second), (overtaken, urgent) = ends_ps(0), ends_ps(1)
    assert second > 1.8 * first
    assert (urgent, overtaken) == pytest.approx((first, second), rel=0.05)


def test_a_receive_can_land_in_every_cluster():
    kernel = Kernel(SYSTEM, chips=2)
    cluster, peer = kernel.cluster, 1 - kernel.rank
    values = np.arange(6000).reshape(2, 3000)
    landed, out = cluster.buffer(3000, int32), kernel.output("out", (cluster.count, 3000), int32)
    kernel.device.network.receive(landed, peer, broadcast=True)
    kernel.device.network.send(kernel.input("x", values, int32, per_chip=True), peer)
    cluster.dma.copy(landed, out[cluster.index])
    kernel.expect(out, values[::-1, None].repeat(cluster.count, 1))
    assert run_clean(kernel).network_bytes == values.size * 4


def test_landing_data_competes_with_the_chips_own_moves():
    def copy_ps(receives):
        kernel = Kernel(maiaray.load_system(SYSTEM, ["hbm.bandwidth=500GB/s"]), chips=2)
        device, length = kernel.device, 1 << 20
        data, inbox = device.buffer(length, int32, persistent=True), device.buffer(length, int32)
        with kernel.when(kernel.rank == 0):
            device.dma.copy(data, device.buffer(length, int32))
            device.network.receive(inbox[: length * receives], 1)
        with kernel.when(kernel.rank == 1):
            device.network.send(data[: length * receives], 0)
        rows = read_rows(run_clean(kernel, values=False).run_dir, "instructions")
        return next(row["end_ps"] - row["start_ps"] for row in rows if row["opcode"] == "copy")

    assert copy_ps(1) / copy_ps(0) == pytest.approx(1.5, rel=0.05)


def lend(chips, *, waits=True):
    """Every other chip tells the first that it may go on, and the first then overwrites."""
    kernel = Kernel(SYSTEM, chips=chips)
    device, first = kernel.device, kernel.rank == 0
    data, done = kernel.input("data", [1, 2], int32, manual=True), device.semaphore("done")
    with kernel.when(first):
        for peer in kernel.loop(chips - 1):
            device.network.send(data, peer + 1)
        other = kernel.input("other", [3, 4], int32)
        device.dma.copy(other, data, wait=done.take(chips - 1) if waits else done.reach(1))
    with kernel.when(1 - first):
        device.network.receive(kernel.output("got", 2, int32), 0, signal=done.at(chip=0))
    return kernel


@pytest.mark.parametrize("faults", [(), ("loss=0.3",)])
@pytest.mark.parametrize("chips", [2, 6])
def test_a_signal_reaches_another_chip_once_and_orders_what_follows(chips, faults):
    result = run_clean(lend(chips), faults=faults)
    assert result.outputs["got"][1:].tolist() == [[1, 2]] * (chips - 1)
    with on_threads(tuple(range(chips))):
        assert run_clean(lend(chips), faults=faults).digest == result.digest


def test_waiting_for_too_few_signals_from_other_chips_is_a_race():
    assert [each.kind for each in maiaray.run(lend(3, waits=False)).findings] == ["race"]


def test_a_deadlock_follows_a_signal_to_another_chip():
    kernel = Kernel(SYSTEM, chips=2)
    turn = kernel.device.semaphore("turn")
    kernel.device.dma.sync(wait=turn, signal=turn.at(chip=1 - kernel.rank))
    assert "2 queues wait for each other" in fatal_finding(kernel).message

"""Nodes with their own queues do what they would with one event queue for all."""

import pytest

import maiaray
from maiaray.emulator.fabric.network import PacketNetwork
from tests.helpers.run_results import sorted_table
from tests.helpers.small_setups import TINY

SINGLE = ["fabric.train_packets=1"]
SHORT_HOPS = ["nic.latency=1ps", "nic.startup=1ps", "switch.latency=1ns", "tray.cable_latency=0ps"]
RUNS = {
    "ring": lambda **more: maiaray.collective(
        "all-reduce", chips="40-59", size="1MB", algorithm="ring", **more
    ),
    "three racks": lambda **more: maiaray.collective(
        "all-reduce", chips="44-51,96-99", size="3MB", **more
    ),
    "all-to-all": lambda **more: maiaray.collective(
        "all-to-all", chips="42-53", size="1MB", **more
    ),
    "incast": lambda **more: maiaray.traffic("incast", chips=56, size="200KB", **more),
    "permutation": lambda **more: maiaray.traffic("permutation", chips=100, size="100KB", **more),
    "model": lambda **more: maiaray.estimate(TINY, tp=2, context=16, **more),
}


@pytest.mark.parametrize(
    "options",
    [{}, {"overrides": SINGLE}, {"overrides": SHORT_HOPS}, {"faults": "loss=0.01"}],
    ids=["trains", "single packets", "short hops", "loss"],
)
@pytest.mark.parametrize("name", RUNS)
def test_per_node_queues_change_nothing(monkeypatch, name, options):
    taken = []

    def with_one_queue(*arguments):
        taken.append(arguments[-1])
        return PacketNetwork(*arguments[:-1], False)

    per_node = RUNS[name](actors="none", detail="ops", **options)
    monkeypatch.setattr("maiaray.emulator.runtime.partition.PacketNetwork", with_one_queue)
    in_order = RUNS[name](actors="none", detail="ops", **options)
    assert any(taken) or (name, "faults") == ("model", *options)
    assert (per_node.digest, per_node.time_s) == (in_order.digest, in_order.time_s)
    for table in ("links", "messages", "operations"):
        assert sorted_table(per_node.run_dir, table) == sorted_table(in_order.run_dir, table)

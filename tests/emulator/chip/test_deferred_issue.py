"""A chip that decodes only when it must gives the results of one that decodes at once."""

import pytest

import maiaray
from maiaray.emulator.chip.stall_snapshot import held_queues
from maiaray.emulator.runtime import partition
from maiaray.lang import Kernel, fp32
from tests.helpers.partition_threads import on_threads
from tests.helpers.run_results import fatal_finding, sorted_table
from tests.helpers.small_setups import SMALL_CHIP

RUNS = {
    "ring": lambda **more: maiaray.collective(
        "all-reduce", chips=12, size="3MB", algorithm="ring", **more
    ),
    "hierarchy": lambda **more: maiaray.collective("all-reduce", chips=96, size="8MB", **more),
    "multiply": lambda **more: maiaray.gemm(2048, 4096, 4096, **more),
    "decode": lambda **more: maiaray.estimate("llama-3.1-8b", tp=2, context=64, **more),
}


def both(monkeypatch, run):
    results = []
    for least in (10**6, 1):
        monkeypatch.setattr(partition, "LEAST_CHIPS_TO_DEFER", least)
        results.append(run())
    return results


def assert_alike(eager, deferred):
    for name in ("digest", "time_s", "instructions", "energy_j"):
        assert getattr(deferred, name) == getattr(eager, name)
    for table in ("operations", "messages", "flows", "links"):
        assert sorted_table(deferred.run_dir, table) == sorted_table(eager.run_dir, table)


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.parametrize(("depth", "issue_cycles"), [(32, 4), (5, 300)])
def test_no_result_changes(monkeypatch, name, depth, issue_cycles):
    """With slow issues and short queues, many a start waits for its issue."""
    overrides = [f"control.queue_depth={depth}", f"control.issue={issue_cycles}cycles"]
    assert_alike(*both(monkeypatch, lambda: RUNS[name](overrides=overrides)))


def test_a_lookahead_sees_what_was_deferred(monkeypatch):
    with on_threads((0, 1, 2, 3)):
        runs = both(monkeypatch, lambda: maiaray.collective("all-reduce", chips=4, size="200KB"))
    assert_alike(*runs)


def test_a_deadlock_reads_the_same_though_less_had_been_decoded(monkeypatch):
    kernel = Kernel(maiaray.load_system(overrides=SMALL_CHIP))
    never, block = kernel.tile.semaphore("never"), kernel.tile.buffer(8, fp32, manual=True)
    for _ in kernel.loop(100):
        kernel.tile.vector.run(lambda x: x + 1, block, block, wait=never)
    longest, run = [], partition.Partition._efforts

    def note_queues(self):
        longest.append(max(len(each.issued) for each in held_queues(self._nics[0].chip)))
        return run(self)

    monkeypatch.setattr(partition.Partition, "_efforts", note_queues)
    monkeypatch.setattr(partition, "_PROGRESS_S", -1)
    options = {"values": False, "fast_forward": False, "checks": False, "detail": "ops"}
    eager, deferred = both(monkeypatch, lambda: fatal_finding(kernel, **options).message)
    assert deferred == eager
    assert longest == [32, 32, 1, 32]

"""A report blames the part that was the limit, on the system that each chip was."""

from pathlib import Path

import pytest

import maiaray
from maiaray.systems.units import format_bytes, format_rate
from tests.helpers.chakra_writer import COMPUTE, collective, node, write_trace
from tests.helpers.paths import FIXTURES

TINY = FIXTURES / "qwen3"


def report_of(ranks, **options):
    return maiaray.report(maiaray.replay(write_trace(Path("trace"), ranks), **options))


@pytest.mark.parametrize(
    ("work", "options", "kind"),
    [
        ({"num_ops": 10**11}, {"overrides": "clock.sustained=60%"}, "tensor unit"),
        ({"num_ops": 10**9, "tensor_size": 10**9}, {}, "HBM"),
        ({"num_ops": 10**11}, {"detail": "summary"}, "tensor unit"),
    ],
)
def test_a_replayed_compute_node(work, options, kind):
    assert report_of([[node(1, COMPUTE, **work)]], **options).kind == kind


def test_a_replayed_collective_that_loses_packets_is_split_as_the_command_is():
    options = {"chips": "0,4,8,12", "faults": "loss=0.05"}
    alone = maiaray.collective("all-reduce", size="1MiB", dtype="bf16", **options)
    replayed = report_of([[collective(1, "all-reduce", 1 << 20)]] * 4, **options)
    assert replayed.kind == maiaray.report(alone).kind == "retransmission"


def test_a_pool_is_held_against_its_own_system():
    result = maiaray.estimate(TINY, context=16, prefill="tp=1", decode="system=maia100")
    report, hbm = maiaray.report(result), maiaray.load_system("maia100").hbm
    page = Path(report.path).read_text()
    assert f"under its {format_rate(hbm.bandwidth_bytes_per_s)}" in page
    assert f"of {format_bytes(hbm.capacity_bytes)}" in page
    alone = maiaray.report(maiaray.estimate(TINY, context=16, system="maia100"))
    for cause in ("tensor unit", "vector processor", "HBM"):
        assert report.critical_path_ps[cause] == pytest.approx(alone.critical_path_ps[cause], 0.02)

"""Traces and matrices as the different writers of Chakra and the forks of htsim make them."""

import json
import random
from pathlib import Path

import pytest

import maiaray
from maiaray import InputError
from tests.helpers.chakra_writer import (
    COMPUTE,
    METADATA,
    RECEIVE,
    SEND,
    collective,
    field,
    node,
    write_trace,
)
from tests.helpers.paths import FIXTURES

REPLAYS = FIXTURES / "replays"
MIB = 1 << 20


def replay(ranks, name="trace"):
    return maiaray.replay(write_trace(Path(name), ranks))


def rows_of(result, *columns, table="messages"):
    rows = maiaray.open_run(result).table(table).to_pylist()
    return sorted(tuple(row[name] for name in columns) for row in rows)


def sent(result):
    return [row for row in rows_of(result, "chip", "target", "size_bytes") if row[0] != row[1]]


def recorded(name, member=0, splits=(), group="0"):
    """As PyTorch's `record_param_comms` has its inputs."""
    tensor = [[7, 8, 0, 64, 2, "cuda:0"]]
    values = [tensor, [1, False], [group, "undefined"], member, name, list(splits), [], 0, 1, 4]
    return {"inputs": str(values), "rf_id": 1, "name": "ncclDevKernel_SendRecv"}


def test_comm_group_names_a_group_as_pg_name_does():
    named = [[collective(1, "all-reduce", 64 * MIB, pg_name=str(n // 4))] for n in range(8)]
    result = maiaray.replay(REPLAYS / "comm_group")
    assert result.time_s == replay(named).time_s == pytest.approx(83.4e-6, abs=1e-7)


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ({"ranks": field(10, field(1, bytes([0, 1, 2])))}, "rank 2 is missing"),
        ({"group_size": 4}, "is for 4 ranks, but the group `a` has 2"),
    ],
)
def test_a_group_that_lacks_some_files_is_not_run_smaller(more, cause):
    with pytest.raises(InputError, match=cause):
        replay([[collective(1, "all-reduce", MIB, comm_group="a", **more)]] * 2)


def test_a_group_that_only_pytorchs_call_names():
    ranks = [[collective(1, "all-reduce", 64, **recorded("allreduce", group=g))] for g in "1212"]
    assert {each[:2] for each in sent(replay(ranks))} == {(0, 2), (2, 0), (1, 3), (3, 1)}


def test_each_rank_sends_its_own_size_in_an_all_to_all():
    result = maiaray.replay(REPLAYS / "uneven_all_to_all")
    assert sent(result) == [(0, 1, MIB // 2), (1, 0, 3 * MIB // 4)]


@pytest.mark.parametrize("seed", range(5))
def test_an_all_to_all_follows_pytorchs_splits(seed):
    draw, count = random.Random(seed), 3 + seed * seed
    splits = [[draw.choice([0, 1, 7, 90]) for _ in range(count)] for _ in range(count)]
    splits[0] = [seed] * count
    ranks = [
        [collective(1, "all-to-all", 512 * sum(own), **recorded("all_to_allv", n, own))]
        for n, own in enumerate(splits)
    ]
    pairs = [(a, b) for a in range(count) for b in range(count) if a != b]
    assert sent(replay(ranks)) == [(a, b, 512 * splits[a][b] or 1) for a, b in pairs]


def test_the_root_is_the_one_that_pytorch_recorded():
    gather = [collective(1, "all-to-all", MIB, **recorded("gather", 2))]
    assert sent(replay([gather] * 3)) == [(0, 2, MIB), (1, 2, MIB)]
    broadcast = [collective(1, "broadcast", 64, **recorded("broadcast", 1))]
    assert sent(replay([broadcast] * 2, "other")) == [(1, 0, 64)]


def test_in_a_group_of_two_the_peer_is_the_other():
    assert sent(maiaray.replay(REPLAYS / "torch_send_recv")) == [(0, 1, MIB)]


def test_a_recorded_peer_is_a_place_in_its_group():
    groups = node(9, METADATA, inputs=str([json.dumps([{"pg_name": "5", "ranks": [1, 2, 3]}])]))
    out = node(1, SEND, comm_size=MIB, **recorded("send", 2, group="5"))
    back = node(1, RECEIVE, comm_size=MIB, **recorded("recv", 0, group="5"))
    assert sent(replay([[], [groups, out], [], [groups, back]])) == [(1, 3, MIB)]


@pytest.mark.parametrize(
    "own",
    [
        node(1, SEND, comm_size=8, rf_id=1, pg_name="0"),
        node(1, SEND, comm_size=8, **recorded("send", 1, group="5")),
        collective(1, "all-to-all", 0, name="ncclDevKernel_SendRecv", inputs="[]"),
    ],
    ids=range(3),
)
def test_peers_that_nothing_settles_are_not_guessed(own):
    with pytest.raises(InputError, match="Chakra's PyTorch converter wrote"):
        replay([[own]] * 3)


@pytest.mark.parametrize(("stream", "start_ps"), [(7, 50 * 10**6), (20, 0)])
def test_the_kernels_of_one_stream_go_in_order(stream, start_ps):
    work = node(1, COMPUTE, micros=50, rf_id=1, stream=7)
    result = replay([[work, collective(2, "all-reduce", 64, rf_id=2, stream=stream)]] * 2)
    assert rows_of(result, "id", "start_ps", table="nodes")[-1] == (2, start_ps)


def matrix(text):
    Path("own.cm").write_text(text)
    return maiaray.replay("own.cm")


def test_ultra_ethernets_starts_are_microseconds():
    result = maiaray.replay(REPLAYS / "uec_start.cm")
    assert rows_of(result, "start_ps") == [(0,), (16 * 10**6,)]


@pytest.mark.parametrize(
    ("words", "start_ps"),
    [
        ("start 2000000", 2 * 10**6),
        ("start 16ns # start 5000", 16_000),
        ("start 1500.500000", 1500_500_000),
        ("id 1 msg 3 start 5000", 5 * 10**9),
        ("start 5000\n# start in us", 5 * 10**9),
        ("start 16\n# start in ps", 16),
    ],
)
def test_what_settles_the_unit_of_a_start(words, start_ps):
    assert rows_of(matrix(f"0->1 size 9 {words}"), "start_ps") == [(start_ps,)]


@pytest.mark.parametrize(
    ("words", "cause"), [("start 5000", "`# start in us`"), ("msg start 0", "takes the `id`")]
)
def test_what_a_matrix_leaves_open_is_refused(words, cause):
    with pytest.raises(InputError, match=cause):
        matrix(f"0->1 size 9 {words}")


def test_messages_of_one_connection_are_one_flow():
    (channel, *first), (same, *second) = rows_of(
        maiaray.replay(REPLAYS / "uec_msg.cm"), "channel", "sequence", "size_bytes"
    )
    assert (channel, first, second) == (same, [0, 4000], [1, 4000])


@pytest.mark.parametrize("seed", range(4))
def test_a_connections_messages_go_by_their_starts_and_then_by_their_lines(seed):
    draw = random.Random(seed)
    messages = [(draw.choice([0, 0, 3, 40]), line, draw.randint(1, MIB)) for line in range(12)]
    result = matrix("".join(f"0->4 id 1 msg start {at} size {n}\n" for at, _, n in messages))
    assert [n for _, n in rows_of(result, "sequence", "size_bytes")] == [
        n for _, _, n in sorted(messages)
    ]

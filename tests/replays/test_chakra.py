"""Chakra traces: their schema, their order, and what is wrong with them."""

import gzip
import random
import shutil
from pathlib import Path

import pytest
import simpy

import maiaray
from maiaray import InputError, ProgramError
from maiaray.replays import chakra_files
from maiaray.replays.reader import read_workload
from tests.helpers.chakra_writer import (
    COMPUTE,
    INVALID,
    LOAD,
    METADATA,
    SEND,
    STORE,
    collective,
    field,
    node,
    receive,
    send,
    training_step,
    write_trace,
)
from tests.helpers.paths import ROOT

EXAMPLE = ROOT / "workloads" / "replays" / "training"
MIB = 1 << 20


def replay(*ranks, **options):
    shutil.rmtree("trace", ignore_errors=True)
    return maiaray.replay(write_trace(Path("trace"), list(ranks)), **options)


def nodes_of(result):
    rows = maiaray.open_run(result.run_dir).table("nodes").to_pylist()
    return {(row["rank"], row["id"]): row for row in rows}


def test_the_example_is_what_its_writer_makes():
    write_trace(Path("again"), list(map(training_step, range(4))), "step")
    assert [each.read_bytes() for each in sorted(Path("again").iterdir())] == [
        each.read_bytes() for each in sorted(EXAMPLE.iterdir())
    ]


@pytest.mark.parametrize("seed", range(8))
def test_recorded_durations_keep_the_times_of_an_independent_scheduler(seed):
    draw, env, ends, events, written = random.Random(seed), simpy.Environment(), {}, {}, []
    streams = [simpy.PriorityResource(env) for _ in range(2)]

    def work(number, earlier, micros, stream):
        yield env.all_of([events[each] for each in earlier])
        with stream.request(priority=number) as turn:
            yield turn
            yield env.timeout(micros)
            ends[0, number] = env.now * 10**6
            # Those that it frees compete for its stream.
            events[number].succeed()
            for _ in range(9):
                yield env.timeout(0)

    for number in range(1, 40):
        earlier = draw.sample(range(1, number), min(number - 1, draw.randint(1, 3)))
        micros, on_host = draw.randint(1, 10**6), draw.random() < 0.4
        events[number] = env.event()
        env.process(work(number, earlier, micros, streams[on_host]))
        data, control = earlier[::2], earlier[1::2]
        written.append(node(number, COMPUTE, "", data, control, micros, is_cpu_op=on_host))
    env.run()
    draw.shuffle(written)
    assert {key: row["end_ps"] for key, row in nodes_of(replay(written)).items()} == ends


def random_trace(seed, count):
    """Every rank's nodes follow one order of all, so that nothing can wait in a cycle."""
    draw, ranks = random.Random(seed), [[] for _ in range(count)]
    earlier, partners = [{} for _ in ranks], []

    def add(rank, number, make, *arguments, **more):
        own = list(earlier[rank])
        earlier[rank][number] = draw.sample(own, min(len(own), draw.randint(0, 2)))
        ranks[rank].append(make(number, *arguments, after=earlier[rank][number], **more))

    for number in range(1, 30):
        sort, size_bytes = draw.random(), draw.choice([1, 5000, MIB])
        a, b = draw.sample(range(count), 2)
        if sort < 0.2:
            group = draw.choice([range(count), range(0, count, 2)])
            operation = draw.choice(["all-reduce", "all-to-all", "gather", "barrier"])
            for rank in group:
                add(rank, number, collective, operation, size_bytes, pg_name=str(group))
            if operation != "gather":
                partners += [((r, number), (other, number)) for r in group for other in group]
        elif sort < 0.6:
            add(a, number, send, b, size_bytes, comm_tag=number)
            add(b, number, receive, a, size_bytes, comm_tag=number)
            partners.append(((b, number), (a, number)))
        else:
            work = draw.choice([{"micros": 7}, {"num_ops": 10**9}, {"tensor_size": size_bytes}])
            add(a, number, node, COMPUTE, **work)
    return ranks, earlier, partners


@pytest.mark.parametrize("seed", range(6))
def test_any_trace_runs_in_dependency_order(seed):
    ranks, earlier, partners = random_trace(seed, 4)
    result = replay(*ranks, chips="0,1,4,48", faults=["loss=0.01"] * (seed % 2))
    nodes = nodes_of(result)
    assert len(nodes) == sum(map(len, ranks))
    for (rank, number), row in nodes.items():
        assert all(nodes[rank, each]["end_ps"] <= row["start_ps"] for each in earlier[rank][number])
    assert all(nodes[own]["end_ps"] > nodes[other]["start_ps"] for own, other in partners)
    assert maiaray.report(result.run_dir).time_ps == round(result.time_s * 1e12)


def test_the_digest_is_the_same_on_actors(shared_ray):
    ranks, _, _ = random_trace(11, 4)
    options = {"chips": "0,1,4,48", "background": "workloads/replays/relay.cm"}
    here, spread = (replay(*ranks, actors=actors, **options) for actors in ("none", 2))
    assert (spread.digest, nodes_of(spread)) == (here.digest, nodes_of(here))


@pytest.mark.parametrize(
    ("operation", "parts"),
    [
        ("all-reduce", 1),
        ("all-gather", 8),
        ("reduce-scatter", 1),
        ("all-to-all", 1),
        ("broadcast", 1),
    ],
)
def test_a_collective_node_takes_what_the_command_does(operation, parts):
    alone = maiaray.collective(operation, chips=8, size=parts * MIB, dtype="bf16")
    result = replay(*[[collective(1, operation, MIB)]] * 8)
    # A node also waits for its program's last signal.
    assert 0 <= result.time_s - alone.time_s < 3e-9
    assert result.network_bytes == alone.network_bytes


@pytest.mark.parametrize(
    ("operation", "sent_bytes"),
    [("gather", 3 * MIB), ("scatter", 3 * MIB // 4), ("reduce", 15 * MIB // 4)],
)
def test_collectives_with_a_root_send_their_parts(operation, sent_bytes):
    assert replay(*[[collective(1, operation, MIB)]] * 4).network_bytes == sent_bytes


def test_an_algorithm_can_be_named():
    alone = maiaray.collective("all-reduce", chips=4, size=MIB, dtype="bf16", algorithm="ring")
    nodes = [collective(1, "all-reduce", MIB)]
    assert replay(*[nodes] * 4, algorithm="ring").time_s == pytest.approx(alone.time_s, abs=3e-9)


def test_groups_work_side_by_side_and_each_in_order():
    def rank(name):
        first = collective(1, "all-reduce", 8 * MIB, [3], pg_name=name)
        other = collective(4, "all-gather", MIB, pg_name="all")
        return [first, collective(5, "barrier", 0, pg_name=name), other, node(3, COMPUTE, micros=1)]

    result = replay(rank("even"), rank("odd"), rank("even"), rank("odd"))
    nodes, messages = nodes_of(result), maiaray.open_run(result.run_dir).table("messages")
    assert nodes[0, 4]["start_ps"] < nodes[0, 1]["start_ps"] < nodes[0, 4]["end_ps"]
    assert nodes[0, 5]["start_ps"] == nodes[0, 1]["end_ps"]
    sums = [each for each in messages.to_pylist() if each["operation"] == "all-reduce"]
    assert {(each["chip"], each["target"]) for each in sums} == {(0, 2), (2, 0), (1, 3), (3, 1)}


@pytest.mark.parametrize("system", ["maia200", "maia100"])
def test_compute_nodes_run_on_the_tensor_units_and_hbm(system):
    peak = maiaray.system(system).peak_flops_per_s["bf16"]
    hbm = maiaray.load_system(system).hbm
    sustained = hbm.bandwidth_bytes_per_s * hbm.efficiency_ppm / 1e6
    for flops, size_bytes in ((10**12, 10**8), (10**9, 10**9)):
        result = replay([node(1, COMPUTE, num_ops=flops, tensor_size=size_bytes)], system=system)
        assert 1 < result.time_s / max(flops / peak, size_bytes / sustained) < 1.02
        (row,) = maiaray.open_run(result.run_dir).table("operations").to_pylist()
        assert row["hbm_read_bytes"] == size_bytes
        assert 2 * row["multiply_adds"] == pytest.approx(flops, rel=0.01)


def test_recorded_times_can_be_asked_for_and_follow_a_slow_chip():
    nodes = [node(1, COMPUTE, micros=100, num_ops=10**9)]
    assert replay(nodes).time_s < 1e-5
    assert replay(nodes, compute="recorded").time_s == 1e-4
    assert replay(nodes, compute="recorded", faults="slow-chip=0:0.5").time_s == 2e-4
    with pytest.raises(ProgramError, match="chip 0 is down"):
        replay(nodes, compute="recorded", faults="chip-down=0@1us")


def test_memory_nodes_cross_the_host_link():
    size = {"tensor_size": field(13, 64 * 10**6)}
    result = replay(
        [node(1, LOAD, **size), node(2, INVALID, after=[1]), node(3, STORE, after=[2], **size)]
    )
    assert result.time_s == pytest.approx(2 * 64e6 / 64e9, rel=0.01)


def test_tags_match_messages_in_any_order_and_no_send_waits_for_its_receive():
    def rank(other):
        sends = [send(1, other, 100, comm_tag=7), send(2, other, MIB, [1], comm_tag=8)]
        return [
            *sends,
            receive(3, other, MIB, [2], comm_tag=8),
            receive(4, other, 100, [3], comm_tag=7),
        ]

    assert replay(rank(1), rank(0)).network_bytes == 2 * (MIB + 100)


@pytest.mark.parametrize(
    "size",
    [
        *(field(number, 4096) for number in (7, 9, 11, 13)),
        *(field(number, 8192) for number in (15, 17)),
        field(3, 4096.0),
        bytes([0x9D, 1, 0, 16, 0, 0]),
        bytes([0xA9, 1, 0, 16, *[0] * 6]),
    ],
)
def test_a_size_may_have_any_of_the_schemas_number_types(size):
    assert replay([send(1, 1, size)], [receive(1, 0, 4096)]).network_bytes == 4096


def test_pytorchs_callers_are_not_dependencies():
    launch = node(2, COMPUTE, "aten::mul", control=[3, 99], micros=4, is_cpu_op=True, rf_id=1)
    assert replay([launch, node(3, COMPUTE, after=[2], micros=5, rf_id=2)]).time_s == 9e-6


def test_a_trace_is_found_by_any_file_its_folder_or_its_name():
    shutil.copytree(EXAMPLE, "own")
    digest = maiaray.replay("own").digest
    Path("own/step.2.ET.gz").write_bytes(gzip.compress(Path("own/step.2.et").read_bytes()))
    Path("own/step.2.et").rename("own/._step.2.et")
    assert {maiaray.replay(each).digest for each in ("own", "own/step", "own/step.3.et")} == {
        digest
    }


GROUPS = """['[{"pg_name": "0", "ranks": [0, 1, 2]}]']"""
SUM = collective(1, "all-reduce", 64)
RING = [node(1, COMPUTE, "a", [3]), node(2, COMPUTE, "b", [1]), node(3, COMPUTE, "c", control=[2])]


@pytest.mark.parametrize(
    ("ranks", "message"),
    [
        ([[node(0, COMPUTE, after=[1]), *RING]], r"cycle.*\n.*0.et, node 1 `a`\n.*3 `c`\n.*2 `b`$"),
        (
            [[receive(1, 1 - own, 8), send(2, 1 - own, 8, [1])] for own in range(2)],
            r"cycle.*\n.*0.et, node 1 .*\n.*1.et, node 2 .*\n.*1.et, node 1 .*\n.*0.et, node 2 ",
        ),
        (
            [
                [
                    collective(n, "barrier", 0, [1] * (n - 1), pg_name=g)
                    for n, g in enumerate(own, 1)
                ]
                for own in ("ab", "ba")
            ],
            "form a cycle",
        ),
        ([[send(1, 2, 8)], []], "node 1 `send`: rank 2 is missing. There is no trace.2.et"),
        ([[SUM]], "rank 1 is missing"),
        ([[SUM], []], "rank 1 is missing from this all-reduce"),
        (
            [[node(9, METADATA, inputs=GROUPS), collective(1, "barrier", 0, pg_name="0")]] * 2,
            "rank 2 is missing. There is no trace.2.et",
        ),
        ([[SUM], [collective(1, "all-gather", 64)]], "is all-gather of 64 B, but meets all-reduce"),
        ([[send(1, 1, 8, comm_tag=3)], []], "rank 1 has no receive from rank 0 with tag 3"),
        ([[send(1, 1, 8)], [receive(1, 0, 9)]], "sends 8 B, but .* receives 9 B"),
        ([[send(1, 1, 8, comm_src=1)], []], "has `comm_src` 1, but is in the file of rank 0"),
        ([[node(1, SEND, comm_size=8)]], "has no attribute `comm_dst`"),
        ([[send(1, 0, -1)]], "`comm_size` is -1, not a whole number"),
        ([[node(1, COMPUTE, after=[5])]], "depends on node 5, which the file does not have"),
        ([[node(1, COMPUTE)] * 2], "another node has the same id"),
        ([[node(1, 12)]], "has the type 12"),
        ([[node(1, COMPUTE, micros=1 << 60)]], "the limit is an hour"),
        ([[collective(1, "barrier", 0, involved_dim=[True, False])]] * 2, "`involved_dim`"),
        ([[collective(1, "all-gather", 10**12)]] * 2, "node 1 .*does not fit in HBM"),
        ([[]], "has no nodes"),
    ],
)
def test_what_is_wrong_is_named(ranks, message):
    with pytest.raises(InputError, match=message):
        replay(*ranks)
    assert not Path("runs").exists()


def test_a_missing_file_is_named():
    shutil.copytree(EXAMPLE, "own")
    with pytest.raises(InputError, match="rank 4 is missing"):
        maiaray.replay("own", chips=5)
    Path("own/step.1.et").unlink()
    with pytest.raises(InputError, match=r"rank 1 is missing. .* no step.1.et"):
        maiaray.replay("own/step.0.et")


def test_too_many_nodes_are_refused(monkeypatch):
    monkeypatch.setattr(chakra_files, "MOST_NODES", 30)
    with pytest.raises(InputError, match=r"step.2.et: the trace has more than 30 nodes"):
        maiaray.replay(EXAMPLE)


def test_damage_is_refused_or_read_and_never_a_crash():
    shutil.copytree(EXAMPLE, "own")
    whole, draw, refused = Path("own/step.1.et").read_bytes(), random.Random(0), 0

    for _ in range(300):
        data = bytearray(whole)
        data[draw.randrange(len(data))] = draw.randrange(256)
        Path("own/step.1.et").write_bytes(data[: draw.choice([None, draw.randrange(len(data))])])
        try:
            read_workload("own")
        except InputError as error:
            refused += str(error).startswith("own")
    assert refused > 200

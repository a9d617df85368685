"""Rounds over a tree: every packet arrives in its round, and nobody talks to all."""

import random
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import reduce
from queue import SimpleQueue
from types import SimpleNamespace

import pytest

import maiaray
from maiaray.emulator.runtime.rounds import CHILDREN, Rounds
from maiaray.emulator.runtime.synchronise import summarise
from maiaray.emulator.runtime.wire import Summary, SyncReport
from maiaray.emulator.sim.events import NEVER_PS
from tests.helpers.batches import unpacked
from tests.helpers.partition_threads import HANG_S, on_threads
from tests.helpers.run_results import sorted_table


class ShufflingChannel:
    """Keeps only the order of each sender's batches, as a network does."""

    def __init__(self, index, queues, sent):
        self.index, self.queues, self.sent = index, queues, sent
        self.held, self.chance = defaultdict(list), random.Random(index)

    def send(self, peer, batch):
        self.sent.append((self.index, peer, unpacked(batch)["round"], len(batch)))
        self.queues[peer].put((self.index, batch))

    def receive(self):
        queue = self.queues[self.index]
        while not (any(self.held.values()) and queue.empty()):
            sender, batch = queue.get(timeout=HANG_S)
            self.held[sender].append(batch)
        return self.chance.choice([each for each in self.held.values() if each]).pop(0)


def play(count, targets):
    """`targets[round][sender]` lists whom it has packets for. Gives all batches' headings."""
    queues, sent = [SimpleQueue() for _ in range(count)], []

    def label(turn, sender, target):
        return f"{turn}:{sender}>{target}".encode()

    def take_part(own):
        got = []
        channel = ShufflingChannel(own, queues, sent)
        rounds = Rounds(channel, own, count, lambda records, _: got.append(records))
        for turn, by_sender in enumerate(targets):
            got.clear()
            outboxes = {
                to: SimpleNamespace(records=label(turn, own, to), payloads=[])
                for to in by_sender[own]
            }
            time_ps = (own + turn) % count
            summary = rounds.over_tree(Summary(time_ps, own, time_ps, own, NEVER_PS), outboxes)
            assert summary == Summary(0, count - 1, 0, -turn % count, 1)
            wanted = [label(turn, n, own) for n in range(count) if own in by_sender[n]]
            assert list(filter(None, got)) == wanted

    with ThreadPoolExecutor(count) as pool:
        list(pool.map(take_part, range(count)))
    return sent


@pytest.mark.parametrize("count", [9, 23])
def test_packets_arrive_in_their_own_round_whatever_the_networks_order(count):
    chance = random.Random(count)
    targets = [
        [{n for n in range(count) if n != own and chance.random() < share} for own in range(count)]
        for share in chance.choices([0, 0.05, 0.3, 1], k=25)
    ]
    play(count, targets)


@pytest.mark.parametrize("count", [16, 64])
def test_an_actors_batches_do_not_grow_with_the_actors(count):
    across = [{(own + count // 2 + 1) % count} for own in range(count)]
    quiet = [set()] * count
    sent = play(count, [across, across, quiet, quiet])
    for end in (0, 1):
        batches = Counter((each[end], each[2]) for each in sent)
        most = [max(n for (_, at), n in batches.items() if at == turn) for turn in (1, 2, 3, 4)]
        assert max(most) <= CHILDREN + 3
        assert most[-1] == CHILDREN + 1
    assert max(each[3] for each in sent) < 40


@pytest.mark.parametrize("seed", range(30))
def test_summaries_merge_in_any_order_to_what_the_reports_say(seed):
    chance, count = random.Random(seed), 2 + seed % 7

    def times(number):
        return [chance.choice([NEVER_PS, chance.randrange(30)]) for _ in range(number)]

    reports = [SyncReport(*times(4), times(count), []) for _ in range(count)]
    parts = [summarise({n: each}) for n, each in enumerate(reports)]
    chance.shuffle(parts)
    whole = reduce(Summary.merged, parts)
    arrivals = [min(each.arrivals_ps[n] for each in reports) for n in range(count)]
    assert whole.next_ps == min(*arrivals, *(each.next_ps for each in reports))
    for own in range(count):
        others = [min(reports[n].send_ps, arrivals[n]) for n in range(count) if n != own]
        assert (whole.other_send_ps if whole.sender == own else whole.send_ps) == min(others)


@pytest.mark.parametrize(
    ("chips", "count", "faults"),
    [("42-53", 12, ()), ("42-53", 12, ("loss=0.05",)), ("36-59", 24, ())],
)
def test_a_tree_of_several_levels_changes_no_result(chips, count, faults):
    def run():
        return maiaray.collective(
            "all-to-all", chips=chips, size="200KB", values=True, faults=faults, actors="none"
        )

    with on_threads(tuple(range(count))):
        apart = run()
    together = run()
    assert (apart.digest, apart.time_s, apart.correct) == (together.digest, together.time_s, True)
    for table in ("links", "flows", "messages"):
        assert sorted_table(apart.run_dir, table) == sorted_table(together.run_dir, table)


@pytest.mark.parametrize("faults", [(), ("loss=0.02",)])
@pytest.mark.parametrize("more", [(), ("pod.cable_latency=1ns",), ("rack.cable_latency=3us",)])
def test_no_way_of_cutting_racks_changes_a_result(faults, more):
    """Between whole racks, rounds are longer and chips run on past the horizon."""

    def run():
        result = maiaray.collective(
            "all-reduce", chips="43-49,95-97", size="300KB", faults=faults, overrides=more
        )
        return result.digest, result.time_s, sorted_table(result.run_dir, "links")

    expected = run()
    racks, trays = (0, 0, 0, 0, 0, 1, 1, 1, 2, 2), (0, 1, 1, 1, 1, 1, 1, 2, 2, 2)
    for owners in (racks, trays, (0, 0, 0, 1, 1, 1, 1, 1, 1, 1)):
        with on_threads(owners):
            assert run() == expected, owners


def test_racks_take_turns_with_the_spines_over_a_tree():
    def run():
        chips = ",".join(f"{48 * rack}-{48 * rack + 1}" for rack in range(10))
        return maiaray.collective("all-to-all", chips=chips, size="4MB:8MB", fast_forward=False)

    with on_threads(tuple(rank // 2 for rank in range(20))):
        apart = run()
    together = run()
    assert (apart.digest, apart.rows) == (together.digest, together.rows)


def test_a_replay_runs_over_a_tree_too(tmp_path):
    flows = [f"{n}->{(n + 5) % 10} start {n} size 100000" for n in range(10)]
    matrix = tmp_path / "flows.cm"
    matrix.write_text("\n".join(["Nodes 10", "Connections 10", *flows, ""]))
    with on_threads(tuple(range(10))):
        apart = maiaray.replay(matrix)
    together = maiaray.replay(matrix, actors="none")
    assert (apart.digest, apart.time_s) == (together.digest, together.time_s)

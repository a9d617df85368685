"""Chips on actors, and actors on machines."""

import re
from collections import Counter
from dataclasses import replace
from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

import maiaray
from maiaray import InputError
from maiaray.emulator.runtime.placement import Machine, count_actors, place, spread
from maiaray.systems.wiring import Wiring

WIRING = Wiring(maiaray.load_system())
GB, ACTOR = 10**9, 10**8


def machines(*sizes):
    return [
        Machine(str(n), f"host-{n}", cores, int(gb * GB)) for n, (cores, gb) in enumerate(sizes)
    ]


def hosts(placement):
    return [int(placement.hosts[owner].node) for owner in placement.owners]


@pytest.mark.parametrize(
    ("chips", "sizes", "expected"),
    [
        (4, [(8, 99), (8, 99)], [0] * 4),
        (16, [(24, 99), (8, 99)], [0] * 12 + [1] * 4),
        (16, [(24, 5), (8, 99)], [0] * 4 + [1] * 12),
        (144, [(8, 999), (8, 999)], [0] * 96 + [1] * 48),
        (4, [(8, 3), (8, 3)], [0, 0, 1, 1]),
    ],
    ids=["a tray", "by cores", "by memory", "whole racks", "a tray that fits nowhere"],
)
def test_neighbours_share_a_machine(chips, sizes, expected):
    needs = dict.fromkeys(range(chips), GB)
    assert hosts(place(needs, 4, machines(*sizes), WIRING)) == expected


@given(
    st.dictionaries(st.integers(0, 150), st.integers(0, 2 * GB), min_size=1, max_size=40),
    st.lists(st.tuples(st.integers(1, 64), st.floats(0.2, 40)), min_size=1, max_size=5),
    st.integers(1, 40),
)
def test_a_placement_fits_and_a_refusals_advice_works(needs, sizes, actors):
    actors, cluster = min(actors, len(needs)), machines(*sizes)
    try:
        placement = place(needs, actors, cluster, WIRING)
    except InputError as error:
        if not (advice := re.search(r"--actors (\d+) would fit", str(error))):
            assert sum(needs.values()) + ACTOR > max(each.memory_bytes for each in cluster)
            return
        actors = int(advice[1])
        placement = place(needs, actors, cluster, WIRING)
    assert sorted(set(placement.owners)) == list(range(actors))
    used = Counter({each: ACTOR * placement.hosts.count(each) for each in cluster})
    for owner, size in zip(placement.owners, needs.values(), strict=True):
        used[placement.hosts[owner]] += size
    assert all(size <= each.memory_bytes for each, size in used.items())


@given(st.lists(st.integers(1, 16), min_size=2, max_size=3), st.integers(3, 7))
def test_no_other_share_of_trays_leaves_fewer_chips_to_the_busiest_core(cores, trays):
    def busiest(chosen):
        return max(count / cores[host] for host, count in Counter(chosen).items())

    cluster = machines(*((each, 99) for each in cores))
    chosen = hosts(place(dict.fromkeys(range(4 * trays), 0), trays, cluster, WIRING))[::4]
    assert busiest(chosen) == min(map(busiest, product(range(len(cores)), repeat=trays)))


def test_a_pod_too_large_for_this_machine_is_refused_before_ray_starts(monkeypatch, tmp_path):
    monkeypatch.setattr(
        "maiaray.emulator.runtime.backends.this_machine", lambda: machines((2, 1.25))[0]
    )
    monkeypatch.setattr(
        "maiaray.emulator.runtime.backends.open_actor_pool", lambda *_: pytest.fail("it started")
    )
    with pytest.raises(InputError, match="--actors 12 would fit, at about 4 chips each"):
        maiaray.collective("barrier", chips=48, actors="per-chip", out="run")
    assert not (tmp_path / "run").exists()


def test_auto_follows_the_cores_beyond_a_few_chips_with_values():
    cluster = machines((2, 4), (3, 8))
    assert [count_actors("auto", 96, values, cluster) for values in (False, True)] == [5, 5]
    assert [count_actors("auto", 8, values, cluster) for values in (False, True)] == [5, 8]
    assert count_actors("auto", 96, True, machines((64, 4), (3, 8))) == 10 + 3


def test_auto_takes_no_more_of_a_pod_than_its_cores_for_many_chips():
    pod = [replace(each, actors=6) for each in machines((2, 4), (8, 8))]
    assert [count_actors("auto", chips, True, pod) for chips in (4, 8, 50)] == [4, 8, 2 + 6]


def test_a_pods_actors_are_spread_by_cores():
    assert [each.node for each in spread(4, machines((2, 9), (6, 9)))] == ["0", "1", "1", "1"]
    with pytest.raises(InputError, match="--actors 3 at most"):
        spread(4, machines((2, 0.3)))

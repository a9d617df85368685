"""Pods as their system files describe them."""

from collections import Counter

import pytest

from maiaray import InputError, load_system
from maiaray.systems.wiring import Wiring


@pytest.mark.parametrize(
    ("name", "chips", "direct", "switched", "down", "up"),
    [
        ("maia200", 6144, 1000e9, 400e9, 96, 32),
        ("maia300", 12288, 850e9, 750e9, 480, 32),
        ("maia100", 2048, 450e9, 150e9, 32, 32),
    ],
)
def test_shipped_pods_have_the_published_shape(name, chips, direct, switched, down, up):
    wiring = Wiring(load_system(name))
    assert wiring.chips == chips

    def links_by_tier(node):
        found = Counter()
        for other in range(wiring.nodes):
            found[wiring.tier(other)] += wiring.links(node, other)
        return found

    of_chip = links_by_tier(chips - 1)
    assert of_chip[-1] * 50e9 == direct
    assert of_chip[0] * wiring.switched_link_bytes_per_s == switched
    assert links_by_tier(wiring.leaf(5, 1)) == Counter({-1: down, 1: up})
    assert links_by_tier(wiring.nodes - 1) == Counter({0: chips // wiring.rack_chips})


def test_every_node_is_found_by_its_name():
    wiring = Wiring(load_system("maia200", {"pod.racks": 3}))
    for node in range(wiring.nodes):
        assert list(wiring.nodes_named(wiring.name(node))) == [node]
    assert [*map(wiring.name, wiring.nodes_named("rack2"))] == [f"rack2-plane{n}" for n in range(4)]
    assert len(wiring.nodes_named("spines")) == 128


@pytest.mark.parametrize("name", ["6144", "rack128", "rack0-plane4", "spine0", "3-plane0", "", "x"])
def test_an_unknown_name_is_answered_with_the_known_ones(name):
    with pytest.raises(InputError, match="rack0-plane0 to rack127-plane3"):
        Wiring(load_system()).nodes_named(name)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("rack.trays=13", "tier-0 switch needs 136 ports"),
        ("pod.racks=129", "tier-1 switch needs 129 ports"),
        ("pod.spines=5", "each tier-1 switch the same number"),
        ("rack.uplinks=0", "at least one"),
        ("rack.planes=5", "the switches take 10 more"),
        ("switch.buffer=4KiB", "must hold a packet of 4206 B"),
    ],
)
def test_wiring_that_cannot_be_built_is_refused(override, message):
    with pytest.raises(InputError, match=message):
        load_system("maia200", [override])


@pytest.mark.parametrize("chips", [0, 6145, 1.5, [], [1, 1], [6144], [-1], "ab"])
def test_a_job_gets_only_chips_that_exist(chips):
    with pytest.raises(InputError):
        Wiring(load_system()).choose(chips)

"""The whole measurement on simulated networks: many seeds, and fleets too large for the lab."""

from pathlib import Path

import pytest

from muster.network.pathfinder import explain, schedule
from muster.network.pathfinder.matrix import LinkMatrix
from muster.network.pathfinder.search import hops
from network.simulated import Network


def named(document):
    return set(map(frozenset, document["slow_links"]))


def used(document):
    return set(map(frozenset, hops(document["ring"])))


def said(document):
    return "\n".join(explain.about_hosts(document))


@pytest.mark.parametrize("count, slow", [(5, 1), (8, 5), (16, 12)])
def test_slow_pairs_are_named_and_avoided(count, slow):
    for seed in range(15):
        network = Network(count, seed, noise=0.1)
        planted = network.slow_pairs(slow)
        found = network.find()
        assert (named(found), found["slow_hosts"]) == (planted, [])
        assert not used(found) & planted


@pytest.mark.parametrize("count", [3, 4, 8, 16])
def test_an_even_network_has_no_finding_and_keeps_its_order(count):
    for seed in range(15):
        found = Network(count, seed, noise=0.05).find()
        assert "No slow link." in said(found)
        assert found["kept_given_order"] and list(found["ring"]) == found["hosts"]


@pytest.mark.parametrize(
    "count, racks, uplink", [(8, 2, 1), (8, 2, 10), (8, 4, 1), (16, 4, 10), (64, 4, 10)]
)
def test_the_ring_enters_each_rack_once(count, racks, uplink):
    network = Network(count)
    network.alternate_racks(racks, uplink)
    found = network.find()
    assert network.crossings(found["ring"]) == racks
    assert found["after_gb_s"] > 1.8 * found["before_gb_s"]
    if uplink == 10:  # each link is fine alone
        assert not found["slow_links"]
    else:
        assert found["groups"] == [network.hosts[first::racks] for first in range(racks)]
        assert f"passes between them {racks} times" in said(found)


def test_a_slow_host_is_told_from_a_slow_link_and_best_leaves_it_out():
    network = Network(8)
    network.slow_hosts = {"h2": 1.0}
    network.pairs = {("h5", "h4"): 1.0}
    found = network.find()
    assert (found["slow_hosts"], found["slow_links"]) == (["h2"], [("h4", "h5")])
    assert len(found["ring"]) == 8
    for size in (1, 2, 3, 7):
        ring = network.find(best=size)["ring"]
        assert len(ring) == size and "h2" not in ring
        assert {"h4", "h5"} not in map(set, hops(ring))


def test_an_uplink_does_not_hide_a_slow_link_inside_a_rack():
    network = Network(16)
    network.alternate_racks(2, 1)
    network.pairs = {frozenset(("h2", "h4")): 3.0}
    assert "Slow link: h2 to h4" in said(network.find())


def test_best_stays_inside_one_rack():
    network = Network(12)
    network.alternate_racks(2, 1)
    assert network.crossings(network.find(best=5)["ring"]) == 0


def test_broken_pairs_are_routed_around_and_an_isolated_host_is_left_out():
    network = Network(6)
    network.pairs = {frozenset(("h0", "h1")): 0.0}
    network.slow_hosts = {"h4": 0.0}
    found = network.find()
    assert list(found["unusable_hosts"]) == ["h4"]
    assert len(found["ring"]) == 5 and not used(found) & set(network.pairs)
    assert found["ring"][0] not in ("h0", "h1")  # every rank must reach the first
    assert "Cannot connect: h0 to h1 (timed out)." in said(found)
    assert not explain.went_well(found)


def test_it_says_when_no_ring_connects():
    network = Network(3)
    network.pairs = {frozenset(("h0", "h1")): 0.0}
    found = network.find()
    assert "No ring avoids" in said(found) and not explain.went_well(found)


@pytest.mark.parametrize("after", [0, 5, 11, 12])
def test_a_host_that_is_lost_midway_is_left_out_and_blames_no_link(after):
    network = Network(6)
    network.pairs = {frozenset(("h0", "h1")): 1.0}
    network.dies = "h3", after
    found = network.find()
    assert found["unusable_hosts"] == {"h3": "was lost"}
    assert named(found) == set(network.pairs) and len(found["ring"]) == 5


def test_a_large_fleet_takes_no_more_rounds_than_a_small_one():
    network = Network(256)
    network.pairs = {frozenset(("h7", "h8")): 1.0}
    found = network.find()
    assert len(network.measured) < 2 * 32 + 16
    assert named(found) == set(network.pairs) and not used(found) & named(found)
    assert "of 32,640 pairs" in said(found)


@pytest.mark.parametrize(("rate", "finding"), [(0.0, "Cannot connect"), (1.0, "Slow link")])
def test_a_fault_that_only_a_ring_meets_is_reported_and_avoided(rate, finding):
    network = Network(40)
    sampled = {frozenset(pair) for pairs in schedule.rounds(network.hosts, 3) for pair in pairs}
    network.pairs = {frozenset(("h7", "h8")): 1.0}
    found = network.find(rounds=3)
    unseen = used(found) - sampled
    network.pairs |= dict.fromkeys(unseen, rate)
    network.chance.seed(0)
    found = network.find(rounds=3)
    assert unseen and named(found) == set(network.pairs) and finding in said(found)
    assert not used(found) & named(found)


@pytest.mark.parametrize("count", [9, 100])
def test_a_spent_budget_still_gives_a_whole_ring(count):
    network = Network(count)
    found = network.find(budget=0)
    assert len(network.measured) < 20
    assert sorted(found["ring"]) == sorted(network.hosts) and explain.went_well(found)


def test_saved_measurements_are_not_taken_again():
    network = Network(8)
    planted = network.slow_pairs(3)
    matrix = LinkMatrix(network.hosts)
    matrix.load(network.find(), Path("paths.json"))
    network.measured.clear()
    assert named(network.find(matrix)) == planted
    assert {len(hops) for hops in network.measured} == {8}  # only ring trials

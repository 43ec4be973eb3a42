"""`network.order`."""

import json
from pathlib import Path

import pytest

import muster
from muster.core.errors import InputError
from muster.network.pathfinder import saved
from muster.network.pathfinder.order import arrange
from muster.network.pathfinder.search import hops
from network.simulated import Network

ORDER = ["local2", "local0", "local1"]


def measured(network, **settings):
    document = json.loads(json.dumps(network.find(**settings)))
    return saved.host_order(document, Path("paths.json"), "")


def test_any_subset_of_the_hosts_avoids_the_slow_pairs():
    for seed in range(10):
        network = Network(10, seed)
        planted = network.slow_pairs(3)
        order = measured(network)
        assert tuple(arrange(order, network.hosts)) == order.ring
        for size in (7, 8, 9):
            some = network.chance.sample(network.hosts, size)
            for ring in (arrange(order, some), arrange(order, network.hosts, size)[:size]):
                assert len(set(ring)) == size
                assert not set(map(frozenset, hops(ring))) & planted


def test_a_slow_host_is_the_last_choice():
    network = Network(6)
    network.slow_hosts = {"h0": 1.0}
    for order in (measured(network), measured(network, best=4)):
        assert "h0" not in arrange(order, network.hosts, 5)[:5]
        assert "h0" in arrange(order, network.hosts)


@pytest.mark.parametrize(
    "name, content",
    [
        ("paths.json", json.dumps({"ring": ORDER}).encode("utf-16")),
        ("ring.txt", "".join(f"{host} slots=8\r\n" for host in ORDER)),
    ],
    ids=["json", "hostfile"],
)
def test_a_run_follows_the_file_and_another_order_is_another_run(project, name, content):
    project.write(name, content)
    project.experiment(cluster={"local": 3, "network": {"order": name}}, run="true")
    (run,) = project.run("--json").runs
    assert run["hosts"] == ORDER
    project.write(name, json.dumps({"ring": ORDER[::-1]}))
    (other,) = project.run("--json").runs
    assert other["hosts"] == ORDER[::-1] and other["id"] != run["id"]


@pytest.mark.parametrize(
    "document, message",
    [
        ({"ring": ["local0", "gpu7"]}, "The file lacks local1. Only the file has gpu7."),
        ({"ring": [], "finished": False}, "unfinished"),
        ({"ring": ["local0", "local1", "local0"]}, "local0 is listed twice"),
        ({"ring": [0, 1], "devices": [0, 1]}, "the devices of one host"),
        ({"ring": ORDER, "links": [{"from": "local0"}]}, "damaged"),
        ({"ring": ORDER, "format": 99}, "newer Muster"),
    ],
)
def test_a_file_that_does_not_fit_is_refused(project, document, message):
    project.write("paths.json", json.dumps(document))
    file = project.experiment(cluster={"local": 2, "network": {"order": "paths.json"}}, run="true")
    with pytest.raises(InputError, match=message):
        muster.dry_run(file)

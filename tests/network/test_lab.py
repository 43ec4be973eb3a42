"""`muster net path` on hosts with shaped links. The rates are far below what a busy CPU carries."""

import json
import os
import random
import signal

import pytest

from lab.machine import wait_for
from muster.network.pathfinder.search import hops
from project import finish

FAST, SLOW = 200, 20  # Mbit/s
HOSTS = [f"n{number}" for number in range(1, 9)]


def path(site, hosts, *flags, status=0):
    flags = ("--out", "paths.json", "--duration", "150ms", "--json", *flags)
    return site.muster("net", "path", "-w", hosts, *flags, status=status)


def pairs(listed):
    return set(map(frozenset, listed))


def test_slow_pairs_are_named_and_avoided(site, links):
    chance = random.Random(9)
    planted = pairs([chance.choice(hops(HOSTS)), *(chance.sample(HOSTS, 2) for _ in range(3))])
    links.cap_pairs(40)
    for pair in planted:
        links.slow_pair(*pair, 4)
    found = path(site, "n[1-8]", "--write-hostfile", "ring.txt", "--slots", 8).json
    assert (pairs(found["slow_links"]), found["slow_hosts"]) == (planted, [])
    assert not pairs(hops(found["ring"])) & planted
    assert found["after_gb_s"] > 3 * found["before_gb_s"]
    assert (found["transport"], len(found["links"])) == ("tcp", 56)
    assert all(link["latency_us"] > 0 for link in found["links"])
    assert (site.folder / "ring.txt").read_text() == "".join(
        f"{h} slots=8\n" for h in found["ring"]
    )


@pytest.mark.parametrize("uplink", [SLOW, FAST], ids=["thin", "fine alone"])
def test_the_ring_crosses_a_shared_uplink_only_twice(site, links, uplink):
    hosts = HOSTS[:6]
    links.cap_pairs(FAST)
    links.second_rack(hosts[1::2], uplink)
    found = path(site, "n[1-6]").json
    racks = [hosts.index(host) % 2 for host in found["ring"]]
    assert sum(one != other for one, other in hops(racks)) == 2
    assert found["after_gb_s"] > 1.5 * found["before_gb_s"]
    assert len(found["slow_links"]) == (9 if uplink == SLOW else 0)


def test_an_even_network_has_no_slow_link_and_an_interrupted_measurement_goes_on(site, links, lab):
    links.cap_pairs(FAST)
    file = site.folder / "paths.json"
    process = site.start("net", "path", "-w", "n[1-6]")
    wait_for(file.exists, 90)
    assert lab["n1"].sh("ss -Hltn 'sport != 22'")
    os.kill(process.inner, signal.SIGINT)
    assert "goes on from here" in finish(process, 130).err
    earlier = json.loads(file.read_text())
    assert earlier["finished"] is False

    done = site.muster("net", "path", "-w", "n[1-6]", "--duration", "150ms")
    assert f"Going on from {len(earlier['links'])} saved measurements" in done.err
    assert "No slow link." in done.out and "Ring: n[1-6]" in done.out
    assert "GB/s from each row to each column" in done.out
    assert (site.folder / "paths.html").read_text().count('<td class="level') == 30
    assert not lab["n1"].sh("ss -Hltn 'sport != 22'")
    wait_for(lambda: not lab.job_processes(), what="the agents to end")


def test_a_real_all_reduce_avoids_a_slow_host_a_slow_pair_a_firewall_and_a_dead_host(
    site, links, lab
):
    links.cap_pairs(40, HOSTS[:5])
    for pair in (*(("n3", other) for other in ("n1", "n2", "n4", "n5")), ("n4", "n5")):
        links.slow_pair(*pair, 4)
    links.block_pair("n1", "n2", "reject")
    # So that n1 hears of the refusal at once, while n2 has to give up waiting.
    lab["n1"].sh("nft insert rule inet block_n2 in ip protocol icmp accept")
    site.write("cluster.yaml", "hosts: [n1, n2, n3, n4, n5, {host: n6, port: 2}]")
    done = site.muster("net", "path", "--best", 4, "--duration", "150ms", "--json", status=1)
    found = done.json
    assert (found["slow_hosts"], found["broken_links"]) == (["n3"], [["n1", "n2"]])
    assert list(found["unusable_hosts"]) == ["n6"]
    assert sorted(found["ring"]) == ["n1", "n2", "n4", "n5"]
    assert found["slow_links"] == [["n1", "n2"], ["n4", "n5"]]
    assert not pairs(hops(found["ring"])) & pairs(found["slow_links"])
    assert "Cannot connect: n1 to n2" in done.err and "Slow host: n3" in done.err

    site.experiment(
        cluster={"hosts": "n[1-5]", "network": {"order": "paths.json"}},
        nodes=4,
        run="python -m muster_workloads.collectives -b 1M -e 4M -n 1 --warmup 0",
        timeout="150s",
    )
    assert site.run("--json").runs[0]["hosts"] == found["ring"]
    # The best of three sizes is compared, because a busy machine can only slow one down.
    assert max(float(row["busbw_gb_s"]) for row in site.rows("records.csv")) > 0.8 * 40 / 8000


def test_it_measures_through_torch_distributed(site, links, lab):
    links.cap_pairs(FAST, HOSTS[:4])
    links.slow_pair("n2", "n3", SLOW, both_ways=False)
    site.write("env.sh", "true")
    site.write("cluster.yaml", "hosts: n[1-4]\nsetup: source env.sh")
    found = path(site, "n[1-4]", "--transport", "torch", "--duration", "400ms").json
    assert found["transport"] == "torch.distributed (gloo)"
    assert found["slow_links"] == [["n2", "n3"]]
    assert {"n2", "n3"} not in pairs(hops(found["ring"]))
    rates = {(link["from"], link["to"]): link["gb_s"] * 8000 for link in found["links"]}
    assert rates["n2", "n3"] < 2 * SLOW < rates["n3", "n2"]
    wait_for(lambda: not lab.job_processes(), what="the ranks to end")


def test_two_hosts_get_a_plain_answer_and_a_true_figure(site, links):
    links.slow_pair("n1", "n2", SLOW)
    done = path(site, "n2,n1", "--duration", "1s")
    assert done.json["ring"] == ["n2", "n1"] and "only one order" in done.err
    assert all(0.5 < link["gb_s"] * 8000 / SLOW < 1.3 for link in done.json["links"])

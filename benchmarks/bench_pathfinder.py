"""The pathfinder's speed, and what its ring is worth.

- 16 lab hosts with three slow pairs are measured and solved, beside one pair alone. Both are whole
  commands over open SSH connections, and the time of the ring trials is taken off.
- A gloo all-reduce of 8 MiB runs on 8 hosts: with no slow pair, and then with three, in the given
  order and on the ring. Each figure is the better of two runs.
- The search gets 1,024 simulated nodes with a planted ring among decoys: once with every pair's
  rate, and once with 32 links a node, as sampling leaves them.

The lab's links are capped far below what the CPU carries, so that hosts do not compete for it.
"""

import random
import tempfile
import time
from pathlib import Path

from harness import report, seconds
from lab import Lab, why_no_lab
from lab.links import Links
from muster.network.pathfinder.search import widest_ring
from network.simulated import planted_ring
from project import Project

FAST, SLOW = 200, 20  # Mbit/s
SLOW_PAIRS = [["n1", "n2"], ["n3", "n7"], ["n5", "n6"]]


def search():
    for what, others in (("every pair", None), ("32 links a node", 32)):
        rates, planted = planted_ring(1024, random.Random(1), others)
        began = time.perf_counter()
        found = widest_ring(rates)
        taken = time.perf_counter() - began
        assert found.worst >= planted
        report(f"A planted ring among 1,024 nodes, {what}", taken, "s", at_most=10)


def path(site, hosts):
    found = {}
    command = ("net", "path", "-w", hosts, "--out", "paths.json", "--fresh", "--json")
    taken = seconds(lambda: found.update(site.muster(*command).json))
    return taken - found["ring_trial_seconds"], found


def all_reduce_ms(site, **network):
    site.experiment(
        cluster={"hosts": "n[1-8]", "network": network},
        run="python -m muster_workloads.collectives -b 8M -e 8M --warmup 1 -n 1",
        reuse=False,
    )
    return min(site.run("--json").runs[0]["metrics"]["time_us"] for _ in range(2)) / 1000


def in_the_lab():
    with Lab(hosts=16) as lab, Links(lab) as links:
        site = Project(Path(tempfile.mkdtemp(dir=lab.shared)), lab)
        site.muster("exec", "-w", "n[1-16]", "--", "true")
        links.cap_pairs(FAST)
        even = all_reduce_ms(site)
        for pair in SLOW_PAIRS:
            links.slow_pair(*pair, SLOW)

        pair, one = sorted((path(site, "n[9-10]") for _ in range(3)), key=lambda p: p[0])[1]
        whole, found = path(site, "n[1-16]")
        assert found["slow_links"] == SLOW_PAIRS
        trials = found["ring_trial_seconds"]
        detail = f"{whole:.1f} s against {pair:.2f} s; the ring trials took {trials:.1f} s more"
        report("16 hosts against one pair", whole / pair, at_most=20, detail=detail)
        whole, pair = found["seconds"] - trials, one["seconds"]
        detail = f"{whole:.1f} s against {pair:.2f} s"
        report("The same, without starting the command", whole / pair, at_most=20, detail=detail)

        path(site, "n[1-8]")
        given, ring = all_reduce_ms(site), all_reduce_ms(site, order="paths.json")
        detail = f"{ring:.0f} ms against {even:.0f} ms; {given:.0f} ms in the given order"
        what = "All-reduce on the ring, against no slow pair"
        report(what, 100 * even / ring, "%", at_least=80, detail=detail)


if __name__ == "__main__":
    search()
    if reason := why_no_lab():
        raise SystemExit(reason)
    in_the_lab()

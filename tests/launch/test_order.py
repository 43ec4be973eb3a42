"""`network.order` under each launcher, over SSH and on Slurm."""

import json

RING = ["n2", "n3", "n1"]
SHOW = """
import os, socket
print("at", socket.gethostname(), *open(os.environ["MUSTER_HOSTFILE"]).read().split()[::2])
"""


def test_every_launcher_follows_the_order(cluster):
    cluster.write("paths.json", json.dumps({"ring": [*RING, "n9"]}))
    cluster.write("cluster.yaml", "hosts: n[1-3]\nnetwork: {order: paths.json}")
    cluster.write("show.py", SHOW)
    variants = {name: {"launcher": name} for name in ("torch", "node", "mpi", "none")}
    variants["torchrun"] = {"launcher": "torchrun", "run": "show.py"}
    cluster.experiment(run="python show.py", ranks_per_node=1, variants=variants)
    for run in cluster.run("--json").runs:
        assert run["hosts"] == RING
        for rank, host in enumerate(RING[:1] if run["params"]["variant"] == "none" else RING):
            assert f"at {host} {' '.join(RING)}\n" in cluster.log(run["id"], rank).read_text()

"""Training on Slurm's nodes, and losing one of them."""

import os

from lab.machine import wait_for
from project import finish

GPT = "python -m muster_workloads.gpt --steps 5 --hidden 32 --global-batch 4"
FIRST_ATTEMPT_WAITS = """
    cd "$MUSTER_RUN_DIR"; echo "$MUSTER_HOST" >> been-$RANK
    if [ $MUSTER_ATTEMPT = 0 ]; then sleep 100; fi
"""


def start(site, name, **keys):
    site.experiment(run=FIRST_ATTEMPT_WAITS, nodes=2, name=name, **keys)
    process = site.start("run", "experiment.yaml", "--json")
    wait_for(
        lambda: len(list(site.folder.glob(f"results/{name}/runs/*/work/been-*"))) == 2,
        60,
        "the ranks",
    )
    return process


def test_one_file_gives_the_same_losses_over_ssh_and_on_slurm(slurm, site):
    site.write("ssh.yaml", "hosts: n3,n4")
    site.experiment(run=GPT, nodes=2)
    sshd = slurm.lab.start_sshd(slurm.lab["n3"])
    try:
        site.run("-c", "ssh.yaml")
    finally:
        os.kill(sshd.inner, 15)
    over_ssh = [row["loss"] for row in site.rows("records.csv")]
    assert "Submitted job" in site.run().err
    assert [row["loss"] for row in site.rows("records.csv")] == over_ssh and len(over_ssh) == 5


def test_a_power_loss_names_the_node_and_a_spare_replaces_it(slurm, site):
    """Two jobs share the node: one has a spare in its allocation, and the other has none."""
    before, victim = slurm.jobs("all").keys(), slurm.lab["n2"]
    slurm.wait_until_idle()
    options = ["--no-requeue", "--nodelist=n[1-2]"]
    spared = start(site, "spared", spares=1, host_timeout="5s", slurm={"memory": "500M"})
    bare = start(site, "bare", slurm={"memory": "500M", "options": options})
    slurm.lab.power_off(victim)
    try:
        slurm.admin("scontrol update nodename=n2 state=down reason=test")
        (saved,), (lost,) = finish(spared).runs, finish(bare, 1).runs
    finally:
        slurm.power_on(victim)
        slurm.admin("scontrol update nodename=n2 state=resume", check=False)
    assert (lost["failure"]["cause"], lost["failure"]["host"]) == ("host-lost", "n2")
    assert (saved["status"], saved["attempts"], saved["hosts"]) == ("ok", 2, ["n1", "n3"])
    been = site.folder / "results/spared/runs" / saved["id"] / "work/been-1"
    assert been.read_text().split() == ["n2", "n3"]
    assert len(slurm.jobs("all").keys() - before) == 2
    slurm.wait_until_idle()

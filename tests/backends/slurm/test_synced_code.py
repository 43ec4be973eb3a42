"""`sync:` in a batch job, where the controller has no packages and srun carries no bulk data."""

import os


def test_the_code_reaches_nodes_that_do_not_share_their_storage(slurm, site):
    size = 4 << 20
    site.write("weights", os.urandom(size))
    site.write("cluster.yaml", "slurm: {partition: main}\nstorage: ~/own\n")
    site.experiment(nodes=3, sync=True, run="pwd; wc -c <weights")

    def sent():
        return int(slurm.lab["n1"].sh("cat /sys/class/net/eth0/statistics/tx_bytes"))

    before, done = sent(), site.run("--json")
    assert sent() - before < 1.5 * size and "direct copies" not in done.err
    (copy,) = slurm.lab["n3"].home.glob("own/.muster/code/*/0/weights")
    assert copy.read_bytes() == (site.folder / "weights").read_bytes()
    folder, count = site.log(done.runs[0]["id"], 2).read_text().split()
    assert "/own/.muster/code/" in folder and int(count) == size

"""The pathfinder on Slurm, where the nodes have no sshd."""

from lab.links import Links
from project import finish


def test_links_are_measured_in_an_allocation_and_a_batch_job_follows_the_ring(slurm, site):
    with Links(slurm.lab) as links:
        links.cap_pairs(200, ["n1", "n2", "n3"])
        links.slow_pair("n1", "n2", 10)
        command = ("net", "path", "--best", "2", "--duration", "150ms", "--json")
        found = finish(slurm.salloc("-N3", *command, cwd=site.folder)).json
    assert found["slow_links"] == [["n1", "n2"]] and "n3" in found["ring"]

    site.write("cluster.yaml", "slurm: {partition: main}\nnetwork: {order: paths.json}")
    site.experiment(run="hostname", nodes=3, ranks_per_node=1)
    (run,) = site.run("--json").runs
    assert run["hosts"][:2] == found["ring"] != ["n1", "n2"]
    assert [site.log(run["id"], rank).read_text().strip() for rank in range(3)] == run["hosts"]

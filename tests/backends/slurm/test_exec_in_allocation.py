"""`muster exec` on nodes that have no sshd."""

from project import finish


def test_exec_reaches_an_allocations_nodes_through_srun(slurm, site):
    script = "hostname; seq 30000 >&2; case $MUSTER_HOST in n2) exit 255;; n3) sleep 901;; esac"
    process = slurm.salloc("-N3", "exec", "--json", "--timeout", "4s", script, cwd=site.folder)
    found = finish(process, 1).json["hosts"]
    assert [(host["stdout"], host["exit"]) for host in found.values()] == [
        ("n1\n", 0),
        ("n2\n", 255),
        ("n3\n", None),
    ]
    assert found["n1"]["stderr"].split() == [str(number) for number in range(1, 30001)]
    assert found["n3"]["error"] == "n3 timed out after 4s"
    assert not slurm.lab.job_processes(*slurm.nodes)

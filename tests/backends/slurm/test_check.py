"""The commands that look at hosts, inside an allocation, where there is no ssh."""

from project import finish


def test_check_and_net_env_reach_the_nodes_through_srun(slurm, site):
    flags = "--json", "--only", "tcp,mtu,clock,job-environment"
    findings = finish(slurm.salloc("-N2", "check", *flags, cwd=site.folder)).json["findings"]
    assert [finding["status"] for finding in findings] == ["ok"] * 8
    hosts = finish(slurm.salloc("-N2", "net", "env", "--json", cwd=site.folder)).json
    assert [hosts[name]["GLOO_SOCKET_IFNAME"] for name in ("n1", "n2")] == ["eth0", "eth0"]

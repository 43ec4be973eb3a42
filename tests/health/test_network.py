"""`muster net env`, and a job with no network setting, on hosts with a confusing network.

Besides the lab's eth0, all have a docker0 with the same address, and share a second network on
which each interface has another name. Each host's own name is at 127.0.1.1.
"""

import pytest

from health.fakes import write_port
from lab.links import Links

NAMES = {"n1": "ens5", "n2": "bond0", "n3": "enp3s0", "n4": "ens5"}
JOB = """
    import os, torch, torch.distributed as dist

    dist.init_process_group("gloo")
    total = torch.ones(1)
    dist.all_reduce(total)
    print("total", total.item(), "over", os.environ["GLOO_SOCKET_IFNAME"])
    dist.destroy_process_group()
"""


@pytest.fixture(scope="module", autouse=True)
def confusion(own_lab):
    own_lab.switch.sh("ip link add br1 up type bridge")
    for number, host in enumerate(own_lab.hosts, start=1):
        own_lab.plug(host, NAMES[host.name], f"198.19.0.{number}/24", "br1")
        host.sh("ip link add docker0 up type bridge; ip addr add 198.19.17.1/24 dev docker0")


def interfaces(stage, *flags):
    hosts = stage.project.muster("net", "env", "--json", *flags).json
    return {host: variables["GLOO_SOCKET_IFNAME"] for host, variables in hosts.items()}


def test_a_torch_job_needs_no_setting(stage):
    stage.firewall("n1")  # of eth0, over which ssh comes
    stage.project.write("job.py", JOB)
    stage.project.experiment(run="python job.py", nodes=3)
    (run,) = stage.project.run("--json").runs
    for rank, host in enumerate(run["hosts"]):
        assert f"total 3.0 over {NAMES[host]}" in stage.project.log(run["id"], rank).read_text()


def test_check_warns_of_the_address_that_all_have(stage):
    found = stage.check("--only", "addresses,tcp")
    shared = "warn: docker0 has the address 198.19.17.1 on n[1-4]\n"
    assert found == {(host, "addresses"): shared for host in NAMES}


def test_the_faster_network_wins_and_the_script_gives_each_host_its_own(stage):
    with Links(stage.lab) as links:
        links.cap_pairs(20)
        assert interfaces(stage) == NAMES
        script = stage.project.write("env.sh", stage.project.muster("net", "env", "--shell").out)
    said = stage.lab["n2"].sh(f". {script}; echo $NCCL_SOCKET_IFNAME $OMPI_MCA_btl_tcp_if_include")
    assert said == "bond0 198.19.0.0/24\n"


def test_a_network_that_one_host_is_cut_off_from_is_not_used(stage):
    stage.do("n3", "ip link set enp3s0 down", "ip link set enp3s0 up")
    with Links(stage.lab) as links:
        links.cap_pairs(20)
        assert set(interfaces(stage).values()) == {"eth0"}


def test_the_users_own_setting_wins_and_is_checked_on_each_host(stage):
    stage.project.write("cluster.yaml", "hosts: n[1-4]\nenv: {GLOO_SOCKET_IFNAME: ens5}")
    assert interfaces(stage, "-w", "n1,n4") == {"n1": "ens5", "n4": "ens5"}
    found = stage.project.muster("net", "path", "-w", "n1,n4", "--duration", "10ms", "--json").json
    assert found["interfaces"] == ["ens5"] and found["after_gb_s"] > 0
    done = stage.project.muster("net", "env", status=1)
    assert "n2 has no interface for GLOO_SOCKET_IFNAME=ens5" in done.err
    assert "set in your `env`" in done.out
    stage.project.experiment(run="true")
    failure = stage.project.run("--json", status=1).runs[0]["failure"]
    assert (failure["cause"], failure["host"]) == ("network", "n2")


def test_each_host_gets_its_own_adapters_and_check_sees_their_faults(stage):
    for name in NAMES:
        root = stage.sys_class(name)
        write_port(root, "mlx5_0")
        write_port(root, "mlx5_1", state="1: DOWN" if name == "n2" else "4: ACTIVE")
        write_port(root, "mlx5_10", link="Ethernet", rate=100)
    write_port(root, "mlx5_0", **{"counters/symbol_error": 5000})
    hosts = stage.project.muster("net", "env", "--json").json
    assert hosts["n1"]["NCCL_IB_HCA"] == "=mlx5_0:1,mlx5_1:1"
    stage.project.experiment(run="echo $NCCL_IB_HCA", nodes=2)
    (run,) = stage.project.run("--json").runs
    assert stage.project.log(run["id"], 1).read_text() == "=mlx5_0:1\n"
    stage.project.write("cluster.yaml", "hosts: n[1-4]\nsetup: ulimit -l 64")
    found = stage.check("--only", "rdma-*,memlock", status=1)
    for name in NAMES:
        assert found.pop((name, "memlock")).startswith("fail: a job can lock 64 KiB")
    assert found == {
        ("n2", "rdma-ports"): "fail: mlx5_1:1 is down (Polling), and up on the other hosts\n",
        ("n4", "rdma-errors"): "warn: mlx5_0:1 has counted symbol_error 5,000\n",
    }

"""Hosts as they really are: noisy, old, oddly named, oddly wired, or not there."""

import json

import pytest

from lab import HOME, USER
from lab.machine import REPOSITORY
from project import Project

ALL_REDUCE = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
total = torch.ones(1)
dist.all_reduce(total)
print(f"sum={total.item()}")
dist.destroy_process_group()
"""
AWKWARD = [
    "two words",
    'it\'s "quoted"',
    "$(touch pwned) `touch pwned` $HOME ${x",
    "line\nbreak\n",
    "日本語 עברית 🙂",
    "back\\slash\\",
    "* ? [a] ~ ! # ; & | <",
    "",
]


@pytest.fixture
def own(new_lab):
    return Project(new_lab.shared, new_lab)


def check_values_arrive(project, cluster):
    project.write(
        "show.py", "import json, os, sys; print(json.dumps([*sys.argv[1:], os.environ['V']]))"
    )
    project.experiment(
        cluster=cluster,
        run="python show.py {{ v }} '{{ v }}' \"{{ v }}\"",
        sweep={"v": AWKWARD},
        env={"V": "{{ v }}"},
    )
    runs = project.run("--json").runs
    for run, value in zip(runs, AWKWARD, strict=True):
        assert run["params"]["v"] == value
        assert json.loads(project.log(run["id"], rank=1).read_text()) == [value] * 4
    assert not (project.folder / "pwned").exists()
    return runs


def test_values_arrive_unchanged_past_a_noisy_login(own, new_lab):
    noise = "echo Welcome; printf 'no newline\\0\\365'; echo Oops >&2\n"
    noise += "(while echo tick; do sleep .01; done &)\n"
    for host in new_lab.hosts:
        host.write(f"{HOME}/.bashrc", noise)
    check_values_arrive(own, {"hosts": "n[1-2]"})


def test_the_agent_runs_on_python_3_6(shared):
    python = REPOSITORY / ".lab/python3.6/bin/python3"
    if not python.exists():
        pytest.skip("there is no Python 3.6; `make lab` installs it with micromamba or conda")
    runs = check_values_arrive(shared, {"hosts": "n[1-2]", "ssh": {"python": str(python)}})
    assert shared.record(runs[0]["id"])["versions"]["nodes"]["n2"]["python"].startswith("3.6.")


def test_aliases_users_and_ipv6_meet_at_a_real_address(own, new_lab):
    new_lab.switch.sh("ip link add br1 up type bridge")
    for number, machine in enumerate([new_lab.controller, new_lab["n3"]], start=1):
        new_lab.plug(machine, "six", f"2001:db8::{number}/64", "br1")
    for host in new_lab.hosts:
        host.sh("ip link add docker0 up type bridge; ip addr add 198.19.0.1/24 dev docker0")
        host.sh("ip link add d0 up master docker0 type veth peer name d1; ip link set d1 up")
    new_lab["n2"].sh("ip link set eth0 down; ip link set eth0 name ens5; ip link set ens5 up")
    new_lab.controller.write(
        f"{HOME}/.ssh/config", f"Host first\n HostName {new_lab['n1'].address}\n"
    )
    own.write("job.py", ALL_REDUCE)
    own.experiment(
        run="echo $MASTER_ADDR $GLOO_SOCKET_IFNAME; python job.py", metrics={"sum": r"sum=(\S+)"}
    )
    done = own.run("--json", "-w", f"first,{USER}@n2,2001:db8::2")
    (run,) = done.runs
    assert run["metrics"] == {"sum": 3}
    assert run["hosts"] == ["first", "n2", "2001:db8::2"]
    firsts = [own.log(run["id"], rank).read_text().splitlines()[0] for rank in range(3)]
    assert firsts == [f"{new_lab['n1'].address} {name}" for name in ("eth0", "ens5", "eth0")]
    assert "2001:db8::2: first contact" in done.err


def test_nodes_meet_on_the_network_that_works(own, new_lab):
    new_lab.switch.sh("ip link add br1 up type bridge")
    for number, host in enumerate(new_lab.hosts[:2], start=1):
        new_lab.plug(host, "fast", f"198.19.1.{number}/24", "br1")
    new_lab["n1"].sh(
        "nft add table inet t; nft add chain inet t in '{ type filter hook input priority 0; }';"
        f"nft add rule inet t in ip saddr {new_lab['n2'].address} drop"
    )
    own.experiment(cluster={"hosts": "n[1-2]"}, run="echo $MASTER_ADDR $NCCL_SOCKET_IFNAME")
    (run,) = own.run("--json").runs
    assert [own.log(run["id"], rank).read_text() for rank in (0, 1)] == ["198.19.1.1 fast\n"] * 2

    new_lab["n1"].sh("nft flush chain inet t in; nft add rule inet t in tcp dport != 22 reject")
    failure = own.run("--json", "--fresh", status=1).runs[0]["failure"]
    assert (failure["cause"], failure["host"]) == ("network", "n2")
    assert "cannot connect to n1" in failure["message"]


def test_a_jump_host_and_a_port_are_used(own, new_lab):
    new_lab.start_sshd(new_lab["n2"], port=2222)
    new_lab.controller.sh(f"ip route add unreachable {new_lab['n2'].address}")
    own.experiment(
        cluster={"hosts": [{"host": "n2", "port": 2222}], "ssh": {"jump": "n1"}},
        run="echo $SSH_CONNECTION",
    )
    (run,) = own.run("--json").runs
    source, _, _, port = own.log(run["id"]).read_text().split()
    assert (source, port) == (new_lab["n1"].address, "2222")


def test_each_kind_of_bad_host_has_its_own_message(own, new_lab):
    def message(*arguments):
        done = own.run("--json", *arguments, status=1)
        assert done.runs[0]["failure"]["message"] in done.err
        return done.err

    own.experiment(run="touch ran")
    assert "198.18.9.9 is unreachable" in message("-w", "n1,198.18.9.9")
    assert "nosuch is unreachable: ssh: Could not resolve" in message("-w", "nosuch")
    assert "n1 refused the login" in message("-w", "nobody@n1")
    assert "n1 has no working folder /nowhere" in message("-w", "n1", "--set", ".workdir=/nowhere")

    wrong = f"n2 {new_lab.host_key(new_lab['n1'])}\n"
    new_lab.controller.write(f"{HOME}/.ssh/known_hosts", wrong)
    changed = message("-w", "n2")
    assert "the host key of n2 has changed" in changed
    assert "ssh-keygen -R n2" in changed

    new_lab["n3"].write(f"{HOME}/.bashrc", "PATH=~/bin\n")
    new_lab["n3"].sh("mkdir ~/bin; ln -s /bin/sh ~/bin/sh", user=True)
    assert "n3 has no python3" in message("-w", "n3")
    assert not (own.folder / "ran").exists()


def test_a_bad_host_is_passed_over_when_there_are_enough(shared):
    shared.experiment(cluster={"hosts": ["nosuch", "n2", "n1"]}, nodes=2, run="true")
    done = shared.run("--json")
    assert done.runs[0]["hosts"] == ["n2", "n1"]
    assert "Passed over: nosuch is unreachable" in done.err


def test_a_shared_connection_to_a_rebooted_host_is_replaced(own, new_lab):
    own.experiment(cluster={"hosts": "n1"}, run="true", reuse=False)
    own.run()
    new_lab.power_off(new_lab["n1"])
    new_lab.power_on(new_lab["n1"])
    assert own.run("--json").runs[0]["status"] == "ok"


def test_the_active_environment_is_used_where_it_exists(shared, lab):
    lab["n1"].write(f"{HOME}/env/bin/python", "#!/bin/sh\necho from the env\n", 0o755)
    lab["n1"].write(f"{HOME}/env/etc/conda/activate.d/x.sh", "export HOOKED=yes\n")
    shared.experiment(
        cluster={"hosts": "n[1-2]"}, run='command -v python3 python | tail -1; echo "$HOOKED"'
    )
    for variable, hooked in (("VIRTUAL_ENV", ""), ("CONDA_PREFIX", "yes")):
        env = {"VIRTUAL_ENV": "", variable: f"{HOME}/env"}
        (run,) = shared.run("--json", "--fresh", env=env).runs
        assert shared.log(run["id"], 0).read_text() == f"{HOME}/env/bin/python\n{hooked}\n"
        assert shared.log(run["id"], 1).read_text().startswith("/usr/")

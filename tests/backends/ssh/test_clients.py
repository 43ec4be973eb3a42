"""Old and new OpenSSH clients."""

import os
import shutil

import pytest

from lab import HOME, Lab
from lab.machine import REPOSITORY
from lab.software import need
from muster.backends.ssh.errors import was_dropped
from muster.fleet.transport import NoHello
from project import Project

CLOSED = "Connection closed by UNKNOWN port 65535\r\n"
CONFIG = "Host n* !n33\n ProxyJump gate\nHost gate\n HostName n33\n HostKeyAlias n33\n Port 2201\n"
# As before 7.6.
OLD_CLIENT = """#!/bin/sh
case $* in *accept-new*) echo 'command-line line 0: unsupported option "accept-new".' >&2; exit 255
esac
exec {} "$@"
"""


@pytest.mark.parametrize(
    ("said", "again"),
    [
        ("Connection closed by 192.0.2.1 port 22\r\n", True),
        ("Connection reset by 192.0.2.1 port 22\r\n" + CLOSED, True),
        ("banner exchange: Connection to UNKNOWN port 65535: Broken pipe\r\n", True),
        ("ssh_dispatch_run_fatal: Connection to 192.0.2.1 port 22: Broken pipe\r\n", True),
        ("banner exchange: Connection to 192.0.2.1 port 22: invalid format\r\n", False),
        ("channel 0: open failed: connect failed: No route to host\r\n" + CLOSED, False),
        ("me@gate: Permission denied (publickey).\r\n" + CLOSED, False),
    ],
)
def test_only_a_dropped_login_is_tried_again(said, again):
    assert was_dropped(NoHello(255, said)) == again


def test_a_client_without_accept_new_logs_in_to_known_hosts_only(unshared):
    ssh = unshared.write("bin/ssh", OLD_CLIENT.format(shutil.which("ssh")), 0o755)
    unshared.write("cluster.yaml", "hosts: n1")
    env = {"PATH": f"{ssh.parent}:{os.defpath}"}
    assert "n1" in unshared.muster("exec", "hostname", env=env).out
    unshared.write("cluster.yaml", "hosts: n1\nssh: {options: [HostKeyAlias=stranger]}")
    assert "host key is not known" in unshared.muster("exec", "true", env=env, status=1).text


@pytest.fixture(scope="module")
def behind_a_jump_host(lab_available):
    with Lab(hosts=33) as lab:
        lab.start_sshd(lab["n33"], 2201, "MaxStartups 3")
        lab.controller.write(f"{HOME}/.ssh/config", CONFIG)
        yield lab


@pytest.mark.slow
@pytest.mark.parametrize("client", ["openssh8", "openssh10"])
def test_32_hosts_behind_a_jump_host_that_drops_connections(behind_a_jump_host, client):
    lab, programs = behind_a_jump_host, REPOSITORY / ".lab" / client / "bin"
    need(programs / "ssh")
    lab.end_user_processes()
    log = lab["n33"].path("/run/sshd-2201.log")
    log.write_text("")
    (lab.private / client).mkdir()
    project, env = Project(lab.private / client, lab), {"PATH": f"{programs}:{os.defpath}"}
    hosts = project.muster("exec", "-w", "n[1-32]", "--json", "hostname", env=env).json["hosts"]
    assert {name: (found["stdout"], found["stderr"]) for name, found in hosts.items()} == {
        f"n{number}": (f"n{number}\n", "") for number in range(1, 33)
    }
    assert "MaxStartups" in log.read_text()

    lab.end_user_processes()
    project.experiment(cluster={"hosts": "n[1-32]"}, run="true", workdir="/", ranks_per_node=1)
    (run,) = project.run("--json", env=env).runs
    assert (run["status"], len(run["hosts"])) == ("ok", 32)

    # The lab's servers have no post-quantum key exchange, of which 10.5 warns in three lines.
    refused = project.muster("exec", "-w", "nobody@n1", "true", env=env, status=1).text
    assert "refused the login: nobody@n1: Permission denied" in refused

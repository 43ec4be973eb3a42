"""`muster check` on 64 lab hosts, beside Ansible's fact gathering on the same hosts.

Ansible runs its `setup` module with 64 forks and pipelining. Both keep their ssh connections open
between rounds; "first" starts with none. `check` does every check but --deep, in a venv with torch.
Connections between nodes are counted by the hosts' kernels: those accepted during a check whose
ssh connections are open already.
"""

import sys

from harness import report, side_by_side
from lab import Lab
from lab.machine import REPOSITORY
from project import Project

HOSTS = 64
ANSIBLE = REPOSITORY / ".lab/health/bin/ansible"


def accepted(lab):
    def on(host):
        lines = host.path("/proc/1/net/snmp").read_text().splitlines()
        names, values = (line.split() for line in lines if line.startswith("Tcp:"))
        return int(values[names.index("PassiveOpens")])

    return sum(map(on, lab.hosts))


def main(lab):
    project = Project(lab.shared, lab)
    inventory = project.write("inventory", f"n[1:{HOSTS}]\n")

    def check(hosts=HOSTS):
        findings = project.muster("check", "-w", f"n[1-{hosts}]", "--json").json["findings"]
        assert sum(f["check"] == "tcp" and f["status"] == "ok" for f in findings) == hosts

    def ansible():
        python = f"-e ansible_python_interpreter={sys.base_prefix}/bin/python3"
        line = f"ANSIBLE_PIPELINING=1 {ANSIBLE} all -i {inventory} -f {HOSTS} {python} -m setup"
        assert lab.controller.sh(line, user=True, timeout=600).count("SUCCESS") == HOSTS

    first = side_by_side({"check": check, "ansible": ansible}, rounds=1, warm_up=0)
    again = side_by_side({"check": check, "ansible": ansible}, rounds=2, warm_up=0)
    for name, took in (("first", first), ("again", again)):
        what = f"`check` on {HOSTS} hosts ({name}) over Ansible's fact gathering"
        detail = f"{took['check']:.1f} s and {took['ansible']:.1f} s"
        report(what, took["check"] / took["ansible"], at_most=0.5, detail=detail)

    each = {}
    for hosts in (16, HOSTS):
        before = accepted(lab)
        check(hosts)
        each[hosts] = (accepted(lab) - before) / hosts
    what = f"Connections between nodes for each host in `check`, {HOSTS} hosts over 16"
    detail = f"{each[HOSTS]:.2f} and {each[16]:.2f}"
    report(what, each[HOSTS] / each[16], at_most=1.1, detail=detail)


if __name__ == "__main__":
    with Lab(hosts=HOSTS) as lab:
        main(lab)

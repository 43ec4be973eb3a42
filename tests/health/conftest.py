import contextlib
import os
import tempfile
from pathlib import Path

import pytest

from health.fakes import NVIDIA_SMI, nvidia_xml
from lab import Lab
from lab.machine import HOME
from project import Project


@pytest.fixture
def samples():
    if "MUSTER_SAMPLES" not in os.environ:
        pytest.skip("MUSTER_SAMPLES names no folder of recorded outputs")
    return Path(os.environ["MUSTER_SAMPLES"])


class Stage(contextlib.ExitStack):
    """Faults on the lab's hosts, which are mended when the test ends."""

    def __init__(self, lab):
        super().__init__()
        self.lab = lab
        self.project = Project(Path(tempfile.mkdtemp(dir=lab.shared)), lab)
        self.project.write("cluster.yaml", "hosts: n[1-4]\n")

    def do(self, name, script, undo):
        """As root, inside that host's namespaces."""
        self.lab[name].sh(script)
        self.callback(self.lab[name].sh, undo)

    def write(self, name, path, text, mode=0o644):
        """A file in the user's home there."""
        self.lab[name].write(f"{HOME}/{path}", text, mode)
        self.callback((self.lab[name].home / path).unlink, missing_ok=True)

    def gpus(self, name, **faults):
        self.write(name, ".bashrc", "PATH=~/tools:$PATH\n")
        self.write(name, "tools/nvidia-smi", NVIDIA_SMI, 0o755)
        self.write(name, "tools/dmesg", "#!/bin/sh\ncat ~/tools/log 2>/dev/null; true\n", 0o755)
        self.write(name, "tools/gpus.xml", nvidia_xml(**faults))

    def sys_class(self, name):
        """Plain files in place of that host's /sys/class. Returns their folder."""
        script = "mkdir /run/class; cp -a /sys/class/net /run/class; mount -B /run/class /sys/class"
        self.do(name, script, "umount -l /sys/class; rm -r /run/class")
        return self.lab[name].path("/run/class")

    def firewall(self, name):
        """Only ssh may come in."""
        self.do(
            name,
            "nft add table inet wall;"
            "nft add chain inet wall in '{ type filter hook input priority 0; }';"
            "nft add rule inet wall in iifname eth0 tcp dport != 22 tcp flags syn / syn,ack "
            "reject with tcp reset",
            "nft delete table inet wall",
        )

    def check(self, *arguments, status=0):
        """The findings that are neither ok nor skipped, as text by host and check."""
        found = {}
        self.findings = self.project.muster("check", "--json", *arguments, status=status).json
        for one in self.findings["findings"]:
            if one["status"] in ("warn", "fail"):
                assert one["fix"], one
                key = one["host"], one["check"]
                found[key] = found.get(key, "") + f"{one['status']}: {one['message']}\n"
        return found


@pytest.fixture(scope="module")
def own_lab(lab_available):
    with Lab(hosts=4) as lab:
        yield lab


@pytest.fixture
def stage(own_lab):
    with Stage(own_lab) as stage:
        yield stage
        own_lab.end_user_processes()

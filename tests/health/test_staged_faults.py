"""`muster check` on real hosts: each fault is found on its own host, and on no other."""

import glob
import os
import sys
from subprocess import PIPE

import pytest

from health.fakes import write_port
from lab import engines
from lab.links import Links
from lab.machine import REPOSITORY
from project import finish


def test_a_healthy_lab_has_only_its_names_to_mend(stage):
    found = stage.check("--skip", "disk")  # which is this machine's, however full it is
    assert set(found) == {(f"n{number}", "names") for number in range(1, 5)}
    assert found["n2", "names"] == "warn: its own name resolves to loopback (127.0.1.1) there\n"
    passed = {f["check"] for f in stage.findings["findings"] if f["status"] == "ok"}
    assert passed >= {"tcp", "mtu", "clock", "shm", "job-environment", "odd-one-out"}
    assert not any(host.sh("ls /tmp | grep muster-check", check=False) for host in stage.lab.hosts)
    assert not stage.lab.job_processes()


def test_faults_between_hosts(stage):
    for host in stage.lab.hosts:
        mend = f"sed -i 's/^127.0.1.1/{host.address}/' /etc/hosts"
        stage.do(host.name, f"cp /etc/hosts /run/hosts; {mend}", "cp /run/hosts /etc/hosts")
    stage.lab["n4"].sh("sed -i 's/ n4$/ n4.private.example.org n4/' /etc/hosts")
    stage.firewall("n2")
    stage.do("n1", "ip link set eth0 mtu 1400", "ip link set eth0 mtu 1500")
    (library,) = glob.glob("/usr/lib/*/faketime/libfaketimeMT.so.1")
    skew = f"export LD_PRELOAD={library} FAKETIME=+40 FAKETIME_DONT_FAKE_MONOTONIC=1"
    stage.write("n3", ".bashrc", f"{skew}\necho Welcome\n")
    found = stage.check("--only", "tcp,mtu,names,clock,login-noise", status=1)
    assert found.pop(("n2", "tcp")).startswith("fail: n1 cannot connect to n2")
    assert found.pop(("n1", "mtu")) == "warn: the MTU differs: n[2-4]: 1500, n1: 1400\n"
    assert "n4.private.example.org resolves to nothing" in found.pop(("n4", "names"))
    assert found.pop(("n3", "clock")).endswith("s ahead of the others\n")
    assert found == {("n3", "login-noise"): 'warn: a login prints "Welcome"\n'}


def test_a_firewall_between_one_pair_and_a_switch_that_drops_large_packets(stage):
    """Both show only as silence, so they are waited for together."""
    stage.do("switch", "ip link set n3-eth0 mtu 1300", "ip link set n3-eth0 mtu 1500")
    # So that ssh still gets through.
    route = "198.18.0.1/32 dev eth0"
    stage.do("n3", f"ip route add {route} mtu lock 1200", f"ip route del {route}")
    with Links(stage.lab) as links:
        links.block_pair("n2", "n4", "drop")
        found = stage.check("--only", "tcp,mtu", status=1)
    assert sorted(found) == [("n2", "tcp"), ("n3", "mtu"), ("n4", "tcp")]
    assert found["n3", "mtu"].startswith("fail: packets of the full MTU, 1500 bytes, do not get")


def test_faults_of_a_host(stage):
    stage.project.write("cluster.yaml", "hosts: n[1-4]\nstorage: /run/s\nprepare: {hugepages: 9}")
    for name, limit in {"n1": "size=1m", "n2": "nr_inodes=50", "n3": "", "n4": ""}.items():
        mount = f"mkdir /run/s; mount -t tmpfs -o size=4g,{limit} tmpfs /run/s"
        stage.do(name, mount, "umount /run/s; rmdir /run/s")
        pages = "/proc/sys/vm/nr_hugepages"
        fake = f"echo {3 if name == 'n4' else 9} >/run/pages; mount -B /run/pages {pages}"
        stage.do(name, fake, f"umount {pages}")
    stage.lab["n1"].sh("head -c 2M /dev/zero >/run/s/full", check=False)
    stage.do("n3", "mount -t tmpfs -o size=64m tmpfs /dev/shm", "umount /dev/shm")
    stage.write("n4", ".cache/torch_extensions/py311_cpu/fused_adam/lock", "")
    cpu = "/sys/devices/system/cpu"
    governor = f"mkdir -p {cpu}/cpu0/cpufreq; echo powersave >{cpu}/cpu0/cpufreq/scaling_governor"
    stage.do("n1", f"mount -t tmpfs tmpfs {cpu}; {governor}", f"umount {cpu}")
    group = "/sys/fs/cgroup"  # plain files, since a real limit would be this machine's too
    limit = (
        f"mkdir {group}/memory; echo 500000000 | tee {group}/memory{{.max,/memory.limit_in_bytes}}"
    )
    stage.do("n2", f"mount -t tmpfs tmpfs {group}; {limit}", f"umount {group}")
    stage.write("n3", ".bashrc", "taskset -pc 0 $$ >/dev/null\n")
    found = stage.check("--only", "disk,shm,build-locks,governor,hugepages,memory,cpus", status=1)
    assert "fail: /run/s is full" in found.pop(("n1", "disk"))
    assert "fail: /run/s has only 49 free inodes" in found.pop(("n2", "disk"))
    assert "fused_adam/lock is" in found.pop(("n4", "build-locks"))
    assert "a job may use 1 of" in found.pop(("n3", "cpus"))
    assert {key: text for key, text in found.items() if key[1] != "disk"} == {
        ("n1", "governor"): "warn: the CPU governor is powersave, not performance\n",
        ("n2", "memory"): found["n2", "memory"],
        ("n3", "shm"): "warn: /dev/shm has 64 MiB free of 64 MiB\n",
        ("n4", "hugepages"): "warn: 3 huge pages, and `prepare` asks for 9\n",
    }


def test_hosts_that_cannot_be_entered_and_probes_that_hang(stage):
    known = stage.lab.known_hosts
    stage.callback(stage.lab.controller.write, "/home/lab/.ssh/known_hosts", known)
    wrong = known.replace(stage.lab.host_key(stage.lab["n1"]), stage.lab.host_key(stage.lab["n2"]))
    stage.lab.controller.write("/home/lab/.ssh/known_hosts", wrong)
    for name in ("n2", "n3", "n4"):
        stage.gpus(name)
    stage.write("n3", "tools/hang", "")
    stage.write("n4", "tools/log", "NVRM: Xid (PCI:0000:18:00): 79, GPU has fallen off the bus.")
    found = stage.check("--only", "gpu-*", "--timeout", "3s", status=1)
    assert "host key" in found.pop(("n1", "connection"))
    assert found.pop(("n4", "gpu-xid")).startswith("fail: Xid 79")
    assert found == {("n3", "gpu-tool"): "fail: nvidia-smi timed out after 3s\n"}


def test_a_dead_mount_is_a_finding_and_a_run_goes_elsewhere(stage):
    if not os.path.exists("/dev/fuse"):
        pytest.skip("there is no FUSE to make a mount hang with")
    stage.do("n1", "mkdir /run/dead", "umount -l /run/dead; rmdir /run/dead")
    options = "fd=3,rootmode=40000,user_id=0,group_id=0,allow_other"
    # A file system whose server never answers, until it is ended.
    script = f"exec 3<>/dev/fuse; mount -i -t fuse -o {options} dead /run/dead; echo up; cat"
    server = stage.enter_context(
        stage.lab["n1"].popen(["sh", "-ec", script], stdin=PIPE, stdout=PIPE)
    )
    assert server.stdout.readline() == b"up\n"
    stage.do("n2", "mkdir -m 777 /run/dead; mount -t tmpfs tmpfs /run/dead", "umount /run/dead")
    stage.project.write("cluster.yaml", "hosts: n[1-2]\nstorage: /run/dead\nchecks: {timeout: 2s}")
    stage.project.experiment(nodes=1, run="true")
    run = stage.project.start("run", "experiment.yaml", "--json")
    assert "timed out after 2s" in stage.check("--only", "disk", status=1)["n1", "disk"]
    assert finish(run).runs[0]["hosts"] == ["n2"]


def test_hosts_and_jobs_with_python_3_6(stage):
    old = REPOSITORY / ".lab/python3.6"
    if not old.exists():
        pytest.skip("run `make lab`, with micromamba or conda")
    stage.gpus("n1")
    write_port(stage.sys_class("n1"), "mlx5_0")
    ssh = f"ssh: {{python: {old}/bin/python}}"
    stage.project.write("cluster.yaml", f"hosts: n[1-2]\n{ssh}\nvenv: {old}")
    found = stage.check("--skip", "rdma-ports,memlock,disk,job-environment")
    assert "hosts differ in the accelerators" in found["n1", "odd-one-out"]
    stage.check("--only", "job-environment")
    assert stage.findings["findings"][-1]["message"].startswith("Python 3.6")


def test_faults_of_the_jobs_environment(stage):
    stage.project.experiment(
        run="bash launch.sh", setup="source env.sh", env={"PYTHONPATH": {"prepend": "~/extra"}}
    )
    for name, version in {"n1": "2.8.0", "n2": "2.8.0", "n3": "2.1.0"}.items():
        stage.write(name, "extra/torch/__init__.py", f"__version__ = '{version}'\n")
    stage.write("n4", "extra/torch/__init__.py", "raise ImportError('no libcudart.so.12')\n")
    stage.project.write("env.sh", "[ $MUSTER_HOST != n2 ] || export GLOO_SOCKET_IFNAME=^lo\n")
    stage.project.write("launch.sh", b"torchrun --rdzv-backend c10d --node-rank 0 \\\r\n x.py\r\n")
    found = stage.check("experiment.yaml", "--only", "job-*,network-settings,scripts", status=1)
    scripts = {found.pop((f"n{number}", "scripts")) for number in range(1, 5)}.pop()
    assert "has Windows line ends" in scripts
    assert "gives --node-rank to c10d" in scripts
    assert "no interface for GLOO_SOCKET_IFNAME=^lo" in found.pop(("n2", "network-settings"))
    assert "ImportError: no libcudart" in found.pop(("n4", "job-environment"))
    differs = "fail: hosts differ in torch: n[1-2]: 2.8.0, n3: 2.1.0\n"
    assert found == {("n3", "job-environment"): differs}


def test_a_login_with_another_python_and_a_taken_master_port(stage):
    stage.project.write("cluster.yaml", "hosts: n[1-3]\nvenv: ~/env\nenv: {MASTER_PORT: 22}")
    for name in ("n1", "n2"):
        stage.write(name, "env/bin/python", f'#!/bin/sh\nexec {sys.executable} "$@"\n', 0o755)
    stage.write("n3", "env/bin/python", f'#!/bin/sh\nexec {sys.executable} -S "$@"\n', 0o755)
    found = stage.check("--only", "job-environment,network-settings", status=1)
    assert "cannot listen on MASTER_PORT 22" in found.pop(("n1", "network-settings"))
    assert "has no torch, and n[1-2] has" in found.pop(("n3", "job-environment"))
    assert not found


def test_deep_names_the_slow_host_and_the_wrong_one(stage):
    fault = (
        "import sys\nif 'matmul' in sys.orig_argv:\n    import torch\n"
        "    torch.matmul = lambda a, b: a.mm(b) + torch.eye(len(a)).roll(1, 0).triu(9)\n"
    )
    stage.write("n1", "extra/sitecustomize.py", fault)
    stage.project.write("cluster.yaml", "hosts: n[1-3]\nenv: {PYTHONPATH: {prepend: ~/extra}}")
    with Links(stage.lab) as links:
        links.slow_host("n3", 20)
        found = stage.check("--deep", "--only", "matmul,all-reduce", "--timeout", "1m", status=1)
    assert found.pop(("n1", "matmul")) == "fail: its CPU computes a wrong matrix product\n"
    assert found.pop(("n3", "all-reduce")).startswith("warn: all-reduce with n[2,1] is slow")
    assert not found


@pytest.fixture
def docker(stage):
    engines.need_engines()
    engines.start_docker(stage.lab["n1"])
    engines.load_image([stage.lab["n1"]], "job:1")


def test_the_environment_is_the_containers_own(stage, docker):
    box = {
        "image": "job:1",
        "mounts": engines.python_mounts(),
        "options": ["--shm-size=64m"],
    }
    path = {"prepend": f"{sys.prefix}/bin"}
    stage.project.experiment(run="python x.py", container=box, env={"PATH": path})
    found = stage.check("experiment.yaml", "-w", "n[1-2]", "--only", "job-*,shm", status=1)
    assert "64 MiB in the container" in found.pop(("n1", "shm"))
    assert list(found) == [("n2", "job-environment")]
    assert any("torch 2." in finding["message"] for finding in stage.findings["findings"])

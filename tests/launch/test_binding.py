"""Ranks near their GPU: stand-ins for sysfs and nvidia-smi, and this machine's real CPUs."""

import os
import re
import shutil
import subprocess

import pytest

from health.fakes import NVIDIA_SMI, nvidia_xml
from lab import HOME
from lab.software import DEEPSPEED
from muster.agent.probes import affinity
from muster.core.cluster import Host
from muster.core.codec import from_plain
from muster.core.container import Container
from muster.core.defaults import Default
from muster.core.environment import EnvChange, Environment
from muster.core.manifest import Run
from muster.launch.binding import binding_lines, near_cpus
from muster.launch.build import build_job
from muster.launch.placement import Device, NodeContext, Placement, RuntimeFacts, Topology
from muster.launch.processes import Launch

CPUS = sorted(os.sched_getaffinity(0))
A, B = map(str, (CPUS[0], CPUS[-1]))
two_cpus = pytest.mark.skipif(len(CPUS) < 2, reason="this needs two CPUs")
HALVES = [",".join(map(str, half)) for half in (CPUS[: len(CPUS) // 2], CPUS[len(CPUS) // 2 :])]
LOW, HIGH = HALVES
ALL = f"{LOW},{HIGH}"
POLICY = "MPICH_OFI_NIC_POLICY"


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


def amd_sysfs(first, second):
    """KFD's first GPU is the later one on the bus."""
    nodes = "class/kfd/kfd/topology/nodes"
    return {
        f"{nodes}/0/properties": "simd_count 0",
        f"{nodes}/2/properties": f"simd_count 8\nlocation_id {0xC100}\ndomain 0\nunique_id 255",
        f"{nodes}/3/properties": "",  # another job's
        f"{nodes}/10/properties": f"simd_count 8\nlocation_id {0x0500}\ndomain 0",
        "bus/pci/devices/0000:c1:00.0/local_cpulist": first,
        "bus/pci/devices/0000:05:00.0/local_cpulist": second,
    }


@pytest.fixture
def nvidia(tmp_path, monkeypatch):
    """GPUs 0 and 2 are near the upper half of the CPUs."""
    buses = {"0A": HIGH, "1B": LOW, "2C": HIGH, "3D": LOW}
    rows = [f"{n}, GPU-{n}f, 00000000:{bus}:00.0, H100" for n, bus in enumerate(buses)]
    folder = "sys/bus/pci/devices/0000:{}:00.0/local_cpulist"
    write(tmp_path, {folder.format(bus.lower()): cpus for bus, cpus in buses.items()})
    said = {"status": 0, "out": "\n".join(rows)}
    monkeypatch.setattr(affinity.commands, "run", lambda argv, timeout: said)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return lambda: topology("nvidia", tmp_path)


def topology(vendor, root):
    return vendor, from_plain(Topology, affinity.survey(vendor, str(root)))


def placed(found, env=None, setup="", engine=None, defaults=None, **keys):
    changes = tuple(EnvChange(name, "set", value) for name, value in (env or {}).items())
    command = keys.pop("command", "exec grep Cpus_allowed: /proc/self/status")
    layers = (Environment(env=changes, setup=setup),)
    run = Run("id", command, "/", environment=layers, **{"ranks_per_node": 2} | keys)
    facts = {"defaults": defaults or {}, "engine": engine, "vendor": found[0], "topology": found[1]}
    site = NodeContext(Host("a", "a"), "/r", "/nowhere", "/w.zip", **facts)
    return run, Placement((site,), "192.0.2.1", "1")


def cpus_of_ranks(*arguments, **keys):
    found = []
    for rank in build_job(*placed(*arguments, **keys), only=[0]).nodes[0].processes:
        said = subprocess.check_output(rank.argv, env=os.environ | rank.env, text=True)
        mask = int(said.split()[-1].replace(",", ""), 16)
        found.append(",".join(str(cpu) for cpu in CPUS if mask >> cpu & 1))
    return found


@two_cpus
@pytest.mark.parametrize(
    ("visible", "keys", "expected"),
    [
        ("0,1", {}, [HIGH, LOW]),
        ("3,2", {}, [LOW, HIGH]),
        ("GPU-1,GPU-2f", {}, [LOW, HIGH]),
        ("0,1", {"bind": "none"}, [ALL, ALL]),
        ("0,2", {}, [ALL, ALL]),  # half of the CPUs would stand idle
        ("0,1,2,3", {}, [ALL, ALL]),  # each rank may drive two
        ("0,7", {}, [ALL, ALL]),
        ("MIG-1,MIG-2", {}, [ALL, ALL]),
        ("0,1", {"launcher": "node"}, [ALL]),
        ("0,1", {"setup": "export CUDA_VISIBLE_DEVICES=$LOCAL_RANK"}, [HIGH, LOW]),
        ("0,1", {"setup": "export CUDA_VISIBLE_DEVICES=1,0"}, [ALL, ALL]),
        ("0,1", {"setup": f"taskset -pc {A} $$"}, [A, A]),
        (
            "0,1",
            {"command": "CUDA_VISIBLE_DEVICES=1,0 grep Cpus_allowed: /proc/$$/status"},
            [ALL] * 2,
        ),
    ],
)
def test_the_cpus_that_ranks_get(nvidia, visible, keys, expected):
    assert cpus_of_ranks(nvidia(), {"CUDA_VISIBLE_DEVICES": visible}, **keys) == expected


@two_cpus
def test_a_job_without_taskset_runs_unbound(nvidia, tmp_path):
    (tmp_path / "grep").symlink_to(shutil.which("grep"))
    env = {"CUDA_VISIBLE_DEVICES": "0,1", "PATH": str(tmp_path)}
    assert cpus_of_ranks(nvidia(), env) == [ALL, ALL]


@two_cpus
@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, "NUMA"),
        ({"bind": "none"}, "BLOCK"),
        ({"ranks_per_node": 1}, "BLOCK"),
        ({"setup": "PATH=/nowhere"}, "BLOCK"),  # it has no taskset
        ({"bind": "none", "defaults": None}, "NUMA"),  # switched off, or no Slingshot
        ({"bind": "none", "env": {POLICY: "NUMA"}}, "NUMA"),
        ({"bind": "none", "setup": f"export {POLICY}=NUMA"}, "NUMA"),
        ({"bind": "none", "setup": f"taskset -pc {A} $$ >&2"}, "NUMA"),
    ],
    ids=str,
)
def test_frontiers_policy_stays_only_for_ranks_that_are_bound(tmp_path, keys, expected):
    write(tmp_path / "sys", amd_sysfs(HIGH, LOW))
    keys = {"defaults": {POLICY: Default("BLOCK", "")}, "command": "export -p"} | keys
    job = build_job(*placed(topology("amd", tmp_path), launcher="mpi", **keys), only=[0])
    for rank in job.nodes[0].processes:
        said = subprocess.check_output(rank.argv, env=os.environ | {POLICY: "NUMA"} | rank.env)
        assert f'{POLICY}="{expected}"'.encode() in said


def test_all_of_frontiers_ranks_are_bound_to_one_domain():
    """Slurm keeps the first of every eight cores, and two devices share each of four domains."""
    devices = [
        Device(cpus=f"{n}-{n + 15},{n + 64}-{n + 79}") for n in (48, 16, 0, 32) for _ in "ab"
    ]
    for threads in 64, 128:
        near = near_cpus(devices, frozenset(cpu for cpu in range(threads) if cpu % 8), 8)
        assert [{cpu % 64 // 16 for cpu in cpus} for cpus in near] == [{int(n)} for n in "33110022"]


@two_cpus
def test_the_scheduler_s_choice_of_gpus_counts(nvidia, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,2")
    assert cpus_of_ranks(nvidia()) == [LOW, HIGH]
    # Docker's container has only those two, as 0 and 1.
    inside = {"engine": RuntimeFacts(gpus="1,2"), "container": Container("job:1")}
    lines = binding_lines(Launch(*placed(nvidia(), **inside)), 0)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    said = subprocess.check_output(["sh", "-c", f"{lines[1]}; nproc; taskset -pc $$"], text=True)
    assert said.split()[-1].endswith(B) and int(said.split()[0]) == len(HIGH.split(","))
    assert not binding_lines(
        Launch(*placed(nvidia(), {"CUDA_VISIBLE_DEVICES": "1,0"}, **inside)), 0
    )


@two_cpus
def test_amd_counts_in_kfd_s_order(tmp_path):
    write(tmp_path / "sys", amd_sysfs(HIGH, LOW))
    found = topology("amd", tmp_path)
    assert cpus_of_ranks(found) == [HIGH, LOW]
    assert cpus_of_ranks(found, {"ROCR_VISIBLE_DEVICES": "1,GPU-00000000000000ff"}) == [LOW, HIGH]
    twice = {"ROCR_VISIBLE_DEVICES": "1,0", "HIP_VISIBLE_DEVICES": "1,0"}
    assert cpus_of_ranks(found, twice) == [HIGH, LOW]


@two_cpus
def test_gaudi_counts_by_module(tmp_path):
    for accel, module, cpus in ((0, 5, LOW), (1, 4, HIGH)):
        folder = tmp_path / f"sys/bus/pci/devices/0000:0{accel}:00.0"
        write(folder, {"vendor": "0x1da3", "module_id": module, "local_cpulist": cpus})
        (tmp_path / f"sys/class/accel/accel{accel}").mkdir(parents=True)
        (tmp_path / f"sys/class/accel/accel{accel}/device").symlink_to(folder)
    found = topology("gaudi", tmp_path)
    assert cpus_of_ranks(found) == [HIGH, LOW]
    assert cpus_of_ranks(found, {"HABANA_VISIBLE_MODULES": "5,4"}) == [LOW, HIGH]


def test_mixed_cards_are_bound_only_in_a_known_order():
    found = "nvidia", Topology((Device("0", "", "T400", "0"), Device("1", "", "A100", "1")), "0-1")
    assert not binding_lines(Launch(*placed(found)), 0)
    assert binding_lines(Launch(*placed(found, {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"})), 0)


@pytest.mark.parametrize(
    ("near", "allowed", "sizes"),
    [
        (["0-55,112-167"] * 4 + ["56-111,168-223"] * 4, range(224), [112] * 8),  # DGX H100
        (["0-55", "56-111"], range(48, 64), [8, 8]),
        (["0-55", "56-111"], range(44, 60), []),  # the second would get 4 of its 8
        (["0-55", "56-111"], range(16), []),
        (["16-31", "16-31", "48-63", "48-63"], range(64), []),  # domains without a GPU
        (["0-7", ""], range(16), []),
        (["0-15", "0-15"], range(16), []),  # a virtual machine
    ],
)
def test_no_rank_gets_less_than_its_share(near, allowed, sizes):
    devices = [Device(cpus=cpus) for cpus in near]
    assert list(map(len, near_cpus(devices, frozenset(allowed), len(near)))) == sizes


@pytest.fixture
def amd_hosts(slurm):
    hosts = slurm.lab.hosts[:2]
    for host in hosts:
        write(host.path("/run/fake"), amd_sysfs(HIGH, LOW))
        host.sh("cp -a /sys/class/net /run/fake/class; cd /run/fake; mount -B class /sys/class")
        host.sh("mount -B /run/fake/bus /sys/bus")
    yield "-w", "n1,n2"
    for host in hosts:
        host.sh("umount -l /sys/class /sys/bus; rm -r /run/fake")


def masks_in(project, run, ranks):
    logs = (project.log(run["id"], rank).read_text() for rank in range(ranks))
    masks = (int(re.search(r"Cpus_allowed:\s*(\S+)", log)[1].replace(",", ""), 16) for log in logs)
    return [",".join(str(cpu) for cpu in CPUS if mask >> cpu & 1) for mask in masks]


@two_cpus
@pytest.mark.slow
@pytest.mark.parametrize(
    ("where", "keys"),
    [
        ("over_ssh", {"bind": "none"}),
        ("over_ssh", {"launcher": "mpi"}),
        ("on_slurm", {"launcher": "mpi"}),
        ("over_ssh", {"container": "job:1"}),
        ("over_ssh", {"launcher": "torchrun"}),
        ("on_slurm", {"launcher": "torchrun"}),
        ("over_ssh", {"launcher": "deepspeed", "venv": str(DEEPSPEED)}),
    ],
    ids=str,
)
def test_on_hosts(lab, request, where, keys):
    site = request.getfixturevalue(where)
    if "container" in keys:
        request.getfixturevalue("engines")
    site.write("status.py", "print(open('/proc/self/status').read())")
    is_script = keys.get("launcher") in ("torchrun", "deepspeed")
    command = "status.py" if is_script else "grep Cpus_allowed: /proc/self/status"
    site.experiment(run=command, timeout="120s", **keys)
    (run,) = site.run("--json", *request.getfixturevalue("amd_hosts")).runs
    assert masks_in(site, run, 4) == ([ALL] * 4 if "bind" in keys else [HIGH, LOW] * 2)


@two_cpus
def test_nvidia_smi_is_asked_on_the_host(over_ssh, amd_hosts):
    """It puts NVIDIA's cards where the fixture has AMD's."""
    host = over_ssh.lab["n1"]
    host.sh("rm -r /run/fake/class/kfd")
    rows = "0, GPU-a, 00000000:05:00.0, H100\\n1, GPU-b, 00000000:C1:00.0, H100\\n"
    program = NVIDIA_SMI.replace("nvlink)", f"*pci.bus_id,name) printf '{rows}' ;;\nnvlink)")
    host.write(f"{HOME}/tools/nvidia-smi", program, 0o755)
    host.write(f"{HOME}/tools/gpus.xml", nvidia_xml())
    host.write(f"{HOME}/.bashrc", "PATH=~/tools:$PATH\n")
    try:
        over_ssh.experiment(run="grep Cpus_allowed: /proc/self/status")
        (run,) = over_ssh.run("--json", "-w", "n1").runs
    finally:
        host.sh("rm -r ~/tools ~/.bashrc", user=True)
    assert masks_in(over_ssh, run, 2) == [LOW, HIGH]


@two_cpus
@pytest.mark.slow
@pytest.mark.parametrize("keys", [{"launcher": "mpi"}, {"container": "job:1"}], ids=str)
def test_runs_that_share_a_host_have_their_own_gpu_and_its_cores(request, over_ssh, keys):
    if "container" in keys:
        request.getfixturevalue("engines")
    request.getfixturevalue("amd_hosts")
    # A command that names the variable is taken to choose for itself, and is not bound.
    run = "echo result: gpu=$(env | grep ^HIP_VIS | cut -d= -f2) x={{ x }}; "
    run += "grep Cpus_allowed: /proc/self/status"
    keys = {"nodes": 1, "ranks_per_node": 1, "parallel": True, "timeout": "60s", **keys}
    over_ssh.experiment(run=run, sweep={"x": [1, 2]}, **keys)
    runs = over_ssh.run("--json", "-w", "n1").runs
    found = sorted((run["metrics"]["gpu"], *masks_in(over_ssh, run, 1)) for run in runs)
    assert found == [(0, HIGH), (1, LOW)]

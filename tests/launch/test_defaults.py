"""A default applies only where nobody else has chosen, and the job's own shell decides."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from lab.software import need
from muster.core.defaults import Default
from muster.core.nodes import BASH, SH
from muster.launch.defaults import around, still_open
from muster.network.variables import OPEN_MPI

INCLUDE, EXCLUDE = OPEN_MPI[0], "OMPI_MCA_btl_tcp_if_exclude"
OURS = {
    "NCCL_IB_HCA": Default("ours 'a' $b", ""),
    "UCX_NET_DEVICES": Default("ours", ""),
    "UCX_IB_GID_INDEX": Default("3", "", ("UCX_NET_DEVICES",)),
    INCLUDE: Default("ours", "", (EXCLUDE,)),
}
NO_UCX = {"UCX_NET_DEVICES": None, "UCX_IB_GID_INDEX": None}
TOOL = "#!/bin/sh\necho path:sysconfdir:$HOME/far away\n"


def changed(home, shell, setup="", defaults=OURS, vendor="nvidia", command=""):
    """What a job gets that is not Muster's value."""
    script = "\n".join([*around([setup], defaults, vendor, True, command), "env"])
    env = {"HOME": str(home), "PATH": os.defpath, "FROM_LOGIN": "login"}
    done = subprocess.run([*shell, script], env=env, cwd=home, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    got = dict(line.split("=", 1) for line in done.stdout.splitlines())
    return {name: got.get(name) for name in defaults if got.get(name) != defaults[name].value}


@pytest.mark.parametrize("shell", [BASH, SH], ids=["bash", "sh"])
@pytest.mark.parametrize(
    ("files", "setup", "expected"),
    [
        ({}, "set -uf; IFS=:", {}),
        ({}, "export NCCL_IB_HCA=${NCCL_IB_HCA-site}", {"NCCL_IB_HCA": "site"}),
        ({}, "export NCCL_IB_HCA=", {"NCCL_IB_HCA": ""}),
        ({}, "unset NCCL_IB_HCA", {"NCCL_IB_HCA": None}),
        ({}, f"export {EXCLUDE}=lo", {INCLUDE: None}),
        ({".nccl.conf": "A=1\n\nNCCL_IB_HCA=mlx5"}, "", {"NCCL_IB_HCA": None}),
        ({".nccl.conf": "# NCCL_IB_HCA=a\n#NCCL_IB_HCA=b\nNCCL_IB_HCAS=c\n"}, "", {}),
        ({".rccl.conf": "NCCL_IB_HCA=mlx5\n"}, "", {}),
        ({"a b": "NCCL_IB_HCA=mlx5\n"}, "export NCCL_CONF_FILE='a b'", {"NCCL_IB_HCA": None}),
        ({".nccl.conf": "NCCL_IB_HCA=mlx5\n"}, "export NCCL_CONF_FILE=/dev/null", {}),
        ({"etc/ucx.conf": "UCX_NET_DEVICES=all\n"}, "export UCX_CONFIG_DIR=etc", NO_UCX),
        ({".openmpi/mca-params.conf": " btl_tcp_if_exclude = lo\n"}, "", {INCLUDE: None}),
        ({".openmpi/mca-params.conf": "btl_tcp_if_include=ib0\n"}, "", {INCLUDE: None}),
        (
            {"two": "--mca btl_tcp_if_exclude lo\n"},
            "export OMPI_MCA_mca_base_param_files=one,two",
            {INCLUDE: None},
        ),
        (
            {"bin/ompi_info": TOOL, "far away/openmpi-mca-params.conf": "btl_tcp_if_exclude=lo"},
            "PATH=$HOME/bin:$PATH",
            {INCLUDE: None},
        ),
    ],
)
def test_whoever_has_chosen_keeps_the_choice(tmp_path, shell, files, setup, expected):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    assert changed(tmp_path, shell, setup) == expected


FLAG = "mpirun --mca btl_tcp_if_exclude lo ./a.out"


def test_a_list_to_exclude_counts_in_the_command():
    assert {*OURS} - {*still_open(OURS, [], FLAG)} == {INCLUDE}
    assert still_open(OURS, [], f"echo ${EXCLUDE} $UCX_NET_DEVICES .") == OURS


@pytest.mark.parametrize("shell", [BASH, SH], ids=["bash", "sh"])
@pytest.mark.parametrize(
    ("command", "text", "found", "named"),
    [
        ("bash ~/job.sh 3", f"cd /\n  {FLAG}", False, False),
        ("env A=1 'job.sh'", f"export {EXCLUDE}=lo\n", False, False),
        ("true; . ./job", f"export {EXCLUDE}=lo\n", False, False),
        ("bash -ex job", f"export {EXCLUDE}=lo\n", False, False),
        ("exec ./job -v", f"#!/bin/sh\nexport {EXCLUDE}=lo\n", False, False),
        ("python -u job.py", f"os.environ['{EXCLUDE}'] = 'lo'\n", False, False),
        ("bash job.sh", "source $HERE/settings\n", False, True),
        ("bash job.sh", "exec bash inner.sh 1\n", False, True),
        ("cd scripts && bash other.sh", "", False, True),
        ("bash '/tmp'/job.sh", "", False, True),
        ("bash $HERE/job.sh", "", False, True),
        ("bash job.sh", f"  # {FLAG}\nexec ./a.out\n", True, True),
        ("python job.py --out a.shard", "from . import x\nprint(x.shape)\n", True, True),
        ("/bin/true -b 8; cd build && ./osu; bash -c true", "", True, True),
    ],
)
def test_a_script_that_may_hold_a_list_gets_none(tmp_path, shell, command, text, found, named):
    """Whether it gets the interface that Muster has `found`, and one that the user has `named`."""
    for name in "job.sh", "job", "job.py":
        (tmp_path / name).write_text(text)
    for declared, gets in (False, found), (True, named):
        defaults = {INCLUDE: Default("ours", "", (EXCLUDE,), declared=declared)}
        assert (not changed(tmp_path, shell, defaults=defaults, command=command)) == gets


def test_net_env_reads_the_file_that_env_names(project):
    file = project.write("site.conf", "NCCL_SOCKET_IFNAME=^docker\n")
    project.experiment(run="echo ${NCCL_SOCKET_IFNAME-none}", env={"NCCL_CONF_FILE": str(file)})
    (shown,) = project.muster("net", "env", "experiment.yaml", "--json").json.values()
    assert shown["NCCL_SOCKET_IFNAME"] == "^docker"
    (run,) = project.run("--json").runs
    assert project.log(run["id"]).read_text() == "none\n"


def test_a_container_keeps_its_own_settings_and_gets_the_hosts_others(over_ssh, engines):
    topology = over_ssh.lab.shared / "topology.xml"
    topology.write_text("<system/>")
    host = over_ssh.write(
        "host.conf", f"NCCL_TOPO_FILE={topology}\nNCCL_IB_TC=41\nNCCL_NET=AWS Libfabric\n"
    )
    inside = over_ssh.write("image.conf", "NCCL_IB_TC=3\nNCCL_SOCKET_IFNAME=eth\n")
    names = ("NCCL_IB_TC", "NCCL_SOCKET_IFNAME", "NCCL_NET", INCLUDE, "GLOO_SOCKET_IFNAME")
    over_ssh.experiment(
        container={
            "image": "job:1",
            "mounts": [f"{inside}:/etc/nccl.conf:ro"],
            "options": ["-e", f"{EXCLUDE}=lo"],
        },
        run='cat "$NCCL_TOPO_FILE"; echo ' + " ".join(f"${{{name}-none}}" for name in names),
    )
    for name in ("n1", "n3"):
        over_ssh.lab[name].sh(f"cp {host} /etc/nccl.conf")
    try:
        (run,) = over_ssh.run("--json", "-w", "n1,n3").runs
    finally:
        for name in ("n1", "n3"):
            over_ssh.lab[name].sh("rm /etc/nccl.conf")
    logs = [over_ssh.log(run["id"], rank).read_text() for rank in (0, 1)]
    assert logs == ["<system/>none none none none eth0\n"] * 2


def test_amd_has_its_own_file(tmp_path):
    (tmp_path / ".nccl.conf").write_text("NCCL_IB_HCA=mlx5\n")
    assert changed(tmp_path, SH, vendor="amd") == {}
    (tmp_path / ".nccl.conf").rename(tmp_path / ".rccl.conf")
    assert changed(tmp_path, SH, vendor="amd") == {"NCCL_IB_HCA": None}


def test_a_key_of_the_users_beats_the_host_but_not_setup(tmp_path):
    (tmp_path / ".nccl.conf").write_text("NCCL_IB_HCA=mlx5\n")
    declared = dict.fromkeys(("FROM_LOGIN", "NCCL_IB_HCA"), Default("key", "", declared=True))
    assert changed(tmp_path, SH, defaults=declared) == {}
    assert changed(tmp_path, SH, "NCCL_IB_HCA=own", declared) == {"NCCL_IB_HCA": "own"}
    plain = {"FROM_LOGIN": Default("ours", "")}
    assert changed(tmp_path, SH, defaults=plain) == {"FROM_LOGIN": "login"}


def test_one_that_names_a_path_needs_it(tmp_path):
    defaults = {"A": Default("1", "", needs=str(tmp_path)), "B": Default("1", "", needs="/no/such")}
    assert changed(tmp_path, SH, defaults=defaults) == {"B": None}


def test_one_key_switches_all_off_and_a_dry_run_gives_the_reasons(project):
    show = "env | grep -E '^(PYTHONUNBUFFERED|GLOO_SOCKET_IFNAME|HYDRA_IFACE)=' | sort || true"
    keys = {"run": show, "env": {"HYDRA_IFACE": None}}
    cluster = {"local": 1, "defaults": False}
    bare = {"PYTHONUNBUFFERED": ""}

    def seen(**more):
        project.experiment(**keys, **more)
        (run,) = project.run("--json", env=bare).runs
        return project.log(run["id"]).read_text().split()

    assert seen(cluster=cluster) == ["PYTHONUNBUFFERED="]
    assert "# default:" not in project.run("--dry-run").out
    assert project.muster("net", "env", "experiment.yaml", "--json").json.popitem()[1] == {}
    assert seen(cluster=cluster, defaults=True) == ["GLOO_SOCKET_IFNAME=lo", "PYTHONUNBUFFERED="]
    shown = project.run("--dry-run", "--fresh").out
    assert "NCCL_SOCKET_IFNAME=lo  # default: it is one machine" in shown
    assert "muster_read" not in shown and "HYDRA_IFACE=lo" not in shown
    named = cluster | {"network": {"interface": "lo"}}
    assert seen(cluster=named) == ["GLOO_SOCKET_IFNAME=lo", "PYTHONUNBUFFERED="]


@pytest.mark.parametrize(
    "keys",
    [
        {"launcher": "mpi"},
        {"launcher": "mpi", "container": "/job.sif"},
        {"launcher": "mpi", "container": "/job.sqsh"},
        {"launcher": "torchrun", "container": "/job.sqsh"},
    ],
    ids=str,
)
def test_a_dry_run_explains_the_defaults_of_launchers_and_of_single_ranks(project, keys):
    is_slurm = "container" in keys
    cluster = {"slurm": {"gpus_per_node": 2}} if is_slurm else {"local": 1}
    expected = {"/job.sif": "PMIX_MCA_gds=hash", "/job.sqsh": "NVIDIA_VISIBLE_DEVICES=all"}
    project.experiment(cluster=cluster, run="train", ranks_per_node=2, **keys)
    done = project.run("--dry-run")
    for word in expected.get(keys.get("container"), "I_MPI_PIN=0"), "its own WANDB_RUN_ID":
        assert f"{word}  # default: " in done.out + done.err
    assert (done.out + done.err).count("unset MUSTER_PRELUDE") == 1
    project.experiment(cluster=cluster, run="train", ranks_per_node=2, defaults=False, **keys)
    plan = project.run("--dry-run", "--json").out
    assert not re.search("NVIDIA_[VD]|PMIX_MCA_gds|I_MPI_PIN|WANDB|_if_include|OMP_NUM", plan)


@pytest.fixture(scope="module")
def local_ring(tmp_path_factory):
    need("/usr/bin/mpicc.openmpi")
    ring = tmp_path_factory.mktemp("mpi") / "ring"
    subprocess.run(["mpicc.openmpi", Path(__file__).with_name("ring.c"), "-o", ring], check=True)
    return ring


def test_ucx_keeps_tcp_beside_ports_that_it_cannot_use(project, local_ring):
    anywhere = {f"OMPI_MCA_pml_ucx_{kind}": "any" for kind in ("tls", "devices")}
    project.experiment(
        cluster={"local": 2, "network": {"hcas": ["mlx5_0"]}},
        launcher="mpi",
        run=str(local_ring),
        env={"OMPI_MCA_pml": "ucx", "UCX_TLS": "tcp"} | anywhere,
        timeout="60s",
    )
    (run,) = project.run("--json").runs
    assert "rank 1 of 2, sum 1" in project.log(run["id"], 1).read_text()


def test_open_mpi_runs_beside_a_list_of_interfaces_to_leave_out(project, local_ring):
    project.write("own/.openmpi/mca-params.conf", "btl_tcp_if_exclude = docker0\n")
    ring = f'{local_ring}; echo "include: ${{{INCLUDE}-none}}"'
    project.write("plain.sh", ring)
    project.write("settings", f"export {EXCLUDE}=docker0")
    project.write("outer.sh", f". ./settings\n{ring}")
    project.experiment(
        cluster={"local": 2},
        launcher="mpi",
        run="bash plain.sh",
        env={"OMPI_MCA_btl": "tcp,self"},
        variants={
            "nothing": {},
            "exported": {"pre_setup": f"export {EXCLUDE}=docker0"},
            "file": {"setup": 'export HOME="$PWD/own"'},
            "nested": {"run": "bash outer.sh"},
        },
        timeout="60s",
    )
    logs = [project.log(run["id"], 1).read_text() for run in project.run("--json").runs]
    ends = [log.partition("rank 1 of 2, ")[2] for log in logs]
    assert ends == [f"sum 1\ninclude: {value}\n" for value in ("lo", "none", "none", "none")]


def test_an_mpirun_that_a_program_calls_can_have_its_own_list(project, local_ring):
    flags = "--allow-run-as-root --oversubscribe -np 2 --mca btl tcp,self"
    lists = "--mca btl_tcp_if_exclude docker0 --mca oob_tcp_if_exclude docker0"
    project.write("Makefile", f"all:\n\t@mpirun.openmpi {flags} {lists} {local_ring}\n")
    show = f"printenv {INCLUDE}"
    runs = {"hidden": "make", "plain": f"mpirun.openmpi {flags} {show}"}
    project.experiment(
        launcher="none", variants={name: {"run": run} for name, run in runs.items()}, timeout="60s"
    )
    hidden, plain = (project.log(run["id"]).read_text() for run in project.run("--json").runs)
    assert "rank 1 of 2, sum 1" in hidden and "exclusive" not in hidden
    assert plain == "lo\nlo\n"
    project.experiment(cluster={"local": 1, "network": {"interface": "lo"}}, run=show)
    assert project.log(project.run("--json").runs[0]["id"]).read_text() == "lo\n"

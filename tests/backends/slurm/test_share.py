"""A job's default CPUs and memory. Scripts stand in for sites that the lab cannot be."""

import asyncio

import pytest

import muster
from backends.slurm.test_scripts import SLURM, directives, scripts, stand_in
from muster.backends.slurm import client, gpus
from muster.backends.slurm.step import Step
from muster.core.cluster import Host

DGX = "CPUEfctv=224 CPUTot=224 ThreadsPerCore=2 RealMemory=2000000 Gres=gpu:h100:8(S:0,1),nic:8"
OLD = "CPUTot=40 ThreadsPerCore=1 RealMemory=400000 Gres=gpu:v100:4 AvailableFeatures=old,ib"
SPECIAL = "CPUEfctv=112 CPUTot=128 ThreadsPerCore=2 RealMemory=9000 MemSpecLimit=1000 Gres=gpu:8"
CPU_ONLY = "CPUTot=4 RealMemory=1000 Gres=(null)"


def asked(project, monkeypatch, keys, nodes=(DGX,), partition="", config="", refuses="nothing"):
    listed = "\n".join(f"NodeName=n{number} {node}" for number, node in enumerate(nodes))
    scontrol = f"""case "$*" in
    *config) echo 'SelectTypeParameters = CR_CORE_MEMORY\n{config}';;
    *partition) echo 'PartitionName=a Default=NO Nodes=x OverSubscribe=EXCLUSIVE
PartitionName=b Default=YES Nodes=n[0-9] {partition}';;
    *) echo '{listed}';;
    esac"""
    sbatch = f'case "$*" in *{refuses}*) exit 1;; esac'
    stand_in(project, monkeypatch, scontrol=scontrol, sbatch=sbatch)
    (text,) = scripts(project, slurm={"gpus_per_node": 2} | keys)
    found = dict(line.partition("=")[::2] for line in directives(text))
    return found.get("--cpus-per-task"), found.get("--mem")


@pytest.mark.parametrize(
    "keys, site, expected",
    [
        ({}, {}, ("28", "500000M")),
        ({"gpus_per_node": 8}, {"nodes": [SPECIAL, CPU_ONLY]}, ("14", "8000M")),
        ({}, {"nodes": [DGX, OLD]}, ("10", "200000M")),
        ({"gpus_per_node": "h100:2"}, {"nodes": [DGX, OLD]}, ("28", "500000M")),
        ({"gpus_per_node": 8}, {"nodes": [DGX, OLD]}, ("28", "2000000M")),
        ({"options": ["-C old&ib"]}, {"nodes": [SPECIAL, OLD]}, ("10", "200000M")),
        ({"options": ["--hint=nomultithread"]}, {}, ("14", "500000M")),
        ({"cpus_per_node": 6}, {}, ("6", "500000M")),
        ({"cpus_per_node": 200}, {"config": "DefMemPerCPU = 4000"}, ("200", None)),
        ({"memory": "1G"}, {}, ("28", "1G")),
        ({"options": ["--cpus-per-gpu=4"]}, {}, (None, "500000M")),
        ({"options": ["--mem-per-cpu=30G"]}, {}, (None, None)),
        ({"options": ["--exclusive"]}, {}, (None, None)),
        ({"options": ["--exclusive=user"]}, {}, ("28", "500000M")),
        ({"gpus_per_node": 0}, {}, (None, None)),
        ({"partition": "a"}, {}, (None, None)),
        ({}, {"partition": "JobDefaults=DefCpuPerGPU=8,DefMemPerGPU=100"}, (None, None)),
        ({}, {"partition": "MaxCPUsPerNode=20 MaxMemPerCPU=1000"}, ("10", "20000M")),
        ({}, {"config": "SelectTypeParameters = CR_CORE"}, ("28", None)),
        ({}, {"refuses": "--mem="}, ("28", None)),
        ({}, {"refuses": "--cpus-per-task"}, (None, None)),
        ({}, {"refuses": "--nodes"}, ("28", "500000M")),
        ({"login": "login.example.org"}, {}, (None, None)),
    ],
)
def test_the_share(project, monkeypatch, keys, site, expected):
    assert asked(project, monkeypatch, keys, **site) == expected


@pytest.mark.parametrize(
    "rows, state",
    [
        ("7|FAILED|/a\n7.batch|FAILED|\n7.0|OUT_OF_MEMORY|", "OUT_OF_MEMORY"),
        ("7|FAILED|/a\n7.9|OUT_OF_MEMORY|\n7.10|COMPLETED|", "FAILED"),
        ("7|CANCELLED by 0|/a\n7.0|OUT_OF_MEMORY|", "CANCELLED"),
    ],
)
def test_a_failed_job_has_the_cause_of_its_last_step(project, monkeypatch, rows, state):
    stand_in(project, monkeypatch, sacct=f"echo '{rows}'")
    assert SLURM.accounted("7").state == state


@pytest.mark.parametrize(
    "request_, cpus, counts, warned",
    [
        ("TresPerTask=gres/gpu:1", "4(x3)", {"n1": 4, "n2": 4, "n3": 1}, ["1 to 4 GPUs"]),
        ("TresPerJob=gres:gpu:9", "1(x3)", {"n1": 4, "n2": 4, "n3": 1}, ["1 to 4", "one CPU"]),
        ("TresPerNode=gres/gpu:4", "4(x3)", {}, []),
    ],
)
def test_an_allocation_s_gpus(project, monkeypatch, request_, cpus, counts, warned):
    details = f"""JobId=7
     Nodes=n[1-2] CPU_IDs=0-3 Mem=100 GRES=gpu:a100:4(IDX:0-1,4,6),nic:2(IDX:0-1)
     Nodes=n3 CPU_IDs=0-3 Mem=100 GRES=gpu:1(IDX:0)
   {request_}"""
    stand_in(project, monkeypatch, scontrol=f"echo '{details}'")
    monkeypatch.setenv("SLURM_STEP_ID", "0")
    assert gpus.granted("7") == counts
    hosts = [Host(name, name) for name in ("n1", "n3")]
    said = gpus.warnings(counts, hosts, {"SLURM_JOB_CPUS_PER_NODE": cpus})
    assert all(part in one for part, one in zip(warned, said, strict=True))


def test_a_cluster_is_one_name_and_part_of_the_id(project):
    def run_id(**keys):
        file = project.experiment(run="true", cluster={"slurm": keys})
        return muster.dry_run(file, out=project.out).request.manifest.runs[0].id

    assert len({run_id(), run_id(cluster="wice"), run_id(cluster="genius")}) == 3
    for keys in {"cluster": "a,b"}, {"cluster": "all"}, {"options": ["-M wice"]}:
        with pytest.raises(muster.InputError, match=r"one cluster|slurm\.cluster"):
            run_id(**keys)


def test_every_command_goes_where_sbatch_does(monkeypatch):
    monkeypatch.setenv("SBATCH_CLUSTERS", "genius")
    for key, expected in (None, "genius"), ("wice", "wice"):
        env = client.environment(key)
        assert (env["SBATCH_CLUSTERS"], env["SLURM_CLUSTERS"]) == (expected, expected)


def test_a_ranks_memory_does_not_end_the_agents_step(project, monkeypatch):
    """With a site's OOMKillStep, unless srun is told otherwise. If it ends, the cause is named."""
    told = 'echo "srun: error: n1: task 0: Out Of Memory $SLURM_OOM_KILL_STEP"'
    stand_in(project, monkeypatch, srun=told)
    monkeypatch.setenv("SLURM_OOM_KILL_STEP", "1")

    async def ended():
        agents = Step("7", [Host("n1", "n1")], ["true"], 0)
        await agents.tasks["n1"].ended.wait()
        await agents.close()
        return agents.tasks["n1"]

    task = asyncio.run(ended())
    assert b"Out Of Memory 0" in task.errors
    assert task.node.lost.cause == "out-of-memory"

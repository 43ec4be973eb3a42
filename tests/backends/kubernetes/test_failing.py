"""Failures on real Kubernetes, as a user who has only the manual's Role."""

import os
import signal
import tempfile
from pathlib import Path

import pytest

from backends.kubernetes.user import HOLD, neighbours, second_pod, told
from lab.machine import REPOSITORY, wait_for
from lab.slurm import Slurm, need_slurm
from project import Project, finish

pytestmark = pytest.mark.slow

TRAIN = """
import os, sys, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
rank, saved = dist.get_rank(), os.environ["MUSTER_RUN_DIR"] + "/state.pt"
first, weights = torch.load(saved) if os.path.exists(saved) else (0, torch.zeros(4))
print("from step", first)
for step in range(first, 8):
    data = torch.randn(16, 4, generator=torch.Generator().manual_seed(2 * step + rank))
    error = data @ weights - data.sum(1)
    both = torch.cat([data.T @ error / 16, error.square().mean()[None]])
    dist.all_reduce(both)
    weights -= 0.05 * both[:4]
    print(f"step={step + 1} loss={both[4] / 2:.6f}")
    if rank == 0:
        torch.save((step + 1, weights), saved + ".new")
        os.rename(saved + ".new", saved)
    dist.barrier()
    if step == 3 and "HOLD" in os.environ and os.environ["MUSTER_ATTEMPT"] == "0":
        open(f"{os.environ['HOLD']}/up-{rank}", "w").close()
        time.sleep(600)
dist.destroy_process_group()  # or gloo's thread may abort the exit
"""
SAVES = "trap 'sleep 3; touch $MUSTER_RUN_DIR/saved-$RANK; exit 0' TERM"
GOES_ON = f"[ -e $MUSTER_RUN_DIR/saved-1 ] && exit; {SAVES}; {HOLD}"


def test_a_failed_pull_is_named(cluster, user):
    """Each node has a registry that holds nothing."""
    for host in cluster.lab.hosts:
        host.sh("mkdir /tmp/registry; busybox httpd -p 127.0.0.1:5000 -h /tmp/registry &>/dev/null")
    failure = user.failure(container="127.0.0.1:5000/none:1", retries=1)
    assert failure["cause"] == "environment"
    assert "cannot pull the image" in failure["message"] and "not found" in failure["message"]


def test_an_exceeded_quota_is_named(cluster, user):
    cluster.kubectl("create", "quota", "gpus", "--hard=requests.nvidia.com/gpu=1")
    failure = user.failure()
    assert failure["cause"] == "environment" and "exceeded quota: gpus" in failure["message"]


def test_an_evicted_run_saves_and_goes_on(cluster, user):
    user.keys(storage="/data/runs")
    user.experiment(run=GOES_ON, retries=1)
    process = user.begin()
    pod, node = second_pod(cluster)
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
    path = f"/api/v1/namespaces/{cluster.namespace}/pods/{pod}/eviction"
    cluster.kubectl("create", "--raw", path, "-f", "-", stdin=eviction)
    done = finish(process)
    first, second = user.attempts(done.runs[0])
    assert (first["failure"]["cause"], first["failure"]["host"]) == ("preempted", node)
    assert "evicted" in first["failure"]["message"] and second["status"] == "ok"
    assert "until the lost ranks" not in done.err


def test_a_pre_empted_run_saves_and_goes_on_elsewhere(cluster, user):
    user.keys(storage="/data/runs")
    user.experiment(run=GOES_ON, retries=1)
    process = user.begin()
    _, node = second_pod(cluster)
    cluster.kubectl("create", "priorityclass", "urgent", "--value=1000")
    with neighbours(cluster, [node], priorityClassName="urgent"):
        (run,) = finish(process).runs
    failure = user.attempts(run)[0]["failure"]
    assert (failure["cause"], failure["host"]) == ("preempted", node)
    assert "higher priority" in failure["message"] and node not in run["hosts"]


def test_a_hang_names_the_rank(user):
    failure = user.failure(run="[ $RANK != 1 ] || sleep 600", hang_timeout="5s")
    assert (failure["cause"], failure["rank"]) == ("hang", 1) and "in sleep" in failure["message"]


def test_a_straggler_is_named_by_its_node(user):
    user.write("training.py", (REPOSITORY / "tests/watching/training.py").read_text())
    user.experiment(run="python training.py allreduce --steps 35 --slow 1 --factor 3")
    (run,) = user.run("--json").runs
    assert [(one["host"], one["rank"]) for one in run["stragglers"]] == [(run["hosts"][1], 1)]


def test_the_memory_limit_is_the_cause(user):
    user.keys(memory="200Mi", nodes=1)
    assert user.failure(run="python3 -c \"x = b'x' * 2**30\"")["cause"] == "out-of-memory"


def test_a_run_outlives_a_broken_exec_and_the_api_servers_restart(cluster, user):
    user.experiment(run=HOLD)
    process, notes = user.watched()
    user.await_ranks(process)
    lines = cluster.lab.controller.processes()
    os.kill(next(pid for pid, line in lines.items() if " exec -i " in line), signal.SIGKILL)
    told(notes, "a new one has taken over")
    cluster.restart_api_server()
    wait_for(lambda: notes.read_text().count("taken over") == 3, 60, "both connections")
    user.go_on()
    (run,) = finish(process).runs
    assert len(user.attempts(run)) == 1


def test_a_killed_controller_leaves_nothing(cluster, user):
    user.experiment(run=HOLD, host_timeout="5s")
    process = user.begin()
    os.kill(process.inner, signal.SIGKILL)
    wait_for(lambda: all(p["status"]["phase"] != "Running" for p in cluster.get("pods")), 25)
    wait_for(lambda: not cluster.left(), 60, "Kubernetes to remove the Job and the Service")


def test_nor_does_one_whose_pods_cannot_start(cluster, user):
    """They have their nodes and GPUs, and wait for a volume."""
    main = {"name": "main", "volumeMounts": [{"name": "key", "mountPath": "/key"}]}
    key = {"name": "key", "secret": {"secretName": "missing"}}
    user.keys(pod={"volumes": [key], "containers": [main]})
    user.experiment(run="true", host_timeout="5s")
    process, notes = user.watched()
    told(notes, "Waiting for a pod to start")
    os.kill(process.inner, signal.SIGKILL)
    assert all("nodeName" in pod["spec"] for pod in cluster.get("pods"))
    wait_for(lambda: not cluster.left(), 90, "Kubernetes to remove the Job and the Service")


def test_the_next_command_ends_a_killed_controllers_ranks_first(cluster, user):
    user.keys(storage="/data/runs")
    user.experiment(
        run=f"exec 9>$HOLD/lock-$RANK; flock -n 9; [ $MUSTER_ATTEMPT = 1 ] || {{ {HOLD}; }}"
    )
    os.kill(user.begin().inner, signal.SIGKILL)
    assert "which an earlier command left" in user.run().err


def test_one_file_has_one_loss_everywhere_and_after_a_power_loss(cluster, user):
    """The last test, since the node stays down."""
    need_slurm()
    lab, keys = cluster.lab, {"nodes": 2, "ranks_per_node": 1, "retries": 1, "host_timeout": "10s"}
    site = Project(Path(tempfile.mkdtemp(dir=lab.shared)), lab)
    for project in (site, user):
        project.write("train.py", TRAIN)
        project.experiment(run="python train.py", **keys)
    Slurm(lab, sshd=True)
    site.write("slurm.yaml", "slurm: {partition: main}")
    ways = {"ssh": ("-w", "n1,n2"), "slurm": ("-c", "slurm.yaml")}
    others = [site.start("run", "experiment.yaml", *ways[w], "--json", "--out", w) for w in ways]
    user.keys(storage="/data/runs")
    process = user.begin()
    (loss,) = {finish(other).runs[0]["metrics"]["loss"] for other in others}

    _, node = second_pod(cluster)
    lab.power_off(lab[node])
    del lab.machines[node]
    (run,) = finish(process).runs
    first, _ = user.attempts(run)
    assert (first["failure"]["cause"], first["failure"]["host"]) == ("host-lost", node)
    assert (run["status"], run["metrics"]["loss"]) == ("ok", loss) and node not in run["hosts"]
    assert "from step 4" in user.log(run["id"], attempt=1).read_text()

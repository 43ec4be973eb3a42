"""Kubernetes, on 2 lab nodes: from the command to the exit of a job that does one all-reduce.

The peer is a hand-written Indexed Job with torchrun, from `kubectl create` until it is complete.
Its script is on a volume already, and its removal is not timed. Muster's time includes
sending the code and removing its pods. A later run's time is what it adds to a sweep.
Also the requests that the API server logs while a job prints 2,000 steps in 20 s.

The argument is the number of rounds.
"""

import shutil
import sys

from backends.kubernetes.user import User
from bench_launch import JOB
from harness import report, side_by_side
from lab import Lab
from lab.kubernetes import IMAGE, Kubernetes
from lab.machine import wait_for
from project import finish

STEPS = """
import os, pathlib, time

hold = pathlib.Path(os.environ["HOLD"])
(hold / f"up-{os.environ['RANK']}").touch()
for step in range(2000):
    print(f"step={step} loss=1.5", flush=True)
    time.sleep(0.01)
(hold / "done").touch()
while not (hold / "go").exists():
    time.sleep(0.1)
"""
LATER = 4  # their time is a difference of two commands, whose noise they share


def by_hand(cluster):
    torchrun = (
        "python -m torch.distributed.run --nnodes 2 --node-rank $JOB_COMPLETION_INDEX "
        "--master-addr train-0.train /data/job.py"
    )
    volumes, mounts = [], []
    for number, (path, keys) in enumerate(cluster.keys()["volumes"].items()):
        claim = {"persistentVolumeClaim": {"claimName": keys.get("claim")}}
        source = claim if "claim" in keys else {"hostPath": {"path": path}}
        volumes.append({"name": f"v{number}", **source})
        mounts.append({"name": f"v{number}", "mountPath": path})
    main = {"name": "main", "image": IMAGE, "command": ["sh", "-c", torchrun]}
    main |= {"volumeMounts": mounts, "resources": {"limits": {"nvidia.com/gpu": 1}}}
    pod = {"containers": [main], "volumes": volumes, "subdomain": "train", "restartPolicy": "Never"}
    job = {"completionMode": "Indexed", "completions": 2, "parallelism": 2, "backoffLimit": 0}
    names = {"clusterIP": "None", "selector": {"job-name": "train"}}
    specs = {
        ("v1", "Service"): names | {"publishNotReadyAddresses": True},
        ("batch/v1", "Job"): job | {"template": {"spec": pod}},
    }
    items = [
        {"apiVersion": version, "kind": kind, "metadata": {"name": "train"}, "spec": spec}
        for (version, kind), spec in specs.items()
    ]
    cluster.kubectl("create", "-f", "-", stdin={"apiVersion": "v1", "kind": "List", "items": items})
    cluster.kubectl("wait", "--for=condition=complete", "--timeout=110s", "job/train")


def launch(cluster, rounds):
    user = User(cluster)
    shutil.copy(user.write("job.py", JOB), cluster.volume)
    user.experiment(run="python job.py {{ n }}", sweep={"n": [*range(1 + LATER)]}, reuse=False)

    def clear():
        cluster.kubectl("delete", "job/train", "service/train")
        wait_for(lambda: not cluster.left(), 60)

    took = side_by_side(
        {
            "peer": lambda: by_hand(cluster),
            "clear": clear,
            "first": lambda: user.run("--set", "n=0"),
            "sweep": user.run,
        },
        rounds,
        warm_up=int(rounds > 1),
    )
    peer, later = took["peer"], (took["sweep"] - took["first"]) / LATER
    for what, ours, target in (("the first run", took["first"], 1), ("a later run", later, 0.6)):
        what = f"Kubernetes: {what} against a Job with torchrun"
        report(what, ours / peer, at_most=target, detail=f"{ours:.1f} s against {peer:.1f} s")


def requests(cluster):
    user = User(cluster)
    user.write("steps.py", STEPS)
    user.experiment(run="python steps.py")
    before = cluster.requests()
    process, _ = user.watched()
    user.await_ranks(process)
    during = cluster.requests()
    wait_for((user.hold / "done").exists, 120)
    during = cluster.requests() - during
    user.go_on()
    finish(process)
    detail = f"{cluster.requests() - before} for the whole command"
    report("Kubernetes: requests in 2,000 steps", during, "requests", at_most=0, detail=detail)


if __name__ == "__main__":
    with Lab(hosts=2) as lab:
        kubernetes = Kubernetes(lab)
        launch(kubernetes, int(sys.argv[1]) if sys.argv[1:] else 3)
        requests(kubernetes)

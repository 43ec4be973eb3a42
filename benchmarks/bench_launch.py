"""Launching, on 4 lab hosts: from the command to the exit of a job that does one all-reduce.

The floor is pdsh starting python directly, with the rank variables set. "First" has no ssh
connection open yet. Also the controller's peak memory while a job prints 1 GB.
"""

import contextlib
import re
import time
from pathlib import Path

from harness import report, side_by_side
from lab import Lab
from lab.cluster import VENV
from project import Project, finish

JOB = """
    import torch, torch.distributed as dist

    dist.init_process_group("gloo")
    total = torch.ones(1)
    dist.all_reduce(total)
    assert total.item() == dist.get_world_size()
    dist.destroy_process_group()
"""
GIGABYTE = 10**9
FLOODS = {
    "lines with 2.5 million steps": f"seq -f 'step=%.0f loss=2.5\n{'word ' * 75}' 3e6 || true",
    "binary bytes": "cat /dev/urandom || true",
    "one endless line": "tr '\\0' x </dev/zero || true",
}


def launch(lab):
    project, master = Project(lab.shared, lab), lab["n1"].address
    job = project.write("job.py", JOB)
    project.experiment(cluster={"hosts": "n[1-4]"}, run="python job.py", reuse=False)

    def pdsh(command):
        line = f"pdsh -S -R ssh -w 'n[1-4]' 'GLOO_SOCKET_IFNAME=eth0 {command} {job}'"
        return lambda: lab.controller.sh(line, user=True)

    python = VENV / "bin/python"
    flags = f"--nnodes 4 --node-rank %n --master-addr {master}"
    took = side_by_side(
        {
            "floor": pdsh(f"RANK=%n WORLD_SIZE=4 MASTER_ADDR={master} MASTER_PORT=29400 {python}"),
            "torchrun": pdsh(f"{python} -m torch.distributed.run {flags}"),
            "disconnect": lab.end_user_processes,
            "first": project.run,
            "again": project.run,
        },
        rounds=7,
    )
    floor = took["floor"]
    peers = f"the floor {floor:.2f} s; pdsh with torchrun {took['torchrun'] / floor:.2f}x"
    for name in ("first", "again"):
        what, detail = f"`run` on 4 hosts ({name}) over the floor", f"{took[name]:.2f} s; {peers}"
        report(what, took[name] / floor, at_most=1.25, detail=detail)


def peak_megabytes(process):
    status, peak = Path(f"/proc/{process.inner}/status"), 0
    while process.poll() is None:
        with contextlib.suppress(OSError, TypeError):
            peak = int(re.search(r"VmHWM:\s*(\d+)", status.read_text())[1])
        time.sleep(0.02)
    return peak * 1024 / 1e6


def flood(lab):
    project, peaks = Project(lab.private, lab), {}
    for name, command in FLOODS.items():
        run = f"{{ {command}; }} | head -c {GIGABYTE}"
        project.experiment(cluster={"hosts": "n1"}, workdir="~", run=run)
        with (lab.folder / "said").open("w") as said:
            process = project.start("run", "experiment.yaml", stdout=said, stderr=said)
            peaks[name] = peak_megabytes(process)
        process.wait()
        (log,) = project.out.glob("runs/*/attempt-0/rank-0.log")
        assert log.stat().st_size == GIGABYTE
        finish(process)
        lab.controller.sh(f"rm -r {project.out}")
        lab["n1"].sh("rm -r ~/muster", user=True)
    detail = ", ".join(f"{name} {peak:.0f} MB" for name, peak in peaks.items())
    what = "Controller's memory while a job prints 1 GB"
    report(what, max(peaks.values()), "MB", at_most=200, detail=detail)


if __name__ == "__main__":
    with Lab(hosts=4) as lab:
        launch(lab)
        flood(lab)

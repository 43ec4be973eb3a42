"""What checking a run's inputs costs, in a folder with 20,000 files and 100 GB of sparse data.

A repeated command that reuses its run is timed beside the same command in a folder that holds only
the job. A launch on 4 lab hosts is timed beside pdsh starting python directly, as in bench_launch.
"""

import os
import time

from bench_launch import JOB
from harness import report, seconds, side_by_side
from lab import Lab
from lab.cluster import VENV
from project import Project


def make(lab, name, folders):
    (lab.shared / name).mkdir()
    project = Project(lab.shared / name, lab)
    project.write("job.py", JOB)
    project.experiment(cluster={"hosts": "n[1-4]"}, run="python job.py")
    for number in range(100 * folders):
        suffix = "py" if number % 4 else "json"
        project.write(f"src/{number // 100}/{number}.{suffix}", f"x = {number}\n" * 200)
    for number in range(folders // 2):
        os.truncate(project.write(f"data/{number}.bin", ""), 10**9)
    time.sleep(2)  # a younger file is read again by each command
    return project


def main(lab):
    bare, full = make(lab, "bare", 0), make(lab, "full", 200)
    first = {project: seconds(project.run) for project in (bare, full)}
    took = side_by_side({"bare": bare.run, "full": full.run}, rounds=7)
    detail = (
        f"{took['full']:.2f} s against {took['bare']:.2f} s; "
        f"the first command, which freezes them, {first[full] - first[bare]:.1f} s more"
    )
    what = "20,000 files and 100 GB: time added to a repeated command"
    report(what, took["full"] - took["bare"], "s", at_most=1, detail=detail)

    variables = f"RANK=%n WORLD_SIZE=4 MASTER_ADDR={lab['n1'].address} MASTER_PORT=29400"
    job = f"GLOO_SOCKET_IFNAME=eth0 {variables} {VENV}/bin/python {full.folder}/job.py"
    pdsh = f"pdsh -S -R ssh -w 'n[1-4]' '{job}'"
    took = side_by_side(
        {"floor": lambda: lab.controller.sh(pdsh, user=True), "run": lambda: full.run("--fresh")},
        rounds=7,
    )
    detail = f"{took['run']:.2f} s; the floor {took['floor']:.2f} s"
    what = "20,000 files and 100 GB: `run` on 4 hosts over the floor"
    report(what, took["run"] / took["floor"], at_most=1.25, detail=detail)

    crowded = make(lab, "crowded", 0)
    lab.controller.sh(f"cd {crowded.folder}; mkdir images; cd images; seq 300000 | xargs touch")
    refusal = seconds(lambda: crowded.run(status=2))
    report("A folder with 300,000 files is refused after", refusal, "s")


if __name__ == "__main__":
    with Lab(hosts=4) as lab:
        main(lab)

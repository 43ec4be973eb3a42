"""Long runs, on lab hosts: a soak with random faults, a restart, and the cost of supervision.

The soak is one sweep of 200 runs on 3 hosts, each with a seeded fault on a seeded rank. A restart
is timed from a rank's death to the start of the last new rank, and a plain launch from the command
to the start of the last rank. Supervision is the CPU time of all that Muster keeps on a node (the
agent and its sshd), as a share of the time that a job with ten log lines a second runs.
"""

import contextlib
import os
import random
import statistics
import time
from pathlib import Path

from harness import report
from lab import Lab
from lab.machine import wait_for
from project import Project, finish

# What the rank does, and the status and cause that its run must get.
FAULTS = {
    "true": ("ok", None),
    "setsid sleep 600 &": ("ok", None),
    "python3 -c 'raise KeyError'": ("failed", "exception"),
    "python3 -c 'raise MemoryError'": ("failed", "out-of-memory"),
    "kill -KILL $$": ("failed", "killed"),
    "kill -SEGV $$": ("failed", "killed"),
    "echo full >/dev/full": ("failed", "disk-full"),
    "(trap '' TERM; exec setsid sleep 600) & exit 7": ("failed", "unknown"),
}


def soak(lab, runs=200):
    chance, project = random.Random(8), Project(lab.private, lab)
    cases = [
        {"n": n, "fault": chance.choice(list(FAULTS)), "rank": chance.randrange(3)}
        for n in range(runs)
    ]
    project.experiment(
        cluster={"hosts": "n[1-3]"},
        workdir="~",
        sweep={"case": cases},
        run="echo score={{ n }}; if [ $RANK = {{ rank }} ]; then eval {{ fault }}; fi",
        metrics={"score": r"score=(\d+)"},
    )
    with (lab.folder / "out").open("w+") as out, (lab.folder / "err").open("w") as err:
        process = project.start("run", "experiment.yaml", "--json", stdout=out, stderr=err)
        descriptors, began = [], time.monotonic()
        while process.poll() is None:
            with contextlib.suppress(OSError):
                pids = [process.inner, *lab.job_processes()]
                descriptors.append(sum(len(os.listdir(f"/proc/{pid}/fd")) for pid in pids))
            time.sleep(0.2)
        done, took = finish(process, 1), time.monotonic() - began
        done.out = Path(out.name).read_text()
    wrong = sum(not is_right(*pair) for pair in zip(cases, done.runs, strict=True))
    wrong += sum(row["n"] != str(n) for n, row in enumerate(project.rows()))
    time.sleep(1)
    # The least of a stretch is what stays open between two runs.
    fifth = len(descriptors) // 5
    growth = max(0, min(descriptors[3 * fifth : 4 * fifth]) - min(descriptors[fifth : 2 * fifth]))
    left = len(lab.job_processes())
    detail = f"{wrong} wrong rows, {left} processes, {growth} more descriptors; {took:.0f} s"
    report(f"Left by a soak of {runs} runs", wrong + left + growth, "", at_most=0, detail=detail)


def is_right(case, run):
    status, cause = FAULTS[case["fault"]]
    if not cause:
        return (run["status"], run["metrics"]) == (status, {"score": case["n"]})
    failure, host = run["failure"] or {}, run["hosts"][case["rank"]]
    found = [failure.get(key) for key in ("cause", "host", "rank")]
    return (run["status"], found) == (status, [cause, host, case["rank"]])


def restart(lab, rounds=5):
    project = Project(lab.shared, lab)
    project.experiment(
        cluster={"hosts": "n[1-3]"},
        retries=1,
        reuse=False,
        run="""
            date +%s.%N >up-$MUSTER_ATTEMPT-$RANK
            if [ $MUSTER_ATTEMPT = 0 ]; then
                if [ $RANK = 1 ]; then sleep 1; date +%s.%N >death; kill -KILL $$; fi
                sleep 600
            fi
        """,
    )

    def last(pattern):
        return max(float(file.read_text()) for file in project.folder.glob(pattern))

    plain, again = [], []
    for _ in range(rounds):
        began = time.time()
        project.run()
        plain.append(last("up-0-*") - began)
        again.append(last("up-1-*") - last("death"))
    plain, again = statistics.median(plain), statistics.median(again)
    detail = f"restart {again:.2f} s; plain launch {plain:.2f} s"
    report("A restart, beyond a plain launch", again - plain, "s", at_most=3, detail=detail)


def cpu_seconds(pids):
    tasks = [task for pid in pids for task in Path(f"/proc/{pid}/task").iterdir()]
    return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9


def supervision(lab, seconds=15):
    project = Project(lab.private, lab)
    project.experiment(
        cluster={"hosts": "n[1-2]"},
        workdir="~",
        hang_timeout="1m",
        run=f"python -c {{{{ code }}}} {seconds + 4}",
        params={"code": STEPS},
    )
    process = project.start("run", "experiment.yaml")
    wait_for(lambda: "itertools" in str(lab["n1"].processes()))
    time.sleep(2)
    ours = [pid for pid, line in lab["n1"].processes().items() if "itertools" not in line]
    before = cpu_seconds(ours), cpu_seconds([process.inner])
    time.sleep(seconds)
    node, controller = cpu_seconds(ours) - before[0], cpu_seconds([process.inner]) - before[1]
    finish(process)
    detail = f"of one core; the controller takes {100 * controller / seconds:.2f}% of its own"
    report("Supervision on a node", 100 * node / seconds, "%", at_most=1, detail=detail)


STEPS = """
import itertools, sys, time
for step in itertools.islice(itertools.count(1), 10 * int(sys.argv[1])):
    end = time.monotonic() + 0.1
    while time.monotonic() < end:
        pass
    print("step=%d loss=2.5 step_time_ms=100" % step)
"""

if __name__ == "__main__":
    with Lab(hosts=3) as lab:
        soak(lab)
        restart(lab)
        supervision(lab)

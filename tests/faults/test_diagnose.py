"""`muster diagnose`, on logs that Muster did not write."""

import gzip
import os
import socket
import subprocess
import sys
import textwrap

import pytest
from hypothesis import given
from hypothesis import strategies as st

from muster.core.record import CAUSES
from muster.launch.diagnosis.logs import diagnose_logs


def raised(prefix, error):
    lines = ["Traceback (most recent call last):", '  File "train.py", line 9, in <module>']
    return "".join(f"{prefix}{line}\n" for line in [*lines, "    step()", error])


def late(rank):
    return (
        f"[rank{rank}]:[E101 ProcessGroupNCCL.cpp:1] Watchdog caught collective operation timeout\n"
    )


PEER = "RuntimeError: Connection reset by peer"
OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"
STEPS = "".join(f"step={n} loss=2.5 step_time_ms=9\n" for n in range(5))
CANCEL = "slurmstepd: error: *** JOB 7 ON gpu01 CANCELLED AT 2026-01-01T00:00:00 {}***\n"
JOINED = "".join(
    f"gpu0{1 + n // 2}:1{n}:1{n} [{n % 2}] NCCL INFO comm 0x1 rank {n} nranks 4 - Init COMPLETE\n"
    for n in range(4)
)
CASES = {
    "srun labels": (
        raised("0: ", PEER)
        + raised("3: ", "KeyError: 'x'")
        + "srun: error: gpu01: task 0: Exited with exit code 1\n"
        + "srun: error: gpu02: tasks 2-3: Exited with exit code 1\n"
        + "srun: error: gpu01: task 1: Killed\n",
        ("exception", "gpu02", 3),
    ),
    "NCCL's hosts": (
        JOINED + late(0) + raised("[rank2]: ", OOM),
        ("gpu-out-of-memory", "gpu02", 2),
    ),
    "pdsh": (
        raised("n1: [rank0]: ", PEER) + raised("n2: [rank5]: ", OOM),
        ("gpu-out-of-memory", "n2", 5),
    ),
    "mpirun": (
        raised("[1,0]<stderr>:", PEER)
        + "mpirun noticed that process rank 6 with PID 9 on node n4 exited on signal 11 (Segm).\n",
        ("killed", "n4", 6),
    ),
    "Slurm's memory limit": (
        raised("[rank0]: ", PEER)
        + "slurmstepd: error: Detected 1 oom_kill event in StepId=7.0.\n"
        + "srun: error: gpu02: task 3: Out Of Memory\n",
        ("out-of-memory", "gpu02", 3),
    ),
    "time limit": (
        STEPS + CANCEL.format("DUE TO TIME LIMIT ") + raised("", PEER),
        ("timeout", None, None),
    ),
    "pre-emption": (CANCEL.format("DUE TO PREEMPTION "), ("preempted", None, None)),
    "scancel": (STEPS + CANCEL.format(""), ("killed", None, None)),
    "node failure": ("srun: error: Node failure on gpu07\n", ("host-lost", "gpu07", None)),
    "the silent rank": (JOINED + late(0) + late(1) + late(3), ("hang", "gpu02", 2)),
    "two silent ranks": (JOINED + late(0) + late(1), ("hang", None, None)),
    "echoes alone": (raised("[rank0]: ", PEER), ("unknown", None, None)),
    "survived": (
        raised("[rank1]: ", OOM) + STEPS + raised("[rank0]: ", "OSError: x"),
        ("exception", None, 0),
    ),
    "a warning": ("Warning: No module named 'apex'\n" + STEPS, ("unknown", None, None)),
    "dmesg": ("[ 9.1] NVRM: Xid (PCI:0000:3b:00): 79, pid=1, gone\n", ("gpu-fault", None, None)),
}


@pytest.mark.parametrize(("text", "expected"), CASES.values(), ids=CASES)
def test_the_first_failure_is_told_from_its_echoes(text, expected):
    failure = diagnose_logs([("slurm-7.out", text.split("\n"))])
    assert (failure.cause, failure.host, failure.rank) == expected


@given(
    st.lists(st.sampled_from("".join(text for text, _ in CASES.values()).split("\n")) | st.text())
)
def test_no_text_upsets_it(lines):
    assert diagnose_logs([("rank-1.log", lines)]).cause in CAUSES


@pytest.mark.parametrize(
    ("fault", "cause"), [("raise KeyError(7)", "exception"), ("os.kill(os.getpid(), 9)", "killed")]
)
def test_the_real_torchruns_output(project, fault, cause):
    script = f"""
        import os, time
        if os.environ["RANK"] == "1":
            {fault}
        time.sleep(60)
    """
    project.write("job.py", textwrap.dedent(script))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    argv = [*launcher, "--master-addr=127.0.0.1", f"--master-port={port}", "job.py"]
    done = subprocess.run(argv, cwd=project.folder, capture_output=True, env=os.environ)
    project.write("logs/slurm-1.out.gz", gzip.compress(done.stderr))
    failure = project.muster("diagnose", "logs", "--json").json["failure"]
    assert (failure["cause"], failure["rank"]) == (cause, 1)
    assert failure["host"]


def test_a_results_folder_and_a_missing_file(project):
    project.experiment(run="exit {{ n }}", sweep={"n": [0, 3]})
    project.run(status=1)
    assert "(n=3):\nlocalhost rank 0 failed first" in project.muster("diagnose", project.out).out
    assert "cannot read nosuch.out" in project.muster("diagnose", "nosuch.out", status=2).err

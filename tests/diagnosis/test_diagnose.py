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
from muster.diagnosis.logs import diagnose_logs


def raised(prefix, error):
    lines = ["Traceback (most recent call last):", '  File "train.py", line 9, in <module>']
    return "".join(f"{prefix}{line}\n" for line in [*lines, "    step()", error])


def late(rank):
    return (
        f"[rank{rank}]:[E101 ProcessGroupNCCL.cpp:1] Watchdog caught collective operation timeout\n"
    )


def summary(code, other=None):
    """torchrun's, with rank 5 as the root cause."""

    def entry(rank, code):
        return f"  host      : n3\n  rank      : {rank}\n  exitcode  : {code} (pid: 1)\n"

    others = entry(4, other) if other else ""
    return f"Failures:\n{others}Root Cause (first observed failure):\n{entry(5, code)}"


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
    "only torchrun's summary": (summary(1, other=-9), ("unknown", "n3", 5)),
    "the root cause comes last": (summary(-11, other=-9), ("killed", "n3", 5)),
    "one task's status": (
        "srun: error: n2: task 3: Exited with exit code 1\n",
        ("unknown", "n2", 3),
    ),
    "many tasks' status": (
        "srun: error: n2: tasks 0-3: Exited with exit code 1\n",
        ("unknown", None, None),
    ),
    "thrown in C++": (
        "  what():  CUDA error: misaligned address\n" + late(1) + summary(-6),
        ("exception", "n3", 5),
    ),
    "NCCL's reason comes later": (
        raised("[rank2]: ", "torch.distributed.DistBackendError: NCCL error in: a.hpp:1")
        + "[rank2]: Last error:\n[rank2]: Cuda failure 2 'out of memory'\n",
        ("gpu-out-of-memory", None, 2),
    ),
    "a loader's worker": (
        raised("", "OSError: Caught OSError in DataLoader worker process 0.")
        + "Original "
        + raised("", "OSError: [Errno 28] No space left on device"),
        ("disk-full", None, None),
    ),
    "an ignored exception": (
        "Exception ignored in: <function f>\n"
        + raised("", "KeyError: 1")
        + raised("[rank3]: ", OOM),
        ("gpu-out-of-memory", None, 3),
    ),
    "a harmless missing command": (
        "job.sh: line 2: ml: command not found\n" + late(0),
        ("hang", None, None),
    ),
    "a fatal missing command": (
        "job.sh: line 2: torchrun: command not found\n"
        "srun: error: n1: task 0: Exited with exit code 127\n",
        ("environment", None, None),
    ),
    "stuck until the time limit": (
        raised("[rank3]: ", "KeyError: 1") + CANCEL.format("DUE TO TIME LIMIT "),
        ("exception", None, 3),
    ),
    "cancelled after a hang": (late(0) + CANCEL.format(""), ("hang", None, None)),
    "swept up after a hang": (late(0) + "srun: error: n2: task 4: Killed\n", ("hang", None, None)),
    "swept up after scancel": (
        CANCEL.format("DUE to SIGNAL Terminated ") + "srun: error: n2: task 4: Killed\n",
        ("killed", None, None),
    ),
    "time stamps": (
        raised("2026-01-01T00:00:00.5Z [rank3]: ", OOM),
        ("gpu-out-of-memory", None, 3),
    ),
    "an unknown prefix": (raised("(worker pid=7) ", "KeyError: 1"), ("exception", None, None)),
    "--tee": (raised("[rank1]:[rank9]: ", "KeyError: 1"), ("exception", None, 9)),
    "Open MPI 5": (raised("[prterun-n1-7@1,3]<stderr>: ", "KeyError: 1"), ("exception", None, 3)),
    "MPICH": (raised("[3] ", "KeyError: 1"), ("exception", None, 3)),
    "a progress bar": (
        " 9%|#  | 1/11 [00:01<00:09]" + raised("[rank3]: ", "KeyError: 1"),
        ("exception", None, 3),
    ),
    "tracebacks that overlap": (
        raised("", "Done") + raised("", PEER) + "KeyError: 1\n" + summary(1),
        ("exception", "n3", 5),
    ),
    "no traceback": ("SyntaxError: invalid syntax\n" + summary(1), ("exception", "n3", 5)),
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

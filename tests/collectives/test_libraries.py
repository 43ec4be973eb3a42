"""`--library` with the real loader, and small C programs in the place of NCCL and its tests."""

import subprocess

import pytest

from lab.software import need
from results.logs import nccl

BENCH = [
    "bench",
    "collectives",
    "--collective",
    "all_reduce",
    "--ranks-per-node",
    "1",
    "-b",
    "1K",
    "-e",
    "1K",
]
TOOL = ["--tool", "nccl-tests", "--no-mpi", "--tool-dir"]
LIBRARY = """
int ncclInner(void) { return SPEED; }
int ncclCommInitRank(void) { return ncclInner(); }
"""
PROGRAM = """
#include <stdio.h>
int ncclCommInitRank(void);
int main(void) { return fputs(ncclCommInitRank() == 1 ? %s : %s, stdout) < 0; }
"""


@pytest.fixture
def built(project):
    need("/usr/bin/cc")
    tables = ('"' + nccl(scale=scale).replace("\n", "\\n") + '"' for scale in (1, 2))
    project.write("main.c", PROGRAM % tuple(tables))
    project.write("nccl.c", LIBRARY)
    project.write("broken/libnccl.so", "not a library")
    shared = "-shared -fPIC -Wl,-z,now -Wl,-soname,libnccl.so nccl.c"
    script = f"""
        mkdir stock ours dynamic static
        cc {shared} -DSPEED=1 -o stock/libnccl.so
        cc {shared} -DSPEED=2 -o ours/libnccl.so
        cc main.c -Lstock -lnccl -Wl,--enable-new-dtags,-rpath,$PWD/stock -o dynamic/all_reduce_perf
        cc main.c nccl.c -DSPEED=1 -o static/all_reduce_perf
    """
    subprocess.run(["sh", "-ec", script], cwd=project.folder, check=True)
    return project


@pytest.mark.parametrize(
    "ours", ["ours/libnccl.so", "LD_PRELOAD=ours/libnccl.so", "LD_LIBRARY_PATH=ours"]
)
def test_a_library_counts_only_if_the_program_called_it(built, ours):
    libraries = "--library", "stock", "--library", f"ours {ours}"
    assert "2.00x" in built.muster(*BENCH, *TOOL, "dynamic", *libraries).out
    done = built.muster(*BENCH, *TOOL, "static", *libraries, status=1)
    assert "did not use the library" in done.text and "1.00x" not in done.out
    assert "2 runs: 1 ok, 1 failed" in done.out


@pytest.mark.parametrize(
    ("ours", "said"),
    [
        ("broken/libnccl.so", "cannot load the library"),
        ("stock/libnccl.so ours/libnccl.so", "did not use the library"),
        ("LD_LIBRARY_PATH=nowhere", "there is no folder"),
    ],
)
def test_a_library_that_cannot_have_run_fails(built, ours, said):
    assert said in built.muster(*BENCH, *TOOL, "dynamic", "--library", f"a {ours}", status=1).text


def test_gloo_is_not_timed_under_the_name_of_an_nccl(built):
    done = built.muster(*BENCH, "--device", "cpu", "--library", "ours ours/libnccl.so", status=1)
    assert "the back end is gloo" in done.text

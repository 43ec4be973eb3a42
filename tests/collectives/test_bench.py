"""`muster bench collectives`. The other tools need accelerators, so scripts stand in for them."""

import ctypes.util
from pathlib import Path

import pytest

from lab.software import need
from results.logs import hccl_range, nccl

BENCH = ("bench", "collectives")


def a_library():
    ctypes.CDLL(ctypes.util.find_library("m"))
    return next(w for w in Path("/proc/self/maps").read_text().split() if "/libm.so" in w)


def test_the_built_in_tool_runs_with_no_file(project):
    flags = "--collective all_gather --ranks-per-node 2 -b 4K -e 8K -n 2"
    done = project.muster(*BENCH, *flags.split())
    heading, *rows = (line.split() for line in done.out.split("\n\n")[0].splitlines())
    assert heading == ["collective", "size_bytes", "time_us", "algbw_gb_s", "busbw_gb_s", "wrong"]
    assert [(row[1], row[-1]) for row in rows] == [("4096", "0"), ("8192", "0")]


def test_nccl_tests_compare_libraries(project):
    for name, scale in (("stock", 1), ("ours", 2)):
        project.write(f"{name}.log", nccl(name="alltoall", scale=scale))
    script = f"""#!/bin/sh
        echo "$LD_PRELOAD $*" >> {project.folder}/calls
        cat {project.folder}/${{TABLE:-stock}}.log"""
    project.write("my tools/alltoall_perf", script, 0o755)
    flags = "--tool nccl-tests --no-mpi --collective all_to_all --ranks-per-node 4 -e 1M -n 7"
    libraries = ("--library", "stock", "--library", f"ours {a_library()} TABLE=ours")
    done = project.muster(*BENCH, *flags.split(), "--tool-dir", "my tools", *libraries)
    arguments = " -b 1024 -e 1048576 -f 2 -n 7 -d float -c 1 -g 4"
    assert (project.folder / "calls").read_text() == f"{arguments}\n{a_library()}{arguments}\n"
    assert "ours/stock" in done.out and "2.00x" in done.out

    missing = ("--tool-dir", "my tools", "--library", "ours /nowhere/libnccl.so")
    done = project.muster(*BENCH, *flags.split(), *missing, status=1)
    assert "cannot read the library /nowhere/libnccl.so" in done.text


def test_hccl_demo_is_started_once_on_each_node(project):
    project.write("cluster.yaml", "local: 2")
    project.write(
        "demo/run_hccl_demo.py",
        "import os, sys\n"
        "node = sys.argv[sys.argv.index('--node_id') + 1]\n"
        "open(node, 'w').write(' '.join([os.environ['HCCL_COMM_ID'], *sys.argv[1:]]))\n"
        f"print({hccl_range()!r} if node == '0' else '')\n",
    )
    flags = "--tool hccl_demo --tool-dir demo --collective all_to_all --ranks-per-node 8 -f 4"
    (run,) = project.muster(*BENCH, *flags.split(), "--json").runs
    assert run["metrics"]["busbw_gb_s"] == 0.448
    first, second = ((project.folder / "demo" / node).read_text() for node in "01")
    assert first.replace("--node_id 0", "--node_id 1") == second
    assert "--test all2all --node_id 0 --nranks 16 --ranks_per_node 8" in first
    assert "--size_range 1024 1073741824 --size_range_inc 2" in first


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--collective allreduce", 'Did you mean "all_reduce"'),
        ("-b 2M -e 1M", "above --max-bytes"),
        ("-e lots", "is not a size"),
        ("--tool hccl_demo", "needs --tool-dir"),
        ("--tool nccl-tests --backend gloo", "does not apply"),
        ("--library /opt/libnccl.so", "must begin with a name"),
    ],
)
def test_bad_flags_are_named_and_leave_nothing(project, flags, message):
    assert message in project.muster(*BENCH, *flags.split(), status=2).err
    assert not list(project.folder.iterdir())


def test_rccl_tests_run_as_one_mpi_world(project):
    need("/usr/bin/mpirun")
    script = f"""#!/bin/sh
echo "$OMPI_COMM_WORLD_SIZE $*" >> {project.folder}/calls
[ $OMPI_COMM_WORLD_RANK != 0 ] || echo '{nccl()}'"""
    project.write("all_reduce_perf", script, 0o755)
    flags = "--tool rccl-tests --tool-dir . --collective all_reduce --ranks-per-node 2 -e 1M --json"
    (run,) = project.muster(*BENCH, *flags.split()).runs
    assert run["metrics"]["busbw_gb_s"] > 0
    calls = (project.folder / "calls").read_text().splitlines()
    assert calls == ["2 -b 1024 -e 1048576 -f 2 -d float -c 1 -g 1"] * 2


def test_the_file_that_is_kept_has_no_secret_and_the_current_folder_is_no_input(project):
    project.write("tools/all_reduce_perf", '#!/bin/sh\necho "${#HF_TOKEN} $PLAIN"; exit 1', 0o755)
    project.write("notes.py", "")
    flags = "--tool nccl-tests --no-mpi --tool-dir tools --collective all_reduce --env PLAIN=1"
    flags = *flags.split(), "--env", "HF_TOKEN=correct-horse-battery"
    out = project.folder / "results/bench-collectives"
    project.muster(*BENCH, *flags, "--dry-run")
    assert not out.exists()
    assert "| 21 1" in project.muster(*BENCH, *flags, status=1).err
    assert "PLAIN" in (out / "bench-collectives.yaml").read_text()
    files = [path for path in out.rglob("*") if path.is_file()]
    assert not [path for path in files if b"correct-horse" in path.read_bytes()]
    project.write("notes.py", "changed = True")
    assert "notes.py" not in project.muster(*BENCH, *flags, "--dry-run").text

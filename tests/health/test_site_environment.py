"""`muster check` sees the Python that real modules and a real conda environment give a job."""

import subprocess

import pytest

from lab.machine import REPOSITORY
from lab.software import LMOD, SITE, need

CONDA = REPOSITORY / ".lab/python3.6"


@pytest.mark.parametrize("way", ["modules", "conda"])
def test_the_environment_is_checked_as_the_job_gets_it(project, way):
    need(LMOD, CONDA)
    project.write("modules/old/1.lua", f'prepend_path("PATH", "{CONDA}/bin")')
    start = {"cluster": {"local": 1}, "pre_setup": f"module use {project.folder}/modules"}

    def finding(value, status):
        project.experiment(**start, **{way: value}, run="python train.py")
        flags = ("--only", "job-environment", "--json")
        found = project.muster("check", "experiment.yaml", *flags, status=status).json["findings"]
        (one,) = [entry for entry in found if entry["check"] == "job-environment"]
        return one

    assert "3.6" in finding("old/1" if way == "modules" else str(CONDA), 0)["message"]
    broken = finding("nosuch/1" if way == "modules" else "/nosuch/env", 1)
    assert broken["status"] == "fail" and f"({way})" in broken["message"]


def test_a_program_of_another_mpi_is_found(project):
    need("/usr/bin/mpicc.openmpi", SITE)
    source = REPOSITORY / "tests/launch/ring.c"
    subprocess.run(["mpicc.openmpi", source, "-o", project.folder / "ring"], check=True)
    check = ("check", "experiment.yaml", "--only", "job-environment")
    keys = {"cluster": {"local": 1}, "launcher": "mpi", "run": "./ring"}
    project.experiment(**keys)
    project.muster(*check)
    project.experiment(**keys, env={"PATH": {"prepend": str(SITE / "bin")}})
    said = project.muster(*check, status=1).out
    assert "Open MPI" in said and "MPICH" in said

"""The step that Pyxis would enclose, on a real Slurm. A stand-in for srun takes Pyxis's flags."""

import pytest

from lab.machine import PATH

SRUN = """
#!/bin/bash
[ "$1" != --help ] || exec echo --container-image
for word; do
  case $word in
    --container-image=*) export IMAGE=${word#*=};;
    --container-* | --no-container-*) ;;
    *) kept+=("$word");;
  esac
done
exec /usr/bin/srun "${kept[@]}"
"""


@pytest.mark.parametrize("launcher", ["torch", "mpi"])
def test_ranks_and_steps_go_through_srun(on_slurm, ring, launcher):
    on_slurm.write("bin/srun", SRUN, 0o755)
    on_slurm.write("job.sqsh", "")
    on_slurm.experiment(
        container="job.sqsh",
        launcher=launcher,
        ranks_per_node=2,
        pass_env=["MY_TOKEN"],
        before=["echo ${IMAGE##*/} >from-step"],
        run=f"echo $(hostname) $RANK ${{IMAGE##*/}} $MY_TOKEN; {ring if launcher == 'mpi' else ''}",
        timeout="30s",
    )
    env = {"PATH": f"{on_slurm.folder}/bin:{PATH}", "MY_TOKEN": "s3cret"}
    (run,) = on_slurm.run("--json", "-w", "n2,n1", env=env).runs
    firsts = [on_slurm.log(run["id"], rank).read_text().splitlines()[0] for rank in (1, 2)]
    assert firsts == ["n2 1 job.sqsh s3cret", "n1 2 job.sqsh s3cret"]
    assert (on_slurm.folder / "from-step").read_text() == "job.sqsh\n"
    assert not on_slurm.lab.job_processes()

"""What a job must live through, over SSH and on Slurm alike."""

import tempfile
import time
from pathlib import Path

from lab.links import Links
from lab.machine import wait_for
from project import finish

COUNT = "touch up-$RANK; n=0; until [ -e go ]; do echo $((n += 1)); sleep .05; done; echo end"


def survives_a_break(project, controller, node, **keys):
    """The old connection stays mute for 9 s, which is longer than the lease that it last gave."""
    flags = Path(tempfile.mkdtemp(dir=project.lab.shared))
    flags.chmod(0o777)
    project.experiment(workdir=str(flags), run=COUNT, host_timeout="4s", hang_timeout="3s", **keys)
    process = project.start("run", "experiment.yaml", "--json")
    wait_for(lambda: len(list(flags.glob("up-*"))) == 2, 60)

    def agents():
        return {
            p for p, line in project.lab.job_processes(project.lab[node]).items() if "-ISc" in line
        }

    first = agents()
    with Links(project.lab) as links:
        links.interrupt(node, controller, 3.9)
        wait_for(lambda: agents() - first, what="a second agent")
        time.sleep(8)  # by when the first lease is over
    (flags / "go").touch()
    (run,) = finish(process).runs
    *numbers, last = project.log(run["id"], rank=1).read_text().split()
    assert (run["attempts"], last) == (1, "end")
    assert numbers == [str(n) for n in range(1, len(numbers) + 1)]

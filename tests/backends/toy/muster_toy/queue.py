"""Each job is a folder, with ids such as 3.toy. The file `hold` keeps new jobs waiting."""

import contextlib
import os
import re
import signal
import subprocess
from pathlib import Path

from muster.backends.scheduler import QueuedJob, Scheduler
from muster.core.errors import InputError

_RUN = """
cd "$0"
while [ ! -e cancelled ] && [ -e ../hold -o ! -e "$3" ]; do sleep 0.1; done
sh -c 'echo $$ >pid; [ -e cancelled ] || { echo RUNNING >new; mv new state; exec sh "$0"; }' \\
  "$1" >"$2" 2>&1 && end=COMPLETED || end=FAILED
[ ! -e cancelled ] || end=CANCELLED
echo $end >new; mv new state; touch ended
"""


class ToyQueue(Scheduler):
    title, key, command = "Toy", "toy", "setsid"

    def __init__(self, queue, most_nodes):
        self._queue, self._most_nodes = Path(queue), most_nodes

    def render(self, request, lines):
        return "\n".join([f"#TOY {request.nodes}", *lines, ""])

    def submit(self, script, variables, after, sent_to):
        nodes = int(re.match(r"#TOY (\d+)", script.read_text())[1])
        if nodes > self._most_nodes:
            raise InputError(f"Toy refused the job: it has {self._most_nodes} nodes.")
        job = f"{len(list(self._queue.glob('*.toy'))) + 1}.toy"
        own = self._queue / job
        own.mkdir(parents=True)
        (own / "state").write_text("PENDING")
        (own / "folder").symlink_to(script.parent)
        names = " ".join(f"toy{number}" for number in range(nodes))
        awaited = self._queue / after / "ended" if after else own
        log = script.with_name(self.log_name(job))
        subprocess.run(
            ["setsid", "--fork", "sh", "-c", _RUN, own, script, log, awaited],
            env=os.environ | variables | {"TOY_JOB": job, "TOY_NODES": names},
            check=True,
            **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL),
        )
        return job

    def poll(self, users):
        return [
            QueuedJob(
                link.parent.name,
                link.with_name("state").read_text().strip(),
                reason="held" if (self._queue / "hold").exists() else "",
                folder=os.readlink(link),
            )
            for link in self._queue.glob("*.toy/folder")
        ]

    def cancel(self, jobs):
        for own in map(self._queue.joinpath, jobs):
            (own / "cancelled").touch()
            with contextlib.suppress(OSError, ValueError):
                if not (own / "ended").exists():
                    os.kill(int((own / "pid").read_text()), signal.SIGTERM)

"""What a terminal shows while an experiment runs."""

import contextlib
import os
import pty
import select

from lab.machine import wait_for
from muster.core.text import strip_escapes


def test_a_terminal_gets_the_live_view(project):
    project.write(
        "job.sh",
        """
        echo "hello from rank $RANK"
        echo "step=7 loss=2.5 step_time_ms=10"
        [ $1 = 1 ] || until [ -e go ]; do sleep .02; done
        """,
    )
    project.experiment(cluster={"local": 2}, run="sh job.sh {{ n }}", sweep={"n": [1, 2, 3]})
    ours, theirs = pty.openpty()
    env = {"TERM": "xterm", "COLUMNS": "120"}
    process = project.start("run", "experiment.yaml", stdout=theirs, stderr=theirs, env=env)
    os.close(theirs)
    seen = bytearray()

    def screen():
        with contextlib.suppress(OSError):
            while select.select([ours], [], [], 0)[0] and (data := os.read(ours, 65536)):
                seen.extend(data)
        return strip_escapes(seen.decode(errors="replace"))

    try:
        wait_for(lambda: "step 7  loss 2.5" in screen().partition("1 done, 2 to go, about")[2])
        wait_for(lambda: "hello from rank 0" in screen())
        assert "hello from rank 1" not in screen()
        project.write("go", "")
        wait_for(lambda: screen() and process.poll() is not None)
        assert process.returncode == 0
        assert "report.html" in screen()
    finally:
        process.kill()
        os.close(ours)

"""Commands in the test's own process. Most of a short run's time goes into starting Python."""

import contextlib
import os
import signal
import sys

from click.testing import CliRunner

from muster.cli.main import main
from project import Done, Project


class InProcess(Project):
    """`start` still gives a process of its own."""

    def muster(self, *arguments, status=0, env=None):
        unset = {name: None for name in os.environ if name.startswith(("MUSTER_", "SLURM_"))}
        env = unset | {"VIRTUAL_ENV": sys.prefix} | (env or {})
        with contextlib.ExitStack() as undo:
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                undo.callback(signal.signal, number, signal.getsignal(number))
            undo.callback(os.chdir, os.getcwd())
            os.chdir(self.folder)
            result = CliRunner().invoke(
                main, list(map(str, arguments)), env=env, catch_exceptions=False, prog_name="muster"
            )
        done = Done(result.exit_code, result.stdout, result.stderr)
        assert done.status == status, f"exit {done.status}, not {status}:\n{done.text[-6000:]}"
        return done

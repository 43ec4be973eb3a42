"""Slurm's queue. Each method asks slurmctld once, or not at all."""

from __future__ import annotations

import contextlib
import os
import re
import socket
from collections.abc import Mapping, Sequence
from pathlib import Path

from muster.backends.base import Note
from muster.backends.scheduler import JobRequest, NoAnswer, QueuedJob, Scheduler, Site
from muster.backends.slurm import client, endings, share
from muster.backends.slurm.config import Slurm
from muster.backends.slurm.script import batch_script, job_options
from muster.core import hostlist
from muster.core.cluster import Cluster, Host
from muster.core.codec import digest
from muster.core.errors import InputError
from muster.core.files import state_folder, write_text

# sbatch lets a variable beat the script. Most are named after their option.
_VARIABLES = {
    "time": "TIMELIMIT",
    "mem": "MEM_PER_NODE",
    "A": "ACCOUNT",
    "C": "CONSTRAINT",
    "J": "JOB_NAME",
    "p": "PARTITION",
    "q": "QOS",
    "t": "TIMELIMIT",
}
_BATCH_ONLY = re.compile(
    r"--(array|batch|error|export(-file)?|get-user-env|ignore-pbs|input|(no-)?requeue|open-mode"
    r"|output|propagate|wait)(=|$)|-[aeioW]"
)


def site_name(cluster: Cluster) -> str:
    """While slurmctld is away, its last answer to this machine. Without one, raises NoAnswer."""
    slurm = Slurm.of(cluster) if cluster.config else Slurm()
    if slurm.login:
        return f"slurm {slurm.login.rpartition('@')[2]} {slurm.cluster or ''}".rstrip()
    way, last = [socket.gethostname(), *client.chosen_by(slurm.cluster)], ""
    file = state_folder() / "hosts" / f"slurm-name-{digest(way)[:8]}"
    with contextlib.suppress(OSError, ValueError):
        last = file.read_text("utf-8")
    try:
        config = client.config(slurm.cluster, client.BRIEF)
    except NoAnswer as error:
        if last:
            return last
        if error.may_pass:
            raise
        return f"slurm {slurm.cluster or ''}".rstrip()  # it is not installed here
    name = f"slurm {config.get('ClusterName')} {config.get('SlurmctldHost[0]', '').split('(')[0]}"
    if name != last:
        with contextlib.suppress(OSError):
            state_folder().mkdir(0o700, parents=True, exist_ok=True)
            file.parent.mkdir(exist_ok=True)
            write_text(file, name)
    return name


class SlurmScheduler(Scheduler):
    title = "Slurm"
    key = "slurm"
    command = "sbatch"
    server = "slurmctld"
    unlisted = "squeue does not list it"
    interactive = "`salloc -N NODES`"
    script_name = "job.sbatch"
    advice = {
        "TIMEOUT": "Raise `slurm.time`.",
        "OUT_OF_MEMORY": "Raise `slurm.memory`, or use less.",
    }

    def __init__(self, cluster: Cluster) -> None:
        self._slurm = slurm = Slurm.of(cluster)
        self.login, self.python, self.signal = slurm.login, slurm.python, slurm.signal
        self.cluster = slurm.cluster
        self.free_text = {"`slurm.options`": "\n".join(slurm.options).replace(",", " ")}

    def render(self, request: JobRequest, lines: Sequence[str]) -> str:
        asks = request.may_ask and self.is_installed()
        added = share.default_share(self._slurm, request) if asks else share.Share()
        log = self.log_name("%j")
        return batch_script(self._slurm, request, added, log, self.warning_signal, lines)

    def interactive_command(self, request: JobRequest) -> list[str]:
        options = job_options(self._slurm, request, share.default_share(self._slurm, request), {})
        return ["salloc", *(option for option in options if not _BATCH_ONLY.match(option))]

    def submit(
        self, script: Path, variables: Mapping[str, str], after: str | None, sent_to: Note
    ) -> str:
        export = self._slurm.option("export") or "ALL"
        named = [name for name in export.split(",") if name not in ("NONE", "NIL")]
        flags = ["--export=" + ",".join(named if "ALL" in named else [*named, *variables])]
        flags += [f"--dependency=afterany:{after}"] if after else []
        env = _environment_for(script.read_text("utf-8"), self.cluster) | dict(variables)
        done = client.run(["sbatch", "--parsable", *flags, str(script)], env)
        # A site's wrapper may print more than the id.
        ids = re.findall(r"^(?:Submitted batch job )?([0-9]+)(?:;(\S+))?\s*$", done.stdout, re.M)
        if done.returncode == 0 and ids:
            job, cluster = ids[-1]
            if cluster:
                sent_to(cluster)
            return str(job)
        said = (done.stderr + done.stdout).strip() or f"exit status {done.returncode}"
        if client.is_outage(said):
            raise NoAnswer(said)
        raise InputError(f"Slurm refused the job:\n{said}")

    def poll(self, users: Sequence[int]) -> list[QueuedJob]:
        whose, fields = "--user=" + ",".join(map(str, users)), "--format=%A|%T|%S|%N|%r|%Z"
        text = self._ask("squeue", "--noheader", "--all", "--states=all", whose, fields)
        rows = (line.split("|", 5) for line in text.splitlines() if re.match(r"[0-9]+\|", line))
        return [
            QueuedJob(row[0], row[1], "" if row[2] == "N/A" else row[2], *row[3:])
            for row in rows
            if len(row) == 6
        ]

    def cancel(self, jobs: Sequence[str]) -> None:
        said = client.run(["scancel", "--quiet", *jobs], client.environment(self.cluster)).stderr
        if client.is_outage(said):  # any other complaint is about a job that has ended already
            raise NoAnswer(said.strip())

    def site(self) -> Site | None:
        config = client.config(self.cluster)
        controller = config.get("SlurmctldHost[0]", "").partition("(")[0]
        name = config.get("ClusterName")
        return Site(name, controller, socket.gethostname()) if name else None

    def look_up(self, job: str) -> QueuedJob | None:
        details = _details(job, self.cluster)
        state = details.get("JobState")
        return QueuedJob(job, state, folder=details.get("WorkDir", "")) if state else None

    def accounted(self, job: str) -> QueuedJob | None:
        flags = ["--noheader", "--parsable2", "--format=JobIDRaw,State,WorkDir"]
        flags += [f"--clusters={self.cluster}"] if self.cluster else []  # it reads no variable
        text = self._ask("sacct", *flags, f"--jobs={job}")
        rows = re.findall(rf"^{re.escape(job)}\|([A-Z_]+)[^|\n]*\|?(.*)", text, re.M)
        if not rows:
            return None
        steps = dict(re.findall(rf"^{re.escape(job)}\.(\w+)\|([A-Z_]+)", text, re.M))
        return QueuedJob(job, endings.state_with_steps(rows[-1][0], steps), folder=rows[-1][1])

    def hides_jobs(self) -> bool:
        return "jobs" in client.config(self.cluster).get("PrivateData", "").lower()

    def has_node(self, name: str) -> bool:
        argv = "sinfo", "--noheader", "--all", "--Node", "--format=%n %N"
        return name in client.ask(*argv, cluster=self.cluster, timeout=client.BRIEF).split()

    def state_in_log(self, log: str) -> str | None:
        return endings.state_in_log(log)

    def ending(self, job: str) -> tuple[str | None, bool]:
        details = _details(job, self.cluster)
        requeued = int(details.get("Restarts", 0)) > int(os.environ.get("SLURM_RESTART_COUNT", 0))
        return endings.state_in_details(details), requeued

    def down_nodes(self, hosts: Sequence[Host]) -> list[str]:
        nodes = "--nodes=" + hostlist.fold([host.target for host in hosts])
        text = self._ask("sinfo", "--noheader", "--Node", nodes, "--format=%N %T")
        return list(dict.fromkeys(re.findall(r"^(\S+) (?:down|fail|\S+\*)", text, re.M)))

    def _ask(self, *argv: str) -> str:
        return client.ask(*argv, cluster=self.cluster)


def _environment_for(script: str, cluster: str | None) -> dict[str, str]:
    """The environment, without the variables that would beat the script's own options."""
    named = re.findall(r"^#SBATCH (?:--([\w-]+)|-(\w))", script, re.M)
    names = [_VARIABLES.get(long or short, long.upper().replace("-", "_")) for long, short in named]
    beaten = {f"SBATCH_{name}" for name in (*names, "ERROR", "ARRAY_INX", "WAIT", "EXPORT")}
    return {
        name: value for name, value in client.environment(cluster).items() if name not in beaten
    }


def _details(job: str, cluster: str | None) -> dict[str, str]:
    """The fields of `scontrol show job`. A name or comment may look like one, but the real ones
    that matter here stand between the two."""
    text = client.ask("scontrol", "show", "job", job, cluster=cluster).partition("\n")[2]
    fields = dict(reversed(re.findall(r"(?:^|\s)([A-Za-z]+)=(\S*)", text)))
    return fields | dict(re.findall(r"^ +(WorkDir)=(.*)", text, re.M))  # which may have spaces

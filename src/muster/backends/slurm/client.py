"""Slurm's commands. Each call asks slurmctld once, or not at all."""

from __future__ import annotations

import functools
import os
import re
import socket
import subprocess
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from muster.core.errors import InputError, MusterError
from muster.core.slurm import is_outage

ENDED = frozenset(
    {"COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "OUT_OF_MEMORY", "NODE_FAIL", "BOOT_FAIL"}
    | {"DEADLINE", "PREEMPTED", "REVOKED"}
)
_TIMEOUT = 120
_SLOW = f"gave no answer in {_TIMEOUT} s"
# What a user's shell, or the job that we are in, sets and Slurm's commands would act on.
_FOREIGN = re.compile(r"SQUEUE_|SCANCEL_|SACCT_|SINFO_|SRUN_|SLURMD_|SLURM_(?!CONF|CLUSTERS$|JWT)")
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


class NoAnswer(MusterError):
    """Slurm could not be asked. It says nothing about any job."""

    @property
    def may_pass(self) -> bool:
        """False for a broken installation, which waiting will not mend."""
        return is_outage(str(self)) or _SLOW in str(self)


@dataclass(frozen=True)
class Job:
    id: str
    state: str
    start: str = ""  # for a pending job, Slurm's estimate
    nodes: str = ""
    reason: str = ""
    folder: str = ""  # its working folder

    @property
    def live(self) -> bool:
        return self.state not in ENDED

    def __str__(self) -> str:
        text = f"Job {self.id} is {self.state.lower().replace('_', ' ')}"
        if self.state == "PENDING":
            text += f" ({self.reason})" if self.reason != "None" else ""
            return text + (f"; Slurm expects to start it at {self.start}" if self.start else "")
        return text + (f" on {self.nodes}" if self.nodes and self.live else "")


@dataclass(frozen=True)
class Site:
    """One Slurm cluster. Many keep the default name, so the controller's host counts too."""

    name: str
    controller: str = ""
    login: str = ""  # a machine from which it was reached

    def is_same(self, other: Site) -> bool:
        controllers = {self.controller, other.controller} - {""}
        return self.name == other.name and len(controllers) <= 1

    def __str__(self) -> str:
        known = {"slurmctld on": self.controller, "reached from": self.login}
        hosts = ", ".join(f"{words} {host}" for words, host in known.items() if host)
        return f"cluster {self.name}" + (f" ({hosts})" if hosts else "")


def site() -> Site | None:
    """The cluster that Slurm's commands go to. None if it gives no name."""
    config = _config()
    controller = config.get("SlurmctldHost[0]", "").partition("(")[0]
    name = config.get("ClusterName")
    return Site(name, controller, socket.gethostname()) if name else None


def hides_jobs() -> bool:
    """Whether users see only their own."""
    return "jobs" in _config().get("PrivateData", "").lower()


def submit(
    script: Path,
    variables: Mapping[str, str],
    flags: Sequence[str] = (),
    sent_to: Callable[[str], None] = lambda cluster: None,
) -> str:
    """The new job's id. Raises InputError with sbatch's own words if it refuses. After NoAnswer
    the job may be queued all the same. `sent_to` hears of the cluster, if sbatch names one."""
    named = re.findall(r"^#SBATCH (?:--([\w-]+)|-(\w))", script.read_text("utf-8"), re.M)
    names = [_VARIABLES.get(long or short, long.upper().replace("-", "_")) for long, short in named]
    beaten = {f"SBATCH_{name}" for name in (*names, "ERROR", "ARRAY_INX", "WAIT", "EXPORT")}
    env = {name: value for name, value in _environment().items() if name not in beaten}
    done = _run(["sbatch", "--parsable", *flags, str(script)], env | dict(variables))
    # A site's wrapper may print more than the id.
    ids = re.findall(r"^(?:Submitted batch job )?([0-9]+)(?:;(\S+))?\s*$", done.stdout, re.M)
    if done.returncode == 0 and ids:
        job, cluster = ids[-1]
        if cluster:
            sent_to(cluster)
        return str(job)
    said = (done.stderr + done.stdout).strip() or f"exit status {done.returncode}"
    if is_outage(said):
        raise NoAnswer(said)
    raise InputError(f"Slurm refused the job:\n{said}")


def queue(users: Iterable[int] = ()) -> list[Job]:
    """Their jobs, by default this user's, with those that ended in the last minutes."""
    whose = "--user=" + (",".join(map(str, users)) or str(os.getuid()))
    fields = "--format=%A|%T|%S|%N|%r|%Z"
    text = _ask("squeue", "--noheader", "--all", "--states=all", whose, fields)
    rows = (line.split("|", 5) for line in text.splitlines() if re.match(r"[0-9]+\|", line))
    return [
        Job(row[0], row[1], "" if row[2] == "N/A" else row[2], *row[3:])
        for row in rows
        if len(row) == 6
    ]


def details(job: str) -> dict[str, str]:
    """The fields of `scontrol show job`. A name or comment may look like one, but the real ones
    that matter here stand between the two."""
    text = _ask("scontrol", "show", "job", job).partition("\n")[2]
    fields = dict(reversed(re.findall(r"(?:^|\s)([A-Za-z]+)=(\S*)", text)))
    return fields | dict(re.findall(r"^ +(WorkDir)=(.*)", text, re.M))  # which may have spaces


def accounted(jobs: Iterable[str]) -> dict[str, tuple[str, str]]:
    """The state and working folder of each job that accounting knows of, if the site has any."""
    flags = ["--noheader", "--parsable2", "--allocations", "--format=JobIDRaw,State,WorkDir"]
    try:
        text = _ask("sacct", *flags, f"--jobs={','.join(jobs)}")
    except NoAnswer:
        return {}
    rows = re.findall(r"^([0-9]+)\|([A-Z_]+)[^|\n]*\|?(.*)", text, re.M)
    return {job: (state, folder) for job, state, folder in rows}


def has_node(name: str) -> bool:
    try:
        return name in _ask("sinfo", "--noheader", "--all", "--Node", "--format=%n %N").split()
    except NoAnswer:
        return False


def down_nodes(nodes: str) -> list[str]:
    text = _ask("sinfo", "--noheader", "--Node", f"--nodes={nodes}", "--format=%N %T")
    return list(dict.fromkeys(re.findall(r"^(\S+) (?:down|fail|\S+\*)", text, re.M)))


def cancel(jobs: Iterable[str]) -> None:
    done = _run(["scancel", "--quiet", *jobs], _environment())
    if is_outage(done.stderr):  # any other complaint is about a job that has ended already
        raise NoAnswer(done.stderr.strip())


def _config() -> dict[str, str]:
    """Asked once, unless a program turns to another cluster meanwhile."""
    return _config_of(*map(_environment().get, ("PATH", "SLURM_CONF", "SLURM_CLUSTERS")))


@functools.cache
def _config_of(*chosen_by: str | None) -> dict[str, str]:
    return dict(re.findall(r"^(\S+) *= *(\S+)", _ask("scontrol", "show", "config"), re.M))


def _ask(*argv: str) -> str:
    done = _run(argv, _environment())
    if done.returncode or is_outage(done.stderr):
        raise NoAnswer(done.stderr.strip() or f"{argv[0]} ended with status {done.returncode}")
    return done.stdout


def _run(argv: Sequence[str], env: Mapping[str, str]) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            argv,
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="surrogateescape",
            timeout=_TIMEOUT,
            start_new_session=True,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise NoAnswer(f"{argv[0]} {_SLOW}") from None
    except OSError as error:
        raise NoAnswer(f"cannot run {argv[0]}: {error.strerror}") from None


def _environment() -> dict[str, str]:
    kept = {name: value for name, value in os.environ.items() if not _FOREIGN.match(name)}
    if clusters := kept.get("SBATCH_CLUSTERS"):  # the other commands must go where sbatch does
        kept["SLURM_CLUSTERS"] = clusters
    return kept

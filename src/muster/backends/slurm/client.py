"""Running Slurm's commands."""

from __future__ import annotations

import os
import re
import subprocess
from collections.abc import Mapping, Sequence

from muster.backends.scheduler import NoAnswer

_TIMEOUT = 120
BRIEF = 10  # for a question without which a command can go on
# What a user's shell, or the job that we are in, sets and Slurm's commands would act on.
_FOREIGN = re.compile(r"SQUEUE_|SCANCEL_|SACCT_|SINFO_|SRUN_|SLURMD_|SLURM_(?!CONF|CLUSTERS$|JWT)")
_OUTAGE = re.compile(
    r"Unable to contact slurm controller|Socket timed out|Zero Bytes were transmitted|standby mode"
    r"|Connection (refused|reset|timed out)|Communication connection failure|temporarily unable"
    r"|Transport endpoint is not connected|Unable to establish control"
    r"|Message (send|receive) failure"
)
_answers: dict[object, str] = {}


def is_outage(said: str) -> bool:
    """Whether a Slurm command failed only because the controller did not answer."""
    return bool(_OUTAGE.search(said))


def default_partition() -> str | None:
    try:
        names = ask("sinfo", "--noheader", "--format=%P", timeout=5).split()
    except NoAnswer:
        return None
    return next((name[:-1] for name in names if name.endswith("*")), names[0] if names else None)


def config(cluster: str | None, timeout: int = _TIMEOUT) -> dict[str, str]:
    text = ask_once("scontrol", "show", "config", cluster=cluster, timeout=timeout)
    return dict(re.findall(r"^(\S+) *= *(\S+)", text, re.M))


def ask_once(*argv: str, cluster: str | None, timeout: int = _TIMEOUT) -> str:
    """Asked again only if a program turns to another cluster meanwhile."""
    key = argv, os.environ.get("PATH"), *chosen_by(cluster)
    if key not in _answers:
        _answers[key] = ask(*argv, cluster=cluster, timeout=timeout)
    return _answers[key]


def chosen_by(cluster: str | None) -> list[str | None]:
    """What decides which cluster this machine's commands reach."""
    return list(map(environment(cluster).get, ("SLURM_CONF", "SLURM_CLUSTERS")))


def ask(*argv: str, cluster: str | None = None, timeout: int = _TIMEOUT) -> str:
    done = run(argv, environment(cluster), timeout)
    if done.returncode or is_outage(done.stderr):
        said = done.stderr.strip() or f"{argv[0]} ended with status {done.returncode}"
        raise NoAnswer(said, may_pass=is_outage(said))
    return re.sub(r"\ACLUSTER: .*\n", "", done.stdout)  # which even --noheader prints


def run(
    argv: Sequence[str], env: Mapping[str, str], timeout: int = _TIMEOUT
) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            argv,
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="surrogateescape",
            timeout=timeout,
            start_new_session=True,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise NoAnswer(f"{argv[0]} gave no answer in {timeout} s") from None
    except OSError as error:
        raise NoAnswer(f"cannot run {argv[0]}: {error.strerror}", may_pass=False) from None


def environment(cluster: str | None) -> dict[str, str]:
    kept = {name: value for name, value in os.environ.items() if not _FOREIGN.match(name)}
    if cluster:
        kept["SBATCH_CLUSTERS"] = cluster
    if clusters := kept.get("SBATCH_CLUSTERS"):  # the other commands must go where sbatch does
        kept["SLURM_CLUSTERS"] = clusters
    return kept

"""The batch script."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from muster.backends.scheduler import JobRequest
from muster.backends.slurm.config import Slurm
from muster.backends.slurm.share import Share
from muster.core import hostlist
from muster.core.errors import InputError


def batch_script(
    slurm: Slurm,
    request: JobRequest,
    share: Share,
    log: str,
    warning: str | None,
    body: Sequence[str],
) -> str:
    more = {
        "signal": warning and f"B:{warning}@{slurm.signal_lead}",
        "chdir": request.folder,
        "output": log,
        "open-mode": "append",
    }
    options = job_options(slurm, request, share, more)
    directives = (f"#SBATCH {_directive(option)}" for option in options)
    reason = [f"# {share.reason}"] if share.reason else []
    return "\n".join(["#!/bin/bash", *directives, *reason, "", *body]) + "\n"


def job_options(
    slurm: Slurm, request: JobRequest, share: Share, more: Mapping[str, str | None]
) -> list[str]:
    """For sbatch and salloc."""
    settings = {
        "job-name": re.sub(r"[^\w.+-]", "_", request.name),
        "nodes": request.nodes,
        # Without a number of processors, each rank gets at least one.
        "ntasks-per-node": 1 if slurm.cpus_per_node else request.ranks_per_node,
        "cpus-per-task": slurm.cpus_per_node or share.cpus_per_task,
        "gpus-per-node": slurm.gpus_per_node if slurm.gpus else None,
        "mem": slurm.memory or share.memory,
        "time": slurm.time,
        "account": slurm.account,
        "clusters": slurm.cluster,
        "partition": slurm.partition,
        "qos": slurm.qos,
        **more,
    }
    options = [f"--{name}={value}" for name, value in settings.items() if value is not None]
    options += ["--no-kill"] if request.survives_nodes else []
    options += ["--requeue"] if request.requeue else []
    options += slurm.options
    if slurm.exclude:  # sbatch takes only the last list
        lists = slurm.option("exclude", "x"), hostlist.fold(slurm.exclude)
        options.append(f"--exclude={','.join(filter(None, lists))}")
    return options


def _directive(option: str) -> str:
    """sbatch splits these lines at spaces, and knows quotes, backslashes and `#`."""
    if not option.isprintable():
        raise InputError(f"{option!r} cannot stand in a batch script: it has a control character.")
    match = re.fullmatch(r"(--[\w-]+=?|-\w)(.*)", option)
    flag, value = match.groups() if match else ("", option)
    if re.fullmatch(r"[\w@%+:./,=\[\]-]*", value):
        return option
    return flag + '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'

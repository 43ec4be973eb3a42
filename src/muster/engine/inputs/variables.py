"""The variables that come into a job from outside its files."""

from __future__ import annotations

import fnmatch
import functools
import hashlib
import os
import re
from collections.abc import Collection, Mapping

from muster import backends
from muster.core.cluster import Cluster
from muster.core.manifest import Run

# Libraries read these without being told to.
_SETTINGS = re.compile(r"(NCCL|RCCL|HCCL|TORCH|PYTORCH|OMP|MKL|CUBLAS|XLA)_\w+|PYTHONHASHSEED")
# These differ from one terminal to the next, or are the launcher's to set.
_PASSING = re.compile(
    r"(MUSTER|SSH|XDG|LC|MASTER|LOCAL|GROUP|ROLE|TORCHELASTIC|OMPI|PMIX?|TMUX|CONDA)(_\w+)?"
    r"|\w+_VISIBLE_DEVICES|\w*PATH(?<!_PATH)|LD_LIBRARY_PATH|(OLD)?PWD|HOME|USER|LOGNAME|SHELL"
    r"|HOSTNAME|TERM|COLUMNS|LINES|DISPLAY|LANG|TMPDIR|SHLVL|VIRTUAL_ENV|_"
    r"|RANK|WORLD_SIZE|NODE_RANK|NNODES"
)


def passed_in(
    run: Run, cluster: Cluster, secrets: Mapping[str, str], named: Collection[str]
) -> dict[str, str]:
    """`named` are the variables that the command or the code reads. Some backends' nodes
    inherit them from this process."""
    changes = [change for layer in run.environment for change in layer.env]
    values = {}
    if backends.allocation_of(cluster).inherits_environment:
        fixed = {change.name for change in changes if change.action in ("set", "unset")}
        values = {
            name: os.environ[name]
            for name in (*named, *_inherited_settings(tuple(os.environ)))
            if name in os.environ and name not in fixed and not _is_passing(name)
        }
    values |= {c.name: secrets[c.value] for c in changes if c.secret and c.value in secrets}
    return values


def _is_passing(name: str) -> bool:
    of_a_job = (name.startswith(backends.named(one).job_variables) for one in backends.names())
    return bool(_PASSING.fullmatch(name)) or any(of_a_job)


def is_ignored(name: str, patterns: Collection[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, one) for one in patterns if one.startswith("$"))


@functools.cache
def hashed(value: str, salt: str) -> str:
    """Slowly, since a password may be short."""
    found = hashlib.pbkdf2_hmac("sha256", os.fsencode(value), salt.encode(), 10_000)
    return f"{salt}:{found.hex()[:16]}"


@functools.lru_cache(1)
def _inherited_settings(names: tuple[str, ...]) -> list[str]:
    return [name for name in names if _SETTINGS.fullmatch(name)]

"""What is the same wherever Muster speaks to a node: its shell, its Python and its `~`."""

from __future__ import annotations

import posixpath

# Under ssh, Debian's bash would read ~/.bashrc again, and a banner would land in the log.
BASH, SH = ("bash", "--norc", "-eo", "pipefail", "-c"), ("sh", "-ec")
FAILED = "muster: could not build the environment at"  # begins a prelude's last words
# Only the job's own shell knows which Python the job gets.
JOB_PYTHON = '"$(command -v python || command -v python3)"'


def shell_argv(has_bash: bool, pipefail: bool = True) -> tuple[str, ...]:
    """What runs the shell text that follows it, up to the first failure."""
    if not has_bash:
        return SH
    return BASH if pipefail else ("bash", "--norc", "-ec")


def is_at_home(path: str) -> bool:
    return path.partition("/")[0] == "~"


def at_home(path: str, home: str) -> str:
    return home + path[1:] if is_at_home(path) else path


def normal_path(path: str) -> str:
    """Without `.` and `..`, but for those that lead out of `~`, which only the node can follow."""
    if not is_at_home(path):
        return posixpath.normpath(path)
    rest = posixpath.normpath(f".{path[1:]}")
    return "~" if rest == "." else f"~/{rest}"

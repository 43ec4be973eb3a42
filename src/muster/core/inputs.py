"""What a run reads, beside its command."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class InputRules:
    """The experiment's `inputs:`."""

    add: tuple[str, ...] = ()  # paths and wildcards; a relative one starts at the file's folder
    ignore: tuple[str, ...] = ()  # as in .gitignore; `$NAME` is a variable


@dataclass(frozen=True)
class Python:
    """The interpreter that the job's environment leads to."""

    version: str = ""
    executable: str = ""
    path: tuple[str, ...] = ()  # where it imports from, but for the standard library
    inodes: tuple[int, ...] = ()  # of those folders
    programs: tuple[str, ...] = ()  # where the PATH leads for the programs that the command starts


@dataclass(frozen=True)
class Inputs:
    """Each id names a list of files and their fingerprints, which the results folder keeps."""

    trees: dict[str, str] = field(default_factory=dict)  # on the controller: source -> id
    variables: dict[str, str] = field(default_factory=dict)  # salted hashes
    workloads: str = ""  # the version of Muster's own trainer and benchmarks, if the run uses them
    commit: str | None = None
    dirty: bool | None = None
    command: str = ""  # a random name for the `muster run` that froze them
    warnings: tuple[str, ...] = ()  # for each attempt that is made with them
    # The rest is known once an attempt has its nodes.
    unseen: tuple[str, ...] = ()  # the sources of which the nodes have their own version, or none
    python: Python | None = None
    nodes: dict[str, dict[str, str]] = field(default_factory=dict)  # host -> source -> id
    copy: str | None = None  # the copy of the code, if the job did not run in place

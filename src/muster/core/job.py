"""The Job: the argv and environment of each process of one attempt."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Process:
    rank: int
    argv: tuple[str, ...]
    cwd: str
    log: str
    env: dict[str, str] = field(default_factory=dict)
    defaults: dict[str, str] = field(default_factory=dict)  # set unless the node has them already
    secrets: dict[str, str] = field(default_factory=dict)  # variable -> the secret's key


@dataclass(frozen=True)
class NodeJob:
    host: str
    processes: tuple[Process, ...]
    folders: tuple[str, ...] = ()  # made before the start
    files: dict[str, str] = field(default_factory=dict)  # written before the start: path -> text


@dataclass(frozen=True)
class Job:
    nodes: tuple[NodeJob, ...]


def log_name(rank: int) -> str:
    return f"rank-{rank}.log"


def attempt_name(number: int) -> str:
    return f"attempt-{number}"

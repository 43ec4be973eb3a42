"""The state that `muster setup` brings hosts to."""

from __future__ import annotations

from dataclasses import dataclass, field

AUTO, UNLIMITED = "auto", "unlimited"


@dataclass(frozen=True)
class Folder:
    src: str = ""  # on the controller
    dest: str = ""  # on the hosts, where `~` is each host's home


@dataclass(frozen=True)
class Prepare:
    """What is left empty is left as each host has it."""

    trust: bool = False  # whether the hosts may log in to each other
    hugepages: str = ""  # a count, or AUTO
    governor: str = ""
    memlock: str = ""  # KiB, or UNLIMITED
    open_files: int = 0
    sysctl: dict[str, str] = field(default_factory=dict)
    compose: bool = False
    sync: tuple[Folder, ...] = ()
    images: tuple[str, ...] = ()

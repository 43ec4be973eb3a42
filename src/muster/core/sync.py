"""An experiment's `sync:`, resolved."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Sync:
    root: str = ""  # on the controller: the nearest folder that holds the file and all of `paths`
    paths: tuple[str, ...] = (".",)  # what to copy, relative to `root`
    dest: str | None = None  # the copy of `root` on the nodes; Muster's own folder if None
    inside: str = "."  # where the job runs, relative to the copy

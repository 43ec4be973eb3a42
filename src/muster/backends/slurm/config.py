"""What is asked of Slurm."""

from __future__ import annotations

import re
from dataclasses import dataclass

from muster.core.cluster import Cluster
from muster.core.codec import from_plain


@dataclass(frozen=True)
class Slurm:
    """These names are stored in results folders, as `Cluster.config`."""

    partition: str | None = None
    account: str | None = None
    qos: str | None = None
    time: str | None = None  # as sbatch reads it
    gpus_per_node: str | None = None  # `8`, or `h100:8`
    cpus_per_node: int | None = None
    memory: str | None = None  # of each node, as sbatch reads it
    signal: str | None = None  # the warning that the ranks get, as in USR1
    signal_lead: int = 60  # seconds before the time limit
    options: tuple[str, ...] = ()  # each is `--name`, `--name=value`, `-N` or `-Nvalue`
    exclude: tuple[str, ...] = ()
    login: str | None = None  # submit there, over ssh
    python: str | None = None  # the interpreter for the controller

    @classmethod
    def of(cls, cluster: Cluster) -> Slurm:
        return from_plain(cls, cluster.config)

    def option(self, name: str) -> str | None:
        """The last value that `options` gives to `--name`; empty for a bare flag."""
        given = (option.partition("=") for option in reversed(self.options))
        return next((value for flag, _, value in given if flag == f"--{name}"), None)

    @property
    def gpus(self) -> int:
        """How many accelerators are asked for on each node."""
        if asked := self.gpus_per_node or self.option("gpus-per-node"):
            wanted = [f"gpu:{part}" for part in asked.split(",")]
        else:
            wanted = (self.option("gres") or "").split(",")
        found = (re.fullmatch(r"gpu(?::.*?)??(?::([0-9]+))?", part) for part in wanted)
        return sum(int(match[1] or 1) for match in found if match)

"""The start of `check`, `nodes` and `net env`: which hosts, and for what job."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from muster.cli.hosts import load_hosts, note, require_hosts
from muster.config.cluster import HostChoice, LoadedCluster
from muster.config.environment import EnvironmentBuilder
from muster.config.subject import any_run, distinct_environments
from muster.core.manifest import Run


@dataclass(frozen=True)
class Target:
    loaded: LoadedCluster
    runs: list[Run]  # one for each environment
    secrets: dict[str, str]


def load_targets(file: Path | None, where: dict[str, Any]) -> list[Target]:
    """One for each cluster of the experiment in `file`; without one, just one."""
    if file is None:
        builder = EnvironmentBuilder()
        loaded = load_hosts(**where, builder=builder)
        return [Target(loaded, [any_run(loaded, builder)], builder.secrets)]
    from muster.config.experiment import Experiment

    experiment = Experiment(file, HostChoice(**where, any_number=True))
    runs = experiment.resolve().runs
    for warning in experiment.warnings:
        note(f"Warning: {warning}")
    return [
        Target(require_hosts(loaded), distinct_environments(own), experiment.secrets)
        for index, loaded in enumerate(experiment.clusters)
        if (own := [run for run in runs if run.cluster == index])
    ]

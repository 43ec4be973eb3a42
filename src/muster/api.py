"""What `muster run` does, for programs."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from muster.core.codec import to_plain
from muster.core.errors import MusterError
from muster.core.manifest import Manifest
from muster.core.observer import Observer
from muster.core.record import RunRecord
from muster.experiment.controller import Controller
from muster.experiment.preview import Preview, known_accelerators, preview
from muster.fleet.interrupts import run_interruptibly
from muster.report.conclusion import conclude
from muster.results import lock, tables, verdict
from muster.results.outputs import check_output
from muster.results.store import Store
from muster.results.verdict import Check
from muster.spec.cluster import HostChoice
from muster.spec.experiment import Experiment
from muster.spec.values import current_folder
from muster.spec.variants import setting_lines

StrPath = str | os.PathLike[str]
Settings = Mapping[str, object] | Sequence[str]


@dataclass(frozen=True)
class Result:
    """What an experiment came to."""

    runs: list[RunRecord]  # in the sweep's order
    checks: list[Check]  # one for each figure that `expect` names
    exit_status: int  # as the command's: 0, 1, 3, or 130 inside Interrupted
    out: Path
    results_csv: Path
    report: Path

    @property
    def ok(self) -> bool:
        return self.exit_status == 0

    def to_json(self) -> dict[str, Any]:
        """The document that --json prints."""
        return {
            "runs": [tables.run_document(record) for record in self.runs],
            "checks": [to_plain(check) for check in self.checks],
            "exit_status": self.exit_status,
            "out": str(self.out),
            "report": str(self.report),
        }


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, raised once the ranks have been ended and the results so far written."""

    def __init__(self, result: Result) -> None:
        super().__init__()
        self.result = result


def run(
    file: StrPath,
    *,
    out: StrPath | None = None,
    set: Settings = (),
    hosts: str | Sequence[str] | None = None,
    hostfile: StrPath | None = None,
    cluster: StrPath | None = None,
    exclude: str | Sequence[str] | None = None,
    fresh: bool = False,
    wait: bool = False,
    junit: StrPath | None = None,
    metrics_file: StrPath | None = None,
    observer: Observer | None = None,
) -> Result:
    """Run an experiment file to its end. The arguments are the flags of `muster run`.

    `set` is a mapping, as `{"seq": [1024, 2048]}`, or a list of `KEY=VALUE`. Bad input raises
    InputError before anything starts. A run that fails raises nothing: it is in the Result.
    """
    observer = observer or Observer()
    experiment = _load(file, set, hosts, hostfile, cluster, exclude)
    files = [None if name is None else Path(name).expanduser() for name in (junit, metrics_file)]
    for path in files:
        check_output(path)
    manifest = replace(experiment.resolve(), wait=wait)
    for warning in experiment.warnings:
        observer.note(f"Warning: {warning}")
    store = _store(manifest, out)
    controller = Controller(store, observer)

    async def work() -> None:
        nonlocal manifest
        async with controller:
            counts = await controller.count_accelerators(manifest)
            if counts != manifest.accelerators:
                manifest = replace(experiment.resolve(counts), wait=wait)
            await controller.execute(manifest, experiment.secrets, fresh)

    try:
        with lock.claim(store):
            try:
                run_interruptibly(work())
            except KeyboardInterrupt:
                result = _conclude(store, manifest, controller.records, True, files)
                raise Interrupted(result) from None
            return _conclude(store, manifest, controller.records, False, files)
    except OSError as error:
        raise MusterError(
            f"cannot go on: {error.strerror}: {error.filename or store.root}. Finished runs are "
            "kept; mend that, and run the same command again."
        ) from error


def dry_run(
    file: StrPath,
    *,
    out: StrPath | None = None,
    set: Settings = (),
    hosts: str | Sequence[str] | None = None,
    hostfile: StrPath | None = None,
    cluster: StrPath | None = None,
    exclude: str | Sequence[str] | None = None,
    fresh: bool = False,
    observer: Observer | None = None,
) -> Iterator[Preview]:
    """The Job that `run` would start for each run. Touches no host, and writes nothing."""
    observer = observer or Observer()
    experiment = _load(file, set, hosts, hostfile, cluster, exclude)
    manifest = experiment.resolve()
    if (counts := known_accelerators(manifest)) != manifest.accelerators:
        manifest = experiment.resolve(counts)
    for warning in experiment.warnings:
        observer.note(f"Warning: {warning}")
    remote = (r for r in manifest.runs if not manifest.clusters[r.cluster].hosts[0].local)
    if guessed := next((run for run in remote if run.per_accelerator), None):
        observer.note(
            f"ranks_per_node is taken as {guessed.ranks_per_node} here. A real run has one rank "
            "for each accelerator that it finds."
        )
    return preview(manifest, _store(manifest, out), fresh)


def _load(
    file: StrPath,
    settings: Settings,
    hosts: str | Sequence[str] | None,
    hostfile: StrPath | None,
    cluster: StrPath | None,
    exclude: str | Sequence[str] | None,
) -> Experiment:
    def joined(names: str | Sequence[str] | None) -> str | None:
        return names if names is None or isinstance(names, str) else ",".join(names)

    def path(name: StrPath | None) -> Path | None:
        return None if name is None else Path(name).expanduser()

    choice = HostChoice(joined(hosts), path(hostfile), path(cluster), joined(exclude))
    return Experiment(Path(file).expanduser(), choice, setting_lines(settings))


def _store(manifest: Manifest, out: StrPath | None) -> Store:
    folder = Path("results", manifest.name) if out is None else Path(out).expanduser()
    return Store(Path(os.path.normpath(current_folder() / folder)))


def _conclude(
    store: Store, manifest: Manifest, records: list[RunRecord], cut: bool, files: list[Path | None]
) -> Result:
    checks = conclude(store, manifest, records, *files)
    status = 130 if cut else verdict.exit_status(manifest, records, checks)
    return Result(records, checks, status, store.root, store.results_csv, store.report)

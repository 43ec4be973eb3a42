"""What `muster run`, `status` and `cancel` do, for programs."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

from muster.app import commands, starting
from muster.app.batch import submission
from muster.app.foreground import Foreground, count_accelerators
from muster.app.remote.controller import RemoteController
from muster.app.remote.relocation import relocated
from muster.app.request import RunRequest
from muster.app.result import Result
from muster.app.state import State
from muster.config.cluster import HostChoice
from muster.config.experiment import Experiment
from muster.config.values import current_folder
from muster.config.variants import setting_lines
from muster.core.errors import InputError, disk_errors
from muster.core.observer import Observer
from muster.core.record import RunRecord
from muster.engine.inputs.restore import Restored
from muster.engine.inputs.restore import restore as restore_code
from muster.engine.preview import Preview, known_accelerators, preview
from muster.engine.resume import Planned
from muster.results.outputs import check_output
from muster.results.verdict import Check
from muster.store.files import Store

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = [
    "Check",
    "DryRun",
    "Interrupted",
    "Observer",
    "Result",
    "RunRecord",
    "State",
    "cancel",
    "detach",
    "dry_run",
    "restore",
    "run",
    "status",
]

StrPath = str | os.PathLike[str]


class Flags(TypedDict, total=False):
    """The flags of `muster run`, as keyword arguments."""

    out: StrPath | None
    set: Mapping[str, object] | Sequence[str]  # {"seq": [1024, 2048]}, or KEY=VALUE words
    hosts: str | Sequence[str] | None
    hostfile: StrPath | None
    cluster: StrPath | None
    exclude: str | Sequence[str] | None
    fresh: bool
    keep: bool
    wait: bool
    junit: StrPath | None
    metrics_file: StrPath | None
    observer: Observer | None


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, raised once the ranks have been ended and the results so far written."""

    def __init__(self, result: Result) -> None:
        super().__init__()
        self.result = result


@dataclass(frozen=True)
class DryRun:
    """Iterating gives a Preview of each run."""

    store: Store
    order: RunRequest
    secrets: Mapping[str, str] = field(default_factory=dict, repr=False)

    def __iter__(self) -> Iterator[Preview]:
        return preview(self.order.manifest, self.store, self._planned())

    def _planned(self) -> list[Planned]:
        tracker = self.order.tracker(self.store, self.secrets)
        order = self.order.with_frozen(tracker, save=False)
        return submission.plan_runs(self.store, order, tracker)

    def scripts(self) -> list[submission.Script]:
        """The batch scripts, on Slurm. Where sbatch is at hand, they are also written to the
        results folder, so that they can be submitted."""
        if not self.order.on_slurm:
            return []
        return submission.preview_scripts(
            self.store, self.order, self._planned(), here=not self.order.login
        )


def run(file: StrPath, **flags: Unpack[Flags]) -> Result:
    """Run an experiment file to its end.

    Bad input raises InputError before anything starts. A run that fails raises nothing: it is in
    the Result.
    """
    call = _Call(file, flags)
    store, observer = call.store, call.observer
    with disk_errors(store.root):
        if login := call.order.login:
            result = call.remote_controller(login).attend()
        else:
            commands.refuse_other_hosts(store, observer)
            if call.order.on_slurm:
                result = starting.follow(store, call.order, call.secrets, observer)
            else:
                here = Foreground(store, call.order, call.secrets, observer)
                with here.in_charge():
                    here.execute(call.resolve(here.count_accelerators()))
                result = here.result
    if result.exit_status == 130:
        raise Interrupted(result)
    return result


def detach(file: StrPath, *, controller: str | None = None, **flags: Unpack[Flags]) -> State:
    """Start an experiment file, and return while it runs. `controller` is a host to run it from."""
    call = _Call(file, flags)
    store, observer, clusters = call.store, call.observer, call.order.manifest.clusters
    if controller is not None and any(cluster.allocation for cluster in clusters):
        raise InputError("an allocation can be used only from inside it.", "--controller")
    with disk_errors(store.root):
        if (host := call.order.login if controller is None else controller) is not None:
            remote = call.remote_controller(host)
            if call.order.on_slurm:
                return remote.detach(call.order)
            return remote.detach(call.resolve(remote.count_accelerators()))
        commands.refuse_other_hosts(store, observer)
        if call.order.on_slurm:
            return starting.detach(store, call.order, call.secrets, observer)
        order = call.resolve(count_accelerators(store, call.order.manifest, observer))
        state = starting.detach(store, order, call.secrets, observer)
    if clusters[0].allocation:
        observer.note("The controller runs in this allocation, and ends with it.")
    elif clusters[0].hosts[0].local:
        observer.note("The controller runs on this machine, which must stay on.")
    else:
        observer.note(
            "The controller runs on this machine, which must stay on and connected to the hosts. "
            "With --controller HOST it need not."
        )
    return state


def dry_run(file: StrPath, **flags: Unpack[Flags]) -> DryRun:
    """The Job that `run` would start for each run. Touches no host, and writes nothing."""
    call = _Call(file, flags)
    manifest = call.resolve(known_accelerators(call.order.manifest)).manifest
    unseen = {i for i, c in enumerate(manifest.clusters) if c.hosts and not c.hosts[0].local}
    if guessed := next(
        (r for r in manifest.runs if r.per_accelerator and r.cluster in unseen), None
    ):
        call.observer.note(
            f"ranks_per_node is taken as {guessed.ranks_per_node} here. A real run has one rank "
            "for each accelerator that it finds."
        )
    if login := call.order.login:
        there = f"/<folder on {login}>"
        return DryRun(Store(Path(there, "results")), relocated(call.order, f"{there}/code"))
    return DryRun(call.store, call.order, call.secrets)


def status(out: StrPath, *, stacks: bool = False, observer: Observer | None = None) -> State:
    """Where the experiment in a results folder stands. `out` may be HOST:DIR."""
    return commands.status(os.fspath(out), observer or Observer(), stacks)


def cancel(out: StrPath, *, observer: Observer | None = None, force: bool = False) -> State:
    """Stop the experiment in a results folder, and wait until it has ended. `force` also gives up
    a Slurm job that cannot be seen from here."""
    return commands.cancel(os.fspath(out), observer or Observer(), force)


def restore(out: StrPath, dest: StrPath, *, run: str) -> Restored:
    """Write the code that made a run into the new folder `dest`. `run` is an id, its start, or
    parameters such as "lr=0.1"."""
    with disk_errors(_absolute(dest)):
        return restore_code(_absolute(out), run, _absolute(dest))


class _Call:
    """An experiment file and flags, read and checked."""

    def __init__(self, file: StrPath, flags: Flags) -> None:
        if unknown := flags.keys() - Flags.__annotations__.keys():
            raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
        self.observer = flags.get("observer") or Observer()
        choice = HostChoice(
            _joined(flags.get("hosts")),
            _path(flags.get("hostfile")),
            _path(flags.get("cluster")),
            _joined(flags.get("exclude")),
        )
        settings = setting_lines(flags.get("set", ()))
        self._experiment = Experiment(Path(file).expanduser(), choice, settings)
        self.store = Store(_absolute(flags.get("out") or Path("results", self._experiment.name)))
        self._experiment.check_out(self.store.root)
        manifest = self._experiment.resolve()
        with disk_errors(self.store.root):
            if self._experiment.keep_earlier_ids(self.store, manifest):
                manifest = self._experiment.resolve()
        manifest = replace(manifest, wait=flags.get("wait", False))
        files = [_output(flags.get("junit")), _output(flags.get("metrics_file"))]
        self.order = RunRequest(
            manifest, flags.get("fresh", False), files[0], files[1], flags.get("keep", False)
        )
        if self.order.fresh and self.order.keep:
            raise InputError("--fresh runs everything again, and --keep nothing. Give one of them.")
        if self.order.on_slurm:
            if len({c.slurm.login if c.slurm else False for c in manifest.clusters}) > 1:
                message = "all variants must go to one Slurm site, or none. Split the experiment."
                raise InputError(message, manifest.source)
            self.resolve(known_accelerators(manifest))
        for warning in self._experiment.warnings:
            self.observer.note(f"Warning: {warning}")

    @property
    def secrets(self) -> Mapping[str, str]:
        return self._experiment.secrets

    def remote_controller(self, host: str) -> RemoteController:
        return RemoteController(host, self.store, self.order, self.secrets, self.observer)

    def resolve(self, accelerators: Sequence[int]) -> RunRequest:
        """Settle the runs for this many accelerators on a node of each cluster."""
        before = self.order.manifest
        if tuple(accelerators) != before.accelerators:
            manifest = replace(self._experiment.resolve(accelerators), wait=before.wait)
            self.order = replace(self.order, manifest=manifest)
        return self.order


def _joined(names: str | Sequence[str] | None) -> str | None:
    return names if names is None or isinstance(names, str) else ",".join(names)


def _path(name: StrPath | None) -> Path | None:
    return None if name is None else Path(name).expanduser()


def _absolute(name: StrPath) -> Path:
    return Path(os.path.normpath(current_folder() / Path(name).expanduser()))


def _output(name: StrPath | None) -> str | None:
    check_output(_path(name))
    return None if name is None else str(_absolute(name))

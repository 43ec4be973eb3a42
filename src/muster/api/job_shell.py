"""`muster shell`."""

from __future__ import annotations

import json
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from muster import backends
from muster.api.arguments import StrPath, absolute, refuse_unknown
from muster.api.hosts import HostFlags, host_choice
from muster.api.outcome import Outcome
from muster.backends.scheduler import JobRequest, Scheduler
from muster.config.experiment import Experiment
from muster.config.variants import setting_lines
from muster.core import console
from muster.core.cluster import Cluster, Host
from muster.core.errors import InputError, MusterError, disk_errors
from muster.core.hostlist import fold
from muster.core.manifest import Manifest
from muster.core.observer import Observer
from muster.core.record import RunRecord
from muster.engine.shell import open_shell
from muster.engine.shell_place import ShellPlace
from muster.fleet.interrupts import run_interruptibly
from muster.store.choice import named_run
from muster.store.files import Store

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Flags(HostFlags, total=False):
    """The flags of `muster shell`, as keyword arguments."""

    host: str | None
    run: str | None
    out: StrPath | None
    set: Mapping[str, object] | Sequence[str]


@dataclass(frozen=True, repr=False)
class ShellResult(Outcome):
    host: str
    exit: int
    stdout: str = ""  # these two only with `capture`
    stderr: str = ""

    @property
    def exit_status(self) -> int:
        return self.exit

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def rows(self) -> list[dict[str, Any]]:
        return [self.to_json()]

    def _brief(self) -> str:
        return f"exit {self.exit}"


def shell(
    file: StrPath, command: Sequence[object] = (), *, capture: bool = False, **flags: Unpack[Flags]
) -> ShellResult:
    """Run a shell, or a list of a program and its arguments, in the job's environment, container
    and folder on one host. It has this process's standard streams; with `capture`, its output is
    in the result instead. A command that fails raises nothing."""
    refuse_unknown(flags, Flags)
    if isinstance(command, str):
        raise InputError('the command is a list of words. For shell text, give ["sh", "-c", TEXT].')
    words, observer = [str(word) for word in command], flags.get("observer") or Observer()
    choice = replace(host_choice(flags), any_number=True)
    experiment = Experiment(file, choice, setting_lines(flags.get("set", ())))
    store = Store(absolute(flags.get("out") or Path("results", experiment.name)))
    with disk_errors(store.root):
        manifest, record = _chosen(experiment, store, flags.get("run"))
    run = record.run
    cluster = manifest.clusters[run.cluster]
    if cluster.submits and (scheduler := backends.scheduler_of(cluster)):
        if flags.get("host"):
            raise InputError(f"{scheduler.title} chooses the host. Leave this out.", "--host")
        request = JobRequest(manifest.name, "", 1, run.ranks_per_node)
        again = [*_arguments(file, flags), *["--json"] * capture, "--", *words]
        return _in_allocation(scheduler, request, again, capture, observer)
    host = _host(cluster, record, flags.get("host"))
    for warning in experiment.warnings:
        observer.note(f"Warning: {warning}")
    if len(manifest.runs) > 1 and not flags.get("run"):
        observer.note(f"This is for {run.label}. Choose another with --run.")
    if run.before or run.services:
        observer.note("A shell runs no `before` steps, and starts no services.")
    said = {console.OUTPUT: bytearray(), console.ERRORS: bytearray()}
    keep = (lambda stream, data: said[stream].extend(data)) if capture else None
    place = ShellPlace(manifest, record, store, experiment.secrets, observer)
    name, status = run_interruptibly(open_shell(place, host, words, keep))
    return ShellResult(name, status, *(data.decode(errors="replace") for data in said.values()))


def _chosen(experiment: Experiment, store: Store, name: str | None) -> tuple[Manifest, RunRecord]:
    """A run's id depends on the number of accelerators, which the last command has counted."""
    last = store.load_manifest()
    counts = last.accelerators if last and len(last.clusters) == len(experiment.clusters) else ()
    manifest = experiment.resolve(counts)
    if experiment.keep_earlier_ids(store, manifest):
        manifest = experiment.resolve(counts)
    run = manifest.runs[0] if name is None else named_run(manifest.runs, name)
    record = store.load(run.id) or RunRecord(run)
    record.run = run
    return manifest, record


def _host(cluster: Cluster, record: RunRecord, name: str | None) -> Host | None:
    if record.run.node_image:
        if name:
            raise InputError("this cluster makes a new node for a shell. Leave this out.", "--host")
        return None
    hosts = {host.name: host for host in cluster.hosts}
    if name is None:
        return next(hosts[one] for one in (*record.hosts, *hosts) if one in hosts)
    if name not in hosts:
        raise InputError(f'there is no host "{name}". The hosts are {fold(hosts)}.', "--host")
    return hosts[name]


def _arguments(file: StrPath, flags: Flags) -> list[str]:
    """The command line that has these flags, but for -x, which the scheduler has seen to."""
    given: Mapping[str, Any] = flags
    words = [f"--{n}={given[n]}" for n in ("run", "out", "cluster") if given.get(n) is not None]
    words += [f"--set={line}" for line in setting_lines(flags.get("set", ()))]
    return [str(absolute(file)), *words]


def _in_allocation(
    scheduler: Scheduler, request: JobRequest, words: list[str], capture: bool, observer: Observer
) -> ShellResult:
    """The same command again, inside a job that ends with it."""
    if scheduler.login:
        raise InputError(f"log in to {scheduler.login}, and open the shell from there.")
    asking = scheduler.is_installed() and scheduler.interactive_command(request)
    if not asking:
        raise InputError(f"get a node with {scheduler.interactive}, and open the shell in that.")
    observer.note(f"Asking {scheduler.title} for one node.")
    argv = [*asking, sys.executable, "-m", "muster", "shell", *words]
    with subprocess.Popen(argv, stdout=subprocess.PIPE if capture else None) as process:
        try:
            said = process.communicate()[0]
        except KeyboardInterrupt:
            process.send_signal(signal.SIGHUP)  # on which it gives the node back
            process.wait()
            raise
    if not capture:
        return ShellResult("", process.returncode)
    if not said:
        raise MusterError("the shell did not start.")
    return ShellResult(**json.loads(said))

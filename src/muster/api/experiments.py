"""`muster run`."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from muster import backends
from muster.api import run_choice
from muster.api.arguments import StrPath, absolute, optional_path, refuse_unknown
from muster.api.hosts import HostFlags, host_choice
from muster.api.quarantine import for_runs
from muster.app import commands, plugins, starting
from muster.app.batch import submission
from muster.app.foreground import Foreground, count_accelerators
from muster.app.remote.client import Remote
from muster.app.remote.controller import RemoteController, own_place
from muster.app.remote.relocation import relocated
from muster.app.request import RunRequest
from muster.app.result import Result
from muster.app.state import State
from muster.app.tables import own_part
from muster.backends.provider import NodeRequest
from muster.config.experiment import Experiment
from muster.config.variants import setting_lines
from muster.core.codec import to_plain
from muster.core.errors import InputError, disk_errors
from muster.core.observer import Observer
from muster.core.shell import show_slots
from muster.core.text import count
from muster.engine.preview import Preview, known_accelerators, preview
from muster.engine.resume import Planned
from muster.results.median import best_trial
from muster.results.outputs import check_output
from muster.results.rows import run_rows
from muster.results.tables import run_document
from muster.store import lock
from muster.store.files import Store

if TYPE_CHECKING:
    from typing_extensions import Unpack

_MOST_WITH_FILES = 1000


class Flags(HostFlags, total=False):
    """The flags of `muster run`, as keyword arguments."""

    out: StrPath | None
    set: Mapping[str, object] | Sequence[str]  # {"seq": [1024, 2048]}, or KEY=VALUE words
    fresh: bool
    keep: bool
    only: str | None  # "failed", or an expression such as "lr > 0.01"
    resume: str | None  # a run: its id, the start of that, or parameters such as "lr=0.1"
    from_run: str | None  # --from
    add: bool
    wait: bool
    stdin_rank: int | None
    junit: StrPath | None
    metrics_file: StrPath | None


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, raised once the ranks have been ended and the results so far written."""

    def __init__(self, result: Result) -> None:
        super().__init__()
        self.result = result


@dataclass(frozen=True)
class DryRun:
    """Iterating gives a Preview of each run."""

    store: Store
    request: RunRequest
    secrets: Mapping[str, str] = field(default_factory=dict, repr=False)

    ok = True
    exit_status = 0

    def __repr__(self) -> str:
        manifest = self.request.manifest
        return f"<DryRun of {manifest.name}: {count(len(manifest.runs), 'run')}>"

    def rows(self) -> list[dict[str, Any]]:
        return run_rows([one.record for one in self._planned()])

    def to_json(self) -> dict[str, Any]:
        """The document that --json prints."""
        scripts = to_plain(self.scripts())
        return {"runs": [_document(one) for one in self], "scripts": scripts}

    def __iter__(self) -> Iterator[Preview]:
        return preview(self.request.manifest, self.store, self._planned())

    def _planned(self) -> list[Planned]:
        tracker = self.request.tracker(self.store, self.secrets)
        request = self.request.with_frozen(tracker, save=False)
        return submission.plan_runs(self.store, request, tracker)

    def scripts(self) -> list[submission.Script]:
        """The batch scripts. Where their scheduler is at hand, they are also written to the
        results folder, so that they can be submitted."""
        if not self.request.submits:
            return self._node_requests()
        return submission.preview_scripts(
            self.store, self.request, self._planned(), here=not self.request.login
        )

    def _node_requests(self) -> list[submission.Script]:
        """What would be asked of a cluster that makes its nodes, for each image and size."""
        manifest, runs = self.request.manifest, dict[tuple[int, NodeRequest], list[str]]()
        for run in manifest.runs:
            if run.node_image and not run.skip:
                request = NodeRequest(run.node_image, run.all_nodes, manifest.name)
                runs.setdefault((run.cluster, request), []).append(run.id)
        scripts = []
        for (index, request), ids in runs.items():
            cluster = manifest.clusters[index]
            text = backends.named(cluster.backend).render(cluster, request, manifest.host_timeout)
            scripts.append(submission.Script(text, tuple(ids), None, ""))
        return scripts


def run(file: StrPath | Mapping[str, Any], **flags: Unpack[Flags]) -> Result:
    """Run an experiment to its end. It is a file, or a mapping with a file's keys.

    Bad input raises InputError before anything starts. A run that fails raises nothing: it is in
    the Result.
    """
    call = _Call(file, flags)
    store, observer = call.store, call.observer
    if call.request.submits:
        call.warn_of_plugins()
    with disk_errors(store.root):
        if login := call.request.login:
            result = call.remote_controller(login).attend()
        else:
            commands.refuse_other_hosts(store, observer)
            if call.request.submits:
                result = starting.follow(store, call.request, call.secrets, observer)
            elif call.stdin_rank is None and (call.request.add or lock.holder(store)):
                request = call.resolve(count_accelerators(store, call.request.manifest, observer))
                result = starting.join(store, request, call.secrets, observer)
            else:
                here = Foreground(store, call.request, call.secrets, observer, call.stdin_rank)
                with here.in_charge():
                    here.execute(call.resolve(here.count_accelerators()))
                result = here.result
    if call.request.add or call.request.submits:
        result = own_part(result, call.request.manifest)
    if best := best_trial(call.request.manifest.search, result.runs):
        observer.note(best)
    if result.exit_status == 130:
        raise Interrupted(result)
    return result


def detach(
    file: StrPath | Mapping[str, Any], *, controller: str | None = None, **flags: Unpack[Flags]
) -> State:
    """Start an experiment, and return while it runs. `controller` is a host to run it from."""
    if flags.get("stdin_rank") is not None:
        raise InputError("a detached run has no terminal. Leave out --detach.", "--stdin-rank")
    call = _Call(file, flags)
    store, observer, clusters = call.store, call.observer, call.request.manifest.clusters
    if controller is not None and any(cluster.allocation for cluster in clusters):
        raise InputError("an allocation can be used only from inside it.", "--controller")
    call.warn_of_plugins()
    with disk_errors(store.root):
        own = call.request.login or own_place(call.request.manifest, store)
        if (host := own if controller is None else controller) is not None:
            remote = call.remote_controller(host)
            if call.request.submits:
                return remote.detach(call.request)
            return remote.detach(call.resolve(remote.count_accelerators()))
        commands.refuse_other_hosts(store, observer)
        if call.request.submits:
            return starting.detach(store, call.request, call.secrets, observer)
        request = call.resolve(count_accelerators(store, call.request.manifest, observer))
        state = starting.detach(store, request, call.secrets, observer)
    if clusters[0].allocation:
        observer.note("The controller runs in this allocation, and ends with it.")
    elif backends.allocation_of(clusters[0]).on_demand:
        observer.note(
            "The controller runs on this machine, which must stay on and connected. With `storage` "
            "on a volume, it runs in the cluster."
        )
    elif backends.allocation_of(clusters[0]).one_machine:
        observer.note("The controller runs on this machine, which must stay on.")
    else:
        observer.note(
            "The controller runs on this machine, which must stay on and connected to the hosts. "
            "With --controller HOST it need not."
        )
    return state


def dry_run(file: StrPath | Mapping[str, Any], **flags: Unpack[Flags]) -> DryRun:
    """The Job that `run` would start for each run. Touches no host, and writes nothing."""
    call = _Call(file, flags, by_hand=True)
    manifest = call.resolve(known_accelerators(call.request.manifest)).manifest
    known = (backends.named(c.backend).accelerators(c) for c in manifest.clusters)
    unseen = {index for index, found in enumerate(known) if found is None}
    if guessed := next(
        (r for r in manifest.runs if r.per_accelerator and r.cluster in unseen), None
    ):
        call.observer.note(
            f"ranks_per_node is taken as {guessed.ranks_per_node} here. A real run has one rank "
            "for each accelerator that it finds."
        )
    if login := call.request.login:
        there = f"/<folder on {login}>"
        return DryRun(Store(Path(there, "results")), relocated(call.request, f"{there}/code"))
    return DryRun(call.store, call.request, call.secrets)


class _Call:
    """An experiment and flags, read and checked."""

    def __init__(
        self, file: StrPath | Mapping[str, Any], flags: Flags, by_hand: bool = False
    ) -> None:
        """A script that is submitted `by_hand` must do the login steps itself."""
        refuse_unknown(flags, Flags)
        self.observer = flags.get("observer") or Observer()
        settings = setting_lines(flags.get("set", ()))
        self._experiment = Experiment(file, host_choice(flags), settings)
        self.secrets = self._experiment.secrets
        self.store = Store(absolute(flags.get("out") or Path("results", self._experiment.name)))
        self._experiment.check_out(self.store.root)
        self._refuse_mixed(flags)
        self.stdin_rank = flags.get("stdin_rank")
        self._only, self._resumed = flags.get("only"), None
        note = functools.cache(self.observer.note)
        with disk_errors(self.store.root):
            self._experiment.change_clusters(lambda loaded: for_runs(loaded, note, self.store))
        with disk_errors(self.store.root):
            if (name := flags.get("from_run")) is not None:
                self._experiment.start_from(run_choice.parent(self.store, name))
            if (name := flags.get("resume")) is not None:
                self._resumed = run_choice.to_resume(self.store, name)
                if parent := self._resumed.run.parent:
                    self._experiment.start_from(run_choice.where_now(parent))
            manifest = self._experiment.resolve()
            if self._experiment.keep_earlier_ids(self.store, manifest):
                manifest = self._experiment.resolve()
        self._of_command: dict[str, Any] = {
            "wait": flags.get("wait", False),
            "login_steps_done": manifest.clusters[0].submits and not by_hand,
        }
        manifest = replace(manifest, **self._of_command)
        files = [_output(flags.get("junit")), _output(flags.get("metrics_file"))]
        self.request = RunRequest(
            manifest, flags.get("fresh", False), files[0], files[1], flags.get("keep", False)
        )
        self.request = replace(self.request, add=flags.get("add", False))
        if self.stdin_rank is not None:
            run_choice.require_terminal(manifest, self.stdin_rank)
        if self.request.submits:
            schedulers = map(backends.scheduler_of, manifest.clusters)
            if len({one and (one.key, one.login) for one in schedulers}) > 1:
                message = "all variants must go to one scheduler, or none. Split the experiment."
                raise InputError(message, manifest.source)
            self.resolve(known_accelerators(manifest))
        for warning in self._experiment.warnings:
            self.observer.note(f"Warning: {warning}")

    @staticmethod
    def _refuse_mixed(flags: Flags) -> None:
        if flags.get("fresh") and flags.get("keep"):
            raise InputError("--fresh runs everything again, and --keep nothing. Give one of them.")
        others = {"fresh": "--fresh", "keep": "--keep", "only": "--only", "from_run": "--from"}
        for name, flag in others.items():
            if flags.get("resume") is not None and flags.get(name):
                raise InputError(f"it is for one run, and does not take {flag}.", "--resume")

    def warn_of_plugins(self) -> None:
        """Before a controller starts in another process."""
        for warning in plugins.warnings():
            self.observer.note(warning)

    def remote_controller(self, host: str | Remote) -> RemoteController:
        return RemoteController(host, self.store, self.request, self.secrets, self.observer)

    def resolve(self, accelerators: Sequence[int]) -> RunRequest:
        """Settle the runs for this many accelerators on a node of each cluster."""
        if tuple(accelerators) != self.request.manifest.accelerators:
            manifest = replace(self._experiment.resolve(accelerators), **self._of_command)
            self.request = replace(self.request, manifest=manifest)
        manifest = self.request.manifest
        if stored := self._resumed:
            self._experiment.resume(stored.id, run_choice.successor(stored, manifest))
            manifest = replace(self._experiment.resolve(accelerators), **self._of_command)
            manifest = replace(manifest, only=(stored.id,), resume=stored.id)
        elif self._only is not None:
            manifest = replace(manifest, only=run_choice.only(self.store, manifest, self._only))
        if manifest.search and manifest.only is not None:  # to name a trial is to ask for all of it
            manifest = replace(manifest, search=replace(manifest.search, stop=False))
        if self.stdin_rank is not None:
            manifest = run_choice.for_terminal(manifest, self.stdin_rank)
        self.request = replace(self.request, manifest=manifest)
        return self.request


def _document(one: Preview) -> dict[str, Any]:
    hosts = [node.host for node in one.job.nodes] if one.job else []
    more: dict[str, Any] = {
        "hosts": hosts,
        "remark": one.record.run.remark,
        "job": to_plain(one.job),
        "requires": to_plain(one.record.run.prerequisites),
    }
    if len(hosts) > _MOST_WITH_FILES:  # each node's hostfile names all nodes
        for node in more["job"]["nodes"][1:]:
            node["files"] = {}
    for key, steps in (("before", one.record.run.before), ("after", one.record.run.after)):
        more[key] = [to_plain(step) | {"command": show_slots(step.command)} for step in steps]
    more["services"] = [
        {
            "name": jobs.service.name,
            "hosts": [node.host for node in jobs.job.nodes],
            "command": show_slots(jobs.service.command),
            "ready": show_slots(jobs.service.ready),
            "job": to_plain(jobs.job),
        }
        for jobs in one.services
    ]
    return run_document(one.record) | more


def _output(name: StrPath | None) -> str | None:
    check_output(optional_path(name))
    return None if name is None else str(absolute(name))

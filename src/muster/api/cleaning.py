"""`muster clean`."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from muster import backends
from muster.agent.transfer.tree import space
from muster.api.arguments import Names, StrPath, listed
from muster.api.folders import Place, local_folder
from muster.api.hosts import Hosts
from muster.api.outcome import Outcome
from muster.app import cleaning, state
from muster.app.batch.job_folder import open_folders
from muster.app.cleaning import Disks, Item
from muster.app.remote.runs import read_remote_run
from muster.app.request import RunRequest
from muster.app.result import stored_records, write_result
from muster.backends.provider import NodeRequest
from muster.config.hosts import names_in
from muster.core.cluster import Cluster, Host, Ssh
from muster.core.errors import HostError, InputError, disk_errors
from muster.core.observer import Observer
from muster.core.text import count
from muster.fleet.fleet import Fleet, fan_out, guarded
from muster.fleet.interrupts import run_interruptibly
from muster.fleet.node import Node
from muster.store import lock
from muster.store.choice import chosen_runs
from muster.store.files import SUPERSEDED, Store, read_record
from muster.store.folder import Folder, read_folder
from muster.store.history import Entry, read_history

_GOES_ON = "the experiment is running."
_WORD = re.compile(r"\w[\w.@:%,\[\]-]*")
_HARMLESS = re.compile(
    r"(?i)(?:StrictHostKeyChecking|UserKnownHostsFile|IdentityFile|IdentitiesOnly|CertificateFile"
    r"|ConnectTimeout|LogLevel)[= ][\w./~-]+"
)


@dataclass(frozen=True, repr=False)
class Cleaning(Outcome):
    out: Path
    items: list[Item]
    other_bytes: int  # of the results folder: tables, the report, and frozen code
    dry_run: bool

    @property
    def exit_status(self) -> int:
        return int(not self.dry_run and any(item.kept for item in self.items))

    @property
    def errors(self) -> list[str]:
        return list(dict.fromkeys(p.error for item in self.items for p in item.places if p.error))

    def to_json(self) -> dict[str, Any]:
        runs = [
            row | {"places": [_place(place) for place in item.places]}
            for item, row in zip(self.items, self.rows(), strict=True)
        ]
        freed = sum(item.here + item.elsewhere for item in self.items if item.removed)
        sizes = {"other_bytes": self.other_bytes, "freed_bytes": freed}
        return {"runs": runs, "out": str(self.out), "dry_run": self.dry_run, **sizes}

    def rows(self) -> list[dict[str, Any]]:
        return [
            {
                "name": item.entry.name,
                "standing": item.entry.standing,
                "status": item.entry.record.status,
                "params": item.entry.record.params,
                "bytes": item.here + item.elsewhere,
                "chosen": item.chosen,
                "removed": item.removed,
                "kept": item.kept or None,
            }
            for item in self.items
        ]

    def _brief(self) -> str:
        return f"{sum(i.removed for i in self.items):,} of {count(len(self.items), 'run')} removed"


Confirm = Callable[[Cleaning], Awaitable[None]]


def clean(
    out: Place,
    *,
    run: Names = (),
    where: str | None = None,
    yes: bool = False,
    dry_run: bool = False,
    cluster: StrPath | None = None,
    exclude: Names = (),
    observer: Observer | None = None,
    confirm: Confirm | None = None,
) -> Cleaning:
    """What each run of a results folder takes, here and on the nodes. With `yes`, it removes the
    runs that `run` and `where` choose, or else the superseded results."""
    folder = read_folder(local_folder(out))
    store, observer = folder.store, observer or Observer()
    if remote_run := read_remote_run(store):
        raise InputError(
            f"these runs' folders are in {remote_run.remote}. Run `muster clean` there."
        )
    entries = [entry for entry in read_history(folder, superseded=True) if entry.record.attempts]
    chosen = _chosen(folder, entries, listed(run), where)
    given = Hosts({"cluster": cluster}).cluster if cluster else None
    logins = _logins(folder, entries, given)
    left_out = {name for text in listed(exclude) for name in names_in(text, "--exclude")}
    to_ask = {cleaning.VOLUME, *(host.name for host in logins.hosts)} - left_out
    items = cleaning.items_of(folder, entries, chosen, to_ask)
    wanted = {place.host for item in items for place in item.places}
    logins = replace(logins, hosts=tuple(host for host in logins.hosts if host.name in wanted))
    _keep_what_is_needed(items, folder, state.look(store).live)
    only_looks = dry_run or not (yes or confirm)

    async def work() -> Cleaning:
        async with contextlib.AsyncExitStack() as stack:
            answers = []
            if logins.hosts:
                fleet = await stack.enter_async_context(Fleet(logins, note=observer.note))
                answers = await fan_out(map(fleet.connect, logins.hosts))
            nodes = dict(zip((host.name for host in logins.hosts), answers, strict=True))
            if cleaning.VOLUME in wanted - nodes.keys():
                nodes[cleaning.VOLUME] = await guarded(_at_volume(folder, given, stack, observer))
            disks = Disks(nodes)
            await disks.measure(items)
            await disks.keep_what_is_in_use(items)
            found = Cleaning(store.root, items, _other_bytes(store, items), only_looks)
            if not only_looks and any(item.is_to_go for item in items):
                if confirm and not yes:
                    await confirm(found)
                    await disks.keep_what_is_in_use(items)  # the answer may have taken hours
                await _remove(store, disks, items)
            return found

    with disk_errors(store.root):
        return run_interruptibly(work())


def _chosen(
    folder: Folder, entries: Sequence[Entry], names: Sequence[str], where: str | None
) -> set[Path]:
    if not names and where is None:
        return {entry.path for entry in entries if entry.path.parent.name == SUPERSEDED}
    paths = {entry.path for name in names for entry in chosen_runs(folder, name)}
    if where is None:
        return paths
    from muster.config.filters import filter_runs

    matching = set(map(id, filter_runs([entry.record for entry in entries], where, "--where")))
    found = {entry.path for entry in entries if id(entry.record) in matching}
    return found & paths if names else found


def _keep_what_is_needed(items: Sequence[Item], folder: Folder, is_live: bool) -> None:
    going = {id(item.entry.record) for item in items if item.chosen and not is_live}
    earlier = (item.entry.record for item in items if item.entry.standing == "earlier")
    waiting = (r.run for r in (*earlier, *folder.records) if not r.trained and id(r) not in going)
    parents = {run.parent.folder: run for run in waiting if run.parent}
    for item in (item for item in items if item.chosen):
        if is_live and _may_be_run(item):
            item.kept = _GOES_ON
        elif child := parents.get(item.entry.record.folder):
            item.kept = f"the unfinished run {child.label} starts from it."


def _may_be_run(item: Item) -> bool:
    return item.entry.path.parent.name != SUPERSEDED


async def _remove(store: Store, disks: Disks, items: Sequence[Item]) -> None:
    going = [item for item in items if item.is_to_go]
    for item in going:
        if not _may_be_run(item):
            await disks.remove(item)
    if not (in_runs := list(filter(_may_be_run, going))):
        return
    with lock.claim(store):  # so that no controller starts meanwhile
        has_jobs = bool(open_folders(store))
        for item in in_runs:
            then, now = item.entry.record, read_record(item.entry.path)
            if has_jobs:
                item.kept = _GOES_ON
            elif not now or (now.folder, len(now.attempts)) != (then.folder, len(then.attempts)):
                item.kept = "it has run again since it was shown."
            else:
                await disks.remove(item)
        if any(item.removed and item.entry.standing == "current" for item in in_runs):
            manifest = state.manifest_of(store)
            write_result(store, RunRequest(manifest), stored_records(store, manifest))


def _logins(folder: Folder, entries: Sequence[Entry], given: Cluster | None) -> Cluster:
    """The hosts that the runs reached over SSH. Results folders are passed around, so of the
    stored settings only those are used that cannot start a program."""
    if given:
        return replace(given, hosts=tuple(host for host in given.hosts if not host.local))
    stored = next((one for one in folder.manifest.clusters if one.backend == "ssh"), None)
    attempts = (attempt for entry in entries for attempt in entry.record.attempts if stored)
    hosts = {
        host.name: Host(host.name, host.target, _word(host.user), host.port)
        for attempt in attempts
        for host in attempt.hosts
        if not host.local and _word(host.target)
    }
    ssh = stored.ssh if stored else Ssh()
    options = tuple(filter(_HARMLESS.fullmatch, ssh.options))
    safe = Ssh(_word(ssh.user), ssh.port, ssh.key, _word(ssh.jump), options)
    return Cluster(tuple(hosts.values()), safe, backend="ssh")


async def _at_volume(
    folder: Folder, given: Cluster | None, stack: contextlib.AsyncExitStack, observer: Observer
) -> Node:
    """A new node, and never one from the stored settings. Raises HostError."""
    stored = folder.manifest.clusters
    if not (given and given.node_image and any(_same_storage(given, one) for one in stored)):
        advice = "Add -c with the runs' cluster file, which needs an `image`."
        raise HostError(cleaning.VOLUME, "can be reached only from inside its cluster", advice)
    fleet = await stack.enter_async_context(Fleet(given, note=observer.note, empty=True))
    await fleet.provide(NodeRequest(given.node_image, 1, folder.manifest.name, idle=True))
    return await fleet.connect(fleet.cluster.hosts[0])


def _same_storage(one: Cluster, other: Cluster) -> bool:
    site = backends.named(one.backend).site
    return (one.backend, one.storage) == (other.backend, other.storage) and site(one) == site(other)


def _word(text: str | None) -> str | None:
    return text if text and _WORD.fullmatch(text) else None


def _other_bytes(store: Store, items: Sequence[Item]) -> int:
    (whole,) = space.measure([str(store.root.resolve())])
    places = (place for item in items for place in item.places if place.host == cleaning.HERE)
    counted = sum(place.bytes for place in places if Path(place.path).is_relative_to(store.root))
    return max(0, int(whole["bytes"]) - counted) if whole else 0


def _place(place: cleaning.Place) -> dict[str, Any]:
    where = {"host": place.host or None, "path": place.path}
    return where | {"bytes": place.bytes, "error": place.error or None}

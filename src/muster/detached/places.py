"""`status`, `logs` and `cancel` for DIR or HOST:DIR, and bringing results back from a host."""

from __future__ import annotations

import dataclasses
import json
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from muster.core.codec import from_plain, to_plain
from muster.core.errors import HostError, InputError
from muster.core.files import write_text
from muster.core.observer import Observer
from muster.core.record import RunRecord
from muster.detached import state
from muster.detached.background import LOG
from muster.detached.logs import LogChoice, show_logs
from muster.detached.order import FORMAT, JOBS, Order
from muster.detached.remote import Remote, login_for
from muster.detached.result import stored_records, write_result
from muster.detached.state import State
from muster.fleet.node import Node
from muster.launch.fetch import collect
from muster.results.evaluation import wanted_files
from muster.results.store import WORK, Store

_TRIP = "remote.json"
_ELSEWHERE = re.compile(r"((?:[^@/:]+@)?(?:\[[^\]/]+\]|[^/:]+)):(.*)", re.S)
# All that a run's folder holds, but for run.json, which is saved last, and the job's own files.
_RUN_FILES = ("[!rw]*", "records*")


@dataclass(frozen=True)
class Trip:
    """What a results folder remembers of a controller that went to another host."""

    remote: Remote
    order: Order  # as it is on this machine
    in_place: bool  # the host works in this very folder
    back: bool = False  # it has ended, and its results are here


def read_trip(store: Store) -> Trip | None:
    try:
        return from_plain(Trip, json.loads((store.root / _TRIP).read_bytes()))
    except (OSError, ValueError, TypeError):
        return None


def write_trip(store: Store, trip: Trip | None) -> None:
    if trip:
        write_text(store.root / _TRIP, json.dumps({"format": FORMAT, **to_plain(trip)}) + "\n")
    else:
        (store.root / _TRIP).unlink(missing_ok=True)


def status(place: str, observer: Observer, stacks: bool = False) -> State:
    store, remote = _find(place)
    if not remote:
        return state.look(store, stacks)
    found = from_plain(State, remote.ask("status", observer, stacks=stacks))
    return arrived(store, remote, found, observer)


def cancel(place: str, observer: Observer) -> State:
    store, remote = _find(place)
    if not remote:
        return state.cancel(store, observer)
    return arrived(store, remote, from_plain(State, remote.ask("cancel", observer)), observer)


def logs(place: str, choice: LogChoice, observer: Observer, write: Callable[[bytes], None]) -> None:
    store, remote = _find(place)
    if remote:
        remote.ask("logs", observer, write, choice=choice)
    else:
        show_logs(store, choice, observer, write)


def refuse_other_hosts(store: Store, observer: Observer, host: str | None = None) -> None:
    """Before a start on `host`, or here: a controller that went elsewhere must have ended."""
    trip = read_trip(store)
    if not trip or trip.remote.host.name == host:
        return
    try:
        live = not trip.back and status(str(store.root), observer).live
    except HostError as error:
        raise InputError(
            f"the controller of {store.root} may still be at work, but {error} "
            f"If it is gone for good, delete {_TRIP} there."
        ) from None
    if live:
        raise InputError(
            f"the controller of {store.root} is at work on {trip.remote.host.name}. "
            "Wait for it, stop it with `muster cancel`, or choose another --out."
        )
    write_trip(store, None)


def arrived(store: Store, remote: Remote, found: State, observer: Observer) -> State:
    """Given the state on the host: once the experiment has ended, bring its results back."""
    found.remote = found.out = f"{remote.host.name}:{found.out}"
    trip = read_trip(store)
    if not trip or trip.remote != remote:
        return found
    found.out = str(store.root)
    if found.live:
        return found
    if not trip.in_place:
        remote.on_node(lambda node: _fetch(node, remote.out, store, found.runs), observer)
        store.save_manifest(trip.order.manifest)
    write_result(store, trip.order, stored_records(store, trip.order.manifest))
    write_trip(store, dataclasses.replace(trip, back=found.controller == "finished"))
    if not trip.in_place:
        observer.note(f"The results are back from {remote}. Run folders stay there.")
    return found


async def _fetch(node: Node, out: str, store: Store, records: Sequence[RunRecord]) -> None:
    for record in records:
        known = store.load(record.id)
        if to_plain(known) == to_plain(record):
            continue
        if known and known.attempts and known.folder != record.folder:
            store.set_aside(record.id)
        patterns = [*_RUN_FILES, *(f"{WORK}/{name}" for name in wanted_files(record.run))]
        await collect({node: f"{out}/runs/{record.id}"}, patterns, store.folder(record.id))
        store.save(record)
    await collect({node: out}, [LOG, f"{JOBS}/*/*/slurm-*.out"], store.root)


def _find(place: str) -> tuple[Store, Remote | None]:
    """As for scp, a colon before any slash marks a host, unless there is such a folder here."""
    match = None if os.path.isdir(place) else _ELSEWHERE.fullmatch(place)
    name, folder = match.groups() if match else (None, place)
    store = Store(Path(os.path.abspath(os.path.expanduser(folder))))
    trip = read_trip(store)
    if name is None:
        return store, trip.remote if trip and not trip.back else None
    if trip and trip.remote.host.name == name:
        return store, trip.remote
    host, ssh = login_for(name)
    return store, Remote(host, folder or ".", ssh)

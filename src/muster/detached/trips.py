"""Remembering that a results folder's controller is on another host, and fetching its results."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from muster.core.codec import digest, from_plain, to_plain
from muster.core.files import write_text
from muster.core.observer import Observer
from muster.core.record import RunRecord
from muster.detached.order import FORMAT, JOBS, LOG, Order
from muster.detached.remote import Remote
from muster.detached.result import Result, stored_records, write_result
from muster.detached.state import State
from muster.fleet.node import Node
from muster.inputs.archive import KEPT_CODE
from muster.launch.fetch import collect
from muster.results.evaluation import wanted_files
from muster.results.store import WORK, Store

SIGNPOST = "remote.txt"
# All that a run's folder holds, but for run.json, which is saved last, and the job's own files.
_RUN_FILES = ("[!rw]*", "records*")


@dataclass(frozen=True)
class Trip:
    remote: Remote
    order: Order  # as it is on this machine
    in_place: bool  # the host works in this very folder
    back: bool = False  # it has ended, and its results are here


def read_trip(store: Store) -> Trip | None:
    if not (store.root / SIGNPOST).exists():
        return None
    try:
        return from_plain(Trip, json.loads(_file(store).read_bytes()))
    except (OSError, ValueError, TypeError):
        return None


def write_trip(store: Store, trip: Trip | None) -> None:
    if not trip:
        for path in (store.root / SIGNPOST, _file(store)):
            path.unlink(missing_ok=True)
        return
    _file(store).parent.mkdir(0o700, parents=True, exist_ok=True)
    write_text(_file(store), json.dumps({"format": FORMAT, **to_plain(trip)}) + "\n")
    write_text(store.root / SIGNPOST, f"{trip.remote}\n")


def bring_back(
    store: Store, trip: Trip, found: State, observer: Observer, cut: bool = False
) -> Result:
    remote, manifest = trip.remote, trip.order.manifest
    if not trip.in_place:
        remote.on_node(lambda node: _fetch(node, remote.out, store, found.runs), observer)
        store.save_manifest(manifest)
        observer.note(f"The results are back from {remote}. Run folders stay there.")
    result = write_result(store, trip.order, stored_records(store, manifest), cut)
    write_trip(store, dataclasses.replace(trip, back=found.controller == "finished"))
    return result


def _file(store: Store) -> Path:
    """Not in the results folder: those are passed around, and ssh options can run commands."""
    state = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state"
    return Path(state, "muster", f"remote-{digest(os.path.realpath(store.root))[:16]}.json")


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
    await collect({node: out}, [LOG, f"{JOBS}/*/*/slurm-*.out", *KEPT_CODE], store.root)

"""Dividing an experiment among batch jobs, and making their folders and records."""

from __future__ import annotations

import contextlib
import dataclasses
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from muster import backends
from muster.app import archive
from muster.app.batch.division import batch_plans
from muster.app.batch.job_folder import JobFolder
from muster.app.request import BatchPlan, RunRequest, new_folder, write_request
from muster.backends.scheduler import JobRequest
from muster.core import lifecycle
from muster.core.codec import digest
from muster.core.errors import InputError
from muster.core.files import write_text
from muster.core.manifest import Manifest
from muster.core.shell import Quoting, quote
from muster.engine import takeover
from muster.engine.inputs.tracker import Tracker
from muster.engine.resume import FINISHED, SETTLED, Plan, Planned, is_first_try, plans_from_files
from muster.results.evaluation import evaluate
from muster.store import lock
from muster.store.files import JOBS, Store


@dataclasses.dataclass(frozen=True)
class Script:
    """A batch script, as --dry-run shows it."""

    text: str
    runs: tuple[str, ...]
    path: str | None  # where it is ready to be submitted by hand
    command: str  # which does that


def plan_runs(
    store: Store, request: RunRequest, tracker: Tracker, only: Iterable[str] | None = None
) -> list[Planned]:
    """From the files alone, for a request whose inputs are frozen."""
    manifest = request.manifest if only is None else with_runs(request.manifest, only)
    return plans_from_files(manifest, store, tracker, request.frozen, request.fresh, request.keep)


def with_runs(manifest: Manifest, ids: Iterable[str]) -> Manifest:
    wanted = set(ids)
    return dataclasses.replace(manifest, runs=tuple(r for r in manifest.runs if r.id in wanted))


def divide(request: RunRequest, planned: Sequence[Planned]) -> RunRequest:
    runs = [one.record.run for one in planned if one.plan not in SETTLED]
    batches = batch_plans(request.manifest, runs)
    return dataclasses.replace(request, batches=batches, is_first_try=is_first_try(planned))


def script_text(request: RunRequest, batch: BatchPlan, folder: Path, here: bool = True) -> str:
    manifest = request.manifest
    cluster = manifest.clusters[batch.cluster]
    scheduler = backends.scheduler_of(cluster)
    assert scheduler
    layers = next(run for run in manifest.runs if run.id == batch.runs[0]).environment
    own = folder / batch.name
    shape = batch.nodes, batch.ranks_per_node
    wanted = JobRequest(
        manifest.name, str(own), *shape, manifest.spares > 0, manifest.resubmit > 0, may_ask=here
    )
    argv = [str(folder.parent / archive.name()), "batch", str(own)]
    words = " ".join(f'"{quote(word, Quoting.DOUBLE)}"' for word in argv)
    lines = archive.python_finder(archive.pythons(cluster, layers, here), words)
    if warning := scheduler.warning_signal:
        lines.insert(0, f"trap '' {warning}  # until the controller is there to pass it on")
    return scheduler.render(wanted, lines)


def stage(store: Store, request: RunRequest, folder: Path | None = None) -> list[JobFolder]:
    """Write all that the request's jobs need."""
    folder = folder or new_folder(store)
    texts = [script_text(request, batch, folder) for batch in request.batches]
    archive.place(store.root / JOBS)
    write_request(folder, request)
    folders = [JobFolder(folder / batch.name) for batch in request.batches]
    for text, one in zip(texts, folders, strict=True):
        one.request = request
        one.path.mkdir(exist_ok=True)
        write_text(one.script, text)
    return folders


def preview_scripts(
    store: Store, request: RunRequest, planned: Sequence[Planned], here: bool
) -> list[Script]:
    """Where they could be submitted `here`, they are also written, with all that they need."""
    request = divide(request, planned)
    folder = store.root / JOBS / f"dry-run-{digest(request)[:8]}"
    paths: list[str | None] = [None] * len(request.batches)
    scheduler = backends.scheduler_of(request.manifest.clusters[0])
    assert scheduler
    if request.batches and here and scheduler.is_installed():
        lock.mark(store)
        paths = [str(one.script) for one in stage(store, request, folder)]
    return [
        Script(script_text(request, batch, folder, here), batch.runs, path, scheduler.command)
        for batch, path in zip(request.batches, paths, strict=True)
    ]


@contextlib.contextmanager
def enqueued(store: Store, manifest: Manifest, planned: Sequence[Planned]) -> Iterator[None]:
    """Record the runs as queued. An InputError in the block puts everything back as it was."""
    with contextlib.ExitStack() as undo:

        def restore_later(path: Path) -> None:
            if path.exists():
                undo.callback(write_text, path, path.read_text("utf-8"))
            else:
                undo.callback(path.unlink, missing_ok=True)

        restore_later(store.manifest_file)
        store.save_manifest(manifest)
        for one in planned:
            record, plan = one.record, one.plan
            folder = store.folder(record.id)
            if one.is_taken_as_stored or plan is Plan.UNCHECKED:
                evaluate(store, record, manifest.expect)
                continue
            if plan is Plan.LEFT:
                continue
            if plan is Plan.RESUME:
                undo.callback(takeover.set_old_result_aside(store, record))
            elif plan in (Plan.GO_ON, *FINISHED):
                restore_later(folder / "run.json")
            else:
                if folder.exists():
                    undo.callback(store.set_aside(record.id).rename, folder)
                undo.callback(shutil.rmtree, folder, ignore_errors=True)
            if plan is not Plan.SKIP:
                lifecycle.queue(record)
            store.save(record)
        try:
            yield
        except BaseException as error:
            if not isinstance(error, InputError):
                undo.pop_all()
            raise
        undo.pop_all()

"""Dividing an experiment among Slurm jobs, and making their folders and records."""

from __future__ import annotations

import contextlib
import dataclasses
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from muster.app import archive
from muster.app.batch.job_folder import JobFolder
from muster.app.request import BatchPlan, RunRequest, new_folder, write_request
from muster.backends.slurm.script import Request, batch_script
from muster.core import lifecycle
from muster.core.codec import digest
from muster.core.errors import InputError
from muster.core.files import write_text
from muster.core.manifest import Manifest, Run
from muster.engine.inputs.tracker import Tracker
from muster.engine.resume import FINISHED, SETTLED, Plan, Planned, plans_from_files
from muster.results.evaluation import evaluate
from muster.store import lock
from muster.store.files import JOBS, Store


@dataclasses.dataclass(frozen=True)
class Script:
    """A batch script, as --dry-run shows it."""

    text: str
    runs: tuple[str, ...]
    path: str | None  # where it is ready to be submitted by hand


def plan_runs(
    store: Store, order: RunRequest, tracker: Tracker, only: Iterable[str] | None = None
) -> list[Planned]:
    """From the files alone, for an order whose inputs are frozen."""
    manifest = order.manifest if only is None else with_runs(order.manifest, only)
    return plans_from_files(manifest, store, tracker, order.frozen, order.fresh, order.keep)


def needs_job(planned: Planned) -> bool:
    return planned.plan not in SETTLED


def with_runs(manifest: Manifest, ids: Iterable[str]) -> Manifest:
    wanted = set(ids)
    return dataclasses.replace(manifest, runs=tuple(r for r in manifest.runs if r.id in wanted))


def divide(order: RunRequest, planned: Sequence[Planned]) -> RunRequest:
    """Runs of one size share a job, unless they are to run side by side. The largest goes first,
    since Slurm is likeliest to refuse that one."""
    manifest = order.manifest
    groups: dict[tuple[int, int, str], list[Run]] = {}
    for run in (one.record.run for one in planned if needs_job(one)):
        own = run.id if manifest.parallel else ""
        groups.setdefault((run.nodes, run.cluster, own), []).append(run)
    shares = tuple(
        BatchPlan(
            name=f"{number}-nodes-{nodes}",
            cluster=cluster,
            nodes=nodes + manifest.spares,
            ranks_per_node=max(run.ranks_per_node for run in runs),
            runs=tuple(run.id for run in runs),
        )
        for number, ((nodes, cluster, _), runs) in enumerate(
            sorted(groups.items(), key=lambda group: -group[0][0]), start=1
        )
    )
    return dataclasses.replace(order, shares=shares)


def script_text(order: RunRequest, share: BatchPlan, folder: Path, here: bool = True) -> str:
    manifest = order.manifest
    cluster = manifest.clusters[share.cluster]
    assert cluster.slurm
    layers = next(run for run in manifest.runs if run.id == share.runs[0]).environment
    own = folder / share.name
    shape = share.nodes, share.ranks_per_node
    request = Request(manifest.name, str(own), *shape, manifest.spares > 0, manifest.resubmit > 0)
    argv = [str(folder.parent / archive.name()), "batch", str(own)]
    return batch_script(cluster.slurm, request, archive.pythons(cluster, layers, here), argv)


def stage(store: Store, order: RunRequest, folder: Path | None = None) -> list[JobFolder]:
    """Write all that the order's jobs need."""
    folder = folder or new_folder(store)
    texts = [script_text(order, share, folder) for share in order.shares]
    archive.place(store.root / JOBS)
    write_request(folder, order)
    folders = [JobFolder(folder / share.name) for share in order.shares]
    for text, one in zip(texts, folders, strict=True):
        one.order = order
        one.path.mkdir(exist_ok=True)
        write_text(one.script, text)
    return folders


def preview_scripts(
    store: Store, order: RunRequest, planned: Sequence[Planned], here: bool
) -> list[Script]:
    """Where they could be submitted `here`, they are also written, with all that they need."""
    order = divide(order, planned)
    folder = store.root / JOBS / f"dry-run-{digest(order)[:8]}"
    paths: list[str | None] = [None] * len(order.shares)
    if order.shares and here and shutil.which("sbatch"):
        lock.mark(store)
        paths = [str(one.script) for one in stage(store, order, folder)]
    return [
        Script(script_text(order, share, folder, here), share.runs, path)
        for share, path in zip(order.shares, paths, strict=True)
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
            if plan is Plan.REUSE:
                evaluate(store, record, manifest.expect)
                continue
            if plan in (Plan.GO_ON, *FINISHED):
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

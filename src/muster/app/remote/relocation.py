"""An order as another host needs it, where the experiment's folder has another path."""

from __future__ import annotations

import dataclasses
import os
from pathlib import Path
from typing import Any

from muster.app.request import RunRequest
from muster.core.codec import from_plain, to_plain
from muster.core.errors import InputError
from muster.core.git import head_of
from muster.core.manifest import Manifest, Run
from muster.core.record import Code
from muster.core.sync import Sync

# The user's own text, and what only ever speaks of this machine.
_AS_TYPED = ("params", "command", "settings", "expect", "origin", "origins", "active", "ssh")


def code_to_send(manifest: Manifest) -> Sync | None:
    """What `sync` names; otherwise the experiment's folder, if anything there is to use it."""
    folder = Path(manifest.source).parent
    sources = {Path(r.sync.root, p) for r in manifest.runs if r.sync for p in r.sync.paths}
    if any(not run.sync and _uses(folder, run, manifest) for run in manifest.runs):
        if folder == Path.home() or folder == folder.parent:
            raise InputError(
                f"all of {folder} would be sent along. Move the experiment into a folder of its "
                "own, or name what it needs with `sync`.",
                manifest.source,
            )
        sources.add(folder)
    if not sources:
        return None
    root = os.path.commonpath([folder, *(run.sync.root for run in manifest.runs if run.sync)])
    return Sync(root, tuple(sorted(os.path.relpath(source, root) for source in sources)))


def relocated(order: RunRequest, copy: str) -> RunRequest:
    """Paths into the code lead into `copy`. Those on SSH hosts stay, since nothing moves there."""
    code = code_to_send(order.manifest)
    root = code.root if code else os.path.dirname(order.manifest.source)

    def moved(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: item if key in _AS_TYPED else moved(item) for key, item in value.items()}
        if isinstance(value, list):
            return [moved(item) for item in value]
        inside = isinstance(value, str) and (value == root or value.startswith(f"{root}/"))
        return copy + value[len(root) :] if inside else value

    manifest, plain = order.manifest, to_plain(order.manifest)
    plain |= moved({name: plain[name] for name in ("source", "inputs")})
    plain["clusters"] = [
        moved(cluster) if _beside_controller(manifest, index) else cluster
        for index, cluster in enumerate(plain["clusters"])
    ]
    for run in plain["runs"]:
        sync = run["sync"] and run["sync"] | {"root": moved(run["sync"]["root"])}
        run |= moved(run) if _beside_controller(manifest, run["cluster"]) else {"sync": sync}
    checkout = Code("", *head_of(Path(manifest.source).parent))  # the copy has no .git
    return dataclasses.replace(order, manifest=from_plain(Manifest, plain), checkout=checkout)


def _beside_controller(manifest: Manifest, index: int) -> bool:
    """Whether the cluster's nodes see the controller's files."""
    cluster = manifest.clusters[index]
    return bool(cluster.slurm or cluster.hosts[0].local)


def _uses(folder: Path, run: Run, manifest: Manifest) -> bool:
    if _beside_controller(manifest, run.cluster) and Path(run.workdir).is_relative_to(folder):
        return True
    return any(step.on in ("controller", "login") for step in (*run.before, *run.after))

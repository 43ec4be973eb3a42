"""What `muster sync` prints."""

from __future__ import annotations

from muster.api.files import some
from muster.api.outcome import Transfer
from muster.cli.views.transfers import show_hosts, size_text
from muster.core.text import count
from muster.transfer.files.diff import Synced


def show(result: Transfer[Synced], as_json: bool) -> None:
    dest, dry_run = result.about["dest"], result.about["dry_run"]
    show_hosts(result, as_json, lambda synced: _text(synced, dest, dry_run))


def _text(synced: Synced, dest: str, dry_run: bool) -> str:
    if synced.is_source:
        return f"{dest} is the source itself, on a shared file system, so nothing is copied"
    would = "would be " * dry_run
    parts = []
    if synced.files:
        parts.append(f"{count(synced.files, 'file')} ({size_text(synced.bytes)}) {would}sent")
    if synced.other:
        parts.append(f"{count(synced.other, 'small change')} {would}made (folders, links, modes)")
    if synced.deleted:
        parts.append(f"{len(synced.deleted):,} {would}deleted ({some(synced.deleted)})")
    if synced.kept:
        parts.append(f"{len(synced.kept):,} kept as results or storage ({some(synced.kept)})")
    if synced.through:
        return f"{dest} is shared with {synced.through}, so it is copied once"
    return f"{dest}: {', '.join(parts)}" if parts else f"{dest} is up to date"

"""Bringing logs and files back from nodes that do not share the results folder."""

from __future__ import annotations

import asyncio
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from posixpath import basename, dirname
from typing import IO

from muster.agent.runtime import files
from muster.core import debug
from muster.core.errors import HostError
from muster.core.files import replacing
from muster.core.job import Job, log_name
from muster.core.mask import MASK_FILE
from muster.fleet.fleet import on_all
from muster.fleet.node import Node

_PIECE = 1 << 20
_PIECES_AT_ONCE = 16  # which bounds the controller's memory, however many nodes there are
_PRIVATE = re.compile(rf"(rank|launcher)-\d+\.log|{MASK_FILE}")


class LogFetcher:
    """Copies the logs by offset while the job runs, so that little is left at its end."""

    def __init__(self, job: Job, folder: Path) -> None:
        self._folder = folder
        self._paths = {p.rank: p.log for node in job.nodes for p in node.processes}
        self._launchers = {node.host: node.launcher.log for node in job.nodes if node.launcher}
        self._wanted: dict[Node, dict[int, int]] = {}
        self._tasks: dict[Node, asyncio.Task[None]] = {}
        self._have = dict.fromkeys(self._paths, 0)
        self._turns = asyncio.Semaphore(_PIECES_AT_ONCE)
        for rank in self._paths:
            (folder / log_name(rank)).touch(0o600)
            (folder / log_name(rank)).write_bytes(b"")

    def grew(self, node: Node, sizes: dict[int, int]) -> None:
        self._wanted[node] = sizes
        if node not in self._tasks or self._tasks[node].done():
            self._tasks[node] = asyncio.ensure_future(self._in_background(node))

    async def finish(self) -> None:
        """Raises HostError, or OSError for this machine's disk, unless the logs are whole."""
        await asyncio.gather(*self._tasks.values())
        await on_all(map(self._catch_up, self._wanted))
        await on_all(map(self._launcher_log, self._wanted))

    async def _launcher_log(self, node: Node) -> None:
        if path := self._launchers.get(node.name):
            with debug.suppress(HostError):  # it may never have started
                await collect({node: dirname(path)}, [basename(path)], self._folder)

    async def _in_background(self, node: Node) -> None:
        with debug.suppress(HostError, OSError):  # `finish` tries again, and reports
            await self._catch_up(node)

    async def _catch_up(self, node: Node) -> None:
        """One call brings a piece of all its ranks' logs."""
        sizes = self._wanted[node]
        while lacking := self._next_piece(sizes):
            parts = [(self._paths[rank], self._have[rank], size) for rank, size in lacking.items()]
            async with self._turns:
                if not (data := await node.call(files.read_parts, parts)):
                    raise _cut_short(node, parts[0][0])
                await asyncio.to_thread(self._append, lacking, memoryview(data))

    def _next_piece(self, sizes: Mapping[int, int]) -> dict[int, int]:
        """How many bytes to ask for, by rank."""
        lacking, room = {}, _PIECE
        for rank, size in sizes.items():
            if (wanted := min(room, size - self._have[rank])) > 0:
                lacking[rank] = wanted
                room -= wanted
        return lacking

    def _append(self, lacking: Mapping[int, int], data: memoryview) -> None:
        for rank, size in lacking.items():
            own, data = data[:size], data[size:]
            with (self._folder / log_name(rank)).open("r+b") as file:
                file.seek(self._have[rank])
                file.write(own)
            self._have[rank] += len(own)


async def collect(folders: Mapping[Node, str], patterns: Sequence[str], target: Path) -> None:
    """Copy what matches in each node's run folder. Where nodes have different files of one name,
    the first node's keeps it, and another's goes under `from-HOST/`."""
    listings = await on_all(
        node.call(files.matching, folder=folder, patterns=patterns)
        for node, folder in folders.items()
    )
    seen: dict[str, list[list[int]]] = {}
    for (node, folder), listing in zip(folders.items(), listings, strict=True):
        for name, identity in listing.items():
            versions = seen.setdefault(name, [])
            # The same size, time and inode are the same file, on storage that the nodes share.
            if identity in versions or name.startswith("/") or ".." in PurePosixPath(name).parts:
                continue
            path = target / f"from-{node.name}" / name if versions else target / name
            versions.append(identity)
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path, binary=True, private=bool(_PRIVATE.fullmatch(path.name))) as file:
                await _copy(node, f"{folder}/{name}", file, identity[0])
            with debug.suppress(OSError):  # some file systems refuse
                os.utime(path, ns=(identity[1], identity[1]))


async def _copy(node: Node, path: str, file: IO[bytes], size: int) -> None:
    while (offset := file.tell()) < size:
        data = await node.call(files.read, path, offset, min(_PIECE, size - offset))
        if not data:
            raise _cut_short(node, path)
        await asyncio.to_thread(file.write, data)


def _cut_short(node: Node, path: str) -> HostError:
    problem = f"has less of {path} than was written to it"
    return HostError(node.name, problem, "Something cut it short.", "environment")

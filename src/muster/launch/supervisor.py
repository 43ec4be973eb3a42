"""Starts a Job on its nodes, watches it, and leaves nothing of it running."""

from __future__ import annotations

import asyncio
import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from muster.agent.wire import Header
from muster.core.codec import to_plain
from muster.core.errors import HostError
from muster.core.job import Job, NodeJob
from muster.core.text import screen_lines
from muster.fleet.fleet import unkillable
from muster.fleet.node import Node
from muster.launch.diagnosis import is_echo
from muster.launch.outcome import Exit, Outcome

# Together these keep the end of a failed job within 5 s.
_WAIT_FOR_CULPRIT = 1.5
GRACE = 2.0
# After success, something like `> >(tee log)` may still be writing.
_LINGER = 1.0


class Supervisor:
    def __init__(
        self,
        job: Job,
        nodes: Sequence[Node],
        secrets: Mapping[str, str],
        on_output: Callable[[int, list[str]], None],
        on_sizes: Callable[[Node, dict[int, int]], None],
        on_lost: Callable[[Node], None],
    ) -> None:
        self.outcome = Outcome()
        self._shares = list(zip(nodes, job.nodes, strict=True))
        self._secrets = secrets
        self._on_output = on_output
        self._on_sizes = on_sizes
        self._on_lost = on_lost
        self._running = {process.rank for share in job.nodes for process in share.processes}
        # Most programs log on the first rank, and Megatron on the last.
        self._follow = sorted({min(self._running), max(self._running)})
        self._exits: dict[int, Exit] = {}
        self._over = asyncio.Event()

    async def run(self, timeout: float | None) -> Outcome:
        """Being cancelled ends the job too, and shows in the outcome."""
        for node, _ in self._shares:
            node.on_event = functools.partial(self._hear, node)
        starts = [asyncio.ensure_future(self._start(*pair)) for pair in self._shares]
        try:
            await asyncio.wait_for(self._over.wait(), timeout)
        except asyncio.TimeoutError:
            self.outcome.timed_out = True
        except asyncio.CancelledError:
            self.outcome.cancelled = True
        went_well = not (self._running or self.outcome.failures)
        pairs = zip(self._shares, starts, strict=True)
        stops = asyncio.gather(*(self._stop(node, start, went_well) for (node, _), start in pairs))
        try:
            # Ctrl-C does not wait for a silent host, whose lease will end its ranks.
            await asyncio.wait_for(stops, GRACE + 2 if self.outcome.cancelled else None)
        except (asyncio.TimeoutError, asyncio.CancelledError):
            self.outcome.cancelled = True
        for node, _ in self._shares:
            node.on_event = lambda header, payload: None
        return self.outcome

    async def _start(self, node: Node, share: NodeJob) -> None:
        processes = [self._with_secrets(to_plain(process)) for process in share.processes]
        try:
            await node.call(
                "job.start",
                processes=processes,
                folders=share.folders,
                files=share.files,
                follow=self._follow,
            )
        except HostError as error:
            self._host_failed(error)

    def _with_secrets(self, process: dict[str, Any]) -> dict[str, Any]:
        wanted = process.pop("secrets").items()
        process["env"] |= {name: self._secrets[key] for name, key in wanted if key in self._secrets}
        return process

    async def _stop(self, node: Node, start: asyncio.Future[None], went_well: bool) -> None:
        await start
        with contextlib.suppress(HostError):  # a lost node is in the outcome already
            if pids := await node.call("job.stop", grace=GRACE, linger=_LINGER if went_well else 0):
                self.outcome.unkillable.append(unkillable(node.name, pids))

    def _hear(self, node: Node, header: Header, payload: bytes) -> None:
        event, rank = header["event"], header.get("rank", 0)
        if event == "output":
            lines = screen_lines(payload)
            if header["skipped"]:
                lines[0] = f"[{header['skipped']:,} bytes are left out here; the log has them]"
            self._on_output(rank, lines)
        elif event == "sizes":
            self._on_sizes(node, dict(header["sizes"]))
        elif event == "exit":
            self._exited(Exit(node.name, rank, header["status"], header["asked"], payload))
        elif event == "tail" and rank in self._exits:
            self._exits[rank].tail = payload
        elif event == "log_error":
            problem = f"could not write the log of rank {rank}: {header['error']}"
            advice = "Free some space there, or set `storage`."
            self._host_failed(HostError(node.name, problem, advice, "disk-full"))
        elif event == "lost" and node.lost:
            self._host_failed(node.lost)
            self._on_lost(node)

    def _exited(self, exit: Exit) -> None:
        self.outcome.exits.append(exit)
        self._exits[exit.rank] = exit
        self._running.discard(exit.rank)
        if not self._running or (exit.status != 0 and not is_echo(exit)):
            self._over.set()
        elif exit.status != 0:
            # Stopping now would cut off the real culprit, which may still be printing its error.
            asyncio.get_running_loop().call_later(_WAIT_FOR_CULPRIT, self._over.set)

    def _host_failed(self, error: HostError) -> None:
        if all(known.host != error.host for known in self.outcome.host_errors):
            self.outcome.host_errors.append(error)
        self._over.set()

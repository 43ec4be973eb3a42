"""Starts a Job on its nodes, watches it, and leaves nothing of it running."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, get_args

from muster.agent.job import control as agent_job
from muster.agent.runtime import events
from muster.core import debug
from muster.core.codec import to_plain
from muster.core.errors import HostError
from muster.core.job import Job, NodeJob, Process, launcher_log_name
from muster.core.mask import Mask
from muster.core.text import last_words, screen_lines
from muster.diagnosis import is_echo
from muster.diagnosis.mpi import many_worlds, rank_without_finalize
from muster.diagnosis.outcome import Exit, Outcome
from muster.fleet.fleet import fan_out, unkillable
from muster.fleet.node import Lost, Node
from muster.launch.job_files import JobFiles
from muster.launch.prelude import with_secrets

# Together these keep the end of a failed job within 5 s.
_WAIT_FOR_CULPRIT = 1.5
GRACE = 2.0
_LAUNCHER_GRACE = 0.5
# A launcher outlasts its ranks, and may have the last word: mpirun knows who left too early.
_WAIT_FOR_LAUNCHERS = 5.0
# After success, something like `> >(tee log)` may still be writing.
_LINGER = 1.0
# Of ranks that ended well, only so many keep their last output here. Their logs have it all.
_MOST_TAILS = 1024

_Event = (
    events.RankOutput
    | events.LogSizes
    | events.LogError
    | events.Torchrun
    | events.RankExit
    | events.RankTail
    | events.LauncherExit
    | events.DaemonRequest
)


class Supervisor:
    def __init__(
        self,
        job: Job,
        nodes: Sequence[Node],
        secrets: Mapping[str, str],
        on_output: Callable[[int, list[str]], None] = lambda rank, lines: None,
        on_sizes: Callable[[Node, dict[int, int]], None] = lambda node, sizes: None,
        on_lost: Callable[[Node], None] = lambda node: None,
        lasting: bool = False,
    ) -> None:
        """The processes of a `lasting` job are not to finish, so the first that does ends it."""
        self._lasting = lasting
        self.key = os.urandom(8).hex()  # names the job to the agents
        self.outcome = Outcome()
        self.running = {process.rank for node_job in job.nodes for process in node_job.processes}
        self.tails: dict[int, bytes] = {}  # also of ranks that went with their container
        self._job = job
        self._node_jobs = list(zip(nodes, job.nodes, strict=True))
        self._files = JobFiles(nodes[0])
        self._secrets = secrets
        self._mask = Mask.of_job(secrets)
        self._on_output = on_output
        self._on_sizes = on_sizes
        self._on_lost = on_lost
        # Most programs log on the first rank, and Megatron on the last.
        self._follow = sorted({min(self.running), max(self.running)})
        self._exits: dict[int, Exit] = {}
        self._launchers = {node for node, node_job in self._node_jobs if node_job.launcher}
        self._shimmed = bool(self._launchers)
        self._told: list[Exit] = []  # ranks that their launcher ended
        self._complaints: list[HostError] = []  # of launchers that failed
        self._tasks: list[asyncio.Future[Any]] = []
        self._ended = False
        self._first: Callable[[], Awaitable[None]] | None = None
        self._started = asyncio.Event()
        self._over = asyncio.Event()
        self._all_exited = asyncio.Event()

    def end(self, first: Callable[[], Awaitable[None]] | None = None) -> bool:
        """End the job as a timeout does, once `first()` is done. The caller knows why; the outcome
        does not say. False if the job is ending already, and then nothing happens."""
        if self._over.is_set() or not self.running:
            return False
        self._ended, self._first = True, first
        self._over.set()
        return True

    async def started(self) -> None:
        """Returns when every node has started its share, or has failed to."""
        await self._started.wait()

    async def ending(self) -> None:
        """Returns when the job begins to end, for whatever reason."""
        await self._over.wait()

    async def run(self, timeout: float | None) -> Outcome:
        """Being cancelled ends the job too, and shows in the outcome."""
        subscriptions = [end for node, _ in self._node_jobs for end in self._subscribe(node)]
        starts = [asyncio.ensure_future(self._watch(self._start(*one))) for one in self._node_jobs]
        starts[0].add_done_callback(lambda _: self._files.first_has_them.set())
        self._tasks.append(asyncio.ensure_future(self._launch(starts)))
        try:
            await asyncio.wait_for(self._over.wait(), timeout)
            if self._first:
                await self._first()
        except asyncio.TimeoutError:
            self.outcome.timed_out = bool(self.running)
        except asyncio.CancelledError:
            self.outcome.cancelled = True
        self._over.set()
        try:
            # Ctrl-C does not wait for a silent host, whose lease will end its ranks.
            await asyncio.wait_for(
                self._stop(starts), GRACE + 2 if self.outcome.cancelled else None
            )
        except (asyncio.TimeoutError, asyncio.CancelledError):
            self.outcome.cancelled = True
        self._started.set()
        for task in self._tasks:
            task.cancel()
        for unsubscribe in subscriptions:
            unsubscribe()
        self._blame_launcher()
        return self.outcome

    async def _start(self, node: Node, node_job: NodeJob) -> None:
        files = await self._files.lacking(node, node_job.files)
        await node.call(
            agent_job.start,
            key=self.key,
            processes=[self._with_secrets(process) for process in node_job.processes],
            folders=node_job.folders,
            files=files,
            follow=self._follow,
            pipes=node_job.pipes,
            cleanup=node_job.cleanup,
            scratch=node_job.scratch,
        )

    async def _launch(self, starts: Sequence[asyncio.Future[None]]) -> None:
        """A launcher may start ranks on any node, so all must be ready for them."""
        await asyncio.wait(starts)
        calls = (
            self._watch(
                node.call(agent_job.launch, self.key, self._with_secrets(node_job.launcher))
            )
            for node, node_job in self._node_jobs
            if node_job.launcher and not self._over.is_set()
        )
        await asyncio.gather(*calls)
        self._started.set()

    async def _watch(self, call: Awaitable[None]) -> None:
        try:
            await call
        except HostError as error:
            self._host_failed(error)

    def _with_secrets(self, process: Process) -> dict[str, Any]:
        plain: dict[str, Any] = to_plain(with_secrets(process, self._secrets))
        return plain

    async def _stop(self, starts: Sequence[asyncio.Future[None]]) -> None:
        went_well = not (self.running or self.outcome.failures)
        grace = GRACE
        if self._shimmed and self.running:
            warnings = fan_out([node.call(agent_job.warn, self.key) for node, _ in self._node_jobs])
            self._tasks.append(asyncio.ensure_future(warnings))
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._all_exited.wait(), GRACE)
            grace = _LAUNCHER_GRACE

        async def stop(node: Node, start: asyncio.Future[None]) -> None:
            await start
            with debug.suppress(HostError):  # a lost node is in the outcome already
                linger = _LINGER if went_well else 0
                hurry = self.outcome.cancelled
                if pids := await node.call(agent_job.stop, self.key, grace, linger, hurry):
                    self.outcome.unkillable.append(unkillable(node.name, pids))

        await asyncio.gather(*map(stop, (node for node, _ in self._node_jobs), starts))

    def _subscribe(self, node: Node) -> list[Callable[[], None]]:
        def hear(event: _Event) -> None:
            if event.job == self.key:
                self._hear(node, event)

        def lost(event: Lost) -> None:
            self._host_failed(event.error)
            self._on_lost(node)

        return [node.subscribe(Lost, lost), *(node.subscribe(k, hear) for k in get_args(_Event))]

    def _hear(self, node: Node, event: _Event) -> None:
        # All that the job prints comes through here, and before any line is cut short.
        masked = self._mask.show_tail
        match event:
            case events.RankOutput():
                lines = screen_lines(self._mask.show_bytes(event.data))
                if event.skipped:
                    lines[0] = f"[{event.skipped:,} bytes are left out here; the log has them]"
                self._on_output(event.rank, lines)
            case events.LogSizes():
                self._on_sizes(node, {pair[0]: pair[1] for pair in event.sizes})
            case events.RankExit():
                tail = masked(event.tail) if self._needs_tail(event) else b""
                self._exited(
                    Exit(node.name, event.rank, event.status, event.asked, tail), event.told
                )
            case events.LauncherExit():
                self._launcher_exited(node, event.status, masked(event.tail))
            case events.DaemonRequest():
                self._pass_on(event.host, event.command)
            case events.RankTail():
                self.tails[event.rank] = masked(event.tail)
                if event.rank in self._exits:
                    self._exits[event.rank].tail = self.tails[event.rank]
            case events.Torchrun():
                seen = self.outcome.torchrun_nodes
                seen[node.name] = max(event.nodes, seen.get(node.name, 0))
            case events.LogError():
                problem = f"could not write the log of rank {event.rank}: {event.error}"
                advice = "Free some space there, or set `storage`."
                self._host_failed(HostError(node.name, problem, advice, "disk-full"))

    def _needs_tail(self, event: events.RankExit) -> bool:
        """Under MPI, only their output tells whether ranks that ended well were one world."""
        in_doubt = event.status != 0 or event.asked or event.told or self._lasting or self._job.mpi
        return in_doubt or len(self._exits) < _MOST_TAILS

    def _exited(self, exit: Exit, told: bool) -> None:
        if told and not exit.asked:
            exit.asked = True
            self._told.append(exit)
        self.outcome.exits.append(exit)
        self._exits[exit.rank], self.tails[exit.rank] = exit, exit.tail
        self.running.discard(exit.rank)
        if not self.running:
            self._all_exited.set()
        if told or (exit.status != 0 and not self._lasting and is_echo(exit)):
            # Stopping now would cut off the real culprit, which may still be printing its error.
            self._end_in(_WAIT_FOR_CULPRIT if self.running or self._launchers else 0)
        elif exit.status != 0 or self._lasting:
            self._over.set()
        elif not self.running:
            self._end_in(_WAIT_FOR_LAUNCHERS if self._launchers else 0)

    def _launcher_exited(self, node: Node, status: int, said: bytes) -> None:
        self._launchers.discard(node)
        if self._over.is_set():
            return
        if self._job.led and node is self._node_jobs[0][0]:
            self._launchers.clear()
            # Its ranks' reports may still be on their way from the other nodes.
            asyncio.get_running_loop().call_later(_WAIT_FOR_CULPRIT, self._miss_ranks, node)
        elif self._job.led:
            self._pass_on("0", "")  # which ends the remote shell that stood for it
        if status != 0:
            words = last_words(said.decode(errors="replace"))
            self._complain(node, f"ended with status {status}: {words or 'it said nothing'}")
            self._end_in(_WAIT_FOR_CULPRIT)
        if not (self.running or self._launchers):
            self._over.set()

    def _miss_ranks(self, node: Node) -> None:
        if self.running and not self._over.is_set():
            self._complain(node, f"ended with no word from rank {min(self.running)}")
            self._over.set()

    def _complain(self, node: Node, how: str) -> None:
        index = [node for node, _ in self._node_jobs].index(node)
        advice = f"Read {launcher_log_name(index)}, beside the ranks' logs."
        self._complaints.append(
            HostError(node.name, f"has a launcher that {how}", advice, "unknown")
        )

    def _blame_launcher(self) -> None:
        """Ranks that a launcher ended are to blame only where nothing else is."""
        outcome = self.outcome
        if self._ended or outcome.timed_out or outcome.failures or outcome.host_errors:
            return
        if self._job.mpi and self._told and (error := rank_without_finalize(outcome.exits)):
            outcome.host_errors.append(error)
        elif self._complaints:
            outcome.host_errors.append(self._complaints[0])
        elif failed := [exit for exit in self._told if exit.status != 0]:
            failed[0].asked = False
        elif self._told:  # a rank that saves and leaves at the signal exits with 0, unfinished
            first = self._told[0]
            node = next(node for node, _ in self._node_jobs if node.name == first.host)
            self._complain(node, f"ended rank {first.rank} early")
            outcome.host_errors += self._complaints
        elif self._job.mpi and not outcome.cancelled and (error := many_worlds(outcome.exits)):
            outcome.host_errors.append(error)

    def _pass_on(self, host: str, command: str) -> None:
        """mpirun's remote shell leads here; `host` is the node's number."""
        node = self._node_jobs[int(host)][0]
        call = node.call(agent_job.order, self.key, command)
        self._tasks.append(asyncio.ensure_future(self._watch(call)))

    def _end_in(self, seconds: float) -> None:
        asyncio.get_running_loop().call_later(seconds, self._over.set)

    def _host_failed(self, error: HostError) -> None:
        if all(known.host != error.host for known in self.outcome.host_errors):
            self.outcome.host_errors.append(error)
        self._over.set()

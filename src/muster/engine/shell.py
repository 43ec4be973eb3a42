"""`muster shell`: a job of one process, whose standard streams are this machine's."""

from __future__ import annotations

import asyncio
import dataclasses
import os
import signal
from collections.abc import Callable, Sequence
from importlib import resources

from muster.agent.job import scratch
from muster.backends.provider import NodeRequest
from muster.core import console
from muster.core.cluster import Host
from muster.core.errors import HostError
from muster.core.job import Job
from muster.core.manifest import Run
from muster.core.shell import Quoting, quote, quote_words
from muster.engine.shell_place import ShellPlace
from muster.engine.steps import awkward_path
from muster.fleet.fleet import Fleet
from muster.fleet.node import Node
from muster.fleet.program import Program
from muster.launch.build import build_job
from muster.launch.placement import Placement
from muster.launch.processes import PRELUDE, Launch
from muster.launch.supervisor import Supervisor
from muster.launch.terminal import Fifos, remove_scratch

Sink = Callable[[int, bytes], None]  # given the stream's number
_RELAY = "relay.py"
# A ~/.bashrc would undo the job's environment, as with `conda activate base`.
_OWN_SHELL = "if command -v bash >/dev/null; then set -- bash --norc; else set -- sh; fi"
_PROMPT = "${MUSTER_PROMPT}${PWD##*/}\\$ "  # the whole path of a copy of the code fills a line
_NO_PYTHON = "muster: there is no Python here to make a terminal with, so this takes whole lines."


async def open_shell(
    place: ShellPlace, host: Host | None, words: Sequence[str], keep: Sink | None = None
) -> tuple[str, int]:
    """The host's name, and the exit status. `host` is None where nodes are made on demand. `keep`
    gets the output in place of this process's streams. Raises HostError."""
    manifest, run = place.manifest, place.record.run
    cluster, note = manifest.clusters[run.cluster], place.observer.note
    async with Fleet(cluster, manifest.host_timeout, note, empty=True) as fleet:
        if run.node_image:
            await fleet.provide(NodeRequest(run.node_image, 1, manifest.name))
        node = await fleet.connect(host or fleet.cluster.hosts[0])
        folder = f"/tmp/muster-{os.urandom(6).hex()}/shell"
        await node.call(scratch.make, folder, folder)
        try:
            run, placement = await place.on(node, folder)
            return node.name, await _Session(place, node, words, keep).run(run, placement)
        finally:
            await remove_scratch([node], folder)


class _Session:
    def __init__(
        self, place: ShellPlace, node: Node, words: Sequence[str], keep: Sink | None
    ) -> None:
        self._place, self._node, self._words, self._keep = place, node, words, keep
        self._has_terminal = not keep and console.is_terminal()
        self._awaits_relay = self._has_terminal
        self._is_unread = False

    async def run(self, run: Run, placement: Placement) -> int:
        node, secrets = self._node, self._place.secrets
        relay = resources.files("muster.agent.job").joinpath("pty_relay.py").read_text("utf-8")
        fifos = Fifos(Launch(run, placement), [node], 0, 0, secrets, {_RELAY: relay})
        with console.Screen(self._unread) as self._screen:
            async with fifos:
                run = dataclasses.replace(run, command=self._command(fifos.folder))
                job = self._job(run, fifos.placement)
                self._supervisor = Supervisor(job, [node], secrets, self._show_setup)
                readers = [
                    fifos.reader("out", self._show_output),
                    fifos.reader("err", lambda data: self._show(console.ERRORS, data)),
                ]
                fifos.pass_input()
                if self._has_terminal:
                    fifos.callback(asyncio.create_task(_pass_sizes(fifos.writer("size"))).cancel)
                outcome = await self._supervisor.run(None)
                if outcome.cancelled:
                    raise asyncio.CancelledError
                if errors := [*outcome.host_errors, *outcome.unkillable]:
                    raise errors[0]
                await fifos.release()
                await asyncio.gather(*(reader.status for reader in readers))
            await self._screen.flushed()
        if self._is_unread:
            return 128 + signal.SIGPIPE
        if not outcome.exits:
            raise HostError(node.name, "did not say how the shell ended")
        status = outcome.exits[0].status
        return status if status >= 0 else 128 - status

    def _command(self, folder: str) -> str:
        """Its input is connected by the prelude."""
        words = quote_words(self._words, Quoting.BARE)
        lines = [f"exec >{folder}/out 2>{folder}/err", f"set -- {words}" if words else _OWN_SHELL]
        if not self._has_terminal:
            return "\n".join([*lines, '"$@"'])
        size = console.window_size()
        prompt = quote(f"({self._place.manifest.name}) {self._node.name}:")
        lines += [
            f"export TERM={quote(os.environ.get('TERM', 'dumb'))}",
            # By way of a variable, so that nothing in the names is run.
            "" if words else f"export MUSTER_PROMPT={prompt} PS1='{_PROMPT}'",
            "for muster_python in python3 python /usr/libexec/platform-python; do",
            '  "$muster_python" -ISc "import pty" 2>/dev/null || continue',
            f'  exec "$muster_python" -IS {folder}/{_RELAY} {folder} "{size}" "$@"',
            "done",
            f"echo {quote(_NO_PYTHON)} >&2",
            '"$@" >&2' if words else '"$@" -i >&2',
        ]
        return "\n".join(lines)

    def _job(self, run: Run, placement: Placement) -> Job:
        try:
            job = build_job(run, placement, self._place.manifest.active, only=[0])
        except ValueError as error:
            raise awkward_path(self._node, error) from None
        # An agent ends whatever waits for a new connection in the run folder of a job that it
        # starts. The shell may stand beside that run, so only its prelude names the folder.
        (share,), name = job.nodes, "MUSTER_RUN_DIR"
        (process,) = share.processes
        env = dict(process.env)
        env[PRELUDE] = f"export {name}={quote(env.pop(name))}\n{env[PRELUDE]}"
        share = dataclasses.replace(share, processes=(dataclasses.replace(process, env=env),))
        return dataclasses.replace(job, nodes=(share,))

    def _show_output(self, data: bytes) -> None:
        if data and self._awaits_relay:
            self._awaits_relay, data = False, data[1:]
            self._screen.pass_all_keys()
        self._show(console.OUTPUT, data)

    def _show_setup(self, rank: int, lines: list[str]) -> None:
        """What the environment and the container's runtime print."""
        end = "\r\n" if self._has_terminal else "\n"
        self._show(console.ERRORS, "".join(line + end for line in lines).encode(errors="replace"))

    def _show(self, stream: int, data: bytes) -> None:
        (self._keep or self._screen.write)(stream, data)

    def _unread(self) -> None:
        self._is_unread = True
        self._supervisor.end()


async def _pass_sizes(sink: Program) -> None:
    """By asking, since only the main thread could hear SIGWINCH."""
    told = ""
    while True:
        if (size := console.window_size()) != told:
            sink.write(f"{(told := size)}\n".encode())
        await asyncio.sleep(0.1)

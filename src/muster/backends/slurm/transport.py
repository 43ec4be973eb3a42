"""The nodes of a Slurm allocation, reached through srun.

All of them share one step, because some fabrics connect only the tasks of a step.
"""

from __future__ import annotations

import asyncio
import os
import shutil

from muster.backends.base import Note, Transport
from muster.backends.scheduler import NoAnswer
from muster.backends.slurm import gpus
from muster.backends.slurm.client import is_outage
from muster.backends.slurm.step import Step, Task
from muster.core.cluster import Cluster, Host
from muster.core.errors import HostError, MusterError
from muster.fleet import bundle
from muster.fleet.node import Node
from muster.fleet.transport import NoHello

_HELLO_TIMEOUT = 180  # a site's prolog may run first
_OUTAGE_PAUSES = (2, 5, 10, 20, 30, *[60] * 9)


class SrunTransport(Transport):
    reopens = True

    def __init__(self, cluster: Cluster, note: Note) -> None:
        self._cluster = cluster
        self._note = note
        self._steps: list[Step] = []
        self._current: Step | None = None
        self._taken: set[Task] = set()
        self._suspects: set[str] = set()  # one dead node would spoil the start of a whole step
        self._gpus: asyncio.Future[dict[str, int]] | None = None

    async def open(self, host: Host) -> Node:
        if not shutil.which("srun"):
            raise MusterError("this is a Slurm allocation, but there is no srun on the PATH.")
        self._gpus = self._gpus or asyncio.ensure_future(self._granted_gpus())
        await asyncio.shield(self._gpus)
        pauses = iter(_OUTAGE_PAUSES)
        while True:
            task = self._task_for(host)
            await asyncio.wait([task.node.hello], timeout=_HELLO_TIMEOUT)
            if task.greeted:
                self._suspects.discard(host.target)
                return task.node
            await task.node.close(0)
            silence = NoHello(None, task.errors.decode(errors="replace"))
            if not is_outage(silence.said) or not (pause := next(pauses, 0)):
                self._suspects.add(host.target)
                raise self._explain(host, silence)
            if host == self._cluster.hosts[0]:
                self._note(f"Slurm's controller does not answer. Trying again in {pause}s.")
            await asyncio.sleep(pause)

    async def reopen(self, host: Host, seconds: float) -> Node:
        """One more agent, in a step of its own. Raises HostError."""
        step = self._start([host])
        task = step.tasks[host.target]
        try:
            await asyncio.wait([task.node.hello], timeout=seconds)
        finally:
            if not task.greeted:
                await step.close(0)
        if not task.greeted:
            raise self._explain(host, NoHello(None, task.errors.decode(errors="replace")))
        return task.node

    def outdated(self, node: Node) -> bool:
        """srun gives up a step some time after one of its nodes has died. So once any is lost, the
        others move to a new step, each when it is next wanted."""
        step = self._current
        return (
            step is None or _damaged(step) or all(t.node is not node for t in step.tasks.values())
        )

    async def close(self) -> None:
        await asyncio.gather(*(step.close() for step in self._steps))

    async def _granted_gpus(self) -> dict[str, int]:
        """By node, if a step has to ask for them."""
        pauses = iter(_OUTAGE_PAUSES)
        while True:
            try:
                granted = await asyncio.to_thread(gpus.granted, str(self._cluster.allocation))
                break
            except NoAnswer as error:
                if not error.may_pass or not (pause := next(pauses, 0)):
                    raise
            self._note(f"Slurm's controller does not answer. Trying again in {pause}s.")
            await asyncio.sleep(pause)
        for warning in gpus.warnings(granted, self._cluster.hosts, os.environ):
            self._note(f"Warning: {warning}")
        return granted

    def _task_for(self, host: Host) -> Task:
        step = self._current
        tasks = step.tasks if step else {}
        self._suspects |= {n for n, t in tasks.items() if _down(t)}
        task = tasks.get(host.target)
        if not (step and task) or task in self._taken or task.node.lost or _damaged(step):
            alone = host.target in self._suspects
            others = (h for h in self._cluster.hosts if h.target not in self._suspects)
            step = self._start([host] if alone else list(others))
            if not alone:
                self._retire(tasks)
                self._current = step
            task = step.tasks[host.target]
        self._taken.add(task)
        return task

    def _start(self, hosts: list[Host]) -> Step:
        agent = bundle.command(self._cluster.ssh.python)
        granted = self._gpus.result() if self._gpus else {}
        fewest = min(granted.get(host.target, 0) for host in self._cluster.hosts)
        self._steps.append(Step(str(self._cluster.allocation), hosts, agent, fewest))
        return self._steps[-1]

    def _retire(self, tasks: dict[str, Task]) -> None:
        for task in set(tasks.values()) - self._taken:
            task.write(b"")

    def _explain(self, host: Host, silence: NoHello) -> HostError:
        if bundle.NO_PYTHON in silence.said or bundle.OLD_PYTHON in silence.said:
            return silence.on_node(host.name, self._cluster.ssh.python)
        words = silence.last_words if silence.said.strip() else "no answer"
        advice = f"Check the node with `sinfo -n {host.target}`, and the job with `squeue`."
        return HostError(host.name, f"could not be reached through srun: {words}", advice)


def _down(task: Task) -> bool:
    return task.node.silent or b"Node failure" in task.errors


def _damaged(step: Step) -> bool:
    return any(map(_down, step.tasks.values()))

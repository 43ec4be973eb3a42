"""Pods as nodes, each reached through `kubectl exec`."""

from __future__ import annotations

import asyncio
import functools
import random
import re
import time
from collections.abc import Awaitable, Callable, Sequence

from muster.backends.base import Note
from muster.backends.kubernetes import kubectl, manifests
from muster.backends.kubernetes.config import Kubernetes
from muster.backends.kubernetes.pods import Pod
from muster.backends.kubernetes.podset import PodSet
from muster.backends.provider import NodeRequest, Provider
from muster.core import debug
from muster.core.cluster import Host
from muster.core.errors import HostError, InputError, MusterError
from muster.core.hostlist import fold
from muster.core.text import count
from muster.fleet import bundle
from muster.fleet.fleet import guarded
from muster.fleet.lease import Lease
from muster.fleet.node import Node
from muster.fleet.transport import NoHello, start_agent

_HELLO_TIMEOUT = 60.0
_NO_OTHER_NODE = 30.0  # after that, a node that was to be avoided is better than none
_STATUS_LAG = 10.0  # from a container's end until the API server shows it
_TARGET = re.compile(r"(muster-[a-z0-9-]+)-\d+\.\1")


class PodProvider(Provider):
    reopens = logs_in = hides_breaks = True

    def __init__(self, config: Kubernetes, lease: float, note: Note) -> None:
        self._config, self._lease, self._note = config, lease, note
        self._set: PodSet | None = None
        self._pods: dict[Host, str] = {}
        self._nodes: dict[Host, Node] = {}

    async def check(self) -> None:
        try:
            self._config, _ = await asyncio.to_thread(kubectl.settled, self._config)
            await kubectl.require_rights(self._config)
        except kubectl.Failed as error:
            raise (MusterError if error.may_pass else InputError)(str(error)) from None

    async def provide(
        self, request: NodeRequest, connect: Callable[[Host], Awaitable[Node]]
    ) -> list[Host]:
        name = manifests.new_name(request.name)
        pods = self._set = PodSet(self._config, name, self._lease, functools.cache(self._note))
        connecting: dict[str, asyncio.Future[Node | HostError]] = {}

        def on_running(pod: Pod) -> None:  # at once, since a pod ends if no agent comes
            if pod.name not in connecting:
                taken = any(host.name == pod.node for host in self._pods)
                host = Host(f"{pod.node}-{pod.index}" if taken else pod.node, _target(name, pod))
                self._pods[host] = pod.name
                connecting[pod.name] = asyncio.ensure_future(guarded(connect(host)))

        try:
            await pods.create(manifests.job(self._config, name, request, self._lease))
            limit = _NO_OTHER_NODE if request.avoid else None
            found = await pods.gather(request.count, on_running, request.wait, limit)
            answers = await asyncio.gather(*(connecting[pod.name] for pod in found))
        except kubectl.Failed as error:
            raise error.of(name, "could not be made") from None
        finally:
            for task in connecting.values():
                task.cancel()
        hosts = []
        for answer in answers:
            if isinstance(answer, HostError):
                raise answer
            hosts.append(answer.host)
        _require_one_image(request.image.image, found)
        if not request.idle:
            where = fold(host.name for host in hosts)
            self._note(f"The Job {name} has {count(len(hosts), 'pod')}, on {where}.")
        return hosts

    async def open(self, host: Host) -> Node:
        deadline = time.monotonic() + min(self._lease, _HELLO_TIMEOUT)
        while True:
            try:
                node = self._nodes[host] = await self.reopen(host, _HELLO_TIMEOUT)
            except HostError as error:
                if self._pod(host).is_ending or error.cause != "host-lost":
                    raise
                if time.monotonic() > deadline:
                    raise
                await asyncio.sleep(random.uniform(0.5, 1.5))
            else:
                node.image_id = self._pod(host).image_id
                return node

    async def reopen(self, host: Host, seconds: float) -> Node:
        python = self._config.python
        if not (pod := self._pod(host)).is_ending:
            try:
                argv = kubectl.exec_command(self._config, pod.name, bundle.command(python))
                return await start_agent(host, argv, seconds)
            except NoHello as silence:
                await self._pods_until(lambda: self._pod(host).is_ending, 0.5)
                if not (pod := self._pod(host)).is_ending:
                    raise self._unreached(host, pod, silence) from None
        error = pod.early_end(python)
        # No cause but host-lost is tried again.
        raise HostError(
            host.name, error.problem, error.advice, error.cause.replace("host-lost", "killed")
        )

    def outdated(self, node: Node) -> bool:
        return self._pod(node.host).is_ending

    async def ending(self, node: Node, suspect: bool) -> HostError | None:
        def pod() -> Pod:
            return self._pod(node.host)

        if (suspect or pod().is_ending) and not node.silent:
            await self._pods_until(lambda: pod().is_ending, _STATUS_LAG)
            grace = pod().data["spec"].get("terminationGracePeriodSeconds", 30) + _STATUS_LAG
            if pod().is_ending:
                await self._pods_until(lambda: pod().has_stopped or pod().gone, grace)
        node.fenced |= pod().has_stopped
        error = pod().ending()
        return error and HostError(node.name, error.problem, error.advice, error.cause)

    async def fence(self, hosts: Sequence[Host]) -> None:
        names = {match[1] for host in hosts if (match := _TARGET.fullmatch(host.target))}
        for name in names - {self._set and self._set.name}:
            await self._end_earlier(PodSet(self._config, name, self._lease, self._note))

    async def release(self) -> None:
        if pods := self._set:
            dead = [self._pods[host] for host, node in self._nodes.items() if node.silent]
            await pods.remove(dead)
        self._set, self._pods, self._nodes = None, {}, {}

    async def close(self) -> None:
        await self.release()

    async def _end_earlier(self, old: PodSet) -> None:
        """The pods of a controller that was killed run until their lease is over."""
        pods = old.watch.pods

        def left() -> list[str]:
            return [name for name, pod in pods.items() if not (pod.gone or pod.has_stopped)]

        try:
            await old.watch.refresh(self._lease)
            if left():
                self._note(f"Ending the pods of {old.name}, which an earlier command left.")
                await old.delete()
                lease = Lease(self._lease, nodes=len(pods))
                await old.watch.until(lambda: not left(), lease.allowance + _STATUS_LAG)
            if pods:
                await old.remove(left())
        except kubectl.Failed as error:
            raise error.of(old.name, "may still be running") from None
        finally:
            await old.watch.close()

    def _pod(self, host: Host) -> Pod:
        if not (self._set and host in self._pods):
            raise HostError(host.name, "has no pod any more", "", "killed")
        return self._set.watch.pods[self._pods[host]]

    async def _pods_until(self, condition: Callable[[], object], seconds: float) -> None:
        with debug.suppress(HostError):
            if self._set:
                await self._set.watch.until(condition, seconds)

    def _unreached(self, host: Host, pod: Pod, silence: NoHello) -> HostError:
        if bundle.NO_PYTHON in silence.said or bundle.OLD_PYTHON in silence.said:
            return pod.without_python(self._config.python)
        failed = kubectl.explain(self._config, silence.said if silence.status else "timed out")
        # A server that has just started refuses even those who have the right, so it may pass.
        return HostError(
            host.name, f"cannot be reached in {pod.name}: {failed.problem}", failed.advice
        )


def _target(job: str, pod: Pod) -> str:
    return f"{job}-{pod.index}.{job}"


def _require_one_image(tag: str, pods: Sequence[Pod]) -> None:
    """A node that has a tag does not pull it again."""
    if other := next((pod for pod in pods if pod.image_id != pods[0].image_id), None):
        problem = f"has {other.image_id} as {tag}, where {pods[0].node} has {pods[0].image_id}"
        advice = "Name the image by its digest, or set `imagePullPolicy: Always` under `pod`."
        raise HostError(other.node, problem, advice, "environment")

"""One Job with its Service: making them, waiting for all of the pods, and removing them."""

from __future__ import annotations

import asyncio
import json
import re
import time
from collections.abc import Callable, Collection

from muster.backends.base import Note
from muster.backends.kubernetes import kubectl, manifests
from muster.backends.kubernetes.config import Kubernetes
from muster.backends.kubernetes.deadline import Deadline
from muster.backends.kubernetes.pods import Pod
from muster.backends.kubernetes.watch import Watch
from muster.backends.provider import NoRoom
from muster.core import debug
from muster.core.durations import format_duration
from muster.core.errors import HostError
from muster.core.text import count

_FIRST_LOOK, _LONGEST_PAUSE = 3.0, 30.0  # at the events, while pods are missing
_DELETE = "delete", "--wait=false", "--ignore-not-found"
_FLAKY_REGISTRY = 15.0
_LEAVING = 15.0  # what a pod with no processes needs to go, on a busy node


class PodSet:
    def __init__(self, config: Kubernetes, name: str, patience: float, note: Note) -> None:
        """`patience` is for how long the API server may be away."""
        self.name = name
        self.watch = Watch(config, name)
        self._config, self._patience, self._note = config, patience, note
        self._uid = ""
        self._was_refused = False
        self._held_up = ""  # by what the events tell, of pods that have a node

    async def create(self, job: manifests.Object) -> None:
        """Raises Failed."""
        await self.create_job(job)
        await self._create(manifests.service(self._config, self.name, self._uid))

    async def create_job(self, job: manifests.Object) -> None:
        made = await self._create(job) or await kubectl.get(self._config, "job", self.name)
        self._uid = made["metadata"]["uid"]

    async def gather(
        self, size: int, on_running: Callable[[Pod], object], wait: bool, limit: float | None = None
    ) -> list[Pod]:
        """Returns them once all run. With `wait`, it waits for a quota too. `limit` is for how long
        the scheduler may find no place. Raises HostError, which may be NoRoom, or Failed."""
        deadline = Deadline(self._config, self.name, self._patience)
        try:
            pods = await self._gather(size, on_running, wait, limit, deadline)
            await deadline.lift()
        finally:
            await deadline.abandon()
        return pods

    async def _gather(
        self,
        size: int,
        on_running: Callable[[Pod], object],
        wait: bool,
        limit: float | None,
        deadline: Deadline,
    ) -> list[Pod]:
        look, pause = time.monotonic() + _FIRST_LOOK, _FIRST_LOOK
        since: dict[str, float] = {}

        def lasted(state: str, holds: object, seconds: float | None) -> bool:
            if not holds:
                since.pop(state, None)
            now = time.monotonic()
            return (
                bool(holds) and seconds is not None and now - since.setdefault(state, now) > seconds
            )

        while True:
            pods = sorted(self.watch.pods.values(), key=lambda pod: pod.index)
            patient = not lasted("pull", any(pod.obstacle(False) for pod in pods), _FLAKY_REGISTRY)
            for pod in pods:
                if pod.is_ending:
                    raise pod.early_end(self._config.python)
                if error := pod.obstacle(patient):
                    raise error
                if pod.is_running:
                    on_running(pod)
            if sum(pod.is_running for pod in pods) == size:
                return pods
            placed = sum(bool(pod.node) for pod in pods)
            refusal = next(filter(None, (pod.unscheduled for pod in pods)), "").rstrip(".")
            if refusal:
                self._note(f"Waiting for {size - placed} of {count(size, 'pod')}: {refusal}.")
            if time.monotonic() >= look:
                with debug.suppress(kubectl.Failed):
                    await self._ask_why(pods, size, wait, deadline)
                look = time.monotonic() + (pause := min(1.5 * pause, _LONGEST_PAUSE))
            is_partial = placed and (placed < size or self._held_up)
            timeout = self._config.partial_timeout
            if lasted("partial", is_partial, timeout) or lasted("refused", refusal, limit):
                ready = sum(pod.is_running for pod in pods)
                problem = (
                    f"had only {ready} of {count(size, 'pod')} after {format_duration(timeout)}, "
                    f"and gave them back: {refusal or self._held_up or 'no more were made'}"
                )
                advice = "Use --wait to ask again, or raise `kubernetes.partial_timeout`."
                raise NoRoom(self.name, problem, advice, "environment")
            await self.watch.next_change(1)

    async def delete(self) -> None:
        """Raises Failed."""
        objects = f"job/{self.name}", f"service/{self.name}"
        await kubectl.run(self._config, *_DELETE, *objects, patience=_LEAVING)

    async def remove(self, dead: Collection[str] = ()) -> None:
        """`dead` are pods whose node does not answer, and so would never confirm their end."""
        name, pods = self.name, self.watch.pods
        try:
            await self.delete()
            if dead:
                await kubectl.run(self._config, *_DELETE, "--force", "pods", *dead)
            await self.watch.until(lambda: all(pod.gone for pod in pods.values()), _LEAVING)
        except kubectl.Failed as error:
            self._note(f"Warning: the Job {name} is left to end by itself: {error.problem}.")
        finally:
            await self.watch.close()

    async def _create(self, wanted: manifests.Object) -> manifests.Object | None:
        """None if it is there, as when only the answer to an earlier try was lost."""
        words = "create", "-f", "-", "-o", "json"
        try:
            said = await kubectl.run(self._config, *words, given=wanted, patience=self._patience)
        except kubectl.Failed as error:
            if "AlreadyExists" in error.problem:
                return None
            raise
        return dict(json.loads(said))

    async def _ask_why(self, pods: list[Pod], size: int, wait: bool, deadline: Deadline) -> None:
        """What no pod's status tells."""
        if len(pods) < size:
            job = await kubectl.get(self._config, "job", self.name, "--ignore-not-found")
            if not job:
                raise HostError(self.name, "was deleted while it waited", "", "environment")
            if job["spec"].get("suspend"):
                deadline.start_over()
                self._note(f"Waiting in the queue {self._config.queue}: {await self._in_queue()}.")
                return
        starting = {pod.name for pod in pods if pod.node and not pod.is_running}
        if len(pods) == size and not starting:
            self._held_up = ""
            return
        subjects = [*sorted(starting)[:1], *[self.name] * (len(pods) < size)]
        self._held_up = ""
        for event in await asyncio.gather(*map(self._last_event, subjects)):
            words = event.get("message", "").rstrip(".")
            if event.get("reason") == "FailedCreate":
                self._refused(
                    re.sub(r'^Error creating: pods "\S+" is forbidden: ', "", words), wait
                )
            elif event.get("type") == "Warning" and event["reason"] != "FailedScheduling":
                self._held_up = words
                self._note(f"Waiting for a pod to start: {words}.")
            elif event.get("reason") == "Pulling":
                self._note(f"{words}.")

    async def _last_event(self, name: str) -> dict[str, str]:
        found = await kubectl.get(
            self._config, "events", f"--field-selector=involvedObject.name={name}"
        )
        events = sorted(found["items"], key=lambda e: (e.get("lastTimestamp") or "", e["type"]))
        return dict(events[-1]) if events else {}

    def _refused(self, words: str, wait: bool) -> None:
        if "exceeded quota" in words and wait:
            self._note(f"Waiting for the namespace's quota: {words}.")
        elif not self._was_refused:  # a quota counts the last set's pods for a moment more
            self._was_refused = True
        elif "exceeded quota" in words:
            advice = "Ask for less, or use --wait to wait for it."
            raise HostError(self.name, f"gets no pod: {words}", advice, "environment")
        elif not re.search("failed calling webhook|Operation cannot be fulfilled", words):
            advice = "Check the keys under `kubernetes`."
            raise HostError(self.name, f"gets no pod: {words}", advice, "environment")

    async def _in_queue(self) -> str:
        with debug.suppress(kubectl.Failed):
            selector = f"kueue.x-k8s.io/job-uid={self._uid}"
            found = await kubectl.get(self._config, "workloads.kueue.x-k8s.io", "-l", selector)
            for workload in found["items"]:
                for condition in workload.get("status", {}).get("conditions", ()):
                    if condition["status"] == "False" and condition.get("message"):
                        return str(condition["message"]).rstrip(".")
        return "Kueue has not admitted the Job yet"

"""The pod of a detached controller, which `status`, `logs` and `cancel` reach too.

It lasts while a controller or a command works in it. Whoever finds none makes one, and finds the
results on the volume.
"""

from __future__ import annotations

import asyncio
import dataclasses
import functools
import json
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from muster.agent.runtime import files
from muster.backends.base import Note
from muster.backends.kubernetes import SCRATCH, kubectl, manifests
from muster.backends.kubernetes.config import Kubernetes, merged
from muster.backends.kubernetes.pods import Pod
from muster.backends.kubernetes.podset import PodSet
from muster.backends.provider import ControllerTransport, NodeRequest
from muster.core.cluster import Cluster, Host
from muster.core.codec import digest
from muster.core.errors import HostError, InputError
from muster.fleet import bundle
from muster.fleet.node import Node
from muster.fleet.transport import NoHello, start_agent

_FOLDER = "muster.dev/controller"  # a label, whose value stands for the results folder
_LINGER = 10
_PATIENCE = 30.0
_ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"
_OWN_ADDRESS = 'echo "$KUBERNETES_SERVICE_HOST $KUBERNETES_SERVICE_PORT"'
_WITH_KUBECTL = ("sh", "-c", f'PATH=$PATH:{SCRATCH}/bin; exec "$@"', "sh")


class ControllerPod(ControllerTransport):
    def __init__(self, cluster: Cluster, note: Note) -> None:
        self._cluster, self._config, self._note = cluster, Kubernetes.of(cluster), note
        self._pod = ""

    async def open(self, host: Host) -> Node:
        try:
            try:
                return await self._enter(host, await self._find(host) or await self._make(host))
            except NoHello:  # it was just ending
                await asyncio.sleep(2)
                return await self._enter(host, await self._find(host) or await self._make(host))
        except NoHello as silence:
            failed = kubectl.explain(self._config, silence.said)
            raise failed.of(host.name, "has a controller's pod that cannot be reached") from None
        except kubectl.Failed as error:
            raise error.of(host.name, "has no pod for the controller") from None

    def command(self, argv: Sequence[str]) -> list[str]:
        return kubectl.exec_command(self._config, self._pod, [*_WITH_KUBECTL, *argv])

    async def equip(self, node: Node) -> None:
        """The controller gets kubectl, and logs in as its pod's account: the user's login stays."""
        if (await self._kubectl(node, "version", "--client")) != 0:
            await self._send_kubectl(node)
        config, server = await asyncio.to_thread(kubectl.settled, self._config)
        ip, _, port = (await node.run(["sh", "-c", _OWN_ADDRESS])).out.strip().partition(" ")
        inner = f"[{ip}]:{port}" if ":" in ip else f"{ip}:{port}"
        for address in (f"https://{inner}", server):  # a cluster need not route to its Services
            text = json.dumps(_kubeconfig(str(config.context), address))
            await node.call(files.write, path=f"{SCRATCH}/.kube/config", data=text.encode())
            if await self._kubectl(node, "get", "--raw", "/version") == 0:
                return
        advice = "Check its network policy, and that it has its service account's token."
        raise HostError(node.name, "has a controller's pod that reaches no API server", advice)

    async def _enter(self, host: Host, pod: str) -> Node:
        self._pod = pod
        return await start_agent(host, self.command(bundle.command(self._config.python)), _PATIENCE)

    async def _find(self, host: Host) -> str | None:
        await asyncio.to_thread(kubectl.settled, self._config)
        found = await kubectl.get(
            self._config, "pods", "-l", f"{_FOLDER}={digest(host.target)[:32]}"
        )
        return min((pod.name for pod in map(Pod, found["items"]) if pod.is_ready), default=None)

    async def _make(self, host: Host) -> str:
        config, _ = await asyncio.to_thread(kubectl.settled, self._config)
        if not (image := self._cluster.node_image):
            raise InputError(
                f"no controller works in {host.target}. To read that folder, Muster needs a "
                "cluster file with its volume, and with `image` under `kubernetes`."
            )
        await kubectl.require_rights(config)
        own = {"containers": [{"name": "main", "env": [{"name": "HOME", "value": SCRATCH}]}]}
        account = {"serviceAccountName": config.controller_account}
        config = dataclasses.replace(
            config,
            labels=config.labels | {_FOLDER: digest(host.target)[:32]},
            pod=merged(config.pod, own | (account if config.controller_account else {})),
        )
        name = manifests.new_name("controller")
        job = manifests.job(config, name, NodeRequest(image, 1, idle=True), _PATIENCE, _LINGER)
        pods = PodSet(config, name, _PATIENCE, functools.cache(self._note))
        try:
            await pods.create_job(job)
            (pod,) = await pods.gather(1, lambda pod: None, wait=False)
        except BaseException:
            await pods.remove()
            raise
        await pods.watch.close()
        return pod.name

    async def _kubectl(self, node: Node, *arguments: str) -> int | None:
        return (await node.run(["kubectl", *arguments], timeout=10)).status

    async def _send_kubectl(self, node: Node) -> None:
        """It stays on the volume for the next time."""
        own = Path(str(shutil.which("kubectl")))
        data = await asyncio.to_thread(own.read_bytes)
        kept = f"{self._cluster.storage}/.muster/kubectl-{len(data)}"
        if not await node.call(files.matching, os.path.dirname(kept), [os.path.basename(kept)]):
            self._note(f"Sending kubectl to {kept}, since the image has none.")
            await node.call(files.write, path=kept, data=data)
        script = 'mkdir -p "$1"; cp "$0" "$1/kubectl"; chmod +x "$1/kubectl"'
        await node.run(["sh", "-c", script, kept, f"{SCRATCH}/bin"])
        if await self._kubectl(node, "version", "--client") != 0:
            problem = "has no kubectl for the controller, and this machine's does not run there"
            advice = "Set `kubernetes.controller_image` to one with kubectl and Python 3.10."
            raise HostError(node.name, problem, advice, "environment")


def _kubeconfig(context: str, server: str) -> dict[str, object]:
    cluster = {"server": server, "certificate-authority": f"{_ACCOUNT}/ca.crt"}
    return {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": context,
        "clusters": [{"name": "own", "cluster": cluster}],
        "users": [{"name": "own", "user": {"tokenFile": f"{_ACCOUNT}/token"}}],
        "contexts": [{"name": context, "context": {"cluster": "own", "user": "own"}}],
    }

"""Kubernetes: the nodes are the pods of an Indexed Job, and `kubectl exec` reaches them."""

from __future__ import annotations

import dataclasses
import json
import shlex
from collections.abc import Sequence

from muster.backends.base import Allocation, Backend, Key, Note, Transport, with_excluded
from muster.backends.provider import NodeRequest
from muster.core.cluster import Cluster
from muster.core.container import Container

SCRATCH = "/muster"  # an empty directory in each pod


class KubernetesBackend(Backend):
    def key(self) -> Key:
        from muster.backends.kubernetes.keys import KEY

        return KEY

    def transport(self, cluster: Cluster, lease: float, note: Note) -> Transport:
        from muster.backends.kubernetes.config import Kubernetes
        from muster.backends.kubernetes.controller import ControllerPod
        from muster.backends.kubernetes.provider import PodProvider

        config = Kubernetes.of(cluster)
        if config.for_controller:
            return ControllerPod(cluster, note)
        return PodProvider(config, lease, note)

    def for_controller(self, cluster: Cluster, image: Container | None) -> Cluster:
        config = cluster.config or {}
        if own := config.get("controller_image"):
            image = Container(own, user=image.user if image else "")
        return dataclasses.replace(
            cluster, config=config | {"for_controller": True}, node_image=image
        )

    def allocation(self) -> Allocation:
        return Allocation(exclusive=True, on_demand=True, storage=SCRATCH)

    def accelerators(self, cluster: Cluster) -> int:
        from muster.backends.kubernetes.config import Kubernetes

        return Kubernetes.of(cluster).gpus_per_node

    def site(self, cluster: Cluster) -> str:
        from muster.backends.kubernetes.config import Kubernetes

        config = Kubernetes.of(cluster)
        return f"kubernetes {config.server or config.context or ''}".rstrip()

    def excluding(self, cluster: Cluster, names: Sequence[str]) -> Cluster:
        return with_excluded(cluster, names)

    def drain_command(self, cluster: Cluster, name: str, why: str) -> str:
        return _kubectl(cluster, "cordon", name)

    def resume_command(self, cluster: Cluster, name: str) -> str:
        return _kubectl(cluster, "uncordon", name)

    def objection(self, cluster: Cluster, image: Container) -> str | None:
        from muster.backends.kubernetes.config import Kubernetes

        return Kubernetes.of(cluster).objection(image, cluster.storage)

    def render(self, cluster: Cluster, request: NodeRequest, lease: float) -> str:
        from muster.backends.kubernetes import manifests
        from muster.backends.kubernetes.config import Kubernetes

        config, name = Kubernetes.of(cluster), manifests.new_name(request.name)
        objects = manifests.job(config, name, request, lease), manifests.service(config, name)
        return "\n".join(f"---\n{json.dumps(one, indent=2)}" for one in objects)


def _kubectl(cluster: Cluster, *words: str) -> str:
    context = (cluster.config or {}).get("context")
    return shlex.join(["kubectl", *words, *([f"--context={context}"] if context else [])])


BACKEND = KubernetesBackend()

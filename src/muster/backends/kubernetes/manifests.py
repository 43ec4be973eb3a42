"""The Job and the Service for a set of nodes. Pure, so --dry-run shows the real thing."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from typing import Any

from muster.agent.runtime.takeover import BREAKS_ARE_HIDDEN
from muster.agent.runtime.termination import TERM_REACHES_ALL
from muster.backends.kubernetes import SCRATCH
from muster.backends.kubernetes.config import Kubernetes, merged
from muster.backends.provider import NodeRequest
from muster.fleet import bundle

Object = dict[str, Any]

SET = "muster.dev/set"  # a label, whose value is the Job's name
QUEUE = "kueue.x-k8s.io/queue-name"
LINGER = 2  # seconds that a pod waits for the next agent
LEAST_WAIT = 20  # for the controller, however short the lease
_KEPT = 10  # seconds for which an ended Job stays, so that its pods can tell why
_VENDORS = {
    "amd.com/gpu": r"\bamd\.com|rocm|\bmi[23]\d\d",
    "habana.ai/gaudi": r"habana|gaudi",
    "gpu.intel.com/i915": r"gpu\.intel\.com|\bxpu\b",
}
_MAY_BE_NVIDIA = re.compile(r"nvidia|gpu|cuda")
_FABRIC = re.compile(r"rdma|efa|mlnx|mellanox|roce|infiniband|hostdev|sriov|(\b|_)ib(\b|_)")

# The container's first process. It ends when Muster's last one has, so a pod frees its GPUs
# whatever becomes of the controller. Kubernetes sends SIGTERM to it alone.
_KEEPER = """\
import contextlib, os, signal, time
def others():
    here = os.readlink("/proc/self/ns/mnt")
    for pid in set(filter(str.isdigit, os.listdir("/proc"))) - {str(os.getpid())}:
        with contextlib.suppress(OSError), open("/proc/" + pid + "/cmdline", "rb") as file:
            if os.readlink("/proc/" + pid + "/ns/mnt") == here:
                yield int(pid), file.read()
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
end, linger = time.monotonic() + %d, %d
while time.monotonic() < end:
    if signal.sigtimedwait([signal.SIGTERM], 0.5 if linger else 0.05):
        end = linger = 0
        for pid, _ in list(others()):
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGTERM)
    with contextlib.suppress(OSError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    if any(b"muster-agent" in line or b"/controller-" in line for _, line in others()):
        end = time.monotonic() + (linger or 0.04)
raise SystemExit(0 if linger else 143)
"""


def new_name(experiment: str) -> str:
    """With a pod's number it must fit a host's name."""
    words = re.findall("[a-z0-9]+", experiment.lower()[:28])
    return "-".join(["muster", *words, os.urandom(4).hex()])


def job(
    config: Kubernetes, name: str, request: NodeRequest, lease: float, linger: int = LINGER
) -> Object:
    queued = bool(config.queue)
    labels, pod = _labels(config, name), _pod(config, name, request, lease, linger)
    notes = {"annotations": config.annotations} if config.annotations else {}
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": _metadata(config, name, labels | ({QUEUE: config.queue} if queued else {}))
        | notes,
        "spec": {
            "completionMode": "Indexed",
            "completions": request.count,
            "parallelism": request.count,
            # A pod that ends is not replaced, and takes no other with it: retries are Muster's.
            "backoffLimitPerIndex": 0,
            "ttlSecondsAfterFinished": _KEPT,
            **({"suspend": True} if queued else {}),
            "template": {"metadata": {"labels": labels, **notes}, "spec": pod},
        },
    }


def service(config: Kubernetes, name: str, job_uid: str | None = None) -> Object:
    """It gives the pods their names, and goes with the Job."""
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": job_uid}
    return {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": _metadata(config, name, _labels(config, name))
        | ({"ownerReferences": [owner]} if job_uid else {}),
        "spec": {"clusterIP": "None", "selector": {SET: name}, "publishNotReadyAddresses": True},
    }


def _labels(config: Kubernetes, name: str) -> Object:
    return config.labels | {"app.kubernetes.io/managed-by": "muster", SET: name}


def _metadata(config: Kubernetes, name: str, labels: Object) -> Object:
    namespace = {"namespace": config.namespace} if config.namespace else {}
    return {"name": name, **namespace, "labels": labels}


def _pod(config: Kubernetes, name: str, request: NodeRequest, lease: float, linger: int) -> Object:
    resources = _resources(config, request.image.image)
    volumes, mounts = _volumes(config)
    keeper = _KEEPER % (max(lease, LEAST_WAIT), linger)
    main: Object = {
        "name": "main",
        "command": bundle.command(config.python, program=keeper),
        "env": [{"name": name, "value": "1"} for name in (TERM_REACHES_ALL, BREAKS_ARE_HIDDEN)],
        "resources": {"requests": resources, "limits": resources},
        "volumeMounts": mounts,
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    security: Object = {}
    if request.image.user:
        numbers = map(int, request.image.user.split(":"))
        security |= zip(("runAsUser", "runAsGroup"), numbers, strict=False)
    if any(map(_FABRIC.search, config.resources)):  # an adapter works on memory that is locked
        security["capabilities"] = {"add": ["IPC_LOCK"]}
    if security:
        main["securityContext"] = security
    apart = {"labelSelector": {"matchLabels": {SET: name}}, "topologyKey": "kubernetes.io/hostname"}
    pod: Object = {
        "restartPolicy": "Never",
        "subdomain": name,
        "enableServiceLinks": False,
        "containers": [main],
        "volumes": volumes,
        "nodeSelector": config.node_selector,
        "tolerations": [
            {"key": resource, "operator": "Exists", "effect": "NoSchedule"}
            for resource in resources
            if "/" in resource
        ],
        "affinity": {
            "podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [apart]}
        },
    }
    pod = merged(pod, config.pod)
    main = next(container for container in pod["containers"] if container["name"] == "main")
    main["image"] = request.image.image
    if request.idle:
        main["resources"] = {kind: _idle(asked) for kind, asked in main["resources"].items()}
    # The pod's own variable would win over that of a device plugin, whatever its resource's name.
    asked = set(main["resources"].get("limits", ())) - _VENDORS.keys()
    if config.gpu_resource not in asked and not any(map(_MAY_BE_NVIDIA.search, asked)):
        # CUDA images say "all", which gives a pod that asks for no GPU those of its neighbours.
        hidden = [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}]
        main["env"] = main["env"] if pod.get("resourceClaims") else merged(hidden, main["env"])
    return _away_from(pod, [*config.exclude, *request.avoid])


def _resources(config: Kubernetes, image: str) -> dict[str, str]:
    """A namespace's user cannot ask the nodes what GPUs they have, but an image is for one kind."""
    hints = f"{config.node_selector} {image}".lower()
    guess = next((r for r, hint in _VENDORS.items() if re.search(hint, hints)), "nvidia.com/gpu")
    asked = {
        "cpu": config.cpus_per_node,
        "memory": config.memory,
        config.gpu_resource or guess: config.gpus_per_node,
    }
    return {name: str(amount) for name, amount in asked.items() if amount} | config.resources


def _idle(asked: Any) -> Any:
    """A namespace with a quota refuses a pod that does not name what the quota counts."""
    small = {"cpu": "1", "memory": "2Gi"}
    return {name: small[name] for name in asked if name in small} if type(asked) is dict else []


def _volumes(config: Kubernetes) -> tuple[list[Object], list[Object]]:
    sources: dict[str, Object] = {
        "shm": {"emptyDir": {"medium": "Memory"}},
        "muster": {"emptyDir": {}},
    }
    mounts: dict[str, Object] = {"/dev/shm": {"name": "shm"}, SCRATCH: {"name": "muster"}}
    for place, volume in config.volumes.items():
        source: Object = {"hostPath": {"path": volume.host_path}}
        if volume.claim:
            source = {"persistentVolumeClaim": {"claimName": volume.claim}}
        # A claim that a pod lists twice is never mounted.
        name = next((n for n in sources if sources[n] == source), f"volume-{len(sources) - 1}")
        sources[name] = source
        details = {"subPath": volume.sub_path, "readOnly": volume.read_only}
        mounts[place] = {"name": name} | {key: value for key, value in details.items() if value}
    return (
        [{"name": name, **source} for name, source in sources.items()],
        [{"mountPath": place, **mount} for place, mount in mounts.items()],
    )


def _away_from(pod: Object, nodes: Sequence[str]) -> Object:
    """A node may match any one of the terms, so each of the user's own must exclude them."""
    if not nodes:
        return pod
    fields = [{"key": "metadata.name", "operator": "NotIn", "values": [node]} for node in nodes]
    rule = "requiredDuringSchedulingIgnoredDuringExecution"
    affinity = pod.get("affinity", {})
    own = affinity.get("nodeAffinity", {})
    terms = own.get(rule, {}).get("nodeSelectorTerms") or [{}]
    terms = [term | {"matchFields": [*term.get("matchFields", ()), *fields]} for term in terms]
    own = own | {rule: {"nodeSelectorTerms": terms}}
    return pod | {"affinity": affinity | {"nodeAffinity": own}}

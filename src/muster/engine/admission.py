"""Whether a node may serve a run: it is healthy, and its accelerators are free and now ours."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable, Sequence

from muster.agent.job import claims as agent_claims
from muster.core.cluster import Cluster
from muster.core.errors import HostError
from muster.core.hostlist import by_value, fold
from muster.core.manifest import Run
from muster.core.text import count
from muster.fleet.fleet import fan_out
from muster.fleet.node import Node
from muster.health import quick
from muster.health.gpu_rules import describe_claims, occupation, taken
from muster.health.history import History
from muster.health.probe import HostProbe
from muster.health.verdicts import folded
from muster.network.plan import NetworkPlanner
from muster.network.rendezvous import CannotConnect, same_machine

_LONGEST_PAUSE = 15.0
_SETTLING_LOOKS = 5


class Busy(HostError):
    """Nothing is wrong with the host, but another job has its accelerators."""

    def __init__(self, host: str, use: str, advice: str) -> None:
        super().__init__(host, f"is busy: {use}", advice, "environment")


class Unhealthy(HostError):
    """The host fails a check."""


async def find_cut_off(
    nodes: Sequence[Node], run: Run, network: NetworkPlanner, cut_off: dict[str, HostError]
) -> bool:
    """Whether one of `nodes` keeps them from meeting. It is then added to `cut_off`."""
    try:
        await network.meet(nodes, required=run.must_meet)
    except HostError as error:
        first = nodes[0].name
        before = [e for e in cut_off.values() if isinstance(e, CannotConnect) and e.to == first]
        if isinstance(error, CannotConnect) and before:
            # Between two hosts nobody can tell whose fault it is. With a third, it is plain.
            del cut_off[before[0].host]
            problem = f"takes no connection from {before[0].host} or {error.host}"
            cut_off[first] = HostError(first, problem, error.advice, "network")
        else:
            cut_off[error.host] = error
        return True
    return False


class Admission:
    def __init__(
        self,
        cluster: Cluster,
        note: Callable[[str], None],
        name: str = "",
        wait: bool = False,
        in_use: Callable[[str], Sequence[str]] = lambda host: (),
    ) -> None:
        """`name` is the experiment's, which others see on its claims. `in_use` gives the devices of
        a host that its other runs have, whose claims must stay."""
        self._cluster = cluster
        self._note = note
        self._label = f"{name}, from {os.uname().nodename.partition('.')[0]} pid {os.getpid()}"
        self._wait = wait
        self._held: set[Node] = set()
        self._namesakes: dict[str, set[Node]] = {}  # all that were ever held, by host name
        self._warnings: dict[Node, list[str]] = {}
        self._entered: set[Node] = set()
        self._in_use = in_use
        self._tries = 0
        self.domains: dict[str, str] = {}  # each admitted host's NVLink domain; empty for none
        # False if no node shows any. A batch job may have devices that the probe does not know.
        self.sees_accelerators = True

    async def admit(self, node: Node, run: Run) -> None:
        """Claims the node's accelerators until `release`. Raises HostError, which says why not."""
        probe = HostProbe(node, self._cluster, run)
        await probe.look_around()
        if probe.workdir and probe.look.workdir and not probe.look.workdir.usable:
            problem = f"has no working folder {run.workdir} that this user can enter"
            advice = "Put the code there, or set `workdir` to a folder that the nodes have."
            raise HostError(node.name, problem, advice, "environment")
        ours = node in self._held
        try:
            await self._claim(node, claimed := probe.devices)
            await quick.gather(probe)
            if probe.devices != claimed:  # only the vendor's tool knew of them
                await self._claim(node, probe.devices)
            self.domains[node.name] = probe.domain
            await self._require_health(probe)
            await self._require_idle(probe, _SETTLING_LOOKS if ours else 0)
        except HostError:
            await self.release([node])
            raise

    async def release(self, nodes: Sequence[Node]) -> None:
        """Give up the claims on these nodes that no run needs. Raises nothing."""
        held, idle = self._held.intersection(nodes), {n for n in nodes if not self._in_use(n.name)}
        entered = self._entered & idle
        self._held -= idle
        self._entered -= idle
        await fan_out(self._take(node, ()) for node in held)
        await fan_out(node.call(agent_claims.leave) for node in entered)

    async def is_alone(self, node: Node) -> bool:
        """Whether no other experiment uses it. From now on they see this one. Raises HostError."""
        if node.allocation.exclusive or node.allocation.one_machine:
            return True
        self._entered.add(node)
        return await node.call(agent_claims.enter)

    async def _take(self, node: Node, devices: Sequence[str]) -> dict[str, str]:
        keep = self._in_use(node.name)
        return await node.call(agent_claims.take, devices=devices, label=self._label, keep=keep)

    async def wait(self, run: Run, found: int, errors: Sequence[HostError]) -> bool:
        """After a try that found too few nodes: pause, and say whether to try again."""
        passing = [e for e in errors if isinstance(e, Busy | Unhealthy) or e.cause == "host-lost"]
        busy = sum(isinstance(error, Busy) for error in errors)
        # Two experiments that start together may each have taken a part of the hosts, and have
        # now both let go. Pauses of random length let one of them win.
        collided = found > 0 and found + busy >= run.all_nodes and self._tries < 2
        if not collided and not (self._wait and found + len(passing) >= run.all_nodes):
            self._tries = 0
            return False
        if self._wait:
            self._note(f"Waiting for {count(run.all_nodes, 'host')}; {found} can be had now.")
            for error in passing:
                self._note(f"Waiting for {error.host}, which {error.problem}.")
        self._tries += 1
        pause = min(_LONGEST_PAUSE, 0.5 * 1.5 ** min(self._tries, 20))
        await asyncio.sleep(pause * (0.25 + 0.75 * os.urandom(1)[0] / 255))
        return True

    async def _claim(self, node: Node, devices: Sequence[str]) -> None:
        if node.allocation.exclusive:
            return
        # Several nodes of one machine, as with `local: 2`, have one claim between them.
        if devices and self._is_claimed_as_another(node):
            return
        if devices or node in self._held:
            self._held.add(node)
            self._namesakes.setdefault(node.facts.hostname, set()).add(node)
            if claims := await self._take(node, devices):
                advice = "" if self._wait else "Use --wait to wait for it."
                raise Busy(node.name, describe_claims(claims), advice)

    def _is_claimed_as_another(self, node: Node) -> bool:
        others = (self._namesakes.get(node.facts.hostname, set()) & self._held) - {node}
        return any(same_machine(other.facts, node.facts) for other in others)

    async def _require_health(self, probe: HostProbe) -> None:
        node, run = probe.node, probe.run
        findings = await quick.judge(probe)
        for finding in findings:
            if cause := quick.rules_out(finding):
                problem = f"fails the check {finding.check}: {finding.message}"
                History(self._cluster, self._note).remember_findings("run", findings)
                raise Unhealthy(node.name, problem, finding.fix, cause)
        have = node.facts.accelerators
        if probe.inventory and all(device.isdigit() for device in probe.look.devices):
            # The device file of a GPU that has fallen off the bus stays.
            have = min(have, len(probe.inventory.gpus))
        if self.sees_accelerators and run.per_accelerator and run.ranks_per_node > max(have, 1):
            problem = f"has {count(have, 'accelerator')} where others have {run.ranks_per_node}"
            raise HostError(node.name, problem, "Check it, or set `ranks_per_node`.", "environment")
        self._warnings[node] = [
            f"{finding.message}. {finding.fix}"
            for finding in findings
            # Short space, and a tool with nothing to look at, are left to `muster check`.
            if finding.status == "fail"
            or not (finding.check in ("disk", "shm") or (probe.trouble and not probe.vendor))
        ]

    async def _require_idle(self, probe: HostProbe, looks: int) -> None:
        """A device gives back the memory of our own last run only a moment after it has ended."""
        while self._cluster.checks.enabled("gpu-busy") and (use := taken(probe)):
            if not looks:
                advice = "Use --wait to wait for it, or `checks: {disable: gpu-busy}` to share it."
                raise Busy(probe.node.name, use, "" if self._wait else advice)
            looks -= 1
            await asyncio.sleep(1)
            await probe.ask_tool()
        if self._cluster.checks.enabled("gpu-busy") and (use := occupation(probe)):
            self._warnings[probe.node].append(f"{use}. The job may run short of GPU memory.")

    def chosen(self, nodes: Sequence[Node], run: Run) -> None:
        self._tries = 0
        hosts = by_value((n.name, text) for n in nodes for text in self._warnings.get(n, ()))
        for warning, names in hosts.items():
            self._note(f"Warning: {fold(names)}: {warning}")
        drivers = {node.name: node.facts.driver for node in nodes if node.facts.driver}
        if len({*drivers.values()}) > 1 and self._cluster.checks.enabled("odd-one-out"):
            self._note(f"Warning: hosts differ in the driver: {folded(drivers)}.")
        if len(domains := {self.domains.get(node.name) for node in nodes} - {None, ""}) > 1:
            self._note(f"The run spans {len(domains)} NVLink domains, with the network between.")
        slots = {node.host.slots for node in nodes} - {None, run.ranks_per_node}
        if slots and run.per_accelerator:
            self._note(
                f"Each node runs {count(run.ranks_per_node, 'rank')}, whatever the hostfile's "
                "slots say: the default is one per accelerator, else 1. Set `ranks_per_node`."
            )

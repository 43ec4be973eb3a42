"""Taking every host through the steps."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence

from muster.backends.ssh.transport import SshTransport
from muster.core.cluster import Cluster, Host
from muster.core.errors import HostError
from muster.core.prepare import Prepare
from muster.fleet.fleet import Fleet, fan_out
from muster.fleet.node import Node
from muster.fleet.tasks import TaskGroup, ready_batches
from muster.hosts.passwords import Ask, Password
from muster.hosts.root import Root
from muster.hosts.setup import kernel, limits, packages
from muster.hosts.setup.changes import StepPlan, converge
from muster.hosts.setup.contact import Contact
from muster.hosts.setup.content import Content
from muster.hosts.setup.outcome import StepOutcome
from muster.hosts.setup.trust import Trust
from muster.transfer.relay.payload import TransferContext

_LEASE = 60.0
_LIMITS = {"memlock": "memlock", "open_files": "nofile"}  # as limits.conf calls them


class Setup:
    def __init__(
        self,
        cluster: Cluster,
        prepare: Prepare,
        steps: Sequence[str],
        dry_run: bool,
        ask: Ask,
        context: TransferContext,
    ) -> None:
        # By step, host and part of the step.
        self._parts: dict[str, dict[str, dict[str, StepOutcome]]] = {step: {} for step in steps}
        self._cluster = cluster
        self._prepare = prepare
        self._dry_run = dry_run
        self._content = Content(prepare.sync, prepare.images, context, dry_run, self._report)
        self._note = note = context.note
        self._login = Password(ask)
        self._login.hint = Password(ask, hint=self._login)  # a straggler may log in after a sudo
        self._root = Root(self._login.hint)
        self._ssh = SshTransport(cluster.ssh, _LEASE, note)
        self._by_ssh = dict.fromkeys(cluster.hosts if cluster.backend == "ssh" else ())

    @property
    def outcomes(self) -> dict[str, dict[str, StepOutcome]]:
        """By step, and then by host."""
        return {
            step: {
                host: functools.reduce(StepOutcome.then, one.values()) for host, one in by.items()
            }
            for step, by in self._parts.items()
        }

    @property
    def exit_status(self) -> int:
        outcomes = [each for by_host in self.outcomes.values() for each in by_host.values()]
        undone = not self._dry_run and any(each.needs_root for each in outcomes)
        return 1 if undone or any(each.status == "failed" for each in outcomes) else 0

    async def run(self) -> None:
        async with contextlib.AsyncExitStack() as stack:
            if self._dry_run and self._by_ssh:
                await self._record_keys_in(stack.enter_context(tempfile.TemporaryDirectory()))
            # A shared connection keeps the groups and limits of the time when it was made.
            stack.push_async_callback(lambda: fan_out(map(self._ssh.retire, self._by_ssh)))
            fleet = await stack.enter_async_context(Fleet(self._cluster, _LEASE, self._note))
            trust = Trust(self._ssh, self._cluster.network.interface, self._dry_run)
            tasks = await stack.enter_async_context(TaskGroup())
            async for hosts in self._contact():
                tasks.start(self._serve(fleet, hosts, trust, tasks))

    async def _serve(
        self, fleet: Fleet, hosts: Sequence[Host], trust: Trust, tasks: TaskGroup
    ) -> None:
        """What takes hosts together begins without the stragglers, which join later."""

        async def join(nodes: Sequence[Node]) -> None:
            async for outcomes in trust.extend(nodes):
                self._report("ssh", outcomes, "trust")

        async for batch in ready_batches(self._on_host(fleet, host) for host in hosts):
            if not (nodes := [node for node in batch if isinstance(node, Node)]):
                continue
            if "ssh" in self._parts and self._prepare.trust:
                tasks.start(join([node for node in nodes if node.host in self._by_ssh]))
            for folder in self._prepare.sync if "sync" in self._parts else ():
                tasks.start(self._content.bring_folder(nodes, folder))
            if "images" in self._parts:
                tasks.start(self._content.bring_images(nodes))

    async def _record_keys_in(self, folder: str) -> None:
        """Keep a dry run from adding to known_hosts. ssh writes only to the first file named."""
        routes = await fan_out(map(self._ssh.route, self._by_ssh))
        named = (r.settings["userknownhostsfile"] for r in routes if not isinstance(r, HostError))
        files = " ".join([f"{folder}/known_hosts", *dict.fromkeys(named)])
        options = (f"UserKnownHostsFile={files}", "UpdateHostKeys=no", *self._cluster.ssh.options)
        ssh = dataclasses.replace(self._cluster.ssh, options=options)
        self._cluster = dataclasses.replace(self._cluster, ssh=ssh)
        self._ssh = SshTransport(ssh, _LEASE, self._note)

    async def _contact(self) -> AsyncIterator[Sequence[Host]]:
        """The hosts that can now be logged in to, in batches."""
        if "ssh" not in self._parts:
            yield self._cluster.hosts
            return
        others = [host for host in self._cluster.hosts if host not in self._by_ssh]
        self._report(
            "ssh", {h.name: StepOutcome("skipped", "is not reached by SSH.") for h in others}
        )
        contact = Contact(self._ssh, self._login, self._dry_run, self._note)
        async for outcomes in contact.make(list(self._by_ssh)):
            self._report("ssh", outcomes)
            usable = []
            for host in (host for host in self._cluster.hosts if host.name in outcomes):
                if outcomes[host.name].status == "failed":
                    self._skip_the_rest(host, "was not reached.")
                elif host.name in contact.locked:
                    self._skip_the_rest(host, "cannot be read until it has your key.")
                else:
                    usable.append(host)
            yield [*others, *usable]
            others = []
        yield others

    async def _on_host(self, fleet: Fleet, host: Host) -> Node | None:
        try:
            node = await fleet.connect(host)
        except HostError as error:
            self._report(next(iter(self._parts)), {host.name: StepOutcome.failure(error)}, "agent")
            self._skip_the_rest(host, "was not reached.")
            return None
        for step, plan in self._plans(node).items():
            if step in self._parts:
                outcome = await converge(node, self._root, plan, self._dry_run)
                written = outcome.status == "unchanged" or (outcome.changes and not self._dry_run)
                if step in _LIMITS and written and host in self._by_ssh:
                    value = str(getattr(self._prepare, step))
                    outcome = await limits.confirm(
                        self._ssh, node, self._root, _LIMITS[step], value, outcome
                    )
                self._report(step, {host.name: outcome})
        return node

    def _plans(self, node: Node) -> dict[str, Callable[[], Awaitable[StepPlan]]]:
        wanted, root = self._prepare, self._root
        to_come = wanted.sysctl if self._dry_run and "sysctl" in self._parts else {}
        limit = functools.partial(limits.plan_limit, node, sysctl=to_come)
        return {
            "hugepages": lambda: kernel.plan_hugepages(node, root, wanted.hugepages),
            "governor": lambda: kernel.plan_governor(node, wanted.governor),
            "sysctl": lambda: kernel.plan_sysctl(node, root, wanted.sysctl),
            "memlock": lambda: limit("memlock", wanted.memlock),
            "open_files": lambda: limit("nofile", str(wanted.open_files)),
            "compose": lambda: packages.plan_compose(node),
        }

    def _report(self, step: str, outcomes: Mapping[str, StepOutcome], part: str = "") -> None:
        for host, outcome in outcomes.items():
            self._parts[step].setdefault(host, {})[part] = outcome

    def _skip_the_rest(self, host: Host, why: str) -> None:
        for by_host in self._parts.values():
            by_host.setdefault(host.name, {"": StepOutcome("skipped", why)})

"""Taking every host through the steps."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import functools
import tempfile
from collections.abc import Awaitable, Callable, Mapping, Sequence

from muster.core.cluster import Cluster, Host
from muster.core.errors import HostError
from muster.core.prepare import Prepare
from muster.fleet.fleet import Fleet, fan_out
from muster.fleet.node import Node
from muster.fleet.ssh import SshTransport
from muster.provision.passwords import Ask, Password
from muster.provision.relay.cargo import Setting
from muster.provision.root import Root
from muster.provision.setup import kernel, limits, packages
from muster.provision.setup.changes import Plan, converge
from muster.provision.setup.contact import Contact
from muster.provision.setup.content import bring_folder, bring_image
from muster.provision.setup.outcome import Outcome
from muster.provision.setup.trust import Trust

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
        setting: Setting,
    ) -> None:
        self.outcomes: dict[str, dict[str, Outcome]] = {step: {} for step in steps}  # then by host
        self._cluster = cluster
        self._prepare = prepare
        self._dry_run = dry_run
        self._setting = setting
        self._note = note = setting.note
        self._login = Password(ask)
        self._root = Root(Password(ask, hint=self._login))
        self._ssh = SshTransport(cluster.ssh, _LEASE, note)
        self._by_ssh = [] if cluster.allocation else [h for h in cluster.hosts if not h.local]

    async def run(self) -> None:
        async with contextlib.AsyncExitStack() as stack:
            if self._dry_run and self._by_ssh:
                await self._record_keys_in(stack.enter_context(tempfile.TemporaryDirectory()))
            # A shared connection keeps the groups and limits of the time when it was made.
            stack.push_async_callback(lambda: fan_out(map(self._ssh.retire, self._by_ssh)))
            fleet = await stack.enter_async_context(Fleet(self._cluster, _LEASE, self._note))
            hosts = await self._contact() if "ssh" in self.outcomes else self._cluster.hosts
            results = await asyncio.gather(*(self._on_host(fleet, host) for host in hosts))
            nodes = [node for node in results if node]
            if "ssh" in self.outcomes and self._prepare.trust:
                trust = Trust(self._ssh, self._cluster.network.interface, self._dry_run)
                by_ssh = set(self._by_ssh)
                peers = [node for node in nodes if node.host in by_ssh]
                self._add_all("ssh", await trust.establish(peers))
            if nodes:
                await self._bring_content(nodes)

    async def _record_keys_in(self, folder: str) -> None:
        """Keep a dry run from adding to known_hosts. ssh writes only to the first file named."""
        routes = await fan_out(map(self._ssh.route, self._by_ssh))
        named = (r.settings["userknownhostsfile"] for r in routes if not isinstance(r, HostError))
        files = " ".join([f"{folder}/known_hosts", *dict.fromkeys(named)])
        options = (f"UserKnownHostsFile={files}", "UpdateHostKeys=no", *self._cluster.ssh.options)
        ssh = dataclasses.replace(self._cluster.ssh, options=options)
        self._cluster = dataclasses.replace(self._cluster, ssh=ssh)
        self._ssh = SshTransport(ssh, _LEASE, self._note)

    async def _contact(self) -> list[Host]:
        """The hosts that can now be logged in to."""
        contact = Contact(self._ssh, self._login, self._dry_run, self._note)
        outcomes, usable = await contact.make(self._by_ssh), []
        for host in self._cluster.hosts:
            outcome = outcomes.get(host.name, Outcome("skipped", "is not reached by SSH."))
            self._add("ssh", host.name, outcome)
            if outcome.status == "failed":
                self._skip_the_rest(host, "was not reached.")
            elif host.name in contact.locked:
                self._skip_the_rest(host, "cannot be read until it has your key.")
            else:
                usable.append(host)
        return usable

    async def _on_host(self, fleet: Fleet, host: Host) -> Node | None:
        try:
            node = await fleet.connect(host)
        except HostError as error:
            self._add(next(iter(self.outcomes)), host.name, Outcome.failure(error))
            self._skip_the_rest(host, "was not reached.")
            return None
        for step, plan in self._plans(node).items():
            if step in self.outcomes:
                outcome = await converge(node, self._root, plan, self._dry_run)
                written = outcome.status == "unchanged" or (outcome.changes and not self._dry_run)
                if step in _LIMITS and written and host in self._by_ssh:
                    value = str(getattr(self._prepare, step))
                    outcome = await limits.confirm(
                        self._ssh, node, self._root, _LIMITS[step], value, outcome
                    )
                self._add(step, host.name, outcome)
        return node

    def _plans(self, node: Node) -> dict[str, Callable[[], Awaitable[Plan]]]:
        wanted, root = self._prepare, self._root
        to_come = wanted.sysctl if self._dry_run and "sysctl" in self.outcomes else {}
        limit = functools.partial(limits.plan_limit, node, sysctl=to_come)
        return {
            "hugepages": lambda: kernel.plan_hugepages(node, root, wanted.hugepages),
            "governor": lambda: kernel.plan_governor(node, wanted.governor),
            "sysctl": lambda: kernel.plan_sysctl(node, root, wanted.sysctl),
            "memlock": lambda: limit("memlock", wanted.memlock),
            "open_files": lambda: limit("nofile", str(wanted.open_files)),
            "compose": lambda: packages.plan_compose(node),
        }

    async def _bring_content(self, nodes: list[Node]) -> None:
        for folder in self._prepare.sync if "sync" in self.outcomes else ():
            self._add_all("sync", await bring_folder(nodes, folder, self._setting, self._dry_run))
        for tag in self._prepare.images if "images" in self.outcomes else ():
            self._add_all("images", await bring_image(nodes, tag, self._setting, self._dry_run))

    def _add_all(self, step: str, outcomes: Mapping[str, Outcome]) -> None:
        for host, outcome in outcomes.items():
            self._add(step, host, outcome)

    def _add(self, step: str, host: str, outcome: Outcome) -> None:
        before = self.outcomes[step].get(host)
        self.outcomes[step][host] = before.then(outcome) if before else outcome

    def _skip_the_rest(self, host: Host, why: str) -> None:
        for by_host in self.outcomes.values():
            by_host.setdefault(host.name, Outcome("skipped", why))

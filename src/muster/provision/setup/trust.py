"""Letting the hosts log in to each other, with a key that serves for nothing else."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Sequence
from typing import Any

from muster.agent.commands import NOT_FOUND
from muster.core.errors import HostError
from muster.fleet.fleet import fan_out
from muster.fleet.node import Node
from muster.fleet.ssh import SshTransport
from muster.provision.root import last_words
from muster.provision.setup import trust_files
from muster.provision.setup.keys import recorded_keys
from muster.provision.setup.outcome import Outcome
from muster.provision.setup.trust_files import KEY, PUBLIC_KEY, Peer

_PATIENCE = 60
_TRIAL = ("ssh", "-oBatchMode=yes", "-oConnectTimeout=10", "-oControlPath=none", "-n", "--")


class Trust:
    def __init__(self, ssh: SshTransport, interface: str | None, dry_run: bool) -> None:
        self._ssh = ssh
        self._interface = interface
        self._dry_run = dry_run
        self._outcomes: dict[str, Outcome] = {}
        self._peers: dict[str, Peer] = {}
        self._files: dict[str, dict[str, str]] = {}

    async def establish(self, nodes: Sequence[Node]) -> dict[str, Outcome]:
        nodes = self._survivors(nodes, await fan_out(map(self._look, nodes)))
        if len(nodes) < 2:
            return self._outcomes
        peers = [self._peers[node.name] for node in nodes]
        lists = trust_files.entries(peers, await _resolvable(nodes, peers))
        holders = [files for files in self._files.values() if trust_files.has_key(files)]
        pairs = sorted({(files[KEY], files[PUBLIC_KEY]) for files in holders}) or [_new_pair()]
        public_keys = [public for _, public in pairs]

        async def write(node: Node) -> None:
            edits = trust_files.edits(self._files[node.name], lists, pairs[0], public_keys)
            if paths := [path for path in (*edits.replace, *edits.append) if path != PUBLIC_KEY]:
                if not self._dry_run:
                    await _call(node, "account.update", replace=edits.replace, append=edits.append)
                self._outcomes[node.name] = Outcome.of(f"trust between hosts: {', '.join(paths)}")

        # One goes first, so that hosts with a home folder in common find the work done.
        written = await fan_out(map(write, nodes[:1])) + await fan_out(map(write, nodes[1:]))
        nodes = self._survivors(nodes, written)
        if not self._dry_run and len(nodes) > 1:
            trials = map(self._try, nodes, [*nodes[1:], nodes[0]])
            self._survivors(nodes, await fan_out(trials))
        return self._outcomes

    def _survivors(self, nodes: Sequence[Node], results: Sequence[HostError | None]) -> list[Node]:
        for node, error in zip(nodes, results, strict=True):
            if error:
                so_far = self._outcomes.get(node.name, Outcome.of())
                self._outcomes[node.name] = so_far.then(Outcome.failure(error))
        return [node for node, error in zip(nodes, results, strict=True) if not error]

    async def _look(self, node: Node) -> None:
        account = await _call(node, "account.look", paths=trust_files.ALL)
        keys = await recorded_keys(await self._ssh.route(node.host))
        if not keys:  # it is known by a certificate, or this user records no keys
            files = await _call(node, "settings.read", patterns=["/etc/ssh/*_key.pub"])
            keys = [" ".join(text.split()[:2]) for text in files.values() if text]
        if not keys:
            advice = "Let ssh record it in a known_hosts file on this machine."
            raise HostError(node.name, "has no host key that the others could be told", advice)
        host, facts = node.host, node.facts
        address = host.address or facts.ssh_address or host.target
        fabric = [at.address for at in facts.addresses if at.interface == self._interface]
        names = (host.target, facts.hostname, address, facts.ssh_address, *fabric)
        self._files[node.name] = account["files"]
        self._peers[node.name] = Peer(
            re.sub(r"[^\w.-]", "-", node.name).lstrip("-"),
            tuple(name for name in dict.fromkeys(names) if re.fullmatch(r"\w[\w.:+-]*", name)),
            address,
            account["port"],
            account["user"],
            tuple(keys),
        )

    async def _try(self, node: Node, other: Node) -> None:
        ran = await node.run([*_TRIAL, self._peers[other.name].alias, "exit 0"], _PATIENCE)
        if ran.status != 0:
            problem = f"cannot log in to {other.name}: {last_words(ran)}"
            advice = "If the hosts need not log in to each other, set `prepare: {trust: false}`."
            raise HostError(node.name, "has no ssh" if ran.status == NOT_FOUND else problem, advice)


async def _call(node: Node, function: str, **arguments: Any) -> Any:
    """With a deadline, since the home folder may be on a dead mount."""
    try:
        return await asyncio.wait_for(node.call(function, **arguments), _PATIENCE)
    except asyncio.TimeoutError:
        raise HostError(node.name, "did not answer in time", "Check its home folder.") from None


async def _resolvable(nodes: Sequence[Node], peers: Sequence[Peer]) -> set[str]:
    """Two hosts are asked, because each knows its own name."""
    names = [name for peer in peers for name in dict.fromkeys((peer.alias, *peer.names))]
    answers = await fan_out(_call(node, "account.resolvable", names=names) for node in nodes[:2])
    return set.intersection(*(set() if isinstance(a, HostError) else set(a) for a in answers))


def _new_pair() -> tuple[str, str]:
    """Made in memory, and never stored on this machine."""
    from cryptography.hazmat.primitives import serialization as formats
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

    key, pem, openssh = Ed25519PrivateKey.generate(), formats.Encoding.PEM, formats.Encoding.OpenSSH
    private = key.private_bytes(pem, formats.PrivateFormat.OpenSSH, formats.NoEncryption())
    public = key.public_key().public_bytes(openssh, formats.PublicFormat.OpenSSH)
    return private.decode(), f"{public.decode()} muster-cluster\n"

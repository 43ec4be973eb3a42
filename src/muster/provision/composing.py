"""One Compose command on a whole fleet: copy the project, run it, and see what came of it."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from muster.core.cluster import Host
from muster.core.environment import Environment
from muster.core.errors import HostError
from muster.fleet.fleet import Fleet, fan_out
from muster.network.rendezvous import candidates
from muster.provision.compose import Composer, Project, Service, find_composer
from muster.provision.relay.cargo import Setting
from muster.provision.sync.copy import Options, copy_listing


@dataclass(frozen=True)
class Order:
    action: str
    more: tuple[str, ...]  # services, and Compose's own flags
    project: Project
    dest: str | None
    everything: bool
    force: bool
    layer: Environment
    secrets: Mapping[str, str]


async def compose(
    fleet: Fleet, order: Order, setting: Setting
) -> dict[str, list[Service] | HostError]:
    """Each host's containers afterwards."""

    async def reach(host: Host) -> Composer:
        return await find_composer(
            await fleet.connect(host), order.project, order.dest, order.layer
        )

    hosts = fleet.cluster.hosts
    found = await fan_out(map(reach, hosts))
    outcomes: dict[str, list[Service] | HostError] = {
        error.host: error for error in found if isinstance(error, HostError)
    }
    composers = [composer for composer in found if isinstance(composer, Composer)]
    outcomes.update(await _send_project(composers, order, setting))
    composers = [composer for composer in composers if composer.engine.name not in outcomes]
    ranks = {host.name: rank for rank, host in enumerate(hosts)}
    common = {"NNODES": str(len(hosts)), "MASTER_ADDR": _first_address(fleet, composers)}

    async def act(composer: Composer) -> list[Service]:
        name = composer.engine.name
        variables = common | {"MUSTER_HOST": name, "NODE_RANK": str(ranks[name])}

        def on_line(line: str) -> None:
            if composer is composers[0]:  # the others say much the same
                setting.note(f"  {name}| {line}")

        said = ""
        if order.action != "ps":
            words = [order.action, *["-d"] * (order.action == "up"), *order.more]
            said = await composer.run(words, variables, order.secrets, on_line)
        return _judged(name, order, await composer.services(), said)

    results = await fan_out(map(act, composers))
    return outcomes | dict(zip((c.engine.name for c in composers), results, strict=True))


async def _send_project(
    composers: Sequence[Composer], order: Order, setting: Setting
) -> dict[str, HostError]:
    """`down` keeps the file that the containers came from, so that it knows all of them."""
    if order.action == "down":
        looks = (c.engine.node.call("files.can_enter", path=c.folder) for c in composers)
        there = await fan_out(looks)
        composers = [c for c, answer in zip(composers, there, strict=True) if answer is False]
    if order.action == "ps" or not composers:
        return {}
    listing = await asyncio.to_thread(order.project.listing, order.everything)
    errors = {}
    for folder in dict.fromkeys(composer.folder for composer in composers):
        nodes = [composer.engine.node for composer in composers if composer.folder == folder]
        outcomes = await copy_listing(nodes, listing, folder, Options(force=order.force), setting)
        errors.update({name: e for name, e in outcomes.items() if isinstance(e, HostError)})
    return errors


def _first_address(fleet: Fleet, composers: Sequence[Composer]) -> str:
    first, nodes = fleet.cluster.hosts[0], [composer.engine.node for composer in composers]
    found = candidates(nodes, fleet.cluster.network) if nodes and nodes[0].host == first else []
    return found[0] if found else first.address or first.target


def _judged(host: str, order: Order, services: list[Service], said: str) -> list[Service]:
    """podman-compose exits with 0 after most failures, and no Compose minds a crash at start."""
    named = [service for service in services if service.service in order.more]
    if order.action == "ps":
        return named if order.more else services
    if order.action == "down" and not order.more:
        for service in services:
            if service.state == "running":
                advice = "If the file no longer has it, add `-- --remove-orphans`."
                raise HostError(host, f"still runs the container {service.name}", advice)
    if order.action in ("up", "restart"):
        if not services:
            advice = "Start them with `muster compose up`." if order.action == "restart" else said
            raise HostError(host, "has no containers of this project", advice, "environment")
        for service in named or services:
            if service.state != "running" and (service.exit or service.state != "exited"):
                problem = f"has the container {service.name}, which is {service.state_text}"
                raise HostError(host, problem, f"Compose did not mind. {said}", "environment")
    return services

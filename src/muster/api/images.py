"""`muster image` and `muster compose`."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from muster.api.arguments import node_path
from muster.api.hosts import Hosts
from muster.api.outcome import Transfer
from muster.config.secrets import Concealer
from muster.core.cluster import Host
from muster.core.container import IMAGE_FILES
from muster.core.errors import HostError, InputError, MusterError
from muster.fleet.fleet import Fleet, fan_out
from muster.fleet.node import Node
from muster.hosts import composing
from muster.hosts.compose import Service, find_project
from muster.launch.prelude import host_prelude
from muster.transfer.files.listing import check_source
from muster.transfer.images.archive import Archive
from muster.transfer.images.build import plan_build, refuse_secret_arguments
from muster.transfer.images.distribution import ImageDistribution
from muster.transfer.images.engine import Image, find_engine, full_tag, group_by_image
from muster.transfer.images.files import copy_file_to_fleet, file_images
from muster.transfer.images.spread import Outcomes, Placed
from muster.transfer.relay.payload import TransferContext
from muster.transfer.this_machine import HERE

_THIS_MACHINE = ("local", "localhost", "controller")
_ARCHIVES = (".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.bz2", ".tar.zst")
_Found = dict[str, Image | None]


class NoImage(MusterError):
    """The image could not be built, pulled or found."""

    def __init__(self, error: MusterError, result: Transfer[Placed], unfit: dict[str, HostError]):
        super().__init__(str(error))
        self.exit_status, self.result = error.exit_status, result
        blamed = error.host if isinstance(error, HostError) else None
        self.others = {host: one for host, one in unfit.items() if host != blamed}


def build(
    hosts: Hosts,
    folder: Path,
    tag: str,
    file: Path | None,
    build_arg: Sequence[str],
    secret: Sequence[str],
    on: str | None,
    network: str,
    target: str | None,
    no_cache: bool,
) -> Transfer[Placed]:
    flags = [f"--network={network}", *["--no-cache"] * no_cache]
    flags += [f"--target={target}"] if target else []
    recipe = Path(os.path.abspath(file)) if file else None
    plan = plan_build(
        Path(os.path.abspath(folder)), recipe, full_tag(tag), build_arg, secret, flags
    )
    builder = _one(hosts, on) if on else None
    return _distribute(hosts, plan.tag, lambda to_all: to_all.build(plan, builder))


def pull(hosts: Hosts, tag: str, once: bool, on: str | None) -> Transfer[Placed]:
    tag, puller = full_tag(tag), _one(hosts, on) if on else None
    return _distribute(hosts, tag, lambda to_all: to_all.pull(tag, once, puller))


def copy(hosts: Hosts, name: str, dest: str | None, origin: str | None) -> Transfer[Placed]:
    if origin and (_is_archive(name) or name.endswith(IMAGE_FILES)):
        raise InputError("a file is copied from this machine. Leave out --from.")
    if name.endswith(IMAGE_FILES):
        return _copy_file(hosts, Path(os.path.abspath(os.path.expanduser(name))), dest)
    if dest:
        raise InputError(f'"{dest}": only a .sif or .sqsh file has a DEST. Name hosts with -w.')
    source: Archive | Host | None = None
    if _is_archive(name):
        source = Archive(Path(name).expanduser())
        name = ", ".join(source.images)
    else:
        name = full_tag(name)
    if origin and _is_archive(origin):
        source = Archive(Path(origin).expanduser())
        if name.removeprefix("localhost/") not in source.images:
            raise InputError(f"{origin} holds {', '.join(source.images)}, and not {name}.")
    elif origin:
        source = _one(hosts, origin)
    return _distribute(hosts, name, lambda to_all: to_all.copy(name, source))


def listing(
    hosts: Hosts, names: Sequence[str]
) -> tuple[list[dict[str, Any]], dict[str, HostError]]:
    """An entry for each tag or file, and the hosts that could not be asked."""
    files = [node_path(name) for name in names if name.endswith(IMAGE_FILES)]
    tags = [full_tag(name) for name in names if not name.endswith(IMAGE_FILES)]
    prelude = host_prelude([hosts.environment()])

    async def tagged(node: Node) -> _Found:
        if files and not tags:
            return {}
        engine = await find_engine(node, prelude)
        return {tag: await engine.image(tag) for tag in tags} if tags else {**await engine.tags()}

    async def look(fleet: Fleet) -> tuple[dict[str, _Found], list[HostError]]:
        nodes, errors = await fleet.connect_all()
        found = dict(zip((n.name for n in nodes), await fan_out(map(tagged, nodes)), strict=True))
        for path in files:
            for host, image in (await file_images(nodes, path)).items():
                if isinstance(image, HostError):
                    found[host] = image
                elif isinstance(images := found[host], dict):
                    images[path] = image
        errors += [error for error in found.values() if isinstance(error, HostError)]
        return {host: images for host, images in found.items() if isinstance(images, dict)}, errors

    found, errors = hosts.on_fleet(look)
    entries = [_entry(tag, found) for tag in sorted({t for one in found.values() for t in one})]
    return entries, {error.host: error for error in errors}


def compose(
    hosts: Hosts,
    action: str,
    more: tuple[str, ...],
    file: Sequence[Path],
    dest: str | None,
    everything: bool,
    force: bool,
) -> Transfer[list[Service]]:
    project, target = find_project(file), node_path(dest) if dest else None
    layer, secrets = hosts.environment("env", "pass_env", "secrets"), hosts.builder.secrets
    given = {change.name: change.value for change in layer.env if not change.secret}
    refuse_secret_arguments(more, os.environ | given | secrets)
    layer = Concealer(secrets, hosts.builder.named).conceal_env(layer)
    request = composing.ComposeRequest(
        action, more, project, target, everything, force, layer, secrets
    )
    return hosts.transfer(
        lambda fleet, context: composing.compose(fleet, request, context),
        lambda services: {"status": "ok", "containers": list(map(dataclasses.asdict, services))},
    )


def _distribute(
    hosts: Hosts, name: str, work: Callable[[ImageDistribution], Awaitable[None]]
) -> Transfer[Placed]:
    prelude = host_prelude([hosts.environment()])

    async def on_all(fleet: Fleet, context: TransferContext) -> Outcomes:
        to_all = ImageDistribution(fleet, prelude, context)
        try:
            await to_all.for_each_batch(work)
        except MusterError as error:
            why = f"did not get {name}: {str(error).rstrip('.')}"
            failed: Outcomes = {h.name: HostError(h.name, why) for h in fleet.cluster.hosts}
            result = Transfer(failed | to_all.outcomes | to_all.unfit, _describe, {"image": name})
            raise NoImage(error, result, to_all.unfit) from None
        return to_all.outcomes

    return hosts.transfer(on_all, _describe, image=name)


def _copy_file(hosts: Hosts, source: Path, dest: str | None) -> Transfer[Placed]:
    check_source(source)
    target = node_path(dest) if dest else str(source)
    if not target.endswith(IMAGE_FILES):
        target = f"{target.removesuffix('/')}/{source.name}"
    return hosts.transfer(
        lambda fleet, context: copy_file_to_fleet(fleet, source, target, context),
        _describe,
        image=target,
    )


def _one(hosts: Hosts, name: str) -> Host:
    """The host that a flag names. It need not be among those that are to be changed."""
    if known := [host for host in hosts.cluster.hosts if name in (host.name, host.target)]:
        return known[0]
    if name in _THIS_MACHINE:
        return HERE
    found = Hosts({"hosts": name, "cluster": hosts.flags.get("cluster")}).cluster.hosts
    if len(found) > 1:
        raise InputError(f'"{name}" is {len(found)} hosts. Name one.')
    return found[0]


def _describe(placed: Placed) -> dict[str, Any]:
    status = "changed" if placed.changed else "unchanged"
    return {"status": status, "id": placed.image.id, "how": placed.how}


def _is_archive(name: str) -> bool:
    """A file that only happens to be called like a tag is none, unless it is written as a path."""
    return name.endswith(_ARCHIVES) or name.startswith(("/", "./", "../", "~/"))


def _entry(tag: str, found: Mapping[str, _Found]) -> dict[str, Any]:
    images = {host: images.get(tag) for host, images in found.items()}
    groups, missing = group_by_image(images), [host for host in images if not images[host]]
    return {
        "image": tag,
        "state": "differs" if len(groups) > 1 else "missing" if missing else "same",
        "ids": [{"id": image.id, "size": image.size, "hosts": hosts} for image, hosts in groups],
        "missing": missing,
    }

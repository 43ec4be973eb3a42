"""Making sure that a run's nodes have one and the same image, and noticing when it has changed."""

from __future__ import annotations

import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path

from muster.core.container import ENGINES, Container
from muster.core.errors import HostError, InputError
from muster.core.hostlist import fold
from muster.core.manifest import Run
from muster.core.record import RunRecord
from muster.fleet.fleet import Fleet, fan_out, on_all
from muster.fleet.node import Node
from muster.launch.containers.survey import runtime_of
from muster.launch.prelude import host_prelude
from muster.provision.images.engine import (
    Engine,
    Image,
    describe_groups,
    full_id,
    full_tag,
    group_by_image,
)
from muster.provision.images.files import copy_file, file_images, own_file_image
from muster.provision.images.spread import Outcomes, Spread, differing
from muster.provision.relay.cargo import Setting


async def settle_image(run: Run, nodes: Sequence[Node], setting: Setting) -> list[str]:
    """The id on each node, or none where the runtime gives none. Raises HostError."""
    container = run.container or Container()
    if container.is_file:
        return await _settle_file(container.image, nodes, setting)
    engines = await on_all(_engine(node, run) for node in nodes)
    found = [engine for engine in engines if engine]
    if len(found) < len(nodes):
        return []
    if container.name:
        images = await on_all(_current(engine, container) for engine in found)
        groups = group_by_image(dict(zip((node.name for node in nodes), images, strict=True)))
        if len(groups) > 1:
            # Compose builds on each host, and so gives each an id of its own.
            where = describe_groups(groups)
            setting.note(
                f"Warning: the containers named {container.name} differ in image: {where}."
            )
        return [image.id for image in images if image]
    try:
        tag = full_tag(container.image)
    except InputError as error:
        raise HostError(nodes[0].name, "cannot get the image", str(error), "environment") from None
    spread = Spread(found, setting)
    await spread.ensure(tag)
    return _ids(spread.outcomes, nodes)


async def changed_images(
    records: Sequence[RunRecord], fleet_of: Callable[[Run], Awaitable[Fleet]]
) -> set[str]:
    """The ids of the finished runs whose image is now another. A host that cannot tell, or that
    no longer has the image, changes nothing."""
    now: dict[object, Image | None] = {}
    changed = set()
    for record in records:
        run, container = record.run, record.run.container
        if not (container and record.image_id):
            continue
        key = run.cluster, container.image, container.name, record.hosts[0]
        if key not in now:
            (answer,) = await fan_out([_look(await fleet_of(run), record)])
            now[key] = None if isinstance(answer, HostError) else answer
        if (image := now[key]) and image.id != record.image_id:
            changed.add(record.id)
    return changed


async def _look(fleet: Fleet, record: RunRecord) -> Image | None:
    """The host that gave the record its id is asked, if the cluster still has it."""
    container, hosts = record.run.container or Container(), fleet.cluster.hosts
    node = await fleet.connect(next((h for h in hosts if h.name == record.hosts[0]), hosts[0]))
    if container.is_file:
        found = (await file_images([node], container.image))[node.name]
        if found is None and os.access(os.path.expanduser(container.image), os.R_OK):
            return await own_file_image(Path(container.image))  # which a run would send there
        return found if isinstance(found, Image) else None
    engine = await _engine(node, record.run)
    return await _current(engine, container) if engine else None


async def _engine(node: Node, run: Run) -> Engine | None:
    runtime = await runtime_of(node, run)
    return Engine(node, runtime, host_prelude(run.environment)) if runtime in ENGINES else None


async def _current(engine: Engine, container: Container) -> Image | None:
    if not container.name:
        return await engine.image(container.image)
    question = engine.ask("container", "inspect", "--format", "{{.Image}}", container.name)
    (answer,) = await fan_out([question])  # the launch explains a container that is not there
    return Image(full_id(answer)) if isinstance(answer, str) else None


async def _settle_file(path: str, nodes: Sequence[Node], setting: Setting) -> list[str]:
    images = _checked(await file_images(nodes, path))
    source = Path(os.path.expanduser(path))
    if (lacking := [node for node in nodes if not images[node.name]]) and source.is_file():
        setting.note(f"Copying {path} to {fold(node.name for node in lacking)}.")
        _ids(await copy_file(lacking, source, path, setting), lacking)
        images = _checked(await file_images(nodes, path))
    if len(groups := group_by_image(images)) > 1:
        raise differing(groups[1][1][0], path, groups, f"muster image copy FILE {path}")
    return [image.id for image in images.values() if image and image.id]


def _checked(found: Mapping[str, Image | HostError | None]) -> dict[str, Image | None]:
    for answer in found.values():
        if isinstance(answer, HostError):
            raise answer
    return {name: answer for name, answer in found.items() if not isinstance(answer, HostError)}


def _ids(outcomes: Outcomes, nodes: Sequence[Node]) -> list[str]:
    ids = []
    for outcome in (outcomes[node.name] for node in nodes):
        if isinstance(outcome, HostError):
            raise outcome
        ids.append(outcome.image.id)
    return ids

"""Asking the nodes whether a finished run's inputs there are still the same."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Sequence

from muster.backends.provider import NodeRequest
from muster.core import debug
from muster.core.codec import digest
from muster.core.errors import HostError, InputError
from muster.core.hostlist import fold
from muster.core.inputs import Inputs
from muster.core.manifest import Run
from muster.core.record import RunRecord
from muster.engine.context import Context
from muster.engine.images import Uncertain, convert_image, has_changed
from muster.engine.inputs.changes import Change
from muster.engine.inputs.nodes import PYTHON, NodeStates, import_folders
from muster.engine.resume import FINISHED, Plan, Planned, refuse_unchecked
from muster.fleet.fleet import Fleet, fan_out
from muster.fleet.node import Node
from muster.transfer.this_machine import this_machine


class Recheck:
    def __init__(self, context: Context) -> None:
        self._node_inputs, self._frozen = context.node_inputs, context.frozen
        self._context = context
        self._surveys: dict[str, NodeStates] = {}
        self._images: dict[str, bool | None] = {}
        self._nodes: dict[tuple[int, str], Node | HostError] = {}

    async def on_hosts(
        self, planned: Sequence[Planned], fleet_of: Callable[[Run], Awaitable[Fleet]], keep: bool
    ) -> None:
        """Each run's own hosts are asked, as far as the cluster still has them.
        Raises InputError."""
        for one in _to_check(planned):
            record = one.record
            nodes, silent = await self._connect(await fleet_of(record.run), record)
            own_files = record.inputs and any(_own_files(record.inputs, name) for name in silent)
            try:
                if nodes:
                    await self._check(one, nodes)
            except HostError as error:
                nodes, silent = [], [error.host]
            except Uncertain as why:
                one.unchecked = str(why)
            if own_files or not nodes:
                one.unchecked = f"its inputs could not be checked on {fold(silent)}"
        refuse_unchecked(planned, keep)
        outdated = {
            one.record.run.cluster: one.record for one in planned if one.changes and one.chosen
        }
        for record in () if keep else outdated.values():
            await self._require_a_host(await fleet_of(record.run), record)

    async def before_the_queue(self, planned: Sequence[Planned], keep: bool) -> None:
        """A login node answers for what it shares with the nodes. A job must ask for the rest.
        Raises InputError."""
        async with contextlib.AsyncExitStack() as stack:
            here: Node | None = None
            for one in _to_check(planned):
                certain = False
                with debug.suppress(HostError):
                    here = here or await stack.enter_async_context(this_machine())
                    certain = await self._check_here(one, here)
                if not certain and (keep or not one.chosen):
                    one.unchecked = "its inputs on the nodes were not checked"
                elif not certain and one.plan is Plan.REUSE:
                    one.plan = Plan.ASK
        refuse_unchecked(planned, keep)

    async def _require_a_host(self, fleet: Fleet, record: RunRecord) -> None:
        """A result must not be set aside for a run that cannot start."""
        if (await self._connect(fleet, record))[0]:
            return
        nodes, errors = await fleet.connect_all()
        if not nodes:
            raise InputError(
                f"the inputs of finished runs have changed, but no host answers: {errors[0]} "
                "Nothing was started, and the results are as they were. --keep takes them with "
                "a warning."
            )

    async def _check(self, one: Planned, nodes: list[Node]) -> None:
        record = one.record
        await self._check_image(one, nodes[0])
        if record.inputs and record.inputs.nodes:
            survey = await self._survey(record, nodes)
            found = await asyncio.to_thread(
                self._node_inputs.changes, record.run, record.inputs, survey
            )
            one.changes += found

    async def _check_image(self, one: Planned, node: Node) -> bool:
        """Whether the image was found."""
        record, box = one.record, one.record.run.container
        if made := record.run.node_image:
            self._context.node_images.setdefault((record.run.cluster, made.image), node.image_id)
            if node.image_id != record.image_id:
                one.changes.append(Change(f"the image {made.image}"))
        if not (box and record.image_id):
            return False
        key = digest([record.run.cluster, box, node.name, record.image_id])
        if key not in self._images:
            self._images[key] = await self._image_has_changed(record, node)
        if self._images[key]:
            one.changes.append(Change(f"the image {box.image or box.name}"))
        return self._images[key] is not None

    async def _image_has_changed(self, record: RunRecord, node: Node) -> bool | None:
        context, run, converted = self._context, record.run, None
        assert run.container
        if not run.container.is_file:
            if "@sha256:" in run.container.image:
                return False
            storage = await context.storage.folder([node], context.manifest.clusters[run.cluster])
            try:
                converted = await convert_image(run, [node], context.site_images, storage)
            except HostError as error:
                raise Uncertain(f"{error.host} {error.problem}") from None
        return await has_changed(record, node, context.own_images, converted)

    async def _check_here(self, one: Planned, here: Node) -> bool:
        """Whether this machine can tell."""
        record, box, inputs = one.record, one.record.run.container, one.record.inputs
        if box and record.image_id:
            known = await self._check_image(one, here) if box.is_file else "@" in box.image
            if not known:
                return False
        if not (inputs and inputs.nodes):
            return True
        if any(_own_files(inputs, host) for host in inputs.nodes):
            return False
        python = await self._node_inputs.python(record.run, here)
        if inputs.python and not (python and python.inodes):
            return False
        survey = await self._survey(record, [here])
        found = await asyncio.to_thread(self._node_inputs.changes, record.run, inputs, survey)
        # The same folders, and not only the same content, which an upgrade of the nodes would end.
        shared = import_folders(python) == import_folders(inputs.python)
        if shared and all(
            ids == next(iter(inputs.nodes.values())) for ids in inputs.nodes.values()
        ):
            one.changes += [change for change in found if change.name != "Python"]
            return bool(one.changes) or not found
        return False

    async def _survey(self, record: RunRecord, nodes: list[Node]) -> NodeStates:
        run, frozen = record.run, self._frozen[record.id]
        assert record.inputs
        # Where the environment cannot be built without the run's steps, its folders still tell.
        python = await self._node_inputs.python(run, nodes[0]) or record.inputs.python
        if record.inputs.python and "/.muster/" in record.inputs.python.executable:
            python = record.inputs.python
        box = run.container or run.node_image
        key = digest([run.cluster, frozen.trees, box, run.sync, python, [n.name for n in nodes]])
        if key not in self._surveys:
            self._surveys[key] = await self._node_inputs.survey(run, nodes, frozen, python)
        return self._surveys[key]

    async def _connect(self, fleet: Fleet, record: RunRecord) -> tuple[list[Node], list[str]]:
        """The nodes that answer, and the names of the hosts that do not."""
        if image := record.run.node_image:  # one new node shows what all would have
            try:
                await fleet.provide(NodeRequest(image, 1, self._context.manifest.name, idle=True))
            except HostError as error:
                self._context.note_once(f"Warning: {error}")
                return [], [error.host]
            return (await fleet.connect_all())[0], []
        index, every = record.run.cluster, fleet.cluster.hosts
        hosts = [host for host in every if host.name in record.hosts] or list(every[:1])
        new = [host for host in hosts if (index, host.name) not in self._nodes]
        answers = await fan_out(map(fleet.connect, new))
        self._nodes.update(zip(((index, host.name) for host in new), answers, strict=True))
        found = [self._nodes[index, host.name] for host in hosts]
        nodes = [node for node in found if isinstance(node, Node)]
        return nodes, [error.host for error in found if isinstance(error, HostError)]


def _to_check(planned: Sequence[Planned]) -> list[Planned]:
    finished = (one for one in planned if one.plan in (*FINISHED, Plan.STOPPED) and not one.changes)
    # A run of format 1 has nothing of the nodes but its image's id.
    return [
        o
        for o in finished
        if o.record.run.container
        or o.record.run.node_image
        or (o.record.inputs and o.record.inputs.nodes)
    ]


def _own_files(inputs: Inputs, host: str) -> bool:
    return any(part != PYTHON for part in inputs.nodes.get(host, ()))

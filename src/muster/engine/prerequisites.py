"""Checking all of an experiment's prerequisites before its first run is queued or started."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Awaitable, Callable, Sequence

from muster import backends
from muster.backends.provider import NodeRequest
from muster.core.environment import Environment
from muster.core.errors import HostError, InputError
from muster.core.hostlist import fold
from muster.core.manifest import Run
from muster.core.mask import Mask
from muster.core.nodes import SH, at_home, shell_argv
from muster.core.requirements import Prerequisite
from muster.core.secrets import revealed
from muster.core.text import count
from muster.engine.context import Context
from muster.fleet.fleet import Fleet, fan_out
from muster.fleet.node import Node
from muster.launch.prelude import build_prelude, secret_carriers, without_a_run
from muster.transfer.this_machine import this_machine

_TIMEOUT = 300.0  # the first import from a cold network disk can take minutes
_MOST_SHOWN = 5  # of those with the same advice
# Reads a path on each line, and prints the numbers of those that are not there.
_ABSENT = 'n=0; while IFS= read -r p; do [ -e "$p" ] || echo $n; n=$((n + 1)); done'

_Wanted = tuple[Prerequisite, tuple[Environment, ...]]


class Prerequisites:
    """Each method raises an InputError that names all that is missing."""

    def __init__(self, context: Context) -> None:
        self._manifest, self._secrets = context.manifest, context.secrets
        self._note = context.note_once
        self._missing: dict[Prerequisite, dict[str, str]] = {}  # what each host said

    async def before_the_queue(self, runs: Sequence[Run]) -> None:
        """A login node answers for what it shares with the nodes. The job asks for the rest."""
        shared = [run for run in runs if self._shares_files(run)]
        await self._here(_wanted(runs, "login") + _wanted(shared, "all"))
        self._refuse()

    async def on_hosts(
        self, runs: Sequence[Run], fleet_of: Callable[[Run], Awaitable[Fleet]], idle: bool
    ) -> None:
        """Any host may be given a run, so all are asked. One that is down is the pool's matter.
        A node that is made on demand is `idle` while other runs may hold all the GPUs."""
        if not self._manifest.login_steps_done:
            await self._here(_wanted(runs, "login"))
        for place in dict.fromkeys((run.cluster, run.node_image) for run in runs):
            own = [run for run in runs if (run.cluster, run.node_image) == place]
            if wanted := _wanted(own, "all", "nodes"):
                nodes = await self._nodes(await fleet_of(own[0]), own[0], idle)
                await fan_out(self._ask(node, wanted) for node in nodes)
        self._refuse()

    async def _nodes(self, fleet: Fleet, run: Run, idle: bool) -> list[Node]:
        if run.node_image:  # the run's own, which have its GPUs, and which it then keeps
            name, wait, size = self._manifest.name, self._manifest.wait, run.all_nodes
            request = NodeRequest(run.node_image, 1 if idle else size, name, idle=idle, wait=wait)
            try:
                await fleet.provide(request)
            except HostError as error:
                self._note(f"Warning: the prerequisites are not checked: {error}")
                return []
        return (await fleet.connect_all())[0]

    def _shares_files(self, run: Run) -> bool:
        return backends.allocation_of(self._manifest.clusters[run.cluster]).sees_controller_files

    async def _here(self, wanted: Sequence[_Wanted]) -> None:
        folder = os.path.dirname(self._manifest.source)
        for one, _ in wanted:
            path = os.path.expanduser(revealed(one.path, self._secrets))
            if one.path and not os.path.exists(os.path.join(folder, path)):
                self._missing.setdefault(one, {})["this machine"] = ""
        if commands := [(one, layers) for one, layers in wanted if one.command]:
            async with this_machine() as node:
                await self._ask(node, commands, folder)

    async def _ask(self, node: Node, wanted: Sequence[_Wanted], folder: str = "~") -> None:
        if files := [one for one, _ in wanted if one.path]:
            paths = (at_home(revealed(one.path, self._secrets), node.facts.home) for one in files)
            data = os.fsencode("".join(f"{path}\n" for path in paths))
            ran = await node.run([*SH, _ABSENT], _TIMEOUT, data=data)
            for number in filter(str.isdigit, ran.out.split()):
                self._missing.setdefault(files[int(number)], {})[node.name] = ""
            for one in files if ran.status != 0 else ():
                self._missing.setdefault(one, {})[node.name] = "its disk does not answer"
        for one, layers in wanted:
            if one.command and node.name not in self._missing.get(one, ()):
                await self._try(node, one, layers, folder)

    async def _try(
        self, node: Node, one: Prerequisite, layers: Sequence[Environment], folder: str
    ) -> None:
        first, *rest = layers or [Environment()]
        layers = [dataclasses.replace(first, env=first.env + node.host.env), *rest]
        carriers = secret_carriers(layers)
        env = {name: self._secrets[key] for name, key in carriers.items() if key in self._secrets}
        prelude = without_a_run(
            "\n".join(build_prelude(layers, self._manifest.active, one.command))
        )
        script = f"{prelude}\n{revealed(one.command, self._secrets)}"
        # On standard input, since a command line would show the secrets.
        argv = [*shell_argv(node.facts.bash), 'eval "$(cat)"']
        ran = await node.run(argv, _TIMEOUT, env, folder, os.fsencode(script))
        if ran.status != 0:
            said = "it timed out" if ran.status is None else ran.last_words
            self._missing.setdefault(one, {})[node.name] = said

    def _refuse(self) -> None:
        if not self._missing:
            return
        by_advice: dict[str, list[str]] = {}
        for one, hosts in self._missing.items():
            by_advice.setdefault(one.how, []).append(_line(one, hosts))
        lines = [f"nothing was started, for lack of {count(len(self._missing), 'prerequisite')}:"]
        for how, some in by_advice.items():
            lines += some[:_MOST_SHOWN]
            if more := len(some[_MOST_SHOWN:]):
                lines.append(f"  and {more:,} more")
            lines.append(f"    To get it: {how}")
        message = revealed("\n".join(lines), self._secrets)
        raise InputError(Mask.of_job(self._secrets).show(message))


def _wanted(runs: Sequence[Run], *places: str) -> list[_Wanted]:
    """Each one once. A sweep may have an environment for each run, so a command is tried again
    only for other software, or other values of the variables that it names."""
    found: dict[object, _Wanted] = {}
    for run in runs:
        for one in (one for one in run.prerequisites if one.on in places):
            layers = run.environment if one.command else ()
            found.setdefault((one, *(_seen_by(one, layer) for layer in layers)), (one, layers))
    return list(found.values())


def _seen_by(one: Prerequisite, layer: Environment) -> Environment:
    env = (c for c in layer.env if c.name in one.command or c.name.endswith("PATH"))
    return dataclasses.replace(layer, env=tuple(env))


def _line(one: Prerequisite, hosts: dict[str, str]) -> str:
    what = f"{one.path} is missing" if one.path else f"`{one.command}` fails"
    said = next(iter(hosts.values()))
    return f"  {one.origin}: {what} on {fold(sorted(hosts))}" + f": {said}" * bool(said)

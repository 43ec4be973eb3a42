"""A short job of Muster's own, started just as the user's would be, that reports a result."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from muster.core.durations import format_duration
from muster.core.environment import Environment
from muster.core.errors import HostError
from muster.core.job import log_name
from muster.core.manifest import Run
from muster.core.mask import Mask
from muster.core.nodes import JOB_PYTHON
from muster.core.shell import quote
from muster.core.text import screen_lines
from muster.diagnosis.outcome import Exit, Outcome
from muster.fleet.fleet import fan_out, on_all
from muster.fleet.node import Node
from muster.launch import workloads
from muster.launch.build import build_job
from muster.launch.placing import place_on
from muster.launch.supervisor import Supervisor
from muster.network.plan import NetworkPlan

_RESULT = re.compile(rb"^muster-result (\{.*\})\r?$", re.M)
PYTHON = "muster_python"  # the variable that tells a trial which one was found
_FIND_PYTHON = (
    f"{PYTHON}={JOB_PYTHON} || "
    f"{{ echo 'there is neither python nor python3 on its PATH'; exit 1; }}; export {PYTHON}; "
)


class TrialFailed(Exception):
    """Its text says what went wrong."""


@dataclass(frozen=True)
class Trials:
    """What the user's job would be given besides its Run."""

    secrets: Mapping[str, str] = field(default_factory=dict)
    active: Environment | None = None

    async def run(
        self,
        nodes: Sequence[Node],
        like: Run,
        module: Sequence[str],
        timeout: float,
        ranks: int = 1,
        network: NetworkPlan | None = None,
    ) -> list[dict[str, Any]]:
        """Each rank's result of a module of muster_workloads, with its arguments, in the
        environment and container of `like`. Raises TrialFailed."""
        name, *arguments = module
        command = f'"${PYTHON}" -m muster_workloads.{name} {" ".join(map(quote, arguments))}'
        shape = {"nodes": len(nodes), "ranks_per_node": ranks, "launcher": "torch"}
        run = dataclasses.replace(like, command=_FIND_PYTHON + command, **shape)  # type: ignore[arg-type]
        folder = f"/tmp/muster-check-{os.urandom(6).hex()}"
        archive = f"{folder}/{workloads.archive_name()}"
        try:
            await workloads.send(nodes, archive)
            placement = await place_on(
                nodes, run, f"{folder}/work", f"{folder}/logs", archive, network
            )
            job = build_job(run, placement, self.active, only=range(len(nodes)))
            outcome = await Supervisor(job, nodes, self.secrets).run(timeout)
            await on_all(_read_end(exit, nodes, folder) for exit in outcome.exits)
        except (HostError, ValueError) as error:
            raise TrialFailed(str(error).rstrip(".")) from None
        finally:
            with contextlib.suppress(asyncio.TimeoutError):  # Ctrl-C waits for no silent host
                await asyncio.wait_for(fan_out(n.run(["rm", "-rf", folder]) for n in nodes), 5)
        if outcome.cancelled:
            raise asyncio.CancelledError
        return self._results(outcome, timeout, len(nodes) > 1)

    def _results(self, outcome: Outcome, timeout: float, several: bool) -> list[dict[str, Any]]:
        def said(exit: Exit) -> str:
            tail = Mask.of_job(self.secrets).show_tail(exit.tail)
            lines = [line.strip() for line in screen_lines(tail, 300) if line.strip()]
            text = " / ".join(lines[-2:]).rstrip(".")
            return f"on {exit.host}: " * several + (text or f"exit status {exit.status}")

        if outcome.timed_out:
            raise TrialFailed(f"it timed out after {format_duration(timeout)}")
        if outcome.failures:
            raise TrialFailed(said(outcome.failures[0]))
        if outcome.host_errors:
            raise TrialFailed(str(outcome.host_errors[0]).rstrip("."))
        results = []
        for exit in sorted(outcome.exits, key=lambda exit: exit.rank):
            try:
                results.append(json.loads(_RESULT.findall(exit.tail)[-1]))
            except (IndexError, ValueError):
                raise TrialFailed(f"its output cannot be read ({said(exit)})") from None
        return results


async def _read_end(exit: Exit, nodes: Sequence[Node], folder: str) -> None:
    """On a busy host, the news of an exit can overtake the last output."""
    if exit.status == 0 and not _RESULT.search(exit.tail):
        node = next(node for node in nodes if node.name == exit.host)
        ran = await node.run(["tail", "-c", "65536", f"{folder}/logs/{log_name(exit.rank)}"], 10)
        exit.tail = ran.out.encode()

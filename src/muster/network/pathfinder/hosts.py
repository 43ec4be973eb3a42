"""`muster net path` between the hosts of a fleet."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from muster.core import debug
from muster.core.environment import Environment
from muster.core.errors import HostError, InputError, MusterError
from muster.core.text import count
from muster.fleet.fleet import Fleet
from muster.network.pathfinder.distributed import TorchProber
from muster.network.pathfinder.endpoints import Endpoint, find_endpoints
from muster.network.pathfinder.finder import Finder, Settings
from muster.network.pathfinder.journal import Document, Journal
from muster.network.pathfinder.matrix import LinkMatrix, Prober
from muster.network.pathfinder.ranks import JobEnvironment
from muster.network.pathfinder.tcp import TcpProber


@dataclass(frozen=True)
class Request:
    journal: Journal
    settings: Settings
    environment: Callable[[], JobEnvironment]  # may raise InputError, which TCP can live with
    note: Callable[[str], None]
    transport: str = "auto"
    reuse: bool = False


async def find_path(fleet: Fleet, request: Request) -> Document:
    journal, note = request.journal, request.note
    survey = LinkMatrix([host.name for host in fleet.cluster.hosts])
    if earlier := journal.earlier(request.reuse):
        survey.load(earlier, journal.path)
    nodes, errors = await fleet.connect_all()
    declared = Environment()
    with debug.suppress(InputError):
        declared = request.environment().declared
    network = fleet.cluster.network
    endpoints, unplaced = await find_endpoints(nodes, network, declared) if nodes else ([], [])
    errors += unplaced
    if not endpoints:
        raise MusterError("\n".join(["no host can be used.", *map(str, errors[:20])]))

    async with contextlib.AsyncExitStack() as stack:
        tcp = TcpProber(endpoints)
        stack.push_async_callback(tcp.close)
        errors += await tcp.open()
        for error in errors:
            note(f"Left out: {error}")
        prober = await _prober(endpoints, tcp, request, stack) if len(endpoints) > 1 else tcp
        if survey.links and survey.transport != prober.transport:
            note(f"{journal.path} was measured over {survey.transport}, so this starts afresh.")
            survey = LinkMatrix(survey.hosts)
        elif survey.links:
            note(f"Going on from {count(len(survey.links), 'saved measurement')}.")
        survey.transport = prober.transport
        interfaces = sorted({end.own.interface for end in endpoints})
        if len(endpoints) > 1:
            where = f"{prober.transport} on {', '.join(interfaces)}"
            note(f"Measuring {count(len(endpoints), 'host')} over {where}.")

        finder = Finder(
            survey, prober, request.settings, note, lambda: journal.save_progress(survey.to_json)
        )
        finder.unusable.update({error.host: error.problem for error in errors})
        try:
            findings = await finder.find()
        except BaseException:
            journal.save_progress(survey.to_json, now=True)
            raise
    return journal.finish({**findings, "interfaces": interfaces, **survey.to_json()})


async def _prober(
    endpoints: Sequence[Endpoint],
    tcp: TcpProber,
    request: Request,
    stack: contextlib.AsyncExitStack,
) -> Prober:
    accelerated = all(end.node.facts.vendor and end.node.facts.accelerators for end in endpoints)
    if request.transport == "tcp" or (request.transport == "auto" and not accelerated):
        return tcp
    torch = TorchProber(endpoints, request.environment(), tcp)
    stack.push_async_callback(torch.close)
    try:
        await torch.open()
    except HostError as error:
        if request.transport == "torch":
            advice = "Name an environment that has PyTorch in the cluster file, or use TCP."
            raise MusterError(f"{error} {advice}") from None
        reason = str(error)
    else:
        if request.transport == "torch" or torch.device != "cpu":
            return torch
        reason = "The hosts' PyTorch does not see their accelerators."
    await torch.close()
    request.note(f"Warning: {reason} TCP is measured instead, which may miss the fabric.")
    return tcp

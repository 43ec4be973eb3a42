"""Nodes on demand with no cluster: each is a process with a new home, which goes with it.

Each request is a line in `under`/asked. A node is pre-empted if its home has the file `taken`.
No node comes while `under`/full exists, and `under`/pushed is added to the image's id.
"""

import asyncio
import dataclasses
import os
import shutil
import sys
from pathlib import Path

from muster.backends.base import Allocation, Backend, Choice, Key
from muster.backends.provider import ControllerTransport, Provider
from muster.core.cluster import Host
from muster.core.container import Container
from muster.core.errors import HostError
from muster.fleet import bundle
from muster.fleet.transport import start_agent


class CellProvider(Provider):
    def __init__(self, under):
        self.under, self.hosts, self.image = under, [], ""

    async def provide(self, request, connect):
        self.image = request.image.image
        for number in range(request.count):
            home = self.under / f"home-{os.urandom(4).hex()}"
            home.mkdir(parents=True)
            self.hosts.append(Host(f"cell{number}", str(home)))
        with (self.under / "asked").open("a") as file:
            print(self.image, request.count, file=file)
        while (self.under / "full").exists():
            await asyncio.sleep(0.05)
        return [(await connect(host)).host for host in self.hosts]

    async def open(self, host):
        if host not in self.hosts:
            raise HostError(host.name, "was never made", "", "killed")
        enter = ["env", "-i", f"HOME={host.target}", f"PATH={os.defpath}", f"IMAGE={self.image}"]
        node = await start_agent(host, [*enter, *bundle.command(sys.executable)], 60)
        node.image_id = self.image + "-pushed" * (self.under / "pushed").exists()
        return node

    def outdated(self, node):
        return Path(node.host.target, "taken").exists()

    async def ending(self, node, suspect):
        return HostError(node.name, "was taken", "", "preempted") if self.outdated(node) else None

    async def fence(self, hosts):
        """They end with their controller. It fails once for the file `under`/away."""
        if hosts:
            with (self.under / "fenced").open("a") as file:
                print(*(host.target for host in hosts), file=file)
        if (away := self.under / "away").exists():
            away.unlink()
            raise HostError("cells", "may still be running", "", "network")

    async def release(self):
        while self.hosts:
            shutil.rmtree(self.hosts.pop().target)

    close = release


class ControllerCell(ControllerTransport):
    def __init__(self, under):
        self.home = under / "controller"

    async def open(self, host):
        self.home.mkdir(exist_ok=True)
        return await start_agent(host, self.command(bundle.command(sys.executable)), 60)

    def command(self, argv):
        path = os.pathsep.join([os.path.dirname(sys.executable), os.defpath])
        return ["env", "-i", "-C", "/", f"HOME={self.home}", f"PATH={path}", *argv]

    async def equip(self, node):
        """It needs no login."""


class Cells(Backend):
    def key(self):
        from muster.config.fields import Line, Section

        class Keys(Section):
            under: Line

        def choose(layers, exclude):
            config = {"under": str(layers[-1].under.local_path())}
            return Choice([Host(name, name) for name in "ab"], config, [], Container("plain:1"))

        return Key(Keys, choose)

    def transport(self, cluster, lease, note):
        kind = ControllerCell if "controller" in cluster.config else CellProvider
        return kind(Path(cluster.config["under"]))

    def for_controller(self, cluster, image):
        return dataclasses.replace(cluster, config=cluster.config | {"controller": True})

    def allocation(self):
        return Allocation(one_machine=True, exclusive=True, on_demand=True)

    def accelerators(self, cluster):
        return 0

    def render(self, cluster, request, lease):
        return repr(request)


BACKEND = Cells()

"""A batch queue from outside Muster, written from docs/backends.md. Its nodes are processes."""

import os
import sys

from muster.backends.base import Allocation, Backend, Choice, CurrentJob, Key, Transport
from muster.core.cluster import Host
from muster.fleet import bundle
from muster.fleet.transport import NoHello, start_agent
from muster_toy.queue import ToyQueue


class ToyTransport(Transport):
    async def open(self, host):
        try:
            return await start_agent(host, bundle.command(sys.executable), 60)
        except NoHello as silence:
            raise silence.on_node(host.name) from None


class Toy(Backend):
    job_variables = ("TOY_",)

    def key(self):
        from muster.config.fields import Count, Line, Section

        class Keys(Section):
            queue: Line | None = None
            most_nodes: Count | None = None

        def choose(layers, exclude):
            config = {"queue": os.path.abspath("queue"), "most_nodes": 2}
            for keys in layers:
                config["queue"] = str(keys.queue.local_path()) if keys.queue else config["queue"]
                config["most_nodes"] = keys.most_nodes or config["most_nodes"]
            return Choice(config=config, hardware=config["queue"])

        return Key(Keys, choose, {"toy": "Submit to the toy queue, in place of `hosts`."})

    def scheduler(self, cluster):
        return ToyQueue(**cluster.config)

    def current_job(self):
        if "TOY_JOB" not in os.environ:
            return None
        hosts = tuple(Host(name, name) for name in os.environ["TOY_NODES"].split())
        return CurrentJob(os.environ["TOY_JOB"], hosts)

    def transport(self, cluster, lease, note):
        return ToyTransport()

    def allocation(self):
        return Allocation(
            one_machine=True,
            holds_controller=True,
            sees_controller_files=True,
            inherits_environment=True,
        )


BACKEND = Toy()

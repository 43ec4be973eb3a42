"""Many nodes in one process, which speak the agent's protocol over the controller's own pipes.

`muster run` is not changed. The `ssh` on its PATH only tells the simulator its pid and sleeps, and
the simulator takes over its standard input and output. Ranks are not started: their logs are text
that grows by the clock. What a node is asked about its health, this machine answers once for all.
"""

import asyncio
import contextlib
import os
import resource
import signal
import subprocess
import sys
import time
import traceback
from dataclasses import dataclass
from pathlib import Path

from muster.agent.job import control as job
from muster.agent.job import evidence
from muster.agent.probes import fabric, facts, host, inputs, net, system
from muster.agent.runtime import commands, events, files, rpc, wire
from muster.agent.transfer.tree import places
from muster.backends.local.transport import LocalTransport
from muster.core.cluster import Host
from muster.fleet import bundle

_SSH = """#!/bin/sh
case " $* " in *" -G "*) echo controlpath none; exit;; esac
while [ "$1" != -- ]; do shift; done
(echo "$$ $2" >"${0%/*}/arrivals")
exec sleep 3600
"""
_LINE = "step {:6d} | loss 2.3456 | lr 3.0e-04 | grad norm 1.234 | 2345.6 ms | 123456 tokens/s\n"
_ASKED_OF_THIS_MACHINE = {
    module.__name__ for module in (facts, host, system, fabric, evidence, inputs)
}
_ANSWERS = {
    commands.run: {"status": 127, "out": "", "errors": "not found"},
    files.matching: {},
    files.read: b"",
    places.sees: "none",
    net.listen: 29400,
    job.stop: [],
}


@dataclass
class Measured:
    seconds: float
    cpu_seconds: float
    peak_mb: float
    logs: list[Path]
    sent_mb: float  # by the controller, to all nodes


def log_text(lines):
    return "".join(map(_LINE.format, range(lines))).encode()


def run_job(folder, nodes, ranks_per_node, lines, job_seconds, prefix=("-m", "muster")):
    """Run an experiment on simulated nodes, in the empty `folder`."""
    (folder / "bin").mkdir()
    (folder / "bin/ssh").write_text(_SSH)
    (folder / "bin/ssh").chmod(0o755)
    os.mkfifo(folder / "bin/arrivals")
    (folder / "experiment.yaml").write_text(
        f"cluster: {{hosts: 'node[1-{nodes}].example.org'}}\nranks_per_node: {ranks_per_node}\n"
        "run: python train.py\nmetrics: {loss: 'loss (\\S+)'}\n"
    )
    arguments = map(str, (folder / "bin/arrivals", lines, job_seconds))
    with subprocess.Popen([sys.executable, __file__, *arguments], stdout=subprocess.PIPE) as nodes:
        try:
            nodes.stdout.readline()
            began = time.monotonic()
            with (folder / "output").open("w") as output:
                controller = subprocess.Popen(
                    [sys.executable, *prefix, "run", "experiment.yaml"],
                    cwd=folder,
                    env={"PATH": f"{folder}/bin:/usr/bin:/bin", "HOME": str(folder)},
                    stdout=output,
                    stderr=output,
                )
            _, status, usage = os.wait4(controller.pid, 0)
            controller.returncode = status
            seconds = time.monotonic() - began
            nodes.send_signal(signal.SIGUSR1)
            sent = int(nodes.stdout.readline())
        finally:
            nodes.kill()
    assert status == 0, (folder / "output").read_text()[-3000:]
    logs = list(folder.glob("results/*/runs/*/*/rank-*.log"))
    cpu_seconds = usage.ru_utime + usage.ru_stime
    return Measured(seconds, cpu_seconds, usage.ru_maxrss / 1000, logs, sent / 1e6)


class _Node:
    known = {}
    received = 0  # bytes, by all

    def __init__(self, pid, name, log, job_seconds, real):
        self._real, self._next_call = real, 0
        self._pid, self._name, self._log, self._job_seconds = pid, name, log, job_seconds
        number = int(name.removeprefix("node").partition(".")[0])
        self._address = f"198.18.{number // 250}.{number % 250 + 1}"

    async def serve(self):
        loop, reader = asyncio.get_running_loop(), asyncio.StreamReader()
        pipes = f"/proc/{self._pid}/fd"
        try:
            with open(f"{pipes}/0", "rb") as source, open(f"{pipes}/1", "wb") as sink:
                await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), source)
                self._out, _ = await loop.connect_write_pipe(asyncio.Protocol, sink)
                try:
                    await self._converse(reader)
                finally:
                    self._out.abort()
        except Exception:
            traceback.print_exc()
        with contextlib.suppress(ProcessLookupError):
            os.kill(self._pid, signal.SIGTERM)

    async def _converse(self, reader):
        agent = await reader.readexactly(len(bundle.payload()))
        _Node.received += len(agent)
        self._event(events.Hello({}, 0, []))
        decoder = wire.Decoder()
        while data := await reader.read(1 << 20):
            _Node.received += len(data)
            for header, payload in decoder.feed(data):
                await self._hear(header, payload)

    def _send(self, header, payload=b""):
        self._out.write(
            b"".join(
                wire.encode(header | {"at": time.monotonic(), "ack": self._next_call}, payload)
            )
        )

    def _event(self, fields):
        self._send(*rpc.event(fields))

    async def _hear(self, header, payload):
        if "call" in header:
            self._next_call = header["id"] + 1
            result = await self._answer(rpc.find(header["call"]), rpc.unpack(header, payload))
            self._send(*rpc.pack({"id": header["id"]}, {"result": result}))
        elif "since" in header:
            self._event(events.Alive(header["since"]))

    async def _answer(self, call, arguments):
        asked = call, repr(arguments)
        if call.__module__ in _ASKED_OF_THIS_MACHINE and asked not in self.known:
            self.known[asked] = asyncio.create_task(self._real.call(call, **arguments))
        answer = await self.known[asked] if asked in self.known else _ANSWERS.get(call)
        if call is facts.gather:
            own = [{"interface": "eth0", "address": self._address, "prefix": 16}]
            return answer | {"hostname": self._name, "addresses": own}
        if call is net.free_port:
            return 29500 + self._next_call
        if call is net.reach:
            return {at: {"source": self._address, "peer": at} for at in arguments["targets"]}
        if call is files.read_parts:
            return b"".join(self._log[at : at + size] for _, at, size in arguments["parts"])
        if call is job.start:
            ranks = [process["rank"] for process in arguments["processes"]]
            self._job = asyncio.create_task(
                self._run(arguments["key"], ranks, set(arguments["follow"]))
            )
        return answer

    async def _run(self, key, ranks, followed):
        shown = 0
        for second in range(1, self._job_seconds + 1):
            await asyncio.sleep(1)
            size = self._log.rfind(b"\n", 0, len(self._log) * second // self._job_seconds) + 1
            self._event(events.LogSizes(key, [[rank, size] for rank in ranks]))
            for rank in followed.intersection(ranks):
                self._event(events.RankOutput(key, rank, self._log[shown:size], 0))
            shown = size
        for rank in ranks:
            self._event(events.RankExit(key, rank, 0, False, False, self._log[-(16 << 10) :]))


async def _simulate(arrivals, lines, job_seconds):
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    reader, log = asyncio.StreamReader(), log_text(int(lines))
    real = await LocalTransport([]).open(Host("here", "here", local=True))
    with open(arrivals, "r+b", 0) as fifo:
        loop, tasks = asyncio.get_running_loop(), []
        await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(reader), fifo)
        loop.add_signal_handler(signal.SIGUSR1, lambda: print(_Node.received, flush=True))
        print("ready", flush=True)
        async for line in reader:
            pid, name = line.decode().split()
            node = _Node(int(pid), name, log, int(job_seconds), real)
            tasks.append(asyncio.create_task(node.serve()))


if __name__ == "__main__":
    asyncio.run(_simulate(*sys.argv[1:]))

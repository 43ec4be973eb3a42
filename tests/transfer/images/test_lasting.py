"""Podman's containers are descendants of the agent that starts them, and must outlast it."""

import asyncio
import os
import signal

from muster.agent.runtime import ledger, processes
from muster.transfer.this_machine import this_machine


def test_only_what_was_let_go_outlasts_the_agent():
    async def start_two():
        argv = ["sh", "-c", "setsid sleep 60 >/dev/null 2>&1 & echo $!"]
        async with this_machine() as node:
            first = await node.run(argv)
            await node.call(ledger.let_go)
            return int(first.out), int((await node.run(argv)).out)

    spared, ended = asyncio.run(start_two())
    alive = [bool((found := processes.entry(pid)) and found.alive) for pid in (spared, ended)]
    if alive[0]:
        os.kill(spared, signal.SIGKILL)
    assert alive == [True, False]

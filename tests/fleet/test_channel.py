"""Calls, events, jobs and takeovers, with real agents on this machine."""

import asyncio
import os
import random
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import muster
from lab.machine import REPOSITORY
from muster.agent.job import control as job
from muster.agent.runtime import events, files, processes
from muster.agent.runtime.native import private_folder, read
from muster.core.cluster import Cluster, Host
from muster.core.codec import to_plain
from muster.core.job import Process
from muster.fleet import bundle
from muster.fleet.backup import BackupConnection
from muster.fleet.fleet import Fleet
from muster.fleet.node import CallError, Lost
from muster.fleet.program import Program
from muster.fleet.transport import start_agent

HOST = Host("here", "here", local=True)
# It has no parent, no session and no environment of the rank's, and ignores SIGTERM.
DAEMON = """(env -i setsid sh -c 'trap "" TERM; echo $$ >daemon; exec sleep 300' >&- 2>&- &)"""


@pytest.fixture(
    params=[sys.executable, REPOSITORY / ".lab/python3.6/bin/python3"], ids=["own", "3.6"]
)
def python(request):
    if not os.path.exists(request.param):
        pytest.skip("there is no Python 3.6; `make lab` installs it")
    return str(request.param)


def with_node(work, argv=None):
    async def main():
        node = await start_agent(HOST, argv or bundle.command(sys.executable), 60)
        try:
            await node.begin(60)
            return await asyncio.wait_for(work(node), 100)
        finally:
            await node.close()

    return asyncio.run(main())


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


def alive(pid):
    return bool((found := processes.entry(pid)) and found.alive)


async def start_job(node, folder, script):
    """The job is named as its folder."""
    rank = Process(0, ("sh", "-c", script), str(folder), str(folder / "log"))
    await node.call(job.start, folder.name, [to_plain(rank)], [str(folder)], {}, [0])


async def pid_in(path):
    await until(lambda: path.exists() and path.read_text())
    return int(path.read_text())


def test_calls_take_arguments_as_the_function_does(tmp_path, python):
    async def work(node):
        path = str(tmp_path / "é")
        await node.call(files.write, path, b"\0\xff123")
        with pytest.raises(CallError, match="No such file"):
            await node.call(files.read, path + "x")
        return await node.call(files.read, path, 1, size=3), await node.call(files.read, path, 9)

    assert with_node(work, bundle.command(python)) == (b"\xff12", b"")


def test_a_module_in_a_new_sub_package_needs_no_list(tmp_path, python):
    shutil.copytree(Path(muster.__file__).parent, tmp_path / "muster")
    folder = tmp_path / "muster/agent/more/deeper"
    folder.mkdir(parents=True)
    (folder.parent / "__init__.py").write_text("")
    (folder / "__init__.py").write_text("WORD = 'é'")
    (folder / "new.py").write_text(
        "from ...runtime import native\nfrom . import WORD\n"
        "def say(n): return native.fsencode(WORD * n)"
    )
    program = f"""if True:
        import asyncio
        from muster.agent.more.deeper import new
        from muster.core.cluster import Host
        from muster.fleet import bundle, transport

        async def main():
            node = await transport.start_agent(Host("a", "a"), bundle.command({python!r}), 60)
            print(await node.call(new.say, 2))
            await node.close()

        asyncio.run(main())
    """
    said = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    assert said == f"{'éé'.encode()!r}\n"


def test_two_jobs_are_stopped_apart_and_the_rest_ends_with_the_agent(tmp_path, python):
    async def work(node):
        exits = []
        node.subscribe(events.RankExit, exits.append)
        for name, end in (("a", "exit 3"), ("b", "exit 0"), ("c", "exec sleep 300")):
            await start_job(node, tmp_path / name, f"{DAEMON}; {end}")
        daemons = [await pid_in(tmp_path / name / "daemon") for name in "abc"]
        await until(lambda: len(exits) == 2)
        assert sorted((one.job, one.status) for one in exits) == [("a", 3), ("b", 0)]
        ((_, rank),) = await node.call(job.pids, "c")
        assert await node.call(job.stop, "a", 0.1) == []
        assert [*map(alive, daemons), alive(rank)] == [False, True, True, True]
        assert await node.call(job.stop, "c", 0.1) == []
        assert [*map(alive, daemons), alive(rank)] == [False, True, False, False]
        assert exits[2][:4] == ("c", 0, -signal.SIGTERM, True)
        return daemons[1]

    assert not alive(with_node(work, bundle.command(python)))


def test_a_rank_that_cannot_start_or_kills_its_parent_is_a_failure(tmp_path):
    async def work(node):
        exits = []
        node.subscribe(events.RankExit, exits.append)
        rank = Process(0, ("no-such-program",), "/", str(tmp_path / "log"))
        with pytest.raises(CallError, match="no-such-program"):
            await node.call(job.start, "a", [to_plain(rank)], [], {}, [])
        await start_job(node, tmp_path / "b", "echo $$ >pid; sleep .1; kill -9 $PPID; sleep 300")
        await until(lambda: exits)
        await node.call(job.stop, "b", 0.1)
        return exits[0].status, alive(await pid_in(tmp_path / "b/pid"))

    assert with_node(work) == (-signal.SIGKILL, False)


def test_each_subscriber_hears_until_it_leaves(tmp_path):
    async def work(node):
        first, second, lost = [], [], []
        node.subscribe(events.RankExit, lambda event: 1 / 0)
        leave = node.subscribe(events.RankExit, lambda event: first.append(event.job))
        node.subscribe(events.RankExit, lambda event: second.append(event.job))
        node.subscribe(Lost, lost.append)
        await start_job(node, tmp_path / "a", "true")
        await until(lambda: second)
        leave()
        await start_job(node, tmp_path / "b", "true")
        await until(lambda: len(second) == 2)
        await node.close()
        return first, second, [event.error.host for event in lost]

    assert with_node(work) == (["a"], ["a", "b"], ["here"])


def test_broken_connections_lose_and_double_nothing_in_either_direction(python):
    # The shell and the cats stand for ssh and sshd, and take what is under way with them.
    argv = ["sh", "-c", 'cat | setsid "$@" | cat', "sh", *bundle.command(python)]
    chance = random.Random(0)
    pieces = [chance.randbytes(chance.randrange(1, 200_000)) for _ in range(200)]

    async def main():
        node, notes, heard = await start_agent(HOST, argv, 60), [], bytearray()
        backup = BackupConnection(node, lambda time: start_agent(HOST, argv, time), notes.append)
        node.reconnect, node.resumable = backup.establish, True
        await node.begin(60)
        program = Program(node, ["sh", "-c", "cat; exit 5"], heard.extend)
        for piece in pieces:
            program.write(piece)
        try:
            for breaks in range(1, 6):
                await until(lambda n=breaks: len(heard) > n * 2_000_000 and len(notes) == n - 1)
                os.killpg(node.link._process.pid, signal.SIGKILL)
            status = await program.finish(60)
        finally:
            await node.close()
        assert not processes.is_running(**node.agent)
        return status, len(notes), heard == b"".join(pieces)

    assert asyncio.run(asyncio.wait_for(main(), 100)) == (5, 5, True)


def test_two_callers_at_once_get_one_connection():
    async def main():
        async with Fleet(Cluster((HOST,))) as fleet:
            one, other = await asyncio.gather(fleet.connect(HOST), fleet.connect(HOST))
            await one.close()
            again = await asyncio.gather(fleet.connect(HOST), fleet.connect(HOST))
            return one is other, again[0] is again[1], again[0] is one

    assert asyncio.run(main()) == (True, True, False)


def test_a_run_that_starts_again_ends_its_own_waiting_agent_and_no_other(tmp_path):
    argv = ["sh", "-c", 'cat | setsid "$@" | cat', "sh", *bundle.command(sys.executable)]

    async def start(node, name):
        env = {"MUSTER_RUN_DIR": str(tmp_path / name)}
        rank = Process(0, ("sleep", "300"), "/", str(tmp_path / "log"), env)
        await node.call(job.start, name, [to_plain(rank)], [], {}, [])
        return (await node.call(job.pids, name))[0][1]

    def waits(name):
        notes = Path(private_folder("agent")).iterdir()
        return any(str(tmp_path / name) in read(str(note)) for note in notes)

    async def work(node):
        old = await start_agent(HOST, argv, 60)
        old.resumable = True
        await old.begin(60)
        rank = await start(old, "a")
        os.killpg(old.link._process.pid, signal.SIGKILL)
        try:
            await until(lambda: waits("a"))
            await start(node, "b")
            spared = alive(rank)
            await start(node, "a")
            return spared, alive(rank)
        finally:
            await old.close(0)
            processes.end_agent(**old.agent)

    assert with_node(work) == (True, False)

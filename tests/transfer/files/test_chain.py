"""The relay between agents on loopback, each with a home of its own."""

import asyncio
import os
import random
import signal
import sys
import threading

import pytest

from muster.agent.runtime import wire
from muster.agent.transfer.relay.packets import worth_deflating
from muster.core.cluster import Host
from muster.core.errors import HostError
from muster.fleet import bundle, tasks
from muster.fleet.transport import start_agent
from muster.transfer.files.copy import copy_listing
from muster.transfer.files.diff import Options
from muster.transfer.files.listing import list_source
from muster.transfer.files.payload import _Reader
from muster.transfer.relay import broadcast
from muster.transfer.relay.payload import TransferContext

NAMES = ("a", "b", "c", "d")


def sync(folder, on_progress=lambda nodes: None, source="source", **more):
    async def start(name):
        (folder / name).mkdir(exist_ok=True)
        host, env = (
            Host(name, name, address="127.0.0.1"),
            {**os.environ, "HOME": str(folder / name)},
        )
        node = await start_agent(host, bundle.command(sys.executable), 60, env)
        await node.begin(60)
        return node

    async def work():
        nodes = await asyncio.gather(*map(start, NAMES))
        setting = TransferContext(progress=lambda *_: on_progress(nodes))
        try:
            listing = list_source(folder / source)
            return await copy_listing(nodes, listing, "~/copy", Options(), setting, **more)
        finally:
            for node in nodes:
                if not node.lost:
                    os.kill(node.agent["pid"], signal.SIGCONT)
            await asyncio.gather(*(node.close() for node in nodes))

    (folder / "source").mkdir(exist_ok=True)
    return asyncio.run(work())


def test_each_node_gets_just_what_it_lacks(tmp_path):
    files = {f"{number}": os.urandom(number * 100_000) for number in range(6)}
    lacking = {"a": "1", "b": "", "c": "025", "d": "34"}
    for name, gaps in ({"source": ""} | {f"{n}/copy": lacking[n] for n in NAMES}).items():
        (tmp_path / name).mkdir(parents=True)
        for file in files.keys() - set(gaps):
            (tmp_path / name / file).write_bytes(files[file])
    assert {name: one.files for name, one in sync(tmp_path).items()} == {
        name: len(gaps) for name, gaps in lacking.items()
    }
    for name in NAMES:
        assert {file.name: file.read_bytes() for file in tmp_path.glob(f"{name}/copy/*")} == files


def test_links_to_one_shared_file_are_not_one_shared_copy(tmp_path):
    (tmp_path / "new").write_text("newer")
    (tmp_path / "shared").write_text("old")
    for name in NAMES:
        (tmp_path / name).mkdir()
        (tmp_path / name / "copy").symlink_to(tmp_path / "shared")
    sync(tmp_path, source="new")
    assert [(tmp_path / name / "copy").read_text() for name in NAMES] == ["newer"] * 4


@pytest.mark.parametrize("step", [1, 7, 5000, 1 << 20])
def test_calls_of_any_size_arrive_whole(step):
    calls = [({"call": "x"}, wire.MARK * times) for times in (0, 2000, 1, 0)]
    stream, decoder = b"".join(b"".join(wire.encode(*call)) for call in calls), wire.Decoder()
    cuts = range(0, len(stream), step)
    assert [call for at in cuts for call in decoder.feed(stream[at : at + step])] == calls


def test_a_piece_is_compressed_only_where_that_saves_time():
    noise = random.Random(0).randbytes(1 << 16)
    pieces = noise, bytes(byte % 64 for byte in noise), b"loss = 1.0\n" * 6000
    for mbit, answers in ((10, "011"), (1000, "001"), (10_000, "000")):
        assert "".join(f"{worth_deflating(p, mbit * 1e6 / 8, 8):d}" for p in pieces) == answers


@pytest.mark.parametrize(("victim", "blow"), [(0, signal.SIGKILL), (1, signal.SIGSTOP)])
def test_a_node_that_dies_or_stalls_holds_up_no_other(tmp_path, monkeypatch, victim, blow):
    monkeypatch.setattr(broadcast, "_IN_COMPANY", 1.5)
    monkeypatch.setattr(broadcast, "_SIGN_OF_LIFE", 2.0)
    pieces, struck, events = _Reader.pieces, threading.Event(), []

    def half_then_the_rest(reader):
        for number, piece in enumerate(pieces(reader)):
            if number == 8:
                struck.wait(60)
            yield piece

    def strike(nodes):
        if not struck.is_set():
            os.kill(nodes[victim].agent["pid"], blow)
            struck.set()

    async def within(node, call, seconds):
        try:
            return await tasks.within(node, call, seconds)
        except tasks.Stalled:
            events.extend(["given up"] * (seconds == broadcast._SIGN_OF_LIFE))
            raise

    monkeypatch.setattr(broadcast, "within", within)
    monkeypatch.setattr(_Reader, "pieces", half_then_the_rest)
    (tmp_path / "source").mkdir()
    (tmp_path / "source/big").write_bytes(data := os.urandom(4 << 20))
    outcomes = sync(tmp_path, strike, on_synced=lambda node: events.append(node.name))
    assert sorted(events[:3]) == sorted({*NAMES} - {NAMES[victim]})
    assert events[3:] == ["given up"] * (blow == signal.SIGSTOP)
    assert isinstance(outcomes.pop(NAMES[victim]), HostError)
    assert all((tmp_path / name / "copy/big").read_bytes() == data for name in outcomes)
    assert not any(isinstance(outcome, HostError) for outcome in outcomes.values())

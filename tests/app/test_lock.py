"""A controller on another machine, whose lock does not reach this one."""

import os
import signal
import subprocess
import sys
import time

import pytest

from muster.store import lock
from muster.store.files import Store

ELSEWHERE = """
import fcntl, pathlib, socket, sys
from muster.store import lock
from muster.store.files import Store
socket.gethostname, fcntl.flock = lambda: sys.argv[2], lambda *_: None
if sys.argv[3] == "local":
    lock._take = lambda *_: "that machine"
print("ready", flush=True)
input()
try:
    with lock.claim(Store(pathlib.Path(sys.argv[1]))):
        print("holding", flush=True)
        input()
except lock.InUse:
    print("refused", flush=True)
"""


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path)


@pytest.fixture
def elsewhere(store):
    started = []

    def start(host="login2", locks="local", go=True):
        argv = [sys.executable, "-c", ELSEWHERE, store.root, host, locks]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        started.append(process := subprocess.Popen(argv, text=True, bufsize=1, **pipes))
        assert process.stdout.readline() == "ready\n"
        if go:
            process.stdin.write("\n")
            assert process.stdout.readline() == "holding\n"
        return process

    yield start
    for process in started:
        process.kill()
        process.communicate()


def age(store):
    os.utime(store.claim_file, (time.time() - 1000,) * 2)


@pytest.mark.parametrize("locks", ["local", "said to be shared"])
def test_it_is_alive_whatever_the_clocks_say(store, elsewhere, locks):
    process = elsewhere(locks=locks)
    age(store)
    assert lock.holder(store) == f"pid {process.pid} on login2"
    with pytest.raises(lock.InUse, match="on login2"), lock.claim(store):
        pass
    process.stdin.write("\n")
    assert process.wait() == 0
    assert not lock.holder(store)


def test_a_stopped_one_is_alive_and_leaves_if_it_is_replaced_at_last(store, elsewhere):
    process = elsewhere()
    process.send_signal(signal.SIGSTOP)
    os.waitpid(process.pid, os.WUNTRACED)
    assert "login2" in lock.holder(store)
    age(store)
    with lock.claim(store):
        process.send_signal(signal.SIGCONT)
        assert process.wait() == 1
        assert "took over" in process.stderr.read()
        assert store.claim_file.read_text() == store.claim_note


def test_where_locks_reach_it_a_dead_one_is_not_waited_for(store, elsewhere):
    process = elsewhere(locks="shared")
    process.kill()
    process.wait()
    assert not lock.holder(store)


def test_of_machines_that_claim_at_once_one_wins(elsewhere):
    processes = [elsewhere(f"login{n}", go=False) for n in range(5)]
    for process in processes:
        process.stdin.write("\n")
    assert sorted(p.stdout.readline().strip() for p in processes) == ["holding"] + ["refused"] * 4


def test_one_of_an_earlier_release_counts_as_alive_except_to_its_successor(store):
    store.claim_file.write_text("pid 5 on login2\n0123\n")
    assert "delete .muster-lock" in lock.holder(store)
    with lock.claim(store, successor=True):
        assert str(os.getpid()) in lock.last_holder(store)


@pytest.mark.parametrize(
    ("mount", "reach"),
    [
        ("nfs4 rw,local_lock=none", True),
        ("nfs rw,local_lock=flock", False),
        ("nfs rw,nolock,local_lock=all", False),
        ("lustre rw,flock", True),
        ("lustre rw,localflock", False),
        ("gpfs rw", False),
    ],
)
def test_which_mounts_share_their_locks(tmp_path, monkeypatch, mount, reach):
    mounts = tmp_path / "mounts"
    mounts.write_text(f"a / nfs rw 0 0\nb /my\\040home {mount} 0 0\nc /my nfs rw 0 0\n")
    monkeypatch.setattr(lock, "_MOUNTS", mounts)
    assert lock._locks_reach_all_machines(tmp_path / "/my home/results") == reach

"""One machine of the lab, with its own network, mounts, name and processes."""

import contextlib
import json
import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

from muster.core.lifecycle import STRICT

USER, UID, HOME = "lab", 23456, "/home/lab"
PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
REPOSITORY = Path(__file__).resolve().parents[2]


def wait_for(condition, seconds=30, what="the condition"):
    """The first true value that `condition` gives."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(0.02)
    return value


def environment(user):
    """What a process starts with on any machine, as the ordinary user or as root."""
    login = {"HOME": HOME, "USER": USER, "LOGNAME": USER} if user else {"HOME": "/tmp"}
    strict = {STRICT: "1"} if STRICT in os.environ else {}
    return {"PATH": PATH, "LANG": "C.UTF-8", **login, **strict}


def children(pid):
    found = []
    for entry in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, IndexError):
            if int(entry.read_text().rpartition(")")[2].split()[1]) == pid:
                found.append(int(entry.parent.name))
    return found


def _first_child(pid):
    listing = Path(f"/proc/{pid}/task/{pid}/children")
    found = listing.read_text().split() if listing.exists() else children(pid)
    return int(found[0]) if found else None


class Machine:
    """It ends when `shut_down` is called or the test run dies, with everything that ran in it."""

    def __init__(self, name, address, folder, etc, visible, hidden=()):
        """`etc` is the content of files under /etc; `visible` are folders that it shares with the
        outside, at the same path."""
        self.name, self.address, self.folder = name, address, folder
        self.home = folder / "home"  # as seen from outside
        for part in ("etc", "etc-work", "home", "tmp"):
            (folder / part).mkdir(parents=True, exist_ok=True)
        (folder / "tmp").chmod(0o1777)
        os.chown(self.home, UID, UID)
        for file, text in etc.items():
            (folder / "etc" / file).write_text(text)
        self._plan = {"name": name, "folder": str(folder), "mounts": self._mounts(visible, hidden)}
        self._started = []
        self.after_shutdown = []  # functions that clear what its namespaces do not take along
        self.boot()

    def _mounts(self, visible, hidden):
        code = {Path(sys.base_prefix).resolve(), Path(sys.prefix).resolve(), REPOSITORY}
        code = {path for path in code if not path.is_relative_to("/usr")}
        # An ordinary user must get to the interpreter, which may live in root's home.
        closed = {up for path in code for up in path.parents if not up.stat().st_mode & 0o001}
        mounts = [
            (str(path), "", False) for path in {*closed, "/home", "/run", "/dev/shm", *hidden}
        ]
        mounts = [mount for mount in mounts if mount[0] != "/tmp"]
        mounts += [("/tmp", str(self.folder / "tmp"), False), (HOME, str(self.home), False)]
        mounts += [(str(path), str(path), True) for path in code]
        mounts += [(str(path), str(path), False) for path in visible]
        return sorted(mounts, key=lambda mount: (len(Path(mount[0]).parts), mount[1]))

    def boot(self):
        namespaces = ["--net", "--mount", "--uts", "--ipc", "--pid", "--mount-proc"]
        inside = [sys.executable, "-IS", Path(__file__).with_name("inside.py")]
        self._unshare = subprocess.Popen(
            ["unshare", *namespaces, "--fork", "--kill-child", *inside, json.dumps(self._plan)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={"PATH": PATH},
            start_new_session=True,
        )
        assert self._unshare.stdout.readline() == b"ready\n", f"{self.name} did not start"
        self.pid = _first_child(self._unshare.pid)
        self._namespace = os.readlink(f"/proc/{self.pid}/ns/pid")
        self.sh("ip link set lo up")

    def path(self, path):
        """A path of this machine's, as it can be reached from outside."""
        return Path(f"/proc/{self.pid}/root{path}")

    def argv(self, command, user=False, cwd="/"):
        """What runs `command` on this machine, as root or as the ordinary user."""
        enter = ["nsenter", "-t", str(self.pid), "-n", "-m", "-u", "-i", "-p"]
        become = ["setpriv", f"--reuid={UID}", f"--regid={UID}", "--init-groups"] if user else []
        return [*enter, *become, "env", "-C", str(cwd), *map(str, command)]

    def popen(self, command, user=False, cwd="/", env=None, **options):
        """`.inner` of the result is the pid of `command` itself, which is the one to signal."""
        options.setdefault("stdin", subprocess.DEVNULL)
        options.setdefault("start_new_session", True)
        env = environment(user) | (env or {})
        process = _Entered(self.argv(command, user, cwd), env=env, **options)
        self._started = [p for p in self._started if p.poll() is None] + [process]
        return process

    def sh(self, script, user=False, check=True, timeout=120, **options):
        """Run shell text, and return what it printed."""
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        process = self.popen(["bash", "-ec", script], user, **pipes, **options)
        out, errors = process.communicate(timeout=timeout)
        assert not (check and process.returncode), f"{self.name}: {script}\n{out}{errors}"
        return out

    def write(self, path, text, mode=0o644):
        """Write a file as the ordinary user."""
        process = self.popen(
            ["sh", "-ec", f'mkdir -p "${{0%/*}}"; cat >"$0"; chmod {mode:o} "$0"', path],
            user=True,
            stdin=subprocess.PIPE,
        )
        process.communicate(text.encode())
        assert process.returncode == 0

    def processes(self):
        """The ordinary user's living processes here: the command line, by the pid outside."""
        found = {}
        for entry in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                mine = f"\nUid:\t{UID}\t" in (entry / "status").read_text()
                if mine and os.readlink(entry / "ns/pid") == self._namespace:
                    words = (entry / "cmdline").read_bytes().decode(errors="replace").split("\0")
                    if words[0]:
                        found[int(entry.name)] = shlex.join(words[:-1] or words)
        return found

    def shut_down(self):
        self._unshare.stdin.close()  # PID 1 leaves, and the kernel kills all the others
        for process in (*self._started, self._unshare):
            process.wait(60)
        self._unshare.stdout.close()
        while self.after_shutdown:
            self.after_shutdown.pop()()


class _Entered(subprocess.Popen):
    @property
    def inner(self):
        return wait_for(lambda: _first_child(self.pid), what="nsenter to fork")

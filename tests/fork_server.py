"""Imports Muster once, then forks a `muster` command for each request of `forked.run`."""

import ctypes
import gc
import importlib
import json
import os
import pkgutil
import runpy
import signal
import socket
import sys

_OTHER_PROGRAMS = ("muster.__main__", "muster.agent.", "muster.launch.shim", "muster.examples.")
_PR_SET_DUMPABLE = 4


def preload():
    import muster
    from muster.config.fields import Section

    gc.disable()
    for module in pkgutil.walk_packages(muster.__path__, "muster."):
        if not module.name.startswith(_OTHER_PROGRAMS):
            importlib.import_module(module.name)
    kinds = Section.__subclasses__()
    while kinds:  # pydantic would build each at its first use
        kind = kinds.pop()
        kind.model_rebuild()
        kinds += kind.__subclasses__()
    fill_caches()
    gc.freeze()
    gc.enable()


def fill_caches():
    """Only those that depend on nothing but Muster's own files."""
    from muster.app import archive
    from muster.config import values, yamlfile
    from muster.diagnosis import signatures
    from muster.fleet import bundle
    from muster.launch import workloads

    archive.name()
    archive.content()
    bundle.payload()
    workloads.archive()
    signatures.recognise("")
    yamlfile.parse(values.Text("a: [1, no, true]"))  # ruamel compiles its patterns at first use


def serve():
    """Returns only in a fork, with the descriptors of its request, output and errors."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that the kernel reaps them
    with socket.socket(fileno=os.dup(0)) as requests:
        while descriptors := socket.recv_fds(requests, 1, 3)[1]:
            if not os.fork():
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                return descriptors
            for descriptor in descriptors:
                os.close(descriptor)
    os._exit(0)


def libc(name, *arguments):
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), name)


def enter(pid):
    """As `Machine.argv` does with nsenter. The mounts come last, since /proc changes with them."""
    for kind in ("ipc", "uts", "net", "pid", "mnt"):
        with open(f"/proc/{pid}/ns/{kind}") as namespace:
            libc("setns", namespace.fileno(), 0)


def become(user, uid):
    os.setsid()
    os.initgroups(user, uid)
    os.setgid(uid)
    os.setuid(uid)
    libc("prctl", _PR_SET_DUMPABLE, 1, 0, 0, 0)  # as after an exec, or /proc/self stays root's


def run_command(caller, *streams):
    for number, descriptor in enumerate([os.open(os.devnull, os.O_RDONLY), *streams]):
        os.dup2(descriptor, number)
        os.close(descriptor)
    # The old objects remember that they could seek.
    sys.stdout = sys.__stdout__ = os.fdopen(1, "w", closefd=False)
    sys.stderr = sys.__stderr__ = os.fdopen(2, "w", 1, errors="backslashreplace", closefd=False)
    with open(caller, closefd=False) as file:
        request = json.loads(file.readline())
    if login := request.get("login"):
        enter(login["pid"])
    if pid := os.fork():  # only a child gets into the machine's own process ids
        os.write(caller, b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        os._exit(0)
    os.close(caller)
    if login:
        become(login["user"], login["uid"])
    signal.alarm(request["timeout"])
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])
    sys.argv[1:] = request["arguments"]
    runpy.run_module("muster", run_name="__main__")


if __name__ == "__main__":
    preload()
    run_command(*serve())

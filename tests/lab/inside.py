"""Runs as PID 1 of a new machine: gives it its own files, then waits for its input to end."""

import ctypes
import json
import os
import socket
import sys

BIND_TREE, REMOUNT_READ_ONLY = 4096 | 16384, 32 | 4096 | 1
libc = ctypes.CDLL(None, use_errno=True)


def mount(source, target, kind="", flags=0, options=""):
    if libc.mount(source.encode(), target.encode(), kind.encode(), flags, options.encode()):
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number), target)


def main(plan):
    socket.sethostname(plan["name"])
    # Opened first, since the mounts below cover the paths that lead to them.
    held = {source: os.open(source, os.O_PATH) for _, source, _ in plan["mounts"] if source}
    layers = f"lowerdir=/etc,upperdir={plan['folder']}/etc,workdir={plan['folder']}/etc-work"
    mount("overlay", "/etc", "overlay", 0, layers)
    mount("sysfs", "/sys", "sysfs")  # so that it shows this machine's interfaces
    for target, source, read_only in plan["mounts"]:
        os.makedirs(target, exist_ok=True)
        if source:
            mount(f"/proc/self/fd/{held[source]}", target, flags=BIND_TREE)
            if read_only:
                mount("", target, flags=REMOUNT_READ_ONLY)
        else:
            mount("tmpfs", target, "tmpfs", 0, "mode=1777" if target == "/dev/shm" else "mode=755")
    os.makedirs("/run/sshd")
    os.chdir("/")
    # bash reaps the orphans that fall to PID 1.
    os.execv("/bin/bash", ["lab-init", "-c", "echo ready; while read -r _; do :; done"])


main(json.loads(sys.argv[1]))

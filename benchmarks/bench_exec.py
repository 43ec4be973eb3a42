"""`muster exec true` on 64 hosts with real sshd servers, beside `pdsh -R ssh -f 64 true`.

Both run as an ordinary user, with the same key and known_hosts. Before each first time, Muster's
shared connections are closed. pdsh has ssh's defaults, and so logs in afresh every time. A figure
is the median of the rounds' own ratios, since the machine's speed drifts.
"""

import shutil
import statistics
import subprocess

from harness import report, seconds
from lab import Lab
from lab.machine import UID
from project import finish

HOSTS, ROUNDS = 64, 9
NAMES = f"n[1-{HOSTS}]"


def main():
    with Lab(hosts=HOSTS) as lab:
        lab.shared.joinpath("cluster.yaml").write_text(f"hosts: {NAMES}\n")

        def pdsh():
            argv = ["pdsh", "-S", "-R", "ssh", "-f", str(HOSTS), "-w", NAMES, "true"]
            assert lab.controller.popen(argv, user=True, stdout=subprocess.DEVNULL).wait() == 0

        def muster():
            finish(lab.muster("exec", "-w", NAMES, "true", cwd=lab.private))

        def with_file():
            finish(lab.muster("exec", "true", cwd=lab.shared))

        def disconnect():
            sockets = f"/tmp/muster-ssh-{UID}"
            close = f'for at in {sockets}/*; do ssh -S "$at" -O exit any; done'
            lab.controller.sh(close, user=True, check=False)
            shutil.rmtree(lab.controller.path(sockets))

        rounds = []
        for _ in range(1 + ROUNDS):
            rounds.append([seconds(function) for function in (pdsh, muster, muster, with_file)])
            disconnect()
    peer, first, again, filed = zip(*rounds[1:], strict=True)
    for how, taken, target in (
        ("the first time", first, 1.15),
        ("repeated", again, 0.35),
        ("repeated, with a cluster file", filed, 0.35),
    ):
        ratios = [ours / theirs for ours, theirs in zip(taken, peer, strict=True)]
        detail = (
            f"{statistics.median(taken):.2f} s against {statistics.median(peer):.2f} s; "
            f"rounds from {min(ratios):.2f}x to {max(ratios):.2f}x"
        )
        what = f"`exec true` on {HOSTS} hosts against pdsh, {how}"
        report(what, statistics.median(ratios), at_most=target, detail=detail)


if __name__ == "__main__":
    main()

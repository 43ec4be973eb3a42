"""`muster sync` and `muster image copy` beside rsync and `docker save | ssh docker load`.

All run as an ordinary user on hosts with real sshd servers. For the 100 MB and the image, every
machine sends and receives at 100 Mbit/s. The 500 MB and the unchanged tree, of 20,000 files in
200 folders, have no limit on the links, so the processors set their pace. The files are random, so
that compression gains nothing. The image is a quarter random and otherwise text, and the peer sends
it as it is, as people do. Muster keeps its ssh connections between commands, as it does for its
users; the peers have ssh's defaults.
"""

import os
import statistics
import sys
from pathlib import Path

from harness import report, seconds, side_by_side
from lab import Lab
from lab.engines import load_image, start_docker
from lab.links import Links
from project import finish

MBIT, ROUNDS = 100, 2


def on_each(lab, names, script):
    """Shell text on the controller, at once for each `$host`."""
    jobs = "".join(f"(host={name}; {script}) & pids+=($!); " for name in names)
    lab.controller.sh(
        f'set -o pipefail; {jobs}for p in "${{pids[@]}}"; do wait $p; done', user=True
    )


def muster(lab, *arguments):
    finish(lab.muster(*arguments, cwd=lab.private))


def compare(what, ours, peer, target):
    report(what, ours / peer, at_most=target, detail=f"{ours:.2f} s against {peer:.2f} s")


def shaped(lab):
    links = Links(lab)
    for name in ("ctl", *(host.name for host in lab.hosts)):
        links.slow_host(name, MBIT)
    return links


def copy_random(lab, megabytes, hosts):
    """The median seconds of `sync` to these hosts, and of rsync to one."""
    (lab.private / "data").mkdir(exist_ok=True)
    with (lab.private / "data/big").open("wb") as file:
        file.writelines([os.urandom(1_000_000)] * megabytes)
    rounds = []
    for _ in range(ROUNDS):
        peer = seconds(lambda: on_each(lab, ["n1"], f"rsync -a {lab.private}/data/ $host:peer"))
        lab["n1"].sh("rm -rf ~/peer", user=True)
        rounds.append((seconds(lambda: muster(lab, "sync", "data", "~/ours", "-w", hosts)), peer))
        for host in lab.hosts:
            host.sh("rm -rf ~/ours", user=True)
    return map(statistics.median, zip(*rounds, strict=True))


def large_file(lab):
    with shaped(lab):
        medians = copy_random(lab, 100, "n[1-8]")
    compare("`sync` of 100 MB to 8 hosts against rsync to one", *medians, 1.5)


def fast_link(lab):
    what = "`sync` of 500 MB to one host against rsync, with no limit on the link"
    compare(what, *copy_random(lab, 500, "n1"), None)


def unchanged_tree(lab):
    for number in range(20_000):
        file = lab.private / f"tree/{number % 200}/{number}.py"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"x = {number}\n")
    names = [host.name for host in lab.hosts]
    times = side_by_side(
        {
            "muster": lambda: muster(lab, "sync", "tree", "~/tree", "-w", "n[1-8]"),
            "rsync": lambda: on_each(lab, names, f"rsync -a {lab.private}/tree/ $host:tree"),
        }
    )
    what = "`sync` of an unchanged tree of 20,000 files against rsync to each of 8 hosts"
    compare(what, times["muster"], times["rsync"], 1)


def image(lab):
    hosts, names = lab.hosts[:4], ["n1", "n2", "n3", "n4"]
    start_docker(lab.controller, *hosts)
    text = b"".join(file.read_bytes() for file in sorted(Path(os.__file__).parent.glob("*.py")))
    files = {"weights": os.urandom(15_000_000), "code": (text * 20)[:45_000_000]}
    load_image([lab.controller], "bench:1", files)
    with shaped(lab):
        peer = seconds(lambda: on_each(lab, names, "docker save bench:1 | ssh $host docker load"))
        for host in hosts:
            host.sh("docker rmi bench:1")
        ours = seconds(lambda: muster(lab, "image", "copy", "bench:1", "-w", "n[1-4]"))
    compare("`image copy` of 62 MB to 4 hosts against `docker save` over ssh", ours, peer, 0.5)


def main():
    with Lab(hosts=8) as lab:
        for part in (large_file, fast_link, unchanged_tree, image):
            if part.__name__ in sys.argv or len(sys.argv) == 1:
                part(lab)


if __name__ == "__main__":
    main()

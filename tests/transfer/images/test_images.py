"""`muster image`, and the image of a run, with real Docker and Podman."""

import gzip
import os
import re
import subprocess
import sys
import time
from pathlib import Path

from lab.engines import image_archive, load_image, python_mounts, write_context
from lab.links import Links
from lab.machine import wait_for
from project import finish

ENGINE = {"ctl": "docker", "n1": "docker", "n2": "docker", "n3": "podman", "n4": "podman"}
HOSTS = ("n1", "n2", "n3", "n4")


def give(lab, name, tag, files):
    return load_image([lab[name]], tag, files, ENGINE[name])


def read_in(lab, name, tag, path):
    return lab[name].sh(f"{ENGINE[name]} run --rm --network host {tag} cat {path}", user=True)


def hows(done):
    return {host: one.get("how") for host, one in done.json["hosts"].items()}


def received(lab, name):
    return int(lab[name].sh("cat /sys/class/net/eth0/statistics/rx_bytes"))


def test_an_image_is_built_once_and_a_second_copy_sends_nothing(engines, site):
    write_context(site, steps="ARG WORD\nARG DIGITS\nRUN echo $WORD ${#DIGITS} > /word\n")
    arguments = "--build-arg", "WORD=two words", "--build-arg", "DIGITS"
    env = {"DIGITS": "0123456789"}
    built = site.muster("image", "build", "image", "-t", "built", *arguments, "--json", env=env)
    assert hows(built) == dict.fromkeys(HOSTS, "copied from this machine")
    assert len({one["id"] for one in built.json["hosts"].values()}) == 1
    assert {read_in(engines, name, "built", "/word") for name in ("n2", "n4")} == {"two words 10\n"}

    before = received(engines, "n2")
    assert "n[1-4]: built:latest is" in site.muster("image", "copy", "built").out
    assert received(engines, "n2") - before < 400_000  # the agent; the image is over 1 MB packed


def test_a_build_secret_reaches_its_step_and_stays_out_of_the_image(engines, site):
    step = "RUN --mount=type=secret,id=PIP cat /run/secrets/PIP; wc -c </run/secrets/PIP >/size\n"
    write_context(site, steps=step)
    words, env = ("image", "build", "image", "-t", "quiet", "--secret", "PIP"), {"PIP": "made-up-1"}
    done = site.muster(*words, "-w", "n3", "--on", "n3", env=env)
    assert read_in(engines, "n3", "quiet", "/size") == "9\n"
    kept = engines["n3"].sh("podman history --no-trunc quiet; podman inspect quiet", user=True)
    assert "<secret>" in done.text
    assert "made-up-1" not in done.text + kept
    assert "buildx" in site.muster(*words, "-w", "n1", "--on", "n1", env=env, status=1).text


def test_a_host_builds_from_a_copy_of_the_context(engines, site):
    write_context(site, steps="COPY note /note\n")
    site.write("image/note", "from n3")
    site.write("image/huge/data", "x")
    site.write("image/.dockerignore", "huge\nDockerfile\n")
    done = site.muster(
        "image", "build", "image", "-t", "there:1", "--on", "n3", "-w", "n1,n3", "--json"
    )
    assert hows(done) == {"n1": "copied from n3", "n3": "built"}
    assert read_in(engines, "n1", "there:1", "/note") == "from n3"
    assert not list(engines["n3"].home.glob(".cache/muster/builds/*/context/huge"))


def test_a_failed_build_shows_the_end_of_its_output(site):
    write_context(site, steps="RUN echo no such $((6 * 7)) package; exit 3\n")
    done = site.muster("image", "build", "image", "-t", "bad", "--on", "n2", "-w", "n1", status=1)
    assert "no such 42 package" in done.err.partition("n2 could not build bad:latest")[2]


def test_a_tag_that_differs_is_listed_stops_a_run_and_is_mended(engines, site):
    good = give(engines, "n1", "job:1", {"v": "good"})
    give(engines, "n3", "job:1", {"v": "stale"})
    (entry,) = site.muster("image", "list", "job:1", "--json", status=1).json["images"]
    assert (entry["state"], entry["missing"]) == ("differs", ["n2", "n4"])
    assert [one["hosts"] for one in entry["ids"]] == [["n1"], ["n3"]]
    rows = [line.split() for line in site.muster("image", "list").out.splitlines()]
    assert [row[-1] for row in rows if row[:2] == ["job:1", "differs"]] == ["n1", "n3"]
    assert "Choose one with --from" in site.muster("image", "copy", "job:1", status=2).err

    site.experiment(container={"image": "job:1", "workdir": "/"}, run="cat /v")
    (run,) = site.run("-w", "n1,n3", "--json", status=1).runs
    assert (run["failure"]["host"], run["failure"]["cause"]) == ("n3", "environment")
    assert not site.log(run["id"]).exists()

    mended = site.muster("image", "copy", "job:1", "--from", "n1", "-w", "n3", "--json")
    assert hows(mended) == {"n3": "copied from n1"}
    (run,) = site.run("-w", "n[1-3]", "--json").runs  # n2 gets its copy now
    assert site.record(run["id"])["image_id"] == good
    assert [site.log(run["id"], rank).read_text() for rank in range(3)] == ["good"] * 3


def test_a_stalled_host_holds_up_no_other_and_gets_the_same_image(engines, site):
    site.write("cluster.yaml", "hosts: n[1-2]\nssh: {options: [ConnectTimeout=120]}")
    write_context(site, steps="RUN cat /proc/sys/kernel/random/uuid > /once\n")
    engines.end_user_processes()
    with engines.stalled(engines["n1"]):
        process = site.start("image", "build", "image", "-t", "late:1", "--no-cache", "--json")
        wait_for(lambda: engines["n2"].sh("docker images -q late:1"), 60, "the image on n2")
    done = finish(process)
    assert hows(done) == {"n1": "copied from n2", "n2": "copied from this machine"}
    assert len({one["id"] for one in done.json["hosts"].values()}) == 1


def test_an_image_that_a_late_host_has_is_used_and_never_replaced_unasked(engines, site):
    site.write("cluster.yaml", "hosts: n[1-2]\nssh: {options: [ConnectTimeout=120]}")
    give(engines, "n1", "theirs:1", {"v": "n1's"})
    give(engines, "n2", "theirs:1", {"v": "n2's"})
    give(engines, "n1", "only:1", {"v": "n1's"})
    engines.end_user_processes()
    with engines.stalled(engines["n1"]):
        both, only = (site.start("image", "copy", tag, "--json") for tag in ("theirs:1", "only:1"))
        time.sleep(5)  # nothing shows that they have gone on; the outcome is no worse if not
    assert hows(finish(only)) == {"n1": "unchanged", "n2": "copied from n1"}
    assert both.wait(60) in (1, 2)
    assert re.search("differs|does not agree", "".join(both.communicate()))
    assert read_in(engines, "n1", "theirs:1", "/v") == "n1's"


def test_a_finished_run_counts_until_its_image_changes(engines, site):
    give(engines, "ctl", "again:1", {"v": "first"})
    site.write("cluster.yaml", "hosts: n2")
    site.write("show.sh", "cat /v")
    site.experiment(container="again:1", sync=True, run="sh show.sh")
    (run,) = site.run("--json").runs
    assert "1 finished run reused" in site.run().err
    second = give(engines, "n2", "again:1", {"v": "second"})
    assert "have changed: the image" in site.run().err
    assert site.log(run["id"]).read_text() == "second"
    assert site.record(run["id"])["image_id"] == second
    assert "1 finished run reused" in site.run().err
    give(engines, "ctl", "again:1", {"v": "rebuilt here"})
    site.run()
    assert site.log(run["id"]).read_text() == "rebuilt here"


def test_an_archive_is_loaded_and_a_host_that_has_the_id_only_gets_the_tag(engines, site):
    image, archive = image_archive("saved:1", {"v": "saved"})
    site.write("saved.tar.gz", gzip.compress(archive, 1))
    give(engines, "n2", "other:1", {"v": "saved"})
    done = site.muster("image", "copy", "saved.tar.gz", "-w", "n[1-3]", "--json")
    copied = "copied from saved.tar.gz"
    assert hows(done) == {"n1": copied, "n2": "tagged", "n3": copied}
    assert {one["id"] for one in done.json["hosts"].values()} == {image}
    assert read_in(engines, "n3", "saved:1", "/v") == "saved"


def test_a_failed_copy_leaves_the_earlier_image(engines, site):
    for name in ("n1", "n3"):
        give(engines, name, "kept:1", {"v": "old"})
    archive = image_archive("kept:1", {"v": "new", "bulk": os.urandom(8 << 20)})[1]
    site.write("whole.tar", archive)
    site.write("damaged.tar", archive[:5_000_000] + b"damage" + archive[5_000_006:])
    done = site.muster("image", "copy", "damaged.tar", "-w", "n1,n3", status=1)
    assert "n1 says: docker load failed" in done.err and "n3 says: podman load failed" in done.err

    with Links(engines) as links:
        links.slow_host("ctl", 16)
        before = received(engines, "n3")
        copy = site.start("image", "copy", "whole.tar", "-w", "n1,n3")
        wait_for(lambda: received(engines, "n3") > before + 2_000_000)
        os.kill(copy.inner, 2)
        finish(copy, 130)
    assert [read_in(engines, name, "kept:1", "/v") for name in ("n1", "n3")] == ["old", "old"]


def test_each_mistake_names_the_host(engines, site):
    done = site.muster("image", "copy", "absent:1", "--from", "n2", "-w", "n1", status=1)
    assert "n2 has no image absent:1" in done.err
    done = site.muster("image", "copy", "absent:1", "-w", "n1,n3", "--json", status=1)
    assert "n3 has no image absent:1" in done.json["hosts"]["n3"]["error"]

    give(engines, "ctl", "some:1", {"v": "some"})
    socket = engines["n2"].path("/run/docker.sock")
    socket.chmod(0o600)
    try:
        done = site.muster("image", "copy", "some:1", "-w", "n1,n2", status=1)
    finally:
        socket.chmod(0o660)
    assert "n2 gives this user no permission on Docker's socket" in done.err
    assert "n1: some:1 is" in done.out


def test_hosts_that_cannot_reach_the_registry_get_a_copy(engines, site):
    tag = "127.0.0.1:5000/base:1"  # which only n2 has on its loopback
    image, archive = image_archive(tag, {"v": "pulled"})
    (engines.shared / "base.tar").write_bytes(archive)
    argv = [
        sys.executable,
        Path(__file__).with_name("registry.py"),
        engines.shared / "base.tar",
        5000,
    ]
    registry = engines["n2"].popen(argv, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    with registry.stdout:
        assert registry.stdout.readline() == b"ready\n"
    done = site.muster("image", "pull", tag, "-w", "n1,n2", "--json")
    assert hows(done) == {"n1": "copied from n2", "n2": "pulled"}
    done = site.muster("image", "pull", tag, "--once", "-w", "n2,n1,n3", "--json")
    assert hows(done) == {"n2": "unchanged", "n1": "unchanged", "n3": "copied from n2"}
    assert {one["id"] for one in done.json["hosts"].values()} == {image}
    done = site.muster("image", "pull", "127.0.0.1:5000/base:2", "-w", "n2", status=1)
    assert "n2 cannot pull the image 127.0.0.1:5000/base:2" in done.err


def test_a_torch_job_runs_in_an_image_that_was_built_and_copied(site):
    write_context(
        site, steps="RUN ln -s usr/lib /lib; ln -s usr/lib64 /lib64; mkdir -m 1777 /tmp\n"
    )
    site.muster("image", "build", "image", "-t", "torch:1", "--on", "n1", "-w", "n1,n3")
    site.write(
        "train.py",
        """
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.all_reduce(total := torch.ones(1))
        print("total", int(total))
        dist.destroy_process_group()
        """,
    )
    container = {"image": "torch:1", "mounts": python_mounts()}
    site.experiment(container=container, sync=True, run=f"{sys.executable} train.py")
    (run,) = site.run("-w", "n1,n3", "--json").runs
    assert all("total 2" in site.log(run["id"], rank).read_text() for rank in (0, 1))

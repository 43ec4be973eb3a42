"""`muster sync` to real hosts, and what befalls them on the way."""

import hashlib
import os
import pty
import signal
import tempfile
from pathlib import Path

import pytest

from lab.links import Links
from lab.machine import HOME, REPOSITORY, UID, wait_for
from project import Project, finish

SIZE = 6 << 20
ALL = "-w", "n[1-4]"
# A host without power never answers, so waiting for it longer would show no more.
IMPATIENT = """
    from muster.transfer.relay import broadcast
    broadcast._IN_COMPANY, broadcast._SIGN_OF_LIFE = 3.0, 2.0
"""


def counted(machine, direction):
    return int(machine.sh(f"cat /sys/class/net/eth0/statistics/{direction}_bytes"))


def data_set(project, size=SIZE):
    return project.write("data/big", os.urandom(size)).read_bytes()


def paths(project):
    return "data", f"~/{project.folder.name}/data"


def copy_on(host, project, name="data/big"):
    return host.home / project.folder.name / name


def under_way(host, project):
    parts = copy_on(host, project, "data").glob(".muster-part-*")
    return any(part.stat().st_size > SIZE / 3 for part in parts)


def test_the_bytes_leave_the_sender_once(lab, unshared):
    data, before = data_set(unshared), counted(lab.controller, "tx")
    hosts = unshared.muster("sync", *paths(unshared), *ALL, "--json").json["hosts"]
    assert counted(lab.controller, "tx") - before < 1.3 * SIZE
    assert {(one["status"], one["bytes"]) for one in hosts.values()} == {("changed", SIZE)}
    assert all(copy_on(host, unshared).read_bytes() == data for host in lab.hosts)
    assert (
        unshared.muster("sync", *paths(unshared), *ALL).out
        == f"n[1-4]: {paths(unshared)[1]} is up to date\n"
    )
    wait_for(lambda: not lab.job_processes())


def test_a_destination_may_lead_out_of_home(lab, unshared):
    data = data_set(unshared, 10)
    around = f"~/../{HOME.rpartition('/')[2]}/{unshared.folder.name}/data"
    unshared.muster("sync", "data", around, "-w", "n1")
    assert copy_on(lab.hosts[0], unshared).read_bytes() == data


def test_the_destination_is_the_source_s_path_by_default(lab, unshared):
    lab.controller.write(f"{HOME}/notes/one", "text")
    unshared.muster("sync", f"{HOME}/notes", "-w", "n1")
    assert (lab["n1"].home / "notes/one").read_text() == "text"
    done = unshared.muster("sync", f"{HOME}/notes", "/notes", "-w", "n1", status=1)
    assert "n1 says: Permission denied: /notes" in done.err


def test_a_shared_file_system_gets_one_copy_or_none(lab, shared):
    data, before = data_set(shared), sum(counted(host, "rx") for host in lab.hosts)
    assert "is the source itself" in shared.muster("sync", "data", *ALL).out
    assert "shared with n1" in shared.muster("sync", "data", "copy", *ALL).out
    assert sum(counted(host, "rx") for host in lab.hosts) - before < 1.5 * SIZE
    assert (shared.folder / "copy/big").read_bytes() == data
    assert not list(shared.folder.rglob(".muster-*"))


def test_hosts_that_cannot_reach_each_other_get_direct_copies(lab, unshared):
    data = data_set(unshared)
    with Links(lab) as links:
        links.block_pair("n1", "n2")
        links.block_pair("n2", "n3", "reject")
        assert "direct copies for n[2-3]" in unshared.muster("sync", *paths(unshared), *ALL).err
    assert all(copy_on(host, unshared).read_bytes() == data for host in lab.hosts)


def test_an_interrupted_copy_resumes_and_shows_a_bar(lab, unshared):
    data = data_set(unshared, 2 * SIZE)  # well above what is under way at the interruption
    screen, terminal = pty.openpty()
    with Links(lab) as links, open(screen, "rb", 0) as shown, open(terminal) as errors:
        links.slow_host("ctl", 32)
        command = unshared.start(
            "sync", *paths(unshared), *ALL, stderr=errors, env={"TERM": "xterm"}
        )
        drawn = bytearray()
        os.set_blocking(screen, False)

        def far_enough():
            drawn.extend(shown.read(1 << 16) or b"")
            return "━".encode() in drawn and under_way(lab["n4"], unshared)

        wait_for(far_enough)
        os.kill(command.inner, signal.SIGINT)
        finish(command, 130)
    assert b"%" in drawn
    assert not any(copy_on(host, unshared).exists() for host in lab.hosts)
    wait_for(lambda: not lab.job_processes())

    before = counted(lab.controller, "tx")
    unshared.muster("sync", *paths(unshared), *ALL)
    assert counted(lab.controller, "tx") - before < len(data) - 0.2 * SIZE
    for host in lab.hosts:
        assert os.listdir(copy_on(host, unshared, "data")) == ["big"]
        assert copy_on(host, unshared).read_bytes() == data


def test_a_full_disk_leaves_the_old_file_and_the_next_host_is_served(lab, unshared):
    data, small = data_set(unshared), lab["n2"]
    small.sh(f"mkdir {HOME}/disk; mount -t tmpfs -o size=1m,uid={UID} tmpfs {HOME}/disk")
    try:
        small.write(f"{HOME}/disk/big", "old")
        done = unshared.muster("sync", "data", "~/disk", *ALL, status=1)
        assert f"n2 says: No space left on device: {HOME}/disk/big" in done.err
        assert small.sh(f"cd {HOME}/disk; ls -A; cat big") == "big\nold"
        assert (lab["n3"].home / "disk/big").read_bytes() == data
    finally:
        small.sh(f"umount -l {HOME}/disk")


def test_a_host_that_dies_is_named_and_a_rerun_completes_it(new_lab):
    lab, project = new_lab, Project(Path(tempfile.mkdtemp(dir=new_lab.private)), new_lab)
    data = data_set(project)
    env = {"PYTHONPATH": str(project.write("site/sitecustomize.py", IMPATIENT).parent)}
    with Links(lab) as links:
        links.slow_host("ctl", 24)
        command = project.start("sync", *paths(project), "-w", "n[1-3]", env=env)
        wait_for(lambda: under_way(lab["n2"], project))
        lab.power_off(lab["n2"])
    done = finish(command, 1)
    assert "muster: n2 " in done.err and "n[1,3]: " in done.out
    assert [copy_on(lab[name], project).read_bytes() for name in ("n1", "n3")] == [data, data]
    lab.power_on(lab["n2"])
    lab.end_user_processes()
    hosts = project.muster("sync", *paths(project), "-w", "n[1-3]", "--json").json["hosts"]
    assert [hosts[name]["files"] for name in hosts] == [0, 1, 0]
    assert copy_on(lab["n2"], project).read_bytes() == data


@pytest.mark.parametrize("workdir", [{}, {"workdir": "~/my code"}])
def test_an_experiment_runs_in_its_copy(lab, unshared, workdir):
    unshared.write(".gitignore", "*.log")
    unshared.write("old.log", "")
    unshared.write("show.sh", "pwd; ls")
    unshared.experiment(sync=True, run="sh show.sh", cluster={"hosts": "n[1-2]"}, **workdir)
    (run,) = unshared.run("--json").runs
    folder, *names = unshared.log(run["id"], 1).read_text().splitlines()
    assert folder.startswith(f"{HOME}/my code" if workdir else f"{HOME}/muster/.muster/code/")
    assert names == ["experiment.yaml", "show.sh"]


def test_an_image_file_is_copied_and_compared_by_its_content(lab, unshared):
    image = unshared.write("job.sif", os.urandom(1 << 16))
    wanted = "sha256:" + hashlib.sha256(image.read_bytes()).hexdigest()

    def copy():
        hosts = unshared.muster("image", "copy", "job.sif", "~/sif", *ALL, "--json").json["hosts"]
        assert {one["id"] for one in hosts.values()} == {wanted}
        return [name for name, one in hosts.items() if one["status"] == "changed"]

    assert len(copy()) == 4
    other = lab["n3"].home / "sif/job.sif"
    other.write_bytes(os.urandom(1 << 16))
    os.utime(other, ns=(0, image.stat().st_mtime_ns))
    assert "differs" in unshared.muster("image", "list", "~/sif/job.sif", *ALL, status=1).out
    assert copy() == ["n3"]


def test_nodes_with_python_3_6_pass_the_bytes_on(lab, unshared):
    python = REPOSITORY / ".lab/python3.6/bin/python"
    if not python.exists():
        pytest.skip("there is no Python 3.6; `make lab` installs it with micromamba or conda")
    data = unshared.write("data/é", os.urandom(1 << 20)).read_bytes()
    unshared.write("cluster.yaml", f"hosts: n[1-2]\nssh: {{python: {python}}}")
    assert "direct copies" not in unshared.muster("sync", *paths(unshared), "--delete").err
    assert copy_on(lab["n2"], unshared, "data/é").read_bytes() == data

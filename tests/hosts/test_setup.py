"""`muster setup`: first contact, trust and the kernel's settings, which are fakes here."""

import asyncio
import os
import pty
import select
from functools import partial

import pytest

from lab import HOME, bare
from lab.machine import UID, wait_for
from muster.hosts import passwords
from muster.hosts.setup import kernel
from project import finish

PREPARE = """
hosts: n[1-3]
prepare:
  trust: true
  hugepages: 15000
  governor: performance
  memlock: 48KiB
  open_files: 2048
  sysctl: {vm.swappiness: 1}
"""
STEPS = ("ssh", "hugepages", "governor", "sysctl", "memlock", "open_files")
WITH_PASSWORD = {"MUSTER_PASSWORD": bare.PASSWORD}
THEIR_KEY = "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAI" + "A" * 43 + " someone@example.org"
PAGES = "/proc/sys/vm/nr_hugepages"


def steps(done):
    return {(step["host"], step["step"]): step for step in done.json["steps"]}


def statuses(done):
    return {key: step["status"] for key, step in steps(done).items()}


def everywhere(status, names=STEPS):
    return {(f"n{number}", step): status for number in (1, 2, 3) for step in names}


def state(lab):
    """Every file that setup may touch, and when it was written."""
    files = [file for machine in lab.machines.values() for file in machine.home.rglob("*")]
    for host in lab.hosts:
        files += [*bare.drop_ins(host), *host.path(bare.CPUS).rglob("*"), host.path(PAGES)]
    return {file: (file.read_bytes(), file.stat().st_mtime_ns) for file in files if file.is_file()}


def type_password(admin, *arguments):
    """Run the command at a terminal, and answer its first question. Returns all that it showed."""
    ours, theirs = pty.openpty()
    os.fchown(theirs, UID, -1)
    process = admin.start(*arguments, stdin=theirs, stderr=theirs)
    shown, typed = b"", False
    while process.poll() is None or select.select([ours], [], [], 0)[0]:
        if select.select([ours], [], [], 0.05)[0]:
            shown += os.read(ours, 1 << 16)
        if shown.count(b"assword for") > typed:
            assert not typed, f"asked twice: {shown}"
            typed = bool(os.write(ours, bare.PASSWORD.encode() + b"\n"))
    os.close(ours)
    os.close(theirs)
    return finish(process), shown.decode()


def test_one_setup_readies_password_only_hosts_and_a_second_changes_nothing(admin, hosts):
    lab = admin.lab
    bare.forget_each_other(lab)
    hosts[0].write(f"{HOME}/.ssh/authorized_keys", THEIR_KEY, 0o600)  # with no line end
    for host in hosts:
        bare.allow_sudo(host, "password")
        bare.put(host, "/etc/sysctl.conf", "# ours\nkernel.panic = 5\n")
    admin.write("cluster.yaml", PREPARE)

    before = state(lab)
    assert statuses(admin.muster("setup", "--dry-run", "--json"))["n1", "ssh"] == "changed"
    assert state(lab) == before

    done, shown = type_password(admin, "setup", "--json")
    assert statuses(done) == everywhere("changed")
    assert [step["message"] for step in done.json["steps"] if step["message"]] == []
    assert "c0rrect" not in shown
    secret = (lab.controller.home / ".ssh/id_ed25519").read_bytes().splitlines()[3]
    for host in hosts:
        fingerprint = host.sh("ssh-keygen -lf /etc/ssh/lab_host_key.pub").split()[1]
        assert shown.index(fingerprint) < shown.index("assword for")
        assert host.path(PAGES).read_text() == "15000\n"
        assert host.path("/proc/sys/vm/swappiness").read_text() == "1\n"
        assert host.sh(f"cat {bare.CPUS}/*/*/scaling_governor").split() == ["performance"] * 4
        assert host.path("/etc/sysctl.conf").read_text() == "# ours\nkernel.panic = 5\n"
        assert not any(secret in f.read_bytes() for f in host.home.rglob("*") if f.is_file())
    assert (hosts[0].home / ".ssh/authorized_keys").read_text().startswith(THEIR_KEY + "\n")
    script = "ulimit -l; ulimit -n; for n in n1 n3; do ssh -oBatchMode=yes $n hostname; done"
    assert admin.muster("exec", "-b", script).out == "--- n[1-3] (3) ---\n48\n2048\nn1\nn3\n"

    before = state(lab)
    assert statuses(admin.muster("setup", "--json")) == everywhere("unchanged")
    assert state(lab) == before


def test_a_wrong_password_is_not_tried_on_every_host(admin):
    bare.forget_each_other(admin.lab)
    done = admin.muster("setup", "--json", status=1)
    assert "MUSTER_PASSWORD" in steps(done)["n1", "ssh"]["message"]
    done = admin.muster("setup", "--json", env={"MUSTER_PASSWORD": "wrong"}, status=1)
    messages = sorted(step["message"].split(".")[0] for step in done.json["steps"])
    assert messages[:2] == ["refused the password"] * 2
    assert messages[2].startswith("was not given the password")


def test_a_user_with_no_key_gets_one(admin):
    bare.forget_each_other(admin.lab)
    controller = admin.lab.controller
    controller.sh("mkdir aside; mv .ssh/id_* aside", user=True, cwd=HOME)
    try:
        assert "You had no SSH key" in admin.muster("setup", "-w", "n1", env=WITH_PASSWORD).err
        admin.muster("exec", "-w", "n1", "true")
    finally:
        controller.sh("mv aside/* .ssh; rmdir aside", user=True, cwd=HOME)


def test_hosts_share_no_key_unless_asked_and_a_job_that_needs_one_is_told_how(admin, hosts):
    assert statuses(admin.muster("setup", "--json")) == everywhere("unchanged", ["ssh"])
    assert not any((host.home / ".ssh/muster").exists() for host in hosts)
    command = "ssh -oBatchMode=yes n2 true"
    admin.experiment(cluster="cluster.yaml", nodes=1, workdir="~", run=command)
    assert "`prepare: {trust: true}`" in admin.run(status=1).text
    admin.write("cluster.yaml", "hosts: n[1-3]\nprepare: {trust: true}")
    admin.muster("setup")
    admin.run()


def test_a_host_that_joins_later_is_trusted_with_the_same_key(admin, hosts):
    admin.write("cluster.yaml", "hosts: n[1-3]\nprepare: {trust: true}")
    admin.muster("setup", "-x", "n1")
    key = (hosts[1].home / ".ssh/muster/id_ed25519").read_text()
    assert statuses(admin.muster("setup", "--json")) == everywhere("changed", ["ssh"])
    assert {(host.home / ".ssh/muster/id_ed25519").read_text() for host in hosts} == {key}
    assert len((hosts[1].home / ".ssh/authorized_keys").read_text().splitlines()) == 2


def test_a_dry_run_shows_the_difference_and_needs_no_root(admin):
    admin.write("cluster.yaml", PREPARE)
    before = state(admin.lab)
    shown = admin.muster("setup", "--dry-run").out
    for text in ("vm.nr_hugepages: 0 -> 15000", "powersave -> performance on 4 CPUs", "n[1-3]"):
        assert text in shown
    assert state(admin.lab) == before


def test_without_root_the_rest_is_listed_as_commands_that_work(admin, hosts):
    bare.allow_sudo(hosts[0], "free")
    admin.write("cluster.yaml", PREPARE)
    found = steps(admin.muster("setup", "--json", status=1))
    assert [found[name, "hugepages"]["status"] for name in ("n1", "n2")] == ["changed", "skipped"]
    assert found["n2", "ssh"]["status"] == "changed"
    assert hosts[1].path(PAGES).read_text() == "0\n"

    hosts[1].sh("\n".join(line for step in STEPS for line in found["n2", step]["commands"]))
    done = admin.muster("setup", status=1)
    assert "Left for root to run on n3:" in done.out
    assert "Not ready: n3." in done.out
    assert "n2:" not in done.out


def test_a_dead_host_fails_alone(admin, hosts):
    for host in hosts:
        bare.allow_sudo(host, "free")
    admin.write("cluster.yaml", "hosts: [{host: n1, port: 2}, n2, n3]\nprepare: {hugepages: auto}")
    found = statuses(admin.muster("setup", "--json", status=1))
    assert (found.pop(("n1", "ssh")), found.pop(("n1", "hugepages"))) == ("failed", "skipped")
    assert [found[name, "hugepages"] for name in ("n2", "n3")] == ["changed"] * 2
    assert "failed" not in found.values()
    assert int(hosts[2].path(PAGES).read_text()) > 0


def test_a_stalled_host_holds_up_no_other_and_joins_them_when_it_answers(admin, hosts):
    bare.forget_each_other(admin.lab)
    for host in hosts:
        bare.allow_sudo(host, "password")
    admin.write("data/shard", "1")
    admin.write(
        "cluster.yaml",
        """
        hosts: n[1-3]
        ssh: {options: [ConnectTimeout=120]}
        prepare: {trust: true, hugepages: 64, sync: [{src: data, dest: ~/data}]}
        """,
    )

    def ready(host):
        files = (host.home / name for name in ("data/shard", ".ssh/muster/config"))
        return all(file.exists() for file in files) and host.path(PAGES).read_text() == "64\n"

    with admin.lab.stalled(hosts[0]):
        process = admin.start("setup", "--json", env=WITH_PASSWORD)
        wait_for(lambda: all(map(ready, hosts[1:])), 60, "the others to be ready")
    names = ("ssh", "hugepages", "sync")
    assert statuses(finish(process)) == everywhere("changed", names)
    assert ready(hosts[0])
    admin.muster("exec", "for n in n1 n2 n3; do ssh -oBatchMode=yes $n true || exit; done")
    assert statuses(admin.muster("setup", "--json")) == everywhere("unchanged", names)


def test_a_host_that_stalls_over_the_password_lets_one_other_try(monkeypatch):
    monkeypatch.setattr(passwords, "_STALLED", 0.01)

    async def work(typed):
        tried, woken = [], asyncio.Event()

        async def ask(prompt):
            return typed

        async def accepts(host, value):
            tried.append(host)
            if host == 0:
                await woken.wait()
            return value == "right"

        password = passwords.Password(ask)
        uses = [asyncio.ensure_future(password.use("", partial(accepts, n))) for n in range(4)]
        await asyncio.wait(uses[1:] if typed == "right" else uses[1:2])
        woken.set()
        results = await asyncio.gather(*uses, return_exceptions=True)
        return tried, results.count("right")

    assert asyncio.run(work("right")) == ([0, 1, 2, 3], 4)
    assert asyncio.run(work("wrong")) == ([0, 1], 0)


def test_what_the_kernel_refuses_is_undone_and_not_made_to_last(admin, hosts):
    host = hosts[0]
    bare.allow_sudo(host, "free")
    locked = "/proc/sys/fs/file-max"
    admin.write(
        "cluster.yaml",
        """
        hosts: n1
        prepare:
          governor: ondemand
          open_files: 2000000
          sysctl: {vm.swappiness: 1, fs.file-max: 5}
        """,
    )
    host.sh(f"mount --bind {locked} {locked}; mount -o remount,bind,ro {locked}")
    try:
        found = steps(admin.muster("setup", "--json", status=1))
    finally:
        host.sh(f"umount {locked}")
    assert "Read-only" in found["n1", "sysctl"]["message"]
    assert "Choose from: performance, powersave" in found["n1", "governor"]["message"]
    assert "at most 1048576 open files" in found["n1", "open_files"]["message"]
    assert host.path("/proc/sys/vm/swappiness").read_text() == "60\n"
    assert bare.drop_ins(host) == []


def test_a_line_that_would_win_at_boot_is_named_and_left(admin, hosts):
    bare.allow_sudo(hosts[0], "free")
    bare.put(hosts[0], "/etc/sysctl.conf", "vm.nr_hugepages=8\n")
    admin.write("cluster.yaml", "hosts: n1\nprepare: {hugepages: 64}")
    assert "/etc/sysctl.conf sets vm.nr_hugepages to 8" in admin.muster("setup", "hugepages").out
    assert hosts[0].path("/etc/sysctl.conf").read_text() == "vm.nr_hugepages=8\n"
    (ours,) = bare.drop_ins(hosts[0])
    assert ours.read_text().endswith("\nvm.nr_hugepages = 64\n")


def test_a_limit_that_locks_users_out_is_taken_back(admin, hosts):
    """Outside Debian, pam_limits refuses a login whose limit it cannot set."""
    host, pam = hosts[0], hosts[0].path("/etc/pam.d/sshd")
    bare.allow_sudo(host, "free")
    rules, ours = pam.read_text(), "/etc/security/limits.d/zz-muster-memlock.conf"
    pam.write_text(f"{rules}session required pam_exec.so quiet /usr/bin/test ! -e {ours}\n")
    try:
        assert "no new login" in admin.muster("setup", "memlock", "-w", "n1", status=1).out
        admin.muster("exec", "-w", "n1", "true")
    finally:
        pam.write_text(rules)


@pytest.mark.parametrize(
    ("arguments", "prepare", "said"),
    [
        (["hugepage"], "{}", 'Did you mean "hugepages"?'),
        (["sysctl"], "{}", "Add `sysctl` under `prepare:`"),
        ([], "{sync: [absent]}", "absent does not exist"),
        ([], "{hugepages: lots}", "cluster.yaml:2"),
        ([], "{sysctl: {../../etc/x: 1}}", "not a kernel setting"),
        ([], "{hugepages: 1, sysctl: {vm.nr_hugepages: 2}}", "Keep one"),
    ],
)
def test_bad_input_touches_no_host(project, arguments, prepare, said):
    project.write("bin/ssh", "#!/bin/sh\ntouch contacted\n", 0o755)
    project.write("cluster.yaml", f"hosts: gpu1.example.org\nprepare: {prepare}\n")
    env = {"PATH": f"{project.folder}/bin:/usr/bin:/bin"}
    assert said in project.muster("setup", *arguments, env=env, status=2).err
    assert not (project.folder / "contacted").exists()


def test_setup_never_falls_back_to_this_machine(project):
    assert "no hosts are named" in project.muster("setup", "--dry-run", status=2).err


def test_automatic_huge_pages_follow_the_cpus_up_to_half_the_memory():
    stat = "cpu  1\n" + "".join(f"cpu{number} 1\n" for number in range(160))
    memory = "MemTotal: {} kB\nHugepagesize: 2048 kB\n"
    assert kernel.automatic_pages(memory.format(1 << 30), stat) == 160 * 110 + 1
    assert kernel.automatic_pages(memory.format(1 << 22), stat) == 1025


def test_an_interface_with_a_dot_keeps_it():
    for name in ("net.ipv4.conf.eth0/5.rp_filter", "net/ipv4/conf/eth0.5/rp_filter"):
        assert kernel.sysctl_path(name) == "/proc/sys/net/ipv4/conf/eth0.5/rp_filter"

"""`muster exec`, on this machine and over SSH."""

import os
import signal
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lab import HOME, bare
from lab.machine import wait_for
from muster.hosts.shell.script import Unmarker
from project import finish

QUICK = "hosts: n[1-3]\nssh: {options: [ConnectTimeout=2]}\n"


@pytest.fixture
def three(project):
    project.write("cluster.yaml", "local: 3\n")
    return project


def sleepers(lab):
    return [line for line in lab.job_processes().values() if line.startswith("sleep 9")]


def test_lines_carry_the_host_and_keep_their_stream(three):
    done = three.muster("exec", "--", "echo out; printf 'no newline'; echo err >&2")
    assert sorted(done.out.splitlines()) == [
        f"local{n}: {line}" for n in range(3) for line in ("no newline", "out")
    ]
    assert sorted(done.err.splitlines()) == [f"local{n}: err" for n in range(3)]


def test_equal_output_is_grouped_and_failures_are_named(three):
    script = "[ $MUSTER_HOST != local2 ] && echo same || { echo odd; exit 7; }"
    done = three.muster("exec", "-b", "--", script, status=1)
    assert done.out == "--- local[0-1] (2) ---\nsame\n--- local2 (1) ---\nodd\n"
    assert done.err == "muster: local2 exited with status 7\n"


def test_several_arguments_arrive_unchanged(three):
    words = ["two words", "it's", "$HOME `id`", "a\nb", "日本語", "", "-b"]
    done = three.muster("exec", "--json", "printf", "<%s>", *words)
    assert done.json["hosts"]["local1"]["stdout"] == "".join(f"<{word}>" for word in words)


def test_fanout_bounds_the_hosts_that_run_at_once(three):
    three.muster("exec", "-f", "1", "--", "mkdir turn && sleep 0.1 && rmdir turn")


def test_a_command_may_signal_its_whole_group(three):
    found = three.muster("exec", "--json", "trap 'kill 0' EXIT; echo hi", status=1).json["hosts"]
    assert {(one["exit"], one["stdout"]) for one in found.values()} == {(143, "hi\n")}


def test_output_that_cannot_be_written_is_an_error(three):
    with open("/dev/full", "w") as full:
        assert "No space left" in finish(three.start("exec", "echo hi", stdout=full), 1).err


@pytest.mark.parametrize(("words", "end"), [(["yes"], ": y\n"), (["-b", "seq 99999"], " ---\n")])
def test_a_reader_that_leaves_ends_the_commands(three, words, end):
    process = three.start("exec", *words)
    assert process.stdout.readline().endswith(end)
    process.stdout.close()
    assert process.wait(30) == 141
    with process.stderr:
        assert process.stderr.read() == ""


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["touch ran"], "no hosts are named"),
        (["-w", "localhost", " "], "the command is empty"),
        (["-w", "localhost", "--timeout", "soon", "touch ran"], "soon"),
        (["-w", "n[1-", "touch ran"], "--hosts"),
    ],
)
def test_bad_input_runs_nothing(project, arguments, said):
    assert said in project.muster("exec", *arguments, status=2).err
    assert not (project.folder / "ran").exists()


@given(st.binary(max_size=60), st.binary(max_size=60), st.integers(1, 40))
def test_marks_are_found_however_the_stream_is_cut(before, after, size):
    token = "0123456789abcdef01234567"
    stream = before + b"\x1e" + token.encode() + b"S042" + after + b"."
    unmarker = Unmarker(token)
    cuts = range(0, len(stream), size)
    pieces = [piece for at in cuts for piece in unmarker.feed(stream[at : at + size])]
    at = pieces.index(("S", 42))
    assert (b"".join(pieces[:at]), b"".join(pieces[at + 1 :])) == (before, after + b".")


def test_a_remote_255_is_not_a_host_that_was_not_reached(admin, hosts):
    hosts[0].write(f"{HOME}/.bashrc", "echo Welcome; echo Oops >&2\n")
    admin.write("cluster.yaml", "hosts: [n1, n2, {host: n3, port: 2}]\nssh: {python: /none}\n")
    script = "hostname; [ $MUSTER_HOST = n1 ] || exit 255"
    try:
        found = admin.muster("exec", "--json", "--", script, status=1).json["hosts"]
    finally:
        (hosts[0].home / ".bashrc").unlink()
    plain = {"stderr": "", "error": None, "reached": True}
    assert found["n1"] == {"exit": 0, "stdout": "n1\n", **plain}
    assert found["n2"] == {"exit": 255, "stdout": "n2\n", **plain}
    assert (found["n3"]["exit"], found["n3"]["reached"]) == (None, False)
    assert "Connection refused" in found["n3"]["error"]


def test_a_stalled_host_holds_up_no_other(admin, hosts):
    admin.write("cluster.yaml", QUICK)
    os.kill(hosts[0].sshd.inner, signal.SIGSTOP)
    try:
        done = finish(admin.start("exec", "--", "echo here", stderr=subprocess.STDOUT), 1)
    finally:
        os.kill(hosts[0].sshd.inner, signal.SIGCONT)
        os.kill(hosts[0].sshd.pid, signal.SIGCONT)  # nsenter stops when its child does
    *lines, last = done.out.splitlines()
    assert sorted(lines) == ["n2: here", "n3: here"]
    assert last.startswith("muster: n1 is unreachable")


def test_a_timeout_ends_the_command_and_keeps_its_output(admin):
    script = "echo begun; [ $MUSTER_HOST = n1 ] || { trap '' TERM; setsid sleep 901 & sleep 902; }"
    found = admin.muster("exec", "--json", "--timeout", "2s", script, status=1).json["hosts"]
    assert found["n1"]["exit"] == 0
    assert (found["n2"]["stdout"], found["n2"]["error"]) == ("begun\n", "n2 timed out after 2s")
    wait_for(lambda: not sleepers(admin.lab), what="the commands to end")


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_the_commands_end_with_muster(admin, number, status):
    process = admin.start("exec", "--", "setsid sleep 901 & sleep 902")
    wait_for(lambda: len(sleepers(admin.lab)) == 6, what="the commands to start")
    os.kill(process.inner, number)
    finish(process, status)
    wait_for(lambda: not sleepers(admin.lab), what="the commands to end")


def test_a_process_sent_to_the_background_stays(admin):
    assert "status 143" in admin.muster("exec", "--", "kill 0", status=1).err
    admin.muster("exec", "--", "nohup sleep 901 >/dev/null 2>&1 &")
    admin.muster("exec", "--", "true")
    assert len(sleepers(admin.lab)) == 3


def test_ctrl_c_ends_what_runs_as_root(admin, hosts):
    def running():
        return [host.name for host in hosts if host.sh("pgrep -x sleep", check=False)]

    bare.allow_sudo(hosts[0], "free")
    bare.allow_sudo(hosts[1], "password")
    env = {"MUSTER_PASSWORD": bare.PASSWORD}
    process = admin.start("exec", "--sudo", "-x", "n3", "--", "sleep 901", env=env)
    wait_for(lambda: running() == ["n1", "n2"], what="the commands to start")
    os.kill(process.inner, signal.SIGINT)
    finish(process, 130)
    wait_for(lambda: not running(), what="the commands to end")


def test_sudo_with_and_without_a_password(admin, hosts):
    bare.allow_sudo(hosts[0], "free")
    bare.allow_sudo(hosts[1], "password")
    command = ("exec", "--sudo", "--json", "--", "id -un; cat; env")

    found = admin.muster(*command, env={"MUSTER_PASSWORD": bare.PASSWORD}, status=1).json["hosts"]
    for name in ("n1", "n2"):
        assert found[name]["stdout"].startswith("root\n")
        assert "c0rrect" not in found[name]["stdout"]
    assert "refused sudo" in found["n3"]["error"]

    for env, said in (({}, "wants a password"), ({"MUSTER_PASSWORD": "no"}, "refused the pass")):
        found = admin.muster(*command[:2], "-x", "n3", *command[2:], env=env, status=1).json
        assert found["hosts"]["n1"]["exit"] == 0
        assert said in found["hosts"]["n2"]["error"]


def test_fan_out_backs_off_when_the_jump_host_drops_logins(admin, hosts):
    jump = admin.lab.start_sshd(hosts[0], 2201, "MaxStartups 2")
    aliases = "Host b*\n HostName n2\n HostKeyAlias n2\n ProxyJump gate\n"
    config = aliases + "Host gate\n HostName n1\n HostKeyAlias n1\n Port 2201\n"
    admin.lab.controller.write(f"{HOME}/.ssh/config", config)
    try:
        done = admin.muster("exec", "-w", "b[1-10]", "-b", "--", "hostname")
    finally:
        (admin.lab.controller.home / ".ssh/config").unlink()
        os.kill(jump.inner, signal.SIGTERM)
    assert done.out == "--- b[1-10] (10) ---\nn2\n"
    assert "MaxStartups" in hosts[0].path("/run/sshd-2201.log").read_text()

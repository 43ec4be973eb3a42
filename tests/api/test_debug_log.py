"""--verbose, and the logger "muster"."""

import logging
import re
import runpy
from pathlib import Path

import pytest

import muster
from lab.machine import REPOSITORY
from muster.core import debug
from muster.core.errors import HostError

SECRET = "correct-horse-battery"


def debug_log(done):
    (path,) = map(Path, re.findall(r"Debug log: (.*)", done.err))
    assert path.stat().st_mode & 0o077 == 0
    text = path.read_text()
    path.unlink()
    return text


def test_every_command_takes_it():
    for context in runpy.run_path(str(REPOSITORY / "scripts/reference.py"))["commands"]():
        assert "--verbose" in context.get_help(), context.command_path


@pytest.mark.parametrize("words", ["--verbose run", "run --verbose", "--verbose run --verbose"])
def test_the_log_tells_the_way_and_no_secret(project, words):
    project.experiment(run="echo $A_TOKEN {{ password }}; exit 1", pass_env=["A_TOKEN"])
    flags = "experiment.yaml", "--set", "password=staple-gun-9", "--json"
    done = project.muster(*words.split(), *flags, status=1, env={"A_TOKEN": SECRET})
    text = debug_log(done)
    assert "localhost: call 1" in text and "<secret>" in text and done.runs
    assert SECRET not in text and "staple-gun-9" not in text


def test_an_error_leaves_its_place_and_a_command_stays_out(project):
    done = project.muster("exec", "--verbose", f"echo {SECRET}", status=2)
    text = debug_log(done)
    assert re.search(r"ended by InputError: no hosts.*api/hosts.py:\d+", text)
    assert SECRET not in text


def test_a_detached_controller_keeps_a_log_too(project):
    project.experiment(run="echo $A_TOKEN ${MUSTER_DEBUG-unset}", pass_env=["A_TOKEN"])
    debug_log(project.run("--detach", "--verbose", env={"A_TOKEN": SECRET}))
    assert muster.wait(project.out).ok and muster.logs(project.out).endswith(" unset\n")
    (file,) = project.out.glob("jobs/*/debug.log")
    assert "localhost: call" in file.read_text() and SECRET not in file.read_text()


def test_a_program_gets_suppressed_errors_through_logging(caplog):
    caplog.set_level(logging.DEBUG, "muster")
    debug.hide({"A_TOKEN": SECRET})
    debug.hide({"A_TOKEN": "a-later-value-1"})
    with debug.suppress(HostError):
        raise HostError("n1", f"said {SECRET} and a-later-value-1")
    with debug.suppress(ValueError):
        int("nobody has named this secret")
    with pytest.raises(KeyError), debug.suppress(ValueError):
        raise KeyError
    first, second = caplog.messages
    assert first.startswith("ignored HostError: n1 said <secret> and <secret>. (at ")
    assert re.fullmatch(r"ignored ValueError \(at \S*test_debug_log.py:\d+\)", second)

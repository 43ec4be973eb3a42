"""Plug-ins travel. A background controller ignores PYTHONPATH, and so lacks what is there."""

import muster
from plugged import TICKS, install

QUICK = "\nbios.quick = True\n"
HELPED = """
from importlib.metadata import version
from helper import marker

assert version("ours") == "1.2"
Ticks.markers = (marker.read(),)
"""
MARKER = """
from pathlib import Path
from . import names

try:
    import not_installed
except ImportError:
    pass

def read():
    return Path(__file__).with_name(names.FILE).read_text()
"""


def test_a_format_travels_with_what_it_imports_and_reads(project):
    env = install(project, HELPED)
    project.write("site/helper/__init__.py", "")
    project.write("site/helper/marker.py", MARKER)
    project.write("site/helper/names.py", "FILE = 'marker.txt'")
    project.write("site/helper/marker.txt", "tick ")
    project.experiment(run=TICKS)
    assert "Warning" not in project.run("--detach", env=env).err
    assert muster.wait(project.out).rows()[0]["step_time_ms"] == 20


def test_a_quick_check_is_done_before_each_run(project):
    project.experiment(run="true", reuse=False)
    assert "BIOS" not in project.run(env=install(project)).err
    env = install(project, checks=QUICK)
    assert "the BIOS is" in project.run(env=env).err
    project.run("--detach", env=env)
    assert muster.wait(project.out).ok
    assert "the BIOS is" in (project.out / "controller.log").read_text()


def test_what_cannot_travel_is_named_and_nothing_runs_without_it(project):
    env = install(project, "\ndef later():\n    import native\n")
    project.write("site/native/__init__.py", "")
    project.write("site/native/fast.so", "")
    project.experiment(run=TICKS)
    said = project.run("--detach", env=env, status=1).err
    assert "cannot travel whole with the controller: native is compiled" in said
    assert '"ticks" (ticks:Ticks) does not load' in said and "MUSTER_SKIP_PLUGINS=ticks" in said
    assert not (project.out / "runs").exists()
    project.run("--detach", env=env | {"MUSTER_SKIP_PLUGINS": "ticks"})
    assert "step_time_ms" not in muster.wait(project.out).rows()[0]


def test_a_compiled_package_that_the_controller_has_will_do(project):
    project.experiment(run=TICKS)
    done = project.run("--detach", env=install(project, "\nimport numpy\n"))
    assert "cannot travel whole with the controller: numpy is" in done.err
    assert muster.wait(project.out).rows()[0]["step_time_ms"] == 20

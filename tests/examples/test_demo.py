import os
import subprocess
import sys

from lab.machine import REPOSITORY


def test_make_demo_trains_and_names_the_report(tmp_path):
    (tmp_path / "examples").symlink_to(REPOSITORY / "examples")
    (tmp_path / ".venv").symlink_to(sys.prefix)
    make = ["make", "-f", REPOSITORY / "Makefile", "--assume-old=.venv/.installed", "demo"]
    env = {name: value for name, value in os.environ.items() if not name.startswith("MAKE")}
    done = subprocess.run(make, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "runs: 4 ok. 4 checks met what was expected." in done.stdout
    assert "Report:  results/demo/report.html" in done.stdout
    assert "Passed" in (tmp_path / "results/demo/report.html").read_text()

"""Edits, upgrades, kills and reruns in any order: no row is silently wrong."""

import hashlib
import random
import sysconfig
import venv
from pathlib import Path

import pytest

from lab.machine import wait_for
from project import Project, finish

# It hashes each input when it reads it, and saves that, as a checkpoint does with its training.
JOB = """\
import hashlib, os, sys, time
import helper, library, package
VERSION = {version}
saved, gate = os.environ["MUSTER_RUN_DIR"] + "/saved", os.environ["GATE"]
def read():
    files = [open(name).read(8).rstrip("\\0") for name in ("conf.yaml", "data.bin", "../above.txt")]
    return [str(v) for v in (VERSION, helper.V, library.V, package.V, os.environ["RATE"], *files)]
if not os.path.exists(saved):
    open(saved + ".new", "w").write(" ".join(read()))
    os.rename(saved + ".new", saved)
open("out-%s.txt" % sys.argv[1], "w").write(str(time.time()))
if os.path.exists(gate + "/hold-" + sys.argv[1]):
    open(gate + "/up", "w").close()
    while os.path.exists(gate + "/hold-" + sys.argv[1]):
        time.sleep(0.01)
seen = " ".join([open(saved).read(), *read()])
print("result: hash=%d" % int(hashlib.sha256(seen.encode()).hexdigest()[:8], 16))
"""
PARTS = ("job", "helper", "library", "package", "variable", "conf", "data", "above")


class World:
    def __init__(self, root, gate, sync):
        (root / "project").mkdir()
        self.project, self.root, self.gate = Project(root / "project"), root, gate
        venv.create(gate / "env", symlinks=True)
        self.site = Path(sysconfig.get_path("purelib", vars={"base": str(gate / "env")}))
        (gate / "checkout").mkdir()
        (self.site / "library.pth").write_text(str(gate / "checkout"))
        self.versions = {}
        for part in PARTS:
            self.set(part, 1)
        self.project.experiment(
            run="python -B job.py {{ n }} ../above.txt",
            sweep={"n": [0, 1, 2]},
            venv=str(gate / "env"),
            pass_env=["RATE"],
            setup=f"export GATE={gate.parent}/$(echo {gate.name})",
            sync=[".", "../above.txt"] if sync else False,
        )

    @property
    def env(self):
        return {"RATE": str(self.versions["variable"])}

    def set(self, part, version):
        self.versions[part], folder = version, self.project.folder
        if part == "package":
            for old in self.site.glob("package-*.dist-info"):
                old.rmdir()
            (self.site / f"package-{version}.dist-info").mkdir()
        files = {
            "job": (folder / "job.py", JOB.format(version=version)),
            "helper": (folder / "helper.py", f"V = {version}"),
            "library": (self.gate / "checkout/library.py", f"V = {version}"),
            "package": (self.site / "package.py", f"V = {version}"),
            "conf": (folder / "conf.yaml", str(version)),
            "data": (folder / "data.bin", str(version) + "\0" * (2 << 20)),
            "above": (self.root / "above.txt", str(version)),
        }
        if part in files:
            files[part][0].write_text(files[part][1])

    def fresh_result(self):
        seen = " ".join([str(self.versions[part]) for part in PARTS] * 2)
        return int(hashlib.sha256(seen.encode()).hexdigest()[:8], 16)


@pytest.mark.parametrize("seed", range(4))
def test_each_row_is_a_fresh_run_s_or_has_a_warning(tmp_path, tmp_path_factory, seed):
    chance, gate = random.Random(seed), tmp_path_factory.mktemp("gate")
    world, checked = World(tmp_path, gate, sync=seed % 2), 0

    def edit():
        world.set(chance.choice(PARTS), chance.randint(1, 3))

    for _ in range(10):
        for _ in range(chance.randint(0, 2)):
            edit()
        expected, event = world.fresh_result(), chance.choice(["none", "none", "edit", "kill"])
        hold = gate / f"hold-{chance.randrange(3)}"
        if event != "none":
            hold.touch()
        flags = ["--keep"] * (chance.random() < 0.15)
        process = world.project.start("run", "experiment.yaml", "--json", *flags, env=world.env)
        wait_for(lambda: (gate / "up").exists() or process.poll() is not None)  # noqa: B023
        if event == "kill" and process.poll() is None:
            process.kill()
            process.communicate()
        elif event == "edit":
            edit()
        hold.unlink(missing_ok=True)
        (gate / "up").unlink(missing_ok=True)
        if process.returncode != -9:
            runs = finish(process).runs
            assert all(run["metrics"]["hash"] == expected or run["warnings"] for run in runs)
            checked += sum(not run["warnings"] for run in runs)
    assert checked >= 6  # warnings are not simply given to all

    runs = world.project.run("--json", "--fresh", env=world.env).runs
    assert [(r["metrics"]["hash"], r["warnings"]) for r in runs] == [(world.fresh_result(), [])] * 3
    assert all(run["reused"] for run in world.project.run("--json", env=world.env).runs)

"""`preload`, on nodes that are this machine. A rank that forks must pass for one that did not."""

import json
import os
import signal
from pathlib import Path
from unittest.mock import Mock

import pytest

from lab.machine import wait_for
from muster.config.experiment import Experiment
from muster.engine.preload import preloading
from muster.launch.placement import Placement, Terminal
from muster_workloads.preload.script import prepares_imports
from project import finish

# A module that is quick to import, and knows which interpreter imported it.
HEAVY = """
    import os, sys
    IMPORTER = int(os.readlink("/proc/self"))
    VALUE = 1
    print("importing heavy")
"""
TELL = """
    import json, os, heavy
    print(json.dumps({"importer": heavy.IMPORTER, "pid": os.getpid(), "value": heavy.VALUE}))
"""
USES_CUDA = "sys.modules['torch.cuda'] = type('Cuda', (), {'is_initialized': lambda: True})"
SELF = """
    import heavy
    import atexit, json, os, random, resource, signal, sys, threading, time
    print(json.dumps({
        "warm": heavy.IMPORTER != os.getpid(),
        "random": random.random(),
        "same": [
            sys.argv, sys.orig_argv, sys.path, os.getcwd(), __name__, __file__, sys.executable,
            sys.stdin.read(), sys.stdout.seekable(), os.umask(0), str(sys.flags),
            resource.getrlimit(resource.RLIMIT_NOFILE), sorted(os.sched_getaffinity(0)),
            sorted(os.listdir("/proc/self/fd")), os.getsid(0) == os.getpid(),
            [line for line in open("/proc/self/status") if line[:6] in ("SigBlk", "SigIgn")],
            [type(finder).__name__ for finder in sys.meta_path], repr(open),
            sorted(os.environ), os.environ["RANK"], os.environ["PYTHONPATH"],
        ],
    }))
    atexit.register(print, "at exit")
    threading.Timer(0.1, print, ["a thread"]).start()
"""


def experiment(project, heavy=HEAVY, script=TELL, **keys):
    project.write("heavy.py", heavy)
    project.write("job.py", script)
    usual = {"cluster": {"local": 1}, "preload": ["heavy"], "run": "python job.py", "reuse": False}
    project.experiment(**usual | keys)


def said(project, run, rank=0, attempt=0):
    lines = project.log(run["id"], rank, attempt).read_text().splitlines()
    return json.loads(next(line for line in lines if line.startswith("{")))


def is_gone(pid):
    return not Path(f"/proc/{pid}/cwd").exists()


def test_a_fork_sees_what_a_cold_start_sees(project):
    project.write("in", "some input")
    keys = {
        "script": SELF,
        "ranks_per_node": 2,
        "setup": "ulimit -Sn 321; umask 027",
        "run": f"exec taskset -c {min(os.sched_getaffinity(0))} python -O job.py 'a b' '' é <in",
    }
    found = []
    for modules in ([], ["heavy"]):
        experiment(project, preload=modules, **keys)
        (run,) = project.run("--json").runs
        found.append([said(project, run, rank) for rank in (0, 1)])
        lines = project.log(run["id"], 1).read_text().splitlines()
        assert [lines[0], *lines[2:]] == ["importing heavy", "a thread", "at exit"]
    cold, warm = found
    assert [one["warm"] for one in cold + warm] == [False, False, True, True]
    assert [one["same"] for one in warm] == [one["same"] for one in cold]
    assert warm[0]["random"] != warm[1]["random"]


def test_one_import_serves_a_sweep_however_its_runs_end(project):
    ends = ["pass", "raise SystemExit(7)", "os.kill(os.getpid(), 9)", "raise KeyError('x')", "0"]
    experiment(
        project,
        script=TELL + "    import sys; exec(sys.argv[1])",
        sweep={"end": ends},
        run="python job.py {{ end }}\n",
    )
    done = project.run("--json", status=1)
    assert "`preload`" not in done.err, done.err
    runs = done.runs
    exits = [project.record(run["id"])["attempts"][0]["exits"]["0"] for run in runs]
    assert exits == [0, 7, -9, 1, 0]
    (importer,) = {said(project, run)["importer"] for run in runs}
    assert is_gone(importer)
    trace = project.log(runs[3]["id"]).read_text().partition("Traceback")[2]
    assert trace.splitlines()[1].startswith(f'  File "{project.folder}/job.py", line 3')


def test_synced_runs_share_an_import_until_one_writes_beside_the_code(project):
    script = """
        import json, os, sys, heavy
        print(json.dumps({"importer": heavy.IMPORTER, "in": os.getcwd(), "saw": os.listdir()}))
        if sys.argv[1] == "writes":
            open("checkpoint", "a").close()
        sys.exit(sys.argv[1] in ("fails", "writes") and os.environ["MUSTER_ATTEMPT"] == "0")
    """
    sweep = {"does": ["nothing", "fails", "writes", "little"]}
    experiment(
        project, script=script, sync=True, retries=1, sweep=sweep, run="python job.py {{ does }}"
    )
    runs = project.run("--json").runs
    attempts = [(0, 0), (1, 0), (1, 1), (2, 0), (2, 1), (3, 0)]
    told = [said(project, runs[run], attempt=attempt) for run, attempt in attempts]
    assert len({(one["importer"], one["in"]) for one in told[:4]}) == 1
    assert len({one["in"] for one in told}) == 3
    assert ["checkpoint" in one["saw"] for one in told] == [False] * 4 + [True, False]
    assert [os.path.exists(one["in"]) for one in told[3:]] == [True, True, False]

    for number in (0, 1):
        project.muster("clean", project.out, "--run", runs[number]["id"], "--yes")
    assert os.path.exists(f"{told[3]['in']}/checkpoint")
    project.muster("clean", project.out, "--run", runs[2]["id"], "--yes")
    assert not any(os.path.exists(one["in"]) for one in told)


def test_it_imports_again_after_a_change(project, tmp_path):
    library = tmp_path / "library"
    library.mkdir()
    (library / "setting").write_text("1")
    heavy = HEAVY + (
        f"    VALUE = [open('{library}/setting').read(), os.environ['OMP_NUM_THREADS']]\n"
        "    try: import extra; VALUE += ['extra']\n"
        "    except ImportError: pass\n"
    )
    steps = [":", ":", f"printf 2 >{library}/setting", f"touch {library}/extra.py", ":"]
    cases = [{"n": n, "step": step, "threads": 1 + n // 4} for n, step in enumerate(steps)]
    experiment(
        project,
        heavy,
        sweep={"case": cases},
        before="eval {{ step }}",
        env={"OMP_NUM_THREADS": "{{ threads }}"},
        run=f"PYTHONPATH=$PYTHONPATH:{library} python job.py {{{{ n }}}}",
    )
    done = project.run("--json")
    told = [said(project, run) for run in done.runs]
    assert ["".join(one["value"]) for one in told] == ["11", "11", "21", "21extra", "22extra"]
    assert all(one["importer"] != one["pid"] for one in told)
    assert told[0]["importer"] == told[1]["importer"]
    assert "imports again, since OMP_NUM_THREADS changed" in done.err


def test_an_import_that_looks_for_files_is_made_again_when_they_change(project, tmp_path):
    (tmp_path / "saved").mkdir()
    heavy = HEAVY + (
        f"    import glob, pathlib; top = '{tmp_path}'\n"
        "    VALUE = [os.path.exists(top + '/a'), pathlib.Path(top, 'b').is_file()]\n"
        "    VALUE += [len(glob.glob(top + '/saved/*')), os.stat in os.supports_dir_fd]\n"
    )
    cases = [{"n": n, "made": made} for n, made in enumerate(["x", "y", "a", "b", "saved/1"])]
    before = f"touch {tmp_path}/{{{{ made }}}}"
    experiment(project, heavy, sweep={"case": cases}, before=before, run="python job.py {{ n }}")
    told = [said(project, run) for run in project.run("--json").runs]
    values = ["".join(str(int(part)) for part in one["value"]) for one in told]
    assert values == ["0001", "0001", "1001", "1101", "1111"]
    assert told[0]["importer"] == told[1]["importer"] != told[1]["pid"]


@pytest.mark.parametrize(
    ("script", "is_warm"),
    [
        ("from . import settings; import lib.part", False),
        ("import os, lib; os.environ['MODE'] = 'set'; import lib.part", False),
        ("import os, lib; os.environ['OTHER'] = ''; import lib.part; lib.part.MODE = 'set'", True),
    ],
)
def test_a_variable_that_the_program_sets_reaches_a_later_import(project, script, is_warm):
    for package in ("app", "lib"):
        (project.folder / package).mkdir()
        project.write(f"{package}/__init__.py", "")
    project.write("lib/part.py", "import os; MODE = os.environ.get('MODE')")
    project.write("app/settings.py", "import os; os.environ['MODE'] = 'set'")
    project.write("app/train.py", f"{script}; assert lib.part.MODE == 'set'")
    experiment(project, preload=["lib.part"], run="python -m app.train")
    assert ("Ranks start without `preload`" not in project.run().err) == is_warm


@pytest.mark.parametrize(
    "line",
    ["os.chdir('data')", "sys.path[:0] = ['a']", "sys.path = ['a']", "os.environ |= {'A': ''}"],
)
def test_other_ways_to_prepare_an_import(line):
    assert "line 1" in prepares_imports("-c", f"{line}; import heavy", ["heavy"])
    assert prepares_imports("-c", f"import heavy; {line}", ["heavy"]) == ""


def test_what_appears_while_it_imports_counts_as_a_change(project, tmp_path):
    heavy = HEAVY + f"    VALUE = os.path.exists(P := '{tmp_path}/a'); VALUE or os.mkdir(P)\n"
    experiment(project, heavy, repeat=2)
    assert [said(project, run)["value"] for run in project.run("--json").runs] == [False, True]


def test_ray_starts_cold_and_says_why(project):
    """These stand in for Python, and so for Ray's daemons."""
    for name in ("python", "python3"):
        project.write(f"bin/{name}", '#!/bin/sh\n[ "$3" != start ] || exec sleep 600\n')
        (project.folder / "bin" / name).chmod(0o755)
    experiment(project, launcher="ray", setup=f"PATH={project.folder}/bin:$PATH")
    assert "without `preload`, since the launcher ray starts them" in project.run().err


def test_a_waiting_interpreter_that_dies_is_replaced(project):
    script = TELL + "    os.kill(heavy.IMPORTER, 9)\n"
    experiment(project, script=script, repeat=2)
    done = project.run("--json")
    first, second = (said(project, run) for run in done.runs)
    assert first["importer"] != second["importer"] != second["pid"]
    assert "since the waiting interpreter has ended" in done.err


@pytest.mark.parametrize(
    ("more", "command", "why"),
    [
        ("VALUE = os.environ.get('RANK')", "python job.py", "an import reads RANK"),
        ("", "python job.py | cat", "a shell waits for Python"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("VALUE = len(sys.argv)", "python job.py x", "heavy reads sys.argv"),
                ("ALL = dict(os.environ)", "python job.py", "reads the whole environment"),
                ("import random; random.seed(1)", "python job.py", "random numbers of random"),
                ("import random; R = random.Random()", "python job.py", "draws random numbers"),
                ("import numpy; numpy.random.default_rng()", "python job.py", "draws random"),
                ("import uuid; NAME = uuid.uuid4()", "python job.py", "draws random numbers"),
                ("LOG = open('log', 'a')", "python job.py", "heavy writes"),
                ("import mmap; M = mmap.mmap(-1, 9)", "python job.py", "shared memory"),
                ("import threading; threading.Timer(2, int).start()", "python job.py", "a thread"),
                ("", "python -I -c \"exec(open('heavy.py').read())\"", "starts no Python"),
                ("", "python late.py", "line 3 of late.py changes the environment"),
                ("import torch; W = torch.rand(2)", "python job.py", "random numbers of torch"),
                ("import socket; S = socket.socket()", "python job.py", "keeps socket:"),
                ("os.spawnlp(os.P_NOWAIT, 'sleep', 'x', '1')", "python job.py", "process"),
                (USES_CUDA, "python job.py", "uses the accelerator"),
                ("", "nice python job.py", "a priority"),
                ("", "python job.py 7<job.py", "besides its three streams"),
                ("", "python -c \"import os; os.environ['A'] = ''; import job\"", "line 1 of the"),
            ]
        ),
    ],
)
def test_when_in_doubt_it_starts_cold_and_says_why(project, more, command, why):
    project.write("late.py", "import os\ndef main(): import job\nos.environ['A'] = ''\nmain()")
    experiment(project, HEAVY + f"    {more}\n", run=command)
    done = project.run("--json")
    assert "Ranks start without `preload`, since" in done.err
    assert why in done.err
    if " -I " not in command:
        told = said(project, done.runs[0])
        assert told["importer"] == told["pid"]


@pytest.mark.slow
def test_a_module_that_is_missing_or_misspelt(project):
    experiment(project, preload=["heavy", "nowhere"], run="python -m job")
    assert "`import nowhere` raised ModuleNotFoundError" in project.run().err
    experiment(project, preload=["torch numpy"])
    assert "is not a module" in project.run(status=2).err


def test_it_keeps_no_secret_and_a_killed_controller_leaves_nothing(project):
    script = """
        import json, os, subprocess, time, heavy
        daemon = subprocess.Popen(["setsid", "sleep", "600"])
        pids = [heavy.IMPORTER, os.getppid(), os.getpid(), daemon.pid]
        with open("pids.part", "w") as file:
            json.dump([pids, os.environ["MY_TOKEN"][::-1]], file)
        os.rename("pids.part", "pids")
        time.sleep(600)
    """
    secret = "s3cr3t-value-of-this-run"
    experiment(project, script=script, pass_env=["MY_TOKEN"])
    process = project.start("run", "experiment.yaml", env={"MY_TOKEN": secret})
    try:
        wait_for((project.folder / "pids").exists)
        pids, seen = json.loads((project.folder / "pids").read_text())
        assert seen[::-1] == secret
        assert pids[0] != pids[2]
        assert secret.encode() not in Path(f"/proc/{pids[0]}/environ").read_bytes()
    finally:
        process.send_signal(signal.SIGKILL)
    finish(process, -signal.SIGKILL)
    wait_for(lambda: all(map(is_gone, pids)))


@pytest.mark.slow
def test_a_fork_gets_one_sigterm_and_time_to_save(project):
    script = (
        TELL
        + """
    import signal, time
    signal.signal(signal.SIGTERM, lambda *_: print("saving"))
    signal.pause(); time.sleep(0.3); print("saved")
    """
    )
    experiment(project, script=script, timeout="4s")
    (run,) = project.run("--json", status=1).runs
    assert project.log(run["id"]).read_text().splitlines()[2:] == ["saving", "saved"]
    assert said(project, run)["importer"] != said(project, run)["pid"]


@pytest.mark.slow
def test_a_hang_shows_the_stack_of_the_fork(project):
    script = TELL + "    import time\n    def stuck(): time.sleep(600)\n    stuck()\n"
    experiment(project, script=script, hang_timeout="4s")
    done = project.run("--json", status=1)
    assert done.runs[0]["failure"]["cause"] == "hang"
    assert "stuck" in json.dumps(done.runs[0]["failure"])
    told = said(project, done.runs[0])
    assert told["importer"] != told["pid"]


def test_a_spare_has_imported_before_it_is_needed(project):
    script = """
        import json, os, sys, time, heavy
        print(json.dumps({"imported": heavy.AT, "now": time.time()}))
        if os.environ["MUSTER_HOST"] == "local0":
            time.sleep(1)
            print("OSError: [Errno 28] No space left on device")
            sys.exit(1)
    """
    heavy = "import time; AT = time.time()"
    experiment(project, heavy, script, cluster={"local": 2}, nodes=1, spares=1)
    (run,) = project.run("--json").runs
    assert run["hosts"] == ["local1"]
    assert said(project, run, attempt=1)["imported"] < said(project, run)["now"] + 1


TRAIN = """
    import json, sys
    warm = "torch" in sys.modules
    import random, numpy, torch, torch.distributed as dist
    chance = [random.random(), numpy.random.rand(), torch.rand(1).item()]
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))
    optimizer, losses = torch.optim.AdamW(model.parameters()), []
    for _ in range(10):
        optimizer.zero_grad()
        loss = torch.nn.functional.dropout(model(torch.randn(32, 64))).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    same = [losses, torch.get_num_threads(), "muster_watch.reporter" in sys.modules]
    print(json.dumps({"warm": warm, "chance": chance, "same": same}))
    del model  # it holds the group, whose threads may abort the exit
    dist.destroy_process_group()
"""


@pytest.mark.slow
def test_ten_steps_give_the_same_losses_warm_and_cold(project):
    found = []
    for modules in ([], ["torch", "torch._dynamo", "numpy.random"]):
        experiment(
            project, script=TRAIN, preload=modules, ranks_per_node=2, repeat=1 + bool(modules)
        )
        done = project.run("--json")
        assert "`preload`" not in done.err, done.err
        found += [said(project, run, rank) for run in done.runs for rank in (0, 1)]
    assert [one["warm"] for one in found] == [False] * 2 + [True] * 4
    assert [one["same"] for one in found[2:]] == [one["same"] for one in found[:2]] * 2
    assert found[2]["same"][2]
    assert len({number for one in found for number in one["chance"]}) == 18


@pytest.mark.slow
def test_packed_runs_import_with_their_own_devices(project):
    heavy = HEAVY + "    VALUE = os.environ['CUDA_VISIBLE_DEVICES']\n"
    script = TELL + "    assert heavy.VALUE == os.environ['CUDA_VISIBLE_DEVICES']\n"
    keys = {"cluster": None, "ranks_per_node": 1, "parallel": True, "sweep": {"x": [1, 2, 3, 4]}}
    experiment(project, heavy, script, run="python job.py {{ x }}", **keys)
    runs = project.run(
        "--json", env={"SLURM_GPUS_ON_NODE": "2", "CUDA_VISIBLE_DEVICES": "6,7"}
    ).runs
    told = [said(project, run) for run in runs]
    assert {one["value"] for one in told} == {"6", "7"}
    assert len({one["importer"] for one in told}) == 2


@pytest.mark.parametrize(
    ("keys", "terminal", "why"),
    [
        ({"container": "some/image"}, None, "they run in a container"),
        ({"launcher": "mpi"}, None, "the launcher mpi starts them"),
        ({}, Terminal(0, "/tmp/x"), "one of them has your terminal"),
    ],
)
def test_what_can_never_fork_says_so(project, keys, terminal, why):
    experiment(project, **keys)
    (run,) = Experiment(project.folder / "experiment.yaml").resolve().runs
    stage = Mock(run=run, placement=Placement((), "", "", terminal=terminal))
    context = Mock(secrets={})
    with preloading(context, Mock(), stage, "job"):
        assert f"without `preload`, since {why}" in context.note_once.call_args.args[0]

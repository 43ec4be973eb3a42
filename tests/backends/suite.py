"""The tests that every backend must pass. docs/backends.md shows how to inherit them."""

import contextlib
import json
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from lab.machine import wait_for
from project import Project

JOB = (
    'echo "rank $RANK of $WORLD_SIZE on $MUSTER_HOST"; echo "score=4$RANK"; '
    'echo "from $RANK" >"$MUSTER_RUN_DIR/made-$RANK.txt"'
)


@dataclass
class Place:
    """A folder whose cluster.yaml names a cluster that has two nodes."""

    project: Project
    env: dict[str, str] = field(default_factory=dict)
    in_job: Callable | None = None  # as `muster`, inside a job that has two nodes

    def muster(self, *arguments, status=0):
        return self.project.muster(*arguments, status=status, env=self.env)

    def write(self, run, **keys):
        self.project.experiment(run=run, nodes=2, ranks_per_node=1, workdir="/", **keys)

    def run(self, *flags, status=0):
        return self.muster("run", "experiment.yaml", "--json", *flags, status=status)

    def ask(self, command, status=0):
        return self.muster(command, self.project.out, "--json", status=status).json

    @contextlib.contextmanager
    def sleeping(self):
        """A detached run whose ranks are up. Gives a function that counts their processes."""
        seconds = f"200.{int.from_bytes(os.urandom(4), 'big')}"
        self.write(f"exec sleep {seconds}")
        self.run("--detach")
        try:
            wait_for(lambda: _processes("sleep", seconds) == 2, 60, "both ranks")
            yield lambda: _processes("sleep", seconds)
        finally:
            self.muster("cancel", self.project.out, "--force")


def _processes(*argv):
    found, wanted = 0, "\0".join(argv) + "\0"
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            found += path.read_bytes() == wanted.encode()
    return found


class BackendSuite:
    def test_a_run_gives_its_output_and_files_and_is_reused(self, place):
        place.write(JOB, collect=["made-*.txt"], metrics={"score": r"score=(\d+)"})
        (run,) = place.run().runs
        assert (run["status"], run["metrics"]["score"], len(set(run["hosts"]))) == ("ok", 40, 2)
        folder = place.project.out / "runs" / run["id"]
        for rank, host in enumerate(run["hosts"]):
            assert f"rank {rank} of 2 on {host}\n" in place.project.log(run["id"], rank).read_text()
            (made,) = folder.rglob(f"made-{rank}.txt")
            assert made.read_text() == f"from {rank}\n"

        attempts = place.project.record(run["id"])["attempts"]
        (again,) = place.run().runs
        assert (again["id"], again["status"], again["reused"]) == (run["id"], "ok", True)
        assert place.project.record(run["id"])["attempts"] == attempts

    def test_the_runs_of_a_sweep_fork_from_one_interpreter_with_preload(self, place):
        """Forks share the hash seed, which is drawn anew in each interpreter."""
        script = "import sys\nprint('fractions' in sys.modules, hash('seed'), *sys.argv[1:])\n"
        place.project.write("job.py", script)
        keys = {"nodes": 2, "ranks_per_node": 1, "sweep": {"n": [1, 2]}, "preload": ["fractions"]}
        place.project.experiment(run="python3 job.py {{ n }}", sync=True, **keys)
        done = place.run()
        first, second = (place.project.log(run["id"], 1).read_text().split() for run in done.runs)
        assert "`preload`" not in done.err
        assert (first[0], second) == ("True", ["True", first[1], "2"])

    def test_a_failing_rank_ends_the_run_and_is_named(self, place):
        place.write('[ "$RANK" = 0 ] && exec sleep 200; echo "it broke" >&2; exit 7')
        (run,) = place.run(status=1).runs
        record = place.project.record(run["id"])
        failure = record["failure"]
        assert (run["status"], failure["rank"], failure["host"]) == ("failed", 1, run["hosts"][1])
        assert record["attempts"][0]["exits"]["1"] == 7
        assert "it broke" in place.project.log(run["id"], 1).read_text()

    def test_cancelling_ends_every_rank(self, place):
        with place.sleeping() as ranks:
            assert place.ask("status")["controller"] == "running"
            place.muster("cancel", place.project.out)
            assert ranks() == 0
            state = place.ask("status", status=1)
            assert (state["controller"], state["runs"][0]["status"]) == ("finished", "cancelled")

    def test_exec_gives_each_nodes_streams_and_status(self, place):
        command = "exec", "--json", 'echo "$MUSTER_HOST"; echo trouble >&2; exit 3'
        hosts = (place.in_job or place.muster)(*command, status=1).json["hosts"]
        assert len(hosts) == 2
        for name, found in hosts.items():
            assert (found["stdout"], found["stderr"], found["exit"]) == (
                f"{name}\n",
                "trouble\n",
                3,
            )


class SchedulerSuite(BackendSuite):
    def test_a_job_is_submitted_once_polled_and_cancelled(self, place):
        with place.sleeping():
            (job,) = place.ask("status")["jobs"]
            assert job["state"] == "RUNNING"
            assert Path(job["folder"]).parents[2] == place.project.out
            assert "Picking up 1 job" in place.run("--detach").err
            assert [one["id"] for one in place.ask("status")["jobs"]] == [job["id"]]
            place.muster("cancel", place.project.out)
            assert place.ask("status", status=1)["jobs"] == []

    def test_a_job_that_the_scheduler_does_not_know_has_not_ended(self, place):
        """Its folder says that it went to another site."""
        place.write("true")
        (script,) = place.run("--dry-run").json["scripts"]
        place.run()
        folder = Path(script["path"]).parent
        for name, text in {"open": "", "job-999999": "", "cluster.json": '{"name": "far"}'}.items():
            place.project.write(folder / name, text)
        assert place.ask("status")["controller"] == "unknown"
        assert "went to cluster far" in place.run("--fresh", status=2).err

    def test_inside_a_job_a_run_takes_its_nodes_and_submits_nothing(self, place):
        place.write(JOB)
        (run,) = place.in_job("run", "experiment.yaml", "--json").runs
        assert (run["status"], len(run["hosts"])) == ("ok", 2)
        (cluster,) = json.loads((place.project.out / "manifest.json").read_text())["clusters"]
        assert cluster["allocation"] and not list(place.project.out.glob("jobs/*/*/job-*"))

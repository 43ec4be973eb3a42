"""A job on more nodes than may log in at once, or than a lab could hold."""

import asyncio
import json
import os
import random
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import muster
from lab.simulated import log_text, run_job
from muster.agent.job import numbered
from muster.core.cluster import Cluster, Host
from muster.core.errors import HostError
from muster.core.job import Job, NodeJob, Process
from muster.core.manifest import Manifest, Run
from muster.engine.admission import Admission
from muster.engine.pool import Pool
from muster.fleet.fleet import Fleet
from muster.fleet.lease import Lease
from muster.fleet.node import Node
from muster.launch import fetch, supervisor


@pytest.mark.skipif(sys.platform != "linux", reason="the simulator needs /proc")
def test_every_log_of_a_hundred_nodes_comes_back_whole(tmp_path):
    measured = run_job(tmp_path, nodes=100, ranks_per_node=2, lines=50, job_seconds=1)
    assert [log.read_bytes() for log in measured.logs] == [log_text(50)] * 200


@given(st.lists(st.from_regex(r"(n|r[12]n|é)?[0-9]{0,2}[089]?(\.a1)?\r?\n?", fullmatch=True)))
def test_any_text_comes_back_from_its_folded_form(lines):
    text = "".join(lines)
    assert numbered.unfold(numbered.fold(text)) == text


@pytest.mark.parametrize("name", ["node{}.dc1.example.org", "gpu{:04d}", "job-7f3a-{}.job-7f3a"])
def test_a_hostfile_travels_in_a_few_bytes(name):
    text = "".join(f"{name.format(n)} slots=8\n" for n in range(4096) if n != 77)
    assert len(json.dumps(folded := numbered.fold(text))) < 200
    assert numbered.unfold(folded) == text


@pytest.mark.parametrize("shared", [True, False])
def test_a_long_file_goes_once_to_nodes_that_share_its_folder(tmp_path, monkeypatch, shared):
    draw, sent = random.Random(0), []
    text = "".join(f"ip-10-0-{draw.randrange(256)}-{draw.randrange(256)}\n" for _ in range(4096))
    hosts = tuple(Host(f"local{n}", "localhost", local=True) for n in range(3))
    shares = []
    for rank, host in enumerate(hosts):
        path, log = f"{tmp_path}/{'all' if shared else rank}/hostfile", f"{tmp_path}/{rank}.log"
        process = Process(rank, ("cat", path), "/", log)
        shares.append(NodeJob(host.name, (process,), (), {path: text}))

    async def call(self, function, *args, real=Node.call, **kwargs):
        sent.extend(kwargs.get("files", ()))
        return await real(self, function, *args, **kwargs)

    async def run():
        async with Fleet(Cluster(hosts)) as fleet:
            nodes, _ = await fleet.connect_all()
            await supervisor.Supervisor(Job(tuple(shares)), nodes, {}).run(60)

    monkeypatch.setattr(Node, "call", call)
    asyncio.run(run())
    assert [log.read_text() for log in tmp_path.glob("*.log")] == [text] * 3
    assert len(sent) == (1 if shared else 3)


def test_a_large_job_renews_its_leases_less_often_but_in_time():
    assert [Lease(60, nodes=n).interval for n in (1, 1024, 2048, 10**6)] == [2, 2, 4, 7.5]
    assert Lease(60, nodes=10**6).allowance == Lease(60).allowance + 11


@pytest.mark.parametrize("lost", [0, 1])
def test_logs_come_in_pieces_that_span_ranks_and_a_cut_one_is_named(tmp_path, monkeypatch, lost):
    monkeypatch.setattr(fetch, "_PIECE", 7)
    host, logs = Host("local0", "localhost", local=True), [b"abc", b"", b"0123456789", b"xyz"]
    ranks = tuple(Process(rank, (), "/", f"{tmp_path}/own-{rank}") for rank in range(4))
    for process, log in zip(ranks, logs, strict=True):
        Path(process.log).write_bytes(log[: len(log) - lost * (process.rank == 2)])

    async def run():
        async with Fleet(Cluster((host,))) as fleet:
            fetcher = fetch.LogFetcher(Job((NodeJob(host.name, ranks),)), tmp_path)
            fetcher.grew(await fleet.connect(host), dict(enumerate(map(len, logs))))
            await fetcher.finish()

    with pytest.raises(HostError, match=r"has less of .*own-2") if lost else nullcontext():
        asyncio.run(run())
    expected = [b"abc", b"", b"012345678", b""] if lost else logs
    assert [(tmp_path / f"rank-{rank}.log").read_bytes() for rank in range(4)] == expected


@pytest.mark.parametrize("gpus", [0, 2])
def test_the_hosts_of_parallel_runs_are_admitted_side_by_side(project, tmp_path_factory, gpus):
    """The logins to the last three hosts each wait for the other two."""
    tools = tmp_path_factory.mktemp("bin")
    (tools / "ssh").write_text(
        f"""#!/bin/sh
case " $* " in *" -G "*) echo controlpath none; exit;; esac
while [ "$1" != -- ]; do shift; done
touch {tools}/$2
until [ $2 = a1 ] || ls {tools}/a2 {tools}/a3 {tools}/a4 >/dev/null 2>&1; do sleep 0.05; done
shift 2; exec sh -c "$*"
"""
    )
    (tools / "ssh").chmod(0o755)
    project.experiment(
        cluster={"hosts": "a[1-4]"},
        nodes=1,
        ranks_per_node=1,
        sweep={"n": list(range(4 * (gpus or 1), 0, -1))},
        parallel=True,
        run=f"touch {tools}/up-{{{{ n }}}}; until [ -e {tools}/up-1 ]; do sleep 0.05; done",
    )
    env = {"SLURM_GPUS_ON_NODE": "2", "CUDA_VISIBLE_DEVICES": "6,7"} if gpus else {}
    runs = project.run("--json", env={"PATH": f"{tools}:{os.environ['PATH']}", **env}).runs
    assert [run["hosts"] for run in runs] == [[f"a{n}"] for n in "1234" for _ in range(gpus or 1)]


def test_a_look_for_a_spare_and_a_head_start_never_admit_one_host_at_once(monkeypatch):
    cluster = Cluster((Host("local0", "localhost", local=True),))
    runs, seen = (Run("slow", "true", "/"), Run("next", "true", "/")), []

    async def admit(self, node, run, real=Admission.admit):
        seen.append(run.id)
        await real(self, node, run)
        seen.append(run.id)

    async def both():
        async with Fleet(cluster) as fleet:
            await fleet.connect_all()
            pool = Pool(fleet, Manifest("name", "/experiment.yaml", (cluster,), runs), print)
            await asyncio.gather(pool.has_spare(runs[0]), pool.take(runs[1]))

    monkeypatch.setattr(Admission, "admit", admit)
    asyncio.run(both())
    assert seen[::2] == seen[1::2] and seen[-1] == "next"


def test_only_a_failed_rank_keeps_its_last_words_in_a_large_job(project, monkeypatch):
    monkeypatch.setattr(supervisor, "_MOST_TAILS", 0)
    command = (
        'echo result: score=7; [ "$RANK{{ n }}" != 12 ] || { echo "ValueError: no data"; exit 1; }'
    )
    file = project.experiment(cluster={"local": 2}, sweep={"n": [1, 2]}, run=command)
    well, failed = muster.run(file, out=project.out).runs
    assert (well.status, well.metrics) == ("ok", {"score": 7})
    assert "ValueError: no data" in failed.failure.lines

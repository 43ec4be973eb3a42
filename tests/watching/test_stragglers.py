"""Real torch jobs under gloo."""

import pytest

slow = pytest.mark.slow


def named(done):
    return [(one["host"], one["rank"]) for one in done.runs[0]["stragglers"]]


def test_a_slow_host_is_named_and_replaced(train, project):
    """The job has a sitecustomize of its own."""
    project.write("site/sitecustomize.py", "print('the own sitecustomize ran')")
    done = train(
        "allreduce --steps 60 --work 0.04 --slow local1 --factor 3 --save-every 5",
        hosts=3,
        nodes=2,
        spares=1,
        on_straggler="replace",
        env={"PYTHONPATH": str(project.folder / "site")},
    )
    (run,) = done.runs
    assert named(done) == [("local1", 1)] and run["hosts"] == ["local0", "local2"]
    assert run["stragglers"][0]["slowdown"] > 1.5
    assert "local1 rank 1 is a straggler" in run["warnings"][0]
    assert done.err.index("rank 1 is a straggler") < done.err.index("Retry 1 of 1")
    assert project.record(run["id"])["attempts"][0]["failure"]["cause"] == "straggler"
    assert "the own sitecustomize ran" in project.log(run["id"], rank=1).read_text()
    page = (project.out / "report.html").read_text()
    assert "rank 1 makes steps take" in page and f"goodput {run['goodput']:.1%}"[:10] in page


@slow
@pytest.mark.parametrize(
    ("layout", "rank", "slowdown"),
    [("allreduce", 0, 2), ("ddp", 2, 2), ("pipeline", 1, 11 / 7), ("gpipe", 3, 11 / 7)],
)
def test_the_slowdown_is_that_of_the_steps(train, layout, rank, slowdown):
    done = train(f"{layout} --steps 50 --work 0.15 --slow {rank} --factor 2 --since 20")
    assert named(done) == [(f"local{rank}", rank)]
    assert done.runs[0]["stragglers"][0]["slowdown"] == pytest.approx(slowdown, rel=0.2)


@slow
def test_a_rank_that_pauses_to_save_is_none_whatever_the_clocks_say(train):
    done = train("allreduce --steps 70 --save-every 5 --save-takes 0.6 --clock-ahead 86400")
    assert (done.runs[0]["stragglers"], done.runs[0]["warnings"]) == ([], [])


@slow
@pytest.mark.parametrize("launcher", ["torchrun", "node"])
def test_under_other_launchers(train, launcher):
    command = "training.py allreduce --steps 30 --slow 1 --factor 2"
    first = "python" if launcher == "torchrun" else "torchrun --nproc-per-node 2"
    done = train("", hosts=1, ranks_per_node=2, launcher=launcher, run=f"{first} {command}")
    assert named(done) == [("local0", 1)]


@slow
def test_with_no_spare_the_job_goes_on(train):
    done = train(
        "allreduce --steps 50 --slow 1 --factor 2", hosts=2, retries=1, on_straggler="replace"
    )
    assert done.runs[0]["attempts"] == 1 and "no spare host is free" in done.err


@slow
def test_a_rank_that_is_slow_on_any_host_is_moved_only_once(train):
    arguments = "allreduce --steps 55 --slow 1 --factor 2"
    done = train(arguments, nodes=2, spares=2, on_straggler="replace")
    assert done.runs[0]["attempts"] == 2 and "slow on its last host too" in done.err


@slow
def test_a_busy_cpu_is_given_as_the_reason(train, project):
    program = """
        import os, subprocess, sys, time, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        if dist.get_rank() == 1:
            os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
            for _ in range(3):
                subprocess.Popen([sys.executable, "-c", "while True: pass"])
        for step in range(40):
            end = time.thread_time() + 0.04
            while dist.get_rank() == 1 and time.thread_time() < end:
                pass
            time.sleep(0.05 * (dist.get_rank() == 0))
            dist.all_reduce(torch.ones(1))
        dist.destroy_process_group()  # or gloo's thread may abort the exit
    """
    project.write("crowded.py", program)
    (warning,) = train("", hosts=2, run="python crowded.py").runs[0]["warnings"]
    assert "local1 rank 1" in warning and "its CPU is busy" in warning


@slow
def test_a_hang_in_which_all_stacks_are_alike_names_the_rank(train, project):
    """Rank 2 is stuck in its own backward pass, and the others wait for it in theirs."""
    program = """
        import functools, time, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
        for step in range(9):
            loss = model(torch.ones(4)).sum()
            if step == 5 and dist.get_rank() == 2:
                loss.register_hook(functools.partial(next, map(time.sleep, [999])))
            loss.backward()
            print(f"step={step} loss=1.0")
    """
    project.write("stuck.py", program)
    done = train("", hosts=3, status=1, run="python stuck.py", hang_timeout="40s")
    failure = done.runs[0]["failure"]
    assert (failure["cause"], failure["host"], failure["rank"]) == ("hang", "local2", 2)
    assert "like the others" in failure["message"] and failure["lines"][0].startswith("ranks 0-2")


@slow
def test_the_watch_breaks_nothing(train, project):
    """Not compiled code, not a fork, not an error of torch's, and not a fault of its own."""
    program = """
        import contextlib, datetime, os, sys, threading, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        hooks = sys.modules["muster_watch.reporter"]._reporter._hooks
        assert threading.active_count() == 1
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

        @torch.compile(backend="eager", fullgraph=True)
        def reduce(x):
            dist.all_reduce(x)
            return x + 1

        @torch.compile(backend="eager")
        def step(x):
            model(x).sum().backward()
            optimizer.step()
            dist.all_reduce(x, async_op=True).wait()
            return x + 1

        for broken in (False, True):
            for batch in torch.utils.data.DataLoader([torch.ones(4)] * 12, num_workers=1):
                assert reduce(batch.clone()).sum() == step(batch).sum() == 12
            model(torch.ones(4)).sum().backward()
            assert hooks.on != broken, broken
            hooks._recorder._dump, hooks._recorder._stride = None, 1

        class Own(dist.Work):
            waits = 0

            def wait(self, *timeout):
                self.waits += 1
                return super().wait(datetime.timedelta(milliseconds=1))

        with contextlib.suppress(RuntimeError):
            (own := Own()).wait()
        assert own.waits == 1, own.waits
        try:
            dist.Work.wait(None, "no time")
        except TypeError:
            print("all is well")
        dist.destroy_process_group()
        from muster_workloads.shutdown import wait_for_workers
        wait_for_workers()
    """
    project.write("various.py", program)
    (run,) = train("", hosts=2, run="python various.py").runs
    said = project.log(run["id"]).read_text()
    assert said.endswith("all is well\n") and "watch/" not in said and "Warning" not in said, said


@slow
def test_a_rank_that_was_forked_is_watched(train):
    done = train("allreduce --steps 30 --slow 1 --factor 2", hosts=2, preload=["torch"])
    assert named(done) == [("local1", 1)] and "`preload`" not in done.err

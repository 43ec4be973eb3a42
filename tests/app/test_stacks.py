from lab.machine import wait_for

JOB = """
    import os, pathlib, time

    def load(): pathlib.Path("up-" + os.environ["RANK"]).touch(); time.sleep(100)
    def wait(): pathlib.Path("up-" + os.environ["RANK"]).touch(); time.sleep(100)

    load() if os.environ["RANK"] == "1" else wait()
"""


def test_stacks_are_grouped_and_the_job_goes_on(project, lab_available):
    """With the lab's tests, since py-spy may need root."""
    project.write("job.py", JOB)
    project.experiment(cluster={"local": 3}, run="python job.py")
    project.run("--detach")
    try:
        wait_for(lambda: len(list(project.folder.glob("up-*"))) == 3)
        wanted = ("rank 1 on local1: in load", "ranks 0,2 on local[0,2]: in wait")

        def shown():
            said = project.muster("status", project.out, "--stacks").out
            return all(words in said for words in wanted)

        wait_for(shown, what="the grouped stacks")
        (run,) = project.muster("status", project.out, "--json").runs
        assert (run["status"], run["attempts"]) == ("running", 1)
    finally:
        project.muster("cancel", project.out)

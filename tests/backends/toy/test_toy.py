"""A backend that only this folder knows of. Its jobs run with `python -E`, so it must travel."""

import json
from pathlib import Path

import pytest

from backends.suite import Place, SchedulerSuite

INSTALLED = {"PYTHONPATH": str(Path(__file__).parent), "PYTHONDONTWRITEBYTECODE": "1"}


@pytest.fixture
def place(project):
    def in_job(*arguments, status=0):
        job = {"TOY_JOB": "77.toy", "TOY_NODES": "a b"}
        return project.muster(*arguments, status=status, env=INSTALLED | job)

    project.write("cluster.yaml", "toy: {queue: ../queue-of-" + project.folder.name + "}")
    return Place(project, INSTALLED, in_job)


class TestToy(SchedulerSuite):
    pass


def test_the_id_of_the_users_job_is_no_input(place):
    place.write("echo $TOY_JOB")
    place.in_job("run", "experiment.yaml")
    place.env = INSTALLED | {"TOY_JOB": "78.toy", "TOY_NODES": "c d"}
    assert place.run().runs[0]["reused"]


def test_its_key_is_checked_and_described_like_any_other(place):
    schema = json.loads(place.muster("schema", "cluster").out)
    assert "toy queue" in schema["properties"]["toy"]["description"]
    place.write("true", toy={"most_nodes": 1})
    assert "Toy refused the job" in place.run(status=2).err
    place.project.write("cluster.yaml", "toy:\n  qeueu: q\n")
    assert 'cluster.yaml:2: unknown key "qeueu"' in place.run(status=2).err
    place.project.write("cluster.yaml", "toy:\nlocal: 2\n")
    assert "both `local` and `toy` are set" in place.run(status=2).err


def test_a_waiting_job_in_a_state_that_nobody_knows_is_not_taken_for_ended(place):
    place.project.write("cluster.yaml", "toy:")
    place.project.write("queue/hold", "")
    place.write("true")
    place.run("--detach")
    try:
        assert "Job 1.toy is pending (held)" in place.ask("status")["detail"]
        place.project.write("queue/1.toy/state", "UNKNOWN")
        assert place.ask("status")["runs"][0]["status"] == "queued"
        said = place.project.muster("status", place.project.out, status=2).err
        assert 'the backend "toy" is not installed' in said
    finally:
        place.muster("cancel", place.project.out)
    assert place.ask("status", status=1)["runs"][0]["status"] == "cancelled"

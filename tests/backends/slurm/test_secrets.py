"""Secrets in a batch job, whose followers and output file must not show them."""

import pytest

from canaries import TOKEN, assert_hidden


@pytest.mark.parametrize("launcher", ["torch", "mpi"])
def test_secrets_reach_a_batch_job_and_only_its_logs(site, launcher):
    site.experiment(
        nodes=2,
        launcher=launcher,
        pass_env=["A_TOKEN"],
        env={"MYSQL_PWD": "CANARY2"},
        setup="export B_TOKEN=CANARY3",
        before=["echo $A_TOKEN"],
        run="C_TOKEN=CANARY4; echo step=1 loss=2 a=$A_TOKEN b=$MYSQL_PWD c=$B_TOKEN d=$C_TOKEN",
    )
    done = site.run("--json", env={"A_TOKEN": TOKEN})
    said = site.log(done.runs[0]["id"], rank=1).read_text()
    assert f"a={TOKEN} b=CANARY2 c=CANARY3 d=CANARY4" in said
    assert "a=<secret>" in done.err
    assert_hidden(site, done, site.muster("status", site.out))

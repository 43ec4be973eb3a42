"""Every Python example in the manual of 9558b77, run unchanged. The copies are by page."""

import subprocess
import sys

import pytest

from lab.machine import HOME
from plugged import EXAMPLES, TICKS, example, install

ATTENTION = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
torch.manual_seed(0)
seq = 16
all_tokens, whole = torch.arange(seq)[None], torch.randn(3, 1, 2, seq, 8)
mine = [[0, 1, 2, 3, 12, 13, 14, 15], list(range(4, 12))][dist.get_rank()]
q, k, v = whole[:, :, :, mine]
{example}
assert tokens.tolist() == [mine] and positions.tolist() == mine
expected = torch.nn.functional.scaled_dot_product_attention(*whole, is_causal=True)
torch.testing.assert_close(out, expected[:, :, mine])
dist.destroy_process_group()
"""


@pytest.fixture
def aliases(lab):
    """The names that the examples use. `head` can log in to the others."""
    names = {"gpu01": "n1", "gpu02": "n2", "head": "n4"}
    config = "".join(f"Host {alias}\n HostName {host}\n" for alias, host in names.items())
    lab.controller.write(f"{HOME}/.ssh/config", config, 0o600)
    key = f"{HOME}/.ssh/id_ed25519"
    lab["n4"].write(key, lab.controller.path(key).read_text(), 0o600)
    lab["n4"].write(f"{HOME}/.ssh/known_hosts", lab.known_hosts)
    yield
    (lab.controller.home / ".ssh/config").unlink()
    lab["n4"].sh("rm -rf .ssh/id_ed25519 .ssh/known_hosts muster", user=True, cwd=HOME)


def python(project, program, env=None):
    project.write("program.py", program)
    env = project.lab.user_environment() | (env or {})
    command = "python program.py"
    return project.lab.controller.sh(command, user=True, cwd=project.folder, env=env)


def test_each_copy_has_a_test():
    pages = {path.name.partition(".")[0] for path in EXAMPLES.iterdir()}
    assert pages == {name.split("_")[1] for name in globals() if name.endswith("_page")}


def test_experiments_page(shared, aliases):
    shared.experiment(run="echo step=1 loss={{ seq }}", sweep={"seq": [1]})
    lines = python(shared, example("experiments")).splitlines()
    assert [line.partition(" ok ")[0] for line in lines] == ["{'seq': 1024}", "{'seq': 2048}"]
    assert "'loss': 2048" in lines[1]


def test_detached_page(shared, aliases):
    shared.experiment(cluster={"hosts": "n[1-2]"}, run="sleep 100")
    python(shared, example("detached"))
    (run,) = shared.muster("status", "results/a", "--json", status=1).runs
    assert run["status"] == "cancelled"


def test_results_page(project):
    project.write("a.log", subprocess.check_output(TICKS, shell=True))
    done = project.muster("parse", "a.log", "--json", env=install(project))
    assert done.json["records"] == [{"step": n, "step_time_ms": 20} for n in (1, 2)]


def test_checks_page(project):
    done = project.muster("check", "--only", "bios", "--json", env=install(project))
    (finding,) = done.json["findings"]
    assert finding["message"].startswith("the BIOS is") and finding["fix"] == "Install 2.4.1."


def test_attention_page(project):
    project.write("job.py", ATTENTION.format(example=example("attention")))
    project.experiment(run=f"{sys.executable} job.py", ranks_per_node=2)
    assert project.run("--json").runs[0]["status"] == "ok"


@pytest.mark.parametrize("folder", ["shared", "unshared"])
def test_a_mapping_and_the_plugins_go_to_a_head_node(request, unshared, aliases, folder):
    project = request.getfixturevalue(folder)
    project.write("job.sh", TICKS)
    keys = {"cluster": {"hosts": "n[1-2]"}, "run": "bash job.sh", "sync": folder == "unshared"}
    program = f"""
        import muster
        state = muster.wait(muster.detach({keys}, controller="head"))
        print(state.ok, [row["step_time_ms"] for row in state.records()])
    """
    assert python(project, program, install(unshared)) == "True [20, 20]\n"

"""The three commands on this machine: their output, a site's own checks, and bad input."""

from xml.etree import ElementTree

import pytest

SITE = """
    local: 2
    checks:
      disable: [site-off]
      add:
        - {name: site-mount, run: 'echo "no /data"; [ $MUSTER_HOST = local0 ]', fix: Mount it.}
        - {name: site-absent, run: no-such-program}
        - {name: site-slow, run: sleep 60, timeout: 0.2s, severity: warn}
        - {name: site-off, run: 'false'}
"""
PLUGIN = """
    from muster.core.checks import Finding

    async def kernel(node):
        return [Finding(node.name, "site-kernel", "ok", (await node.run(["uname"])).out.strip())]

    async def broken(node):
        raise KeyError("oops")
"""


def test_a_sites_checks_in_json_and_junit(project):
    project.write("cluster.yaml", SITE)
    project.write("plugins/ours.py", PLUGIN)
    project.write("plugins/ours-1.dist-info/METADATA", "Name: ours\nVersion: 1\n")
    points = "[muster.checks]\nsite-kernel = ours:kernel\nsite-broken = ours:broken\n"
    project.write("plugins/ours-1.dist-info/entry_points.txt", points)
    flags = "--only", "site-*", "--json", "--junit", "out/check.xml"
    done = project.muster("check", *flags, status=1, env={"PYTHONPATH": "plugins"})
    found = {f["check"]: f for f in done.json["findings"] if f["host"] == "local1"}
    assert {name: finding["status"] for name, finding in found.items()} == {
        "site-absent": "skip",
        "site-broken": "fail",
        "site-kernel": "ok",
        "site-mount": "fail",
        "site-slow": "warn",
    }
    assert (found["site-mount"]["message"], found["site-mount"]["fix"]) == ("no /data", "Mount it.")
    suite = ElementTree.parse(project.folder / "out/check.xml").find("testsuite")
    assert [suite.get(key) for key in ("tests", "failures", "skipped")] == ["10", "3", "2"]


def test_the_table_folds_hosts_and_strict_counts_warnings(project):
    project.write("cluster.yaml", SITE)
    lines = project.muster("check", "--only", "site-slow", "--strict", status=1).out.splitlines()
    assert lines[1].split()[:6] == ["site-slow", "warn", "local[0-1]", "it", "timed", "out"]
    assert lines[-1] == "2 hosts: 0 failures, 2 warnings, 0 skipped, 0 ok."


def test_a_quick_check_of_the_site_keeps_a_run_off_a_host(project):
    checks = {"add": [{"name": "mount", "run": "[ $MUSTER_HOST != local0 ]", "quick": True}]}
    project.experiment(cluster={"local": 2, "checks": checks}, nodes=1, run="true")
    done = project.run("--json")
    assert done.runs[0]["hosts"] == ["local1"]
    assert "Passed over: local0 fails the check mount" in done.err


def test_each_variants_environment_is_checked_and_secrets_stay_hidden(project):
    variants = {"ours": {}, "theirs": {"setup": "echo bad $HF_TOKEN; false"}}
    project.experiment(nodes=8, run="true", pass_env=["HF_TOKEN"], venv="./env", variants=variants)
    python = '#!/bin/sh\necho \'muster-result {"python": "3.12.0", "torch": "2.8.0"}\'\n'
    project.write("env/bin/python", python, 0o755)
    flags = "experiment.yaml", "--only", "job-environment", "--json"
    done = project.muster("check", *flags, status=1, env={"HF_TOKEN": "hf_sesame"})
    ours, theirs = done.json["findings"]
    assert (ours["status"], theirs["status"]) == ("ok", "fail")
    assert "variant=theirs" in theirs["message"]
    assert "(setup)" in theirs["message"]
    assert "hf_sesame" not in done.text


def test_nodes_and_net_env_cover_every_variant(project):
    closed = {"add": [{"name": "open", "run": "[ $MUSTER_HOST != local0 ]", "quick": True}]}
    variants = {
        "a": {"cluster": {"local": 1}},
        "b": {"cluster": {"local": 2, "checks": closed}, "env": {"FI_X": "b"}},
    }
    project.experiment(run="true", variants=variants)
    hosts = project.muster("nodes", "experiment.yaml", "--json").json["hosts"]
    assert {name: host["status"] for name, host in hosts.items()} == {
        "local0": "unhealthy",
        "local1": "free",
    }
    done = project.muster("net", "env", "experiment.yaml", "--json")
    assert {name: own.get("FI_X") for name, own in done.json.items()} == {
        "local0": None,
        "local1": "b",
    }
    assert "local0 gets another FI_X for" in done.err and "variant=b" in done.err


@pytest.mark.parametrize(
    ("arguments", "cluster", "message"),
    [
        ("check --only dsik", "", 'there is no check "dsik". Did you mean "disk"?'),
        ("check --timeout soon", "", "soon"),
        ("check --junit .", "", "is a folder"),
        ("check missing.yaml", "", "does not exist"),
        ("check", "checks: {disable: clok}", 'cluster.yaml:2: there is no check "clok"'),
        ("check", "checks: {add: [{name: disk, run: df}]}", 'a check named "disk" already'),
        ("check", "env: {A: '{{ size }}'}", "If an experiment defines it, name that file too."),
        ("nodes --watch --json", "", "Keep one."),
        ("net env --shell --json", "", "Keep one."),
    ],
)
def test_bad_input(project, arguments, cluster, message):
    project.write("cluster.yaml", f"local: 1\n{cluster}\n")
    assert message in project.muster(*arguments.split(), status=2).err

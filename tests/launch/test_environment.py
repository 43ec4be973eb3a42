"""The site's environment, with real Lmod, Environment Modules and conda."""

from lab.software import LMOD, SITE, need

MODULE = "#%Module\nsetenv TOOL {0}\nprepend-path LIST /{0}\n"


def output(project, *arguments, **options):
    (run,) = project.run("--json", *arguments, **options).runs
    return project.log(run["id"]).read_text()


def test_lmod_in_a_shell_that_read_no_profile_and_the_keys_in_their_order(cluster):
    need(LMOD)
    cluster.write("modules/tool/1", MODULE.format("one"))
    cluster.write("modules/other/2.lua", 'prepend_path("LIST", "/two")')
    cluster.write("env.sh", 'module load other; SEEN="$TOOL $GONE"')
    cluster.experiment(
        pre_setup=["module use ./modules", "export GONE=here"],
        modules=["tool/1"],
        env={"LIST": {"prepend": "/before", "append": "/after"}, "GONE": None},
        setup="source env.sh",
        run='echo "$SEEN|$LIST"',
    )
    assert output(cluster, "-w", "n1,n2") == "one |/two:/before:/one:/after\n"


def test_environment_modules(over_ssh):
    need(SITE / "init/bash")
    host = over_ssh.lab["n4"]
    lmod, modules = host.path("/etc/profile.d/lmod.sh"), host.path("/etc/profile.d/modules.sh")
    over_ssh.write("modules/tool/1", MODULE.format("one"))
    over_ssh.experiment(
        pre_setup="module use ./modules",
        modules=["{{ name }}"],
        sweep={"name": ["tool", "absent"]},
        run="echo $TOOL; module --version",
    )
    modules.write_text((SITE / "init/profile.sh").read_text())
    lmod.rename(lmod.with_suffix(".off"))
    try:
        good, bad = over_ssh.run("--json", "-w", "n4", status=1).runs
    finally:
        lmod.with_suffix(".off").rename(lmod)
        modules.unlink()
    assert over_ssh.log(good["id"]).read_text().startswith("one\nModules Release")
    assert "(modules)" in bad["failure"]["message"]


def test_conda_by_path_and_by_name(project):
    need(SITE / "bin/conda")
    project.write("envs/mine/conda-meta/history", "")
    project.write("envs/mine/conda-meta/state", '{"env_vars": {"STORED": "a b"}}')
    project.write("envs/mine/etc/conda/activate.d/hook.sh", "export HOOKED=yes")
    project.write("envs/mine/bin/tool", '#!/bin/sh\necho "$CONDA_PREFIX $STORED $HOOKED"', 0o755)
    project.experiment(conda="{{ name }}", sweep={"name": ["envs/mine", "mine"]}, run="tool")
    conda = {"CONDA_EXE": f"{SITE}/bin/conda", "CONDA_ENVS_PATH": f"{project.folder}/envs"}
    for run in project.run("--json", env=conda).runs:
        assert project.log(run["id"]).read_text() == f"{project.folder}/envs/mine a b yes\n"


FAULTS = """
run: touch ran
variants:
  block:
    setup: |
      export A=1
      if true; then
        source ./gone.sh
      fi
  items:
    pre_setup:
      - "true"
      - false | cat
  venv: {venv: /gone}
  quote: {setup: "echo 'open"}
  leaves: {setup: exit 0}
  module:
    pre_setup: module use ./modules
    modules:
      - tool/1
      - absent/9
      - tool/1
"""


def test_a_failure_names_its_very_line(project):
    need(LMOD)
    project.write("modules/tool/1", MODULE.format("one"))
    project.experiment(FAULTS)
    failures = [run["failure"] for run in project.run("--json", status=1).runs]
    assert {failure["cause"] for failure in failures} == {"environment"}
    assert [failure["message"].split("experiment.yaml:")[1] for failure in failures] == [
        "7 (setup).",
        "12 (pre_setup).",
        "13 (venv).",
        "14 (setup).",
        "15 (setup).",
        "20 (modules).",
    ]
    assert not (project.folder / "ran").exists()

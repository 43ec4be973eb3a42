"""What is typed all day loads little. The benchmarks have the times; this keeps their causes."""

import re

HEAVY = re.compile(r"pydantic|ruamel|jinja2|rich|plotly|cryptography|torch")


def imported(project, *arguments, status=0, env=()):
    done = project.muster(*arguments, env=dict(env, PYTHONPROFILEIMPORTTIME="1"), status=status)
    return set(re.findall(r"^import time:.*\| +([\w.]+)$", done.err, re.M))


def test_help_loads_only_the_command_line(project):
    modules = imported(project, "--help")
    assert "muster.cli.options" in modules
    layers = {name.split(".")[1] for name in modules if name.startswith("muster.")}
    assert layers == {"cli", "core"}
    assert not [name for name in modules if HEAVY.match(name) or name == "asyncio"]


def test_exec_on_named_hosts_loads_no_library_but_click(project):
    project.write("bin/ssh", "#!/bin/sh\nexit 255\n", 0o755)
    path = {"PATH": f"{project.folder}/bin"}
    modules = imported(project, "exec", "-w", "gpu1.example.org", "true", status=1, env=path)
    assert "muster.backends.ssh.transport" in modules
    assert not [name for name in modules if HEAVY.match(name)]

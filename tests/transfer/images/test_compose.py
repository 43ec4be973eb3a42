"""`muster compose` with Docker's plugin (n1), the standalone program (n2) and podman-compose."""

import pytest

from lab.engines import load_image, write_context
from lab.machine import HOME, wait_for
from project import finish

HOSTS = ("n1", "n2", "n3")
FILE = """
services:
  work:
    image: base:1
    network_mode: host
    stop_signal: SIGKILL
    volumes: ["./notes:/notes"]
    command: >
      sh -c 'echo ${MUSTER_HOST} ${NODE_RANK}/${NNODES} ${MASTER_ADDR} ${WORD} ${MY_TOKEN}
      >> /notes/starts; exec sleep 600'
"""


@pytest.fixture(scope="module", autouse=True)
def _base_image(engines):
    load_image([engines["n1"], engines["n2"]], "base:1")
    load_image([engines["n3"]], "base:1", engine="podman")


def states(done):
    hosts = done.json["hosts"]
    return [[container["state"] for container in hosts[name]["containers"]] for name in HOSTS]


def test_up_restart_ps_and_down(engines, site):
    site.write("cluster.yaml", "hosts: n[1-3]\npass_env: [MY_TOKEN]")
    site.write("stack/compose.yaml", FILE)
    site.write("stack/notes/.keep", "")
    site.write("stack/.gitignore", ".env")
    site.write("stack/.env", "WORD=hello")

    def compose(action):
        arguments = action, "-f", "stack/compose.yaml", "--json"
        return site.muster("compose", *arguments, env={"MY_TOKEN": "hush"})

    def starts(name):
        """The hosts cannot make the folder's own path."""
        file = engines[name].path(f"{HOME}/muster/compose/stack/notes/starts")
        return file.read_text().splitlines() if file.exists() else []

    assert states(compose("up")) == [["running"]] * 3
    for rank, name in enumerate(HOSTS):
        assert wait_for(lambda name=name: starts(name)) == [
            f"{name} {rank}/3 198.18.0.11 hello hush"
        ]
    assert states(compose("ps")) == [["running"]] * 3
    # Podman would go on calling a container running that had ended with Muster's agent.
    assert all(engines[name].sh("pgrep -fx 'sleep 600'") for name in HOSTS)
    assert states(compose("restart")) == [["running"]] * 3
    wait_for(lambda: all(len(starts(name)) == 2 for name in HOSTS))
    assert states(compose("down")) == [[]] * 3


def test_a_stalled_host_holds_up_no_other(engines, site):
    site.write("cluster.yaml", "hosts: n[1-2]\nssh: {options: [ConnectTimeout=120]}")
    site.write("late/compose.yaml", FILE.replace("${MASTER_ADDR}", ""))
    site.write("late/notes/.keep", "")
    starts = [engines[name].path(f"{HOME}/muster/compose/late/notes/starts") for name in HOSTS[:2]]
    engines.end_user_processes()
    with engines.stalled(engines["n1"]):
        process = site.start("compose", "up", "-f", "late")
        wait_for(starts[1].exists, 60, "the container on n2")
    finish(process)
    wait_for(lambda: starts[0].exists() and starts[0].read_text() == "n1 0/2\n")
    site.muster("compose", "down", "-f", "late")


def test_a_build_and_its_failure(engines, site):
    site.write(
        "compose.yaml", "services: {app: {image: 'app:1', build: {context: image, network: host}}}"
    )
    write_context(site, steps="ARG WORD\nRUN echo said $WORD; test $WORD = yes\n")
    flags = "-w", "n2,n3", "--dest", "~/app", "--", "--build-arg"
    assert "n[2-3]: built" in site.muster("compose", "build", *flags, "WORD=yes").out
    assert engines["n3"].path(f"{HOME}/app/image/Dockerfile").exists()
    site.muster("image", "list", "app:1", "-w", "n2")
    done = site.muster("compose", "build", *flags, "WORD=no", status=1)
    for name in ("n2", "n3"):
        assert "said no" in done.err.partition(f"muster: {name} failed in")[2]


def test_a_host_without_compose_and_a_service_that_cannot_start(site):
    service = "{image: 'base:1', network_mode: host, command: /absent}"
    site.write("docker-compose.yml", f"services: {{broken: {service}}}")
    errors = site.muster("compose", "up", "-w", "n[2-4]", "--json", status=1).json["hosts"]
    assert "n4 has no Compose" in errors["n4"]["error"]
    assert [errors[name]["status"] for name in ("n2", "n3")] == ["failed", "failed"]

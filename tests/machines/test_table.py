"""On each machine of the table: the variables, the container's flags and the findings."""

import asyncio
import dataclasses
import os
import shlex
import subprocess

import pytest

from machines.model import network_of, two_of, values
from machines.table import AZURE, OCI, TABLE, conf
from muster.agent.job import containers
from muster.core.cluster import Cluster
from muster.core.container import Container
from muster.core.environment import Environment
from muster.core.manifest import Run
from muster.core.nodes import SH
from muster.health import check, gpu_rules
from muster.health.probe import HostProbe, Look, Workdir
from muster.launch.containers.flags import start_command
from muster.launch.defaults import around
from muster.launch.placement import NodeContext, Placement, RuntimeFacts
from muster.launch.processes import Launch
from muster.network.variables import OPEN_MPI

SOCKETS = ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME", "HYDRA_IFACE", *OPEN_MPI)
RUN = Run("id", "train", "~", nodes=2, ranks_per_node=2)
IN_DOCKER = dataclasses.replace(RUN, container=Container("image"))
each_machine = pytest.mark.parametrize("name", TABLE)


@pytest.fixture(scope="module")
def fleets(tmp_path_factory):
    return {name: two_of(row.machine, tmp_path_factory.mktemp(name)) for name, row in TABLE.items()}


def docker_words(hosts):
    (planned, _), _ = network_of(hosts, IN_DOCKER)
    host = hosts[0]
    engine = RuntimeFacts(vendor=host.facts.vendor, devices=containers.devices(str(host.root)))
    context = NodeContext(host.host, "/run", "/run/0", "/w.zip", planned.defaults, engine=engine)
    return shlex.split(start_command(Launch(IN_DOCKER, Placement((context,), "a", "1")), 0))


@each_machine
def test_the_variables_beside_the_vendors_recipe(fleets, name):
    row = TABLE[name]
    script = row.machine.plugin_script
    run = dataclasses.replace(RUN, environment=(Environment(setup=script and f". {script}"),))
    planned, notes = network_of(fleets[name], run)
    expected = dict.fromkeys(SOCKETS, row.interface) | row.variables
    for one in planned:
        assert values(one) == {name: value for name, value in expected.items() if value}
    assert notes == []
    ours = values(planned[0])
    assert {n for n, value in row.recipe.items() if ours.get(n, value) != value} == {*row.differs}


@each_machine
def test_a_job_that_follows_the_recipe_gets_just_that(fleets, name, tmp_path):
    recipe, host = TABLE[name].recipe, fleets[name][0]
    (planned, _), _ = network_of(fleets[name])
    in_file = {n: value for n, value in recipe.items() if n.startswith("NCCL_")}
    (tmp_path / "site.conf").write_text(conf(in_file))
    setup = [f"export {n}={shlex.quote(value)}" for n, value in recipe.items() if n not in in_file]
    lines = around(setup, planned.defaults, host.facts.vendor, scripted=True)
    env = {"PATH": os.defpath, "NCCL_CONF_FILE": "site.conf"}
    said = subprocess.check_output([*SH, "\n".join([*lines, "env"])], env=env, cwd=tmp_path)
    got = dict(line.split("=", 1) for line in said.decode().splitlines())
    assert {n: got.get(n) for n in recipe} == recipe | dict.fromkeys(in_file)
    assert ("OMPI_MCA_btl_tcp_if_exclude" in got) != (OPEN_MPI[0] in got)


@each_machine
def test_the_containers_flags(fleets, name):
    kinds = ("--gpus", "--device", "--cap-add", "--runtime", "--env", "--security-opt=seccomp")
    found = [word for word in docker_words(fleets[name]) if word.startswith(kinds)]
    assert sorted(found) == sorted(TABLE[name].flags)


@each_machine
def test_a_healthy_machine_has_no_failure_and_no_warning(fleets, name):
    probes = [asyncio.run(probed(host)) for host in fleets[name]]
    seen = [(rule, one) for rule, judge in check.HOST_RULES.items() for one in judge(probes[0])]
    seen += [(rule, one) for rule, judge in check.FLEET_RULES.items() for _, one in judge(probes)]
    assert [(rule, one.message) for rule, one in seen if one.status in ("warn", "fail")] == []
    assert dict(seen)["rdma-ports"].message == TABLE[name].fabric
    assert dict(seen)["gpu-count"].status == dict(seen)["gpu-busy"].status == "ok"
    assert len(probes[0].gpus) == len(TABLE[name].machine.gpus)
    assert not gpu_rules.taken(probes[0])
    assert ("imex" in dict(seen)) == (name == "gb200-nvl72")


async def probed(host):
    tool = {"nvidia": "nvidia-smi", "amd": "amd-smi", "gaudi": "hl-smi"}[host.facts.vendor]
    look = Look(
        workdir=Workdir(),
        locks={},
        tools={tool: tool},
        devices=tuple(map(str, range(host.facts.accelerators))),
        imex_channel=any("imex" in device for device in containers.devices(str(host.root))),
    )
    probe = HostProbe(host, Cluster((host.host,)), RUN, look=look, fabric=host.fabric)
    await probe.ask_tool()
    await probe.read_links()
    await probe.look_for_services()
    return probe


def test_a_container_gets_azures_topology(fleets):
    (planned, _), _ = network_of(fleets["azure-nd-h100"], IN_DOCKER)
    assert {name: planned.defaults[name].value for name in AZURE} == AZURE
    assert "{0}:{0}:ro".format(AZURE["NCCL_TOPO_FILE"]) in docker_words(fleets["azure-nd-h100"])


def test_a_container_gets_ocis_settings_and_its_plugin_only_if_that_is_there(fleets):
    (planned, _), _ = network_of(fleets["oci-h100"], IN_DOCKER)
    assert {name: planned.defaults[name].value for name in OCI} == OCI
    assert planned.defaults["NCCL_NET_PLUGIN"].needs == OCI["NCCL_NET_PLUGIN"]
    assert not any("hpcx" in word for word in docker_words(fleets["oci-h100"]))


def test_a_container_on_slingshot_keeps_its_own_plugin_and_monitor(tmp_path):
    machine = TABLE["frontier"].machine
    site = {"NCCL_NET": "AWS Libfabric", "NCCL_NET_PLUGIN": "ofi", "FI_MR_CACHE_MONITOR": "kdreg2"}
    machine = dataclasses.replace(machine, files=machine.files | {"/etc/rccl.conf": conf(site)})
    (planned, _), _ = network_of(two_of(machine, tmp_path), IN_DOCKER)
    got = {name: one.value for name, one in planned.defaults.items() if name in site}
    assert got == {"FI_MR_CACHE_MONITOR": "userfaultfd"}


def test_gaudis_container_gets_intels_setting(fleets):
    (planned, _), _ = network_of(fleets["gaudi2"], IN_DOCKER)
    assert values(planned)["OMPI_MCA_btl_vader_single_copy_mechanism"] == "none"


def test_a_job_that_does_not_load_googles_plugin_is_told_how(fleets):
    _, (note,) = network_of(fleets["gcp-a3-ultra"])
    assert "`setup: . /usr/local/gib/scripts/set_nccl_env.sh`" in note

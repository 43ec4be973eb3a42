"""What real machines show: a host is passed over only where the job would fail."""

import asyncio
import json
import os
import subprocess
from types import SimpleNamespace

import pytest

from health.fakes import by_host, nvidia_xml, probed, process, says
from health.test_accelerators import AMD_METRIC, on_amd, on_nvidia, problems
from muster.agent.probes import facts, system
from muster.backends.base import Allocation
from muster.core.environment import EnvChange, Environment
from muster.core.errors import HostError
from muster.core.manifest import Run
from muster.engine.domains import in_one_domain
from muster.fleet.node import Ran
from muster.health import fabric_rules, gpu_rules, host_rules, stack_rules
from muster.health.probe import KernelLog, Look, Stack
from muster.hosts.driver import plan_reload
from muster.network.fabric import Fabric, Port
from muster_workloads import stack

RACK = {"name": "NVIDIA GB200", "cluster": "7a1b0c55-0000-4000-8000-00000000002a", "clique": 7}
TO_NONE = "154, GPU recovery action changed from 0x1 (GPU Reset Required) to 0x0 (None)"


def action(text):
    return f"<gpu_recovery_action>{text}</gpu_recovery_action>"


def host(xml, devices=("0", "1"), env=None, run=None, look=None, **fields):
    changes = tuple(EnvChange(name, "set", value) for name, value in (env or {}).items())
    shape = {"command": "", "workdir": "~", "environment": (Environment(env=changes),)}
    return probed(
        {"nvidia-smi -q": xml},
        facts={"vendor": "nvidia"},
        look=Look(tools={"nvidia-smi": "nvidia-smi"}, devices=devices, **look or {}),
        run=Run("id", **shape | (run or {})),
        **fields,
    )


def xids(probe, *lines, bus="18"):
    text = "\n".join(f"[ 100.0] NVRM: Xid (PCI:0000:{bus}:00): {line}" for line in lines)
    probe.log = KernelLog(Ran(0, text, ""), 200)
    return says(gpu_rules.xid(probe))


@pytest.mark.parametrize("mark", [{"mode": "ATS"}, {"more": "<c2c_mode>Enabled</c2c_mode>"}])
def test_page_cache_in_a_grace_hoppers_memory_is_nobodys_job(mark):
    assert problems(on_nvidia(used="50000 MiB", **mark)) == ""
    assert "in use by ada" in problems(on_nvidia(processes=process(7), **mark))


def test_only_a_process_keeps_a_job_from_gpus_that_a_scheduler_gave_it():
    for fault, refused in (({"used": "9000 MiB"}, False), ({"processes": process(7)}, True)):
        probe = on_nvidia(**fault)
        assert gpu_rules.taken(probe)
        probe.node.allocation = Allocation(exclusive=True)
        assert (bool(gpu_rules.taken(probe)), "in use" in problems(probe)) == (refused, True)


@pytest.mark.parametrize(
    ("lines", "status"),
    [
        *(([f"{code}, pid=1"], "fail") for code in (46, 110, 136, 155, 156, 158)),
        (["149, NETIR_INT  Fatal   XC0 i0 Link -1"], "fail"),
        (["146, TLW_RX Nonfatal XC0 i0 Link 00"], "warn"),
        (["137, TLC RX interrupt"], "ok"),
        (
            ["154, GPU recovery action changed from 0x0 (None) to 0x2 (Node Reboot Required)"],
            "fail",
        ),
        (["48, DBE", TO_NONE], "warn"),
        (["48, DBE", TO_NONE, "48, DBE"], "fail"),
        ([TO_NONE], "ok"),
    ],
)
def test_an_xid_rules_a_host_out_until_the_gpu_has_recovered(lines, status):
    assert xids(host(nvidia_xml()), *lines).startswith(status)


def test_a_gpu_that_was_reset_is_used_again():
    probe = host(nvidia_xml(more=action("None")))
    assert xids(probe, "95, uncontained", bus="19").startswith("warn")
    assert xids(probe, "95, uncontained", bus="18").startswith("fail")


def test_the_xid_of_another_jobs_gpu_is_not_ours_unless_one_of_ours_is_missing():
    confined = {"look": {"confined": True}}
    assert xids(host(nvidia_xml(), **confined), "79, off", bus="9b").startswith("ok")
    assert xids(host(nvidia_xml(1), **confined), "79, off", bus="9b").startswith("fail")
    assert xids(host(nvidia_xml()), "79, off", bus="9b").startswith("fail")


def test_a_fatal_error_of_an_nvswitch_is_not_hidden_by_the_lines_after_it(monkeypatch):
    start = "[ 100.0] nvidia-nvswitch0: SXid (PCI:0000:05:00.0): "
    ends = ("20034, Fatal, Link 30 LTSSM", "20034, Severity 1", "12028, Non-fatal, Link 32")
    ran = {"status": 0, "out": "\n".join(start + end for end in ends)}
    monkeypatch.setattr(system.commands, "run", lambda *_: ran)
    log = KernelLog(Ran(0, system.kernel_log("SXid", 1)["ran"]["out"], ""), 100)
    assert says(gpu_rules.xid(host(nvidia_xml(), look={"confined": True}, log=log))) == (
        "fail: SXid 20034 (a fatal error) on the NVSwitch at 0000:05:00"
    )


def test_any_recovery_action_but_none_fails():
    assert "Recover IMEX Domain" in problems(on_nvidia(more=action("Recover IMEX Domain")))
    assert [problems(on_nvidia(more=action(text))) for text in ("None", "N/A")] == ["", ""]


def test_cudas_numbers_for_mixed_cards_are_not_trusted():
    xml = nvidia_xml(every={"name": "T400"}, name="RTX 4090", processes=process(7))
    first = {"CUDA_VISIBLE_DEVICES": "0"}
    assert "CUDA_DEVICE_ORDER" in gpu_rules.taken(host(xml, env=first))
    assert not gpu_rules.taken(host(xml, env=first | {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}))
    assert not gpu_rules.taken(host(xml, env={"CUDA_VISIBLE_DEVICES": "GPU-00000018"}))


@pytest.mark.parametrize(
    ("targets", "nvidia", "found"),
    [
        ([110000, 100306], False, ("amd", ["0"])),
        ([100306, 110000], False, ("amd", ["1"])),
        ([110501], False, ("amd", ["0"])),
        ([90402] * 4, False, ("amd", list("0123"))),
        ([100306], True, ("nvidia", ["0"])),
    ],
)
def test_a_ryzens_graphics_count_only_when_alone(tmp_path, monkeypatch, targets, nvidia, found):
    for name in facts.VISIBLE_DEVICES["amd"]:
        monkeypatch.delenv(name, raising=False)
    for at, target in enumerate(targets):
        (folder := tmp_path / f"sys/class/kfd/kfd/topology/nodes/{at}").mkdir(parents=True)
        (folder / "properties").write_text(f"simd_count 64\ngfx_target_version {target}\n")
    if nvidia:
        (tmp_path / "proc/driver/nvidia/gpus/0000:01:00.0").mkdir(parents=True)
    assert facts.accelerators(str(tmp_path)) == found


def test_narrow_slots_and_an_idle_radeon_give_no_warning():
    assert problems(on_nvidia(every={"width": 8})) == ""
    flag = {"power": {"throttle_status": "THROTTLED"}}
    assert problems(on_amd(temperature={"hotspot": {"value": 31}}, **flag)) == ""
    assert "by heat" in problems(on_amd(temperature={"hotspot": {"value": 105}}, **flag))
    assert problems(on_amd(throttle={"ppt_violation_status": "ACTIVE"})) == ""


@pytest.mark.parametrize(
    ("fields", "status"),
    [
        ({}, "fail"),
        ({"run": {"command": "python x.py", "ranks_per_node": 2}}, "fail"),
        ({"run": {"command": "python x.py", "ranks_per_node": 1}}, "warn"),
        ({"env": {"NCCL_MNNVL_ENABLE": "0"}}, "skip"),
        ({"look": {"imex_channel": True}}, "ok"),
        ({"look": {"imex_channel": True}, "imex": False}, "fail"),
    ],
)
def test_an_nvlink_domain_needs_imex(fields, status):
    assert says(gpu_rules.imex(host(nvidia_xml(every=RACK), **fields))).startswith(status)
    assert says(gpu_rules.imex(host(nvidia_xml(), **fields))) == ""


@pytest.mark.parametrize(
    ("racks", "wanted", "before", "chosen"),
    [
        ("aabbb", 3, "", "234"),
        ("ababa", 3, "", "024"),
        ("aab!b", 3, "", "012"),  # it fits in none, since a host of b is refused
        ("abbba", 2, "0", "04"),
        ("abbb", 2, "0", "01"),
        ("--aa", 2, "", "01"),
    ],
)
def test_a_run_stays_in_one_nvlink_domain_where_it_fits(racks, wanted, before, chosen):
    hosts, domains = [SimpleNamespace(name=str(at)) for at in range(len(racks))], {}

    async def admit(one):
        if racks[int(one.name)] == "!":
            raise HostError(one.name, "is busy")
        domains[one.name] = racks[int(one.name)].strip("-")
        return one

    async def choose():
        first = [await admit(one) for one in hosts[:wanted]]
        return await in_one_domain(first, hosts[wanted:], admit, domains, list(before))

    assert "".join(node.name for node in asyncio.run(choose())) == chosen


@pytest.mark.parametrize(
    ("switches", "runs", "status"),
    [(6, False, "fail"), (6, True, "ok"), (6, None, "skip"), (0, None, "skip")],
)
def test_an_hgx_a100_needs_fabric_manager(switches, runs, status):
    xml = nvidia_xml(every={"fabric": "N/A"})
    probe = host(xml, fabric=Fabric(nvswitches=switches), fabric_manager=runs)
    assert says(gpu_rules.fabric_manager(probe)).startswith(status)


def efa(number):
    return Fabric(tuple(Port(f"rdmap{n}", driver="efa", link="Unspecified") for n in range(number)))


@pytest.mark.parametrize("fabric", [efa, lambda number: Fabric(slingshot=number)])
def test_efa_and_slingshot_need_their_number_and_their_plugin(fabric):
    probes = [probed(name=f"n{at}", fabric=fabric(n)) for at, n in enumerate([4, 4, 1, 0])]
    found = by_host(fabric_rules.ports(probes))
    assert list(found) == ["n2", "n3"]
    assert found["n2"].endswith("adapters than others: n[0-1]: 4, n2: 1\n")
    for plugin in (True, False):
        has = Stack(
            torch="2.8", cuda="12", verbs_library=True, verbs_devices=True, ofi_plugin=plugin
        )
        found = by_host(stack_rules.environments([host(nvidia_xml(), fabric=fabric(4), stack=has)]))
        assert ("libfabric plugin" in found.get("n1", "")) != plugin


def test_only_a_plugin_that_has_libfabric_counts(tmp_path, monkeypatch):
    for function in ("fi_getinfo", "ucp_init"):
        library, source = tmp_path / f"{function}.so", f"void {function}(void) {{}}"
        subprocess.run(
            ["cc", "-shared", "-xc", "-", "-o", library], input=source, text=True, check=True
        )
        monkeypatch.setenv("NCCL_NET_PLUGIN", os.fspath(library))
        assert stack._ofi_plugin() == (function == "fi_getinfo")


def test_amds_links_are_read_and_not_inferred_from_who_can_be_reached():
    def links(**answers):
        metric = json.dumps([AMD_METRIC, AMD_METRIC | {"gpu": 1}])
        more = {f"amd-smi {name}": json.dumps(answer, indent=1) for name, answer in answers.items()}
        return says(gpu_rules.links(probed({"amd-smi metric": metric} | more)))

    def rows(*states):
        return [{"gpu": at, "bdf": "x", "link_status": s.split()} for at, s in enumerate(states)]

    assert links(xgmi=rows("X U U", "U U X")) == "ok: 2 XGMI links up on each"
    wrapped = {"link_status": rows("SELF U/U", "U/D SELF")}
    assert links(xgmi=wrapped) == "fail: GPU 1 has 1 of 2 XGMI links up"
    peers = [{"link_type": "XGMI", "link_status": "ENABLED"}]
    assert links(topology=[{"gpu": at, "links": peers} for at in (0, 1)]).startswith("skip")


def test_a_reload_replaces_all_of_amds_dkms_modules():
    loaded = {"amdkcl": ["amdttm", "amdgpu"], "amdttm": ["amdgpu"], "amdgpu": [], "drm": ["amdgpu"]}
    plan = plan_reload("amd", loaded | {"amd_pmc": []})
    assert (plan.unload, plan.load) == (("amdgpu", "amdttm", "amdkcl"), ("amdgpu",))


@pytest.mark.parametrize(("cpus", "status"), [(2, "warn"), (8, "ok")])
def test_one_cpu_for_each_gpu_is_too_few(cpus, status):
    probe = host(nvidia_xml(), look={"cpus": cpus, "all_cpus": 64})
    assert says(host_rules.cpus(probe)).startswith(status)

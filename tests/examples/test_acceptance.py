import shutil
from xml.etree import ElementTree

from lab.machine import REPOSITORY
from lab.slurm import Slurm, need_slurm
from lab.software import LMOD, need
from project import Project

EXAMPLE = REPOSITORY / "examples/acceptance"


def test_the_real_one_needs_no_cluster_for_a_dry_run(project):
    shutil.copytree(EXAMPLE, project.folder, dirs_exist_ok=True)
    done = project.run("--dry-run")
    assert "#SBATCH --gpus-per-node=8" in done.out
    for words in ("conda create", "module load PrgEnv-gnu", "FI_CXI_RX_MATCH_MODE=hybrid"):
        assert words in done.err


def test_the_small_one_gives_a_harness_its_verdict_on_slurm(new_lab):
    need_slurm()
    need(LMOD)
    Slurm(new_lab)
    site = Project(new_lab.shared, new_lab)
    site.write("small.yaml", (EXAMPLE / "small.yaml").read_bytes())
    site.write("modules/site/1.lua", 'setenv("FI_MR_CACHE_MONITOR", "userfaultfd")')
    site.write("lab.yaml", "slurm: {partition: main}\npre_setup: module use modules\nmodules: site")
    flags = "-c", "lab.yaml", "--junit", "junit.xml", "--metrics-file", "metrics.txt"
    too_slow = "--set", ".nodes=2", "--set", ".expect.min.samples_per_s=1e9"
    site.muster("run", "small.yaml", *flags, *too_slow, status=3)

    cases = ElementTree.parse(site.folder / "junit.xml").iter("testcase")
    failed = {case.get("name").split()[-1]: case.find("failure") is not None for case in cases}
    assert len(failed) == 3
    assert [name for name in failed if failed[name]] == ["samples_per_s"]
    metrics = dict(line.split("=") for line in (site.folder / "metrics.txt").read_text().split())
    assert float(metrics["profiled_tflops"]) > 0
    assert list(site.folder.glob("results/*/runs/*/work/tensorboard/*tfevents*"))

import hashlib
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from canaries import assert_hidden
from lab.machine import wait_for
from project import finish

# Lines, then binary bytes, then one line with no end: more than the memory that may be used.
FLOOD = """
import hashlib, random, sys
digest = hashlib.sha256()
lines = b"x" * 99 + b"\\n"
for block, times in ((lines, 10_000), (random.randbytes(1000), 1000), (b"y" * 1000, 1000)):
    for _ in range(250 if block[0] == ord("y") else 50):
        digest.update(block * times)
        sys.stdout.buffer.write(block * times)
digest.update(b" score=7")
sys.stdout.buffer.write(b" score=7")
open("digest", "w").write(digest.hexdigest())
"""


@pytest.mark.parametrize("place", ["shared", "unshared"])
def test_a_flood_of_output_is_logged_whole_and_not_held(request, place, shared, lab):
    project = request.getfixturevalue(place)
    shared.write("flood.py", FLOOD)
    project.experiment(
        cluster={"hosts": "n1"},
        workdir=str(shared.folder),
        run="python flood.py",
        metrics={"score": r"score=(\d+)"},
    )
    process = project.start("run", "experiment.yaml", "--json")
    status, peak = Path(f"/proc/{process.inner}/status"), [0]

    def watch():
        try:
            peak.append(int(status.read_text().partition("VmHWM:")[2].split()[0]))
        except (OSError, IndexError):
            return True

    with ThreadPoolExecutor() as pool:
        pool.submit(wait_for, watch, 200)
        (run,) = finish(process).runs
    assert 0 < max(peak) < 200_000  # KiB; the log is 350 MB
    assert run["metrics"] == {"score": 7}
    digest = hashlib.sha256()
    with project.log(run["id"]).open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    assert digest.hexdigest() == (shared.folder / "digest").read_text()
    shutil.rmtree(project.out)
    shutil.rmtree(lab["n1"].home / "muster", ignore_errors=True)


def test_secrets_reach_the_job_and_no_record_or_process_list(shared, lab):
    secrets = {"HF_TOKEN": "hf_from_the_shell", "WANDB_API_KEY": "key-in-the-file"}
    shared.write(
        "job.sh",
        'echo "got $HF_TOKEN $WANDB_API_KEY"; touch up; until [ -e go ]; do sleep .1; done; exit 1',
    )
    shared.experiment(
        cluster={"hosts": "n1", "pass_env": ["HF_TOKEN"]},
        env={"WANDB_API_KEY": secrets["WANDB_API_KEY"], "TOKENIZERS_PARALLELISM": "plainly"},
        run="bash job.sh",
    )
    env = {"HF_TOKEN": secrets["HF_TOKEN"]}
    dry = shared.run("--dry-run", env=env).text + shared.run("--dry-run", "--json", env=env).text
    process = shared.start("run", "experiment.yaml", "--json", env=env)
    wait_for((shared.folder / "up").exists)
    listed = str([machine.processes() for machine in lab.machines.values()])
    assert "job.sh" in listed
    shared.write("go", "")
    done = finish(process, 1)
    log = shared.log(done.runs[0]["id"])
    assert log.read_text() == "got hf_from_the_shell key-in-the-file\n"
    assert done.runs[0]["failure"]["lines"] == ["got <secret> <secret>"]
    files = [path for path in shared.out.rglob("*") if path.is_file() and path != log]
    records = "".join(path.read_text(errors="replace") for path in files)
    assert "HF_TOKEN" in records
    assert "plainly" in records
    for value in secrets.values():
        assert value not in dry + listed + done.out + records


def test_logs_that_are_fetched_are_private_too(unshared):
    unshared.experiment(
        cluster={"hosts": "n1"},
        workdir="~",
        launcher="torchrun",
        setup="export MY_TOKEN=CANARY1",
        run="--no-python echo step=1 loss=2 a=$MY_TOKEN --password CANARY2",
    )
    done = unshared.run("--json")
    assert "a=CANARY1 --password CANARY2" in unshared.log(done.runs[0]["id"]).read_text()
    assert_hidden(unshared, done)

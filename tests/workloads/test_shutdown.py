import subprocess
import sys

# Gloo's worker is the last to hold a tensor, and is still letting go of it when the script ends.
LATE_WORKER = """
import threading, time
from muster_workloads.startup import importing_torch

with importing_torch():
    import torch, torch.distributed as dist
    from muster_workloads.world import join

began = threading.Event()

class Slow:
    def __del__(self):
        if threading.current_thread() is not threading.main_thread():
            began.set()
            until = time.monotonic() + 0.2
            while time.monotonic() < until:
                pass
            print("let go", flush=True)

with join("cpu"):
    kept = dist.group.WORLD  # as torch's caches keep a device mesh's groups
    while not began.wait(0.05):
        tensor = torch.ones(1_000_000)
        tensor.slow = Slow()
        dist.all_reduce(tensor, async_op=True)
        del tensor
"""


def test_a_finished_workload_is_not_aborted_by_a_late_worker():
    command = [sys.executable, "-c", LATE_WORKER]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout[:7]) == (0, "let go\n"), done.stderr

import subprocess
import sys

# Each fork makes its own first call. Unsettled, one in eighty went wrong on an Intel processor.
FIRST_CALLS = """
import os
from muster_workloads import attention
import torch

torch.set_num_threads(2)
wrong = 0
for _ in range(40):
    if not os.fork():
        x = torch.linspace(-5, 0, 200_000)
        torch.ones(300, 300) @ torch.ones(300, 300)
        os._exit(not torch.equal(x.exp(), x.exp()))
    wrong += os.wait()[1] != 0
print(wrong)
"""


def test_the_first_call_of_a_function_is_as_exact_as_the_second():
    done = subprocess.run([sys.executable, "-c", FIRST_CALLS], capture_output=True, text=True)
    assert done.stdout == "0\n", done.stderr

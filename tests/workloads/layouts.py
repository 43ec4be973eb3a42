"""The models and layouts that the trainer is tested in, on CPUs and on a GPU."""

from workloads.logs import SMALL

GPT = SMALL
LLAMA = f"{SMALL} --arch llama --kv-heads 2 --ffn 64 --vocab 257"
MASKED = f"{LLAMA} --documents --window 16"
NAMES = {GPT: "gpt", LLAMA: "llama", MASKED: "masked"}
LAYOUTS = [  # the ranks, their flags and the model
    (1, "--micro-batch 3", GPT),
    (2, "", GPT),
    (2, "--bucket-mib 0.1 --micro-batch 3", GPT),
    (2, "--fsdp --micro-batch 3", GPT),
    (2, "--tp 2", GPT),
    (2, "--pp 2", GPT),
    (2, "--pp 2 --micro-batch 12", MASKED),
    (2, "--cp 2 --attention burst", GPT),
    (2, "--cp 2 --attention ring --layout striped", MASKED),
    (2, "--cp 2 --attention ulysses", GPT),
    (3, "--cp 3 --fsdp", LLAMA),
    (4, "--tp 2 --micro-batch 3", GPT),
    (4, "--tp 2 --fsdp", LLAMA),
    (4, "--pp 2 --micro-batch 2", GPT),
    (4, "--pp 2 --fsdp --micro-batch 3", GPT),
    (4, "--cp 2 --micro-batch 3 --bucket-mib 0.1", GPT),
    (4, "--tp 2 --pp 2 --micro-batch 6", GPT),
    (4, "--tp 2 --cp 2 --recompute sequence", LLAMA),
    (4, "--pp 2 --cp 2 --micro-batch 4 --recompute full", GPT),
    (4, "--cp 4 --node-size 2", GPT),
    (4, "--cp 4 --attention hybrid", LLAMA),
]

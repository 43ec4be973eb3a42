"""Logs in the shapes that the programs print, with figures that are easy to check."""

SIZES = (1024, 1048576, 1073741824)


def nccl(layout="current", name="all_reduce", wrong=0, sizes=SIZES, footer=True, scale=1.0):
    lead, cells, check = {
        "current": ("redop    root", "sum      -1", "#wrong"),
        "redop": ("redop", "sum", "error"),
        "blank redop": ("redop", "   ", "error"),
        "root": ("root", "0", "error"),
        "neither": ("", "", "error"),
    }[layout]
    lines = [f"# Collective test starting: {name}_perf"] * (layout == "current")
    lines += [
        "# nThread 1 nGpus 1 minBytes 1024 maxBytes 1073741824 step: 1024(factor) iters: 7",
        "#",
        "# Using devices",
        *(f"#  Rank  {r} Group  0 Pid  71{r} on  3node{r} device  0 [0x17] Card" for r in (0, 1)),
        "# Reducing maxBytes to 1073741824 due to memory limitation",
        f"#   size   count   type   {lead}" + f"   time   algbw   busbw  {check}" * 2,
        "#    (B)   (elements)   " + "   (us)  (GB/s)  (GB/s)" * 2,
    ]
    for place, size in enumerate(sizes, 1):
        verdict = wrong if check == "#wrong" else "3e-07"
        lines.append(
            f"{size:12}  {size // 4:12}  float  {cells}  {place * 100:7.1f}"
            f"  {place * 10 * scale:6.2f}  {place * 15 * scale:6.2f}  {verdict:>6}"
            f"  {place * 90:7.1f}  {place * 11:6.2f}  {place * 16:6.2f}    N/A"
        )
    if footer:
        lines.append(f"# Out of bounds values : {wrong} {'FAILED' if wrong else 'OK'}")
        lines += ["# Avg bus bandwidth    : 31.25 ", "#"]
    return "\n".join(lines) + "\n"


def loss(step):
    return round(9 - step % 80 / 10, 4)


def megatron_line(step, total=20, extra=""):
    return (
        f" [2031-02-03 04:05:06] iteration {step:8}/{total:8} | consumed samples: {step * 48:12} |"
        f" elapsed time per iteration (ms): {9000 if step == 1 else 500 + step % 3:.1f} |"
        f" throughput per GPU (TFLOP/s/GPU): {410 + step % 3:.1f} | learning rate: 3.000000E-04 |"
        f" global batch size:    48 | lm loss: {loss(step):.6E} | loss scale: 1.0 |"
        f" grad norm: 0.750 | number of skipped iterations:   0 | number of nan iterations:   0 |"
        f"{extra}\n"
    )


def megatron(steps=range(1, 21), total=20):
    memory = (
        "[Rank 3] (after 1 iterations) memory (MB) | allocated: 1000.5 | max allocated: 20480.0"
        " | reserved: 22000.0 | max reserved: 22000.0\n"
    )
    return "training ...\n" + memory + "".join(megatron_line(step, total) for step in steps)


def megatron_deepspeed():
    return "".join(
        f"[INFO] [Rank 0] step={step}, skipped=0, lr=[0.001], mom=[(0.9, 0.95)]\n"
        f" iteration {step:8}/      12 | consumed tokens: {step * 4096} |"
        f" elapsed time per iteration (s): 1.07 | lm-loss: {loss(step):.6E} | grad norm: nan |"
        " samples per second: 7.477 | tokens per gpu per second (tgs): 950.5 | TFLOPs: 88.20 |\n"
        for step in range(1, 13)
    )


def neox():
    return "".join(
        f" samples/sec: 64.000 | iteration {step:8}/     120 | elapsed time per iteration (ms):"
        f" 250.0 | approx flops per GPU: {'912.5GFLOPS' if step == 10 else '77.7TFLOPS'} |"
        f" MFU: 40.50% | lm_loss: {loss(step):.6E} | number of nan iterations:   0 |\n"
        "time (ms) | forward: 80.25 | batch generator: 1.50\n"
        for step in range(10, 130, 10)
    )


def torchtitan(ranks=2):
    return "".join(
        f"[titan] 2031-02-03 04:05:06,789 - root - INFO - \x1b[31mstep: {step:2}  "
        f"\x1b[32mloss: {loss(step):7.4f}  \x1b[38;2;180;60;0mgrad_norm:  1.2500  "
        f"\x1b[36mmemory: {41.5 - rank:5.2f}GiB(52.44%)  \x1b[34mtps: {1200 + step:,}  "
        f"\x1b[36mtflops: 301.10  \x1b[35mmfu: {'N/A' if step == 1 else '30.45%'}\x1b[39m\n"
        for step in range(1, 13)
        for rank in range(ranks)
    )


def internevo(between=" "):
    norm = "2.5" if between == "," else "{'0_default': 2.5, '1_fp32': 0.0}"
    return "".join(
        "2031-02-03 04:05:06,789\tINFO pipeline.py:9 in record -- "
        + between.join(
            [
                f"tflops=170.5{between}step={step}{between}loss={loss(step)}",
                f"tgs (tokens/gpu/second)=3300.25{between}lr=2e-05{between}grad_norm={norm}",
                "fwd_bwd_time=4.5\n",
            ]
        )
        for step in range(12)
    )


def huggingface(quote="", final=True):
    lines = [
        f" {n}0%|##   | {n}/10 [00:0{n}<00:09,  1.00it/s]\r{{'loss': {quote}{loss(n)}{quote}, "
        f"'learning_rate': {quote}5e-05{quote}, 'epoch': {quote}0.{n}{quote}}}\n"
        for n in range(1, 10)
    ]
    lines.append("{'eval_loss': 7.75, 'eval_runtime': 1.5, 'epoch': 0.9}\n")
    ending = (
        "{'train_runtime': 20.0, 'train_samples_per_second': 32.0, "
        "'train_steps_per_second': 0.5, 'train_loss': 8.5, 'epoch': 1.0}\n"
    )
    return "".join(lines) + ending * final


def burstengine():
    lines = []
    for step in range(4):
        lines += [
            "total_time:  11.5",
            f"loss {loss(step):.4f} grad_norm 1.5000",
            "forward_time:  3.25",
            "backward_time:  8.25",
            "optim_time:  0.5",
            "12.0",
        ]
        bars = (
            "|mem_train_allocated: 50.2500 |mem_train_reserved: 61.0000 | train: 12.0000 | "
            "tflops: 131.00 | toks: 340.50 | params: 6.50 | std: 0.00 |"
        )
        lines += [bars] * (step < 3)
    return "\n".join(lines) + "\n"


def burstengine_file():
    return "".join(
        f"{'*' * 18}\nmethod: {method}\nsp_size: 16\nseqlen: 65536\nworld_size: 16\n"
        "max_memory_reserved: 61.0000\nmax_memory_allocated: 50.2500\n"
        f"mean_time: 12.50+nan\ntoks: {toks}+nan\n"
        for method, toks in (("ring", 250.25), ("burst", 340.5))
    )


def flops():
    rows = {
        "world size": "16",
        "params per GPU": "1.3 B",
        "fwd flops per GPU": "12.5 T",
        "fwd latency": "950.5 us",
        "fwd+bwd FLOPS per GPU = 3 * fwd flops per GPU / (fwd+bwd latency)": "61.5 TFLOPS",
        "iter latency": "1.25 s",
        "FLOPS per GPU = 3 * fwd flops per GPU / iter latency": "900.5 GFLOPS",
        "samples/second": "204.8",
    }
    return (
        f"{'-' * 26} DeepSpeed Flops Profiler {'-' * 26}\nProfile Summary at step 1:\nNotations:\n"
        + "".join(f"{label + ': ':<70}  {value:<8}\n" for label, value in rows.items())
        + f"\n{'-' * 29} Aggregated Profile per GPU {'-' * 29}\ndepth 0:\n"
    )


def hccl():
    return (
        "[BENCHMARK] hcclAllGather(dataSize=4096, count=1024, dtype=float, iterations=5)\n"
        "[BENCHMARK]     NW Bandwidth   : 70000.000000 MB/s\n"
        "[BENCHMARK]     Algo Bandwidth : 10000.000000 MB/s\n"
    )


def hccl_range():
    rows = [
        ("size", "count", "type", "redop", "time", "algoBW", "nw_bw"),
        ("(B)", "(elements)", "", "", "(ms)", "(GB/s)", "(GB/s)"),
        (4096, 1024, "float", "sum", "0.025", "0.163840", "0.286720"),
        (8192, 2048, "float", "sum", "0.032", "0.256000", "0.448000"),
    ]
    table = "".join("".join(f"{cell:<14}" for cell in row) + "\n" for row in rows)
    return f"[SUMMARY REPORT]\n(src!=dst, collective=all2all, iterations=5)\n\n{table}"


def osu(title="Reduce_scatter Latency", header="Avg Latency(us)", more=""):
    rows = "".join(f"{size:<10}{size * 1.25:>18.2f}{more}\n" for size in (16, 32, 64))
    return f"# OSU MPI-CUDA {title} Test v7.4\n# Datatype: MPI_CHAR.\n# Size     {header}\n{rows}"


def own(steps=range(1, 13), time=40.0):
    return "".join(
        f"step={step} loss={loss(step):.6f} step_time_ms={time * (9 if step == 1 else 1):.3f}\n"
        for step in steps
    )


EVERY = {
    "nccl-tests": nccl(),
    "nccl-tests old": nccl("redop"),
    "nccl-tests long": nccl(sizes=[2**n for n in range(3, 15)]),
    "megatron-lm": megatron(),
    "megatron-deepspeed": megatron_deepspeed(),
    "gpt-neox": neox(),
    "torchtitan": torchtitan(),
    "internevo": internevo(),
    "internevo old": internevo(","),
    "hf-trainer": huggingface(),
    "burstengine": burstengine(),
    "burstengine file": burstengine_file(),
    "deepspeed-flops": flops(),
    "hccl-demo": hccl(),
    "hccl-demo range": hccl_range(),
    "osu": osu(),
    "muster": own(),
}

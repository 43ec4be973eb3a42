import math

import pytest

from results import logs
from results.reading import has, read


@pytest.mark.parametrize("name", logs.EVERY)
def test_each_format_is_recognised_and_whole(name):
    has(read(logs.EVERY[name]), format=name.split()[0], cut_off=False, problems=[], notes=[])


@pytest.mark.parametrize("layout", ["current", "redop", "blank redop", "root", "neither"])
def test_nccl_columns_follow_the_header(layout):
    log = read(logs.nccl(layout))
    assert [record["size_bytes"] for record in log["records"]] == list(logs.SIZES)
    has(log["records"][1], time_us=200, algbw_gb_s=20, busbw_gb_s=30, inplace_busbw_gb_s=32)
    has(log["summary"], busbw_gb_s=45, avg_busbw_gb_s=31.25, size_bytes=1 << 30)
    current = layout == "current"
    has(log["records"][0], wrong=0 if current else None, error=None if current else 3e-7)
    has(log["records"][0], collective="all_reduce" if current else None, inplace_wrong=None)


def test_nccl_first_layout_has_milliseconds_and_the_latest_has_more_columns():
    first = "#  bytes  N  type  op  time  algbw  busbw  res  time  algbw  busbw  res\n"
    log = read(first + "  64  16  float  sum  0.021  1.00  2.00  0e+00  0.020  1.00  2.00  0e+00\n")
    has(log["records"][0], time_us=21, inplace_time_us=20, redop="sum", error=0)
    half = "  cputime  algbw  busbw  #wrong  i_min  i_cv%"
    row = "  2.0e+07  0.50  0.75  0  19.00  1.50"
    log = read(
        f"rccl-tests: Version x\n# size count type redop root{half}{half}  timestamp\n"
        f"  8  2  bfloat16  none  -1{row}{row}  2031-02-03 04:05:06\n"
    )
    assert log["format"] == "rccl-tests"
    has(log["records"][0], time_us=2e7, inplace_i_cv=1.5, timestamp="2031-02-03 04:05:06")


@pytest.mark.parametrize("after", ["sum      -1", "30.00       0"])
def test_nccl_row_survives_an_interruption(after):
    whole = logs.nccl()
    debug = "3node1:711:712 [0] NCCL INFO Connected 4 rings\n3node0:7:7 [0] NCCL INFO 1 2 3 4\n"
    assert read(whole.replace(after, after + debug, 1)) == read(whole)
    assert read(whole.replace(after, after + "[1,0]<stdout>:")) == read(whole)


def test_nccl_runs_are_told_apart():
    failed = logs.nccl(name="alltoall", sizes=(), footer=False) + "n1: Test CUDA failure a.cu:1\n"
    log = read(failed + logs.nccl(scale=2) + logs.nccl(name="all_gather", wrong=3))
    assert [(run["collective"], run["status"], run["records"]) for run in log["runs"]] == [
        ("alltoall", "failed", 0),
        ("all_reduce", "complete", 3),
        ("all_gather", "failed", 3),
    ]
    has(log["summary"], **{"all_reduce.busbw_gb_s": 90, "all_gather.busbw_gb_s": 45, "wrong": 9})
    assert "busbw_gb_s" not in log["summary"]
    assert "it has 3 wrong values at 1,024 bytes" in log["problems"]


def test_megatron():
    log = read(logs.megatron())
    has(log["records"][1], step=2, steps=20, loss=8.8, step_time_ms=502, tflops_per_gpu=412)
    has(log["records"][1], consumed_samples=96, learning_rate=3e-4, grad_norm=0.75)
    has(log["summary"], step=20, loss=7, step_time_ms=501, memory_gib=20, consumed_samples=960)
    assert log["spread"]["step_time_ms"] == {"q1": 500, "q3": 502, "count": 18, "warm_up": 2}


def test_megatron_lines_may_differ_from_step_to_step():
    lines = [logs.megatron_line(step) for step in range(1, 21)]
    lines[4] = lines[4].replace(" lm loss: 8.500000E+00 |", "").replace("ns:   0", "ns:   1", 1)
    lines[9] = logs.megatron_line(10, extra=" clock: 12:30:01 | remark | mfu: 41.5/40.0")
    log = read("".join(lines))
    assert [r.get("loss") for r in log["records"]] == [
        None if step == 5 else logs.loss(step) for step in range(1, 21)
    ]
    has(log["records"][9], clock="12:30:01", mfu=41.5)
    has(log["summary"], skipped_iterations=1)
    assert not log["problems"]


@pytest.mark.parametrize(
    ("field", "name"),
    [
        ("compute per GPU (TFLOP/s/GPU): 7.5 (avg 7.0)", "tflops_per_gpu"),
        ("Tokens per second per GPU (Tok/s/GPU): 7.5", "tokens_per_s_per_gpu"),
        ("tokens per GPU (tokens/s/GPU): 7.5/7.0", "tokens_per_s_per_gpu"),
    ],
)
def test_forks_have_their_own_words_for_a_rate(field, name):
    line = f" iteration 1/ 1 | elapsed time per iteration (ms): 5.0 | {field} |\n"
    assert read(line)["summary"][name] == 7.5


def test_a_nan_loss_is_a_problem_and_a_nan_elsewhere_is_not():
    assert read(logs.megatron().replace("8.500000E+00", "NAN"))["problems"] == [
        "the loss is NaN at step 5"
    ]
    counted = logs.megatron_line(21).replace("nan iterations:   0", "nan iterations:   1")
    assert "NaN" in read(logs.megatron() + counted)["problems"][0]
    log = read(logs.megatron_deepspeed())
    assert math.isnan(log["records"][0]["grad_norm"]) and log["summary"]["grad_norm"] == "nan"
    has(log["summary"], step_time_ms=1070, tflops_per_gpu=88.2, tokens_per_s_per_gpu=950.5)


def test_a_nan_loss_that_the_program_hides():
    lines = [logs.megatron_line(step) for step in range(1, 21)]
    lines[4] = lines[4].replace("nan iterations:   0", "nan iterations:   1")
    assert "NaN" in read("".join(lines))["problems"][0]
    overflow = "{'loss': 2.5, 'grad_norm': nan, 'epoch': 0.1}\n"
    assert not read(overflow)["problems"]
    assert "NaN" in read(overflow.replace("2.5", "0.0"))["problems"][0]


def test_megatrons_first_release_and_its_test_set():
    line = " iteration 1/ 1 | elapsed time per iteration (ms): 5.0 | learning rate 1.5E-04 |"
    log = read(
        f"{line} lm loss 9.5E+00 | loss scale 8.0 |\n"
        " validation loss at iteration 1 on validation set | lm loss value: 2.5E+00 |\n"
        " validation loss at iteration 1 on test set | lm loss value: 3.5E+00 |\n"
    )
    has(log["summary"], loss=9.5, loss_scale=8, validation_loss=2.5, test_loss=3.5)


def test_megatron_bridge_gives_memory_in_gigabytes():
    line = "[Rank 0] memory (GB) | mem-max-allocated-gigabytes: 53.687\n"
    assert read(line)["summary"]["memory_gib"] == pytest.approx(50, rel=1e-4)


def test_hugging_face_tensors_and_rounded_rates():
    log = read(
        "{'loss': 2.5, 'grad_norm': tensor(1.5, device='cuda:0'), 'epoch': np.float64(0.5)}\n"
        "{'train_runtime': 900.0, 'train_steps_per_second': 0.002}\n"
    )
    has(log["summary"], grad_norm=1.5, epoch=0.5)
    assert log["notes"] == ["its step time is only good to within 25%"]


def test_tables_that_share_a_summary_are_noted():
    assert "2 of its tables" in read(logs.nccl("redop") + logs.nccl("root"))["notes"][0]
    assert not read(logs.nccl() + logs.nccl(name="all_gather"))["notes"]


def test_older_rccl_tests():
    log = read(logs.nccl("redop").replace("Bytes ", "Bytes: "))
    has(log, format="rccl-tests", cut_off=False)


def test_osu_takes_no_row_from_another_program():
    assert read(logs.osu() + "elapsed 128 3.5\n") == read(logs.osu())


def test_neox_units_and_timers():
    first, second, *_ = read(logs.neox())["records"]
    has(first, tflops_per_gpu=0.9125, samples_per_s=64, mfu=40.5, forward_ms=80.25)
    has(second, step=20, loss=7, tflops_per_gpu=77.7, batch_generator_ms=1.5)


def test_a_restart_has_its_own_warm_up():
    log = read(logs.own(range(1, 4)) * 2)
    assert [run["records"] for run in log["runs"]] == [3, 3]
    has(log["summary"], step_time_ms=40)
    has(log["spread"]["step_time_ms"], warm_up=2)


def test_quartiles_of_a_long_log():
    log = read("".join(f"step={n} few_ms={n % 4} many_ms={n}\n" for n in range(1010)))
    assert log["spread"]["few_ms"] == {"q1": 0.75, "q3": 2.25, "count": 1000, "warm_up": 10}
    has(log["spread"]["many_ms"], q1=259.75, q3=759.25)
    has(log["summary"], few_ms=1.5, many_ms=509.5)


def test_torchtitan_has_one_record_a_step():
    log = read(logs.torchtitan(ranks=3))
    assert [record["step"] for record in log["records"]] == list(range(1, 13))
    has(
        log["records"][0],
        mfu=None,
        tokens_per_s_per_gpu=1201,
        memory_gib=41.5,
        tflops_per_gpu=301.1,
    )
    has(log["records"][1], mfu=30.45, loss=8.8, grad_norm=1.25)
    lines = logs.torchtitan().splitlines(keepends=True)
    assert read("".join(lines[::2] + lines[1::2]))["records"] == log["records"]
    assert read(logs.torchtitan(3).replace("\x1b", ""))["records"] == log["records"]
    validation = "validate step: 12  loss:  7.7000  memory: 9.00GiB(1.00%)  tps: 9\n"
    has(read(logs.torchtitan() + validation)["summary"], loss=7.8, validation_loss=7.7)


def test_frequent_and_rare_colours_all_leave_a_long_log():
    def line(step):
        rare = "\x1b[1;33m\x1b[2K" if step % 700 == 0 else ""
        return f"\x1b[31mstep={step} {rare}\x1b[38;2;180;60;0mloss={step / 8}\x1b[0m\n"

    records = read("".join(map(line, range(1, 2001))))["records"]
    assert records == [{"step": step, "loss": step / 8} for step in range(1, 2001)]


@pytest.mark.parametrize("between", [" ", ","])
def test_internevo(between):
    last = read(logs.internevo(between))["records"][-1]
    has(last, step=11, loss=7.9, tflops_per_gpu=170.5, tokens_per_s_per_gpu=3300.25, grad_norm=2.5)
    has(last, learning_rate=2e-5, fwd_bwd_time=4.5)


@pytest.mark.parametrize("quote", ["", "'"])
def test_hugging_face(quote):
    log = read(logs.huggingface(quote))
    assert len(log["records"]) == 9
    has(log["records"][-1], loss=8.1, epoch=0.9, step=None, eval_loss=7.75)
    has(log["summary"], loss=8.1, samples_per_s=32, step_time_ms=2000, train_loss=8.5)
    assert "no final summary" in read(logs.huggingface(quote, final=False))["notes"][0]


def test_burstengine():
    records = read(logs.burstengine())["records"]
    has(
        records[2],
        step=2,
        loss=8.8,
        tflops_per_gpu=131,
        tokens_per_s_per_gpu=340.5,
        memory_gib=50.25,
    )
    has(records[3], step=3, step_time_ms=12000, backward_time=8.25, tflops_per_gpu=None)
    ring, burst = read(logs.burstengine_file())["records"]
    has(ring, method="ring", seqlen=65536, tokens_per_s_per_gpu=250.25, step_time_ms=12500)
    has(burst, method="burst", tokens_per_s_per_gpu=340.5, max_memory_reserved=61)


def test_flops_profile():
    (record,) = read(logs.flops())["records"]
    has(record, step=1, step_time_ms=1250, tflops_per_gpu=0.9005, samples_per_s=204.8)
    has(record, params_per_gpu=1.3e9, fwd_flops_per_gpu=12.5e12, fwd_latency_ms=0.9505)
    has(record, fwd_bwd_tflops_per_gpu=61.5, world_size=16)
    both = read("DeepSpeed Flops Profiler Enabled: True\n" + logs.flops() + logs.neox())
    has(both, format="gpt-neox", problems=[])
    has(both["summary"], tflops_per_gpu=77.7, fwd_latency_ms=0.9505)


def test_hccl_demo():
    (record,) = read(logs.hccl())["records"]
    has(record, collective="all_gather", size_bytes=4096, busbw_gb_s=70, algbw_gb_s=10)
    last = read(logs.hccl_range())["records"][-1]
    has(last, collective="alltoall", size_bytes=8192, time_us=32, busbw_gb_s=0.448)
    assert read("rank=1 Output Buffer [1 2] which is bad.\n" + logs.hccl())["problems"]


def test_osu():
    has(read(logs.osu())["records"][-1], collective="reduce_scatter", size_bytes=64, time_us=80)
    rate = read(logs.osu("Multiple Bandwidth / Message Rate", "MB/s    Messages/s", "   7.50"))
    has(rate["records"][0], algbw_gb_s=0.02, messages_s=7.5, collective=None)
    checked = read(
        logs.osu(header="Avg Latency(us) P99 Tail Lat(us)  Validation", more=" 1.0 Fail")
    )
    has(checked["summary"], wrong=3, p99_tail_lat_us=1)
    barrier = read("# OSU MPI Barrier Latency Test v7.4\n# Avg Latency(us)\n        4.25\n")
    has(barrier["summary"], time_us=4.25)


def test_own_lines_keep_text_and_ignore_flags():
    log = read("--max-step=5 a=1\nstep=1 loss=2.5, mode=a=b size=7b\nresult: score=0.75 by=x\n")
    assert log["records"] == [{"step": 1, "loss": 2.5, "mode": "a=b", "size": "7b"}]
    has(log["summary"], score=0.75)

"""What the report's plots and tiles claim, read from the page's own data."""

import json
import re

import pytest

from results.folders import filled


def charts(store):
    data = re.search(r'id="charts">(.*?)</script>', store.report.read_text())[1]
    return {chart["title"]: chart for chart in json.loads(data)}


@pytest.mark.parametrize("gap", [1.3, 7.1, 30.2])
def test_constant_gpu_samples_are_a_flat_line(tmp_path, gap):
    rows = [
        (round(1 + step * (gap + host / 20) + host * 0.9, 1), f"n{host}", gpu, use, 30 + host)
        for step in range(300)
        for host, use in enumerate((76, 97))
        for gpu in (0, 1)
    ]
    samples = "".join(",".join(map(str, row)) + "\n" for row in sorted(rows))
    files = {"attempt-0/gpu.csv": "seconds,host,gpu,use_percent,memory_gib\n" + samples}
    found = charts(filled(tmp_path, lambda **_: "result: score=1\n", files=files)[0])
    assert set(found["GPU use"]["series"][0]["y"]) == {86.5}
    assert set(found["GPU memory"]["series"][0]["y"]) == {31}


def test_a_real_drop_in_use_still_shows(tmp_path):
    samples = "".join(f"{s},n0,0,{90 if s < 3 else 10},1\n{s}.5,n1,0,90,1\n" for s in (1, 2, 3))
    files = {"attempt-0/gpu.csv": "seconds,host,gpu,use_percent,memory_gib\n" + samples}
    store, *_ = filled(tmp_path, lambda **_: "result: score=1\n", files=files)
    assert charts(store)["GPU use"]["series"][0]["y"] == [90, 90, 50]


@pytest.mark.parametrize(
    ("params", "printed", "wanted"),
    [
        ({"global_batch": "{{ 8 * nodes }}"}, "step_time_ms=100,100,125", [100, 100, 80]),
        ({"global_batch": 8}, "step_time_ms=100,50,50", [100, 100, 50]),
        ({}, "step_time_ms=100,100,125", None),
        ({}, "images_per_s=100,200,300", [100, 100, 75]),
        ({}, "samples_per_s_per_gpu=100,100,75", [100, 100, 75]),
        ({}, "bandwidth=100,100,100", None),
        ({"hidden": "{{ 64 * nodes }}"}, "tokens_per_s=100,50,25", None),
        ({"seq": "{{ 64 * nodes }}"}, "tflops_per_gpu=100,90,80", [100, 90, 80]),
    ],
)
def test_scaling_efficiency_is_right_or_absent(tmp_path, params, printed, wanted):
    name, values = printed.split("=")
    by_size = dict(zip((1, 2, 4), values.split(","), strict=True))

    def output(nodes, **_):
        return f"result: {name}={by_size[nodes]}\n"

    store, *_ = filled(tmp_path, output, sweep={"nodes": [1, 2, 4]}, params=params)
    chart = charts(store).get("Scaling efficiency")
    assert (chart and chart["series"][0]["y"]) == wanted


def test_no_best_and_no_speed_up_from_an_unclear_name(tmp_path):
    def output(method, repeat):
        value = {"a": 1, "b": 9}[method]
        return f"result: tokens_per_ms={value} accuracy_drop={value} reward={value}\n"

    sweep = {"method": ["a", "b"]}
    store, *_ = filled(tmp_path, output, sweep=sweep)
    assert re.findall(r"<span>((?:high|low)est \w+)", store.report.read_text()) == [
        "highest reward"
    ]
    assert not any(title.startswith("Speed-up") for title in charts(store))
    store, *_ = filled(
        tmp_path, output, sweep=sweep, metrics={"tokens_per_ms": {"better": "higher"}}
    )
    assert charts(store)["Speed-up over method=a"]["series"][0]["y"] == [1, 9]


@pytest.mark.parametrize("hosts", [8, 500])
def test_hosts_are_shown_where_they_differ(tmp_path, hosts):
    def amend(record):
        record.by_host = {f"gpu{n}": {"bw": 5.0, "same": 1.0} for n in range(hosts)}
        record.by_host["gpu5"]["bw"] = 0.1 if record.params["n"] == 2 else 5.0

    store, records, _ = filled(
        tmp_path, lambda **_: "result: bw=5\n", amend=amend, sweep={"n": [1, 2]}
    )
    section = re.search(r'<section id="by-host">.*?</section>', store.report.read_text())[0]
    assert records[1].id in section and records[0].id not in section and "same" not in section
    assert re.search(r">gpu5</td><td[^>]*>0.1<", section) and section.count("<tr>") <= 65

import math
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from muster.results.stats import estimate, t_value, within_noise
from results.reading import has, muster

OURS = "method,seq,tflops\nburst,4096,128.8\nburst,1048576,187.7\nring,4096,53.1\n"
WIDE = (
    "system,op,num_node x num_gpu,nccl,msccl,tccl\n"
    "a,AllReduce,2x4,4.1,4.5,8.2\na,Broadcast,2x4,6,6.5,9\nb,AllReduce,2x4,2.5,2.25,3\n"
)


@pytest.fixture
def compare(project):
    def call(result, reference, *flags, status=0):
        paths = project.write("ours.csv", result), project.write("theirs.csv", reference)
        return muster("compare", *paths, *flags, status=status)

    return call


SAVED = {
    "another order": "tflops,seq,method\n53.1,4096,ring\n187.7,1048576,burst\n128.8,4096,burst\n",
    "semicolons": OURS.replace(",", ";").replace(".", ","),
    "grouped with points": OURS.replace(",", ";").replace(".", ",").replace("1048576", "1.048.576"),
    "tabs": OURS.replace(",", "\t"),
    "byte-order mark": OURS.encode("utf-8-sig"),
    "UTF-16": OURS.replace("\n", "\r\n").encode("utf-16"),
    "title": "Table 3,,\n\n" + OURS,
    "two titles": "Table 3\nThroughput, per GPU\n" + OURS,
    "empty rows": OURS.replace("\n", "\n,,\n\n"),
    "letter case": OURS.upper(),
    "spaces": OURS.replace(",", " , "),
    "floats": OURS.replace("4096", "4096.0"),
    "grouped": OURS.replace("1048576", '"1,048,576"').replace("4096", '"4,096"'),
    "spaced": OURS.replace("1048576", "1\xa0048\xa0576"),
    "row numbers": "".join(f"{n or ''},{line}\n" for n, line in enumerate(OURS.split())),
    "remarks": OURS.replace("\n", ",fine\n").replace("fine", "note", 1),
    "a row a figure": "method,seq,metric,value\n"
    + "".join("{},{},tflops,{}\n".format(*line.split(",")) for line in OURS.split()[1:]),
}


@pytest.mark.parametrize("reference", SAVED.values(), ids=SAVED)
def test_a_reference_as_people_save_it_gives_the_same_verdict(compare, reference):
    has(compare(OURS, reference, "--tolerance", "0", "--json").json, matched_rows=3)
    done = compare(OURS.replace("187.7", "170"), reference, "--json", status=3).json
    assert [check["value"] for check in done["checks"] if not check["passed"]] == [170]


@pytest.mark.parametrize(
    ("reference", "said"),
    [
        ('method,seq,tflops\nburst,"4,096",128\n', '"4,096" could be 4096 or 4.096'),
        (OURS + "ring,4096,53.1\n", "theirs.csv:5: this row and line 4 have the same key"),
        (OURS.replace("53.1", "53.l"), 'theirs.csv:4: "53.l" under tflops is not a number'),
        (OURS.replace("burst", "a").replace("ring", "b"), "no row of"),
        ("method;seq;tflops\nburst;4.096;128\n", '"4.096" could be 4096 or 4,096'),
        ("method,seq,tflops\nburst,4096,128 ± 2\n", '"128 ± 2" under tflops is not a number'),
        ("method,seq\nring,4096\n", "no column of figures"),
        ("method,seq,tflops\n", "at least one row"),
        ("method,seq,seq\na,1,2\n", "two columns are called"),
        (b"\x00\x01\x02", "not a text file"),
    ],
)
def test_what_cannot_be_compared_is_exit_2(compare, reference, said):
    assert said in compare(OURS, reference, status=2).err


def test_points_that_group_need_no_decimal_comma_beside_them(compare):
    compare("seq,tflops\n4096,128\n1048576,187\n", "seq;tflops\n4.096;128\n1.048.576;187\n")
    compare("seq,loss\n4096,2.125\n", "seq;loss\n4096;2.125\n")


def test_figures_with_units_are_not_passed_over_as_a_remark(compare):
    ours = "id,repeat,seq,status,loss,step_time_ms\nr1,0,8,ok,2.5,90\n"
    theirs = "seq,loss,step_time_ms\n8,2.5,12 ms\n"
    assert '"12 ms" under step_time_ms' in compare(ours, theirs, status=2).err
    compare(ours, theirs, "--metrics", "loss")


def test_verdicts_that_a_name_or_a_status_could_mislead(compare):
    slow, quick = "m,time_to_accuracy\na,9.5\n", "m,time_to_accuracy\na,3.5\n"
    assert "higher or lower" in compare(slow, quick, "--direction", "better", status=2).err
    assert "tolerance 7, absolute" in compare(slow, quick, "--tolerance", "7").out
    compare("m,status,loss\na,Crashed,1.5\n", "m,loss\na,1.5\n", status=3)


def test_duplicates_are_never_a_pass(compare):
    twice = "method,nccl,tccl\na,1.5,2.5\na,1.6,2.6\n"
    assert "same key (method=a)" in compare(twice, twice, status=2).err
    assert "ours.csv:5" in compare(OURS + "ring,4096,53.1\n", OURS, status=2).err
    assert "same key" in compare(OURS, OURS, "--key", "method", status=2).err


def test_what_one_side_lacks_is_a_miss_unless_partial(compare):
    fewer = OURS.removesuffix("ring,4096,53.1\n")
    assert "no run matches it" in compare(fewer, OURS, status=3).out
    assert "no row for this run" in compare(OURS, fewer, status=3).out
    assert "only one side has 1 row" in compare(fewer, OURS, "--partial").out
    other = OURS.replace("tflops", "score")
    assert "gave no score" in compare(OURS, other, status=3).out
    compare(OURS, other, "--partial", status=3)
    compare(OURS, other, "--rename", "score=tflops")
    assert "no number for 1 figure" in compare(OURS, OURS.replace("53.1", "OOM")).out
    for broken in ("nan", ""):
        compare(OURS.replace("53.1", broken), OURS, status=3)


@pytest.mark.parametrize(
    ("flags", "status"),
    [
        ("--tolerance 10%", 0),
        ("--tolerance 9.99%", 3),
        ("--tolerance 20", 0),
        ("--tolerance 19", 3),
        ("--tolerance 1% --tolerance tokens_per_s=10%,step_time_ms=5", 0),
        ("--tolerance tokens_per_s=10%", 3),
        ("--direction better", 0),
        ("--better higher", 3),
        ("--better step_time_ms=lower", 0),
        ("--metrics loss", 0),
        ("--metrics loss --min tokens_per_s=221", 3),
        ("--metrics loss --max tokens_per_s=220", 0),
        ("--tolerance los=1%", 2),
        ("--tolerance five", 2),
        ("--key nothing", 2),
        ("--min 3", 2),
    ],
)
def test_tolerances(compare, flags, status):
    header = "gpus,tokens_per_s,step_time_ms,loss\n"
    compare(header + "8,220,45,2.5\n", header + "8,200,50,2.5\n", *flags.split(), status=status)


def test_one_sided_needs_to_know_which_way_is_better(compare):
    faster = WIDE.replace("8.2", "9.9")
    assert "higher or lower" in compare(faster, WIDE, "--direction", "better", status=2).err
    compare(faster, WIDE, "--better", "higher")
    compare(WIDE, faster, "--better", "higher", status=3)


def test_keys_are_inferred_or_asked_for(compare):
    has(compare(WIDE, WIDE, "--json").json, key=["system", "op", "num_node x num_gpu"])
    whole = "model,width,nccl,tccl\nbert,1,500,400\nbert,2,300,250\ngpt,1,900,800\n"
    has(compare(whole, whole.replace("400", "401"), "--json").json, key=["model", "width"])
    one, other = "x,y,z\n1,2,5.5\n2,1,5.5\n", "x,y,z\n1,1,5.5\n2,2,5.5\n"
    assert "could match on x or on y" in compare(one, other, status=2).err
    compare(one, other, "--key", "y", "--metrics", "z")


def test_wide_against_long(compare):
    header, *lines = (line.split(",") for line in WIDE.split("\n")[:-1])
    long = "system,collective,library,algbw_gb_s,time_us\n" + "".join(
        f"{row[0]},{row[1].replace('AllR', 'all_r')},{header[at]},{row[at]},7.5\n"
        for row in lines
        for at in (3, 4, 5)
    )
    rename = "--rename", "op=collective"
    assert "--wide library=METRIC" in compare(long, WIDE, *rename, status=2).err
    flags = *rename, "--wide", "library=algbw_gb_s"
    has(compare(long, WIDE, *flags, "--json").json, matched_rows=9)
    assert "library=tccl" in compare(long, WIDE.replace("8.2", "9"), *flags, status=3).out
    has(compare(long, WIDE, *flags, "--where", "system=B", "--json").json, matched_rows=3)
    plain = long.replace(",time_us", "").replace(",7.5", "")
    compare(WIDE.replace(",op,", ",collective,"), plain)
    assert "fits neither" in compare(OURS, OURS, "--wide", "a=b", status=2).err
    suffixed = "method,toks_4096,toks_1048576\nburst,128.8,187.7\nring,53.1,\n"
    compare(OURS, suffixed, "--wide", "seq=tflops")


def test_noise_is_flagged_and_changes_no_verdict(compare):
    def repeats(*values):
        return "op,repeat,speed\n" + "".join(f"a,{n},{v}\n" for n, v in enumerate(values))

    done = compare(repeats(80, 90, 100), repeats(100), "--json", status=3)
    has(done.json["checks"][0], value=90, within_noise=True, deviation_percent=-10)
    assert done.json["checks"][0]["interval"] == pytest.approx(24.84, abs=0.01)
    assert "1 of them within the repeats' noise" in done.err
    assert "repeats' noise" not in compare(repeats(89.9, 90, 90.1), repeats(100), status=3).text


def test_statistics_match_the_tables():
    found = [t_value(freedom) for freedom in (1, 5, 10, 30, 1000)]
    assert found == pytest.approx([12.706, 2.571, 2.228, 2.042, 1.962], abs=1e-3)
    assert estimate([0.1] * 3).mean == 0.1 and estimate([1.0]).interval is None
    assert math.isnan(estimate([1.0, math.nan]).mean)
    assert within_noise(estimate([1, 2, 3]), estimate([3, 4, 5]))  # p is 0.07
    assert not within_noise(estimate([1, 2, 3]), estimate([4, 5, 6]))  # and here 0.02


def test_junit_and_the_terminal_keep_text_as_text(compare, project):
    odd = 'name,speed\n"<a>&\x1b[31m\x07""",5.5\nplain,1.5\n'
    path = project.folder / "out/junit.xml"
    done = compare(odd, odd.replace("5.5", "7"), "--junit", path, status=3)
    assert "\x1b" not in done.text and "\x07" not in done.text
    suite = ElementTree.parse(path).find("testsuite")
    has(suite.attrib, tests="2", failures="1")
    assert suite[0].get("name") == 'name=<a>&\ufffd" speed'


def test_saving_never_loses_the_result(compare, project):
    theirs = project.folder / "theirs.csv"
    compare(OURS, OURS.replace("53.1", "99"), "--save", theirs, status=3)
    assert theirs.read_text() == OURS
    for flag, name in (("--save", "ours.csv"), ("--junit", "theirs.csv")):
        assert "named twice" in compare(OURS, OURS, flag, project.folder / name, status=2).err
    assert "name a reference" in muster("compare", theirs, status=2).err
    assert "not a results folder" in muster("compare", project.folder, theirs, status=2).err
    muster("compare", theirs, "--min", "tflops=54", status=3)


CELLS = st.sampled_from(
    [
        "",
        "a",
        "seq",
        "1",
        "2",
        "2.5",
        "nan",
        "inf",
        "1e308",
        "-1e308",
        "status",
        "repeat",
        "ok",
        "metric",
        "value",
        "id",
        "size_bytes",
        "9" * 30,
        "5%",
    ]
)
TABLES = st.lists(st.lists(CELLS, min_size=3, max_size=3).map(",".join), max_size=4).map("\n".join)


@settings(max_examples=100)
@given(TABLES, TABLES, st.sampled_from(["", "a,seq,x\n", "repeat,a,status\n", "a,metric,value\n"]))
def test_no_tables_make_it_crash(tmp_path_factory, one, other, header):
    paths = [tmp_path_factory.getbasetemp() / name for name in ("one.csv", "other.csv")]
    for path, text in zip(paths, (one, other), strict=True):
        path.write_text(header + text)
    done = muster("compare", *paths, "--json", status=None)
    assert done.status in (2, 3) or (done.status == 0 and done.json["checks"])


@pytest.mark.parametrize(
    ("ours", "theirs", "status"),
    [
        ("m;loss\na;2,5", "m;loss;note\na;2,5;déjà vu", 0),
        ("m;loss\na;3,5", "m;loss;note\na;2,5;déjà vu", 3),
        ("m;n\na;1", "m;n\na;1\xa0048,5", 2),
        ("m;time_s\na;2,5", "m;time (µs)\na;2,5", 3),
        ("m;loss\na;1\ncafé;9", "m;loss\na;1\ncafé;2", 2),
        ("méthode;loss\na;2", "méthode;loss\nb;2", 2),
    ],
)
def test_a_windows_1252_reference_is_right_or_refused(tmp_path, ours, theirs, status):
    (tmp_path / "ours.csv").write_text(ours, "utf-8")
    (tmp_path / "theirs.csv").write_text(theirs, "cp1252")
    done = muster("compare", tmp_path / "ours.csv", tmp_path / "theirs.csv", status=status)
    assert ("UTF-8" in done.text) == (status == 2)

import csv
import io
import json
import sys

import pytest

import trainsweep
from tests.support.commands import call, spawn
from tests.support.results import GRAPH, around, case, gpu_run, large_grid, on_gpu, result, save
from trainsweep.analysis.diagnosis import advice, diagnose
from trainsweep.analysis.effects import axis_effects, best_row, frontier, ladder, slices
from trainsweep.analysis.machines import compare_machines, host_gaps
from trainsweep.analysis.pooling import columns
from trainsweep.analysis.ranking import rank


@pytest.mark.parametrize(
    ("gpu", "utilization", "waiting", "bottleneck", "flagged"),
    [
        (True, 22, 0.4, "input", True),
        (True, 42, 0.01, "host", True),
        (True, 75, 0.2, "input", True),
        (True, 79.9, 0.0, "host", True),
        (True, 80, 0.6, "device", False),
        (True, None, 0.01, None, False),
        (True, None, 0.6, "input", False),
        (False, None, 0.6, "input", False),
        (False, None, 0.05, "device", False),
    ],
)
def test_bottlenecks(gpu, utilization, waiting, bottleneck, flagged):
    found = diagnose(on_gpu=gpu, utilization=utilization, wait_share=waiting)
    assert (found.bottleneck, found.idle_gpu) == (bottleneck, flagged)


def test_advice_cites_a_measured_case_that_trains_the_same():
    run = result(*gpu_run())
    (ranking,) = rank(run)
    assert advice(run.cases[8], ranking, run.machine).startswith("Try cuda_graph: measured 2.82×")
    alone = result(*gpu_run()[:1], case(around(10**6), {"amp": "bf16"}))
    assert "rule of thumb" in advice(alone.cases[0], rank(alone)[0], alone.machine)


def test_the_ladder_adds_one_change_at_a_time():
    (ranking,) = rank(result(*gpu_run()))
    assert best_row(ranking).case.rate == pytest.approx(107_100)
    assert [step.words for step in ladder(ranking, ranking.rows[0])] == [
        "baseline",
        "+ transform_on=device, data_on=device",
        "+ fused_optimizer",
        "+ cuda_graph",
        "+ sleep_on_sync",
        "+ amp=bf16, channels_last, cudnn_benchmark",
        "+ compile",
    ]


def test_effects_and_heat_maps_hold_the_other_axes_still():
    (ranking,) = rank(result(*large_grid()))
    pinned = [ratio.value for ratio in axis_effects(ranking)["pin_memory"]]
    assert pinned == pytest.approx([1.2] * 140, abs=0.001)
    workers, amp, accumulation = slices(ranking)
    assert (len(workers.cells), amp.cells[4096, "off"].status) == (25, "out_of_memory")
    assert accumulation.cells[256, 4].settings["batch_size"] == 64


def test_a_slower_case_that_costs_next_to_the_same_is_no_trade_off():
    cases = result(
        case(around(100), cpu_cores=1.9828), case(around(130), {"compile": True}, cpu_cores=1.983)
    ).cases
    assert frontier(cases, lambda own: own.number("cpu_cores")) == [cases[1]]


def test_the_frontier_holds_what_nothing_beats_in_both():
    best = frontier(
        [c for c in result(*gpu_run()).cases if c.rate], lambda c: c.number("cpu_cores")
    )
    assert [round(case.rate) for case in best] == [107_100, 151_000, 175_000]


@pytest.mark.parametrize(
    "change",
    [
        {"label": "other"},
        {"machine": {"torch": "3"}},
        {"machine": {"gpu": "Other"}},
        {"commit": "b" * 40},
        {"data": {"net": {"kind": "image-folder"}}},
    ],
    ids=str,
)
def test_files_pool_only_where_all_agrees(change):
    first, again = result(case(around(100))), result(case(around(110)))
    pooled, apart = columns([first, again, first, result(case(around(120)), **change)])
    assert (len(pooled.cases[0].trials), pooled.cases[0].rate) == (6, pytest.approx(104.8, abs=0.1))
    assert pooled.name != apart.name


def test_machines_meet_at_equal_precision_and_effective_batch():
    first = result(case(around(100)), case(around(900), {"batch_size": 512}), label="a")
    second = result(
        case(around(150)), case(around(200), {"batch_size": 16, "accumulation_steps": 4}), label="b"
    )
    (comparison,) = compare_machines([first, second])
    assert [(e.machine.name, round(e.case.rate)) for e in comparison.best_cases] == [
        ("b", 200),
        ("a", 100),
    ]


def test_a_gap_is_put_down_to_the_host_only_if_the_gpus_do_not_share_it():
    first = result(*gpu_run(), label="A")
    (sentence,) = host_gaps([first, result(*gpu_run(host=0.59, gpu=1.03), label="B")])
    assert all(words in sentence for words in ("B runs", "59%", "103%", "from the host"))
    assert not host_gaps([first, result(*gpu_run(host=0.6, gpu=0.6), label="B")])


def test_compare_shows_ratios_ties_absences_differences_and_cost(tmp_path):
    save(tmp_path / "a.json", case(around(1000)), case(around(5000), GRAPH), label="a")
    others = case(around(1001)), case(around(2500), GRAPH), case("skipped", {"tf32": True})
    save(tmp_path / "b.json", *others, label="b", machine={"driver": "999"})
    text = " ".join(call("compare", tmp_path, "--price", "a=3.6").stdout.split())
    for words in (
        "1,001 ~ (0.98–1.02)",
        "2,500 0.50× (0.49–0.51)",
        "tf32 - skipped",
        "Driver: 999",
    ):
        assert words in text
    assert "n/a 0.200" in text
    rows = json.loads(call("compare", tmp_path, "--price", "a=3.6", "--format=json").stdout)
    assert [row["cost_per_million_samples"] for row in rows[:3]] == pytest.approx([1, 0.2, None])
    assert "Valid choices: a, b" in call("compare", tmp_path, "--price", "c=1").stderr


def test_six_machines_fit_100_columns(tmp_path):
    for n in range(6):
        label = f"NVIDIA H100 80GB HBM3 in a rather long rack name {n}"
        save(tmp_path / f"{n}.json", *gpu_run(1 - n / 10, 1 + n / 10), label=label)
    assert max(map(len, call("compare", tmp_path).stdout.splitlines())) <= 100


def test_names_stay_text(tmp_path):
    hostile = "=1|<b>*x*[a](b) \x1b[2J"
    for n in (1, 2):
        save(tmp_path / f"{n}.json", case(around(100 * n)), label=f"{hostile}{n}")
    assert "\x1b" not in call("compare", tmp_path).stdout
    markdown = call("compare", tmp_path, "--format=markdown").stdout
    assert r"=1\|&lt;b&gt;\*x\*\[a\](b)" in markdown
    rows = csv.DictReader(io.StringIO(call("compare", tmp_path, "--format=csv").stdout))
    assert next(rows)["label"] == f"'{hostile}1"


def test_reading_results_never_imports_torch(tmp_path):
    save(tmp_path / "a.json", case(around(100)))
    code = (
        "import sys, trainsweep, trainsweep.cli.app, trainsweep.report.page;"
        " trainsweep.load('a.json'); sys.exit('torch' in sys.modules)"
    )
    assert spawn(code, cwd=tmp_path, command=[sys.executable, "-c"]).returncode == 0


def test_a_file_from_pytest_benchmark_2_5(tmp_path):
    entry = {
        "name": "test_x[0]",
        "fullname": "t.py::test_x[0]",
        "stats": {"median": 2e-7, "mean": 1},
    }
    (tmp_path / "old.json").write_text(json.dumps({"benchmarks": [entry], "version": "2.5.0"}))
    (row,) = trainsweep.load(tmp_path).itertuples()
    assert (row.label, row.case, row.status, row.seconds) == ("old", "test_x[0]", "ok", 2e-7)
    assert "200 ns" in call("compare", tmp_path).stdout


def test_real_files_from_other_projects(shared_data):
    folder = shared_data / "pytest-benchmark"
    table = trainsweep.load(folder)
    for file in folder.glob("*.json"):
        medians = [entry["stats"]["median"] for entry in json.loads(file.read_text())["benchmarks"]]
        assert table[table.file == str(file)].seconds.tolist() == medians
    assert table.samples_per_second.isna().all()
    assert call("compare", folder).returncode == 0


def test_a_ratio_that_the_machines_did_not_cause_says_so():
    first = result(*gpu_run(), label="A")
    other_data = {"net": {"kind": "image-folder"}}
    second = result(*gpu_run(host=0.5)[:3], label="B", data=other_data)
    assert compare_machines([first, second])[0].best_cases[1].caveats == [
        "their data differs",
        "B did not try A's best case",
    ]
    assert not host_gaps([first, second])


def test_without_a_busy_case_the_gpus_own_time_decides_the_blame():
    first = result(on_gpu(1000, {}, 22, 0.4, 3), label="A")
    assert host_gaps([first, result(on_gpu(500, {}, 11, 0.4, 3), label="B")])
    assert not host_gaps([first, result(on_gpu(200, {}, 75, 0.01, 3), label="B")])


def test_pooled_files_that_disagree_say_so():
    (pooled,) = columns([result(case(around(100))), result(case(around(50)))])
    assert "disagree" in pooled.cases[0].notes[0]

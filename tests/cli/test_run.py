"""Whole runs, with real processes. Each costs an import of torch, so each checks a great deal."""

import csv
import io
import itertools
import json
import sys
from types import SimpleNamespace

import pytest

import trainsweep
from tests.support.commands import call, spawn
from trainsweep import suite
from trainsweep.plan.scenario import Scenario
from trainsweep.plan.workloads import WorkloadRef
from trainsweep.run.request import Request
from trainsweep.run.runner import Runner

FAULTY = suite.ROOT / "tests" / "support" / "faulty.py"
FAULTS = {
    "raises": ("failed", " in `raise ValueError"),
    "segfaults": ("failed", "Segmentation fault"),
    "killed": ("failed", "lack of main memory"),
    "exits": ("failed", "sys.exit(3)"),
    "hangs": ("timeout", "raise `timeout`"),
    "too_large": ("out_of_memory", "Out of memory"),
    "nan": ("diverged", "NaN"),
    "frozen": ("diverged", "never changed"),
    "vector": ("failed", "not a scalar"),
    "worker_raises": ("failed", "KeyError: 'no such sample'"),
    "worker_dies": ("failed", "loader worker died"),
    "worker_lacks_shared_memory": ("failed", "--shm-size"),
    "floods": ("ok", ""),
    "leaks": ("ok", ""),
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a run é")
    # A fork server, the default from Python 3.14, takes longer to start than this timeout.
    forks = "import multiprocessing; multiprocessing.set_start_method('fork', force=True)"
    (folder / "faulty.py").write_text(f"{FAULTY.read_text()}\n{forks}")
    in_workers = [fault for fault in FAULTS if fault.startswith("worker")]
    (folder / "s.toml").write_text(f"""
        workload = "faulty.py"
        repeats = 2
        min_time = 0.05
        timeout = 3
        [[grid]]
        args.fault = {[fault for fault in FAULTS if fault not in in_workers]}
        [[grid]]
        num_workers = 1
        args.fault = {["none", *in_workers]}
        [[grid]]
        args.fault = "fits_37"
        batch_size = ["max", 96]
        [[grid]]
        cuda_graph = true
        [[grid]]
        batch_size = 512
    """)
    (folder / "conftest.py").write_text("raise SystemExit('the user`s own')")
    (folder / "pytest.ini").write_text("[pytest]\naddopts = --no-such-option")
    done = spawn(
        *("run", "s.toml", "--device=cpu", "--label", "=box [red]"),
        cwd=folder,
        PYTEST_ADDOPTS="--no-such-option",
    )
    (path,) = (folder / "results").glob("*.json")
    table = trainsweep.load(path).set_index("case")
    return SimpleNamespace(done=done, path=path, table=table, folder=folder)


@pytest.mark.parametrize("fault", FAULTS)
def test_each_fault_is_recorded_with_its_cause(run, fault):
    (row,) = run.table[run.table["args.fault"] == fault].itertuples()
    status, words = FAULTS[fault]
    assert row.status == status
    assert status == "ok" or words in row.reason


def test_the_other_cases_are_measured_and_the_run_exits_1(run):
    assert run.done.returncode == 1
    assert "Traceback" not in run.done.stdout + run.done.stderr
    baseline = run.table.iloc[0]
    assert (baseline.name, baseline.speedup, baseline.trials) == ("faulty[batch_size=32]", 1, 2)
    assert baseline.samples_per_second == pytest.approx(1 / baseline.seconds)
    assert baseline.cpu_cores > 0
    assert run.table.gpu_utilization.isna().all()
    assert run.table.loc["faulty[batch_size=32,num_workers=1]"].data_wait_share > 0


def test_what_cannot_run_is_skipped_with_the_reason(run):
    assert run.table[run.table.status == "skipped"].reason.tolist() == [
        "A CUDA device is needed for cuda_graph.",
        "An update needs 512 samples, and the data set has 256.",
    ]


def test_trials_are_interleaved(run):
    lines = [line for line in run.done.stderr.splitlines() if " samples/s" in line]
    tried = [line.split("] ", 1)[1].split(":")[0] for line in lines]
    names = [name for name, _ in itertools.groupby(tried)]  # a disturbed trial runs again
    first, second = names[:5], names[5:]
    assert len(set(first)) == 5
    assert len(second) >= 3  # a far slower case gets one trial
    assert second == [name for name in first if name in second]


def test_max_is_the_largest_batch_that_fits_and_a_larger_one_gets_advice(run):
    assert run.table.loc["faulty[batch_size=max,args.fault=fits_37]"].batch_size_used == 37
    assert run.table.loc["faulty[batch_size=96,args.fault=fits_37]"].reason == (
        "Out of memory when it asked for 2.00 GiB. batch_size = 24 with accumulation_steps = 4"
        " fits, and keeps the effective batch of 96."
    )


def test_a_leak_is_flagged_with_its_rate(run):
    leaks = run.table.host_leak_bytes_per_step.dropna()
    assert leaks.pop("faulty[batch_size=32,args.fault=leaks]") == pytest.approx(2**19, rel=0.15)
    assert set(leaks) == {0}
    assert "Host memory grows by" in run.done.stdout


def test_the_achieved_flops_follow_from_the_model(run):
    baseline = run.table.iloc[0]
    assert baseline.flops_per_second == pytest.approx(16 * baseline.samples_per_second)


def test_it_ends_with_a_table_a_result_and_a_report(run):
    assert "=box [red]" in run.done.stdout
    assert max(map(len, run.done.stdout.splitlines())) <= 100
    (report,) = set(run.path.parent.iterdir()) - {run.path}
    assert (report / "index.html").exists()
    assert list(report.glob("*-ranking.png"))


def test_the_result_is_strict_json_without_paths(run):
    text = run.path.read_text()
    document = json.loads(text, parse_constant=pytest.fail)
    assert str(run.folder.parent) not in text
    assert document["machine_info"]["node"] == ""
    assert document["trainsweep"]["data"]["faulty"]["size"] == 256
    assert len(document["benchmarks"][0]["stats"]["data"]) == 2


def test_stock_pytest_benchmark_reads_the_result(run, tmp_path):
    command = [sys.executable, "-m", "pytest_benchmark"]
    done = spawn("compare", run.path, cwd=tmp_path, command=command)
    assert "faulty[batch_size=32,num_workers=1]" in done.stdout


def test_csv_holds_every_planned_case_and_no_formula(run):
    rows = list(csv.DictReader(io.StringIO(call("compare", run.path, "--format", "csv").stdout)))
    assert [row["case"] for row in rows] == run.table.index.tolist()
    assert (rows[0]["label"], rows[0]["pin_memory"], rows[0]["gpu_utilization"]) == (
        "'=box [red]",
        "false",
        "",
    )


def test_plain_pytest_selects_with_k_and_writes_the_same_file(tmp_path):
    (tmp_path / "s.toml").write_text(
        f'workload = "{FAULTY}"\nmin_time = 0.05\n'
        '[grid]\namp = ["off", "bf16"]\nbatch_size = [8, 16]'
    )
    done = spawn(
        *(suite.BENCHMARKS, f"--scenario={tmp_path / 's.toml'}", "--repeats=1", "--device=cpu"),
        *("-k", "bf16 and batch_size=16", "--benchmark-json=stock.json", "--out=own.json"),
        cwd=tmp_path,
        command=[sys.executable, "-m", "pytest", "-p", "no:cacheprovider"],
    )
    assert "1 passed, 4 deselected" in done.stdout
    stock, own = (json.loads((tmp_path / name).read_text()) for name in ("stock.json", "own.json"))
    assert stock == own
    assert [entry["name"] for entry in own["benchmarks"]] == ["faulty[batch_size=16,amp=bf16]"]


def test_dry_run_lists_the_selection_after_its_baseline(tmp_path):
    done = spawn("run", "cpu", "-k", "bf16", "--dry-run", cwd=tmp_path)
    assert done.stdout.splitlines() == [
        "small_cnn[batch_size=64,num_workers=4]",
        "small_cnn[batch_size=64,transform_on=device,data_on=device,amp=bf16,channels_last,"
        "fused_optimizer]",
    ]
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_k_matches_the_ids_and_not_the_tests_own_name(tmp_path):
    def selected(expression):
        done = spawn("run", "smoke", "--device=cpu", "--dry-run", "-k", expression, cwd=tmp_path)
        return done.returncode, len(done.stdout.split())

    assert selected("train or benchmark") == (1, 0)
    assert selected("not train and(batch_size=64)")[0] == 0


def test_a_grids_arguments_are_for_its_own_workloads_alone(tmp_path):
    (tmp_path / "s.toml").write_text(
        'workload = ["small_cnn", "resnet18"]\n[[grid]]\nworkload = "small_cnn"\nargs.width = 2'
    )
    done = spawn("run", "s.toml", "--device=cpu", "--dry-run", cwd=tmp_path)
    assert ["args.width=2" in line for line in done.stdout.split()] == [False, True, False]


def test_a_set_value_that_no_case_uses_draws_a_warning():
    overrides = ("num_workers=0", "prefetch_factor=4")
    scenario = Scenario(name="s", source="s", workloads=(WorkloadRef(str(FAULTY)),))
    with Runner(Request(scenario=scenario, overrides=overrides, device="cpu")) as runner:
        (warning,) = (text for text in runner.plan.warnings if text.startswith("--set"))
    assert warning.startswith("--set prefetch_factor=4 is in no case")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["smoek"], "Did you mean smoke?"),
        (["missing.py"], "there is no file"),
        (["smoke", "--set", "amp=fp8"], "Valid choices: off, fp16, bf16."),
        (["smoke", "--set", "amp"], "write KEY=VALUE"),
        (["smoke", "--data", "nowhere"], '--data is "nowhere", but there is no such'),
        (["smoke", "--shard", "0/2"], "I from 1 to N"),
        (["smoke", "--nodes", "2"], "--rendezvous HOST:PORT"),
        (["smoke", "--time", "5"], "need --on slurm"),
        (["smoke", "--out", "/proc/r.json"], "cannot write it"),
        (["smoke", "--repeats", "0"], "--repeats is 0"),
    ],
)
def test_bad_input_is_one_line_and_exit_2(arguments, message):
    done = call("run", *arguments)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert message in done.stderr


@pytest.mark.real_gpu("simulated epochs of 50,000 images take many minutes")
def test_the_default_scenario_runs_whole_on_a_gpu(tmp_path):
    done = spawn("run", "--repeats=1", "-k", "not compile", "--out=r.json", cwd=tmp_path)
    table = trainsweep.load(tmp_path / "r.json")
    assert done.returncode == 0
    assert set(table[table.amp != "bf16"].status) == {"ok"}
    assert (table[table.status == "ok"].peak_memory_bytes > 2**26).all()

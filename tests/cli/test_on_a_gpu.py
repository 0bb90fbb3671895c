"""`run` on a GPU, and the commands that read its result."""

import csv
import io
import json
import re
import shutil
import subprocess
from types import SimpleNamespace

import pytest
import torch

import trainsweep
from tests.support.commands import COMMAND, GPU_WORKLOAD, call, on_own_gpus, spawn, words
from trainsweep import suite

pytestmark = pytest.mark.cuda


def scenario(folder, text):
    shutil.copy(GPU_WORKLOAD, folder / "mine.py")
    (folder / "s.toml").write_text(f'workload = "mine.py"\n{text}')


def measure(folder, *options, out="r.json", command=COMMAND):
    arguments = "run", "s.toml", "--repeats=1", f"--out={out}", *options
    done = spawn(*arguments, cwd=folder, command=command)
    assert "Traceback" not in done.stderr, done.stderr
    assert (folder / out).exists(), done.stderr
    return SimpleNamespace(done=done, path=folder / out, table=trainsweep.load(folder / out))


@pytest.fixture(scope="module")
def default(tmp_path_factory):
    """The grids of `default`, on a workload that is small enough for a simulated GPU."""
    folder = tmp_path_factory.mktemp("default")
    text = (suite.ROOT / "scenarios" / "default.toml").read_text()
    scenario(folder, "min_time = 0.6\n" + text[text.index("[[grid]]") :])
    return measure(folder, "--label=GPU")


def test_every_case_of_the_default_grids_trains(default):
    table = default.table
    assert (default.done.returncode, set(table.status)) == (0, {"ok"}), table.reason.tolist()
    assert table.cuda_graph.any()
    assert table.compile_seconds.notna().tolist() == table["compile"].tolist()
    assert (table.final_loss < 1).all()  # guessing gives 1.1
    assert (table.peak_memory_bytes > 0).all()
    assert (table.peak_reserved_bytes >= table.peak_memory_bytes).all()
    assert set(table.gpu_leak_bytes_per_step) == {0}


def test_the_result_and_the_table_name_the_gpu(default):
    machine = json.loads(default.path.read_text())["trainsweep"]["machine"]
    assert (machine["device"], machine["gpu"]) == ("cuda:0", torch.cuda.get_device_name(0))
    assert machine["cuda"] == torch.version.cuda
    assert machine["gpu"] in words(default.done.stdout)


@pytest.mark.simulated
def test_every_sensor_of_the_gpu_is_read(default):
    percentages = default.table[["gpu_utilization", "sm_activity"]].max()
    assert percentages.between(0, 100, inclusive="right").all()
    assert (default.table.gpu_power_watts >= 69).all()  # the simulated GPU idles at 70
    assert (default.table.energy_joules_per_sample > 0).all()
    assert default.table.gpu_temperature_celsius.max() == 40
    assert default.table.gpu_memory_bytes.max() > default.table.peak_reserved_bytes.max()


def test_compare_sets_the_gpu_beside_a_cpu(default):
    on_cpu = measure(default.path.parent, "--device=cpu", "--label=host", "-k=fp16", out="c.json")
    assert f"leaves {torch.cuda.get_device_name(0)} unused" in words(on_cpu.done.stderr)
    done = call("compare", default.path, on_cpu.path, "--price=GPU=2", "--price=host=0.1")
    assert done.returncode == 0
    assert torch.cuda.get_device_name(0) in words(done.stdout)
    listed = call("compare", default.path, on_cpu.path, "--format=csv").stdout
    rows = csv.DictReader(io.StringIO(listed))
    assert {(row["label"], bool(row["peak_memory_bytes"])) for row in rows} == {
        ("GPU", True),
        ("host", False),
    }
    refused = call("gate", default.path, on_cpu.path)
    assert (refused.returncode, "--allow gpu" in refused.stderr) == (2, True)


def test_report_shows_the_gpu_and_its_memory(default, tmp_path):
    assert call("report", default.path, f"--out={tmp_path}").returncode == 0
    page = (tmp_path / "index.html").read_text()
    assert torch.cuda.get_device_name(0) in page
    assert "cuda_graph" in page
    assert re.search(r"\d\s[KMG]iB", page)
    assert list(tmp_path.glob("*-ranking.png"))


def test_merged_shards_hold_every_case_and_one_gpu(tmp_path):
    scenario(tmp_path, "min_time = 0.05\n[grid]\ncuda_graph = true\nfused_optimizer = true")
    shards = [measure(tmp_path, f"--shard={i}/2", out=f"{i}.json").path for i in (1, 2)]
    done = call("merge", *shards, f"--out={tmp_path / 'whole.json'}")
    table = trainsweep.load(tmp_path / "whole.json")
    assert (done.returncode, done.stderr) == (0, "")
    assert (table.cuda_graph.tolist(), set(table.status)) == ([False, True], {"ok"})
    assert set(table.label) == {torch.cuda.get_device_name(0)}


def grow_memory(file):
    file.write_text(file.read_text().replace("mib_per_sample=0", "mib_per_sample=16"))


def test_gate_fails_when_memory_grows_and_history_reads_the_runs(tmp_path):
    scenario(tmp_path, "min_time = 0.05")
    before = measure(tmp_path, out="runs/before.json")
    grow_memory(tmp_path / "mine.py")
    after = measure(tmp_path, out="runs/after.json")
    done = call("gate", before.path, after.path, "--format=json")
    (case,) = json.loads(done.stdout)["cases"]
    assert (done.returncode, case["readings"]["peak_memory_bytes"]["verdict"]) == (1, "regressed")
    assert "memory" in call("gate", before.path, after.path).stdout

    history = call("history", tmp_path / "runs", f"--plot={tmp_path / 'history.svg'}")
    assert history.returncode == 0
    assert "1 of 1 series: too short to tell" in words(history.stdout)
    assert "mine[batch_size=16]" in (tmp_path / "history.svg").read_text()


def test_gate_against_a_commit_fails_when_memory_grows(tmp_path):
    scenario(tmp_path, "min_time = 0.05\n[baseline]\ncuda_graph = true\nfused_optimizer = true")
    git = ["git", "-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"]
    for step in (["init", "-q", "-b", "main"], ["add", "."], ["commit", "-qm", "Start"]):
        subprocess.run([*git, *step], cwd=tmp_path, check=True)
    grow_memory(tmp_path / "mine.py")
    done = spawn("gate", "--against=main", "s.toml", "--format=json", "--out=out", cwd=tmp_path)
    assert done.returncode == 1, done.stderr
    (case,) = json.loads(done.stdout)["cases"]
    assert case["readings"]["peak_memory_bytes"]["verdict"] == "regressed"
    least, most = sorted(trainsweep.load(tmp_path / "out").peak_memory_bytes)
    assert least < 256 * 2**20 <= most


def test_max_fills_the_gpu_a_larger_batch_gets_advice_and_a_leak_is_found(tmp_path):
    scenario(
        tmp_path,
        """
        min_time = 0.05
        [[grid]]
        args = {mib_limit = 1024, mib_per_sample = 32}
        batch_size = ["max", 48]
        [[grid]]
        args.leak_bytes = 4096
        """,
    )
    run = measure(tmp_path)
    _, largest, too_large, leaking = run.table.itertuples()
    assert 24 <= largest.batch_size_used < 32
    assert too_large.status == "out_of_memory"
    assert "batch_size = 24 with accumulation_steps = 2 fits" in too_large.reason
    assert leaking.gpu_leak_bytes_per_step == pytest.approx(4096, rel=0.1)
    assert "GPU memory grows by" in words(run.done.stdout)


def test_time_to_a_target_is_measured_on_the_gpu(tmp_path):
    graph = 'cuda_graph = true\nfused_optimizer = true\ndata_on = "device"'
    scenario(tmp_path, f"min_time = 0.05\ntarget = 0.9\nmax_epochs = 5\n[grid]\n{graph}")
    eager, graphed = measure(tmp_path).table.epochs_to_target
    assert 0 < eager == graphed < 5


@pytest.mark.two_gpus
def test_dp_and_ddp_use_both_gpus(tmp_path):
    scenario(tmp_path, 'min_time = 0.6\n[grid]\nparallel = ["dp", "ddp"]\ndevices = 2')
    run = measure(tmp_path)
    assert (run.done.returncode, run.table.devices_used.tolist()) == (0, [1, 2, 2])
    for case in json.loads(run.path.read_text())["benchmarks"][1:]:
        assert [size > 0 for size in case["extra_info"]["peak_memory_bytes_each"]] == [True, True]
    assert list(tmp_path.glob("r-report/*scaling*.png"))


@pytest.mark.simulated
def test_ranks_do_not_take_each_other_for_another_process(tmp_path):
    scenario(tmp_path, 'min_time = 0.05\n[baseline]\nparallel = "ddp"')
    (case,) = measure(tmp_path, command=on_own_gpus(*COMMAND, gpus=2)).table.itertuples()
    assert (case.devices_used, case.other_gpu_processes) == (2, 0)


def test_a_gpu_that_is_not_there_is_an_error_that_names_the_last(tmp_path):
    scenario(tmp_path, "")
    done = spawn("run", "s.toml", "--device=cuda:99", cwd=tmp_path)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert f"the last is cuda:{torch.cuda.device_count() - 1}" in done.stderr

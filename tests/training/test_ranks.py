"""DistributedDataParallel for real, with gloo."""

import shutil
import socket
import sys
import time
from functools import partial

import pytest
import torch

import trainsweep
from tests.support import two_ranks
from tests.support.commands import leftovers, spawn, start
from tests.support.results import around, case, document, result
from tests.support.workloads import assert_same
from trainsweep import Settings, suite
from trainsweep.analysis.ranking import rank
from trainsweep.analysis.scaling import curves, imbalance
from trainsweep.plan.support import Hardware, skip_reason
from trainsweep.result.build import build_result
from trainsweep.result.header import RunHeader
from trainsweep.result.journal import Journal, Trial
from trainsweep.result.read import read_result

FAULTY = suite.ROOT / "tests" / "support" / "faulty.py"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
# The long switch interval keeps the GIL from the threads that wait for it.
ENDS_AFTER_A_STEP = """
import sys, torch
from trainsweep import Settings, Trainer, Workload
sys.setswitchinterval(5)
if {own_group}:
    torch.distributed.init_process_group("nccl")
workload = Workload(model=torch.nn.Linear(2, 1), dataset=torch.ones(16, 2),
                    loss=lambda model, x: model(x).square().mean(), optimizer=torch.optim.RMSprop)
trainer = Trainer(workload, Settings(batch_size=4, parallel="ddp"))
for batch in trainer.batches():
    trainer.step(batch)
if {own_group}:
    torch.distributed.destroy_process_group()
"""


@pytest.mark.two_gpus
@pytest.mark.parametrize("own_group", [False, True])
def test_ranks_that_end_right_after_a_step_do_not_abort(tmp_path, own_group):
    (tmp_path / "mine.py").write_text(ENDS_AFTER_A_STEP.format(own_group=own_group))
    for _ in range(3):  # it is a race
        done = spawn("--nproc-per-node=2", "mine.py", cwd=tmp_path, command=TORCHRUN)
        assert done.returncode == 0, done.stderr


def test_two_ranks_give_the_weights_of_one_process_with_one_reduction_an_update(tmp_path):
    done = spawn(
        "--nproc-per-node=2",
        "-m",
        "tests.support.two_ranks",
        tmp_path,
        cwd=suite.ROOT,
        command=TORCHRUN,
    )
    assert done.returncode == 0, done.stderr
    ranks = [torch.load(tmp_path / f"{number}.pt") for number in range(2)]
    for (size, settings), (first, _), (second, _) in zip(two_ranks.CASES, *ranks, strict=True):
        assert_same(first, second, 0)
        assert_same(
            first, two_ranks.trained(size, settings)[0], 0.01 if "amp" in settings else 1e-5
        )
    # An epoch has 7 batches. With 4 in an update, DDP reduces once, and the epoch's end once more.
    assert [ranks[0][number][1] for number in (0, 3)] == [14, 2]


@pytest.mark.slow
def test_a_rank_that_fails_ends_its_trial_with_its_own_error(tmp_path):
    (tmp_path / "s.toml").write_text(
        f'workload = "{FAULTY}"\nrepeats = 1\nmin_time = 0.1\ntimeout = 3\n[grid]\n'
        'parallel = "ddp"\nargs.fault = ["raises", "segfaults", "hangs"]'
    )
    spawn("run", "s.toml", "--device=cpu", "--out=r.json", cwd=tmp_path)
    _, raises, segfaults, hangs = trainsweep.load(tmp_path / "r.json").itertuples()
    assert raises.reason.startswith("Rank 1: faulty.py:")
    assert segfaults.reason == "Rank 1 was ended by signal 11 (Segmentation fault)."
    assert (hangs.status, "Rank 1 is stuck at faulty.py:" in hangs.reason) == ("timeout", True)
    assert "Rank 0" not in hangs.reason
    assert not leftovers(tmp_path)


@pytest.mark.slow
def test_one_case_over_two_launchers(tmp_path):
    (tmp_path / "s.toml").write_text(
        f'workload = "{FAULTY}"\nrepeats = 1\nmin_time = 0.2\n'
        '[baseline]\nparallel = "ddp"\nnum_workers = 1\n[grid]\nargs.fault = ["raises"]'
    )
    with socket.create_server(("127.0.0.1", 0)) as free:
        place = f"--rendezvous=127.0.0.1:{free.getsockname()[1]}"
    common = "run", "s.toml", "--device=cpu", "--out=r.json", "--nodes=2", place
    launchers = [start(*common, f"--node-rank={node}", cwd=tmp_path) for node in (1, 0)]
    errors = [launcher.communicate(timeout=300)[1] for launcher in launchers]
    assert [launcher.returncode for launcher in launchers] == [1, 1], errors
    row, failed = trainsweep.load(tmp_path / "r.json").itertuples()
    assert failed.reason.startswith("Rank 1: faulty.py:")
    assert failed.reason in errors[0]
    assert (row.status, row.devices_used, row.epoch_samples) == ("ok", 2, 256)
    assert "2 nodes" in row.notes


@pytest.mark.slow
def test_a_node_that_dies_ends_the_run_at_once_and_it_resumes(tmp_path):
    (tmp_path / "s.toml").write_text(
        f'workload = "{FAULTY}"\nrepeats = 2\nmin_time = 0.2\n[baseline]\nparallel = "ddp"'
    )
    with socket.create_server(("127.0.0.1", 0)) as free:
        place = f"--rendezvous=127.0.0.1:{free.getsockname()[1]}"
    common = "run", "s.toml", "--device=cpu", "--out=r.json", "--nodes=2", place
    with (
        start(*common, "--node-rank=0", cwd=tmp_path) as first,
        start(*common, "--node-rank=1", cwd=tmp_path) as second,
    ):
        assert any(line.startswith("[1/2") for line in first.stderr)
        time.sleep(1)  # the next trial's ranks are starting
        second.kill()
        assert "node 1 has left the run. r.json has" in first.communicate(timeout=60)[1]
    assert not leftovers(tmp_path)
    (kept,) = read_result(tmp_path / "r.json").cases[0].trials
    again = [start(*common, "--resume", f"--node-rank={n}", cwd=tmp_path) for n in (0, 1)]
    errors = [launcher.communicate(timeout=300)[1] for launcher in again]
    assert [launcher.returncode for launcher in again] == [0, 0], errors
    trials = read_result(tmp_path / "r.json").cases[0].trials
    assert (len(trials), trials[0]) == (2, kept)


def test_one_slow_trial_does_not_make_a_device_lag(tmp_path):
    header = document(case(around(100)))["trainsweep"] | {"commit": {}, "datetime": ""}
    header["cases"] = [{"name": "c", "params": {"workload": "w"}, "cell": {}}]
    trial = partial(Trial, case="c", number=0, status="ok", seconds_per_sample=1)
    trials = [trial(readings={"solo_step_seconds_each": each}) for each in ([1, 80], [2, 1])]
    (found,) = build_result(Journal(tmp_path, RunHeader.from_document(header), trials))[
        "benchmarks"
    ]
    assert found["extra_info"]["solo_step_seconds_each"] == [1, 1]


@pytest.mark.slow
def test_train_launches_its_ranks_and_gives_the_same_weights(tmp_path):
    shutil.copy(FAULTY, tmp_path)
    common = "train", "faulty.py", "--device=cpu", "--epochs=2"
    both = spawn(*common, "--set", "parallel=ddp", "--logdir=two", cwd=tmp_path)
    alone = spawn(*common, "--logdir=one", cwd=tmp_path)
    assert [line[:22] for line in both.stdout.splitlines()] == [
        line[:22] for line in alone.stdout.splitlines()
    ]
    assert_same(*(torch.load(tmp_path / name / "weights.pt") for name in ("one", "two")))


def test_more_ranks_than_gpus_is_skipped_with_both_counts():
    reason = skip_reason(Settings(parallel="ddp", devices=8, batch_size=64), Hardware(2, 9))
    assert reason == "It needs 8 GPUs, one for each rank, and there are 2."


def test_scaling_is_read_at_a_fixed_global_batch_and_a_fixed_batch_for_each_device():
    def ddp(rate, devices, size, **readings):
        cell = {"parallel": "ddp", "devices": devices, "batch_size": size}
        return case(around(rate), cell, devices_used=devices, **readings)

    uneven = {"solo_step_seconds_each": (1, 1, 1.5, 1), "peak_memory_bytes_each": (2, 1, 1, 1)}
    run = result(case(around(100)), ddp(150, 2, 64), ddp(190, 2, 128), ddp(360, 4, 256, **uneven))
    found = {
        c.name: {n: round(r.value, 2) for n, r in c.points.items()} for c in curves(rank(run)[0])
    }
    assert found == {
        "ddp, global batch 64, against no ddp": {2: 1.5},
        "ddp, batch 64 for each device, against no ddp": {2: 1.9, 4: 3.6},
    }
    assert [text[:14] for text in imbalance(run.cases[3])] == ["Device 2 lags:", "Device 0 holds"]

"""`tune` on a GPU. Each workload has a planted cost that only one move removes."""

import shutil
import sys
import textwrap

import pytest

import trainsweep
from tests.support.commands import COMMAND, GPU_WORKLOAD, on_own_gpus, spawn
from trainsweep.sensors.machine import usable_cores

pytestmark = pytest.mark.cuda

# Sleeps in each sample, which the raw data avoids, and in each step, which a graph avoids.
SLEEPER = """
import gpu_workload
def workload(device):
    return gpu_workload.workload(device, size=128, sample_seconds=0.006, step_seconds=0.03)
"""
# Keeps the GPU busy with idle work, unless it runs under ddp. AMP gets more, so TF32 is tried.
BUSY = """
import torch
from trainsweep import Settings, Workload
def workload(device, settings):
    square = torch.zeros(640, 640, device=device)
    def loss(model, x):
        for _ in range((settings.parallel != "ddp") * (30 if settings.amp == "off" else 90)):
            square @ square
        return model(x).square().mean()
    return Workload(model=torch.nn.Linear(2, 1), dataset=torch.ones(16, 2), loss=loss,
                    optimizer=torch.optim.RMSprop, baseline=Settings(batch_size=4))
"""


def tune(folder, source, *options, **how):
    """Returns the lines for `Trainer`, those for one's own script, and every case tried."""
    (folder / "mine.py").write_text(source)
    # The search ends by itself. The budget is wide, so that a busy machine drops no move.
    done = spawn("tune", "mine.py", "--out=out", "--budget=560", *options, cwd=folder, **how)
    assert (done.returncode, "Full gain" in done.stdout) == (0, True), done.stdout + done.stderr
    lines, _, flags = done.stdout.partition("To use it")[2].partition("From flags alone")
    return textwrap.dedent(lines), flags, trainsweep.load(folder / "out" / "result.json")


def test_a_graph_wins_and_the_lines_that_tune_prints_train_with_it(tmp_path):
    shutil.copy(GPU_WORKLOAD, tmp_path)
    lines, flags, tried = tune(tmp_path, SLEEPER, "--allow=precision")
    assert set(tried.status) <= {"ok", "skipped"}, tried.reason.tolist()
    moves = ["sleep_on_sync", "pin_memory", "cudnn_benchmark", "channels_last", "compile"]
    assert tried[moves].any().all()
    assert "bf16" in set(tried.amp)
    best = trainsweep.Settings.load(tmp_path / "out" / "best.toml")
    assert best.cuda_graph
    assert "device" in (best.data_on, best.transform_on)
    assert "pin_memory=True" in flags
    assert "non_blocking=True" in flags

    script = f"{lines}\nprint(loss.device, bool(loss.isfinite()))"
    pasted = spawn("-c", script, cwd=tmp_path, command=[sys.executable])
    assert pasted.stdout == "cuda:0 True\n", pasted.stderr


@pytest.mark.simulated
@pytest.mark.two_gpus
@pytest.mark.skipif(usable_cores() < 2, reason="tune tries ddp only with a core for each rank")
def test_a_busy_gpu_is_given_a_second_and_the_lines_run_under_torchrun(tmp_path):
    command = on_own_gpus(*COMMAND, gpus=2)
    lines, _, tried = tune(tmp_path, BUSY, "--allow=precision", command=command)
    assert tried.tf32.any()
    assert trainsweep.Settings.load(tmp_path / "out" / "best.toml").parallel == "ddp"
    assert "torchrun --nproc-per-node=gpu" in lines

    (tmp_path / "pasted.py").write_text(f"{lines}\nopen(str(loss.device), 'w').close()")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    pasted = spawn("--nproc-per-node=gpu", "pasted.py", cwd=tmp_path, command=torchrun)
    assert pasted.returncode == 0, pasted.stderr
    assert sorted(file.name for file in tmp_path.glob("cuda:*")) == ["cuda:0", "cuda:1"]

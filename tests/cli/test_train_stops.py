"""`train` shows where it is, stops when asked, and loses nothing."""

import os
import re
import signal
import sys

import pytest
import torch

import trainsweep
from tests.support.commands import call, leftovers, spawn, start

WORKLOAD = """
import signal, time, torch
from trainsweep import Settings, Workload

def workload(pause=0.0, interrupt_at=0, scores=True, size=40):
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    def loss(model, batch):  # each update adds 1 to the weight
        time.sleep(pause)
        if model.weight.item() + 1 == interrupt_at:
            signal.raise_signal(signal.SIGINT)
        return -model(batch).mean()
    return Workload(
        model=model, dataset=torch.ones(size, 1), loss=loss,
        validation=torch.ones(4, 1), score=lambda model, batches: 1 / scores,
        optimizer=lambda params: torch.optim.SGD(params, lr=1),
        baseline=Settings(batch_size=4, pin_memory=True),
    )
"""
TRAIN = "train", "counting.py", "--device=cpu", "--logdir=logs"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "counting.py").write_text(WORKLOAD)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return tmp_path


def saved_updates():
    return torch.load("logs/weights.pt")["weight"].item()


@pytest.mark.parametrize(
    ("options", "updates", "epochs"),
    [
        (["--steps=3"], 3, 1),
        (["--steps=20"], 20, 2),
        (["--steps=25", "--epochs=2"], 20, 2),
        (["--steps=4", "--set=accumulation_steps=3"], 4, 1),
    ],
)
def test_steps_counts_updates(options, updates, epochs):
    done = call(*TRAIN, *options)
    assert (saved_updates(), len(done.stdout.splitlines())) == (pytest.approx(updates), epochs)


def test_progress_shows_without_a_terminal():
    assert re.search(r"step \d+/10, in epoch 1", call(*TRAIN, "--set=args.pause=0.12").stderr)


def test_the_weights_are_saved_before_validation():
    assert (call(*TRAIN, "--set=args.scores=false").returncode, saved_updates()) == (1, 10)


def test_ctrl_c_lets_the_step_end_and_saves():
    done = call(*TRAIN, "--set=args.interrupt_at=4")
    assert (done.returncode, saved_updates()) == (130, 4)
    assert "Interrupted after 4 steps" in done.stderr


@pytest.mark.slow
def test_ctrl_c_saves_under_ddp(folder):
    options = "parallel=ddp", "num_workers=1", "args.pause=0.05", "args.size=40000"
    sets = [f"--set={option}" for option in options]
    with start(*TRAIN, *sets, cwd=folder, start_new_session=True) as training:
        assert any(line.startswith("step ") for line in training.stderr)
        os.killpg(training.pid, signal.SIGINT)
        errors = training.communicate(timeout=25)[1]
    assert training.returncode == 130
    assert f"Interrupted after {saved_updates():.0f} steps" in errors
    assert "Traceback" not in errors
    assert not leftovers(folder)


def test_train_leaves_out_what_the_baseline_lacks_but_not_what_is_set():
    done = call(*TRAIN)
    assert "warning: The baseline runs without pin_memory" in done.stderr
    assert "counting[batch_size=4] on cpu" in done.stderr
    assert call(*TRAIN, "--set=pin_memory=true").returncode == 2


@pytest.mark.slow
def test_run_leaves_out_what_the_baseline_lacks_but_not_what_a_grid_gives(folder):
    (folder / "s.toml").write_text(
        'workload = "counting.py"\nrepeats = 1\nmin_time = 0.05\n[baseline]\ntf32 = true\n'
        "[grid]\npin_memory = true"
    )
    done = spawn("run", "s.toml", "--device=cpu", "--out=r.json", cwd=folder)
    assert "runs without pin_memory" in done.stderr
    table = trainsweep.load("r.json")
    assert (list(table.status), list(table.pin_memory)) == (["ok", "skipped"], [False, True])

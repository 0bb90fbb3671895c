"""A whole run within a budget, from its progress to the command that it ends with."""

import subprocess
from types import SimpleNamespace

import pytest

import trainsweep
from tests.support.commands import ENVIRONMENT, call, spawn, words

WORKLOAD = """
import os
import time
from functools import partial

import torch

from trainsweep import Settings, Workload


class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 32

    def __getitem__(self, index):
        time.sleep(0.002)
        return torch.full((4,), index / 32)


def build(data, settings, name="a"):
    with open("processes", "a") as file:
        print(os.getppid(), os.getpid(), file=file)
    if settings.accumulation_steps == 2:
        time.sleep(1000)
    return Workload(
        model=torch.nn.Linear(4, 1),
        dataset=Slow(),
        loss=lambda model, batch: model(batch).square().mean(),
        optimizer=partial(torch.optim.SGD, lr=0.01),
        baseline=Settings(batch_size=8),
    )
"""
SCENARIO = """
workload = "my net.py:build"
min_time = 0.1
max_repeats = 5
[baseline]
args.name = "it's 1,2"
[[grid]]
accumulation_steps = 2
[[grid]]
data_on = "device"
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("budget")
    (folder / "my net.py").write_text(WORKLOAD)
    (folder / "s.toml").write_text(SCENARIO)
    options = "--budget=25", "--device=cpu", "--data=.", "--out=r.json"
    done = spawn("run", "s.toml", *options, cwd=folder)
    assert done.returncode == 0, done.stderr
    processes = [line.split() for line in (folder / "processes").read_text().splitlines()]
    table = trainsweep.load(folder / "r.json")
    return SimpleNamespace(done=done, folder=folder, table=table, processes=processes)


pytestmark = pytest.mark.slow


def test_a_case_that_would_overrun_the_budget_is_left_out_by_name(run):
    assert run.table.status.tolist() == ["ok", "not_run", "ok"]
    assert "[accumulation_steps=2]: left out. The budget had no time" in words(run.done.stdout)
    assert "partial" not in run.done.stdout


def test_trials_are_processes_of_their_own_that_share_one_import(run):
    servers, trials = map(set, zip(*run.processes, strict=True))
    assert len(servers) == 1
    assert len(trials) > run.table.trials.sum()


def test_the_timed_seconds_are_those_of_all_trials(run):
    measured = run.table.query("status == 'ok'")
    assert (measured.timed_seconds >= 0.1 * measured.trials).all()
    assert measured.timed_seconds.sum() < 25


def test_the_last_line_trains_with_the_best_case(run):
    assert "#1 (data_on=device):" in run.done.stdout.partition("What to use")[2]
    command = run.done.stdout.splitlines()[-1]
    assert "--set data_on=device" in command
    done = subprocess.run(
        command, shell=True, cwd=run.folder, env=ENVIRONMENT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "it's 1,2" in done.stdout + done.stderr


@pytest.mark.parametrize("options", [["--budget=0"], ["--budget=9", "--shard=1/2"]])
def test_a_budget_that_cannot_apply_is_refused(options):
    done = call("run", "smoke", *options)
    assert done.returncode == 2
    assert done.stderr.startswith("error: --budget")

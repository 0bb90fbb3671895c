"""Wasted work under the whole commands: timed with its cache filled, and measured by `profile`."""

import json
import os
import re
import sys
from functools import partial

import pytest

from tests.support.commands import spawn
from trainsweep.analysis.remedies import cure_for
from trainsweep.report.waste import waste_items
from trainsweep.script.attribution import LineCost
from trainsweep.script.frameworks import parts_of
from trainsweep.script.stacks import Frame

SCRIPT = """\
import random, sys, threading, time, torch
class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 100_000
    def __getitem__(self, index):
        time.sleep(0.01 * ("reads" in sys.argv))
        x = torch.full((4,), index / 1e5)
        return x * random.random()
model, pause = torch.nn.Linear(4, 1), threading.Event()
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for epoch in range(3):
    for x in torch.utils.data.DataLoader(Slow(), 4, shuffle=True):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
        pause.wait(0.03 * ("logs" in sys.argv))
"""


def profile(folder, word):
    (folder / "train.py").write_text(SCRIPT)
    done = spawn("profile", "--format=json", "--", sys.executable, "train.py", word, cwd=folder)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.slow
def test_a_cache_is_timed_filled_although_the_epoch_is_long(tmp_path):
    (waste,) = profile(tmp_path, "reads")["waste"]
    assert (waste["setting"], waste["file"], waste["line"]) == ("cache_samples", "train.py", 8)
    assert waste["most_gain"] > 3


@pytest.mark.slow
def test_a_lines_gain_is_measured_where_its_call_can_be_left_out(tmp_path):
    first, *others = profile(tmp_path, "logs")["lines"]
    assert (first["line"], first["most_gain"] > 3) == (16, True)
    assert all(line["most_gain"] is None for line in others)


POOLS = """\
import time, numpy as np, torch
class Products(torch.utils.data.Dataset):
    def __len__(self):
        return 1600
    def __getitem__(self, index):
        x = np.random.rand(200, 200)
        own, whole = time.thread_time(), time.process_time()
        for _ in range(10):
            x @ x
        return torch.ones(4), (time.thread_time() - own) / (time.process_time() - whole)
model, shares = torch.nn.Linear(4, 1), []
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for x, share in torch.utils.data.DataLoader(Products(), 4, num_workers=1):
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()
    shares.append(share)
print("in its own thread", torch.cat(shares).median().item())
"""


@pytest.mark.slow
@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="NumPy starts no pool on one core")
def test_a_workers_thread_pool_is_named_and_taken_out(tmp_path):
    (tmp_path / "train.py").write_text(POOLS)
    run = partial(spawn, cwd=tmp_path, OPENBLAS_NUM_THREADS="2")
    watched = run("watch", "--", sys.executable, "train.py")
    assert "Thread pools take" in watched.stdout + watched.stderr
    cured = run("train", "--set", "drop_leftovers=true", "--", sys.executable, "train.py")
    assert float(re.search(r"in its own thread (\S+)", cured.stdout)[1]) > 0.95


@pytest.mark.parametrize(("gain", "is_advised"), [(0.82, False), (1.5, True)])
def test_a_cure_that_was_measured_as_no_gain_is_not_advised(gain, is_advised):
    waste = {"place": None, "setting": "cache_frozen", "text": "It repeats", "share": 0.4}
    waste |= {"cure": "keep it", "most_gain": gain, "is_removable": True}
    assert ("Keep it" in str(waste_items([waste]))) == is_advised
    line = {"file": "a.py", "line": 3, "phase": "forward"}
    assert bool(cure_for(line, [waste | line | {"phases": ["forward"]}])) == is_advised


def test_a_frameworks_call_is_taken_apart_into_phases_and_arguments():
    loop = Frame("/site-packages/transformers/trainer.py", 1, "train")
    costs = [
        LineCost(("a.py", 1), phase, name, share, (loop, Frame("lib.py", 1, name)))
        for phase, name, share in (
            ("forward", "Linear", 0.5),
            ("other", "clip_grad_norm_", 0.3),
            ("validation", "evaluate", 0.2),
        )
    ]
    found = [(part["phase"], part["share"], part["argument"]) for part in parts_of(costs)]
    assert found[1:] == [
        ("other", 0.3, "max_grad_norm"),
        ("validation", 0.2, "eval_strategy and eval_steps"),
    ]
    assert not parts_of([LineCost(("a.py", 1), cost.phase, None, 0.3) for cost in costs])


def test_a_line_is_advised_the_cure_of_the_waste_that_slows_it():
    waste = {"file": "a.py", "line": 3, "phases": ["forward"], "share": None, "cure": "turn it off"}
    line = {"file": "a.py", "line": 9, "phase": "forward"}
    assert cure_for(line, [waste]) == "turn it off (at line 3)"
    assert cure_for(line | {"phase": "update"}, [waste]) is None
    assert cure_for(line, [waste | {"refusal": "It would be wrong."}]) is None

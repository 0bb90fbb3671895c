"""A script starts once. Each fork finds what a fresh start would, or else is not made."""

import json
import os
import sys
from dataclasses import replace

import pytest

from tests.support.commands import leftovers
from trainsweep.process.confinement import NO_OVERLAY_VARIABLE
from trainsweep.run.request import Request, single_scenario
from trainsweep.run.runner import Runner

START = """
import json, os, random, sys, threading, time
def log(*what):
    with open(sys.argv[1], "a") as file:
        print(json.dumps(what), file=file)
log("start")
import torch
torch.set_num_threads(2)
"""
# What lies between the two is given by each test. Copies are parked half a second apart at most.
TRAIN = """
log("prepared")
time.sleep(0.6)
device = "cuda" if torch.cuda.is_available() else "cpu"
model = torch.nn.Linear(256, 256).to(device)
optimizer = torch.optim.SGD(model.parameters(), 0.0)
loader = torch.utils.data.DataLoader(torch.ones(10**5, 256), 256)
for step, x in enumerate(x for _ in range(10**6) for x in loader):
    model(x.to(device)).sum().backward()
    optimizer.step()
    time.sleep(0.03)
    if step == 0:
        log("trains", first())
"""


@pytest.fixture
def forked(tmp_path, monkeypatch):
    """Run two trials after the first run. Returns the trials, and what the script logged."""
    (work := tmp_path / "work").mkdir()
    monkeypatch.chdir(work)
    monkeypatch.setattr("trainsweep.run.runner._MOST_RETRIES", 0)

    def run(code, *changes):
        (work / "train.py").write_text(START + code + TRAIN)
        (log := tmp_path / "log").touch()
        scenario = single_scenario("forks", None, (sys.executable, "train.py", str(log)), ())
        scenario = replace(scenario, min_time=0.3)
        request = Request(scenario=scenario, overrides=changes, allow_write=[log])
        with Runner(request, exploring=True, forks=True) as runner:
            trials = [runner.trial(runner.plan.cases[-1], number) for number in range(2)]
        assert [trial.status for trial in trials] == ["ok", "ok"], trials[0].reason
        assert leftovers(work) == []
        lines = list(map(json.loads, log.read_text().splitlines()))
        counts = [sum(line[0] == word for line in lines) for word in ("start", "prepared")]
        return trials, counts, [line[1] for line in lines if line[0] == "trains"]

    return run


@pytest.mark.parametrize(
    "no_overlay", ["", pytest.param("1", marks=pytest.mark.slow)], ids=["overlay", "mirror"]
)
def test_each_fork_finds_the_files_and_state_that_the_first_run_did(
    forked, monkeypatch, no_overlay
):
    monkeypatch.setenv(NO_OVERLAY_VARIABLE, no_overlay)
    os.makedirs("old/inner")  # noqa: PTH103
    for name in ("text", "best.pt", "gone", "old/inner/file"):
        with open(name, "w") as file:  # noqa: PTH123
            file.write("0123456789")
    code = """
import glob, multiprocessing, shutil, tempfile, tqdm
source, sink, counter = open("text", "rb", 0), open("log", "wb", 0), multiprocessing.Value("i")
source.read(2), sink.write(b"a"), os.remove("gone"), list(tqdm.trange(2))
scratch = tempfile.mkdtemp()
torch.ones(2**20).exp()  # which starts OpenMP's threads
def first():
    files = glob.glob("**", recursive=True)
    found = {name: os.path.isdir(name) or open(name).read()[:20] for name in files}
    counter.value += 1
    sink.write(b"b")
    found |= {"read": source.read(2).decode(), "counter": counter.value, "tmp": os.listdir(scratch)}
    found |= {"drawn": random.random(), "sink": open("log").read()}
    shutil.rmtree("old"), os.mkdir("old"), os.mkdir("new"), tempfile.mkstemp(dir=scratch)
    open("best.pt", "w").write("trial"), open("gone", "w"), counter.get_lock().acquire()
    return found
"""
    trials, counts, found = forked(code)
    assert counts == [1, 1]
    assert found == [found[0]] * 3
    assert (found[0]["read"], found[0]["sink"], "gone" in found[0]) == ("23", "ab", False)
    assert all(t.readings["setup_seconds"] > t.readings["fork_saved_seconds"] > 1 for t in trials)
    assert sorted(os.listdir()) == ["best.pt", "gone", "old", "text", "train.py"]  # noqa: PTH208


@pytest.mark.slow
@pytest.mark.parametrize(
    "hazard",
    [
        "own = threading.Thread(target=time.sleep, args=[999]); own.start(); alive = own.is_alive",
        "import multiprocessing; own = multiprocessing.Manager(); alive = own.list([True]).pop",
    ],
    ids=["thread", "process"],
)
def test_the_fork_comes_before_what_it_would_lack(forked, hazard):
    _, counts, found = forked(f"time.sleep(0.6)\n{hazard}\nfirst = lambda: alive()")
    assert (counts, found) == ([1, 3], [True] * 3)


@pytest.mark.slow
def test_a_script_whose_forks_fail_starts_afresh(forked):
    code = "own = os.getpid()\nfirst = lambda: os.getpid() == own or sys.exit(3)"
    trials, counts, _ = forked(code)
    assert (counts[0], trials[0].readings["fork_saved_seconds"]) == (3, None)


@pytest.mark.slow
def test_another_batch_size_starts_afresh(forked):
    _, counts, found = forked("first = lambda: len(loader)", "batch_size=1000")
    assert (counts[0], found) == (3, [391, 100, 100])


@pytest.mark.cuda
def test_on_a_gpu_the_fork_comes_after_asking_for_cuda_and_before_it_starts(forked):
    code = "assert torch.cuda.is_available()\nfirst = lambda: model.weight.is_cuda"
    changes = "cuda_graph=true", "sleep_on_sync=true", "amp=fp16"
    _, counts, found = forked(code, *changes)
    assert (counts, found) == ([1, 1], [True] * 3)

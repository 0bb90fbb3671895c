"""`tune` with real trials. Its choices are tested on a simulated machine, in tuning/."""

import signal
import sys
import textwrap

import pytest

import trainsweep
from tests.support.commands import leftovers, spawn, start
from trainsweep import suite
from trainsweep.plan.scenario import read_scenario
from trainsweep.result.read import read_result

SLEEPER = """
import time, torch
from trainsweep import Settings, Workload
class Slow(torch.utils.data.Dataset):
    def __len__(self): return 200
    def __getitem__(self, index):
        time.sleep(0.002)
        return torch.full((2,), index / 200)
def workload(data, device, settings, extra=0):
    torch.set_num_threads(1)
    model = torch.nn.Linear(2, int(data.read_text()) + extra, device=device)
    return Workload(model=model, dataset=Slow(), optimizer=torch.optim.SGD,
                    loss=lambda model, x: model(x).square().mean(),
                    baseline=Settings(batch_size=8, args={"extra": 1}))
"""
TUNE = "tune", "code/my-sleeper.py", "--data=width.txt", "--out=out", "--device=cpu"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "my-sleeper.py").write_text(SLEEPER)
    (tmp_path / "width.txt").write_text("3")
    return tmp_path


@pytest.mark.slow
def test_what_it_writes_and_prints_trains_the_same_workload(folder):
    done = spawn(*TUNE, "--budget=100", cwd=folder)
    assert done.returncode == 0, done.stderr
    assert (folder / "out" / "index.html").exists()
    assert read_scenario(folder / "out" / "best.toml").workloads[0].name == "my-sleeper"
    assert (
        trainsweep.load(folder / "out" / "result.json")
        .case[0]
        .startswith("my-sleeper[batch_size=8")
    )
    trained = spawn("train", "code/my-sleeper.py", "--settings=out/best.toml", cwd=folder)
    assert trained.returncode == 0, trained.stderr

    lines = done.stdout.partition("To use it")[2].partition("From flags alone")[0]
    script = textwrap.dedent(lines) + "\nprint(trainer.model.out_features, loss.dim())"
    pasted = spawn("-c", script, cwd=folder, command=[sys.executable])
    assert pasted.stdout == "4 0\n", pasted.stderr
    assert "settings.args" not in pasted.stderr


@pytest.mark.slow
def test_ctrl_c_keeps_the_trials_and_the_earlier_tuning(folder):
    (folder / "out").mkdir()
    for name in ("result.json", "best.toml", "notes.txt"):
        (folder / "out" / name).write_text("earlier")
    with start(*TUNE, "--budget=600", cwd=folder) as run:
        assert any(line.startswith("[search]") for line in run.stderr)
        run.send_signal(signal.SIGINT)
        assert "The finished trials are in out/result.json" in run.communicate(timeout=60)[1]
    assert (run.returncode, leftovers(folder)) == (130, [])
    result = read_result(folder / "out" / "result.json")
    assert (result.partial, len(result.cases[0].trials)) == (True, 1)
    (earlier,) = (folder / "out").glob("earlier-*")
    assert sorted(file.name for file in earlier.iterdir()) == ["best.toml", "result.json"]
    assert (folder / "out" / "notes.txt").exists()
    assert not (folder / "out" / "best.toml").exists()


def test_a_tuning_that_is_killed_leaves_its_trials_in_a_journal(tmp_path):
    faulty = suite.ROOT / "tests" / "support" / "faulty.py"
    with start("tune", faulty, "--device=cpu", "--out=t", cwd=tmp_path) as run:
        assert any(line.startswith("[search]") for line in run.stderr)
        run.kill()
    (journal,) = (tmp_path / "t").glob("*.journal")
    found = read_result(journal)
    assert (found.partial, found.cases[0].status) == (True, "ok")

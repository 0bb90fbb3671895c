import re
import runpy
import sys

import pytest
import torch

import trainsweep
from tests.support.commands import call, spawn
from trainsweep.result.read import read_result

WORKLOAD = """
import torch
from sibling_net import network
from trainsweep import Settings, Workload

def accuracy(model, batches):
    return torch.cat([model(x).argmax(1) == y for x, y in batches]).float().mean()

def workload(lr=0.1):
    x = torch.randn(512, 4, generator=torch.Generator().manual_seed(0))
    data = torch.utils.data.TensorDataset(x, (x[:, 0] > 0).long())
    return Workload(
        model=network(), dataset=data, validation=data, score=accuracy,
        loss=lambda model, batch: torch.nn.functional.cross_entropy(model(batch[0]), batch[1]),
        optimizer=lambda params, **options: torch.optim.SGD(params, lr=lr, **options),
        baseline=Settings(batch_size=8),
    )
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "mine.py").write_text(WORKLOAD)
    (tmp_path / "code" / "sibling_net.py").write_text(
        "import torch\ndef network(): return torch.nn.Linear(4, 2)"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return tmp_path


def test_train_learns_and_saves_weights_for_the_plain_model(folder):
    (folder / "best.toml").write_text('[baseline]\ndata_on = "device"\nbatch_size = 4')
    done = call(
        *("train", "code/mine.py", "--settings=best.toml", "--set", "batch_size=16"),
        *("--epochs=3", "--logdir=logs"),
    )
    assert "mine[batch_size=16,data_on=device]" in done.stderr
    epochs = re.findall(
        r"epoch (\d)/3  loss (\S+)  accuracy (\S+)  \S+ samples/s  GPU", done.stdout
    )
    assert [number for number, _, _ in epochs] == ["1", "2", "3"]
    assert float(epochs[2][1]) < float(epochs[0][1])
    workload = runpy.run_path("code/mine.py")["workload"]()
    workload.model.load_state_dict(torch.load("logs/weights.pt"))
    reloaded = workload.score(workload.model, [workload.validation.tensors])
    assert 0.95 < float(epochs[2][2]) == pytest.approx(float(reloaded), abs=1e-4)

    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    curves = events.EventAccumulator("logs", {events.SCALARS: 0}).Reload()
    assert [f"{point.value:.4f}" for point in curves.Scalars("loss")] == [e[1] for e in epochs]


def test_a_second_run_does_not_overwrite_the_first(folder):
    for _ in range(2):
        call("train", "code/mine.py", "--logdir=logs")
    assert len(list((folder / "logs").rglob("weights.pt"))) == 2


@pytest.mark.parametrize(
    ("source", "status", "message"),
    [
        ("x = 1\ny = x / 0", 2, "bad.py:2 in `y = x / 0`: ZeroDivisionError"),
        ("def workload(:", 2, "bad.py:1"),
        ("import no_such_package", 2, "No module named 'no_such_package'"),
        ("x = 1", 2, "there is no function `workload`"),
        ("def workload(): return 3", 2, "returned int"),
        ("def workload(size): ...", 2, "Set args.size"),
        (WORKLOAD.replace("lr=0.1", "lr=float('inf')"), 1, "The loss turned NaN in epoch 1"),
        (WORKLOAD.replace("batch[1])", "batch[2])"), 1, "bad.py:14 in `loss=lambda"),
    ],
    ids=range(8),
)
def test_an_error_shows_the_users_line_and_no_stack(folder, source, status, message):
    (folder / "code" / "bad.py").write_text(source)
    done = call("train", "code/bad.py")
    assert done.returncode == status
    assert message in done.stderr.splitlines()[-1]
    assert "Traceback" not in done.stderr


def test_data_for_a_function_that_takes_none_is_an_error(folder):
    assert "no `data` argument" in call("show", "code/mine.py", "--data=code").stderr


@pytest.mark.parametrize(
    ("named", "options", "used"),
    [
        ("../elsewhere/reader.py", (), "tuned"),
        ("reader.py", ("--data=given",), "given"),
        ("small_cnn", (), "None"),
    ],
)
def test_the_scenarios_data_is_used_only_for_its_own_workload(folder, named, options, used):
    reader = WORKLOAD.replace("(lr=0.1):", "(lr=0.1, data=None):\n    print(data and data.name)")
    (folder / "code" / "reader.py").write_text(reader)
    for name in ("tuned", "given", "out"):
        (folder / name).mkdir()
    (folder / "out" / "best.toml").write_text(f'workload = "{named}"\ndata = "../tuned"')
    done = call("train", "code/reader.py", "--settings=out/best.toml", *options)
    assert (done.returncode, done.stdout.split()[0]) == (0, used)
    assert ("is for small_cnn, not reader" in done.stderr) == (named == "small_cnn")


def test_show_gives_shapes_parameters_and_flops(folder):
    lines = call("show", "code/mine.py").stdout.splitlines()
    assert lines[2].split() == ["model", "(Linear)", "2", "×", "2", "10"]
    assert lines[-1] == "FLOPs per sample: 16 forward, 32 with the backward pass"


@pytest.mark.slow
def test_time_to_a_target(folder):
    (folder / "s.toml").write_text(
        'workload = "code/mine.py"\ntarget = 0.95\nmax_epochs = 3\nmin_time = 0.05\nrepeats = 2\n'
        "[grid]\nbatch_size = 512"
    )
    done = spawn("run", "s.toml", "--out=r.json", cwd=folder)
    quick, slow = trainsweep.load("r.json").itertuples()
    assert slow.samples_per_second > quick.samples_per_second
    assert re.search(r"batch_size=512 +not reached +n/a +0 of 2", done.stdout)
    case = read_result(folder / "r.json").cases[0]
    each = zip(case.each("epochs_to_target"), case.trials, strict=True)
    assert case.each("seconds_to_target") == pytest.approx([e * 512 * time for e, time in each])

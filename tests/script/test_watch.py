import json
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest

from tests.support.commands import COMMAND, ENVIRONMENT, spawn, words
from trainsweep.hook.link import HookConfig, Link
from trainsweep.report.watch import verdict
from trainsweep.script import log
from trainsweep.script.reports import Reports
from trainsweep.sensors import poller
from trainsweep.sensors.gpu import Driver, GpuInfo, GpuSample

STARVED = """
import sys, time, torch, multiprocessing; multiprocessing.set_start_method("fork")
class Slow(torch.utils.data.Dataset):
    def __len__(self): return 40
    def __getitem__(self, index):
        time.sleep(0.02)
        return index
for epoch in range(2):
    for batch in torch.utils.data.DataLoader(Slow(), batch_size=4, num_workers=1): pass
print(sys.from_the_users_own_sitecustomize)
"""


def test_a_pytorch_programs_loader_is_seen_without_an_edit(tmp_path):
    (tmp_path / "starved.py").write_text(STARVED)
    (tmp_path / "sitecustomize.py").write_text(
        "import sys; sys.from_the_users_own_sitecustomize = 7"
    )
    done = spawn(
        *("watch", "--out=w.json", "--interval=0.5", "--", sys.executable, "starved.py"),
        cwd=tmp_path,
        PYTHONPATH=f"{ENVIRONMENT['PYTHONPATH']}:{tmp_path}",
    )
    found = json.loads((tmp_path / "w.json").read_text())
    (loader,) = found["loaders"]
    limit = None if found["disturbance"] and found["data_wait_share"] < 0.5 else "input"
    assert (done.stdout, done.returncode, found["bottleneck"]) == ("7\n", 0, limit), found
    assert (loader["place"], loader["batches"], loader["settings"]["num_workers"]) == (
        "starved.py:9",
        20,
        1,
    )
    assert loader["wait_seconds"] >= 1.5
    assert "batches/s" in done.stderr


def test_input_output_signals_and_status_pass_through():
    script = (
        'trap "echo caught; exit 9" TERM; read line; echo "$line $0"; while :; do sleep 0.05; done'
    )
    command = [*COMMAND, "watch", "--", "sh", "-c", script, "--out"]
    with subprocess.Popen(
        command, env=ENVIRONMENT, stdin=-1, stdout=-1, stderr=-1, text=True
    ) as watch:
        print("hello", file=watch.stdin, flush=True)
        assert watch.stdout.readline() == "hello --out\n"
        watch.send_signal(signal.SIGTERM)
        out, err = watch.communicate(timeout=60)
    assert (out, watch.returncode) == ("caught\n", 9)
    assert "No PyTorch DataLoader was seen" in err


def test_a_command_that_does_not_exist(tmp_path):
    done = spawn("watch", "--", "no-such-command", cwd=tmp_path)
    assert (done.returncode, done.stderr.count("\n")) == (127, 1)


@pytest.mark.parametrize(
    ("busy", "waited", "name"), [(20, 6, "input"), (30, 0.1, "host"), (97, 0.1, "device")]
)
def test_the_verdict_covers_the_training_and_the_gpu_in_use(
    tmp_path, monkeypatch, busy, waited, name
):
    """On a fake NVML: 10 s of start-up, then 10 s of training on the second of two GPUs."""
    clock = SimpleNamespace(now=0)

    class FakeGpu:
        def __init__(self, uuid):
            self.ours = uuid == "b"

        def sample(self):
            working = self.ours and clock.now > 10
            return GpuSample(busy * working, 2**30 * working, 100.0, 50, ())

        def processes(self):
            return []

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(poller, "Gpu", FakeGpu)
    monkeypatch.setattr(
        log, "read_driver", lambda: Driver(gpus=(GpuInfo("a", "A"), GpuInfo("b", "B")))
    )
    monkeypatch.setattr(poller, "time", SimpleNamespace(monotonic=lambda: clock.now))
    link = Link.create(tmp_path, HookConfig("watch"))
    watched = log.Log(Reports(link))
    for clock.now in range(1, 21):
        watched.read(SimpleNamespace(cpu_seconds=lambda: clock.now, size=1))
    loader = {"place": None, "settings": {}, "trains": True, "batches": 9, "wait_seconds": waited}
    link.send("loaders", loaders=[loader | {"first": 10, "last": 20}])
    summary = watched.summary()
    assert (summary["gpus"], summary["gpu_utilization"]) == (["B"], busy)
    assert verdict(summary, {"gpu": "B"})["bottleneck"] == name


NO_LOADER = """
import os, time, torch
class Slow:
    def __reduce__(self): time.sleep(0.5); return int, ()
model = torch.nn.Linear(2, 1)
for step in range(1, 61):
    model(torch.ones(2)).sum().backward()
    if step % 20 == 0: torch.save(Slow(), os.devnull)
"""


def test_a_script_without_a_loader_gets_steps_phases_and_the_next_command(tmp_path):
    (tmp_path / "my train.py").write_text(NO_LOADER)
    done = spawn("watch", "--out=w.json", "--", sys.executable, "my train.py", cwd=tmp_path)
    found = json.loads((tmp_path / "w.json").read_text())
    assert (found["steps"], max(found["phases"], key=found["phases"].get)) == (60, "checkpoint")
    assert found["bottleneck"] == (None if found["disturbance"] else "checkpoint")
    assert "steps/s: checkpoints" in words(done.stderr)
    assert done.stderr.rstrip().endswith(f"trainsweep tune -- {sys.executable} 'my train.py'")


@pytest.mark.parametrize(
    ("own", "used_gpu", "busy", "name"),
    [
        (0.6, False, None, "host"),
        (0.05, False, None, "device"),
        (0.05, True, 30, "host"),
        (0.6, True, 95, "device"),
    ],
)
def test_the_verdict_needs_no_loader(own, used_gpu, busy, name):
    phases = {"forward": 1 - own, "other": own, "data": 0, "validation": 0, "checkpoint": 0}
    summary = {"training_seconds": 9, "phases": phases, "loaders": [], "cpu_cores": 1}
    assert (
        verdict(summary | {"used_gpu": used_gpu, "gpu_utilization": busy}, {"gpu": used_gpu})[
            "bottleneck"
        ]
        == name
    )


@pytest.mark.parametrize(("waiting", "name"), [(0.8, "input"), (0.3, None)])
def test_a_starved_loop_is_named_on_a_busy_machine_too(waiting, name):
    summary = {"training_seconds": 9, "data_wait_share": waiting, "disturbance": "others ran"}
    found = verdict(summary, {})
    assert (found["bottleneck"], "others ran" in found["evidence"]) == (name, True)

"""The arithmetic on a GPU's readings, and the host's sensors. NVML itself is in test_nvml.py."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from trainsweep.sensors import poller, recorder
from trainsweep.sensors.gpu import Gpu, GpuSample
from trainsweep.sensors.machine import cpu_quota, describe_commit
from trainsweep.sensors.processes import ProcessTree

BURN = "import time\nwhile time.process_time() < 0.3: pass\nprint(flush=True); input()"


class ScriptedGpu:
    """Gives the readings that a test sets, at the time that it sets."""

    def __init__(self):
        self.now = self.joules = self.load = self.users = 0
        self.energy_lost_after = float("inf")
        self.throttling, self.missing = (), {}

    def utilization(self):
        return self.load

    def sample(self):
        return GpuSample(self.load, 5, 70.0, 61, self.throttling)

    def energy_joules(self):
        return None if self.now > self.energy_lost_after else self.joules

    def processes(self):
        return [(pid, None) for pid in range(self.users)]

    def sm_activity(self):
        return None


@pytest.fixture
def gpu(monkeypatch):
    gpu = ScriptedGpu()
    clock = SimpleNamespace(monotonic=lambda: gpu.now, process_time=lambda: 0.0)
    for module in (poller, recorder):
        monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr(poller, "Gpu", lambda scripted: scripted)
    return gpu


def record(gpu, segments, weights, other=None):
    """Each segment is a second long, with its utilisation and watts."""
    watching = recorder.Recorder([other or gpu])
    gpu.users += 1
    tree = SimpleNamespace(cpu_seconds=lambda: 2 * gpu.now, size=1, pids=lambda: {gpu.users - 1})
    watching.mark(0, tree)
    for number, (utilization, watts) in enumerate(segments, start=1):
        for tick in range(5):
            gpu.now = number - 1 + 0.1 + 0.2 * tick
            watching.poll(tree)  # NVML lags: this still shows the period before
            gpu.load = utilization
        gpu.now, gpu.joules = number, gpu.joules + watts
        watching.mark(number, tree)
    return watching.readings(weights, samples=1000)


def test_readings_weigh_the_steady_window_as_the_whole_epoch_would(gpu):
    readings = record(gpu, [(0, 100), (90, 400), (0, 100)], weights=[1, 8, 1])
    assert readings["gpu_utilization"] == pytest.approx(90 * 40 / 49)
    assert readings["gpu_power_watts"] == pytest.approx(340)
    assert readings["energy_joules_per_sample"] == pytest.approx(3.4)
    assert readings["gpu_temperature_celsius"] == 61
    assert (readings["throttling"], readings["other_gpu_processes"]) == ([], 0)
    assert set(readings["timeline"]["cpu_cores"]) == {2.0}


def test_throttling_and_other_users_are_named(gpu):
    gpu.throttling, gpu.users = ("power cap",), 2
    readings = record(gpu, [(50, 100)], [1])
    assert (readings["throttling"], readings["other_gpu_processes"]) == (["power cap"], 2)
    assert "GPU" not in str(readings["disturbance"])  # they were idle


def test_an_energy_counter_that_fails_midway_leaves_the_other_readings(gpu):
    gpu.energy_lost_after = 1
    readings = record(gpu, [(50, 100), (50, 100)], [1, 1])
    assert (readings["gpu_utilization"], readings["energy_joules_per_sample"]) == (50, None)
    assert readings["gpu_power_watts"] == 70


def test_for_a_gpu_that_nvml_does_not_know_every_reading_is_null(gpu):
    readings = record(gpu, [(50, 100)], [1], Gpu("no-such-gpu"))
    names = ("gpu_utilization", "gpu_memory_bytes", "gpu_power_watts", "throttling", "sm_activity")
    assert [readings[name] for name in names] == [None] * 5
    assert "nvml" in readings["missing_sensors"]


def test_a_childs_cpu_time_counts_once_alive_or_ended():
    tree = ProcessTree(os.getpid())
    before = tree.cpu_seconds()
    with subprocess.Popen([sys.executable, "-c", BURN], stdin=-1, stdout=-1) as child:
        child.stdout.readline()
        alive = tree.cpu_seconds() - before
        child.communicate(b"\n")
    assert alive >= 0.28
    assert alive - 0.03 <= tree.cpu_seconds() - before < alive + 0.25


@pytest.mark.parametrize(
    ("files", "membership", "quota"),
    [
        ({"cpu.max": "150000 100000"}, "0::/", 1.5),
        ({"cpu.max": "max 100000"}, "0::/", None),
        ({"a/cpu.max": "200000 100000", "a/b/cpu.max": "max 100000"}, "0::/a/b", 2),
        ({"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, "3:cpu:/x", 3),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, "3:cpu:/", None),
    ],
)
def test_a_containers_quota(tmp_path, files, membership, quota):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cpu_quota(tmp_path, tmp_path / "membership") == quota


def test_outside_a_repository_the_commit_is_null(tmp_path):
    assert describe_commit(tmp_path) == {"id": None, "time": None, "dirty": None}

"""NVML is faked here to test the arithmetic around it."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pynvml
import pytest
import torch

from trainsweep.sensors import recorder
from trainsweep.sensors.gpu import Gpu
from trainsweep.sensors.machine import cpu_quota, describe_commit
from trainsweep.sensors.processes import ProcessTree

BURN = "import time\nwhile time.process_time() < 0.3: pass\nprint(flush=True); input()"


def refuse(code):
    def call(*_):
        raise pynvml.NVMLError(code)

    return call


@pytest.fixture
def card(monkeypatch):
    state = SimpleNamespace(now=0.0, utilization=0, joules=0.0, mask=0x1, processes=0)
    fakes = {
        "nvmlInit": lambda: None,
        "nvmlDeviceGetHandleByUUID": lambda uuid: (
            uuid if uuid in ("GPU-a", "MIG-b") else refuse(pynvml.NVML_ERROR_NOT_FOUND)()
        ),
        "nvmlDeviceGetUtilizationRates": lambda h: SimpleNamespace(gpu=state.utilization),
        "nvmlDeviceGetMemoryInfo": lambda h: SimpleNamespace(used=5),
        "nvmlDeviceGetPowerUsage": lambda h: 70_000,
        "nvmlDeviceGetTotalEnergyConsumption": lambda h: state.joules * 1000,
        "nvmlDeviceGetTemperatureV": refuse(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND),
        "nvmlDeviceGetTemperature": lambda h, sensor: 61,
        "nvmlDeviceGetCurrentClocksEventReasons": lambda h: state.mask,
        "nvmlDeviceGetComputeRunningProcesses": lambda h: (
            [SimpleNamespace(pid=1, usedGpuMemory=None)] * state.processes
        ),
        "nvmlGpmQueryDeviceSupport": lambda h: SimpleNamespace(isSupportedDevice=0),
    }
    for name, fake in fakes.items():
        monkeypatch.setattr(pynvml, name, fake, raising=False)
    clock = SimpleNamespace(monotonic=lambda: state.now, process_time=lambda: 0.0)
    monkeypatch.setattr(recorder, "time", clock)
    return state


def record(card, segments, weights, uuid="a"):
    """Each segment is a second long, with its utilisation and watts."""
    watching = recorder.Recorder([Gpu(uuid)])
    card.processes += 1
    tree = SimpleNamespace(cpu_seconds=lambda: 2 * card.now)
    watching.mark(0)
    for number, (utilization, watts) in enumerate(segments, start=1):
        for tick in range(5):
            card.now = number - 1 + 0.1 + 0.2 * tick
            watching.poll(tree)  # NVML lags: this still shows the period before
            card.utilization = utilization
        card.now, card.joules = number, card.joules + watts
        watching.mark(number)
    return watching.readings(weights, samples=1000)


def test_readings_weigh_the_steady_window_as_the_whole_epoch_would(card):
    readings = record(card, [(0, 100), (90, 400), (0, 100)], weights=[1, 8, 1])
    assert readings["gpu_utilization"] == pytest.approx(90 * 40 / 49)
    assert readings["gpu_power_watts"] == pytest.approx(340)
    assert readings["energy_joules_per_sample"] == pytest.approx(3.4)
    assert readings["gpu_temperature_celsius"] == 61
    assert (readings["throttling"], readings["other_gpu_processes"]) == ([], 0)
    assert set(readings["timeline"]["cpu_cores"]) == {2.0}


def test_throttling_and_other_users_are_named(card):
    card.mask, card.processes = 0x1 | 0x4, 2
    readings = record(card, [(50, 100)], [1])
    assert (readings["throttling"], readings["other_gpu_processes"]) == (["power cap"], 2)


def test_a_reading_that_the_card_lacks_is_null_with_a_reason(card, monkeypatch):
    for name in ("nvmlDeviceGetUtilizationRates", "nvmlDeviceGetTotalEnergyConsumption"):
        monkeypatch.setattr(pynvml, name, refuse(pynvml.NVML_ERROR_NOT_SUPPORTED))
    readings = record(card, [(50, 100)], [1], uuid="b")
    assert readings["gpu_utilization"] is readings["energy_joules_per_sample"] is None
    assert readings["sm_activity"] is None
    assert readings["gpu_power_watts"] == 70
    assert set(readings["missing_sensors"]) == {"utilization", "energy", "sm_activity"}


def test_nvml_that_fails_midway_keeps_what_it_read(card, monkeypatch):
    def energy(handle):
        return refuse(pynvml.NVML_ERROR_GPU_IS_LOST)() if card.now > 1 else card.joules * 1000

    monkeypatch.setattr(pynvml, "nvmlDeviceGetTotalEnergyConsumption", energy)
    readings = record(card, [(50, 100), (50, 100)], [1, 1])
    assert (readings["gpu_utilization"], readings["energy_joules_per_sample"]) == (50, None)
    assert "energy" in readings["missing_sensors"]


def test_a_card_is_read_by_its_uuid_whatever_its_index(card, monkeypatch):
    busy = {"GPU-a": 10, "MIG-b": 90}
    monkeypatch.setattr(
        pynvml, "nvmlDeviceGetUtilizationRates", lambda h: SimpleNamespace(gpu=busy[h])
    )
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,0")
    assert [Gpu(uuid).sample().utilization for uuid in "bac"] == [90, 10, None]


def test_without_nvml_every_gpu_reading_is_null(card, monkeypatch):
    monkeypatch.setattr(pynvml, "nvmlInit", refuse(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND))
    readings = record(card, [(50, 100)], [1])
    names = ("gpu_utilization", "gpu_memory_bytes", "gpu_power_watts", "throttling")
    assert [readings[name] for name in names] == [None] * 4
    assert "nvml" in readings["missing_sensors"]


def test_sm_activity_compares_each_sample_with_the_one_before(card, monkeypatch):
    taken = {}

    samples = iter(pynvml.cast(address, pynvml.c_nvmlGpmSample_t) for address in (8, 16))

    def address(sample):
        return pynvml.cast(sample, pynvml.c_void_p).value

    def metrics(query):
        query.metrics[0].value = 10 * taken[address(query.sample1)] + taken[address(query.sample2)]

    monkeypatch.setattr(
        pynvml, "nvmlGpmQueryDeviceSupport", lambda h: SimpleNamespace(isSupportedDevice=1)
    )
    monkeypatch.setattr(pynvml, "nvmlGpmSampleAlloc", lambda: next(samples))
    monkeypatch.setattr(
        pynvml, "nvmlGpmSampleGet", lambda h, s: taken.update({address(s): card.now})
    )
    monkeypatch.setattr(pynvml, "nvmlGpmMetricsGet", metrics)
    gpu, found = Gpu("a"), []
    for card.now in (1, 2, 3):
        found.append(gpu.sm_activity())
    assert found == [None, 12, 23]


@pytest.mark.cuda
def test_nvml_finds_torchs_card():
    gpu = Gpu(str(torch.cuda.get_device_properties(0).uuid))
    assert "nvml" not in gpu.missing
    assert gpu.sample().memory_bytes or "memory" in gpu.missing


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

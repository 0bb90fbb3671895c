"""Reading a GPU through NVML. Where a GPU cannot be made to fail, one query is replaced."""

import contextlib
import sys
from types import SimpleNamespace

import pynvml
import pytest
import torch

from tests.support.commands import on_own_gpus, spawn
from trainsweep.sensors.gpu import Gpu, read_driver

pytestmark = pytest.mark.cuda

# Works on CUDA's first GPU, then rests.
PROBE = """
import torch
from trainsweep.sensors.gpu import Gpu
used, idle = (Gpu(str(torch.cuda.get_device_properties(i).uuid)) for i in range(2))
x = torch.ones(256, 256, device=0)
print(used.sample().memory_bytes > 0, idle.sample().memory_bytes, used.sm_activity())
x @ x
print(used.sm_activity() > 0, used.sm_activity())
"""


def refuse(monkeypatch, query, code):
    def refusal(*_):
        raise pynvml.NVMLError(code)

    monkeypatch.setattr(pynvml, query, refusal, raising=False)


@pytest.fixture
def uuid():
    torch.ones(1, device="cuda")
    return str(torch.cuda.get_device_properties(0).uuid)


@pytest.fixture
def gpu(uuid):
    with contextlib.closing(Gpu(uuid)) as gpu:
        yield gpu


def test_nvml_finds_torchs_gpu(gpu, uuid):
    assert "nvml" not in gpu.missing
    assert gpu.sample().memory_bytes or "memory" in gpu.missing
    assert gpu.capability() == torch.cuda.get_device_capability(0)
    assert uuid in [info.uuid for info in read_driver().gpus]


@pytest.mark.simulated
def test_a_gpu_is_read_by_its_uuid_and_activity_counts_from_the_last_reading(tmp_path):
    command = on_own_gpus(sys.executable, gpus=2)
    done = spawn("-c", PROBE, cwd=tmp_path, command=command, CUDA_VISIBLE_DEVICES="1,0")
    assert done.stdout == "True 0 None\nTrue 0.0\n", done.stderr


def test_a_slice_of_a_gpu_is_found_under_its_mig_name(uuid, monkeypatch):
    find = pynvml.nvmlDeviceGetHandleByUUID
    monkeypatch.setattr(
        pynvml,
        "nvmlDeviceGetHandleByUUID",
        lambda name: find(f"GPU-{uuid}" if name == "MIG-slice" else name),
    )
    gpu = Gpu("slice")
    assert (gpu.capability(), gpu.missing) == (torch.cuda.get_device_capability(0), {})


def test_a_reading_that_the_gpu_lacks_is_null_with_a_reason(gpu, monkeypatch):
    for query in (
        "nvmlDeviceGetUtilizationRates",
        "nvmlDeviceGetTotalEnergyConsumption",
        "nvmlGpmQueryDeviceSupport",
    ):
        refuse(monkeypatch, query, pynvml.NVML_ERROR_NOT_SUPPORTED)
    assert gpu.sample().utilization is gpu.energy_joules() is gpu.sm_activity() is None
    assert {gpu.missing[n] for n in ("utilization", "energy", "sm_activity")} == {"Not Supported"}
    assert gpu.capability()


def test_a_gpu_before_hopper_has_no_sm_activity(gpu, monkeypatch):
    unsupported = SimpleNamespace(isSupportedDevice=0)
    monkeypatch.setattr(pynvml, "nvmlGpmQueryDeviceSupport", lambda handle: unsupported)
    assert (gpu.sm_activity(), gpu.missing) == (None, {"sm_activity": "Not Supported"})


def test_an_older_driver_is_asked_by_the_older_name(gpu, monkeypatch):
    refuse(monkeypatch, "nvmlDeviceGetTemperatureV", pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetTemperature", lambda *_: 61, raising=False)
    assert gpu.sample().temperature_celsius == 61
    monkeypatch.delattr(pynvml, "nvmlDeviceGetTemperature")
    assert (gpu.sample().temperature_celsius, "temperature" in gpu.missing) == (None, True)


def test_throttling_is_named_and_idling_is_not(gpu, monkeypatch):
    idle, power_cap = 0x1, 0x4
    monkeypatch.setattr(
        pynvml, "nvmlDeviceGetCurrentClocksEventReasons", lambda _: idle | power_cap, raising=False
    )
    assert gpu.sample().throttling == ("power cap",)

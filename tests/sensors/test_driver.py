"""Drivers that no machine here has, on stand-ins for NVML's functions."""

from types import SimpleNamespace

import pynvml
import pytest

from trainsweep.sensors.checkup import gpu_findings
from trainsweep.sensors.gpu import read_driver
from trainsweep.sensors.poller import Poller

# By place on the first GPU: the UUID, the GPU instance and the compute instance.
INSTANCES = {0: ("MIG-aa", 1, 0), 1: ("MIG-ab", 1, 1), 3: ("MIG-bb", 2, 0)}
IDS = {uuid: ids for uuid, *ids in INSTANCES.values()}
MEMORY = {"GPU-p0": 9000, "GPU-p1": 50, "MIG-aa": 1, "MIG-ab": 1, "MIG-bb": 700}


def refuse(code):
    raise pynvml.NVMLError(code)


@pytest.fixture
def nvml(monkeypatch):
    """Two GPUs, of which the first is divided. A handle is its UUID."""

    def answer(**functions):
        for name, function in functions.items():
            monkeypatch.setattr(pynvml, f"nvml{name}", function)

    for name in dir(pynvml):
        if name.startswith("nvmlDevice"):
            monkeypatch.setattr(pynvml, name, lambda *_: refuse(pynvml.NVML_ERROR_NOT_SUPPORTED))
    absent = pynvml.NVML_ERROR_NOT_FOUND
    answer(
        Init=lambda: None,
        SystemGetDriverVersion=lambda: "580.1",
        SystemGetCudaDriverVersion=lambda: 13000,
        DeviceGetCount=lambda: 2,
        DeviceGetHandleByIndex=lambda index: f"GPU-p{index}",
        DeviceGetHandleByUUID=lambda uuid: uuid if uuid in MEMORY else refuse(absent),
        DeviceGetUUID=str,
        DeviceGetName=lambda handle: "A100 MIG 1g.5gb" if handle in IDS else "A100",
        DeviceGetCudaComputeCapability=lambda h: refuse(absent) if h in IDS else (8, 0),
        DeviceGetMemoryInfo=lambda handle: SimpleNamespace(used=MEMORY[handle]),
        DeviceGetMigMode=lambda handle: [int(handle == "GPU-p0"), 1],
        DeviceGetMaxMigDeviceCount=lambda _: 7,
        DeviceGetMigDeviceHandleByIndex=lambda _, n: (INSTANCES.get(n) or refuse(absent))[0],
        DeviceGetGpuInstanceId=lambda handle: IDS[handle][0],
        DeviceGetComputeInstanceId=lambda handle: IDS[handle][1],
    )
    return answer


@pytest.mark.parametrize(
    ("visible", "on_580", "on_535"),
    [
        ("MIG-bb", "bb", "bb"),
        ("MIG-b", "bb", "bb"),
        ("MIG-GPU-p0/1/1", "ab", "ab"),
        ("MIG-zz", "", ""),
        (None, "aa bb p1", "aa"),
        ("0", "aa bb", "aa"),
        ("GPU-p0", "aa bb", "aa"),
        ("1", "p1", "p1"),
        ("", "", ""),
    ],
)
def test_under_mig_the_visible_gpus_are_instances(nvml, visible, on_580, on_535):
    assert [gpu.uuid for gpu in read_driver().visible_gpus(visible)] == on_580.split()
    nvml(SystemGetDriverVersion=lambda: "535.1")
    assert [gpu.uuid for gpu in read_driver().visible_gpus(visible)] == on_535.split()


@pytest.mark.parametrize("listed", [True, False])
def test_an_instance_gives_its_own_memory_and_no_utilisation(nvml, listed):
    if not listed:
        nvml(DeviceGetMigDeviceHandleByIndex=lambda *_: refuse(pynvml.NVML_ERROR_NO_PERMISSION))
    (gpu,) = read_driver().visible_gpus("MIG-bb")
    (sample,) = Poller([gpu.uuid]).poll().gpus
    assert (sample.memory_bytes, sample.utilization) == (700, None)
    assert gpu.capability == ((8, 0) if listed else None)


def test_a_gpu_whose_name_is_not_text_is_still_read(nvml):
    nvml(DeviceGetName=lambda _: b"\xf8\x95".decode())
    (gpu,) = read_driver().visible_gpus("GPU-p1")
    assert "cannot be read" in gpu.name
    assert Poller([gpu.uuid]).poll().gpus[0].memory_bytes == 50


@pytest.mark.parametrize(
    ("code", "cause", "remedy"),
    [
        (pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH, "mismatch", "Reboot"),
        (pynvml.NVML_ERROR_NO_PERMISSION, "Insufficient Permissions", "nvidia-smi"),
        (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, "no NVIDIA driver", "install its driver"),
        (pynvml.NVML_ERROR_DRIVER_NOT_LOADED, "no NVIDIA driver", "install its driver"),
    ],
)
def test_a_driver_that_fails_is_told_from_none(nvml, code, cause, remedy):
    nvml(Init=lambda: refuse(code))
    torch = {"cuda": "13.0", "architectures": [], "gpus": [], "complaint": None}
    found = {finding.topic: finding for finding in gpu_findings(torch, read_driver(), None)}
    assert (cause in found["CUDA"].text, remedy in found["CUDA"].remedy) == (True, True)
    assert (found["NVML"].remedy is None) == (cause == "no NVIDIA driver")

import pytest

from tests.support.commands import ENVIRONMENT, spawn
from trainsweep.sensors.checkup import gpu_findings, host_findings
from trainsweep.sensors.gpu import Driver, GpuInfo

TORCH = {
    "torch": "2.11",
    "cuda": "13.0",
    "architectures": ["sm_75", "sm_80", "sm_90a"],
    "gpus": [],
    "complaint": None,
}
H100, V100 = GpuInfo("a", "H100", (9, 0), 0, ()), GpuInfo("b", "V100", (7, 0), 2, ("power cap",))


def problems(torch, driver, visible=None):
    return {f.topic: f.text for f in gpu_findings(TORCH | torch, driver, visible) if f.remedy}


@pytest.mark.parametrize(
    ("torch", "driver", "visible", "cause"),
    [
        ({"cuda": None}, Driver("580", 13, (H100,)), None, "built without"),
        ({}, Driver(error="not found"), None, "no NVIDIA driver"),
        ({}, Driver("535", 12, (H100,)), None, "535 is too old"),
        ({}, Driver("580", 13, (H100,)), "", "hides every GPU"),
        ({}, Driver("580", 13, (H100,)), "3", "hides every GPU"),
        (
            {"gpus": [{"name": "V100", "capability": [7, 0]}]},
            Driver("580", 13, (V100,)),
            None,
            "sm_70",
        ),
        ({"complaint": "Error 802"}, Driver("580", 13, (H100,)), None, "Error 802"),
    ],
)
def test_why_cuda_is_not_available(torch, driver, visible, cause):
    assert cause in problems(torch, driver, visible)["CUDA"]


def test_a_sound_machine_has_no_finding_and_a_shared_old_one_has_several():
    assert not problems(
        {"gpus": [{"name": "A10", "capability": [8, 6]}]}, Driver("580", 13, (H100,))
    )
    found = problems({"gpus": [{"name": "V100", "capability": [7, 0]}]}, Driver("580", 13, (V100,)))
    assert set(found) == {"CUDA", "bf16", "Other users", "Throttling"}


def test_unlike_gpus_are_never_told_apart_by_index():
    both = Driver("580", 13, (H100, V100))
    assert (both.visible_gpus("GPU-b"), both.visible_gpus("1")) == ([V100], [H100, V100])


def test_a_quota_and_small_shared_memory():
    cores, shared = host_findings({"usable_cores": 2, "cores": 64, "cpu_quota": 1.5}, 64 * 2**20)
    assert "2 of 64" in cores.text
    assert "quota of 1.5" in cores.text
    assert "--shm-size" in shared.remedy


def test_doctor_answers_when_torch_does_not_import(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('libcudnn.so.9 is missing')")
    done = spawn("doctor", cwd=tmp_path, PYTHONPATH=f"{tmp_path}:{ENVIRONMENT['PYTHONPATH']}")
    assert done.stdout.split()[:3] == ["Topic", "State", "Finding"]
    assert done.returncode == 0
    assert "libcudnn.so.9 is missing" in done.stdout
    assert "Cores" in done.stdout

"""`doctor` and `watch` on a GPU."""

import json
import sys

import pytest
import torch

from tests.support.commands import COMMAND, GPU_WORKLOAD, on_own_gpus, spawn, words

pytestmark = pytest.mark.cuda

STARVED = """
import sys, time, torch
class Slow(torch.utils.data.Dataset):
    def __len__(self): return 100
    def __getitem__(self, index):
        time.sleep(0.02)
        return torch.ones(8)
model = torch.nn.Linear(8, 8).to(sys.argv[1])
model(torch.ones(4, 8, device=sys.argv[1])).sum().backward()
for batch in torch.utils.data.DataLoader(Slow(), batch_size=4):
    model(batch.to(sys.argv[1])).sum().backward()
time.sleep(0.05)  # torch may abort if Python exits while its backward thread tidies up
"""
# Holds a context on the first GPU, "idle" or "busy", while its other arguments run.
NEIGHBOUR = """
import subprocess, sys, time, torch
torch.set_num_threads(1)
held = torch.ones(400, 400, device="cuda")
def work(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        held @ held if sys.argv[1] == "busy" else time.sleep(seconds)
work(0.6)
child = subprocess.Popen(sys.argv[2:])
while child.poll() is None:
    work(0.1)
sys.exit(child.returncode)
"""
HAS_A_HELPER = """
import subprocess, sys, time, torch
code = "import torch; held = torch.ones(1, device='cuda'); print(flush=True); input()"
helper = subprocess.Popen([sys.executable, "-c", code], stdin=-1, stdout=-1)
helper.stdout.readline()
model = torch.nn.Linear(8, 8).cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.0)
while True:
    model(torch.ones(4, 8, device="cuda")).sum().backward()
    optimizer.step()
    time.sleep(0.005)
"""


def readings_in(file):
    (case,) = json.loads(file.read_text())["benchmarks"]
    return case["extra_info"]


def watch(folder, device, command=COMMAND):
    (folder / "starved.py").write_text(STARVED)
    arguments = "--out=w.json", "--interval=0.5", "--", sys.executable, "starved.py", device
    done = spawn("watch", *arguments, cwd=folder, command=command)
    assert done.returncode == 0, done.stderr
    return words(done.stderr), json.loads((folder / "w.json").read_text())


def test_doctor_finds_the_gpu(tmp_path):
    done = spawn("doctor", cwd=tmp_path)
    assert done.returncode == 0
    assert f"CUDA ok Available: {torch.cuda.get_device_name(0)}" in words(done.stdout)
    assert "bf16 ok Supported." in words(done.stdout)
    assert "NVML ok Available." in words(done.stdout)


def test_doctor_names_the_variable_that_hides_the_gpu(tmp_path):
    done = spawn("doctor", cwd=tmp_path, CUDA_VISIBLE_DEVICES="")
    assert 'CUDA_VISIBLE_DEVICES="" hides every GPU' in words(done.stdout)


@pytest.mark.simulated
def test_doctor_tells_a_gpu_in_use_from_a_free_one(tmp_path):
    command = on_own_gpus(sys.executable, "-c", NEIGHBOUR, "busy", *COMMAND, gpus=2)
    found = words(spawn("doctor", cwd=tmp_path, command=command).stdout)
    assert found.count("1 other process(es) use") == found.count("None seen on") == 1


@pytest.mark.simulated
@pytest.mark.parametrize("kind", ["idle", "busy"])
def test_another_process_is_named_and_disturbs_only_if_it_works(tmp_path, kind):
    (tmp_path / "s.toml").write_text(f'workload = "{GPU_WORKLOAD}"\nmin_time = 0.05')
    command = on_own_gpus(sys.executable, "-c", NEIGHBOUR, kind, *COMMAND)
    done = spawn("run", "s.toml", "--repeats=1", "--out=r.json", cwd=tmp_path, command=command)
    readings = readings_in(tmp_path / "r.json")
    (name,) = readings["other_gpu_process_names"]
    assert (readings["other_gpu_processes"], name.startswith("python")) == (1, True)
    assert (f"another process used its GPU: {name}" in words(done.stdout)) == (kind == "busy")
    assert ("Other users" in done.stderr) == (kind == "busy")


@pytest.mark.simulated
def test_a_scripts_second_process_is_its_own(tmp_path):
    (tmp_path / "train.py").write_text(HAS_A_HELPER)
    (tmp_path / "s.toml").write_text("min_time = 0.05\nrepeats = 1")
    arguments = "run", "s.toml", "--out=r.json", "--", sys.executable, "train.py"
    done = spawn(*arguments, cwd=tmp_path, command=on_own_gpus(*COMMAND))
    assert done.returncode == 0, done.stderr
    assert readings_in(tmp_path / "r.json")["other_gpu_processes"] == 0


def test_watch_sees_the_loader_of_a_program_on_the_gpu(tmp_path):
    printed, found = watch(tmp_path, "cuda")
    assert [loader["batches"] for loader in found["loaders"]] == [25]
    assert "DataLoader at starved.py" in printed


@pytest.mark.simulated
def test_watch_reads_only_the_gpu_in_use(tmp_path):
    printed, found = watch(tmp_path, "cuda:1", on_own_gpus(*COMMAND, gpus=2))
    limit = None if found["disturbance"] else "input"
    assert (found["gpus"], found["bottleneck"]) == ([torch.cuda.get_device_name(0)], limit)
    assert found["gpu_memory_bytes"] > 256 * 2**20  # the context
    assert "40°C" in printed
    assert "1 on it" in printed
    assert "It waits for something." in printed


@pytest.mark.simulated
def test_watch_says_when_the_gpu_is_left_unused(tmp_path):
    printed, found = watch(tmp_path, "cpu", on_own_gpus(*COMMAND))
    assert (found["used_gpu"], found["gpu_utilization"]) == (False, None)
    assert "This machine has a GPU, and the command did not use it." in printed

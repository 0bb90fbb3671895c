"""`doctor` and `watch` on a card."""

import json
import sys

import pytest
import torch

import trainsweep
from tests.support.commands import CARD_WORKLOAD, COMMAND, on_own_cards, spawn, words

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
"""
# Holds a context on the first card while its arguments run.
NEIGHBOUR = """
import subprocess, sys, torch
held = torch.ones(1, device="cuda")
sys.exit(subprocess.call(sys.argv[1:]))
"""


def watch(folder, device, command=COMMAND):
    (folder / "starved.py").write_text(STARVED)
    arguments = "--out=w.json", "--interval=0.5", "--", sys.executable, "starved.py", device
    done = spawn("watch", *arguments, cwd=folder, command=command)
    assert done.returncode == 0, done.stderr
    return words(done.stderr), json.loads((folder / "w.json").read_text())


def test_doctor_finds_the_card(tmp_path):
    done = spawn("doctor", cwd=tmp_path)
    assert done.returncode == 0
    assert f"CUDA ok Available: {torch.cuda.get_device_name(0)}" in words(done.stdout)
    assert "bf16 ok Supported." in words(done.stdout)
    assert "NVML ok Available." in words(done.stdout)


def test_doctor_names_the_variable_that_hides_the_card(tmp_path):
    done = spawn("doctor", cwd=tmp_path, CUDA_VISIBLE_DEVICES="")
    assert 'CUDA_VISIBLE_DEVICES="" hides every card' in words(done.stdout)


@pytest.mark.simulated
def test_doctor_tells_a_card_in_use_from_a_free_one(tmp_path):
    command = on_own_cards(sys.executable, "-c", NEIGHBOUR, *COMMAND, cards=2)
    found = words(spawn("doctor", cwd=tmp_path, command=command).stdout)
    assert found.count("1 other process(es) use") == found.count("None seen on") == 1


@pytest.mark.simulated
def test_a_run_beside_another_process_says_so(tmp_path):
    (tmp_path / "s.toml").write_text(f'workload = "{CARD_WORKLOAD}"\nmin_time = 0.05')
    command = on_own_cards(sys.executable, "-c", NEIGHBOUR, *COMMAND)
    done = spawn("run", "s.toml", "--repeats=1", "--out=r.json", cwd=tmp_path, command=command)
    assert trainsweep.load(tmp_path / "r.json").other_gpu_processes.tolist() == [1]
    assert "another process used its GPU" in words(done.stdout)


def test_watch_sees_the_loader_of_a_program_on_the_card(tmp_path):
    printed, found = watch(tmp_path, "cuda")
    assert [loader["batches"] for loader in found["loaders"]] == [25]
    assert "DataLoader at starved.py" in printed


@pytest.mark.simulated
def test_watch_reads_only_the_card_in_use(tmp_path):
    printed, found = watch(tmp_path, "cuda:1", on_own_cards(*COMMAND, cards=2))
    limit = None if found["disturbance"] else "input"
    assert (found["gpus"], found["bottleneck"]) == ([torch.cuda.get_device_name(0)], limit)
    assert found["gpu_memory_bytes"] > 256 * 2**20  # the context
    assert "40°C" in printed
    assert "1 on it" in printed
    assert "It waits for something." in printed


@pytest.mark.simulated
def test_watch_says_when_the_card_is_left_unused(tmp_path):
    printed, found = watch(tmp_path, "cpu", on_own_cards(*COMMAND))
    assert (found["used_gpu"], found["gpu_utilization"]) == (False, None)
    assert "This machine has a GPU, and the command did not use it." in printed

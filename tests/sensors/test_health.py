"""Each fault of a GPU is planted in the simulated one or its NVML, and must be named."""

import json
import time

import pynvml
import pytest
import torch

from tests.support.commands import COMMAND, on_own_gpus, spawn, words
from trainsweep.analysis.health import health
from trainsweep.analysis.published import published_for
from trainsweep.result.limits import checked_limits
from trainsweep.trial import matmul
from trainsweep.trial.under_load import gpus_under_load

HEALTHY = {
    "CurrPcieLinkWidth": 16,
    "MaxPcieLinkWidth": 16,
    "CurrPcieLinkGeneration": 5,
    "MaxPcieLinkGeneration": 5,
    "EnforcedPowerLimit": 700_000,
    "PowerManagementDefaultLimit": 700_000,
    "PowerUsage": 690_000,
    "CurrentClocksEventReasons": 0x4,  # its power cap, as at any full load
}


def slow(monkeypatch, times):
    """`times` gives how often a product is computed on a GPU, after some seconds."""
    multiply, began = torch.mm, time.monotonic()

    def mm(left, right, out):
        for _ in range(times(out.device.index, time.monotonic() - began)):
            multiply(left, right, out=out)

    monkeypatch.setattr(torch, "mm", mm)
    return began


def slow_neighbour(monkeypatch):
    slow(monkeypatch, lambda gpu, _: 1 + 2 * gpu)


def warming(monkeypatch):
    rounds = iter(range(10**6))
    monkeypatch.setattr(pynvml, "nvmlDeviceGetTemperatureV", lambda *_: 40 + next(rounds))
    slow(monkeypatch, lambda _, seconds: 1 + 3 * (seconds > 1.3))


def far_too_fast_for_its_host(monkeypatch):
    own = matmul.Product.flops.fget
    monkeypatch.setattr(matmul.Product, "flops", property(lambda product: 10**6 * own(product)))


@pytest.mark.cuda
@pytest.mark.simulated
@pytest.mark.parametrize(
    ("fault", "named"),
    [
        ({}, None),
        ({"CurrentClocksEventReasons": 0x44}, "throttled: hardware thermal slowdown"),
        ({"EnforcedPowerLimit": 350_000}, "power-capped at 350 W, of 700 W"),
        ({"PowerUsage": 200_000}, "power-capped, though it draws 200 W"),
        ({"CurrPcieLinkWidth": 4}, "too narrow: 4 of 16 lanes"),
        ({"CurrPcieLinkGeneration": 1}, "generation 1, of 5"),
        (slow_neighbour, "GPU 1: It is slower than its neighbours"),
        (warming, "slows as it warms"),
        (far_too_fast_for_its_host, "starved by its host"),
    ],
)
def test_a_planted_fault_is_named_and_no_other(fault, named, monkeypatch):
    monkeypatch.setattr(matmul, "_LARGEST", 256)
    for name, value in (HEALTHY | (fault if isinstance(fault, dict) else {})).items():
        monkeypatch.setattr(pynvml, f"nvmlDeviceGet{name}", lambda _, own=value: own)
    gpus = [torch.device("cuda", n) for n in range(1 + (fault is slow_neighbour or not fault))]
    for gpu in gpus:  # so that starting it takes none of the time
        matmul.Product.of(gpu, "bf16", 8, 8, 8).start()()
    if callable(fault):
        fault(monkeypatch)
    loaded = gpus_under_load(gpus, 2.5 if fault in ({}, warming, slow_neighbour) else 0.5)
    limits = checked_limits(
        {
            "gpus": loaded,
            "all_reduce_bytes_per_second": 1e9,
            "cores": 2,
            "core_images_per_second": 300,
        }
    )
    warned = [own.text for own in health(limits) if own.remedy]
    assert [named in text for text in warned] == [True] * bool(named), warned


@pytest.mark.parametrize(("rate", "is_named"), [(620e12, False), (400e12, True)])
def test_a_known_gpu_is_held_against_its_published_rate(rate, is_named):
    gpu = {"name": "NVIDIA H100 80GB HBM3", "precision": "bf16", "flops_per_second": [rate] * 10}
    (found,) = (own for own in health(checked_limits({"gpus": [gpu]})) if own.topic == "Published")
    assert (bool(found.remedy), "of the 784 at github.com/" in found.text) == (is_named, True)


@pytest.mark.parametrize(
    "name", ["NVIDIA B300", "NVIDIA GeForce RTX 4090 Laptop GPU", "NVIDIA H200 MIG 1g.18gb"]
)
def test_another_gpu_gets_no_reference(name):
    assert published_for(name) is None


@pytest.mark.cuda
@pytest.mark.simulated
def test_doctor_measures_two_gpus_and_strict_fails_when_they_are_hidden(tmp_path):
    command = on_own_gpus(*COMMAND, gpus=2)
    found = json.loads(spawn("doctor", "--format=json", cwd=tmp_path, command=command).stdout)
    assert (len(found["limits"]["gpus"]), set(found["faults"]) - {"Load"}) == (2, set())
    assert all(found["limits"].values())
    done = spawn("doctor", "--strict", cwd=tmp_path, command=command, CUDA_VISIBLE_DEVICES="")
    assert (done.returncode, "underperforms: see CUDA" in words(done.stdout)) == (1, True)

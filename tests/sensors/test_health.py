"""Each fault of a GPU is planted in the simulated one or its NVML, and must be named."""

import itertools
import json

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


def with_clock(monkeypatch, milliseconds):
    """Each timing takes what `milliseconds` gives for its GPU, and for how many came before."""
    record, turns = torch.cuda.Event.record, itertools.count()

    def recorded(event):
        event.gpu = torch.cuda.current_device()
        record(event)

    monkeypatch.setattr(torch.cuda.Event, "record", recorded)
    monkeypatch.setattr(
        torch.cuda.Event, "elapsed_time", lambda own, _: milliseconds(own.gpu, next(turns))
    )


def slow_neighbour(monkeypatch):
    with_clock(monkeypatch, lambda gpu, _: 100 + 20 * gpu)


def warming(monkeypatch):
    degrees = itertools.count(40)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetTemperatureV", lambda *_: next(degrees))
    with_clock(monkeypatch, lambda _, turn: 100 * 1.05**turn)


def far_too_fast_for_its_host(monkeypatch):
    monkeypatch.setattr(matmul.Product, "flops", 10**14)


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
    with_clock(monkeypatch, lambda gpu, _: 100 + 4 * gpu)
    for name, value in (HEALTHY | (fault if isinstance(fault, dict) else {})).items():
        monkeypatch.setattr(pynvml, f"nvmlDeviceGet{name}", lambda _, own=value: own)
    gpus = [torch.device("cuda", n) for n in range(1 + (fault is slow_neighbour or not fault))]
    if callable(fault):
        fault(monkeypatch)
    loaded = gpus_under_load(gpus, 1.5 if fault is warming else 0.3)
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

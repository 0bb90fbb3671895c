"""Advice never names a case that would be skipped."""

import pytest

from tests.support.results import around, case, result
from trainsweep.analysis.diagnosis import advice, remedy
from trainsweep.analysis.ranking import rank
from trainsweep.report.watch import verdict


@pytest.mark.parametrize(
    ("bottleneck", "settings", "gpus", "capability", "named", "unnamed"),
    [
        ("host", {}, 1, "9.0", "cuda_graph", "ddp"),
        ("host", {"parallel": "ddp"}, 2, "9.0", "pin_memory", "cuda_graph"),
        ("host", {"parallel": "ddp", "pin_memory": True}, 2, "9.0", "fused", "cuda_graph"),
        ("host", {"parallel": "dp"}, 2, "9.0", "ddp", "cuda_graph"),
        ("host", {"parallel": "dp"}, 1, "9.0", "parallel=none", "ddp"),
        ("device", {}, 1, "8.0", "bf16", "fp16"),
        ("device", {}, 1, "7.5", "fp16", "bf16"),
        ("device", {"amp": "fp16"}, 1, "6.1", "batch_size", "compile"),
        ("device", {"amp": "bf16", "parallel": "dp"}, 2, "9.0", "batch_size", "compile"),
    ],
)
def test_a_remedy_fits_the_machine(bottleneck, settings, gpus, capability, named, unnamed):
    machine = {"gpu": "A", "gpus": ["A"] * gpus, "compute_capability": capability}
    words = remedy(bottleneck, {"batch_size": 64} | settings, machine)
    assert (named in words, unnamed in words) == (True, False)


def test_a_setting_that_the_run_skipped_is_not_advised():
    idle = case(around(100), gpu_utilization=20, data_wait_share=0.0)
    runs = result(idle), result(idle, case("skipped", {"cuda_graph": True}))
    texts = [advice(run.cases[0], rank(run)[0], run.machine) for run in runs]
    assert ["cuda_graph" in text for text in texts] == [True, False]


def test_watch_advises_for_the_gpus_that_were_used():
    summary = {"training_seconds": 9, "used_gpu": True, "gpus": ["A", "A"], "loaders": []}
    summary |= {"data_wait_share": 0, "cpu_cores": 1}
    assert "cuda_graph" not in verdict(summary | {"gpu_utilization": 20}, 8, 9)["advice"]
    assert "amp=fp16" in verdict(summary | {"gpu_utilization": 99}, 8, 7)["advice"]

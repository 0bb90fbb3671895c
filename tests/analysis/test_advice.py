"""Advice never names a case that would be skipped."""

import pytest

from tests.support.results import around, case, result
from trainsweep.analysis.diagnosis import advice, remedy
from trainsweep.analysis.ranking import rank
from trainsweep.plan.commands import outside_skip_reason
from trainsweep.plan.next_steps import KnownTraining, moves
from trainsweep.plan.settings import DEFAULTS, from_flat
from trainsweep.plan.support import Hardware, skip_reason
from trainsweep.report.watch import verdict

TUNED = {"channels_last": True, "cudnn_benchmark": True}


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
        ("device", {"amp": "fp16", **TUNED}, 1, "6.1", "batch_size", "compile"),
        ("device", {"amp": "bf16", "parallel": "dp", **TUNED}, 1, "9.0", "batch_size", "compile"),
    ],
)
def test_a_remedy_fits_the_machine(bottleneck, settings, gpus, capability, named, unnamed):
    machine = {"gpu": "A", "gpus": ["A"] * gpus, "compute_capability": capability}
    words = remedy(
        KnownTraining(
            bottleneck=bottleneck, settings={"batch_size": 64} | settings, machine=machine
        )
    )
    assert (named in words, unnamed in words) == (True, False)


def test_a_setting_that_the_run_skipped_is_not_advised():
    idle = case(around(100), gpu_utilization=20, data_wait_share=0.0)
    runs = result(idle), result(idle, case("skipped", {"cuda_graph": True}))
    texts = [advice(run.cases[0], rank(run)[0], run.machine) for run in runs]
    assert ["cuda_graph" in text for text in texts] == [True, False]


def watched(machine, busy=99, **more):
    summary = {"training_seconds": 9, "used_gpu": "gpu" in machine, "loaders": [], **more}
    summary |= {"data_wait_share": 0, "cpu_cores": 1, "gpu_utilization": busy}
    return verdict(summary, machine)["advice"]


def test_watch_advises_only_what_a_script_can_be_given():
    assert "cuda_graph" in watched({"gpu": "A"}, busy=20)
    assert "cuda_graph" not in watched({"gpu": "A"}, busy=20, applies={"cuda_graph": False})
    assert "amp=fp16" in watched({"gpu": "A", "compute_capability": 7})
    assert "parallel" not in watched({"gpu": "A", "gpus": ["A", "A"], "usable_cores": 8})


def test_bf16_is_advised_only_where_it_is_native_and_not_yet_on():
    assert "bf16" in watched({"cpu_bf16": True})
    assert "bf16" not in watched({"cpu_bf16": False})
    assert "bf16" not in watched({"cpu_bf16": True}, settings={"amp": "bf16"})


def test_what_does_not_apply_to_the_model_is_not_advised():
    assert "channels_last" in watched({})
    assert "channels_last" not in watched({"cpu_bf16": True}, applies={"channels_last": False})


@pytest.mark.parametrize("bottleneck", ["input", "host", "device"])
@pytest.mark.parametrize("is_script", [False, True])
@pytest.mark.parametrize("machine", [{}, {"gpu": "A", "compute_capability": "7.5"}, {"gpu": "A"}])
def test_following_the_ranking_ends_and_each_step_is_new_and_can_run(
    bottleneck, is_script, machine
):
    settings, readings = DEFAULTS | {"batch_size": 64}, {"data_wait_share": 0.5, "cpu_cores": 4}
    known = {"machine": machine, "bottleneck": bottleneck, "is_script": is_script}
    for _ in range(40):
        if not (found := moves(KnownTraining(settings=settings, readings=readings, **known))):
            return
        for changes in (option for move in found for option in move.options):
            assert all(settings[key] != value for key, value in changes.items())
            assert not skip_reason(from_flat(settings | changes), Hardware.of(machine))
            assert not (is_script and outside_skip_reason(changes))
        settings |= found[0].options[0]
    pytest.fail(f"it still advises {found[0]}")

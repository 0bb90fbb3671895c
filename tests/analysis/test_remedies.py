import pytest

from trainsweep.analysis.remedies import remedy_for_line
from trainsweep.plan.next_steps import KnownTraining, moves


@pytest.mark.parametrize(
    ("code", "causes", "remedy"),
    [
        ("trainer.fit(model)", ["scaler"], "fused=True"),
        ("static.copy_(x)", [None], "pin_memory"),
        ("graph.replay()", [], "a cheaper model"),
        ("scheduler.step()", [], "if the training does not depend on it"),
        ("optimizer.zero_grad()", [], "larger batches"),
        ("optimizer.zero_grad(set_to_none=False)", [], "set_to_none=True"),
        ("cross_entropy(model(x), y).backward()", [], "bf16"),
    ],
)
def test_a_lines_remedy_fits_what_it_waits_for(code, causes, remedy):
    line = {"file": "train.py", "line": 1, "code": code, "phase": "other"}
    waits = [line | {"cause": cause} for cause in causes]
    assert remedy in remedy_for_line(
        line, waits, KnownTraining(settings={}, machine={"gpu": "H100"})
    )


@pytest.mark.parametrize("is_native", [False, True])
def test_a_layer_is_advised_bf16_only_where_that_is_native(is_native):
    line = {"code": "self.conv(x)", "phase": "forward", "beneath": {"Conv2d": 1}}
    training = KnownTraining(settings={}, machine={"cpu_bf16": is_native}, is_script=True)
    assert ("bf16" in remedy_for_line(line, [], training)) == is_native


def test_keeping_samples_is_tried_before_workers_which_draw_other_numbers():
    found = {"waste": [{"is_removable": True, "share": 0.9}]}
    training = KnownTraining(
        settings={},
        machine={},
        readings={"data_wait_share": 0.9},
        evidence={"data_on": False, "cache_samples": found},
        is_script=True,
    )
    assert moves(training)[0].options == [{"cache_samples": True}]

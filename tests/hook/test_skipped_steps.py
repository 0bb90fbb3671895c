"""Updates that a GradScaler skips, and losses that do not outlive their step."""

from types import SimpleNamespace

import numpy as np
import pytest

from tests.support.hooked import under_hook
from trainsweep.plan.scratch import SCRATCH_VARIABLE
from trainsweep.runtime.checks.rounding import Trained
from trainsweep.script import checking

LOOPS = """
import numpy, torch, torch._dynamo
torch.set_num_threads(1)

def scaled(fused=False, passes=1, skips=(0, 1, 2, 3, 6), second=False, steps=12):
    model, scaler = torch.nn.Linear(2, 1), torch.amp.GradScaler("cpu")
    groups = [[model.weight], [model.bias]] if second else [model.parameters()]
    optimizers = [torch.optim.AdamW(group, fused=fused) for group in groups]
    for number, x in enumerate(torch.utils.data.DataLoader(torch.ones(steps * passes, 2))):
        scaler.scale(model(x).mean()).backward()
        if (number + 1) % passes == 0:
            if number // passes in skips: model.bias.grad.fill_(torch.inf)
            for optimizer in optimizers: scaler.step(optimizer)
            scaler.update()
            model.zero_grad()
    if patches.observer.config.purpose == "check":
        return numpy.load("link/moved.npy").tolist()

def loses_its_loss():
    weight = torch.ones((), requires_grad=True)
    for number in range(3):
        (loss := weight * number).backward()
        loss.detach().fill_(torch.nan)
"""
PASSES = {
    "scaled()": 1,
    "scaled(fused=True)": 1,
    "scaled(passes=3)": 3,
    "scaled(fused=True, passes=3)": 3,
    "scaled(passes=100)": 100,
}
SECOND = "scaled(second=True)", "scaled(second=True, fused=True)"
UNSKIPPED, ENDLESS = "scaled(skips=())", "scaled(skips=range(200), steps=200)"


@pytest.fixture(scope="module")
def timed(tmp_path_factory):
    calls = *PASSES, UNSKIPPED, ENDLESS, "loses_its_loss()"
    return under_hook(tmp_path_factory.mktemp("t"), "time", LOOPS, calls, CUDA_VISIBLE_DEVICES="")


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    calls = *PASSES, *SECOND
    return under_hook(tmp_path_factory.mktemp("c"), "check", LOOPS, calls, CUDA_VISIBLE_DEVICES="")


@pytest.mark.parametrize("call", PASSES)
def test_a_skipped_step_is_no_accumulation(timed, checked, call):
    for found in (timed, checked):
        assert found[call]["settled"]["settings"]["accumulation_steps"] == PASSES[call]


def test_a_skipped_step_adds_nothing_to_a_steps_counts(timed):
    assert timed["scaled()"]["finished"]["counts"] == timed[UNSKIPPED]["finished"]["counts"]


@pytest.mark.parametrize("call", PASSES)
def test_the_check_sees_three_real_updates(checked, call):
    assert checked[call]["value"] == pytest.approx([-0.003] * 3, rel=0.1)
    assert len(checked[call]["finished"]["losses"]) == 3


@pytest.mark.parametrize("call", SECOND)
def test_the_check_waits_for_a_second_optimizer_to_move(checked, call):
    assert all(checked[call]["value"])


def test_endless_skipping_is_reported(timed):
    assert [call for call, events in timed.items() if "overflow" in events] == [ENDLESS]


def test_a_loss_is_read_as_it_was_in_its_step(timed):
    assert timed["loses_its_loss()"]["finished"]["readings"]["final_loss"] == 1


@pytest.mark.parametrize(
    ("moved", "skipped", "doubt"), [(0, [], "move no weight"), (1, [1], "skips other steps")]
)
def test_updates_that_cannot_be_compared_do_not_pass(monkeypatch, tmp_path, moved, skipped, doubt):
    def run(job, launch, settings, *_):
        answer = {"start": "", "on_gpu": False, "skipped": skipped if settings else []}
        return answer, Trained([1.0], np.full(2, moved), False)

    monkeypatch.setattr(checking, "_run", run)
    job = SimpleNamespace(environment={SCRATCH_VARIABLE: tmp_path}, settings={"amp": "fp16"})
    launch = SimpleNamespace(words=[], changes={"compile": True}, baseline_changes={})
    found = checking.check(job, launch, SimpleNamespace(baseline=job.settings), None)
    assert doubt in str(found)

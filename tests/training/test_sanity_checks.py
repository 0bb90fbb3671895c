"""Sanity checks of a ported script."""

import dataclasses
import multiprocessing
import signal
import time
import warnings
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

from tests.support.workloads import classify, images, train
from trainsweep import Settings, Trainer
from trainsweep.errors import InputError, Unsupported
from trainsweep.plan.support import Hardware, lacking
from trainsweep.signals import sigterm_interrupts


@pytest.mark.parametrize(
    ("name", "hint"), [("collate_fn", "Did you mean collate?"), ("batch_size", "baseline=Settings")]
)
def test_an_unknown_field_names_the_nearest(name, hint):
    with pytest.raises(TypeError, match=hint):
        dataclasses.replace(images(), **{name: 1})


def test_a_baseline_runs_without_what_the_machine_lacks():
    baseline = Settings(batch_size=8, pin_memory=True)
    with pytest.warns(UserWarning, match="runs without pin_memory"):
        assert Trainer(images(baseline=baseline), device="cpu")._loop.settings.batch_size == 8
    with pytest.raises(Unsupported, match="pin_memory"):
        Trainer(images(), baseline, device="cpu")
    wanted = {"amp": "bf16", "pin_memory": True, "parallel": "ddp", "devices": 4}
    assert list(lacking(wanted, Hardware(2, 7))) == ["amp", "devices"]


def test_the_scores_batches_are_like_a_loader():
    def score(model, batches):
        assert len(next(batches)[1]) == batches.batch_size
        assert (len(list(batches)), len(list(batches)), len(batches.dataset)) == (6, 7, 100)
        return len(batches)

    assert train(images(validation=images().dataset, score=score))[0].validate() == 7


def test_a_forked_child_ends_quietly_on_sigterm():
    with sigterm_interrupts():
        context = multiprocessing.get_context("fork")
        ready = context.Event()
        child = context.Process(target=lambda: (ready.set(), time.sleep(30)))
        child.start()
        ready.wait()
        child.terminate()
        child.join()
    assert child.exitcode == -signal.SIGTERM


@pytest.mark.parametrize("trainable", [nn.Parameter, torch.Tensor.requires_grad_])
def test_a_parameter_that_nothing_trains_is_an_error(trainable):
    scale = trainable(torch.ones(()))

    def loss(model, batch):
        return classify(model, batch) * scale

    with pytest.raises(InputError, match="Put the parameter in the model"):
        train(images(loss=loss))
    train(images(loss=loss, optimizer=lambda params: torch.optim.SGD([*params, scale])))
    with pytest.raises(InputError, match="none of the model's parameters"):
        train(images(optimizer=lambda _: torch.optim.SGD(images().model.parameters())))


@pytest.mark.parametrize(
    ("scheduler", "fields", "warns"),
    [
        (partial(lr_scheduler.StepLR, step_size=5), {}, True),
        (partial(lr_scheduler.CosineAnnealingLR, T_max=3), {}, True),
        (partial(lr_scheduler.LambdaLR, lr_lambda=lambda epoch: 0.5**epoch), {}, True),
        (partial(lr_scheduler.StepLR, step_size=5), {"scheduler_interval": "update"}, False),
        (partial(lr_scheduler.CosineAnnealingLR, T_max=7), {}, False),
        (partial(lr_scheduler.LinearLR, start_factor=0.01), {}, False),
    ],
    ids=range(6),
)
def test_a_schedule_that_counts_epochs_draws_a_warning(scheduler, fields, warns):
    workload = images(scheduler=scheduler, **fields)
    with warnings.catch_warnings(record=True, action="always") as seen:
        trainer = Trainer(workload, Settings(batch_size=16), device="cpu")
    assert any("scheduler_interval" in str(warning.message) for warning in seen) == warns
    assert trainer._loop._scheduler.last_epoch == 0
    assert trainer.optimizer.param_groups[0]["lr"] in (0.05, 0.05 * 0.01)


def test_a_teacher_outside_the_model_still_trains_with_a_note():
    teacher = images().model

    def distilled(model, batch):
        return (model(batch[0]) - teacher(batch[0]) - 1).square().mean()

    with pytest.warns(UserWarning, match="module that is not in the model"):
        _, losses = train(images(loss=distilled))
    assert losses[-1] < losses[0]

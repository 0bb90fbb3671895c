"""Workloads as people write them."""

import itertools
import random
from collections import UserDict, namedtuple
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, IterableDataset, default_collate

from tests.support.workloads import assert_same, classify, images, train, weights
from trainsweep import Settings, Trainer
from trainsweep.errors import InputError, Unsupported
from trainsweep.training.loop import Loop
from trainsweep.training.preparation import find_device

Pair = namedtuple("Pair", "image label")


class Computed:
    def __init__(self, sample, size=100):
        self.sample, self.size = sample, size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.sample(index)


class Endless(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return (self.samples[i % 100] for i in itertools.count())


@pytest.mark.parametrize("settings", [{}, {"num_workers": 1}, {"data_on": "device"}], ids=str)
@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (Pair, lambda batch: (batch.image, batch.label)),
        (
            lambda x, y: {"x": x, "meta": {"y": y, "name": str(y)}},
            lambda b: (b["x"], b["meta"]["y"]),
        ),
        (lambda x, y: UserDict(x=x.numpy(), y=y), lambda batch: (batch.data["x"], batch["y"])),
    ],
    ids=["named tuple", "dict with strings", "mapping with arrays"],
)
@pytest.mark.usefixtures("forked_workers")
def test_any_nesting_trains_the_same(device, pack, unpack, settings):
    plain = images().dataset
    workload = images(
        dataset=Computed(lambda i: pack(*plain[i])), loss=lambda m, b: classify(m, unpack(b))
    )
    assert_same(weights(workload, device, **settings), weights(images(), device))


def test_strings_stay_with_their_samples_on_the_device(device):
    workload = images(dataset=Computed(lambda i: (i, f"#{i}"), size=5000))
    trainer = Trainer(workload, Settings(batch_size=7, data_on="device"), device=device)
    pairs = [pair for i, names in trainer.batches() for pair in zip(i.tolist(), names, strict=True)]
    assert sorted(pairs) == [(i, f"#{i}") for i in range(5000)]


@pytest.mark.parametrize("data_on", ["cpu", "device"])
def test_samples_are_counted_before_a_collate_that_puts_time_first(device, data_on):
    def make():
        torch.manual_seed(0)
        return images(
            model=nn.Linear(2, 1),
            dataset=Computed(lambda i: torch.full((1 + i % 5, 2), i / 100)),
            collate=nn.utils.rnn.pad_sequence,
            loss=lambda model, batch: model(batch.sum(0)).square().mean(),
            optimizer=partial(torch.optim.SGD, lr=0.01),
        )

    accumulated = weights(make(), device, batch_size=8, accumulation_steps=4, data_on=data_on)
    assert_same(accumulated, weights(make(), device, batch_size=32))


@pytest.mark.parametrize("data_on", ["cpu", "device"])
def test_an_endless_stream_has_epochs_of_steps_per_epoch(device, data_on):
    stream = images(dataset=Endless(images().dataset), steps_per_epoch=6)
    finite = images(shuffle=False, drop_last=True)
    assert_same(weights(stream, device, data_on=data_on), weights(finite, device))


def test_a_stream_that_each_worker_repeats_gets_a_note():
    stream = Endless(images().dataset)
    workload = images(dataset=stream, steps_per_epoch=4, baseline=Settings(num_workers=2))
    assert "get_worker_info" in train(workload, num_workers=2)[0]._loop.notes()[0]


@pytest.mark.parametrize(
    ("sample", "cause"),
    [
        (lambda i: torch.ones(1) + (torch.rand(1) > 2), "torch's generator"),
        (lambda i: np.ones(1) + (np.random.rand() > 2), "numpy's generator"),  # noqa: NPY002
        (lambda i: torch.ones(1) + (random.random() > 2), "Python's generator"),
        (lambda i: np.random.default_rng().random(1) * (i > 90), "does not seed"),
        (lambda i: SimpleNamespace(x=np.random.default_rng().random(1)), "does not seed"),
    ],
    ids=range(5),
)
def test_data_on_the_device_never_freezes_an_augmentation(sample, cause):
    with pytest.raises(Unsupported, match=f"freeze a random augmentation.*{cause}.*transform_on"):
        train(images(dataset=Computed(sample)), data_on="device")


def test_data_that_does_not_fit_is_refused_from_a_few_samples():
    with pytest.raises(Unsupported, match=r"does not fit.*3,814.7 GiB"):
        train(images(dataset=Computed(lambda i: torch.ones(1024), 10**9)), data_on="device")


@pytest.mark.parametrize(("interval", "steps"), [("update", 8), ("epoch", 2)])
def test_a_scheduler_steps_at_its_interval(interval, steps):
    scheduler = partial(lr_scheduler.ExponentialLR, gamma=0.5)
    trainer, _ = train(
        images(scheduler=scheduler, scheduler_interval=interval), accumulation_steps=2
    )
    assert trainer.optimizer.param_groups[0]["lr"] == pytest.approx(0.05 * 0.5**steps)


def test_a_schedule_that_ends_holds_its_last_rate():
    trainer, _ = train(
        images(scheduler=partial(lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=5))
    )
    assert trainer.optimizer.param_groups[0]["lr"] == pytest.approx(0.1 / 25 / 1e4)


def test_validation_runs_without_gradients_and_steps_a_scheduler_by_score():
    def score(model, batches):
        assert not torch.is_grad_enabled()
        assert not model.training
        return sum(len(labels) for _, labels in batches)

    plateau = partial(lr_scheduler.ReduceLROnPlateau, patience=0)
    workload = images(
        validation=images().dataset, score=score, scheduler=plateau, scheduler_interval="score"
    )
    trainer, _ = train(workload)
    assert [trainer.validate(), trainer.validate()] == [100, 100]
    assert trainer.model.training
    assert trainer.optimizer.param_groups[0]["lr"] == pytest.approx(0.005)


def test_a_pretrained_model_starts_training_but_its_frozen_part_does_not():
    workload = images(middle=lambda: nn.BatchNorm2d(4).requires_grad_(False))
    workload.model.eval()
    model = train(workload)[0].model
    assert [module.training for module in model] == [True, False, True, True]
    assert not model[1].running_mean.any()


@pytest.mark.parametrize("amp", ["off", "fp16"])
def test_clipping_applies_to_unscaled_gradients(device, amp):
    def step_of(**clip):
        workload = images(16, optimizer=partial(torch.optim.SGD, lr=1.0), **clip)
        start = nn.utils.parameters_to_vector(workload.model.parameters()).detach()
        return weights(workload, device, amp=amp, epochs=1) - start

    assert float(step_of(clip_grad_norm=0.01).norm()) == pytest.approx(0.01, rel=0.01)
    assert float(step_of(clip_grad_value=0.001).abs().max()) == pytest.approx(0.001, rel=0.01)


def test_an_optimizer_that_needs_a_closure_gets_one():
    workload = images(16, optimizer=partial(torch.optim.LBFGS, max_iter=10))
    _, losses = train(workload)
    assert losses[1] < losses[0] / 2


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"dataset": []}, "dataset is empty"),
        ({"dataset": DataLoader([1])}, "builds the DataLoader itself"),
        ({"model": nn.Linear}, "model is a class"),
        ({"loss": nn.CrossEntropyLoss()}, r"called with \(model, batch\)"),
        ({"loss": lambda model, batch: model(batch[0])}, r"shape \(16, 4\), not a scalar"),
        ({"loss": lambda model, batch: classify(model, batch).item()}, r"without \.item"),
        ({"loss": lambda model, batch: classify(model, batch).detach()}, "does not depend"),
        ({"optimizer": torch.optim.SGD(nn.Linear(1, 1).parameters())}, "Give a function"),
        ({"score": lambda model, batches: 1}, "only together"),
        ({"scheduler_interval": "step"}, "Valid choices: update, epoch, score"),
        ({"scheduler": lr_scheduler.ReduceLROnPlateau}, 'scheduler_interval="score"'),
        ({"size": 8, "drop_last": True, "collate": default_collate}, "gave no batch"),
    ],
    ids=range(12),
)
def test_mistakes_say_what_to_change(fields, message):
    with pytest.raises(InputError, match=message):
        train(images(**fields))


def test_a_collate_that_works_in_place_does_not_spoil_data_on_the_device(device):
    def doubling(samples):
        return default_collate([(image.mul_(2), label) for image, label in samples])

    resident = weights(images(collate=doubling), device, data_on="device")
    assert_same(resident, weights(images(collate=doubling), device))


def test_fused_sgd_survives_a_first_update_that_fp16_skips(device, monkeypatch):
    monkeypatch.setattr(torch, "empty_like", lambda like, **_: torch.full_like(like, torch.nan))

    def steep():
        optimizer = partial(torch.optim.SGD, lr=1e-4, momentum=0.9)
        return images(loss=lambda model, batch: 100 * classify(model, batch), optimizer=optimizer)

    fused = weights(steep(), device, amp="fp16", fused_optimizer=True)
    assert_same(fused, weights(steep(), device, amp="fp16"), 1e-3)


def test_settings_that_the_workload_applies_by_itself_get_a_note():
    def own_autocast(model, batch):
        with torch.autocast("cpu"):
            return classify(model, batch)

    with pytest.warns(UserWarning, match="fused_optimizer off, but"):
        trainer, _ = train(
            images(loss=own_autocast, optimizer=partial(torch.optim.Adam, fused=True))
        )
    assert "amp off, but" in trainer._loop.notes()[1]


def test_switches_that_the_workload_set_are_overruled_cleanly(device):
    torch.set_float32_matmul_precision("high")
    notes = Loop(images(), Settings(batch_size=8), find_device(device), 0).notes()
    assert ["turns tf32 on by itself" in note for note in notes] == [True] * (device == "cuda")
    assert torch.get_float32_matmul_precision() == "highest"

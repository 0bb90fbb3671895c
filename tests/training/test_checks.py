"""The check of a case against its baseline: what it must notice, and what is no fault."""

import random
import re
import struct
import tempfile
import time
from dataclasses import replace
from functools import partial
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import IterableDataset, TensorDataset, get_worker_info

from tests.support.workloads import classify, images
from trainsweep import Settings
from trainsweep.plan.cases import Case
from trainsweep.plan.settings import to_flat
from trainsweep.plan.workloads import WorkloadRef
from trainsweep.process.jobs import Job
from trainsweep.run.checking import check_for
from trainsweep.trial import checking

pytestmark = pytest.mark.usefixtures("forked_workers")
ON_DEVICE = {"transform_on": "device"}


def check(make, device="cpu", baseline=None, **settings):
    ref, baseline = WorkloadRef("w.py"), Settings(**{"batch_size": 16} | (baseline or {}))
    case = replace(baseline, **settings)
    random.seed(0)
    task = check_for(Case(ref, case), Case(ref, baseline), case.batch_size, 1e-4)
    job = Job(task=task, workload=ref, settings=to_flat(case), device=device)
    with mock.patch.multiple(
        checking, build_workload=lambda *_, **__: make(), supplied_arguments=lambda _: []
    ):
        return checking.check(job, task, mock.Mock())


class Changed(torch.utils.data.Dataset):
    def __init__(self, change):
        self.raw, self.change = images().raw_dataset, change

    def __len__(self):
        return len(self.raw)

    def __getitem__(self, index):
        return self.change(self.raw[index][0] / 255), self.raw[index][1]


def transformed(each, whole=None):
    def make():
        batched = whole and (lambda batch: (whole(batch[0] / 255), batch[1]))
        raw = images().raw_dataset if whole else None
        return images(dataset=Changed(each), raw_dataset=raw, batch_transform=batched)

    return make


def noisy(x, scale=0.2):
    return x + scale * torch.randn_like(x)


def flipped(x):
    return torch.where(torch.rand(*x.shape[:-3], 1, 1, 1, device=x.device) < 0.5, x.flip(-1), x)


def shifted(x):
    return x.roll(random.randrange(6), -1)


def same(x):
    return x


@pytest.mark.parametrize(
    ("each", "whole", "said"),
    [
        (
            same,
            lambda x: 255 * x,
            r"100% of the samples differ.*mean 12.* against the baseline's 0.5",
        ),
        (noisy, lambda x: 255 * x, "another distribution: mean 12.* and spread 7"),
        (noisy, lambda x: noisy(x).flip(1), "another distribution"),
        (flipped, same, "repeats the same random draws|distribution"),
        (noisy, partial(noisy, scale=0.4), "varies more"),
        (same, lambda x: x[..., :5], "shapes"),
        (flipped, lambda x: flipped(x) * 1.15, "another distribution"),
        (shifted, lambda x: torch.stack([shifted(one) for one in x]) * 1.1, "distribution|varies"),
        (flipped, lambda x: flipped(x).flip(1), "same mean and spread, but other values"),
        (shifted, shifted, "share random draws|distribution"),
        (noisy, lambda x: x + 0.2 * torch.randn_like(x[0]), "share random draws"),
    ],
    ids=range(11),
)
def test_a_batch_transform_that_does_something_else_is_noticed(each, whole, said):
    found = check(transformed(each, whole), **ON_DEVICE)
    assert found.agrees is False
    assert re.search(said, found.text)


@pytest.mark.parametrize(
    "change",
    [same, noisy, flipped, lambda x: noisy(x) if random.random() < 0.02 else x],
    ids=range(4),
)
@pytest.mark.parametrize("workers", [2, 3])
def test_ordinary_augmentation_is_no_fault(change, workers):
    assert check(transformed(change), num_workers=workers).agrees


@pytest.mark.parametrize("change", [same, noisy, flipped])
def test_the_same_augmentation_for_a_whole_batch_is_no_fault(device, change):
    assert check(transformed(change, change), device, data_on="device", **ON_DEVICE).agrees


@pytest.mark.parametrize(("workers", "between"), [(2, "worker"), (1, "epoch")])
def test_a_generator_that_every_worker_copies_is_noticed(workers, between):
    def make():
        own = np.random.default_rng(0)
        return transformed(lambda x: x + torch.tensor(own.random(x.shape), dtype=x.dtype))()

    assert check(make, num_workers=workers).text.startswith(f"Each {between} repeats")


def test_repeated_draws_are_noticed_beside_sound_ones():
    def make():
        own = np.random.default_rng(0)
        return transformed(lambda x: flipped(x + torch.tensor(own.random(x.shape)).float()))()

    assert "repeats the same random draws" in check(make, num_workers=2).text


def test_workers_that_share_a_file_position_are_noticed():
    class Records(Changed):
        file = None

        def __getitem__(self, index):
            self.file.seek(8 * index)
            time.sleep(0.002)
            return self.raw[index][0] / 255, struct.unpack("q", self.file.read(8))[0]

    with tempfile.TemporaryFile(buffering=0) as Records.file:
        Records.file.write(np.arange(400).tobytes())
        found = check(lambda: images(dataset=Records(None)), num_workers=3)
    assert (found.agrees, "share the files" in found.text) == (False, True)


class Stream(IterableDataset):
    def __init__(self, split):
        self.data, self.split = images().dataset, split

    def __iter__(self):
        worker, indices = get_worker_info(), range(100)
        if worker and self.split:
            indices = indices[worker.id :: worker.num_workers]
        return (self.data[index] for index in random.sample(indices, len(indices)))


def test_a_shuffled_stream_must_be_split_among_the_workers():
    assert check(lambda: images(dataset=Stream(split=True)), num_workers=2).agrees
    found = check(lambda: images(dataset=Stream(split=False)), num_workers=3)
    assert found.text.startswith("An epoch gives it 300 samples, and the baseline 100.")


class Shares(IterableDataset):
    """Each worker's share of what `samples` gives."""

    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        worker = get_worker_info()
        return iter(self.samples()[worker.id :: worker.num_workers] if worker else self.samples())


def test_a_collate_that_pads_regrouped_samples_is_no_fault():
    stream = Shares(lambda: [torch.arange(1, 2 + n * 7 % 53) for n in range(100)])
    pad = partial(nn.utils.rnn.pad_sequence, batch_first=True)
    assert check(lambda: images(dataset=stream, collate=pad), num_workers=2).agrees


def test_workers_that_each_shuffle_before_they_split_are_noticed():
    samples = list(images().dataset)
    stream = Shares(lambda: random.sample(samples, len(samples)))
    assert "samples are repeats" in check(lambda: images(dataset=stream), num_workers=2).text


def test_a_random_part_of_a_stream_cannot_be_checked():
    samples = list(images().dataset)
    stream = Shares(lambda: [(noisy(x), y) for x, y in samples])
    found = check(lambda: images(dataset=stream, steps_per_epoch=2), num_workers=2)
    assert (found.agrees, "hides how workers split it" in found.text) == (None, True)


def norm_and_dropout():
    return nn.Sequential(nn.BatchNorm2d(4), nn.Dropout(0.5))


@pytest.mark.parametrize(
    "settings",
    [
        {"channels_last": True, "fused_optimizer": True},
        {"amp": "bf16"},
        {"amp": "fp16"},
        pytest.param({"cuda_graph": True}, marks=pytest.mark.cuda),
    ],
    ids=str,
)
def test_rounding_and_a_moved_dropout_mask_are_no_fault(device, settings):
    if device == "cpu" and "cuda_graph" in settings:
        pytest.skip("a graph needs a GPU")
    adam = partial(torch.optim.Adam, lr=1e-3)
    assert check(lambda: images(middle=norm_and_dropout, optimizer=adam), device, **settings).agrees


def test_a_step_that_depends_on_the_layout_is_noticed():
    def by_memory_order(model, batch):
        maps = model[0](batch[0])
        return classify(model[1:], (maps.as_strided(maps.shape, (64, 16, 4, 1)), batch[1]))

    assert check(lambda: images(loss=by_memory_order), channels_last=True).agrees is False


@pytest.mark.parametrize("unmasked", [range(0, 100, 3), range(1, 100, 12)], ids=["many", "few"])
def test_a_masked_loss_under_accumulation_needs_loss_weight(unmasked):
    def make(**fields):
        pixels, labels = images().raw_dataset.tensors
        rare = torch.tensor([n in unmasked for n in range(100)])
        tokens = torch.where(rare[:, None] | (torch.arange(4) == 0), labels[:, None], -100)

        def loss(model, batch):
            return classify(lambda x: model(x)[..., None].expand(-1, -1, 4), batch)

        return images(dataset=TensorDataset(pixels / 255, tokens), loss=loss, **fields)

    split = {"batch_size": 2, "accumulation_steps": 8}
    assert "give the workload loss_weight" in check(make, **split).text
    assert check(partial(make, loss_weight=lambda b: (b[1] != -100).sum()), **split).agrees


def test_a_random_step_that_hides_differences_is_said_to():
    def make():
        return images(loss=lambda model, b: classify(model, (noisy(noisy(b[0], 3), 3), b[1])))

    found = check(make, batch_size=8, accumulation_steps=2)
    assert (found.agrees, "draws random numbers" in found.text) == (None, True)

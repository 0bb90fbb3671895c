"""Samplers, `set_epoch` and `worker_init_fn`."""

import itertools
import multiprocessing
import random

import numpy as np
import pytest
import torch
from torch.utils import data

from tests.support.workloads import assert_same, images, train, weights
from trainsweep import Settings, Trainer
from trainsweep.errors import InputError, Unsupported
from trainsweep.training.order import Pass

NUMBERS = data.TensorDataset(torch.arange(40))
PERSISTENT = {"num_workers": 1, "persistent_workers": True}


class Shuffled:
    """Has no length, and draws from generators of every kind."""

    def __init__(self):
        self.rng = np.random.default_rng()

    def __iter__(self):
        return iter([*random.sample(range(40), 10), *self.rng.integers(40, size=9)])


class ByEpoch(data.Dataset):
    epoch = worker = -1

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return (10 * self.epoch + self.worker,)


class StreamByEpoch(ByEpoch, data.IterableDataset):
    def __iter__(self):
        return (self[index] for index in range(8))


def mark(worker):
    data.get_worker_info().dataset.worker = worker + 1


def epochs(workload, seed=0, **settings):
    trainer = Trainer(workload, Settings(batch_size=8, **settings), device="cpu", seed=seed)
    return [[batch[0].tolist() for batch in trainer.batches()] for _ in range(2)]


def uneven(size):
    return torch.randperm(40).split([size, 3, size, size, 37 - 3 * size])


SAMPLERS = [
    {"sampler": data.WeightedRandomSampler(torch.arange(40.0), 50)},
    {"sampler": data.RandomSampler(NUMBERS, generator=torch.Generator())},
    {"sampler": data.DistributedSampler(NUMBERS, 1, 0)},
    {"sampler": Shuffled()},
    {"batch_sampler": lambda size: data.BatchSampler(Shuffled(), size, drop_last=True)},
    {"batch_sampler": lambda size: iter(uneven(size))},
]


@pytest.mark.parametrize("fields", SAMPLERS, ids=range(6))
def test_the_order_depends_on_the_seed_and_the_epoch_alone(fields):
    workload = images(dataset=NUMBERS, **fields)
    state, wanted = torch.get_rng_state(), epochs(workload)
    assert torch.equal(state, torch.get_rng_state())
    assert wanted[0] != wanted[1]
    for settings in (PERSISTENT, {"data_on": "device"}, {"accumulation_steps": 3}):
        torch.rand(1)
        assert epochs(workload, **settings) == wanted
    assert epochs(workload, reuse_batch=True)[0][0] == wanted[0][0]
    collated = images(dataset=NUMBERS, collate=data.default_collate, **fields)
    assert epochs(collated, data_on="device") == wanted


def test_a_list_gives_its_order_and_an_endless_sampler_needs_steps():
    assert epochs(images(dataset=NUMBERS, sampler=[3, -1, 3]), data_on="device")[1] == [[3, 39, 3]]

    class Endless:
        def __iter__(self):
            return itertools.cycle(range(40))

    assert len(epochs(images(dataset=NUMBERS, sampler=Endless(), steps_per_epoch=7))[1]) == 7
    with pytest.raises(InputError, match="does not end"):
        epochs(images(dataset=NUMBERS, sampler=Endless()))


def test_a_short_pass_over_uneven_batches_keeps_the_tail():
    workload = images(dataset=NUMBERS, batch_sampler=uneven)
    loop = Trainer(workload, Settings(batch_size=8, accumulation_steps=2), device="cpu")._loop
    assert [len(batch[0]) for batch in loop.batches(Pass(0, 0.25, 1))] == [3, 8, 13]
    assert (loop.source.epoch_samples, loop.source.epoch_updates) == (40, 3)


def test_keys_that_are_not_numbers_need_a_loader():
    workload = images(dataset={"a": (1,), "b": (2,)}, sampler=["b", "a"])
    assert epochs(workload)[0] == epochs(workload, reuse_batch=True)[0] == [[2, 1]]
    with pytest.raises(Unsupported, match="other keys"):
        epochs(workload, data_on="device")


@pytest.mark.cuda
@pytest.mark.parametrize("data_on", ["cpu", "device"])
def test_a_graph_follows_a_batch_sampler_whose_batches_are_mostly_full(data_on):
    def make(sizes):
        return images(batch_sampler=lambda _: torch.randperm(100).split(sizes))

    sizes = [16, 16, 3, 16, 16, 17, 16]
    replayed = weights(make(sizes), "cuda", cuda_graph=True, data_on=data_on)
    assert_same(replayed, weights(make(sizes), "cuda"))
    with pytest.raises(Unsupported, match="most another size"):
        train(make(10), "cuda", cuda_graph=True)


@pytest.mark.parametrize("kind", [ByEpoch, StreamByEpoch])
@pytest.mark.parametrize("settings", [{}, {"num_workers": 1}, PERSISTENT], ids=str)
def test_set_epoch_and_worker_init_fn_reach_the_workers(kind, settings):
    own = Settings(num_workers=settings.get("num_workers", 0) * (kind is StreamByEpoch))
    found = epochs(images(dataset=kind(), worker_init_fn=mark, baseline=own), **settings)
    assert [batches[0][0] for batches in found] == ([1, 11] if settings else [-1, 9])


def test_set_epoch_reaches_a_wrapped_data_set_and_is_never_frozen():
    workload = images(dataset=data.Subset(data.ConcatDataset([ByEpoch()]), [0]))
    assert epochs(workload) == [[[-1]], [[9]]]
    with pytest.raises(Unsupported, match="set_epoch would have no effect"):
        epochs(workload, data_on="device")


@pytest.mark.parametrize("settings", [{"data_on": "device"}, {"reuse_batch": True}], ids=str)
def test_data_that_needs_worker_init_fn_is_skipped_without_workers(settings):
    workload = images(dataset={"x": 1}, worker_init_fn=mark, baseline=Settings(num_workers=2))
    with pytest.raises(Unsupported, match="worker_init_fn does not run"):
        epochs(workload, **settings)


def test_data_that_does_not_pickle_gets_its_cause_and_remedy(monkeypatch):
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda: "spawn")
    with pytest.raises(Unsupported, match=r"spawn need.*pickle.*top-level.*num_workers = 0"):
        epochs(images(collate=lambda samples: samples), num_workers=1)


def test_the_baselines_workers_stay_where_the_data_needs_their_worker_init_fn():
    workload = images(dataset=ByEpoch(), worker_init_fn=mark, baseline=Settings(num_workers=1))
    with pytest.warns(UserWarning, match="only workers run its worker_init_fn"):
        assert [batches[0][0] for batches in epochs(workload)] == [1, 11]

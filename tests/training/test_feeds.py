"""Feeds without a loader give what the loader gives."""

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

from tests.support.workloads import images
from trainsweep import Settings, Trainer
from trainsweep.errors import Unsupported
from trainsweep.training.flops import example_batch

ROWS = torch.arange(12.0)


class Doubled(TensorDataset):
    def __getitems__(self, indices):
        return [(2 * ROWS[index],) for index in indices]


class Centred(TensorDataset):
    def __getitems__(self, indices):
        return [(row,) for row in ROWS[indices] - ROWS[indices].mean()]


class Collated(TensorDataset):
    def __getitems__(self, indices):
        return {"x": ROWS[indices]}


class Understated(IterableDataset):
    def __len__(self):
        return 8

    def __iter__(self):
        return iter(ROWS)


def batches(workload, **settings):
    return list(Trainer(workload, Settings(batch_size=4, **settings), device="cpu").batches())


@pytest.mark.parametrize(
    "dataset",
    [
        Doubled(ROWS),
        Subset(Doubled(ROWS), [7, 1, 4, 2, 9]),
        [1, 2, 3, 4, 0.1, 5, 6, 7],
        [np.float32(1)] * 4 + [np.float64(0.1)] * 4,
        [(True, np.int16(n), str(n), b"x") for n in range(6)],
        [(n, str(n)) for n in range(6)],
        [{"a": 1, "b": 2}] * 1024 + [{"b": 2, "a": 1}] * 4,
    ],
    ids=range(7),
)
def test_each_feed_gives_the_loaders_batches(dataset):
    workload, wanted = images(dataset=dataset, shuffle=False), list(DataLoader(dataset, 4))
    assert repr(batches(workload, data_on="device")) == repr(wanted)
    assert repr(batches(workload, reuse_batch=True)[-1]) == repr(wanted[0])


@pytest.mark.parametrize(("kind", "collate"), [(Centred, None), (Collated, dict)])
def test_batches_that_are_made_whole_are_reused_but_not_held(kind, collate):
    workload = images(dataset=kind(ROWS), collate=collate, shuffle=False)
    assert repr(batches(workload, reuse_batch=True)[0]) == repr(batches(workload)[0])
    count, example = example_batch(workload, 12, torch.device("cpu"))
    assert (count, repr(example)) == (12, repr(*DataLoader(kind(ROWS), 12, collate_fn=collate)))
    with pytest.raises(Unsupported, match="__getitems__ makes each batch as a whole"):
        batches(workload, data_on="device")


def test_a_stream_that_is_longer_than_it_says_is_not_held():
    with pytest.raises(Unsupported, match="goes on past its length"):
        batches(images(dataset=Understated()), data_on="device")


def test_a_step_that_changes_the_reused_batch_does_not_spoil_the_next():
    settings = Settings(batch_size=4, reuse_batch=True)
    trainer = Trainer(images(dataset=[{"x": 2.0}] * 16), settings, device="cpu")
    assert [float(batch.pop("x").div_(2)[0]) for batch in trainer.batches()] == [1] * 4

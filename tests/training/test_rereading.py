"""Noticing data that is much quicker to read a second time."""

import time

import pytest

from tests.support.workloads import Scaled, images
from trainsweep import Trainer
from trainsweep.training.rereading import rereading_saves


class Slow(Scaled):
    def __init__(self, caches, fails=False):
        super().__init__(*images().raw_dataset.tensors)
        self.caches, self.fails, self.read = caches, fails, set()

    def __getitem__(self, index):
        assert not self.fails
        if not (self.caches and index in self.read):
            time.sleep(0.02)
        self.read.add(index)
        return super().__getitem__(index)


@pytest.mark.parametrize(
    ("fields", "saves"), [((True,), True), ((False,), False), ((True, True), False)]
)
def test_only_a_cache_saves_time_and_the_data_set_itself_is_not_read(fields, saves):
    dataset = Slow(*fields)
    source = Trainer(images(dataset=dataset), device="cpu")._loop.source
    assert (rereading_saves(source, seed=0) > 0) is saves
    assert not dataset.read


class WarmsUp(Scaled):
    reads = 0

    def __getitem__(self, index):
        self.reads += 1
        time.sleep(0.02 if self.reads <= 8 else 0.004)
        return super().__getitem__(index)


def test_a_process_that_warms_up_is_not_taken_for_a_cache():
    dataset = WarmsUp(*images().raw_dataset.tensors)
    source = Trainer(images(dataset=dataset), device="cpu")._loop.source
    assert rereading_saves(source, seed=0) == 0

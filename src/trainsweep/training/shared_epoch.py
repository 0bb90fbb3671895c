"""Taking `set_epoch` to persistent workers, each of which has its own copy of the data set."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import Dataset, IterableDataset

from trainsweep.runtime.datasets import fetch, is_stream
from trainsweep.training.sampling import set_epoch


class SharedEpoch(Dataset[Any]):
    """Wraps a data set, and tells a worker's copy when `epoch` has changed in shared memory."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.epoch = torch.zeros((), dtype=torch.int64).share_memory_()
        self.told: int | None = None

    def __getitems__(self, keys: list[Any]) -> Any:
        return fetch(self._current(), keys)

    def _current(self) -> Any:
        if (epoch := int(self.epoch)) != self.told:
            self.told = epoch
            set_epoch(self.dataset, epoch)
        return self.dataset


class _SharedEpochStream(SharedEpoch, IterableDataset[Any]):
    def __iter__(self) -> Iterator[Any]:
        yield from self._current()


def share_epoch(dataset: Any) -> SharedEpoch:
    return _SharedEpochStream(dataset) if is_stream(dataset) else SharedEpoch(dataset)

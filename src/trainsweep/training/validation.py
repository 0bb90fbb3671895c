"""The batches that a workload's `score` is given."""

from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader

from trainsweep.errors import Unsupported
from trainsweep.runtime.batches import to_device
from trainsweep.training.feeds import Source
from trainsweep.training.workers import CountingCollate, read, worker_options


class ValidationBatches:
    """The validation set on the device. Like a DataLoader, it has a length and can be reread."""

    def __init__(self, source: Source, on_batch: Callable[[], None]) -> None:
        self._source, self._on_batch = source, on_batch
        self.dataset, self.batch_size = source.workload.validation, source.batch_size
        self._begun: Iterator[Any] | None = None

    def __len__(self) -> int:
        return -(-len(self.dataset) // self.batch_size)

    def __bool__(self) -> bool:
        return True  # also for a stream without a length

    def __iter__(self) -> Iterator[Any]:
        begun, self._begun = self._begun, None
        return begun or self._read(self._source.settings.num_workers)

    def __next__(self) -> Any:
        self._begun = iter(self)
        return next(self._begun)

    def _read(self, workers: int) -> Iterator[Any]:
        """One pass, in this process if workers cannot read the data: validation is not timed."""
        source, workload = self._source, self._source.workload
        # worker_init_fn was written for the training set, and may use its attributes.
        alike = type(self.dataset) is type(workload.dataset)
        options = worker_options(workers, workload.worker_init_fn if alike else None)
        collate = CountingCollate(source.collate)
        loader = DataLoader(self.dataset, self.batch_size, collate_fn=collate, **options)
        try:
            for _, batch in read(loader):
                workers = 0  # too late to start again
                self._on_batch()
                yield to_device(batch, source.device)
        except Unsupported:
            if not workers:
                raise
            yield from self._read(0)

"""Reading a data set without a DataLoader, through the calls that a DataLoader makes."""

import contextlib
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import torch

from trainsweep.errors import InputError, Unsupported
from trainsweep.runtime.datasets import fetch, is_stream
from trainsweep.training.sampling import Sampling
from trainsweep.training.workload import Workload


def read_example(workload: Workload, dataset: Any, count: int) -> tuple[int, Any]:
    """Read up to `count` samples that may share a batch. Returns their number, then them."""
    if is_stream(dataset):
        samples = list(islice(dataset, count))
        return len(samples), samples
    keys: Sequence[Any] = range(0, len(dataset), max(len(dataset) // count, 1))[:count]
    if workload.has_sampler:
        size = workload.baseline.batch_size
        size = max(size, count) if isinstance(size, int) else count
        draw = Sampling(workload, size, 0, torch.device("cpu")).draw()
        keys = draw.keys[: min([count, *(draw.counts or [])[:1]])].tolist()
    return len(keys), fetch(dataset, keys)


@contextlib.contextmanager
def without_workers(workload: Workload) -> Iterator[None]:
    """Skip the case if the block fails to read data that is usually read after `worker_init_fn`."""
    try:
        yield
    except (Unsupported, InputError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        if workload.worker_init_fn is None or not workload.baseline.num_workers:
            raise
        raise Unsupported(
            "This case has no workers, so worker_init_fn does not run, and reading the data fails"
            f" ({type(error).__name__}: {error}). Let the data set prepare itself on first use, or"
            " keep a loader with num_workers of 1 or more."
        ) from error

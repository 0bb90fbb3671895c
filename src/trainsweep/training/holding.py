"""Reading a whole data set once, after checking that a copy can stand in for its loader."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch.utils.data import TensorDataset

from trainsweep.errors import InputError, Unsupported
from trainsweep.runtime.batches import digest
from trainsweep.runtime.columns import CHUNK_SAMPLES, FREE_MEMORY_SHARE, bytes_in, stack_columns
from trainsweep.runtime.datasets import epoch_followers, fetch, is_stream, length
from trainsweep.runtime.randomness import drawn_from, generator_states
from trainsweep.training.feeds import Source
from trainsweep.training.preparation import free_memory
from trainsweep.training.raw_data import has_raw_data

_PROBED_SAMPLES = 64


def held_size(source: Source) -> int:
    """How many samples to hold."""
    size = source.epoch_samples if is_stream(source.dataset) else len(source.dataset)
    if size is None:
        raise Unsupported(
            'data_on = "device" cannot hold a stream that may never end. Give the data set a'
            " __len__, or the workload steps_per_epoch."
        )
    return size


def probe(source: Source, size: int) -> list[Any]:
    """Check that the samples never change, and fit on the device. Returns a few."""
    if epoch_followers(source.dataset):
        raise Unsupported(
            'data_on = "device" reads the data set once, so its set_epoch would have no effect.'
            ' Move what changes into a sampler, or keep data_on = "cpu".'
        )
    indices = np.linspace(0, size - 1, min(size, _PROBED_SAMPLES), dtype=int).tolist()
    before = generator_states()
    first = [digest(sample) for sample in _read(source, indices)]
    if not first:
        raise InputError("dataset is empty. It needs a sample or more.")
    samples = _read(source, indices)
    require_no_draws(source, before)
    if first != [digest(sample) for sample in samples]:
        _refuse_random(source, "differs between two reads")
    if not is_stream(source.dataset) and getattr(source.dataset, "__getitems__", None):
        alone = [digest(_read(source, [index])[0]) for index in indices]
        backwards = [digest(sample) for sample in _read(source, indices[::-1])]
        if not first == alone == backwards[::-1]:
            _refuse_whole_batches()
    _require_room(source.device, size * bytes_in(samples) / len(samples))
    return samples


def require_no_draws(source: Source, before: dict[str, bytes]) -> None:
    if drawn := drawn_from(before):
        _refuse_random(source, f"draws from {drawn[0]}'s generator")


def read_chunks(source: Source, size: int) -> Iterator[list[Any]]:
    """Yield all the samples, many at a time."""
    if not is_stream(source.dataset):
        for begin in range(0, size, CHUNK_SAMPLES):
            yield _read(source, range(size)[begin : begin + CHUNK_SAMPLES])
        return
    stream, steps = iter(source.dataset), source.workload.steps_per_epoch
    wanted = itertools.islice(stream, size)
    while chunk := list(itertools.islice(wanted, CHUNK_SAMPLES)):
        yield chunk
    if not steps or size < steps * source.batch_size:  # then the loader would read on
        dropped = source.batch_size - 1 if source.workload.drop_last else 0
        if list(itertools.islice(stream, dropped, dropped + 1)):
            raise Unsupported(
                f'data_on = "device" would lose samples: the stream goes on past its length of'
                f" {length(source.dataset):,}. Correct its __len__."
            )


def read_columns(source: Source, size: int) -> tuple[Any, list[Any]]:
    """The batch's nesting, and the whole set for each of its leaves."""
    if type(source.dataset) is TensorDataset:
        whole = [column.to(source.device).contiguous() for column in source.dataset.tensors]
        return [None] * len(whole), whole
    return stack_columns(read_chunks(source, size), size, source.device)


def _read(source: Source, indices: Sequence[int]) -> list[Any]:
    """The samples at these indices or, of a stream, as many from its start."""
    if is_stream(source.dataset):
        return list(itertools.islice(source.dataset, len(indices)))
    samples = fetch(source.dataset, indices)
    if not isinstance(samples, list) or len(samples) != len(indices):
        _refuse_whole_batches()
    return samples


def _refuse_whole_batches() -> NoReturn:
    raise Unsupported(
        'data_on = "device" holds single samples, and the data set\'s __getitems__ makes each batch'
        " as a whole. Let it return a list of samples and do the rest in collate, or keep"
        ' data_on = "cpu".'
    )


def _refuse_random(source: Source, cause: str) -> NoReturn:
    if source.settings.transform_on == "device" or not has_raw_data(source.workload):
        remedy = "Give a raw_dataset that is not random and a batch_transform, and set"
    else:
        remedy = "Also set"
    raise Unsupported(
        f'data_on = "device" would freeze a random augmentation: the data set {cause}.'
        f' {remedy} transform_on = "device".'
    )


def _require_room(device: torch.device, needed: float) -> None:
    free = free_memory(device)
    if needed > free * FREE_MEMORY_SHARE:
        raise Unsupported(
            f"The data set does not fit on the device: it needs about {needed / 2**30:,.1f} GiB,"
            f" and {free / 2**30:,.1f} GiB are free, of which training needs a share. Keep"
            ' data_on = "cpu", or hold it as bytes with transform_on = "device".'
        )

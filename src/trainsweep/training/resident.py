"""Feeds whose data stays on the device: the whole set, or one batch."""

import copy
import itertools
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import TensorDataset

from trainsweep.errors import InputError, Unsupported
from trainsweep.training.batches import (
    channels_last,
    digest,
    is_text,
    leaves,
    map_leaves,
    tensors,
    to_device,
    with_leaves,
)
from trainsweep.training.derived.operations import BatchTransform
from trainsweep.training.derived.workloads import has_raw_data
from trainsweep.training.feeds import Counted, Feed, Source
from trainsweep.training.order import Pass
from trainsweep.training.packing import Packing
from trainsweep.training.preparation import free_memory
from trainsweep.training.randomness import drawn_from, generator_states
from trainsweep.training.workload import is_stream, length

_PROBED_SAMPLES = 64
_CHUNK_SAMPLES = 1024
_BLOCK_BYTES = 16 * 2**20
_FREE_MEMORY_SHARE = 0.8  # the model, its gradients and its activations need the rest


class _Ragged(Exception):
    """The samples do not stack into one tensor for each field."""


def resident_feed(source: Source) -> Feed:
    size = _size(source)
    probed = _probe(source, size)
    if source.workload.collate is None:
        try:
            return _ColumnFeed(source, size)
        except _Ragged:
            pass
    if source.device.type == "cuda" and not tensors(probed):
        raise Unsupported(
            'data_on = "device" has nothing to move: the samples hold no tensors. Return tensors'
            " from the data set."
        )
    return _SampleFeed(source, size)


class _ColumnFeed(Feed):
    """One tensor for each field. Many batches are gathered at once, then handed out as views."""

    def __init__(self, source: Source, size: int) -> None:
        super().__init__(source)
        self._template, self._columns = _read_columns(source, size)
        self._order = source.order(len(self._columns[0]))
        row_bytes = sum(column[0].nbytes for column in tensors(self._columns))
        batches = _BLOCK_BYTES // max(row_bytes * source.own_batch_size, 1)
        self._block_rows = min(max(batches, 1), 256) * source.own_batch_size
        if source.settings.cuda_graph and all(
            isinstance(column, Tensor) and column.numel() and not column.requires_grad
            for column in self._columns
        ):
            example = [self._laid_out(column[: source.batch_size]) for column in self._columns]
            self.packing = Packing(example)

    def batches(self, plan: Pass) -> Iterator[Counted]:
        began, packing, batch_size = time.perf_counter(), self.packing, self.source.batch_size
        indices = self._order.indices(plan)
        on_device = _to_device_without_waiting(indices, self.source.device)
        full_rows = self._order.size // batch_size * self.source.own_batch_size
        self.wait_seconds += time.perf_counter() - began
        block: Iterator[tuple[Any, Any]] = iter(())
        position = 0
        for begin, end, count in self._order.spans(plan):
            full = count == batch_size  # a rank's short batch may be the longer one
            found = next(block, None) if begin == position and full else None
            if found is None:
                began = time.perf_counter()
                rows = slice(begin, min(begin + self._block_rows, full_rows) if full else end)
                block = self._block(on_device[rows], indices[rows], end - begin, full)
                found = next(block)
                self.wait_seconds += time.perf_counter() - began
            if packing:
                packing.latest = found[1]
            position = end
            yield count, found[0]

    def _block(
        self, on_device: Tensor, on_host: Any, size: int, full: bool
    ) -> Iterator[tuple[Any, Any]]:
        """Each batch of these samples, with what `Packing.latest` must hold for it."""
        if self.packing and full:
            rows, *fields = self.packing.pack([c.index_select(0, on_device) for c in self._columns])
            packed = zip(rows, *fields, strict=True)
            return zip(nested_batches(self._template, fields), packed, strict=True)
        gathered = [
            self._laid_out(column.index_select(0, on_device)).split(size)
            if isinstance(column, Tensor)
            else [[column[i] for i in on_host[b : b + size]] for b in range(0, len(on_host), size)]
            for column in self._columns
        ]
        return zip(nested_batches(self._template, gathered), itertools.repeat((on_device,)))

    def _laid_out(self, rows: Tensor) -> Any:
        # A derived transform is fastest on channels first, and the learner lays out its result.
        derived = isinstance(self.source.workload.batch_transform, BatchTransform)
        return channels_last(rows) if self.source.settings.channels_last and not derived else rows


def nested_batches(template: Any, columns: Sequence[Sequence[Any]]) -> Iterator[Any]:
    """A batch for each entry of the columns. Plain containers take no Python call to build."""
    remaining = iter(columns)

    def build(node: Any) -> Iterator[Any]:
        if node is None:
            return iter(next(remaining))
        if type(node) in (list, tuple) and node:
            return map(type(node), zip(*map(build, node), strict=True))
        if type(node) is dict and node:
            values = zip(*map(build, node.values()), strict=True)
            return map(dict, map(zip, itertools.repeat(node), values))
        own = [next(remaining) for _ in leaves(node)]
        return (with_leaves(node, [c[n] for c in own]) for n in range(len(columns[0])))

    return build(template)


def _to_device_without_waiting(indices: NDArray[np.int64], device: torch.device) -> Tensor:
    if device.type == "cpu":
        return torch.from_numpy(indices)
    pinned = torch.empty(len(indices), dtype=torch.int64, pin_memory=True)
    pinned.numpy()[:] = indices  # torch's own copy would wake every OpenMP thread
    return pinned.to(device, non_blocking=True)


class _SampleFeed(Feed):
    """Each sample on its own, collated for each batch, since a custom collate may pad or draw."""

    def __init__(self, source: Source, size: int) -> None:
        super().__init__(source)
        self._samples = [to_device(s, source.device) for s in _read(source, range(size))]
        self._order = source.order(len(self._samples))

    def _arrivals(self, plan: Pass) -> Iterator[Counted]:
        indices = self._order.indices(plan)
        for begin, end, count in self._order.spans(plan):
            # Copies, since a collate or a loss may change its samples in place.
            samples = [map_leaves(self._samples[i], _own_copy) for i in indices[begin:end]]
            try:
                batch = self.source.collate(samples)
            except (RuntimeError, TypeError) as error:
                if self.source.device.type == "cpu" or isinstance(error, torch.OutOfMemoryError):
                    raise
                raise Unsupported(
                    f"collate fails on samples that are on the GPU ({error}). Make it build its"
                    ' tensors on the samples\' device, or keep data_on = "cpu".'
                ) from error
            yield count, batch

    def _deliver(self, batch: Any) -> Any:
        return to_device(batch, self.source.device)


class ReusedFeed(Feed):
    """One full batch, again and again: what the model could do if data cost nothing."""

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        samples = list(
            _read(source, range(min(source.batch_size, length(source.dataset) or 2**31)))
        )
        own = [samples[index] for index in source.group.shard(len(samples))]
        self._batch = len(samples), to_device(source.collate(own), source.device)

    def _arrivals(self, plan: Pass) -> Iterator[Counted]:
        samples = self.source.epoch_samples
        batches = None if samples is None else max(samples // self.source.batch_size, 1)
        for number in itertools.islice(itertools.count(1), batches):
            yield self._batch
            if plan.is_cut_at(number, self.source.settings.accumulation_steps):
                return


def _own_copy(leaf: Any) -> Any:
    return leaf.clone() if isinstance(leaf, Tensor) else copy.deepcopy(leaf)


def _size(source: Source) -> int:
    size = source.epoch_samples if is_stream(source.dataset) else len(source.dataset)
    if size is None:
        raise Unsupported(
            'data_on = "device" cannot hold a stream that may never end. Give the data set a'
            " __len__, or the workload steps_per_epoch."
        )
    return size


def _read(source: Source, indices: Sequence[int]) -> Iterator[Any]:
    """The samples at these indices or, of a stream, as many from its start."""
    if not is_stream(source.dataset):
        return (source.dataset[index] for index in indices)
    stream = itertools.islice(source.dataset, len(indices))
    try:
        return itertools.chain([next(stream)], stream)
    except StopIteration:
        raise InputError("dataset is empty. It needs a sample or more.") from None


def _probe(source: Source, size: int) -> list[Any]:
    """Check that the data set is not random and fits on the device. Returns a few samples."""
    indices = np.linspace(0, size - 1, min(size, _PROBED_SAMPLES), dtype=int).tolist()
    before = generator_states()
    first = [digest(sample) for sample in _read(source, indices)]
    samples = list(_read(source, indices))
    drawn = drawn_from(before)
    if drawn or first != [digest(sample) for sample in samples]:
        cause = f"draws from {drawn[0]}'s generator" if drawn else "differs between two reads"
        if source.settings.transform_on == "device" or not has_raw_data(source.workload):
            remedy = "Give a raw_dataset that is not random and a batch_transform, and set"
        else:
            remedy = "Also set"
        raise Unsupported(
            f'data_on = "device" would freeze a random augmentation: the data set {cause}.'
            f' {remedy} transform_on = "device".'
        )
    needed = size * sum(map(_bytes, leaves(samples))) / len(samples)
    free = free_memory(source.device)
    if needed > free * _FREE_MEMORY_SHARE:
        raise Unsupported(
            f"The data set does not fit on the device: it needs about {needed / 2**30:,.1f} GiB,"
            f" and {free / 2**30:,.1f} GiB are free, of which training needs a share. Keep"
            ' data_on = "cpu", or hold it as bytes with transform_on = "device".'
        )
    return samples


def _bytes(leaf: Any) -> int:
    if isinstance(leaf, Tensor):
        return leaf.numel() * leaf.element_size()
    return int(getattr(leaf, "nbytes", sys.getsizeof(leaf)))


def _read_columns(source: Source, size: int) -> tuple[Any, list[Any]]:
    """The batch's nesting, and the whole set for each of its leaves."""
    if type(source.dataset) is TensorDataset:
        whole = [column.to(source.device).contiguous() for column in source.dataset.tensors]
        return [None] * len(whole), whole
    samples = _read(source, range(size))
    template, columns, filled = None, list[Any](), 0
    while chunk := list(itertools.islice(samples, _CHUNK_SAMPLES)):
        try:
            batch = source.collate(chunk)
        except RuntimeError as error:
            raise _Ragged from error
        fields = leaves(batch)
        if not filled:
            template = map_leaves(batch, lambda _: None)
            columns = [
                f.new_empty((size, *f.shape[1:]), device=source.device)
                if isinstance(f, Tensor)
                else []
                for f in fields
            ]
        if len(fields) != len(columns):
            raise _Ragged
        for column, field in zip(columns, fields, strict=True):
            if isinstance(column, list) and is_text(field):
                column.extend(field)
            elif _same_rows(column, field):
                column[filled : filled + len(chunk)] = field
            else:
                raise _Ragged
        filled += len(chunk)
    return template, [column[:filled] for column in columns]


def _same_rows(column: Any, field: Any) -> bool:
    return (
        isinstance(column, Tensor)
        and isinstance(field, Tensor)
        and (column.shape[1:], column.dtype) == (field.shape[1:], field.dtype)
    )

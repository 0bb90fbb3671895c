"""Feeds whose data stays on the device: the whole set, or one batch."""

import contextlib
import copy
import itertools
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trainsweep.errors import InputError, Unsupported
from trainsweep.runtime.batches import (
    channels_last,
    map_leaves,
    tensors,
    to_device,
)
from trainsweep.runtime.columns import Ragged, nested_batches
from trainsweep.runtime.datasets import fetch, is_stream
from trainsweep.runtime.derived.operations import BatchTransform
from trainsweep.runtime.randomness import generator_states
from trainsweep.training import holding
from trainsweep.training.feeds import Counted, Feed, Source
from trainsweep.training.order import Order, Pass
from trainsweep.training.packing import Packing

_BLOCK_BYTES = 16 * 2**20


def resident_feed(source: Source) -> Feed:
    size = holding.held_size(source)
    if source.workload.has_sampler:
        _indices(source.order(size), Pass(0), size)
    probed, before = holding.probe(source, size), generator_states()
    feed: Feed | None = None
    if source.workload.collate is None:
        with contextlib.suppress(Ragged):
            feed = _ColumnFeed(source, size)
    if feed is None and source.device.type == "cuda" and not tensors(probed):
        raise Unsupported(
            'data_on = "device" has nothing to move: the samples hold no tensors. Return tensors'
            " from the data set."
        )
    feed = feed or _SampleFeed(source, size)
    holding.require_no_draws(source, before)  # for samples that the probe passed over
    return feed


def _indices(order: Order, plan: Pass, size: int) -> NDArray[np.int64]:
    """The pass's samples, as rows of a copy that has `size` of them."""
    indices = order.indices(plan)
    if order.keys is None:
        return indices
    if indices.dtype == object or ((indices < -size) | (indices >= size)).any():
        raise Unsupported(
            f'data_on = "device" holds the samples 0 to {size - 1:,}, and the sampler asks for'
            ' other keys. Let it give those numbers, or keep data_on = "cpu".'
        )
    return np.asarray(indices % size)


class _ColumnFeed(Feed):
    """One tensor for each field. Many batches are gathered at once, then handed out as views."""

    def __init__(self, source: Source, size: int) -> None:
        super().__init__(source)
        self._template, self._columns = holding.read_columns(source, size)
        self._size = len(self._columns[0])
        row_bytes = sum(column[0].nbytes for column in tensors(self._columns))
        batches = _BLOCK_BYTES // max(row_bytes * source.own_batch_size, 1)
        self._block_rows = min(max(batches, 1), 256) * source.own_batch_size
        if source.settings.cuda_graph and all(
            isinstance(column, Tensor) and column.numel() and not column.requires_grad
            for column in self._columns
        ):
            example = (c.new_empty(source.batch_size, *c.shape[1:]) for c in self._columns)
            self.packing = Packing([self._laid_out(field) for field in example])

    def batches(self, plan: Pass) -> Iterator[Counted]:
        began, packing, batch_size = time.perf_counter(), self.packing, self.source.batch_size
        order = self.source.order(self._size, plan.epoch)
        indices = _indices(order, plan, self._size)
        on_device = _to_device_without_waiting(indices, self.source.device)
        full_rows = 0 if order.counts else order.size // batch_size * self.source.own_batch_size
        self.wait_seconds += time.perf_counter() - began
        block: Iterator[tuple[Any, Any]] = iter(())
        position = 0
        for begin, end, count in order.spans(plan):
            full = count == batch_size  # a rank's short batch may be the longer one
            found = next(block, None) if begin == position and full else None
            if found is None:
                began = time.perf_counter()
                ahead = min(begin + self._block_rows, full_rows) if full else 0
                rows = slice(begin, max(ahead, end))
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
            else [
                column.kind(column[i] for i in on_host[b : b + size])
                for b in range(0, len(on_host), size)
            ]
            for column in self._columns
        ]
        return zip(nested_batches(self._template, gathered), itertools.repeat((on_device,)))

    def _laid_out(self, rows: Tensor) -> Any:
        # A derived transform is fastest on channels first, and the learner lays out its result.
        derived = isinstance(self.source.workload.batch_transform, BatchTransform)
        return channels_last(rows) if self.source.settings.channels_last and not derived else rows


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
        chunks = holding.read_chunks(source, size)
        self._samples = [to_device(sample, source.device) for chunk in chunks for sample in chunk]

    def _arrivals(self, plan: Pass) -> Iterator[Counted]:
        order = self.source.order(len(self._samples), plan.epoch)
        indices = _indices(order, plan, len(self._samples))
        for begin, end, count in order.spans(plan):
            # Copies, since a collate or a loss may change its samples in place.
            samples = [map_leaves(self._samples[i], _own_copy) for i in indices[begin:end]]
            try:
                batch = self.source.collate(samples)
            except (RuntimeError, TypeError, ValueError) as error:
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
        source.begin(0)
        self._count, samples = _first_samples(source)
        self._on_host = source.collate(samples)
        self._batch = self._fresh()
        self._versions: list[tuple[Tensor, int]] | None = [
            (tensor, tensor._version) for tensor in tensors(self._batch)
        ]

    def _fresh(self) -> Any:
        copied = map_leaves(self._on_host, lambda v: v.clone() if isinstance(v, Tensor) else v)
        return to_device(copied, self.source.device)

    def _unchanged(self) -> Any:
        """The batch in new containers, and copied if steps change its tensors in place."""
        if self._versions and any(tensor._version != was for tensor, was in self._versions):
            self._batch, self._versions = self._fresh(), None
        copies = self._versions is None
        return map_leaves(self._batch, lambda v: v.clone() if copies and torch.is_tensor(v) else v)

    def _arrivals(self, plan: Pass) -> Iterator[Counted]:
        samples = self.source.epoch_samples
        batches = None if samples is None else max(samples // self._count, 1)
        for number in itertools.islice(itertools.count(1), batches):
            yield self._count, self._unchanged()
            if plan.is_cut_at(number, self.source.settings.accumulation_steps):
                return


def _own_copy(leaf: Any) -> Any:
    return leaf.clone() if isinstance(leaf, Tensor) else copy.deepcopy(leaf)


def _first_samples(source: Source) -> tuple[int, Any]:
    """The size of the loader's first batch, and what this rank collates for it."""
    if is_stream(source.dataset):
        if samples := list(itertools.islice(source.dataset, source.batch_size)):
            return len(samples), samples
    else:
        order, plan = source.order(len(source.dataset), 0), Pass(0)
        for begin, end, count in order.spans(plan):
            return count, fetch(source.dataset, order.indices(plan)[begin:end].tolist())
    raise InputError("dataset gave no batch. It is empty, or drop_last dropped it all.")

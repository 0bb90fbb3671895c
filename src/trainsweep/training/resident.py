"""Feeds whose data stays on the device: the whole set, or one batch."""

import itertools
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trainsweep.errors import InputError, Unsupported
from trainsweep.runtime.batches import (
    map_leaves,
    tensors,
    to_device,
)
from trainsweep.runtime.columns import nested_batches
from trainsweep.runtime.datasets import fetch, is_stream, length
from trainsweep.runtime.held import CHUNK_SAMPLES, Held, on_device
from trainsweep.runtime.keeping import DataGuard
from trainsweep.training.feeds import Counted, Feed, Source
from trainsweep.training.order import Order, Pass
from trainsweep.training.packing import Packing
from trainsweep.training.preparation import free_memory
from trainsweep.training.raw_data import has_raw_data

_BLOCK_BYTES = 16 * 2**20


def resident_feed(source: Source, guard: DataGuard) -> Feed:
    size = source.epoch_samples if is_stream(source.dataset) else len(source.dataset)
    if size is None:
        raise Unsupported(
            'data_on = "device" cannot hold a stream that may never end. Give the data set a'
            " __len__, or the workload steps_per_epoch."
        )
    if source.workload.has_sampler:
        _indices(source.order(size), Pass(0), size)

    def remedy() -> str:
        if source.settings.transform_on == "cpu" and has_raw_data(source.workload):
            return 'Also set transform_on = "device".'
        return (
            "Give a raw_dataset that is not random and a batch_transform, and set"
            ' transform_on = "device".'
        )

    held = Held(source.dataset, range(size), source.collate, source.device)
    held.fill(
        guard,
        free_memory(source.device),
        remedy=remedy,
        keeps_effects=not source.workload.baseline.num_workers,
        chunks=partial(_stream_chunks, source, size) if is_stream(source.dataset) else None,
    )
    return _ColumnFeed(source, held) if held.columns else _SampleFeed(source, held)


def _stream_chunks(source: Source, size: int) -> Iterator[list[Any]]:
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


class _HeldFeed(Feed):
    def __init__(self, source: Source, held: Held) -> None:
        super().__init__(source)
        self._held = held

    def in_use(self) -> dict[str, Any]:
        return super().in_use() | {"data_on": "device"}


class _ColumnFeed(_HeldFeed):
    """One tensor for each field. Many batches are gathered at once, then handed out as views."""

    def __init__(self, source: Source, held: Held) -> None:
        super().__init__(source, held)
        self._template, self._columns, self._size = held.template, held.columns, len(held)
        row_bytes = sum(column[0].nbytes for column in tensors(self._columns))
        batches = _BLOCK_BYTES // max(row_bytes * source.own_batch_size, 1)
        self._block_rows = min(max(batches, 1), 256) * source.own_batch_size
        if source.settings.cuda_graph and all(
            isinstance(column, Tensor) and column.numel() and not column.requires_grad
            for column in self._columns
        ):
            example = (c.new_empty(source.batch_size, *c.shape[1:]) for c in self._columns)
            self.packing = Packing(list(example))

    def batches(self, plan: Pass) -> Iterator[Counted]:
        began, packing, batch_size = time.perf_counter(), self.packing, self.source.batch_size
        order = self.source.order(self._size, plan.epoch)
        indices = _indices(order, plan, self._size)
        placed = on_device(indices, self.source.device)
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
                block = self._block(placed[rows], indices[rows], end - begin, full)
                found = next(block)
                self.wait_seconds += time.perf_counter() - began
            if packing:
                packing.latest = found[1]
            position = end
            yield count, found[0]

    def _block(
        self, placed: Tensor, on_host: Any, size: int, full: bool
    ) -> Iterator[tuple[Any, Any]]:
        """Each batch of these samples, with what `Packing.latest` must hold for it."""
        if self.packing and full:
            rows, *fields = self.packing.pack([c.index_select(0, placed) for c in self._columns])
            packed = zip(rows, *fields, strict=True)
            return zip(nested_batches(self._template, fields), packed, strict=True)
        gathered = [
            column.index_select(0, placed).split(size)
            if isinstance(column, Tensor)
            else [
                column.kind(column[i] for i in on_host[b : b + size])
                for b in range(0, len(on_host), size)
            ]
            for column in self._columns
        ]
        return zip(nested_batches(self._template, gathered), itertools.repeat((placed,)))


class _SampleFeed(_HeldFeed):
    def _arrivals(self, plan: Pass) -> Iterator[Counted]:
        order = self.source.order(len(self._held), plan.epoch)
        indices = _indices(order, plan, len(self._held))
        for begin, end, count in order.spans(plan):
            yield count, self._held.batch(indices[begin:end].tolist())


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

    def in_use(self) -> dict[str, Any]:
        return super().in_use() | {"reuse_batch": True}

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

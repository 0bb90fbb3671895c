"""Feeds bring batches to the device. This one uses a DataLoader; `resident.py` holds the others."""

import contextlib
import itertools
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch.utils.data import DataLoader, default_collate

from trainsweep.errors import Unsupported
from trainsweep.plan.settings import Settings
from trainsweep.runtime.batches import digest, leaves, map_leaves, to_device
from trainsweep.runtime.datasets import is_stream, length
from trainsweep.runtime.kept_workers import KeptWorkers
from trainsweep.runtime.loaders import USUAL_WAYS, options_of
from trainsweep.training.group import Group
from trainsweep.training.order import WARM_UP_EPOCH, Order, Pass
from trainsweep.training.pacing import Pacer
from trainsweep.training.packing import Packing
from trainsweep.training.reading import without_workers
from trainsweep.training.sampling import Sampling, set_epoch
from trainsweep.training.workers import CountingCollate, read, worker_options
from trainsweep.training.workload import Workload

Counted = tuple[int, Any]
"""A batch, after the number of samples that went into it on all ranks."""


@dataclass(frozen=True, kw_only=True)
class Source:
    """The data as one case reads it."""

    workload: Workload
    settings: Settings
    batch_size: int
    device: torch.device
    seed: int
    group: Group
    _begun: list[int] = field(default_factory=list, init=False, compare=False)

    @property
    def own_batch_size(self) -> int:
        """This rank's part of a full batch."""
        return len(self.group.shard(self.batch_size))

    @property
    def dataset(self) -> Any:
        raw = self.settings.transform_on == "device"
        return self.workload.raw_dataset if raw else self.workload.dataset

    @property
    def collate(self) -> Callable[[list[Any]], Any]:
        return self.workload.collate or default_collate

    @property
    def epoch_samples(self) -> int | None:
        """The samples in one epoch, or None for a stream of unknown length."""
        size, steps = length(self.dataset), self.workload.steps_per_epoch
        if size is not None and self.workload.has_sampler:  # whose epochs may differ: the latest
            return self.order(size).samples
        sizes = [] if size is None else [self.order(size).samples]
        return min([*sizes, steps * self.batch_size] if steps else sizes, default=None)

    @property
    def epoch_updates(self) -> int | None:
        """The updates in one epoch, or None for a stream of unknown length."""
        if (samples := self.epoch_samples) is None:
            return None
        return -(-self.order(samples).batches // self.settings.accumulation_steps)

    def begin(self, epoch: int) -> None:
        """Tell the data set the epoch, unless that is the last one that it was told."""
        if self._begun != [epoch]:
            self._begun[:] = [epoch]
            set_epoch(self.dataset, epoch)

    @property
    def is_shuffled(self) -> bool:
        """Whether each part of an epoch is known to hold a random choice of samples."""
        return self.workload.shuffle and not (is_stream(self.dataset) or self.workload.has_sampler)

    @property
    def sizes_vary(self) -> bool:
        """Whether a batch sampler gives most batches another size than `batch_size`."""
        counts = self.workload.batch_sampler and self.order(len(self.dataset)).counts
        return bool(counts and 2 * counts.count(self.batch_size) < len(counts))

    def with_other(self, workload: Workload, settings: Settings) -> "Source":
        """The same data by another way. Its sampler goes on where it was."""
        other = replace(self, workload=workload, settings=settings)
        vars(other)["_sampling"] = self._sampling
        other._begun[:] = self._begun if other.dataset is self.dataset else []
        return other

    @cached_property
    def _sampling(self) -> Sampling:
        return Sampling(self.workload, self.batch_size, self.seed, self.device)

    def order(self, size: int, epoch: int | None = None) -> Order:
        """The order for a data set of this size. A sampler's is that of `epoch`, or the latest."""
        order = Order(
            size=size,
            batch_size=self.batch_size,
            accumulation=self.settings.accumulation_steps,
            shuffle=self.is_shuffled,
            drop_last=self.workload.drop_last,
            seed=self.seed,
            group=self.group,
        )
        if not self.workload.has_sampler:
            return order
        draw = self._sampling.draw(epoch)
        counts = draw.counts or [0]
        even = set(counts[:-1]) <= {self.batch_size} and counts[-1] <= self.batch_size
        return replace(order, size=len(draw.keys), keys=draw.keys, counts=None if even else counts)


class Feed:
    depth = 0
    """How many batches it may have ready ahead of the loop."""
    start_method: str | None = None
    packing: Packing | None = None
    """How its full batches lie in memory, if each is one row of bytes."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.wait_seconds = 0.0
        """The time that the host has spent waiting for batches."""
        self.repeats_samples = False
        """Whether each worker was seen to send the whole stream."""
        self.notes: set[str] = set()
        """What batches that decode themselves had to say."""

    def in_use(self) -> dict[str, Any]:
        """How its batches arrive, by setting."""
        on = self.source.settings.transform_on
        return {**USUAL_WAYS, "batch_size": self.source.batch_size, "transform_on": on}

    def batches(self, plan: Pass) -> Iterator[Counted]:
        arrivals = self._arrivals(plan)
        while True:
            began = time.perf_counter()
            arrival = next(arrivals, None)
            self.wait_seconds += time.perf_counter() - began
            if arrival is None:
                return
            yield arrival[0], self._deliver(arrival[1])

    def _arrivals(self, plan: Pass) -> Iterator[Counted]:
        raise NotImplementedError

    def _deliver(self, batch: Any) -> Any:
        """Move a batch to the device. A copy waits for the GPU, so it is not in `wait_seconds`."""
        return batch


class LoaderFeed(Feed):
    def __init__(self, source: Source, pacer: Pacer, allows: Callable[[str, str], bool]) -> None:
        super().__init__(source)
        settings = source.settings
        self._pacer, self._allows = pacer, allows
        self._kept: KeptWorkers | None = None
        self._decodes: bool | None = None
        self._pinning_checked = not settings.pin_memory
        self._copies_checked = settings.num_workers < 2
        # With its own generator, the loader leaves the model's random numbers (dropout) alone.
        self._generator = torch.Generator()
        options = worker_options(settings.num_workers, source.workload.worker_init_fn)
        if settings.num_workers:
            self.depth = settings.num_workers * settings.prefetch_factor
            self.start_method = options["multiprocessing_context"]
            options["prefetch_factor"] = settings.prefetch_factor
            options["persistent_workers"] = settings.persistent_workers
        self._sampler: _Sampler | None = None
        if is_stream(source.dataset):
            options |= {"batch_size": source.batch_size, "drop_last": source.workload.drop_last}
        else:
            self._sampler = options["batch_sampler"] = _Sampler()
        self._loader = DataLoader(
            source.dataset,
            collate_fn=CountingCollate(source.collate),
            pin_memory=settings.pin_memory,
            generator=self._generator,
            **options,
        )

    def _arrivals(self, plan: Pass) -> Iterator[Counted]:
        source = self.source
        self._generator.manual_seed(hash((source.seed, plan.epoch, source.group.rank)) % 2**63)
        if self._loader.persistent_workers:
            self._keep_workers(plan.epoch)
        if self._sampler is not None:
            self._sampler.begin(source.order(len(source.dataset), plan.epoch), plan)
        alone = not source.settings.num_workers
        with without_workers(source.workload) if alone else contextlib.nullcontext():
            if self._sampler is None:
                yield from self._stream(plan)
            else:
                for _, batch in read(self._loader):
                    yield self._sampler.counts.popleft(), batch

    def in_use(self) -> dict[str, Any]:
        return options_of(self._loader) | super().in_use()

    def _keep_workers(self, epoch: int) -> None:
        loader, workload = self._loader, self.source.workload
        if self._kept is not None and self._kept.may_stay(loader, self._allows):
            self._kept.renew(loader, epoch % WARM_UP_EPOCH)
            return
        self._kept = KeptWorkers(loader.num_workers, workload.collate, workload.worker_init_fn)
        start = worker_options(loader.num_workers, self._kept.worker_init_fn)["worker_init_fn"]
        loader._iterator, loader.worker_init_fn = None, start

    def _stream(self, plan: Pass) -> Iterator[Counted]:
        first = None
        arrivals = itertools.islice(read(self._loader), self.source.workload.steps_per_epoch)
        for number, arrival in enumerate(arrivals, start=1):
            if not self._copies_checked and number == 1:
                first = digest(arrival)
            elif not self._copies_checked:
                self._copies_checked = True
                self.repeats_samples = digest(arrival) == first
            yield arrival
            if plan.is_cut_at(number, self.source.settings.accumulation_steps):
                return

    def _deliver(self, batch: Any) -> Any:
        pinned = self.source.settings.pin_memory
        if not self._pinning_checked:
            self._pinning_checked = True
            if not any(hasattr(leaf, "pin_memory") for leaf in leaves(batch)):
                raise Unsupported("pin_memory has no effect: the batch holds no tensor to pin.")
        if self._decodes is None:
            self._decodes = any(hasattr(leaf, "decode_on") for leaf in leaves(batch))
        if self._decodes:  # before the wait, so that it overlaps with the step that still runs
            batch = map_leaves(batch, self._decoded)
        if not pinned:
            self._pacer.before_blocking_call()
        return to_device(batch, self.source.device, non_blocking=pinned)

    def _decoded(self, leaf: Any) -> Any:
        decode = getattr(leaf, "decode_on", None)
        return decode(self.source.device, self.notes) if decode else leaf


class _Sampler:
    def __init__(self) -> None:
        self.counts: deque[int] = deque()
        """The sizes of the batches that were asked for and have not arrived."""

    def begin(self, order: Order, plan: Pass) -> None:
        self._order, self._plan = order, plan

    def __iter__(self) -> Iterator[list[Any]]:
        self.counts.clear()
        indices = self._order.indices(self._plan)
        for begin, end, count in self._order.spans(self._plan):
            self.counts.append(count)
            yield indices[begin:end].tolist()

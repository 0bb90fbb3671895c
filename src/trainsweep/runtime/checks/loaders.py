"""Comparing two ways of reading a script's loader, by the same samples."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch.utils.data import DataLoader

from trainsweep.errors import Unsupported
from trainsweep.runtime.caches.samples import SampleCache
from trainsweep.runtime.checks import reads, streams
from trainsweep.runtime.checks.finding import CannotTell
from trainsweep.runtime.datasets import CachedSamples, is_stream, length
from trainsweep.runtime.loaders import USUAL_WAYS, sampler_copy, with_options
from trainsweep.runtime.randomness import drawn_from, generator_states, generators_kept
from trainsweep.runtime.stand_in import Room, StandIn

_CPU = torch.device("cpu")


class LoaderComparison:
    """A side with workers reads at once: later, they would inherit files that this process opened.

    The other sides read last, when they can disturb nothing.
    """

    def __init__(
        self, loader: Any, sides: Sequence[Mapping[str, Any]], room: Room, samples: int
    ) -> None:
        """`sides` are the case's settings of the data, and the baseline's."""
        self._loader, self._sides, self._room, self._samples = loader, sides, room, samples
        self._loaded = sides[0].get("transform_on") == sides[1].get("transform_on")
        self._workers = [side.get("num_workers", loader.num_workers) for side in sides]
        self._found: dict[int, Any] = {}
        for number, side in enumerate(sides):
            if side.get("data_on") != "device" and self._workers[number]:
                self._read(number)

    def compare(self) -> None:
        for number in {0, 1} - set(self._found):
            self._read(number)
        loader, found, wanted = self._loader, self._found[0], self._found[1]
        for side in (found, wanted):
            if isinstance(side, (CannotTell, Unsupported)):
                raise CannotTell(str(side))
            if isinstance(side, Exception):
                raise CannotTell(f"reading its samples again raises {side!r}")
        remedy = reads.SHARED_FILES
        if not self._loaded or self._sides[0].get("data_on") != self._sides[1].get("data_on"):
            remedy = "Keep the script's own loader."
        if is_stream(loader.dataset):
            workers = self._workers[0], self._workers[1]
            slack = loader.batch_size * max(workers) if loader.drop_last else 0
            size = length(loader.dataset) if loader.batch_size else None
            streams.compare_streams(
                found, wanted, remedy, length=size, workers=workers, slack=slack
            )
            return
        before = generator_states()
        if not loader.worker_init_fn:
            loader.dataset[self._groups[0][0]]
        draws = bool(drawn_from(before))
        reads.compare_fields(found, wanted, remedy, draws=draws, loaded=self._loaded)

    def _read(self, number: int) -> None:
        loader = with_options(self._loader, self._sides[number], generator=None)
        loader.__class__ = DataLoader  # a framework's own would move batches, or count epochs
        try:
            with generators_kept(_CPU):
                read = _read_stream if is_stream(loader.dataset) else partial(self._fields, number)
                self._found[number] = read(loader)
        except Exception as error:
            self._found[number] = error

    @cached_property
    def _groups(self) -> reads.Groups:
        if self._loader.batch_sampler is None:
            raise CannotTell("its data set makes its own batches")
        with generators_kept(_CPU):
            batches = iter(sampler_copy(self._loader))
            first = next(batches)
            keys = itertools.chain(first, itertools.chain.from_iterable(batches))
            return reads.in_groups(list(itertools.islice(keys, self._samples)), len(first))

    def _fields(self, number: int, loader: Any) -> Any:
        groups, side = self._groups, self._sides[number]
        ways = [key for key, usual in USUAL_WAYS.items() if side.get(key, usual) != usual]
        keys = [key for group in groups for key in group]
        stand_in = StandIn(loader, ways, self._room, keys) if ways else None

        dataset = stand_in.dataset if stand_in else loader.dataset
        if side.get("cache_samples"):  # each sample is read several times, so most are hits
            dataset = CachedSamples(dataset, SampleCache(loader, self._room.free_host_bytes))

        def epoch(_: int) -> Iterable[Any]:
            return map(stand_in.finish, stand_in.start(loader, iter)) if stand_in else loader

        def feeder(batches: reads.Groups) -> Any:
            vars(loader).update(batch_sampler=batches, dataset=dataset)
            return epoch

        copies = [] if self._loaded else reads.copies_of(groups)
        workers = loader.num_workers if not stand_in or stand_in.needs_workers else 0
        return reads.read_fields(feeder, groups, copies, workers)


def _read_stream(loader: Any) -> list[streams.StreamEpoch]:
    is_batched = loader.batch_size is not None
    loader.collate_fn = partial(streams.with_hashes, loader.collate_fn) if is_batched else _alone
    return streams.read_stream(lambda _: loader, length(loader.dataset) if is_batched else None)


def _alone(item: Any) -> streams.Arrival:
    return 1, item, []

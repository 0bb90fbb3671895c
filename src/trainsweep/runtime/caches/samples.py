"""Keeping the fixed part of each sample's read: all that comes before its first random step."""

from __future__ import annotations

import contextlib
import multiprocessing
import random
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, get_worker_info

from trainsweep.errors import Unsupported
from trainsweep.runtime.batches import digest
from trainsweep.runtime.caches.first_draw import trace_read
from trainsweep.runtime.caches.reading import SplitPlaces, SplitRead
from trainsweep.runtime.caches.shared_store import Packer, SharedStore
from trainsweep.runtime.datasets import is_stream, length
from trainsweep.runtime.files import Files, are_unchanged
from trainsweep.runtime.keeping import DataGuard, Impure, changes_data
from trainsweep.runtime.places import is_users

MEMORY_SHARE = 0.25  # of what is free
_PROBED_SAMPLES = 6


class _EndOfFixedPart(BaseException):
    """Ends a read there, past any `except` of the data set's."""


def require_single_samples(loader: Any) -> None:
    dataset = loader.dataset
    if is_stream(dataset) or loader.batch_sampler is None or not length(dataset):
        raise Unsupported("Its data set is a stream, or makes its own batches.")
    while type(dataset) is Subset:
        dataset = dataset.dataset
    if getattr(dataset, "__getitems__", None):
        raise Unsupported("Its data set reads whole batches, through __getitems__.")


def probed_keys(dataset: Any) -> list[int]:
    return sorted({int(key) for key in np.linspace(0, len(dataset) - 1, _PROBED_SAMPLES)})


class SampleCache:
    def __init__(self, loader: Any, free_bytes: int) -> None:
        """Finds the fixed part, and compares hits with misses. Raises `Unsupported` or `Impure`."""
        require_single_samples(loader)
        context = loader.multiprocessing_context
        if (context or multiprocessing).get_start_method(
            allow_none=False
        ) != "fork" and loader.num_workers:
            raise Unsupported("Its workers are not forked, so they would not share a cache.")
        if loader.num_workers and changes_data(loader.worker_init_fn):
            raise Unsupported("Its worker_init_fn may give each worker other data.")
        self._dataset, self._count = loader.dataset, len(loader.dataset)
        self._whole, self._packer = DataGuard(self._dataset), Packer()
        self.is_stale = False
        keys = probed_keys(self._dataset)
        if self._whole.has_iterator:
            raise Impure("takes values from an iterator")
        with self._whole.undone():
            ways = [trace_read(self._dataset, key, self._whole.draws).levels for key in keys]
        self._splits = SplitPlaces([levels for levels in ways if levels])
        owners = (level.owner for levels in ways for level in levels if _is_method(level.code))
        self._packer.known = {id(owner): owner for owner in (self._dataset, *owners)}
        self.guard = DataGuard(self._dataset, apart=self._splits.random_steps(), counts_draws=False)
        with self._whole.undone():
            fixed = partial(self._read_fixed_parts, keys[:2])
            self.guard.read(fixed, lambda: None, keeps_effects=False)
        sizes = list(filter(None, map(self._compare, keys)))
        if not sizes:
            own = (o for levels in ways for o in levels if is_users(o.code.co_filename))
            at = next((f", at {PurePath(o.code.co_filename).name}:{o.line}," for o in own), "")
            raise Unsupported(
                f"Its first random step{at} cannot be parted from what comes before it."
            )
        self._packer.learns, most = False, int(free_bytes * MEMORY_SHARE)
        self.fit_share = min(most * len(sizes) / (self._count * sum(sizes)), 1.0)
        self._least_bytes = min(sizes)
        self.store = SharedStore(self._count, most)

    def names_kept(self, first_line: int | None) -> tuple[str, list[str]] | None:
        """The index and the kept variables of this line's `__getitem__`, if the split is in it."""
        for code, split in self._splits.functions.items():
            is_read = (code.co_name, code.co_firstlineno) == ("__getitem__", first_line)
            if is_read and split.names and not split.goes_deeper:
                return code.co_varnames[1], split.names
        return None

    def read(self, keys: Sequence[Any]) -> list[Any]:
        """A script without workers sees its own changes at once, so those are looked for first."""
        if not self.is_stale and get_worker_info() is None:
            self.is_stale = self.guard.changed_lately(keys)
        return [self._dataset[key] if self.is_stale else self._sample(key) for key in keys]

    def _sample(self, key: Any) -> Any:
        if not (isinstance(key, (int, np.integer)) and 0 <= key < self._count):
            return self._dataset[key]
        if packed := self.store.get(int(key)):
            marks, kept = self._packer.unpack(packed)
            if are_unchanged(marks):
                return SplitRead(self._splits, kept, _ignore).sample(self._dataset, key)
        if self.store.free_bytes < self._least_bytes:
            return self._dataset[key]
        return self._miss(key, partial(self.store.put, int(key)))

    def _miss(self, key: Any, put: Callable[[bytes], None]) -> Any:
        """Read it whole. Its fixed part is kept only if that drew nothing, this time too."""
        before, files = self._whole.draws(), Files()

        def done(kept: list[Any]) -> None:
            if self._whole.draws() == before and not (files.unbounded or asked):
                with contextlib.suppress(Exception):  # what cannot be packed is not kept
                    put(self._packer.pack((files.marks(), kept)))

        with files.noting(), self._whole.noting_chance() as asked:
            return SplitRead(self._splits, None, done).sample(self._dataset, key)

    def _read_fixed_parts(self, keys: Sequence[int]) -> None:
        def stop(_: Any) -> None:
            raise _EndOfFixedPart

        for key in keys:
            with contextlib.suppress(_EndOfFixedPart):
                SplitRead(self._splits, None, stop).sample(self._dataset, key)

    def _compare(self, key: int) -> int:
        """Require that a hit gives and draws what a plain read does. Returns its bytes."""
        packed: list[bytes] = []
        with self._whole.undone():
            random.random(), np.random.random(), torch.rand(1)  # noqa: NPY002 - a miss is at another time
            self._miss(key, packed.append)
        if not packed:
            return 0
        found = []
        for kept in (None, self._packer.unpack(packed[0])[1]):
            with self._whole.undone():
                hit = SplitRead(self._splits, kept, _ignore).sample
                sample = hit(self._dataset, key) if kept else self._dataset[key]
                found.append((digest(sample), self._whole.draws()))
        if found[0] != found[1]:
            raise Impure("gives another sample when its fixed part is kept")
        return len(packed[0])


def _is_method(code: Any) -> bool:
    return bool(code.co_varnames[:1] == ("self",))


def _ignore(_: Any) -> None:
    pass

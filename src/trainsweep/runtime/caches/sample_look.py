"""How much of a sample's read is the same in every epoch."""

from __future__ import annotations

import contextlib
import itertools
import json
import mmap
import statistics
from collections.abc import Sequence
from functools import wraps
from time import perf_counter
from typing import Any, NamedTuple

from torch.utils.data._utils.fetch import _MapDatasetFetcher

from trainsweep.errors import Unsupported
from trainsweep.runtime.caches.first_draw import trace_read
from trainsweep.runtime.caches.samples import probed_keys, require_single_samples
from trainsweep.runtime.keeping import DataGuard
from trainsweep.runtime.randomness import draws_with
from trainsweep.runtime.state import State

_WORTH_KEEPING_SECONDS = 60e-6  # a hit takes about a third of this
_MOST_READS, _TRACED_READS = 8, 2
_ROOM_BYTES, _MOST_LOADERS = 4096, 4
_rooms: dict[int, mmap.mmap] = {}
"""By a data set's id: where the process that looked at it, perhaps a worker, leaves its finding."""


class FixedPart(NamedTuple):
    share: float
    """Of a read's time. 0 where keeping it would gain nothing."""
    seconds: float
    is_random: bool
    place: list[Any] | None
    """The user's own line at which the first number is drawn."""
    first_line: int | None
    """Of that line's function."""


def look_at(dataset: Any, keys: Sequence[Any]) -> tuple[list[Any], FixedPart]:
    """Read each of these samples once, in order."""
    samples, seconds, before = [], [], draws_with(())
    timed, traced = keys[:-_TRACED_READS], keys[-_TRACED_READS:]
    for key in timed:
        began = perf_counter()
        samples.append(dataset[key])
        seconds.append(perf_counter() - began)
    usual = statistics.median_low(seconds or [0.0])
    if usual < _WORTH_KEEPING_SECONDS:
        samples += [dataset[key] for key in traced]
        return samples, FixedPart(0, usual, draws_with(()) != before, None, None)
    state = State(dataset, counts_draws=False)
    reads = [trace_read(dataset, key, lambda: draws_with(state.generators)) for key in traced]
    read = min(reads, key=lambda own: own.fixed_share)
    level, share = read.users_level, read.fixed_share
    # A data set that changes itself may well have a cache of its own.
    is_worth = share * usual >= _WORTH_KEEPING_SECONDS and not state.changed()
    return [*samples, *(own.sample for own in reads)], FixedPart(
        share * is_worth,
        share * usual,
        bool(read.levels),
        [level.code.co_filename, level.line] if level else None,
        level.code.co_firstlineno if level else None,
    )


def fixed_part(loader: Any, *, may_read: bool) -> FixedPart | None:
    """From a few reads of its own, or else from what `look_in_passing` has seen."""
    with contextlib.suppress(Exception):
        if not may_read:
            return FixedPart(*json.loads(_rooms[id(loader.dataset)][:]))
        require_single_samples(loader)
        guard, keys = DataGuard(loader.dataset), probed_keys(loader.dataset)
        with guard.undone():
            return None if guard.has_iterator else look_at(loader.dataset, keys)[1]
    return None


def look_in_passing(loader: Any) -> None:
    """Look at one of the script's own batches, in whichever process reads it. No read is added."""
    try:
        require_single_samples(loader)
    except Unsupported:
        return
    key, fetch, turns = id(loader.dataset), _MapDatasetFetcher.fetch, itertools.count()
    if key in _rooms or len(_rooms) >= _MOST_LOADERS:
        return
    room = _rooms[key] = mmap.mmap(-1, _ROOM_BYTES)

    @wraps(fetch)
    def looking(fetcher: Any, keys: Any) -> Any:
        is_due = id(fetcher.dataset) == key and not room[0] and len(keys) > _TRACED_READS
        if not (is_due and next(turns)):  # the first reads open files and import modules
            return fetch(fetcher, keys)  # type: ignore[no-untyped-call]
        room[0] = ord(" ")
        samples, part = look_at(fetcher.dataset, keys[:_MOST_READS])
        with contextlib.suppress(IndexError):
            room[1:] = json.dumps(part).encode().ljust(_ROOM_BYTES - 1)
        return fetcher.collate_fn(samples + [fetcher.dataset[own] for own in keys[_MOST_READS:]])

    _MapDatasetFetcher.fetch = looking  # type: ignore[method-assign]

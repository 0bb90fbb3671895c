"""Whether data that is kept is still what reading it again would give.

It is while all that produced it is unchanged, and while reading is a function of that alone.
"""

from __future__ import annotations

import contextlib
import math
import operator
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import Subset

from trainsweep.runtime.chance import NAMES, chance_in, noting_chance
from trainsweep.runtime.datasets import fetch, is_stream
from trainsweep.runtime.files import Files
from trainsweep.runtime.randomness import drawn_from, draws_with, generator_states, generators_kept
from trainsweep.runtime.rows import Check, check_of
from trainsweep.runtime.state import State, instructions

_CALL: Any = partial.__call__
_CPU = torch.device("cpu")
_SHARE_OF_TIME = 0.002  # for whole comparisons within an epoch
_READERS_IN_C = ("imread", "read_file", "from_file", "get_tensor", "memory_map")
_MOST_NAMED_PATHS = 256
_PATH_TYPES = (str, type(Path()))
_QUICK_SECONDS = 0.0005  # a whole comparison that takes less is made for each batch
_FIRST_LOOKS, _MOST_TABLES = 3, 16
USES_ITERATOR = "takes values from an iterator"


class Impure(Exception):
    """A read depends on more than its keys. The message completes 'the data set ...'."""


class DataGuard:
    """Watches data sets and functions, from the moment that it is made."""

    def __init__(self, *roots: Any, **options: Any) -> None:
        """`options` are those of `State`."""
        self._roots, self._options = roots, options
        self._state, self._files = State(*roots, **options), Files()
        self._next_look, self._quickest, self._looks = 0.0, math.inf, 0
        self._rows: list[Check] | None = None
        self._seen: list[Any] = []

    @property
    def doubt(self) -> str | None:
        """Why a change could go unseen, as a clause."""
        hidden = self._state.unbounded or self._files.unbounded
        return hidden and f"the data depends on {hidden}, whose changes cannot be seen"

    @property
    def has_generators(self) -> bool:
        return bool(self._state.generators)

    @property
    def has_tables(self) -> bool:
        return bool(self._state.tables)

    @property
    def has_iterator(self) -> bool:
        return self._state.has_iterator

    def changed(self) -> bool:
        began = time.monotonic()
        found = self._state.changed() or self._files.changed()
        self._quickest = min(self._quickest, took := time.monotonic() - began)
        self._next_look = 0.0 if self._quickest < _QUICK_SECONDS else began + took / _SHARE_OF_TIME
        return found

    def joined(self, wider: DataGuard | None) -> DataGuard:
        """A guard of the other's objects, and of this one's files."""
        if wider is not None:
            wider._files = self._files
        return wider or self

    def noting_chance(self) -> contextlib.AbstractContextManager[set[str]]:
        return noting_chance(follows_calls=self._state.mentions(NAMES))

    def draws(self) -> tuple[Any, ...]:
        return draws_with(self._state.generators)

    def files_changed(self) -> bool:
        return self._files.changed()

    def changed_lately(self, keys: Sequence[Any]) -> bool:
        """For each batch: a look at its own rows, and at all as often as that costs little.

        All is compared for the first batches too, which shows a loop that writes in each step.
        """
        self._looks += 1
        if (self._looks <= _FIRST_LOOKS or time.monotonic() > self._next_look) and self.changed():
            return True
        # Unless something differs, this calls no Python: a CUDA graph's whole step has few calls.
        state, (views, getters) = self._state, self._state.glance
        seen = self._seen
        self._seen = [*map(len, views), *chain.from_iterable(views), *map(_CALL, getters)]
        is_same = len(seen) == len(self._seen) and all(map(operator.is_, seen, self._seen))
        if (state.has_arrays or not is_same) and state.visibly_changed():
            return True
        if self._files.is_watching and self._files.has_events():
            return True
        if self._rows is None:
            self._rows = [check_of(table) for table in state.tables[:_MOST_TABLES]]
        rows = _rows_of(self._roots, keys) if self._rows else []
        return bool(rows) and any(changed(rows) for changed in self._rows)

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        """Leave no trace of the block's reads, in the data set or in any generator."""
        try:
            with generators_kept(_CPU):
                yield
        finally:
            if self._state.changed():
                self._state.undo()

    def read(
        self, some: Callable[[], Any], whole: Callable[[], Any], *, keeps_effects: bool
    ) -> None:
        """Read `some` samples, then the `whole` data set. Raises `Impure` if they could differ.

        With `keeps_effects`, a cache that this fills stays, as it would after the script's reads.
        """
        if self.has_iterator:
            raise Impure(USES_ITERATOR)
        before = generator_states()
        with self.undone():
            with self._files.noting():
                some()
                reads_files, in_c, given = _reads_and_requires_no_chance(some)
                for read in (some, whole):
                    with self.noting_chance() as asked:
                        read()
                    if asked:
                        raise Impure(min(asked))
                    self._require_no_draws(before)
                    settled = self.require_settled(some)
            paths = (settled or self._state).paths
            unopened = self._files.note_beside(given)  # C opens files without notice
            unseen = in_c or unopened or (reads_files and not self._files)
            self._files.note_named(paths if unseen else paths[:_MOST_NAMED_PATHS], within=unseen)
            if in_c and not self._files:
                self._files.unbounded = "files that only C code knows"
            self._files.keep()
            if settled is not None and keeps_effects:
                self._state = settled
            elif settled is not None:
                self._state.unbounded = settled.unbounded

    def require_settled(self, read: Callable[[], Any]) -> State | None:
        """Refuse reads that keep changing the state. Returns it if they only filled a cache."""
        if not self._state.changed():
            return None
        settled = State(*self._roots, **self._options)
        read()
        if settled.changed():
            raise Impure("changes itself at each read")
        return settled

    def _require_no_draws(self, before: dict[str, bytes]) -> None:
        if drawn := drawn_from(before):
            raise Impure(f"draws from {drawn[0]}'s generator")
        if any(generator.changed() for generator in self._state.generators):
            raise Impure("draws from a generator of its own")


def _reads_and_requires_no_chance(read: Callable[[], Any]) -> tuple[bool, bool, set[str]]:
    """Refuse a read that asks the clock, the system's entropy or its process's seed.

    Returns whether it read a file, whether it called one of the known readers in C, and the texts
    that its functions were given.
    """
    asked, names, given = [], set(), set[str]()

    def note(frame: Any, event: str, called: Any) -> None:
        names.add(called.__name__ if event == "c_call" else frame.f_code.co_name)
        if event == "call":
            given.update(str(v) for v in frame.f_locals.values() if type(v) in _PATH_TYPES)
        if reason := chance_in(frame, event, called):
            asked.append(reason)

    own, before = sys.getprofile(), _system_reads()
    sys.setprofile(note)
    try:
        read()
    finally:
        sys.setprofile(own)
    if asked:
        raise Impure(asked[0])
    middle, after = _system_reads(), _system_reads()
    reads_files = not before or middle - before > after - middle
    return reads_files, not names.isdisjoint(_READERS_IN_C), given


def _rows_of(roots: Sequence[Any], keys: Sequence[Any]) -> list[int]:
    """The samples' numbers, also in the data set that a `Subset` is part of."""
    dataset = roots[0]
    try:
        rows = found = list(map(operator.index, keys))
    except TypeError:
        return []
    while isinstance(dataset, Subset):
        rows, dataset = [int(dataset.indices[row]) for row in rows], dataset.dataset
        found = found + rows
    return found


def _system_reads() -> int:
    """How often this thread has read from a file, or 0 where that is not counted."""
    try:
        return int(Path("/proc/thread-self/io").read_text().split()[5])
    except OSError:
        return 0


def workers_doubt(
    dataset: Any, collate: Any, init: Any, counts: Sequence[int], keys: Sequence[Any]
) -> str | None:
    """Why going from one of these counts of workers to the other could change the batches."""
    if is_stream(dataset):
        return "the workers of a stream decide which samples come, and in which order"
    if not all(counts) and changes_data(init):
        return "only workers run its worker_init_fn"
    guard = DataGuard(dataset, collate)
    if guard.has_iterator:
        return f"the data set {USES_ITERATOR}, and each worker gets a copy of that"
    if guard.has_generators and not (init and all(counts)):
        return "the data set has a generator of its own, and each worker gets a copy of that"
    try:
        with guard.undone():
            if keys:
                collate(fetch(dataset, keys))
                guard.require_settled(lambda: collate(fetch(dataset, keys)))
    except Impure as impure:
        return f"the data set {impure}, and each worker has a copy of it"
    except Exception:  # the loader will meet the error itself, unless it needs its workers
        return None
    return None


def changes_data(worker_init_fn: Any) -> bool:
    """Whether a `worker_init_fn` may do more than seed the global generators."""
    code = getattr(getattr(worker_init_fn, "func", worker_init_fn), "__code__", None)
    if code is None:
        return worker_init_fn is not None
    stores = ("STORE_ATTR", "STORE_GLOBAL", "STORE_SUBSCR", "STORE_DEREF")
    return any(s.opname in stores or s.argval == "dataset" for s in instructions(code))

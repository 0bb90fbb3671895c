"""Reading a script's training loader in another way, with the batches that its own way would give.

Each pass reads a copy of the loader. The script's own keeps its options, and draws the order.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from trainsweep.errors import Unsupported
from trainsweep.runtime.caches.samples import SampleCache
from trainsweep.runtime.datasets import CachedSamples, fetch, is_stream
from trainsweep.runtime.keeping import DataGuard, Impure, workers_doubt
from trainsweep.runtime.kept_workers import KeptWorkers
from trainsweep.runtime.loaders import USUAL_WAYS, options_of, sampler_copy, with_options
from trainsweep.runtime.stand_in import Room, StandIn

EACH_EPOCH = "The data set changes in each epoch."
WITHIN_EPOCH = "The data set changes within an epoch."


class Feeding:
    """One loader over all its passes, even if the script builds it anew for each."""

    def __init__(
        self,
        wanted: Mapping[str, Any],
        room: Room,
        allows: Callable[[str, str], bool],
        refusals: dict[str, str],
    ) -> None:
        """`allows` and `refusals` are those of an optimisation's `Run`."""
        self._wanted, self._room, self._allows, self._refusals = wanted, room, allows, refusals
        self.stand_in: StandIn | None = None
        self.cache: SampleCache | None = None
        self._guard: DataGuard | None = None
        self._own: Any = None
        self._loader: Any = None
        """The copy that is read."""
        self._parts: tuple[Any, ...] = ()
        self._kept: KeptWorkers | None = None
        self._passes = self._changes_in_a_row = 0
        self._is_stale = False

    @property
    def _chosen(self) -> dict[str, Any]:
        return {key: value for key, value in self._wanted.items() if key not in self._refusals}

    @property
    def _ways(self) -> list[str]:
        return [key for key, usual in USUAL_WAYS.items() if self._chosen.get(key, usual) != usual]

    def in_use(self) -> dict[str, Any]:
        """By setting. Workers that a stand-in makes needless are given as they would be."""
        ways = {key: self._wanted[key] for key in self._ways if self.stand_in}
        return {**options_of(self._loader), **USUAL_WAYS, **ways}

    def prepare(self, own: Any) -> Any:
        """Return the loader that the coming pass reads."""
        parts = own.dataset, own.collate_fn, own.worker_init_fn, own.num_workers
        is_same = bool(self._parts) and all(a is b for a, b in zip(parts, self._parts))
        if is_same and self._guard is not None:
            # The script's own persistent workers would never see a change in this process.
            is_blind = own.persistent_workers and own is self._own
            is_same = not (self._guard.files_changed() if is_blind else self._guard.changed())
        self._changes_in_a_row = 0 if is_same or not self._parts else self._changes_in_a_row + 1
        if self._changes_in_a_row > 1:  # then keeping costs more than it saves
            keeps = [] if own.persistent_workers else ["persistent_workers"]
            self._refuse([*self._ways, *keeps, "cache_samples"], EACH_EPOCH)
        goes_on = is_same and not self._is_stale and (self._kept or own is self._own)
        iterator = self._loader._iterator if goes_on else None
        if not is_same or self._is_stale:
            self._begin_anew(own)
        self._passes = self._passes + 1 if own is self._own else 1
        self._own, self._parts, self._is_stale = own, parts, False
        self._copy(own, iterator)
        return self._loader

    def start(self, start: Callable[[Any], Any]) -> Any:
        """Given `DataLoader.__iter__`, start the pass."""
        loader = self._loader
        draws = self._passes == 1 or not self._own.persistent_workers
        if self._kept is not None and loader._iterator is not None:
            self._kept.renew(loader)
        return self.stand_in.start(loader, start, draws=draws) if self.stand_in else start(loader)

    def finish(self, batch: Any, keys: Sequence[Any] | None) -> Any:
        """The batch for the script. Its own loader, if it has no workers, sees changes at once."""
        own = self._own
        if self.cache is not None and not self._loader.num_workers:  # it looks before it reads
            if self.cache.is_stale:
                self._refuse(["cache_samples"], WITHIN_EPOCH)
                self._is_stale = True
            return batch
        if self._guard is not None and not own.num_workers and not self._is_stale:
            if keys is not None and not is_stream(own.dataset):
                self._is_stale = self._guard.changed_lately(keys)
            if self._is_stale:
                self._refuse(
                    [*self._ways, "num_workers", "persistent_workers", "cache_samples"],
                    WITHIN_EPOCH,
                )
        if self._is_stale and keys is not None:
            return own.collate_fn(fetch(own.dataset, keys))
        return self.stand_in.finish(batch) if self.stand_in else batch

    def _refuse(self, settings: Sequence[str], reason: str) -> None:
        for key in settings:
            if key in self._wanted:
                self._refusals.setdefault(key, reason)

    def _begin_anew(self, own: Any) -> None:
        self.stand_in = self.cache = self._guard = self._kept = self._loader = None
        if ways := self._ways:
            self._make_stand_in(own, ways)
        if self.stand_in is not None and not self.stand_in.needs_workers:
            self._guard = None if "reuse_batch" in ways else self.stand_in.guard
            return
        workers = self._chosen.get("num_workers", own.num_workers)
        if workers != own.num_workers and (doubt := self._workers_doubt(own, workers)):
            workers = workers if self._allows("num_workers", doubt) else own.num_workers
        if own.persistent_workers and self._chosen.get("persistent_workers") is False:
            self._allows("persistent_workers", "new workers would see what its kept ones do not")
        keeps = workers and self._chosen.get("persistent_workers") and not own.persistent_workers
        if self.stand_in or keeps or (workers and not own.num_workers):
            self._guard = DataGuard(own.dataset, own.collate_fn, own.worker_init_fn)
            if keeps and self._guard.doubt:
                self._allows("persistent_workers", self._guard.doubt)
        if self._chosen.get("cache_samples") and self.stand_in is None:
            self._make_cache(own, workers)

    def _make_cache(self, own: Any, workers: int) -> None:
        try:
            made = SampleCache(
                with_options(own, {"num_workers": workers}), self._room.free_host_bytes
            )
        except Exception as error:
            reason = f"The data set {error}." if isinstance(error, Impure) else _reason(error)
            self._refuse(["cache_samples"], reason)
            return
        if not made.guard.doubt or self._allows("cache_samples", made.guard.doubt):
            self.cache = made
            # Workers need all that is watched for their own sake, and the cache's files too.
            self._guard = made.guard.joined(self._guard)

    def _make_stand_in(self, own: Any, ways: Sequence[str]) -> None:
        room = Room(self._room.device, self._room.free_host_bytes) if self._parts else self._room
        try:
            made = StandIn(own, ways, room)
        except Exception as error:
            self._refuse(ways, _reason(error))
            return
        if not made.doubt or all([self._allows(key, made.doubt) for key in ways]):  # noqa: C419
            self.stand_in = made

    def _workers_doubt(self, own: Any, workers: int) -> str | None:
        if own.persistent_workers and not workers:
            return "this process would see changes to the data set that its kept workers do not"
        keys: Sequence[Any] = []
        if own.batch_sampler is not None and not is_stream(own.dataset):
            with DataGuard().undone():
                keys = next(iter(sampler_copy(own)), [])[:2]
        counts = own.num_workers, workers
        return workers_doubt(own.dataset, own.collate_fn, own.worker_init_fn, counts, keys)

    def _copy(self, own: Any, iterator: Any) -> None:
        transforms = self.stand_in is not None and self.stand_in.needs_workers
        dataset = self.stand_in.dataset if self.stand_in and transforms else own.dataset
        dataset = CachedSamples(dataset, self.cache) if self.cache else dataset
        loader = with_options(own, self._chosen, dataset=dataset, _iterator=iterator)
        if self._kept is not None and not self._kept.may_stay(loader, self._allows):
            loader, self._kept = with_options(own, self._chosen, dataset=dataset), None
        if loader.persistent_workers and not own.persistent_workers and self._kept is None:
            self._kept = KeptWorkers(loader.num_workers, own.collate_fn, own.worker_init_fn)
            loader.worker_init_fn = self._kept.worker_init_fn
        self._loader = loader


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, Unsupported) else f"{type(error).__name__}: {error}"

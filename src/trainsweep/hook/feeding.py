"""Applying settings to a program's training loader. Its own sampler still decides the order."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Callable

import torch
from torch.utils.data import BatchSampler, IterableDataset

from trainsweep.errors import Unsupported
from trainsweep.hook.loaders import LoaderPass, LoaderRecord, batch_samplers
from trainsweep.hook.observer import Observer
from trainsweep.hook.state import state_of

if TYPE_CHECKING:
    from trainsweep.hook.resident import LoaderStandIn

WORKER_SETTINGS = ("num_workers", "prefetch_factor", "pin_memory", "persistent_workers")
FEED_SETTINGS = ("transform_on", "data_on", "reuse_batch")
JOBS = {"transform_on": "transform", "data_on": "hold", "reuse_batch": "reuse"}
_USUAL = {"transform_on": "cpu", "data_on": "cpu", "reuse_batch": False}

Opener = Callable[[Callable[[Any], Any]], Any]
"""Given `DataLoader.__iter__`, it starts a pass."""


class LoaderSettings:
    """A loader is known to be the training's only once it has been used, so the first is a guess.

    A guess that proves wrong is undone.
    """

    def __init__(self, observer: Observer, wanted: dict[str, Any]) -> None:
        self._observer, self._wanted = observer, wanted
        self._workers = {key: wanted[key] for key in WORKER_SETTINGS if key in wanted}
        self._feed = {k: wanted[k] for k in FEED_SETTINGS if wanted.get(k, _USUAL[k]) != _USUAL[k]}
        self.feeds: dict[LoaderRecord, LoaderStandIn] = {}
        self.refusals: dict[LoaderRecord, str] = {}
        """Why a loader keeps its own way of reading."""
        self.changing: set[LoaderRecord] = set()
        """The loaders whose data set changes between epochs, so that workers cannot be kept."""
        self._states: dict[LoaderRecord, Any] = {}

    def in_use(self, record: LoaderRecord) -> dict[str, Any]:
        return {**_USUAL, **(self._feed if record in self.feeds else {})}

    def resize(self, loader: Any) -> None:
        """Set the batch size, before the program can ask for the loader's length."""
        if "batch_size" not in self._wanted:
            return
        record = self._observer.loaders.record_of(loader)
        size = (
            self._wanted["batch_size"] if self._is_trainings(loader, record, surely=True) else None
        )
        chain = list(batch_samplers(loader))
        if (
            chain
            and type(chain[-1]) is BatchSampler
            and (size := size or record.settings["batch_size"])
        ):
            for holder in (loader, *chain):
                if isinstance(vars(holder).get("batch_size"), int):
                    vars(holder)["batch_size"] = size

    def prepare(self, current: LoaderPass) -> Opener | None:
        """Set the loader up for a pass. Returns what starts it, unless that is as usual."""
        loader, record = current.loader, current.record
        self.resize(loader)
        if not self._workers and not self._feed:
            return None
        # Workers change what a stream gives, so there a guess must be a good one.
        if not self._is_trainings(loader, record, isinstance(loader.dataset, IterableDataset)):
            if self._workers and not record.trains:
                set_workers(loader, {key: record.settings[key] for key in WORKER_SETTINGS})
            self.feeds.pop(record, None)
            return None
        set_workers(loader, self._workers_for(loader, record))
        feed = self._feed_for(loader, record)
        if feed is not None:
            current.finish = feed.finish
        # New workers draw their seed, and the next shuffle follows from that draw. So it must
        # happen in just the passes in which it would without these settings.
        own_draws = not (record.batches and record.settings["persistent_workers"])
        if own_draws and record.batches and loader.persistent_workers and not (feed and feed.read):
            torch.empty((), dtype=torch.int64).random_(generator=loader.generator)
        return (lambda start: feed.start(loader, start, draws=own_draws)) if feed else None

    def _workers_for(self, loader: Any, record: LoaderRecord) -> dict[str, Any]:
        """Workers that are kept hold the data set as it first was, so it must stay so."""
        if self._workers.get("persistent_workers") and not record.settings["persistent_workers"]:
            state = state_of(loader.dataset)
            if (
                hasattr(loader.dataset, "set_epoch")
                or self._states.setdefault(record, state) != state
            ):
                self.changing.add(record)
        return self._workers | ({"persistent_workers": False} if record in self.changing else {})

    def _feed_for(self, loader: Any, record: LoaderRecord) -> LoaderStandIn | None:
        if not self._feed or record in self.refusals:
            return None
        try:
            from trainsweep.hook.resident import make_feed

            if record not in self.feeds:
                self.feeds[record] = make_feed(
                    loader, [JOBS[k] for k in self._feed], self._observer
                )
            self.feeds[record].require_current(loader)
        except Exception as error:
            known = isinstance(error, Unsupported)
            self.refusals[record] = str(error) if known else f"{type(error).__name__}: {error}"
            self.feeds.pop(record, None)
        return self.feeds.get(record)

    def _is_trainings(self, loader: Any, record: LoaderRecord, surely: bool) -> bool:
        feeding = self._observer.feeding
        if feeding is not None:
            rebuilt = record.place == feeding.record.place and record.size == feeding.record.size
            return record.trains or (rebuilt and not record.batches and feeding.spent)
        if surely:
            return self._observer.loaders.is_likeliest(loader)
        return torch.is_grad_enabled()


def set_workers(loader: Any, changes: dict[str, Any]) -> None:
    before = {key: getattr(loader, key) for key in WORKER_SETTINGS}
    after = {**before, **changes}
    if after["num_workers"]:
        after["prefetch_factor"] = after["prefetch_factor"] or 2
    else:
        after.update(prefetch_factor=None, persistent_workers=False)
    if changes and after != before:
        vars(loader).update(after, _iterator=None)
        if not after["num_workers"]:
            loader.timeout = 0

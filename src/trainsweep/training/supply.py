"""Choosing a workload's feed, and choosing again once the data that it keeps has changed."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, count, islice, repeat, takewhile
from operator import itemgetter, not_

from trainsweep.errors import Unsupported
from trainsweep.plan.settings import AXES, DEFAULTS, effective
from trainsweep.runtime.datasets import epoch_followers, is_stream
from trainsweep.runtime.feeding import EACH_EPOCH, WITHIN_EPOCH
from trainsweep.runtime.keeping import DataGuard, workers_doubt
from trainsweep.training.feeds import Counted, Feed, LoaderFeed, Source
from trainsweep.training.order import Pass
from trainsweep.training.pacing import Pacer
from trainsweep.training.raw_data import with_raw_data
from trainsweep.training.reading import without_workers
from trainsweep.training.resident import ReusedFeed, resident_feed
from trainsweep.training.run import WorkloadRun

_ON_DEVICE = ("data_on", "transform_on")
_KEEPING = (*_ON_DEVICE, "persistent_workers")


class Supply:
    source: Source
    feed: Feed

    def __init__(
        self, wanted: Source, pacer: Pacer, run: WorkloadRun, on_change: Callable[[], None]
    ) -> None:
        self._wanted, self._pacer, self._run = wanted, pacer, run
        self._on_change = weakref.WeakMethod(on_change)  # so that a dropped training ends at once
        self._changes_in_a_row = 0
        self._build()

    def begin(self, epoch: int) -> None:
        """Before each pass."""
        is_changed = self._guard is not None and self._guard.changed()
        self._changes_in_a_row = self._changes_in_a_row + 1 if is_changed else 0
        if self._usual is not None and self._usual.changed() and not is_changed:
            self._rebuild(_ON_DEVICE, "dataset has changed, and raw_dataset has not.")
        elif is_changed:
            self._rebuild(_KEEPING if self._changes_in_a_row > 1 else (), EACH_EPOCH)
        self.source.begin(epoch)
        if self._guard is not None and epoch_followers(self.source.dataset):
            self._watch()  # kept workers are told the epoch too

    def batches(self, plan: Pass) -> Iterator[Counted]:
        arrivals, own = self.feed.batches(plan), self._wanted.workload.baseline
        is_live = self._run.is_real and not own.num_workers and not is_stream(self.source.dataset)
        return self._watched(arrivals, plan, self._guard) if is_live and self._guard else arrivals

    def _watched(
        self, arrivals: Iterator[Counted], plan: Pass, guard: DataGuard
    ) -> Iterator[Counted]:
        """The baseline has no workers, so it would see each change at once."""
        keys: Iterator[Sequence[int]] = iter(())
        if guard.has_tables:
            order = self.source.order(len(self.source.dataset), plan.epoch)
            indices = order.indices(plan)
            keys = (indices[begin:end].tolist() for begin, end, _ in order.spans(replace(plan)))
        # Of itertools alone, since a generator would add a Python call to a graph's step.
        looks = map(guard.changed_lately, chain(keys, repeat(())))
        arrived, delivered = count(), count()
        steady = zip(arrivals, arrived, takewhile(not_, looks), delivered, strict=False)

        def after_a_change() -> Iterator[Counted]:
            if (done := next(delivered)) < next(arrived):
                self._rebuild([*_KEEPING, "num_workers"], WITHIN_EPOCH)
                self.source.begin(plan.epoch)
                yield from islice(self.feed.batches(plan), done, None)

        return chain(map(itemgetter(0), steady), after_a_change())

    def _rebuild(self, refused: Sequence[str], reason: str) -> None:
        self._refuse(refused, reason)
        self._run.feed = None
        del self.feed  # its memory may be needed
        try:
            self._build()
        except Unsupported as refusal:
            self._refuse(_ON_DEVICE, str(refusal))
            self._build()
        if on_change := self._on_change():
            on_change()

    def _refuse(self, settings: Sequence[str], reason: str) -> None:
        for key in settings:
            if getattr(self.source.settings, key) != DEFAULTS[key]:
                if not self._run.is_real:
                    raise Unsupported(f"{key} cannot stay on. {reason}")
                self._run.refusals[key] = reason

    def _build(self) -> None:
        while True:
            refused = len(self._run.refusals)
            self.source = source = self._source()
            self._watch()
            self._consider(source)
            self._consider_workers(source)
            if len(self._run.refusals) == refused:
                self.feed = self._feed(source)
                self._run.feed = weakref.proxy(self.feed)
                self._consider(source)  # a read may have opened what cannot be watched
            if len(self._run.refusals) == refused:
                return

    def _source(self) -> Source:
        """The wanted source, with the baseline's way in place of what is refused."""
        wanted, refusals, own = self._wanted, self._run.refusals, self._wanted.workload.baseline
        changes = {key: DEFAULTS[key] for key in refusals if AXES[key].feeds}
        if "data_on" in refusals or "num_workers" in refusals:
            changes["num_workers"] = own.num_workers
        settings, workload = effective(replace(wanted.settings, **changes)), wanted.workload
        if settings.transform_on == "device":
            with DataGuard(workload.dataset).undone():
                workload = with_raw_data(workload, wanted.device)
        return wanted.with_other(workload, settings)

    def _watch(self) -> None:
        settings, own = self.source.settings, self._wanted.workload
        is_derived = settings.transform_on == "device" and own.raw_dataset is None
        is_ahead = self._run.is_real and settings.num_workers and not own.baseline.num_workers
        roots = [self.source.dataset, *([own.dataset] if is_derived else [])]
        roots += [own.collate, own.worker_init_fn] if settings.num_workers else []
        keeps = (
            is_derived or is_ahead or settings.data_on == "device" or settings.persistent_workers
        )
        self._guard = DataGuard(*roots) if keeps and not settings.reuse_batch else None
        has_two = self._run.is_real and settings.transform_on == "device" and not is_derived
        self._usual = DataGuard(own.dataset) if has_two and self._guard else None

    def _consider(self, source: Source) -> None:
        settings, own, allows = source.settings, self._wanted.workload, self._run.allows
        for key in _KEEPING if self._guard else ():
            is_kept = key != "transform_on" or own.raw_dataset is None
            if (
                is_kept
                and getattr(settings, key) != DEFAULTS[key]
                and self._guard
                and self._guard.doubt
            ):
                allows(key, self._guard.doubt)

    def _feed(self, source: Source) -> Feed:
        settings, own = source.settings, source.workload
        if settings.reuse_batch or settings.data_on == "device":
            with without_workers(own):
                return resident_feed(source, self._guard) if self._guard else ReusedFeed(source)
        return LoaderFeed(source, self._pacer, self._run.allows)

    def _consider_workers(self, source: Source) -> None:
        settings, own = source.settings, source.workload
        counts = own.baseline.num_workers, settings.num_workers
        if len(set(counts)) == 1 or settings.reuse_batch or settings.data_on == "device":
            return
        # A trial reads no sample here, which could fill a cache that its workers then have.
        keys = [0] if self._run.is_real and not own.has_sampler else []
        init = own.worker_init_fn if counts[0] else None  # it is there for any that are added
        if doubt := workers_doubt(source.dataset, source.collate, init, counts, keys):
            self._run.allows("num_workers", doubt)

"""Filling a trial's caches before its clock starts.

A short first epoch is simply waited for. After the first seconds of a long one, the loader is given
the samples that it has had so far, again and again, as far as the caches have room for an epoch's.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from trainsweep.hook.link import STEPS_TO_KNOW
from trainsweep.hook.observer import Observer
from trainsweep.hook.run import ScriptRun

_SECONDS, _LEAST_STEPS = 3.0, 6
_SECONDS_WITHOUT_A_LOADER = 10.0
_STEPS_TO_HIT = 2
_SPREAD = 0.6180339887  # multiples of it fall evenly between 0 and 1


class Filling:
    def __init__(self, observer: Observer, run: ScriptRun, caches: Sequence[Any]) -> None:
        self._observer, self._run, self._caches = observer, run, caches
        self._keys: dict[int, list[Any]] = {}
        """By the id of a loader's sampler: those that it has drawn."""
        self._again: Iterator[Any] | None = None
        self._fit_share, self._hits = 1.0, 0
        self._start: tuple[float, int] | None = None
        self._first_pass: Any = None
        self._filled_at: int | None = None
        self.seconds_per_sample: float | None = None
        """While they filled."""
        observer.fills += 1

    @property
    def is_over(self) -> bool:
        return self._filled_at is not None

    def keys(self, sampler: Any, keys: Any) -> Any:
        """Those to read, in place of the ones that a sampler has drawn."""
        if self._again is None:
            if self._filled_at is None:
                self._keys.setdefault(id(sampler), []).extend(keys)
            return keys
        if sampler is not self._observer.feeding.loader._index_sampler:  # type: ignore[union-attr]
            return keys
        return [
            next(self._again) if hash(key) * _SPREAD % 1 < self._fit_share else key for key in keys
        ]

    def after_step(self) -> None:
        seen = self._observer
        if self._filled_at is not None:
            for each in self._caches if seen.steps == self._filled_at + _STEPS_TO_HIT else ():
                if not each.hits(self._run):
                    self._run.refusals.setdefault(
                        each.setting, "What it would keep does not repeat."
                    )
            return
        seen.fills += 1
        done = seen.samples if seen.feeding else seen.rows
        if seen.steps <= STEPS_TO_KNOW or self._start is None:
            self._start, self._first_pass = (
                (seen.phases.now, done),
                self._first_pass or seen.feeding,
            )
            return
        seconds = seen.phases.now - self._start[0]
        if self._is_full(seconds):
            self._filled_at = seen.steps
        if done > self._start[1] and not any(each.hits(self._run) for each in self._caches):
            self.seconds_per_sample = seconds / (done - self._start[1])

    def _is_full(self, seconds: float) -> bool:
        seen = self._observer
        if (current := seen.feeding) is None:
            before, self._hits = self._hits, sum(each.hits(self._run) for each in self._caches)
            is_all_hits = self._hits - before >= seen.rows / seen.steps
            return is_all_hits or seconds > _SECONDS_WITHOUT_A_LOADER
        if current is not self._first_pass or current.delivered == current.length:
            return True
        drawn = self._keys.get(id(current.loader._index_sampler), [])
        if self._again is None and seconds > _SECONDS and seen.steps >= _LEAST_STEPS:
            self._again = itertools.cycle(drawn)
            self._fit_share = min(each.fit_share(self._run) for each in self._caches)
        return self._again is not None and seen.samples >= len(drawn)

    def note(self) -> str:
        if self._again is None:
            return "Timed with its cache filled."
        count = max(map(len, self._keys.values()))
        room = f", for the {self._fit_share:.0%} of an epoch that fits" * (self._fit_share < 1)
        way = f"by reading its first {count:,} samples again and again"
        return f"Timed with its cache filled, {way}{room}."

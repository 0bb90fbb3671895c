"""Keeping the fixed part of a data pipeline. `runtime/caches/samples.py` is the cache."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from trainsweep.optimizations.records import Move, Situation, Waste
from trainsweep.optimizations.remover import LEAST_SHARE, CacheOfWork
from trainsweep.optimizations.run import ScriptFacts


class CacheSamples(CacheOfWork):
    setting = "cache_samples"
    needs_loader = moves_data = True
    nothing = "its samples have no costly part that is the same in every epoch"
    idle_cause = "its training loader was not known in time"

    @classmethod
    def suggest(cls, at: Situation) -> Iterator[Move]:
        """Holding all the data does more, so that comes first."""
        if at.loader_matters:
            yield from (Move(move.options) for move in super().suggest(at))

    def notice_pass(self, run: ScriptFacts, loader: Any, record: Any) -> None:
        if run.is_real and not run.steps:
            with contextlib.suppress(ImportError):  # `watch` does without NumPy
                from trainsweep.runtime.caches.sample_look import look_in_passing

                look_in_passing(loader)

    def find_repeated(self, run: ScriptFacts) -> list[Waste]:
        from trainsweep.runtime.caches.sample_look import fixed_part

        waiting, way = run.share_of("data"), run.loader
        if self.value or not way or way["data_on"] == "device" or waiting < LEAST_SHARE:
            return []
        part = fixed_part(run.training_pass.loader, may_read=run.may_read_samples)
        if part is None or part.share * waiting < LEAST_SHARE:
            return []
        text = f"{part.share:.0%} of a sample's read gives the same in every epoch"
        cure = "read each sample once, and keep it"
        if part.is_random:
            cure = "keep each sample as it is before its first random transform"
        if part.place and part.first_line:
            first, line = part.first_line + 1, part.place[1]
            lines = (
                f"lines {first} to {line - 1} give" if first < line - 1 else "comes before it gives"
            )
            cure = f"split the read at this line, its first random one: keep by index what {lines}"
        place = part.place or run.training_pass.record.place
        is_possible = not run.may_read_samples or _can_cache(run)
        if is_possible is None:
            return []
        return [
            Waste(
                "samples",
                text,
                cure,
                place,
                part.share * waiting,
                ("data",),
                is_removable=is_possible,
            )
        ]

    def on_loader(self, run: Any, options: dict[str, Any]) -> None:
        options.update({self.setting: True} if self.value else {})

    def in_effect(self, run: Any) -> bool:
        return run.is_script and run.sample_cache is not None and self.setting not in run.refusals

    def hits(self, run: ScriptFacts) -> int:
        return int(run.sample_cache.store.hits) if run.sample_cache else 0

    def fit_share(self, run: ScriptFacts) -> float:
        return float(run.sample_cache.fit_share) if run.sample_cache else 0.0


def _can_cache(run: ScriptFacts) -> bool | None:
    """False if only an edit could do it, and None if keeping would be wrong."""
    from trainsweep.runtime.caches.samples import SampleCache
    from trainsweep.runtime.datasets import epoch_followers
    from trainsweep.runtime.keeping import Impure

    loader = run.training_pass.loader
    try:
        SampleCache(loader, 0)
    except Impure:
        return None
    except Exception:
        return False
    return not epoch_followers(loader.dataset)

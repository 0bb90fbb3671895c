"""Keeping the fixed part of a data pipeline. `runtime/caches/samples.py` is the cache."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from trainsweep.errors import Unsupported
from trainsweep.optimizations.records import Move, Situation, Waste
from trainsweep.optimizations.remover import LEAST_SHARE, CacheOfWork
from trainsweep.optimizations.run import ScriptFacts

_BY_INDEX = """\
if {index} not in KEPT:  # KEPT = {{}} at the top. With workers, fill it before they start
    ...  # those lines
    KEPT[{index}] = {names}
{names} = KEPT[{index}]  # copy what the next lines change in place"""


class CacheSamples(CacheOfWork):
    setting = "cache_samples"
    helps = ("input", "data")
    needs_loader = moves_data = True
    nothing = "its samples have no costly part that is the same in every epoch"
    idle_cause = "its training loader was not known in time"

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self._state: Any = None
        """Of the data set, early in a run that is only watched."""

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

    def notice_update(self, run: ScriptFacts, optimizer: Any) -> None:
        if run.is_real and self._state is None and (current := run.training_pass):
            from trainsweep.runtime.caches.sample_look import fixed_part
            from trainsweep.runtime.state import State

            if (part := fixed_part(current.loader, may_read=False)) and part.share:
                self._state = State(current.loader.dataset, counts_draws=False)

    def find_repeated(self, run: ScriptFacts) -> list[Waste]:
        from trainsweep.runtime.caches.sample_look import fixed_part
        from trainsweep.runtime.keeping import Impure

        waiting, way = run.share_of("data"), run.loader
        if self.value or not way or way["data_on"] == "device" or waiting < LEAST_SHARE:
            return []
        part = fixed_part(run.training_pass.loader, may_read=run.may_read_samples)
        if part is None or part.share * waiting < LEAST_SHARE:
            return []
        if not run.may_read_samples and (self._state is None or self._state.changed()):
            return []  # such as by the epoch's number, from which a sample may take its seed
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
        try:
            cache = _probed_cache(run) if run.may_read_samples else None
        except Impure:
            return []
        kept = cache and cache.names_kept(part.first_line)
        code = _BY_INDEX.format(index=kept[0], names=", ".join(kept[1])) if kept else ""
        is_possible = bool(cache) or not run.may_read_samples
        share = part.share * waiting
        return [Waste("samples", text, cure, place, share, ("data",), code, is_possible)]

    def on_loader(self, run: Any, options: dict[str, Any]) -> None:
        options.update({self.setting: True} if self.value else {})

    def in_effect(self, run: Any) -> bool:
        return run.is_script and run.sample_cache is not None and self.setting not in run.refusals

    def hits(self, run: ScriptFacts) -> int:
        return int(run.sample_cache.store.hits) if run.sample_cache else 0

    def fit_share(self, run: ScriptFacts) -> float:
        return float(run.sample_cache.fit_share) if run.sample_cache else 0.0


def _probed_cache(run: ScriptFacts) -> Any:
    """None if only an edit could do it. Raises `Impure` if keeping would be wrong."""
    from trainsweep.runtime.caches.samples import SampleCache
    from trainsweep.runtime.datasets import epoch_followers

    loader = run.training_pass.loader
    with contextlib.suppress(Unsupported):
        return None if epoch_followers(loader.dataset) else SampleCache(loader, 0)
    return None

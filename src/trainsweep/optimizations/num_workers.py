"""The processes that load data."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from trainsweep.optimizations.base import LoaderOption
from trainsweep.optimizations.persistent_workers import PersistentWorkers
from trainsweep.optimizations.prefetch_factor import PrefetchFactor
from trainsweep.optimizations.records import Edit, Move, Script, Situation, Stage

WITH_WORKERS = {"persistent_workers": True, "pin_memory": True}
_MOST_WORKERS = 32


class NumWorkers(LoaderOption):
    setting = "num_workers"
    helps = ("input", "data")

    @classmethod
    def suggest(cls, at: Situation) -> Iterator[Move]:
        workers = at.settings[cls.setting]
        if at.too_much_cpu:
            yield Move([{cls.setting: workers // 2}], stage=Stage.FIRST)
        if at.wait_share <= 0.1:
            return
        # A starved worker looks asleep, so what other processes took counts as its load.
        others = at.readings.get("other_cpu_cores") if at.readings.get("disturbed") else 0
        load = (at.readings.get("cpu_cores") or max(workers, 1)) + (others or 0)
        wanted = math.ceil(max(workers, 1) * min(at.headroom, at.cores / load, 8))
        # Workers that mostly sleep, on a disk or a network, may well outnumber the cores.
        asleep = load < min(0.3 * max(workers, 1), 0.4 * at.cores)
        most = max(_MOST_WORKERS if asleep else 2, at.cores, workers)
        yield Move([{cls.setting: min(max(wanted, workers + 1, 2), most), **WITH_WORKERS}])

    @classmethod
    def explain(cls, value: Any, script: Script) -> list[Edit]:
        edits = super().explain(value, script)
        if not value:  # without workers, a DataLoader refuses their options
            edits += PrefetchFactor.explain(None, script) + PersistentWorkers.explain(False, script)
        return edits

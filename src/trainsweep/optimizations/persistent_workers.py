"""Keeping workers between epochs. `runtime/kept_workers.py` makes them act as new ones."""

from __future__ import annotations

from collections.abc import Iterator

from trainsweep.optimizations.base import LoaderOption
from trainsweep.optimizations.records import Move, Situation


class PersistentWorkers(LoaderOption):
    setting = "persistent_workers"
    helps = ("input", "worker_start")
    idle_cause = "the loader has no workers"

    @classmethod
    def suggest(cls, at: Situation) -> Iterator[Move]:
        if at.loader_matters:
            yield Move([{cls.setting: True, "pin_memory": True}])

"""Sleeping while waiting for the GPU, in place of spinning. `training/pacing.py` waits."""

from __future__ import annotations

from collections.abc import Iterator

from trainsweep.optimizations.base import Optimization
from trainsweep.optimizations.records import Move, Situation
from trainsweep.optimizations.run import Run


class SleepOnSync(Optimization):
    setting = "sleep_on_sync"
    needs_cuda = (True,)
    for_scripts = is_flag = False

    @classmethod
    def suggest(cls, at: Situation) -> Iterator[Move]:
        yield Move([{cls.setting: True}])

    def in_effect(self, run: Run) -> bool:
        return run.pacer is not None and run.pacer.sleeps

"""The batches that each worker keeps ready."""

from __future__ import annotations

from typing import Any

from trainsweep.optimizations.base import LoaderOption
from trainsweep.optimizations.run import Run


class PrefetchFactor(LoaderOption):
    setting = "prefetch_factor"

    def in_effect(self, run: Run) -> Any:
        return run.loader and (run.loader.get(self.setting) or 2)

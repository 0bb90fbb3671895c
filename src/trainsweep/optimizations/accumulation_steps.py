"""Several forward passes in one update. `training/loop.py` counts them."""

from __future__ import annotations

from trainsweep.optimizations.base import Optimization
from trainsweep.optimizations.run import Run


class AccumulationSteps(Optimization):
    setting = "accumulation_steps"
    for_scripts = is_flag = False

    def in_effect(self, run: Run) -> int:
        return run.passes

"""Several devices. `training/parallel.py` has the replicas, and `training/group.py` the ranks."""

from __future__ import annotations

from collections.abc import Iterator

from trainsweep.optimizations.base import Optimization
from trainsweep.optimizations.records import Move, Situation, Stage
from trainsweep.optimizations.run import Run


class Parallel(Optimization):
    setting = "parallel"
    helps = ("host", "device")
    needs_cuda = ("dp",)
    for_scripts = is_flag = False

    @classmethod
    def suggest(cls, at: Situation) -> Iterator[Move]:
        ranks = [{cls.setting: "ddp", "cuda_graph": False}] if at.gpus > 1 else []
        if at.settings[cls.setting] == "dp" and at.bottleneck == "host":
            why = "since DataParallel copies the model in every step"
            yield Move([*ranks, {cls.setting: "none"}], why, Stage.FIRST)
        # Ranks would split BatchNorm's statistics.
        elif at.bottleneck == "device" and at.cores > 1 and not at.readings.get("batch_norm"):
            yield Move(ranks)

    def in_effect(self, run: Run) -> str:
        return "ddp" if run.ranks > 1 else "dp" if run.replicas > 1 else "none"

    def took_effect(self, run: Run) -> bool:
        """One device may be asked for, to show the overhead."""
        return super().took_effect(run) or run.ranks == run.replicas == 1


class Devices(Optimization):
    setting = "devices"
    for_scripts = is_flag = False

    def in_effect(self, run: Run) -> int | None:
        return count if (count := max(run.ranks, run.replicas)) > 1 else None

    def took_effect(self, run: Run) -> bool:
        return self.value in ("all", self.in_effect(run) or 1)

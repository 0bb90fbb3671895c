"""Recording the step once, and replaying it. `training/graph.py` does that."""

from __future__ import annotations

from collections.abc import Iterator

from trainsweep.optimizations.base import Optimization
from trainsweep.optimizations.data_on import ways_to_hold
from trainsweep.optimizations.records import Move, Situation, Stage
from trainsweep.optimizations.run import Run


class CudaGraph(Optimization):
    setting = "cuda_graph"
    helps = ("host", "update")
    needs_cuda = (True,)
    for_scripts = is_flag = False
    idle_cause = "the data gives too few full batches to capture one"

    @classmethod
    def suggest(cls, at: Situation) -> Iterator[Move]:
        graph = {cls.setting: True, "sleep_on_sync": True}
        fused = {**graph, "fused_optimizer": True}
        if at.bottleneck != "device":  # behind a loader, a graph gains nothing
            yield Move([{**fused, **way} for way in ways_to_hold(at)], stage=Stage.FIRST)
        yield Move([fused, graph])

    def in_effect(self, run: Run) -> bool:
        return run.graph is not None and run.graph.captured

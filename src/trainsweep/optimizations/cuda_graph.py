"""Recording GPU work once, and replaying it.

For a workload that is the whole step (`training/graph.py`). For a script it is each model's forward
and backward pass (`runtime/graphed_call.py`), so the loss, the update and any logging stay its own.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from trainsweep.errors import Unsupported
from trainsweep.optimizations.base import Call, Optimization
from trainsweep.optimizations.data_on import ways_to_hold
from trainsweep.optimizations.records import Edit, Move, Script, Situation, Stage
from trainsweep.optimizations.run import Run


class CudaGraph(Optimization):
    setting = "cuda_graph"
    helps = ("host", "update")
    needs_cuda = (True,)
    is_flag = False
    not_for_scripts = (False,)
    idle_cause = "the data gives too few batches of one shape in a row to capture one"

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self._calls: list[Any] = []

    @classmethod
    def suggest(cls, at: Situation) -> Iterator[Move]:
        graph = {cls.setting: True, "sleep_on_sync": True}
        fused = {**graph, "fused_optimizer": True}
        if at.bottleneck != "device":  # behind a loader, a graph gains nothing
            yield Move([{**fused, **way} for way in ways_to_hold(at)], stage=Stage.FIRST)
        yield Move([fused, graph])

    @classmethod
    def explain(cls, value: Any, script: Script) -> list[Edit]:
        code = (
            "# Replay the model's two passes from CUDA graphs, as `trainsweep train` does.\n"
            "# By hand: torch.cuda.make_graphed_callables, and the plain model for an odd batch."
        )
        return [Edit("step", code=code)]

    def detect(self, run: Run) -> bool:
        for model in run.models if run.is_script else ():
            if cause := _unfit(model):
                raise Unsupported(cause)
        return True

    def on_model(self, run: Run, model: Any, call: Call) -> Call:
        if not (run.is_script and next(model.parameters()).is_cuda) or _unfit(model):
            return call
        from trainsweep.runtime.graphed_call import GraphedCall

        self._calls.append(
            GraphedCall(call, lambda why: run.refusals.setdefault(self.setting, why))
        )
        return self._calls[-1]  # type: ignore[no-any-return]

    def in_effect(self, run: Run) -> bool:
        if run.is_script:
            return self.setting not in run.refusals and any(call.replays for call in self._calls)
        return run.graph is not None and run.graph.captured


def _unfit(model: Any) -> str | None:
    """Why this model's call cannot be replayed, as a clause."""
    import torch

    if not hasattr(torch.compiler, "set_stance"):
        return "it needs torch 2.6 or later"
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return "its ranks exchange gradients within the backward pass"
    for part in model.modules():
        if isinstance(part, torch.nn.DataParallel) and len(part.device_ids) > 1:
            return "DataParallel starts threads in every call"
        if isinstance(part, torch.nn.RNNBase):
            return "cuDNN's RNNs move their weights into a buffer of their own"
        if part._backward_hooks or part._backward_pre_hooks:
            return "a replay would not call the model's backward hooks"
    return None

"""cuDNN's search for the fastest convolution kernels."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from trainsweep.errors import Unsupported
from trainsweep.optimizations.base import Switch
from trainsweep.optimizations.records import Edit, Move, Script, Situation
from trainsweep.optimizations.run import Run


class CudnnBenchmark(Switch):
    setting = "cudnn_benchmark"
    helps = ("device", "forward", "backward")
    needs_cuda = (True,)

    @classmethod
    def suggest(cls, at: Situation) -> Iterator[Move]:
        yield Move([{cls.setting: True}])

    @classmethod
    def explain(cls, value: Any, script: Script) -> list[Edit]:
        if script.framework == "lightning":
            return [Edit("framework", {"benchmark": value})]
        return [Edit("setup", code=f"torch.backends.cudnn.benchmark = {value}")]

    def detect(self, run: Run) -> int:
        from trainsweep.runtime.layout import count_convolutions

        if not (count := count_convolutions(run.models, (1, 2, 3))):
            raise Unsupported("the model has no convolution")
        return count

    def is_on(self) -> bool:
        import torch

        return bool(torch.backends.cudnn.benchmark)

    def turn(self, on: bool) -> None:
        import torch

        torch.backends.cudnn.benchmark = on

    @contextlib.contextmanager
    def on_odd_batch(self, run: Run) -> Iterator[None]:
        """A rare size does not repay the several seconds of a search."""
        self.turn(False)
        try:
            yield
        finally:
            self.turn(self.value)

"""Batches in page-locked memory, whose copy to the GPU need not be waited for."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from trainsweep.optimizations.base import LoaderOption
from trainsweep.optimizations.records import Edit, Move, Script, Situation
from trainsweep.optimizations.run import Run


class PinMemory(LoaderOption):
    setting = "pin_memory"
    helps = ("input", "host", "copy")
    needs_cuda = (True,)

    @classmethod
    def suggest(cls, at: Situation) -> Iterator[Move]:
        yield Move([{cls.setting: True}], "with non_blocking=True in the copy")

    def in_effect(self, run: Run) -> Any:
        return run.loader and bool(run.on_gpu and run.loader.get(self.setting))

    @classmethod
    def explain(cls, value: Any, script: Script) -> list[Edit]:
        edits = super().explain(value, script)
        if value and script.is_sketch:  # a script was measured with its own copies
            copy = "x, y = x.to(device, non_blocking=True), y.to(device, non_blocking=True)"
            edits.append(Edit("step", code=copy))
        return edits

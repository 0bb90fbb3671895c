"""Transforming whole batches on the device. `runtime/derived/` finds the transform."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from trainsweep.errors import Unsupported
from trainsweep.optimizations.base import LoaderOption
from trainsweep.optimizations.num_workers import WITH_WORKERS
from trainsweep.optimizations.records import Edit, Move, Script, Situation
from trainsweep.optimizations.run import Run


class TransformOn(LoaderOption):
    setting = "transform_on"
    helps = ("input", "data")
    is_flag, moves_data = False, True

    @classmethod
    def suggest(cls, at: Situation) -> Iterator[Move]:
        if at.loader_matters and at.settings["data_on"] != "device":
            few = {"num_workers": min(at.settings["num_workers"], 2)}
            yield Move([{cls.setting: "device", **few, **WITH_WORKERS}])

    @classmethod
    def explain(cls, value: Any, script: Script) -> list[Edit]:
        step = "do its random transforms on whole batches, with a draw for each sample"
        return [Edit("loader", code=f"#   {step}")] if value == "device" else []

    def detect(self, run: Run) -> bool | None:
        super().detect(run)
        if (can := run.can_batch_transforms()) is False:
            raise Unsupported("the data set's transforms cannot be done for whole batches")
        return can

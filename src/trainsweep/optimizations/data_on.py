"""Keeping the whole data set on the device. `runtime/held.py` is the store."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from trainsweep.errors import Unsupported
from trainsweep.optimizations.base import LoaderOption
from trainsweep.optimizations.records import Changes, Edit, Move, Script, Situation
from trainsweep.optimizations.run import Run


class DataOn(LoaderOption):
    setting = "data_on"
    helps = ("input", "data", "copy")
    is_flag, moves_data = False, True

    @classmethod
    def suggest(cls, at: Situation) -> Iterator[Move]:
        if at.loader_matters:
            yield Move(ways_to_hold(at), "if the data fits and you wrote no random step")

    @classmethod
    def setup_seconds(cls, settings: Mapping[str, Any], baseline: Situation) -> float:
        """One process reads all the samples, unless their transforms are left for later."""
        if (settings[cls.setting], settings["transform_on"]) != ("device", "cpu"):
            return 0.0
        readings, workers = baseline.readings, baseline.settings["num_workers"]
        seconds = readings["seconds_per_sample"] * (workers or baseline.wait_share)
        if workers and baseline.wait_share <= 0.25:  # workers that keep up hide their time
            seconds = min(seconds, readings["cpu_seconds_per_sample"])
        return float(seconds * (readings.get("epoch_samples") or 0))

    @classmethod
    def explain(cls, value: Any, script: Script) -> list[Edit]:
        step = "read the data set once into tensors on the device, and index those for each batch"
        return [Edit("loader", code=f"#   {step}")] if value == "device" else []

    def detect(self, run: Run) -> bool:
        super().detect(run)
        if not run.can_hold_data():
            raise Unsupported("the data set is a stream, makes its own batches, or is random")
        return True


def ways_to_hold(at: Situation) -> list[Changes]:
    both, alone = {"data_on": "device", "transform_on": "device"}, {"data_on": "device"}
    return [both, alone] if at.evidence.get("transform_on", True) else [alone]

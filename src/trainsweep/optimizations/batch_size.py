"""The samples in one forward pass."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from trainsweep.errors import Unsupported
from trainsweep.optimizations.base import LoaderOption
from trainsweep.optimizations.records import Edit, Move, Script, Situation, Stage
from trainsweep.optimizations.run import Run


class BatchSize(LoaderOption):
    setting = "batch_size"
    acts_early = True  # the script may ask for its loader's length
    helps = ("host", "device", "update")

    @classmethod
    def script_refusal(cls, value: Any) -> str | None:
        return "the largest batch is searched only for workloads" if value == "max" else None

    @classmethod
    def suggest(cls, at: Situation) -> Iterator[Move]:
        """A batch four times as large, if an epoch then still has eight updates."""
        size, seen = at.settings[cls.setting], at.evidence.get(cls.setting)
        samples = at.readings.get("epoch_samples") or (seen if type(seen) is int else 2**21)
        if isinstance(size, int) and 32 * size * at.settings["accumulation_steps"] <= samples:
            yield Move([{cls.setting: 4 * size}], stage=Stage.OTHER_TRAINING)

    @classmethod
    def explain(cls, value: Any, script: Script) -> list[Edit]:
        if script.framework == "transformers":
            return [Edit("framework", {"per_device_train_batch_size": value})]
        return [Edit("loader", {cls.setting: value})]

    def detect(self, run: Run) -> int | bool:
        """The samples of an epoch, if they are known."""
        super().detect(run)
        if not run.can_resize():
            raise Unsupported(self.idle_cause)
        return run.epoch_samples() or True

    def in_effect(self, run: Run) -> Any:
        return run.loader and run.loader[self.setting] * (run.ranks if run.is_script else 1)

    def took_effect(self, run: Run) -> bool:
        """A script is given one process's own."""
        return bool(super().in_effect(run) == self.value)

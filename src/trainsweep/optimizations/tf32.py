"""TF32 for matrix products. Convolutions keep PyTorch's default, which allows it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from trainsweep.optimizations.base import Switch
from trainsweep.optimizations.records import Edit, Move, Script, Situation


class Tf32(Switch):
    setting = "tf32"
    helps = ("device", "forward", "backward")
    needs_cuda = (True,)
    needs_capability: ClassVar[Mapping[Any, int]] = {True: 8}

    @classmethod
    def suggest(cls, at: Situation) -> Iterator[Move]:
        if at.settings["amp"] == "off":
            yield Move([{cls.setting: True}])

    @classmethod
    def explain(cls, value: Any, script: Script) -> list[Edit]:
        # TrainingArguments(tf32=False) would turn it off for convolutions too.
        precision = "high" if value else "highest"
        return [Edit("setup", code=f'torch.set_float32_matmul_precision("{precision}")')]

    def is_on(self) -> bool:
        from trainsweep.runtime.machine import tf32_in_use

        return tf32_in_use()["tf32_matmul"]

    def turn(self, on: bool) -> None:
        import torch

        # The old flag: after a write to the new one, old reads raise, and Inductor makes some.
        torch.set_float32_matmul_precision("high" if on else "highest")

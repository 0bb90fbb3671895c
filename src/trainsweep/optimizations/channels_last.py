"""The memory layout that suits convolutions. `runtime/layout.py` keeps it out of sight."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from trainsweep.errors import Unsupported
from trainsweep.optimizations.base import Call, Optimization
from trainsweep.optimizations.records import Edit, Move, Script, Situation
from trainsweep.optimizations.run import Run


class ChannelsLast(Optimization):
    setting = "channels_last"
    helps = ("device", "forward", "backward")
    not_for_scripts = (False,)
    idle_cause = "none of its convolutions went through torch.nn.functional"

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self._calls: list[Any] = []

    @classmethod
    def suggest(cls, at: Situation) -> Iterator[Move]:
        yield Move([{cls.setting: True, "cudnn_benchmark": True}])

    @classmethod
    def explain(cls, value: Any, script: Script) -> list[Edit]:
        """Converting the weights instead would show in all that the script saves."""
        if not value:
            return [Edit("setup", code="# Leave the model and its images in the usual layout.")]
        code = (
            "for layer in model.modules():\n"
            "    if isinstance(layer, (torch.nn.Conv2d, torch.nn.ConvTranspose2d)):\n"
            "        layer.register_forward_pre_hook(\n"
            "            lambda _, x: (x[0].to(memory_format=torch.channels_last), *x[1:])\n"
            "        )"
        )
        return [Edit("setup", code=code)]

    def detect(self, run: Run) -> int:
        from trainsweep.runtime.layout import count_convolutions

        if not (count := count_convolutions(run.models, (2,))):
            raise Unsupported("the model has no 2-D convolution")
        return count

    def on_model(self, run: Run, model: Any, call: Call) -> Call:
        from trainsweep.runtime import layout

        if not self.value or not layout.count_convolutions([model], (2,)):
            return call
        self._calls.append(
            layout.LaidOutCall(
                call,
                allows=lambda doubt: run.allows(self.setting, doubt),
                give_up=lambda reason: run.refusals.setdefault(self.setting, reason),
                is_on=lambda: self.setting not in run.refusals,
                is_script=run.is_script,
            )
        )
        return self._calls[-1]  # type: ignore[no-any-return]

    def in_effect(self, run: Run) -> bool:
        from trainsweep.runtime.layout import has_channels_last_weights

        ours = self.setting not in run.refusals and any(call.converted for call in self._calls)
        return ours or has_channels_last_weights(run.models)

"""Mixed precision. A workload enters it in `training/objective.py`, which replicas' threads run."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from trainsweep.optimizations.base import Call, Optimization
from trainsweep.optimizations.records import Edit, Move, Script, Situation
from trainsweep.optimizations.run import Run

DTYPES = {"fp16": "float16", "bf16": "bfloat16"}


class Amp(Optimization):
    setting = "amp"
    helps = ("device", "forward", "backward")
    needs_capability: ClassVar[Mapping[Any, int]] = {"bf16": 8}  # older GPUs only emulate it
    _casts = False

    @classmethod
    def script_refusal(cls, value: Any) -> str | None:
        return {
            "fp16": "fp16 needs loss scaling in the script's own loop",
            "off": "the script's own code decides that",
        }.get(value)

    @classmethod
    def suggest(cls, at: Situation) -> Iterator[Move]:
        if at.settings[cls.setting] == "off" and (at.has_bf16 or at.gpus):
            amp = {cls.setting: "bf16" if at.has_bf16 else "fp16", "cudnn_benchmark": True}
            yield Move([{**amp, "channels_last": True}, amp])

    @classmethod
    def explain(cls, value: Any, script: Script) -> list[Edit]:
        if value == "off":
            return [Edit("step", code="# Run the forward pass without autocast.")]
        keywords = {
            "transformers": {"bf16": True},
            "lightning": {"precision": "bf16-mixed"},
            "accelerate": {"mixed_precision": "bf16"},
        }
        if script.framework:
            return [Edit("framework", keywords[script.framework])]  # type: ignore[arg-type]
        device = "cuda" if script.on_gpu else "cpu"
        forward = f'with torch.autocast("{device}", torch.{DTYPES[value]}):\n    loss = ...'
        edits = [Edit("step", code=f"{forward}  # the forward pass")]
        if value == "fp16":
            update = "scaler.scale(loss).backward()\nscaler.step(optimizer)\nscaler.update()"
            edits += [Edit("setup", code=f'scaler = torch.amp.GradScaler("{device}")')]
            edits += [Edit("step", code=update)]
        return edits

    def on_model(self, run: Run, model: Any, call: Call) -> Call:
        import torch

        from trainsweep.runtime.batches import map_results

        weight = next(model.parameters())
        if not run.is_script or weight.dtype != torch.float32:
            return call
        self._casts, device = True, weight.device.type

        def widened(result: Any) -> Any:
            return result.float() if result.dtype == torch.bfloat16 else result

        def cast(*arguments: Any, **options: Any) -> Any:
            depth = torch.autocast_increment_nesting()
            torch.autocast_decrement_nesting()
            if depth > 1:  # the script's own word stands, on or off
                return map_results(call(*arguments, **options), widened)
            with torch.autocast(device, torch.bfloat16):
                result = call(*arguments, **options)
            return map_results(result, widened)

        return cast

    def in_effect(self, run: Run) -> str:
        from trainsweep.runtime.machine import compiled_graphs

        if self._casts and compiled_graphs():  # the calls within cannot be seen
            return str(self.value)
        seen = set(map(str, run.dtypes))
        found = [name for name, dtype in DTYPES.items() if f"torch.{dtype}" in seen]
        return self.value if self.value in found else next(iter(found), "off")

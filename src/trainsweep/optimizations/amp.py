"""Mixed precision. A workload enters it in `training/objective.py`, which replicas' threads run.

A script's fp16 gets its loss scaling from `runtime/loss_scaling.py`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar

from trainsweep.errors import Unsupported, first_sentence
from trainsweep.optimizations.base import Call, Optimization
from trainsweep.optimizations.records import Edit, Move, Script, Situation
from trainsweep.optimizations.run import Run

DTYPES = {"fp16": "float16", "bf16": "bfloat16"}
_SKIPPED = "An update was left out, as its gradients overflowed fp16. The loss scale is now lower."


class Amp(Optimization):
    setting = "amp"
    helps = ("device", "forward", "backward")
    needs_capability: ClassVar[Mapping[Any, int]] = {"bf16": 8}  # older GPUs only emulate it
    not_for_scripts = ("off",)
    _casts = _has_run = False
    _scaler: Any = None
    """Set once a script's call has been cast to fp16."""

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
            "transformers": {value: True},
            "lightning": {"precision": f"{value.removeprefix('fp')}-mixed"},
            "accelerate": {"mixed_precision": value},
        }
        if script.framework:
            return [Edit("framework", keywords[script.framework])]  # type: ignore[arg-type]
        device = "cuda" if script.on_gpu else "cpu"
        forward = f'with torch.autocast("{device}", torch.{DTYPES[value]}):\n    loss = ...'
        edits = [Edit("step", code=f"{forward}  # the forward pass")]
        if value == "fp16":
            update = (
                "scaler.scale(loss).backward()\n"
                "scaler.unscale_(optimizer)  # after any accumulation, and before any clipping\n"
                "scaler.step(optimizer)\nscaler.update()"
            )
            edits += [Edit("setup", code=f'scaler = torch.amp.GradScaler("{device}")')]
            edits += [Edit("step", code=update)]
        return edits

    def on_model(self, run: Run, model: Any, call: Call) -> Call:
        import torch

        from trainsweep.runtime.batches import map_results
        from trainsweep.runtime.loss_scaling import LossScaler
        from trainsweep.runtime.model_state import keep_for_undo

        weight = next(model.parameters())
        if not run.is_script or weight.dtype != torch.float32:
            return call
        if self.value == "fp16" and any(part._backward_hooks for part in model.modules()):
            run.refusals[self.setting] = "The model's backward hooks would see scaled gradients."
        self._casts, device = True, weight.device.type
        dtype = getattr(torch, DTYPES[self.value])

        def widened(result: Any) -> Any:
            if result.dtype != dtype:
                return result
            run.dtypes.add(dtype)  # which a model without layers shows nowhere else
            return result.float()

        def cast(*arguments: Any, **options: Any) -> Any:
            depth = torch.autocast_increment_nesting()
            torch.autocast_decrement_nesting()
            if depth > 1 or self.setting in run.refusals:  # the script's word stands, on or off
                return map_results(call(*arguments, **options), widened)
            if dtype is torch.float16 and self._scaler is None:
                self._scaler = LossScaler()
            undo = None if self._has_run else keep_for_undo(arguments[0])
            try:
                with torch.autocast(device, dtype):
                    result, self._has_run = call(*arguments, **options), True
            except RuntimeError as error:  # such as a mask of -1e9
                if isinstance(error, torch.cuda.OutOfMemoryError):
                    raise
                if undo:
                    undo()
                result = call(*arguments, **options)
                run.refusals[self.setting] = f"The model fails with it: {first_sentence(error)}."
            return map_results(result, widened)

        return cast

    def on_backward(self, run: Run, backward: Callable[..., Any]) -> Callable[..., Any]:
        if self._scaler is None or self.setting in run.refusals:
            return backward

        def scaled(*arguments: Any, **options: Any) -> Any:
            weights = [p for model in run.models for p in model.parameters() if p.requires_grad]
            may_repeat = run.ranks == 1  # ranks exchange each gradient once
            try:
                return self._scaler.backward(backward, weights, may_repeat, *arguments, **options)
            except Unsupported as refusal:
                run.refusals[self.setting] = str(refusal)
                return backward(*arguments, **options)

        return scaled

    def before_update(self, run: Run, optimizer: Any) -> None:
        if self._scaler is not None:
            if not self._scaler.passes:
                unscaled = "Its gradients come from torch.autograd.grad, which is not scaled."
                run.refusals.setdefault(self.setting, unscaled)
            self._scaler.before_update(optimizer)

    def after_update(self, run: Run, optimizer: Any) -> None:
        if self._scaler is not None:
            self._scaler.after_update()
            if self._scaler.skips and _SKIPPED not in run.notes:
                run.notes.append(_SKIPPED)

    def in_effect(self, run: Run) -> str:
        from trainsweep.runtime.machine import compiled_graphs

        if self.setting in run.refusals or (self._scaler and not self._scaler.passes):
            return "off"
        if self._casts and compiled_graphs():  # the calls within cannot be seen
            return str(self.value)
        seen = set(map(str, run.dtypes))
        found = [name for name, dtype in DTYPES.items() if f"torch.{dtype}" in seen]
        return self.value if self.value in found else next(iter(found), "off")

"""Cutting each batch to its longest row. `runtime/padding/` finds the mask and checks the model."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from trainsweep.optimizations.base import Call
from trainsweep.optimizations.records import Edit, Script, Waste
from trainsweep.optimizations.remover import WasteRemover
from trainsweep.optimizations.run import ScriptFacts

_LEAST_PADDING = 0.15
_FOR_TRAINER = """\
def cut_padding(model, args, batch):
    if model.training:
        used = batch["attention_mask"].any(0)
        if getattr(batch.get("labels"), "shape", ())[1:] == used.shape:
            used = used | (batch["labels"] != -100).any(0)
        for name, value in batch.items():
            if getattr(value, "shape", ())[1:2] == used.shape:
                batch[name] = value[:, used]
    return args, batch


model.register_forward_pre_hook(cut_padding, with_kwargs=True)"""


@dataclass
class _Seen:
    """The first calls of a model that is given a mask."""

    masks: list[Any]
    place: Any
    variables: dict[str, Any]
    cuts: list[Any] = field(default_factory=list)
    code: str = ""


class TrimPadding(WasteRemover):
    setting = "trim_padding"
    nothing = idle_cause = "none of the model's arguments shows columns that are all padding"

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self._calls: list[Any] = []
        self._seen: dict[int, _Seen] = {}

    @classmethod
    def explain(cls, value: Any, script: Script) -> list[Edit]:
        if script.framework == "transformers":
            return [Edit("setup", code=_FOR_TRAINER)]
        return super().explain(value, script)

    def notice_call(self, run: ScriptFacts, model: Any, inputs: Any) -> None:
        from trainsweep.runtime.padding.edit import callers_variables, edit
        from trainsweep.runtime.padding.masks import cut_of, find_masks
        from trainsweep.runtime.places import users_line

        seen = self._seen.get(id(model))
        masks = seen.masks if seen else find_masks(model, inputs) if run.steps < 2 else []
        if not (cut := cut_of(masks, inputs)):
            return
        if seen is None:
            seen = self._seen[id(model)] = _Seen(masks, users_line(), callers_variables(cut))
        elif not seen.code and users_line() == seen.place:
            seen.code, seen.variables = edit(model, inputs, masks, cut, seen.variables), {}
        seen.cuts.append(cut)

    def find(self, run: ScriptFacts) -> list[Waste]:
        found = []
        for seen in () if self.value else self._seen.values():
            cuts = seen.cuts
            width, needed = (
                sum(own) / len(cuts) for own in zip(*((c.width, c.end - c.start) for c in cuts))
            )
            text = (
                f"{1 - needed / width:.0%} of the tokens are padding that no row needs: a batch is"
                f" {width:.0f} wide, and its longest row {needed:.0f}"
            )
            cure = "cut each batch to its longest row, if the model and the loss ignore the padding"
            if needed / width <= 1 - _LEAST_PADDING:
                found.append(
                    Waste(
                        "padding", text, cure, seen.place, None, ("forward", "backward"), seen.code
                    )
                )
        return found

    def on_model(self, run: Any, model: Any, call: Call) -> Call:
        if not self.value:
            return call
        from trainsweep.runtime.padding.trimmed_call import TrimmedCall

        self._calls.append(TrimmedCall(call, run, self.setting))
        return self._calls[-1]  # type: ignore[no-any-return]

    def in_effect(self, run: Any) -> bool:
        return self.setting not in run.refusals and any(call.is_checked for call in self._calls)

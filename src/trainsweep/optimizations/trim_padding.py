"""Cutting each batch to its longest row. `runtime/padding/` finds the mask and checks the model."""

from __future__ import annotations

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
        for name, value in batch.items():
            if getattr(value, "shape", ())[1:2] == used.shape:
                batch[name] = value[:, used]
    return args, batch


model.register_forward_pre_hook(cut_padding, with_kwargs=True)"""


class TrimPadding(WasteRemover):
    setting = "trim_padding"
    nothing = idle_cause = "no mask among the model's arguments shows columns that are all padding"

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self._calls: list[Any] = []
        self._seen: dict[int, tuple[Any, Any, list[Any], str]] = {}
        """For each model that has a mask: that, the line of its call, its cuts, and the edit."""

    @classmethod
    def explain(cls, value: Any, script: Script) -> list[Edit]:
        if script.framework == "transformers":
            return [Edit("setup", code=_FOR_TRAINER)]
        return super().explain(value, script)

    def notice_call(self, run: ScriptFacts, model: Any, inputs: Any) -> None:
        from trainsweep.runtime.padding.masks import callers_names, find_mask
        from trainsweep.runtime.places import users_line

        if id(model) not in self._seen and run.steps < 2 and (mask := find_mask(model, *inputs)):
            self._seen[id(model)] = (
                mask,
                users_line(),
                [],
                _edit(mask, callers_names(model, inputs, mask)),
            )
        if (seen := self._seen.get(id(model))) and (cut := seen[0].cut_of(inputs)):
            seen[2].append(cut)

    def find(self, run: ScriptFacts) -> list[Waste]:
        found = []
        for _, place, cuts, code in (
            seen for seen in self._seen.values() if seen[2] and not self.value
        ):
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
                    Waste("padding", text, cure, place, None, ("forward", "backward"), code)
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


def _edit(mask: Any, held: dict[str, str]) -> str:
    own = [*dict.fromkeys((*mask.others, mask.name))]
    names = [held.get(name, name) for name in own]
    unknown = ", ".join(name for name in own if name not in held)
    test = "==" if mask.marks_padding else "!="
    return (
        f"# First put in variables what this line gives the model as {unknown}.\n" * bool(unknown)
        + f"used = ({held.get(mask.name, mask.name)} {test} 0).any(0)\n"
        + f"{', '.join(names)} = {', '.join(f'{name}[:, used]' for name in names)}"
    )

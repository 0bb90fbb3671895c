"""Updating all weights in one kernel.

A script's optimizer has the flag only while it steps, so all that the script saves or reads has
the flags that it chose.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from trainsweep.errors import Unsupported
from trainsweep.optimizations.base import Optimization
from trainsweep.optimizations.records import Edit, Move, Script, Situation
from trainsweep.optimizations.run import Run


class FusedOptimizer(Optimization):
    setting = "fused_optimizer"
    helps = ("host", "update")
    idle_cause = "its gradients are sparse, complex, or laid out unlike their weights"

    def __init__(self, value: Any) -> None:
        super().__init__(value)
        self._own_flags: list[tuple[dict[str, Any], Any, Any]] = []
        self._stepped: dict[int, bool] = {}
        """For each optimizer, whether its latest step was as wanted."""
        self._moved: dict[int, Any] = {}
        """For each optimizer, the `state` whose step counts are on the weights' device."""

    @classmethod
    def suggest(cls, at: Situation) -> Iterator[Move]:
        yield Move([{cls.setting: True}])

    @classmethod
    def explain(cls, value: Any, script: Script) -> list[Edit]:
        if (
            script.framework == "transformers"
            and script.evidence.get(cls.setting) == ["AdamW"]
            and not script.builds_optimizer
        ):
            return [Edit("framework", {"optim": "adamw_torch" + "_fused" * value})]
        if script.framework in ("transformers", "lightning"):
            # The first has no word for other fused optimizers, and the second refuses to clip
            # the gradients of one that was built with fused=True.
            code = (
                "from torch.optim.optimizer import register_optimizer_step_pre_hook\n"
                "@register_optimizer_step_pre_hook\n"
                "def set_fused(optimizer, *_):\n"
                "    for group in optimizer.param_groups:\n"
                f"        group.update(fused={value}, foreach=None)"
            )
            return [Edit("setup", code=code)]
        return [Edit("optimizer", {"fused": value})]

    def detect(self, run: Run) -> list[str] | None:
        """The optimizers' names."""
        if run.is_script and not run.optimizers:
            raise Unsupported("the script updates its weights without an optimizer")
        for optimizer in run.optimizers if run.is_script else ():
            if not _has_fused_form(optimizer):
                raise Unsupported(f"{type(optimizer).__name__} has no fused form")
        return sorted({type(optimizer).__name__ for optimizer in run.optimizers}) or None

    def optimizer_options(self, run: Run) -> dict[str, Any]:
        return {"fused": True} if self.value else {}

    def before_update(self, run: Run, optimizer: Any) -> None:
        from trainsweep.runtime import fusion

        self.after_update(run, optimizer)
        if not self.value and hasattr(optimizer, "grad_scale"):
            run.refusals[self.setting] = "Its loss scaling relies on the fused form."
            return
        key = id(optimizer)
        if key not in self._stepped and self.value and not _is_fused(optimizer):
            fusion.hide_flags(optimizer, ())
        can = not self.value or (_has_fused_form(optimizer) and fusion.can_fuse(optimizer))
        self._stepped[key] = can
        if not can:
            self._moved.pop(key, None)
            return
        if self.value and self._moved.get(key) is not optimizer.state:
            self._moved[key] = optimizer.state
            fusion.prepare_state(optimizer)
        for group in optimizer.param_groups:
            if "fused" in group and bool(group["fused"]) != self.value:
                self._own_flags.append((group, group["fused"], group.get("foreach")))
                group.update(fused=self.value or None, foreach=None)

    def after_update(self, run: Run, optimizer: Any) -> None:
        while self._own_flags:
            group, group["fused"], group["foreach"] = self._own_flags.pop()

    def in_effect(self, run: Run) -> bool:
        each = [
            self.value if self._stepped.get(id(optimizer)) else _is_fused(optimizer)
            for optimizer in run.optimizers
        ]
        return bool(each) and all(each)


def _is_fused(optimizer: Any) -> bool:
    return all(group.get("fused") for group in optimizer.param_groups)


def _has_fused_form(optimizer: Any) -> bool:
    on_gpu = optimizer.param_groups[0]["params"][0].is_cuda
    return "fused" in optimizer.defaults and not (on_gpu and type(optimizer).__name__ == "Adagrad")

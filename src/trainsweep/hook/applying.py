"""The callback that passes a script's events on to the optimisations."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from trainsweep.hook.callback import Callback, Model
from trainsweep.hook.link import STEPS_TO_KNOW
from trainsweep.hook.loaders import LoaderPass
from trainsweep.hook.observer import Observer
from trainsweep.hook.run import ScriptRun

_MOST_WARM_UPS = 16  # DDP needs 11 before a capture


class SettingsCallback(Callback):
    """Applies the settings, and finds out which the training has."""

    def __init__(self, observer: Observer, wanted: Mapping[str, Any] | None = None) -> None:
        self.observer, self.link = observer, observer.link
        wanted = observer.config.settings if wanted is None else wanted
        self.run = ScriptRun(observer, wanted, is_real=not self.is_trial)
        self._counts = 0, 0
        self._warm_ups = 0
        observer.nested = self._note_precision

    def before_length(self, loader: Any) -> None:
        self.run.resize(loader)

    def before_pass(self, current: LoaderPass) -> None:
        self.run.prepare(current)

    def found_model(self, model: Model, module: Any) -> None:
        self.run.start()
        if (call := self.run.wrap(module, own_call)) is not own_call:
            model.call = call

    def wrap_backward(self, backward: Any) -> Any:
        for each in self.run.chosen:
            backward = each.on_backward(self.run, backward)
        return backward

    def before_update(self, optimizer: Any) -> None:
        if id(optimizer) not in self.run.stepped:
            self.run.stepped[id(optimizer)] = optimizer
        for each in self.run.chosen:
            each.before_update(self.run, optimizer)

    def after_update(self, optimizer: Any) -> None:
        for each in self.run.chosen:
            each.after_update(self.run, optimizer)

    def is_warm_up(self) -> bool:
        """A CUDA graph is warmed up on a side stream, often before there is a loader to see."""
        if self.observer.replays or not torch.cuda.is_initialized():
            return False
        self._warm_ups += 1
        on_side = torch.cuda.current_stream() != torch.cuda.default_stream()
        return on_side and self._warm_ups <= _MOST_WARM_UPS

    def restart_step(self) -> None:
        self._counts = self.observer.backwards, self.observer.batches

    def after_step(self) -> None:
        seen = self.observer
        if seen.steps <= STEPS_TO_KNOW:
            backwards, batches = seen.backwards - self._counts[0], seen.batches - self._counts[1]
            # Several backward passes on one batch, as a GAN has, are no accumulation.
            passes = min(backwards, batches) if seen.feeding else backwards
            self.run.passes = max(self.run.passes, passes if seen.feeding or seen.tokens else 1)
            self._counts = seen.backwards, seen.batches
        if seen.steps == STEPS_TO_KNOW:
            seen.nested = None
            self.settled()

    def settled(self) -> None:
        """Called once the training's settings are known."""

    def _note_precision(self, call: Any, module: Any, arguments: Any, options: Any) -> Any:
        """Make a module's call, and note its dtype if that is under autocast."""
        result = call(module, *arguments, **options)
        first = result[0] if isinstance(result, tuple) and result else result
        if isinstance(first, torch.Tensor) and _autocasts(first):
            self.run.dtypes.add(first.dtype)
        return result


def own_call(module: Any, /, *arguments: Any, **options: Any) -> Any:
    return module._wrapped_call_impl(*arguments, **options)


def _autocasts(result: torch.Tensor) -> bool:
    try:
        return result.device.type != "meta" and torch.is_autocast_enabled(result.device.type)
    except TypeError:  # before torch 2.4
        return torch.is_autocast_enabled() or torch.is_autocast_cpu_enabled()

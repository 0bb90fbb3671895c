"""The callback that passes a script's events on to the optimisations."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import torch

from trainsweep.hook.callback import Callback, Model
from trainsweep.hook.epochs import epochs_asked
from trainsweep.hook.link import STEPS_TO_KNOW
from trainsweep.hook.loaders import LoaderPass
from trainsweep.hook.observer import Observer
from trainsweep.hook.run import ScriptRun

LOOK_STEPS, _MOST_LOOKED_PASSES = 12, 64
_MOST_WARM_UPS = 16  # DDP needs 11 before a capture


class SettingsCallback(Callback):
    """Applies the settings, and finds out which the training has."""

    looks = False
    """Whether it also looks for wasted work."""

    def __init__(self, observer: Observer, wanted: Mapping[str, Any] | None = None) -> None:
        self.observer, self.link = observer, observer.link
        wanted = observer.config.settings if wanted is None else wanted
        self.run = ScriptRun(observer, wanted, is_real=not self.is_trial)
        self._counts = 0, 0
        self._warm_ups = 0
        self.run.looks, self.run.compares = self.looks, self.compares_steps
        self._lookouts = self.run.removers if self.looks else []
        self._around: list[Any] | None = None
        observer.nested = self._call_module

    def after_import(self) -> None:
        for each in self.run.removers:
            each.after_import(self.run)

    def _notice(self, event: str, *facts: Any) -> None:
        """A look that fails finds nothing more, and stops nothing else."""
        for each in self._lookouts:
            try:
                getattr(each, f"notice_{event}")(self.run, *facts)
            except Exception:
                self._lookouts = [other for other in self._lookouts if other is not each]

    @property
    def _is_early(self) -> bool:
        seen = self.observer
        return self.looks and seen.steps < LOOK_STEPS and seen.backwards < _MOST_LOOKED_PASSES

    def before_forward(self, module: Any, inputs: Any) -> None:
        if self._is_early:
            self._notice("call", module, inputs)

    def before_backward(self, loss: Any) -> None:
        if self._is_early and loss is not None:
            self._notice("backward", loss)

    def in_validation(self, tracked: LoaderPass | None) -> None:
        if tracked is not None:
            self._notice("validation", tracked.record)

    def before_length(self, loader: Any) -> None:
        self.run.resize(loader)

    def before_pass(self, current: LoaderPass) -> None:
        if not self.observer.steps and torch.is_grad_enabled():
            self.run.epochs = epochs_asked() or self.run.epochs
        self._notice("pass", current.loader, current.record)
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
        if self._is_early and self.observer.captured is None:
            self._notice("update", optimizer)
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
            self._ask_for_wrappers()
        if seen.steps == 1:
            self.run.begin_timing()
        if seen.steps == STEPS_TO_KNOW:
            seen.nested = None
            self.settled()

    def settled(self) -> None:
        """Called once the training's settings are known."""

    def _ask_for_wrappers(self) -> None:
        self._around = []
        with contextlib.suppress(ImportError):  # `watch` does without NumPy
            self._around += filter(
                None, [each.around_modules(self.run) for each in self.run.removers]
            )

    def _call_module(self, call: Any, module: Any, arguments: Any, options: Any) -> Any:
        """Make a module's call, and note its dtype if that is under autocast."""
        if self._around is None:
            self._ask_for_wrappers()
        for around in self._around or ():
            call = _through(around, call)
        result = call(module, *arguments, **options)
        first = result[0] if isinstance(result, tuple) and result else result
        if type(first) is torch.Tensor and _autocasts(first):
            self.run.dtypes.add(first.dtype)
        return result


def _through(around: Any, call: Any) -> Any:
    return lambda module, /, *arguments, **options: around(call, module, arguments, options)


def own_call(module: Any, /, *arguments: Any, **options: Any) -> Any:
    return module._wrapped_call_impl(*arguments, **options)


def _autocasts(result: torch.Tensor) -> bool:
    try:
        return result.device.type != "meta" and torch.is_autocast_enabled(result.device.type)
    except TypeError:  # before torch 2.4
        return torch.is_autocast_enabled() or torch.is_autocast_cpu_enabled()

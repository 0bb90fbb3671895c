"""The callbacks that apply settings, and find out whether each took effect."""

from __future__ import annotations

import contextlib
import inspect
import json
import os
import sys
from typing import Any

import torch

from trainsweep.hook import facts
from trainsweep.hook.callbacks import Callback
from trainsweep.hook.feeding import FEED_SETTINGS, WORKER_SETTINGS, LoaderSettings, Opener
from trainsweep.hook.link import STEPS_TO_KNOW
from trainsweep.hook.loaders import LoaderPass
from trainsweep.hook.models import ModelSettings, has_convolutions
from trainsweep.hook.observer import Model, Observer

_OF_LOADERS = ("batch_size", *WORKER_SETTINGS, *FEED_SETTINGS)
_MOST_WARM_UPS = 16  # DDP needs 11 before a capture
_CHANGES = "The script changes its data set between epochs, which kept workers would not see."
_OWN_FLAG = "If the script has a flag for it, sweep that through {NAME}."


class SettingsCallback(Callback):
    """Applies the settings, and finds out whether each took effect."""

    def __init__(self, observer: Observer, wanted: dict[str, Any] | None = None) -> None:
        super().__init__(observer)
        self.wanted = observer.config.settings if wanted is None else wanted
        self.models, self.loaders = (
            ModelSettings(self.wanted),
            LoaderSettings(observer, self.wanted),
        )
        self._passes = 1
        self._counts = 0, 0
        self._warm_ups = 0
        observer.nested = self.models.note_precision

    def before_length(self, loader: Any) -> None:
        self.loaders.resize(loader)

    def before_pass(self, current: LoaderPass) -> Opener | None:
        return self.loaders.prepare(current)

    def found_model(self, model: Model, module: Any) -> None:
        self.models.prepare_model(model, module)

    def before_update(self, optimizer: Any) -> None:
        self.models.prepare_optimizer(optimizer)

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
            self._passes = max(self._passes, passes if seen.feeding or seen.tokens else 1)
            self._counts = seen.backwards, seen.batches
        if seen.steps == STEPS_TO_KNOW:
            seen.nested = None
            self.settled()

    def settled(self) -> None:
        """Called once the training's settings are known."""

    def in_use(self) -> dict[str, Any]:
        found = facts.settings_in_use(self.observer, self.models, self.loaders, self._passes)
        if found["compile"] and self.wanted.get("amp") == "bf16":  # its calls cannot be seen
            weights = (p for m in facts.modules_of(self.observer) for p in m.parameters())
            found["amp"] = "bf16" if any(p.dtype == torch.float32 for p in weights) else "off"
        return found

    def unapplied(self) -> dict[str, str]:
        """A sentence for each setting that did not take effect."""
        found, modules = self.in_use(), facts.modules_of(self.observer)
        if "batch_size" in found:  # the setting is one process's own
            found["batch_size"] //= facts.world_size()
        if found["cudnn_benchmark"] and not has_convolutions(modules):
            found["cudnn_benchmark"] = False
        if self.wanted.get("channels_last") and has_convolutions(modules):
            found["channels_last"] = (
                any(model.call for model in self.observer.models.values()) or found["channels_last"]
            )
        return {
            key: f"{key} = {json.dumps(value)} did not take effect. {self._why_not(key, modules)}"
            for key, value in self.wanted.items()
            if found.get(key) != value
        }

    def _why_not(self, key: str, modules: list[Any]) -> str:
        feeding = self.observer.feeding
        if key in _OF_LOADERS and feeding is None:
            return f"The script trains without a DataLoader. {_OWN_FLAG}"
        if key in FEED_SETTINGS and feeding and feeding.record in self.loaders.refusals:
            return self.loaders.refusals[feeding.record]
        if key == "persistent_workers" and feeding and feeding.record in self.loaders.changing:
            return _CHANGES
        on_gpu = facts.device_of(self.observer).type == "cuda"
        if key in ("pin_memory", "tf32", "cudnn_benchmark") and not on_gpu:
            return "It needs a CUDA device."
        if key in ("channels_last", "cudnn_benchmark") and not has_convolutions(modules):
            return "The model has no 2-D convolution."
        if key == "fused_optimizer" and not self.models.optimizers:
            return "The script updates its weights without an optimizer."
        cause = self.models.refusals.get(key, "It cannot be set from outside this script.")
        return f"{cause} {_OWN_FLAG}"


class TrainCallback(SettingsCallback):
    """A real run, which goes on whatever happens, and says what was and was not applied."""

    def __init__(self, observer: Observer) -> None:
        super().__init__(observer)
        self._told: set[str] = set()

    def settled(self) -> None:
        self.link.send("settled")
        unapplied = self.unapplied()
        applied = [f"{k} = {json.dumps(v)}" for k, v in self.wanted.items() if k not in unapplied]
        if applied:
            self._say(f"applied {', '.join(applied)}.")
        for key, reason in unapplied.items():
            self._told.add(key)
            self._say(f"warning: {reason}")
        if (feeding := self.observer.feeding) and _may_repeat_its_stream(feeding):
            self._say(
                "warning: each worker reads the whole stream, unless it is split by"
                " get_worker_info(). Then every sample is trained on once for each worker."
            )

    def before_pass(self, current: LoaderPass) -> Opener | None:
        opener, record = super().before_pass(current), current.record
        if self.observer.steps >= STEPS_TO_KNOW and record.trains:
            reasons: dict[str, str | None] = dict.fromkeys(
                FEED_SETTINGS, self.loaders.refusals.get(record)
            )
            reasons["persistent_workers"] = _CHANGES if record in self.loaders.changing else None
            for key in self.wanted:
                if reasons.get(key) and key not in self._told:
                    self._told.add(key)
                    self._say(f"warning: {key} is off from here on. {reasons[key]}")
        return opener

    def fail(self, error: Exception) -> None:
        super().fail(error)
        self._say(f"warning: the hook stopped ({error}), and applies no more settings.")

    def _say(self, text: str) -> None:
        if not int(os.environ.get("RANK") or 0):
            with contextlib.suppress(OSError, ValueError):
                print(f"trainsweep: {text}", file=sys.stderr, flush=True)


def _may_repeat_its_stream(feeding: LoaderPass) -> bool:
    """Whether it was given workers for a stream whose code does not seem to know of any."""
    loader = feeding.loader
    more = loader.num_workers > max(feeding.record.settings["num_workers"], 1)
    if not more or not isinstance(loader.dataset, torch.utils.data.IterableDataset):
        return False
    with contextlib.suppress(OSError, TypeError):
        return "worker" not in inspect.getsource(type(loader.dataset))
    return True

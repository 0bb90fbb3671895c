"""A script's training, as optimisations see it."""

from __future__ import annotations

import math
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from trainsweep.hook import facts
from trainsweep.hook.link import PHASES
from trainsweep.hook.loaders import LoaderPass, LoaderRecord
from trainsweep.hook.observer import Observer
from trainsweep.optimizations import OPTIMIZATIONS
from trainsweep.optimizations.remover import WasteRemover
from trainsweep.optimizations.run import ScriptFacts
from trainsweep.runtime import loaders
from trainsweep.runtime.datasets import is_stream

if TYPE_CHECKING:
    from trainsweep.runtime.feeding import Feeding
    from trainsweep.runtime.stand_in import Room


class ScriptRun(ScriptFacts):
    def __init__(self, observer: Observer, wanted: Mapping[str, Any], *, is_real: bool) -> None:
        super().__init__(OPTIMIZATIONS, wanted, is_real=is_real)
        self._observer = observer
        self.stepped: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self._options: dict[str, Any] = {}
        for each in self.chosen:
            each.on_loader(self, self._options)
        self._feedings: dict[LoaderRecord, Feeding] = {}
        self.removers = [each for each in self._all if isinstance(each, WasteRemover)]
        self.known, self.unchecked = observer.config.options.get("evidence", {}), []
        self.free_bytes = observer.config.options.get("free_bytes", 0)
        self._phases_at_first: list[float] = observer.phases.totals()

    steps = property(lambda self: self._observer.steps)
    is_validating = property(lambda self: self._observer.phases.validating)
    training_pass = property(lambda self: self._observer.feeding)
    seconds = property(lambda self: sum(self._phase_seconds()) or 1e-9)

    def begin_timing(self) -> None:
        self._phases_at_first = self._observer.phases.totals()

    def _phase_seconds(self) -> list[float]:
        return [
            now - then for now, then in zip(self._observer.phases.totals(), self._phases_at_first)
        ]

    def share_of(self, phase: str) -> float:
        return float(min(self._phase_seconds()[PHASES.index(phase)] / self.seconds, 1.0))

    @property
    def built_optimizers(self) -> list[Any]:  # type: ignore[override]
        built = (reference() for reference, _ in self._observer.optimizers)
        return [own for own in built if own is not None]

    @property
    def sample_cache(self) -> Any:
        feeding = self._observer.feeding and self._feedings.get(self._observer.feeding.record)
        return feeding and feeding.cache

    @property
    def device(self) -> torch.device:
        return facts.device_of(self._observer)

    @property
    def models(self) -> list[Any]:
        return facts.modules_of(self._observer)

    @property
    def optimizers(self) -> list[Any]:
        return list(self.stepped.values())

    @property
    def ranks(self) -> int:
        return facts.world_size()

    @property
    def replicas(self) -> int:
        copied = (m for m in self.models if isinstance(m, torch.nn.DataParallel))
        return max((len(model.device_ids) for model in copied), default=1)

    @property
    def loader(self) -> Mapping[str, Any] | None:
        if (current := self._observer.feeding) is None:
            return None
        feeding = self._feedings.get(current.record)
        found = feeding.in_use() if feeding else loaders.options_of(current.loader)
        return {**loaders.USUAL_WAYS, **loaders.with_size(found, current.first_samples)}

    @property
    def scales_loss(self) -> bool:
        """Whether the script does. A setting's scaling stays within the backward pass."""
        return torch.float16 in self.dtypes and "fp16" not in self.wanted.values()

    @property
    def stand_in(self) -> Any:
        feeding = self._observer.feeding and self._feedings.get(self._observer.feeding.record)
        return feeding and feeding.stand_in

    def can_batch_transforms(self) -> bool | None:
        if not self.may_read_samples or self._observer.feeding is None:
            return None
        try:
            from trainsweep.runtime.stand_in import derived

            derived(self._observer.feeding.loader, torch.device("cpu"))
        except Exception:
            return False
        return True

    def can_hold_data(self) -> bool:
        loader = self._observer.feeding.loader if self._observer.feeding else None
        if loader is None or is_stream(loader.dataset) or loader.batch_sampler is None:
            return False
        if not self.may_read_samples:
            return True
        from trainsweep.runtime.stand_in import is_random

        return not is_random(loader) or bool(self.can_batch_transforms())

    def can_resize(self) -> bool:
        return bool((feeding := self._observer.feeding) and loaders.can_resize(feeding.loader))

    def epoch_samples(self) -> int | None:
        return self._observer.feeding.record.size if self._observer.feeding else None

    def room(self) -> Room:
        """On the model's device. The model may not have been called yet."""
        from trainsweep.runtime.stand_in import Room

        config, device = self._observer.config, torch.device("cpu")
        groups = (group for own in self.built_optimizers for group in own.param_groups)
        if (weight := next((p for group in groups for p in group["params"]), None)) is not None:
            device = weight.device
        elif torch.cuda.is_initialized() and torch.cuda.memory_allocated():
            device = torch.device("cuda", torch.cuda.current_device())
        deadline = config.options.get("deadline", math.inf)
        return Room(device, self.free_bytes, config.cache, deadline)

    def resize(self, loader: Any) -> None:
        """Set any batch size, before the script can ask for the loader's length."""
        if loaders.sets_size(self._options):
            record = self._observer.loaders.record_of(loader)
            is_trainings = self._is_trainings(loader, record, surely=True)
            loaders.resize(loader, self._options if is_trainings else record.settings)

    def prepare(self, current: LoaderPass) -> None:
        """A loader proves to be the training's only in use, so the first is a guess."""
        loader, record = current.loader, current.record
        self.resize(loader)
        if len(self._options) == loaders.sets_size(self._options):
            return
        # Workers change what a stream gives, so there a guess must be a good one.
        if not self._is_trainings(loader, record, surely=is_stream(loader.dataset)):
            self._feedings.pop(record, None)
            return
        if record not in self._feedings:
            from trainsweep.runtime.feeding import Feeding  # it needs NumPy

            if self._observer.feeding is None:  # what ruled them out for an earlier guess is void
                for key in self._options:
                    self.refusals.pop(key, None)
            self._feedings[record] = Feeding(self._options, self.room(), self.allows, self.refusals)
        current.feeding = self._feedings[record]
        current.loader = current.feeding.prepare(loader)

    def _is_trainings(self, loader: Any, record: LoaderRecord, *, surely: bool) -> bool:
        if (feeding := self._observer.feeding) is not None:
            rebuilt = record.place == feeding.record.place and record.size == feeding.record.size
            return record.trains or (rebuilt and not record.batches and feeding.spent)
        return self._observer.loaders.is_likeliest(loader) if surely else torch.is_grad_enabled()

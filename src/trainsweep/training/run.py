"""A workload's training, as optimisations see it."""

from collections.abc import Mapping
from typing import Any

import torch

from trainsweep.errors import Unsupported
from trainsweep.optimizations import OPTIMIZATIONS
from trainsweep.optimizations.run import Run
from trainsweep.plan.settings import AXES, DEFAULTS, Settings
from trainsweep.training.workload import Workload


class WorkloadRun(Run):
    """The loop fills in its parts as it builds them."""

    optimizer: Any = None
    feed: Any = None
    counts = 1, 1
    """Its ranks and its replicas."""

    def __init__(
        self, workload: Workload, settings: Settings, device: torch.device, *, is_real: bool = False
    ) -> None:
        super().__init__(
            OPTIMIZATIONS, {key: getattr(settings, key) for key in AXES}, is_real=is_real
        )
        self._workload, self._device = workload, device
        self.turned_on = [each for each in self.chosen if each.value != DEFAULTS[each.setting]]
        for each in self.turned_on:
            if not each.for_workloads:
                raise Unsupported(f"{each.setting} is for a script after --, not for a workload.")

    @property
    def device(self) -> torch.device:
        return self._device

    @property
    def models(self) -> list[Any]:
        return [self._workload.model]

    @property
    def optimizers(self) -> list[Any]:
        return [] if self.optimizer is None else [self.optimizer]

    @property
    def ranks(self) -> int:
        return self.counts[0]

    @property
    def replicas(self) -> int:
        return self.counts[1]

    @property
    def loader(self) -> Mapping[str, Any] | None:
        return self.feed and self.feed.in_use()  # type: ignore[no-any-return]

    def is_own(self, setting: str) -> bool:
        return bool(getattr(self._workload.baseline, setting) == self.wanted[setting])

    def require_fit(self) -> None:
        """Raise `Unsupported` for a setting that does not apply."""
        for each in self.turned_on:
            if cause := self._detect(each)[1]:
                raise Unsupported(f"{each.setting} has no effect: {cause}.")

    def idle_reason(self) -> str | None:
        """Why a setting has taken no effect so far, if there is one."""
        for each in self.turned_on:
            if not each.took_effect(self):
                return f"{each.setting} has no effect: {each.idle_cause}."
        return None

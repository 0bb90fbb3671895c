"""One trial of the search, and the limits that it must keep."""

import math
from dataclasses import dataclass
from typing import Any

from trainsweep.optimizations.records import Changes
from trainsweep.optimizations.reuse_batch import CEILING
from trainsweep.plan.axes import Change
from trainsweep.plan.cases import Case
from trainsweep.plan.settings import AXES, to_flat
from trainsweep.result.journal import Trial

_NOISE_OF_A_SET_UP_SECONDS = 3
_MEMORY_READINGS = ("peak_reserved_bytes", "peak_tree_memory_bytes", "peak_host_memory_bytes")


@dataclass(frozen=True, kw_only=True)
class ResourceLimits:
    memory_bytes: float = math.inf
    cores: float = math.inf


@dataclass(frozen=True)
class Probe:
    """One trial of the baseline with some changes."""

    changes: Changes
    case: Case
    trial: Trial
    duration: float
    """The wall-clock seconds that another trial of it would take."""
    epochs: float = 1.0
    """The epochs that it needs to reach the baseline's score."""

    @property
    def cost(self) -> float:
        """The value that the search minimises: seconds per sample, times the epochs needed."""
        return (self.trial.seconds_per_sample or math.inf) * self.epochs

    @property
    def fresh_duration(self) -> float:
        """`duration`, for a trial that starts its script afresh."""
        return self.duration + (self.trial.readings.get("fork_saved_seconds") or 0)

    @property
    def settings(self) -> dict[str, Any]:
        return to_flat(self.case.settings)

    @property
    def cores(self) -> float:
        return float(self.trial.readings.get("cpu_cores") or 0)

    @property
    def setup_seconds(self) -> float:
        readings = self.trial.readings
        return sum(readings.get(key) or 0 for key in ("setup_seconds", "compile_seconds"))

    @property
    def filling_seconds(self) -> float:
        """What its first epoch takes beyond a later one, as when it fills a cache."""
        readings, later = self.trial.readings, self.trial.seconds_per_sample
        if not (later and (first := readings.get("first_epoch_samples_per_second"))):
            return 0.0
        return float(max(1 / first - later, 0) * (readings.get("epoch_samples") or 0))

    @property
    def checked(self) -> bool | None:
        return self.trial.readings.get("checked")

    @property
    def is_ceiling(self) -> bool:
        return CEILING.items() <= self.settings.items()

    @property
    def learns_otherwise(self) -> bool:
        """Whether it must be compared by its time to a score."""
        return any(AXES[key].changes is Change.LEARNING for key in self.changes if key in AXES)

    def set_up_and_saved(self, without: "Probe") -> tuple[float, float]:
        """The seconds that its changes add once, and those that they save in an epoch."""
        samples = self.trial.readings.get("epoch_samples") or 0
        ours, theirs = (own.setup_seconds + own.filling_seconds for own in (self, without))
        return ours - theirs, (without.cost - self.cost) * samples

    def seconds_lost(self, without: "Probe", epochs: int | None) -> float:
        """By a set-up that these epochs do not repay. 0 if they do, or that cannot be told."""
        setup, saved = self.set_up_and_saved(without)
        lost = setup - saved * epochs if epochs and 0 < saved < math.inf else 0
        return lost if lost > _NOISE_OF_A_SET_UP_SECONDS else 0

    def excess(self, limits: ResourceLimits) -> float:
        """How many times over the limits it is. 1 if it is within them."""
        readings = self.trial.readings
        memory = next(filter(None, map(readings.get, _MEMORY_READINGS)), 0)
        return float(max(self.cores / limits.cores, memory / limits.memory_bytes, 1))
